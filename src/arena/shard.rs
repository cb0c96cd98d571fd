//! One stream's small blocks, and its large ones while threads contend for the central heap. A single spin lock covers its slabs, its part of the live map and its
//! counters, so a thread on its own stream writes no shared cache line.

use super::counts::Counts;
use super::pending::{COLLECT_STEP, Free, Freed, Holder, PendingFrees, Wait};
use super::policy;
use crate::MemoryStats;
use crate::heap::{Address, Bins, BlockId, Class, Deficit, GRAIN, Label, NodeId, Owner};
use crate::heap::{MetadataReserve, PAGE, PageMap, Ranges, Slabs, Slot, Span, Zone};
use crate::stream::{Clock, Epoch, StreamId, StreamState};
use crate::sync::Arc;

pub struct Shard {
    /// The stream that allocates here, if any.
    owner: StreamId,
    /// The owner, if it reuses its frees at once. Idle memory here may then still be in use by its
    /// queued work, and must pass a fence to go anywhere else.
    order: Option<Arc<StreamState>>,
    /// The stamp of its last free or loan.
    last_free: Epoch,
    counts: Counts,
    /// Bytes borrowed from the central heap.
    owned: usize,
    pending: PendingFrees,
    slabs: Slabs,
    slot: usize,
    /// It has had large blocks since it last gave up its surplus.
    keeps_large: bool,
    ranges: Ranges,
    holes: Bins,
}

impl Shard {
    pub fn new(slot: usize) -> Self {
        Self {
            owner: StreamId::NONE,
            order: None,
            last_free: Epoch::default(),
            counts: Counts::default(),
            owned: 0,
            pending: PendingFrees::default(),
            slabs: Slabs::new(),
            slot,
            keeps_large: false,
            ranges: Ranges::new(),
            holes: Bins::new(Owner::ANY),
        }
    }

    #[inline(always)]
    pub fn is_owned_by(&self, stream: &StreamState) -> bool {
        self.owner == stream.id()
    }

    pub fn bind(&mut self, stream: &Arc<StreamState>, reuses_in_order: bool) {
        (self.owner, self.order) = (stream.id(), reuses_in_order.then(|| stream.clone()));
    }

    /// Lets go of an owner whose work has all finished.
    pub fn unbind(&mut self) {
        (self.owner, self.order) = (StreamId::NONE, None);
    }

    /// The stream whose work may still be using idle memory here.
    pub fn order(&self) -> Option<&Clock> {
        let clock = self.order.as_ref()?.clock();
        (self.last_free >= clock.epochs().finished()).then_some(clock)
    }

    pub fn has_owner(&self) -> bool {
        self.owner != StreamId::NONE
    }

    pub fn owned(&self) -> usize {
        self.owned
    }

    pub fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }

    pub fn slabs(&self) -> &Slabs {
        &self.slabs
    }

    /// Allocates from what is at hand. `align` is at most a page.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        class: Class,
        align: usize,
        label: Label,
        map: &PageMap,
    ) -> Option<Address> {
        let Some((address, size)) = self.slabs.allocate(class, align, label) else {
            return self.refill_small(class, align, label, map);
        };
        self.counts.allocate(size, label);
        Some(address)
    }

    /// As `allocate`, for a stream that keeps its large blocks to itself. `size` is a multiple of
    /// [`GRAIN`].
    pub fn allocate_large(
        &mut self,
        size: usize,
        align: usize,
        label: Label,
        map: &PageMap,
    ) -> Option<Address> {
        self.keeps_large = true;
        self.refill(Class::LARGE, (size, align), label, map)
    }

    #[inline(never)]
    fn refill_small(
        &mut self,
        class: Class,
        align: usize,
        label: Label,
        map: &PageMap,
    ) -> Option<Address> {
        self.refill(class, class.slab_layout(align), label, map)
    }

    /// Refills the cache of `class`, if need be with a new slab of `layout`, and allocates from it.
    #[inline(always)]
    fn refill(
        &mut self,
        class: Class,
        layout: (usize, usize),
        label: Label,
        map: &PageMap,
    ) -> Option<Address> {
        if !self.slabs.reuse_slab(class) {
            if !self.slabs.has_room(class) || !self.ranges.has_room() {
                return None;
            }
            let node = self.carve(layout)?;
            let span = self.ranges.nodes()[node].span();
            map.set(span.start, self.slabs.add_slab(self.slot, class, node, span));
        }
        let (address, size) = self.slabs.allocate(class, 1, label)?;
        self.counts.allocate(size, label);
        Some(address)
    }

    /// Merges the large blocks that have just been freed.
    #[inline(never)]
    fn merge_large(&mut self) {
        while let Some(node) = self.slabs.next_large() {
            self.ranges.release(&mut self.holes, node);
        }
    }

    #[inline(always)]
    fn carve(&mut self, (size, align): (usize, usize)) -> Option<NodeId> {
        if align <= GRAIN {
            let id = self.holes.find(self.ranges.nodes(), size)?;
            return Some(self.ranges.take_front(&mut self.holes, id, size));
        }
        let (id, start) = self.holes.find_aligned(self.ranges.nodes(), size, align)?;
        Some(self.ranges.take_at(&mut self.holes, id, start, size))
    }

    #[inline(always)]
    pub fn free(&mut self, slot: Slot, address: Address, free: Free<'_>) -> Freed {
        let Some((cell, label)) = self.slabs.find(slot, address) else { return Freed::NotLive };
        let size = cell.size();
        let is_in_order = free.wait == Wait::Order && self.owner == free.stream.id();
        let is_due = if is_in_order || free.wait == Wait::Nothing {
            cell.cache();
            if is_in_order {
                self.last_free = free.stream.epochs().current();
            }
            if slot.is_large() {
                self.merge_large();
            }
            self.slabs.cached_blocks() > policy::MOST_CACHED
        } else {
            let Some(queue) = self.pending.queue(free.key) else { return Freed::NoQueue };
            let (stamp, due) =
                (free.stream.epochs().current(), policy::shard_fence_bytes(self.owned));
            queue.push(cell.into_entry(), stamp, due)
        };
        self.counts.free(size, label);
        if is_due { Freed::ChoreDue } else { Freed::Done }
    }

    /// How far a stream may grow the live block at `address`. Its spare bytes may be good only in
    /// the owner's order.
    pub fn spare_for(&mut self, slot: Slot, address: Address, on: &StreamState) -> Option<usize> {
        let size = self.slabs.find(slot, address)?.0.size();
        Some(if self.order.is_none() || self.is_owned_by(on) { size } else { 0 })
    }

    /// Turns a bounded part of the cache back into holes. Returns whether some of it is left.
    pub fn flush_cache(&mut self) -> bool {
        self.slabs
            .flush(policy::MOST_CACHED, |node| _ = self.ranges.release(&mut self.holes, node));
        self.slabs.cached_blocks() > 0
    }

    /// The least size of the holes that it has no need of, if there are any. One that keeps large
    /// blocks has need of all, until memory is tight.
    pub fn surplus_hole(&mut self, is_tight: bool) -> Option<usize> {
        self.keeps_large &= !is_tight;
        policy::surplus_hole(self.holes.bytes(), self.counts.live_bytes())
            .filter(|_| !self.keeps_large)
    }

    pub fn has_hole(&self, least: usize) -> bool {
        self.holes.find(self.ranges.nodes(), least).is_some()
    }

    /// Gives up a hole of at least `least` bytes. None too if it lacks the nodes for that.
    pub fn shed(&mut self, least: usize) -> Option<(Span, Zone)> {
        let id = self.holes.find(self.ranges.nodes(), least).filter(|_| self.ranges.has_room())?;
        let zone = self.ranges.nodes()[id].zone;
        self.ranges.take(&mut self.holes, id);
        let span = self.ranges.evict(id);
        self.owned -= span.size;
        Some((span, zone))
    }

    /// Takes a loan. It needs room for one step.
    pub fn receive(&mut self, (span, zone): (Span, Zone)) {
        self.owned += span.size;
        self.order.iter().for_each(|on| self.last_free = on.epochs().current());
        let id = self.ranges.adopt(span, zone);
        self.ranges.release(&mut self.holes, id);
    }

    /// Reserves records for a refill, and for a slab of `class`.
    pub fn reserve_step(
        &mut self,
        class: Option<Class>,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit> {
        self.ranges.reserve(4, reserve)?;
        class.map_or(Ok(()), |class| self.slabs.reserve(class, reserve))
    }

    pub fn add_to(&self, stats: &mut MemoryStats) {
        let waiting = |s: &MemoryStats| s.pending_bytes + s.graph_held_bytes + s.cached_bytes;
        let before = waiting(stats);
        self.pending.add_to(stats);
        stats.cached_bytes += self.owned - self.counts.live_bytes() - (waiting(stats) - before);
        self.counts.add_to(stats);
        let largest = self.holes.largest(self.ranges.nodes());
        stats.largest_free_block = stats.largest_free_block.max(largest);
        stats.metadata_bytes += size_of::<Self>() + self.owned / PageMap::COVERAGE;
        stats.metadata_bytes += self.slabs.resident_bytes() + self.ranges.nodes().resident_bytes();
    }

    /// Recounts everything from the records, and panics if a counter or an invariant is off.
    pub fn check(&mut self, map: &PageMap) {
        assert_eq!(self.ranges.check([&self.holes].into_iter()), self.owned);
        let mut live = 0;
        for block in (0..).map_while(|part| self.slabs.live_in_part(part)).flatten() {
            let slab = map.get(block.start).expect("a slab's pages are mapped");
            let mut found = self.slabs.live_in_slab(slab);
            assert!(slab.shard() == self.slot && found.any(|other| other.start == block.start));
            live += block.size;
        }
        assert_eq!(live, self.counts.live_bytes());
        let (slots, idle) = self.slabs.check();
        assert_eq!(live + idle + self.pending.check(&mut self.slabs), slots, "no block is lost");
        let in_slabs = self.owned - self.holes.bytes();
        assert!((slots..=slots + slots / 2).contains(&in_slabs), "no range is lost");
    }
}

impl Holder for Shard {
    fn pending(&mut self) -> &mut PendingFrees {
        &mut self.pending
    }

    fn collect(&mut self, key: u64) -> bool {
        let Some(queue) = self.pending.queue(key) else { return false };
        let finished = queue.finished();
        let mut left = COLLECT_STEP;
        while left > 0
            && let Some(block) = queue.pop(&mut self.slabs, finished)
        {
            self.slabs.cache(BlockId(block));
            left -= 1;
        }
        self.merge_large();
        if self.slabs.cached_blocks() > policy::MOST_CACHED {
            self.flush_cache();
        }
        left == 0
    }

    fn reserve_blocks(
        &mut self,
        block_count: usize,
        bytes: usize,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit> {
        let slab_count = block_count.min(bytes / PAGE) + 1;
        self.ranges
            .reserve(slab_count.saturating_sub(self.ranges.nodes().len() / 2) + 4, reserve)?;
        self.slabs.reserve_total(block_count, slab_count, reserve)
    }

    fn shrink(&mut self, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        self.ranges.nodes_mut().shrink(reserve)?;
        self.slabs.shrink(reserve)
    }
}
