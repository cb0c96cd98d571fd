//! The counters a pool reports.

use crate::MemoryUsage;
use std::time::Duration;

/// One placement's counters, all read at one instant.
///
/// `live_bytes + pending_bytes + cached_bytes + graph_held_bytes + free_bytes == reserved_bytes`.
/// Bytes are block sizes: a request is rounded up to 16 or 256 bytes, or by at most an eighth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Blocks allocated and not yet freed.
    pub live_blocks: usize,
    /// Bytes in live blocks.
    pub live_bytes: usize,
    /// Bytes freed whose fence has not been seen to finish, or in the debug quarantine.
    pub pending_bytes: usize,
    /// Idle bytes that one stream keeps at hand.
    pub cached_bytes: usize,
    /// Freed bytes that a graph may use, held until it is gone.
    pub graph_held_bytes: usize,
    /// Idle bytes that any stream may take.
    pub free_bytes: usize,
    /// Bytes taken from the driver or the operating system.
    pub reserved_bytes: usize,
    /// The most that `reserved_bytes` may reach.
    pub limit_bytes: usize,
    /// Reserved `CpuPinned` bytes that the host back end was not allowed to lock.
    pub unlocked_bytes: usize,
    /// The largest idle run of bytes, cached or free.
    pub largest_free_block: usize,
    /// The highest `reserved_bytes` since the peaks were reset.
    pub peak_reserved_bytes: usize,
    /// The highest `live_bytes` since the peaks were reset. It is an upper bound: the peaks of
    /// large blocks and of each stream's small ones, summed, and at most `peak_reserved_bytes`.
    pub peak_live_bytes: usize,
    /// Successful allocations. Only rises.
    pub total_allocations: usize,
    /// Successful frees. Only rises.
    pub total_frees: usize,
    /// Bytes ever allocated. Only rises.
    pub total_allocated_bytes: usize,
    /// Allocations that failed. Only rises.
    pub failed_allocations: usize,
    /// Frees that were rejected. Only rises.
    pub rejected_frees: usize,
    /// Times the pool took memory from the driver. Only rises.
    pub driver_allocations: usize,
    /// Times the pool enlarged its bookkeeping on the process heap. Only rises.
    pub metadata_allocations: usize,
    /// Process heap bytes that track blocks.
    pub metadata_bytes: usize,
    /// Allocations that are waiting at the limit now.
    pub waiters: usize,
    /// Allocations that have waited at the limit, whether or not they were served. Only rises.
    pub total_waits: usize,
    /// How long they waited in all. Only rises.
    pub total_wait_time: Duration,
    pub(crate) live_by_usage: [usize; 4],
}

impl MemoryStats {
    /// The part of `live_bytes` allocated for `usage`.
    pub fn live_bytes_for(&self, usage: MemoryUsage) -> usize {
        self.live_by_usage[usage.index()]
    }
}
