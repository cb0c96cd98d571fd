//! What an arena is told: its settings, who is calling, and what they want.

use super::wait_queue::Ticket;
use crate::heap::{GRAIN, Label};
use crate::stream::{Exposure, StreamState};
use crate::sync::{Arc, thread_number, tiny_in_models};
use crate::{MemoryPlacement, MemoryUsage};
use std::time::Duration;

/// The first shards serve calls without a stream, spread by thread. A power of two.
pub const STREAMLESS_SHARDS: usize = tiny_in_models(8, 1);

#[derive(Clone, Copy)]
pub struct Settings {
    pub placement: MemoryPlacement,
    pub limit: usize,
    /// Whether the limit is the user's, and so likely to be reached.
    pub is_tight: bool,
    /// Bytes taken when the pool is built.
    pub reservation: usize,
    /// Blocks per stream to set bookkeeping aside for, once sealed.
    pub reserved_blocks: usize,
    /// How long an allocation at the limit waits for fences.
    pub reclaim_timeout: Duration,
    pub debug: bool,
    /// Whether every operation must take the slow paths, where the layer above can see it.
    pub observed: bool,
}

/// Who is calling: the stream that orders the call, and the shard it allocates from.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub stream: &'a Arc<StreamState>,
    pub slot: usize,
    /// From this exposure on, the stream's work may be using the CPU-visible block being freed.
    pub in_use_from: Exposure,
}

impl<'a> Caller<'a> {
    #[inline(always)]
    pub fn stream(stream: &'a Arc<StreamState>) -> Self {
        let slot = STREAMLESS_SHARDS + stream.position();
        Self { stream, slot, in_use_from: Exposure::WORK }
    }

    /// The caller of a free of a block that this crate's own copies may be using.
    pub fn after_copies(stream: &'a Arc<StreamState>) -> Self {
        Self { in_use_from: Exposure::COPIES, ..Self::stream(stream) }
    }

    #[inline(always)]
    pub fn streamless(device: &'a Arc<StreamState>) -> Self {
        let slot = thread_number() & (STREAMLESS_SHARDS - 1);
        Self { stream: device, slot, in_use_from: Exposure::WORK }
    }
}

/// What an allocation at the limit waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitPolicy {
    Nothing,
    /// The fences of pending frees, up to the pool's timeout.
    #[default]
    Fences,
    /// Those and other callers' frees, up to this long, behind all who came earlier.
    Frees(Duration),
    /// As `Frees`, for as long as this ticket is in the wait queue.
    Queued(Ticket),
}

/// One allocation's arguments, as a caller gave them. The pool passes an arena only a size in
/// `1..=isize::MAX` and a valid alignment.
#[derive(Clone, Copy)]
pub struct AllocationArgs {
    pub placement: MemoryPlacement,
    pub size: usize,
    /// Valid if it is a power of two, or 0 for any.
    pub align: usize,
    /// What the interface promises, whatever is asked.
    pub least_align: usize,
    pub label: Label,
    pub wait_policy: WaitPolicy,
    /// Whether the block must lie within one mapping, as the driver's own allocations do.
    pub is_seamless: bool,
}

impl AllocationArgs {
    /// On TensorRT's terms, which promise CUDA's alignment.
    #[inline(always)]
    pub fn new(size: usize, align: usize, placement: MemoryPlacement, usage: MemoryUsage) -> Self {
        let label = Label { usage: usage.index() as u8, ..Label::default() };
        let wait_policy = WaitPolicy::Fences;
        Self { placement, size, align, least_align: GRAIN, label, wait_policy, is_seamless: true }
    }

    /// The alignment that the block gets.
    #[inline(always)]
    pub fn block_align(&self) -> usize {
        self.align.max(self.least_align)
    }
}
