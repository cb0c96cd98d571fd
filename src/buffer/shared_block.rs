//! Memory that several parts own together. It is freed once each is dropped and its work is done.

use super::allocation::{Allocation, Block};
use super::registration::Registration;
use crate::stream::{Dependencies, Exposure};
use crate::sync::{Arc, Mutex};
use crate::{MemoryPlacement::CpuPinned, MemoryPool, Stream};
use std::panic::{RefUnwindSafe, UnwindSafe};

pub enum Memory {
    /// With the stream that it is freed on. Work there may use it until then.
    Pooled(Block, Stream),
    Registered(Registration),
}

pub struct SharedBlock {
    pool: MemoryPool,
    /// None only during the drop.
    memory: Option<Memory>,
    /// The graphs and the work of the parts that have been dropped.
    dependencies: Mutex<Dependencies>,
}

/// A registration's owner is only ever dropped.
impl RefUnwindSafe for SharedBlock {}
impl UnwindSafe for SharedBlock {}

impl SharedBlock {
    pub fn new(pool: &MemoryPool, memory: Memory) -> Arc<Self> {
        let block =
            Self { pool: pool.clone(), memory: Some(memory), dependencies: Mutex::default() };
        block.count_metadata_allocation();
        Arc::new(block)
    }

    pub fn pool(&self) -> &MemoryPool {
        &self.pool
    }

    fn count_metadata_allocation(&self) {
        let placement = if let Some(Memory::Pooled(block, _)) = self.memory {
            block.placement
        } else {
            CpuPinned
        };
        self.pool.core().arena(placement).count_metadata_allocation();
    }

    /// Drops a part that the work on `stream`, and the graphs of `allocation`, may still be using.
    pub fn release_part(mut self: Arc<Self>, stream: &Stream, allocation: Allocation) {
        if self.pool.is_forked() {
            return;
        }
        // The last part frees the block on its own stream, which then needs no sync point.
        let mut unordered = Some(stream.clone());
        if let Some(Self { memory: Some(Memory::Pooled(block, home)), .. }) =
            Arc::get_mut(&mut self)
        {
            let home = std::mem::replace(home, stream.clone());
            // This crate's own work on a pinned part owns that part, and has been counted.
            let may_use = block.placement == CpuPinned && home.state().exposure() >= Exposure::WORK;
            unordered = (may_use && home != *stream).then_some(home);
        }
        if unordered.is_some() || allocation.was_captured() {
            self.count_metadata_allocation();
            let mut dependencies = self.dependencies.lock();
            allocation.add_to(&mut dependencies);
            unordered.iter().for_each(|stream| dependencies.add_stream(stream.state()));
        }
    }
}

impl Drop for SharedBlock {
    fn drop(&mut self) {
        if self.pool.is_forked() {
            return;
        }
        let dependencies = std::mem::take(&mut *self.dependencies.lock());
        match self.memory.take() {
            Some(Memory::Pooled(block, home)) => {
                block.free_deferred(&self.pool, &home, dependencies)
            }
            Some(Memory::Registered(registration)) => {
                registration.release(&self.pool, dependencies)
            }
            None => {}
        }
    }
}
