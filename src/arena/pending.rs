//! Frees on their way from open, through fenced, to finished.

use crate::MemoryStats;
use crate::heap::{Deficit, Links, List, MetadataReserve};
use crate::stream::{Clock, Dependencies, Epoch, StreamState};
use crate::sync::{Arc, tiny_in_models};
use std::collections::VecDeque;

/// Epochs that a queue tells apart. Frees of a further one join the newest batch.
const BATCHES: usize = tiny_in_models(8, 2);
/// A fence is due after this many frees, however small.
const FENCE_BLOCKS: usize = tiny_in_models(512, 1);
/// Blocks taken in under one hold of a lock.
pub const COLLECT_STEP: usize = tiny_in_models(1024, 4);

/// What a freed block must wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Nothing,
    /// A fence, unless its next use is on the same stream.
    Order,
    Fence,
}

/// One free, and the key of its queue: its stream's id, or another for a deferred free.
#[derive(Clone, Copy)]
pub struct Free<'a> {
    pub stream: &'a StreamState,
    pub key: u64,
    pub wait: Wait,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freed {
    Done,
    /// Done, and the holder needs a fence or tidying.
    ChoreDue,
    /// Nothing has changed: no such block is live here.
    NotLive,
    /// Nothing has changed: the free's queue must be opened first.
    NoQueue,
}

/// What a holder has that one stream's work may still be using.
pub struct Backlog {
    pub key: u64,
    pub stream: Arc<StreamState>,
    pub bytes: usize,
    /// Bounds on the stamps.
    pub oldest: Epoch,
    pub newest: Epoch,
}

impl Backlog {
    pub fn is_unfenced(&self) -> bool {
        self.bytes > 0 && self.newest >= self.stream.epochs().fenced()
    }

    /// Whether collecting could take something in, or remove the queue.
    pub fn may_have_finished(&self) -> bool {
        let finished = self.stream.epochs().finished();
        self.oldest < finished || finished == Epoch::LAST || self.key != self.stream.id().0
    }
}

/// A removed queue and what went with it, to be dropped outside the lock.
pub type Spent = (Queue, Option<Box<dyn Send>>);

/// Locked state that freed blocks wait in: a shard, or the central heap.
pub trait Holder {
    fn pending(&mut self) -> &mut PendingFrees;

    /// The backlog of the first queue whose key is at least `key`.
    fn backlog_from(&mut self, key: u64) -> Option<Backlog> {
        self.pending().backlog_from(key)
    }

    /// Removes a queue if it is empty and will get no more frees.
    fn remove_if_spent(&mut self, key: u64) -> Option<Spent> {
        self.pending().remove_if_spent(key).map(|queue| (queue, None))
    }

    /// Takes in some of a queue's finished frees. Returns whether there may be more.
    fn collect(&mut self, key: u64) -> bool;

    /// Reserves records for `block_count` blocks on each of its streams, in `bytes` of memory.
    fn reserve_blocks(
        &mut self,
        block_count: usize,
        bytes: usize,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit>;

    /// Releases the memory of vacant records.
    fn shrink(&mut self, reserve: &mut MetadataReserve) -> Result<(), Deficit>;
}

#[derive(Default)]
struct Batch {
    stamp: Epoch,
    blocks: List,
}

/// The frees of one stream, or the deferred ones among them that have the same dependencies.
pub struct Queue {
    key: u64,
    newest: Batch,
    /// Since a fence was last due.
    recent_blocks: usize,
    recent_bytes: usize,
    stream: Arc<StreamState>,
    /// Nothing leaves until these are satisfied too.
    dependencies: Option<Arc<Dependencies>>,
    /// Oldest first. None of the first `older_len` is empty.
    older: [Batch; BATCHES - 1],
    older_len: usize,
}

impl Queue {
    pub fn new(
        key: u64,
        stream: Arc<StreamState>,
        dependencies: Option<Arc<Dependencies>>,
    ) -> Self {
        let (newest, older) = Default::default();
        Self {
            key,
            newest,
            recent_blocks: 0,
            recent_bytes: 0,
            stream,
            dependencies,
            older,
            older_len: 0,
        }
    }

    pub fn stream(&self) -> &Arc<StreamState> {
        &self.stream
    }

    /// Adds a block. Returns whether a fence is due, as it is after `fence_bytes`.
    #[inline(always)]
    pub fn push(
        &mut self,
        (id, size, link): (u32, usize, &mut u32),
        stamp: Epoch,
        fence_bytes: usize,
    ) -> bool {
        if stamp != self.newest.stamp {
            self.start_batch(stamp);
        }
        self.newest.blocks.push(id, size, link);
        self.recent_blocks += 1;
        self.recent_bytes += size;
        let is_due = self.recent_blocks >= FENCE_BLOCKS || self.recent_bytes >= fence_bytes;
        if is_due {
            (self.recent_blocks, self.recent_bytes) = (0, 0);
        }
        is_due
    }

    #[cold]
    fn start_batch(&mut self, stamp: Epoch) {
        if !self.newest.blocks.is_empty() && self.older_len < self.older.len() {
            self.older[self.older_len] = std::mem::take(&mut self.newest);
            self.older_len += 1;
        }
        self.newest.stamp = stamp;
    }

    /// Frees stamped before this may leave.
    pub fn finished(&self) -> Epoch {
        let is_deferred = self.dependencies.as_ref().is_some_and(|it| !it.is_satisfied());
        if is_deferred { Epoch::default() } else { self.stream.epochs().finished() }
    }

    /// Removes a block that was stamped before `finished`.
    #[inline(always)]
    pub fn pop(&mut self, links: &mut impl Links, finished: Epoch) -> Option<u32> {
        let batch = if self.older_len > 0 { &mut self.older[0] } else { &mut self.newest };
        let id = (batch.stamp < finished).then(|| batch.blocks.pop(links))??;
        if batch.blocks.is_empty() && self.older_len > 0 {
            self.older[..self.older_len].rotate_left(1);
            self.older_len -= 1;
        }
        Some(id)
    }

    fn is_held(&self) -> bool {
        self.dependencies.as_ref().is_some_and(|it| it.is_held_by_graph())
    }

    /// Whether it is empty and will get no more frees.
    fn is_spent(&self) -> bool {
        let is_closed = self.stream.epochs().finished() == Epoch::LAST;
        self.dependencies.as_ref().map_or(is_closed, |it| it.is_satisfied()) && self.bytes() == 0
    }

    fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.older[..self.older_len].iter().chain([&self.newest])
    }

    fn bytes(&self) -> usize {
        self.batches().map(|batch| batch.blocks.bytes()).sum()
    }
}

/// A holder's queues, sorted by key.
#[derive(Default)]
pub struct PendingFrees {
    queues: VecDeque<Queue>,
    /// The position that was last looked up.
    recent: usize,
    /// The key that the next bounded tour starts from.
    hand: u64,
}

impl PendingFrees {
    pub fn len(&self) -> usize {
        self.queues.len()
    }

    #[inline(always)]
    pub fn queue(&mut self, key: u64) -> Option<&mut Queue> {
        if self.queues.get(self.recent).is_none_or(|queue| queue.key != key) {
            self.recent = self.search(key).ok()?;
        }
        self.queues.get_mut(self.recent)
    }

    #[inline(never)]
    fn search(&self, key: u64) -> Result<usize, usize> {
        self.queues.binary_search_by_key(&key, |queue| queue.key)
    }

    /// Takes `queue`, unless it has one with that key.
    pub fn open(
        &mut self,
        queue: &mut Option<Queue>,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit> {
        if let Some(Err(index)) = queue.as_ref().map(|queue| self.search(queue.key)) {
            self.reserve(1, reserve)?;
            queue.take().into_iter().for_each(|queue| self.queues.insert(index, queue));
        }
        Ok(())
    }

    /// Ensures capacity for `count` more queues.
    pub fn reserve(&mut self, count: usize, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        let is_enough = self.len() + count <= self.queues.capacity();
        if is_enough { Ok(()) } else { self.reallocate(2 * self.len() + count, reserve) }
    }

    /// Releases capacity that is far above the number of queues.
    pub fn shrink(&mut self, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        let is_sparse = self.queues.capacity() > 4 * self.len() + 16;
        if is_sparse { self.reallocate(2 * self.len() + 2, reserve) } else { Ok(()) }
    }

    fn reallocate(
        &mut self,
        capacity: usize,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit> {
        let buffer: &mut VecDeque<Queue> = reserve.take_buffer(capacity)?;
        buffer.append(&mut self.queues);
        std::mem::swap(&mut self.queues, buffer);
        Ok(())
    }

    /// Removes the queue if it is empty and will get no more frees.
    pub fn remove_if_spent(&mut self, key: u64) -> Option<Queue> {
        let position = self.search(key).ok().filter(|&at| self.queues[at].is_spent())?;
        self.queues.remove(position)
    }

    pub fn backlog_from(&self, key: u64) -> Option<Backlog> {
        let (Ok(position) | Err(position)) = self.search(key);
        let queue = self.queues.get(position)?;
        let bytes = if queue.is_held() { 0 } else { queue.bytes() };
        let stamps = || queue.batches().filter(|b| !b.blocks.is_empty()).map(|batch| batch.stamp);
        let (oldest, newest) = (stamps().min().unwrap_or(Epoch::LAST), stamps().max());
        // Its dependencies are driven one at a time, and its own stream last.
        let pending = queue.dependencies.as_ref().and_then(|it| it.find_pending());
        let (stream, oldest, newest) = pending.map_or((&queue.stream, oldest, newest), |point| {
            (point.stream(), point.stamp(), Some(point.stamp()))
        });
        let (key, stream) = (queue.key, stream.clone());
        Some(Backlog { key, stream, bytes, oldest, newest: newest.unwrap_or_default() })
    }

    /// The key of the next queue in turn, for tours that must be short however many there are.
    pub fn next_in_turn(&mut self) -> Option<u64> {
        let (Ok(position) | Err(position)) = self.search(self.hand);
        let key = self.queues.get(position).or(self.queues.front())?.key;
        self.hand = key + 1;
        Some(key)
    }

    /// The streams that have queues of their own here.
    pub fn streams(&self) -> impl Iterator<Item = &Clock> {
        self.queues
            .iter()
            .filter(|queue| queue.dependencies.is_none())
            .map(|queue| queue.stream.clock())
    }

    pub fn release_graphs(&self) {
        let dependencies = self.queues.iter().filter_map(|queue| queue.dependencies.as_ref());
        dependencies.flat_map(|it| it.captures()).for_each(|capture| capture.release());
    }

    /// Frees that have finished, and have yet to be taken in, count as cached.
    pub fn add_to(&self, stats: &mut MemoryStats) {
        for queue in &self.queues {
            let (is_held, finished) = (queue.is_held(), queue.finished());
            for Batch { stamp, blocks } in queue.batches() {
                *match () {
                    () if is_held => &mut stats.graph_held_bytes,
                    () if *stamp < finished => &mut stats.cached_bytes,
                    () => &mut stats.pending_bytes,
                } += blocks.bytes();
            }
        }
        stats.metadata_bytes += self.queues.capacity() * size_of::<Queue>();
    }

    /// Recounts the lists, and returns their bytes.
    pub fn check(&self, links: &mut impl Links) -> usize {
        self.queues.iter().flat_map(Queue::batches).for_each(|batch| batch.blocks.check(links));
        self.queues.iter().map(Queue::bytes).sum()
    }
}
