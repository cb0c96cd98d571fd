//! The counters of one shard or of the central heap, which its lock covers.

use crate::MemoryStats;
use crate::heap::Label;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    allocations: usize,
    frees: usize,
    allocated_bytes: usize,
    live_bytes: usize,
    /// The peak is the higher of these two.
    recent_peak: usize,
    earlier_peak: usize,
    /// Generic bytes are left out, and found by subtraction.
    live_by_usage: [usize; 4],
}

impl Counts {
    pub fn live_bytes(&self) -> usize {
        self.live_bytes
    }

    /// Bytes ever allocated plus bytes ever freed, wrapping.
    pub fn turnover(&self) -> usize {
        self.allocated_bytes.wrapping_mul(2).wrapping_sub(self.live_bytes)
    }

    #[inline(always)]
    pub fn allocate(&mut self, size: usize, label: Label) {
        self.allocations += 1;
        self.add_bytes(size, label);
    }

    #[inline(always)]
    pub fn free(&mut self, size: usize, label: Label) {
        self.frees += 1;
        self.remove_bytes(size, label);
    }

    #[inline(always)]
    pub fn add_bytes(&mut self, size: usize, label: Label) {
        self.allocated_bytes = self.allocated_bytes.wrapping_add(size);
        self.live_bytes += size;
        self.recent_peak = self.recent_peak.max(self.live_bytes);
        if label.usage != 0 {
            self.live_by_usage[usize::from(label.usage) % 4] += size;
        }
    }

    #[inline(always)]
    pub fn remove_bytes(&mut self, size: usize, label: Label) {
        self.live_bytes -= size;
        if label.usage != 0 {
            self.live_by_usage[usize::from(label.usage) % 4] -= size;
        }
    }

    /// The most that has been live since the last call.
    pub fn take_recent_peak(&mut self) -> usize {
        self.earlier_peak = self.earlier_peak.max(self.recent_peak);
        std::mem::replace(&mut self.recent_peak, self.live_bytes)
    }

    pub fn reset_peak(&mut self) {
        (self.earlier_peak, self.recent_peak) = (0, self.live_bytes);
    }

    /// Takes over the totals of a shard that has nothing live and is going.
    pub fn inherit(&mut self, gone: &Self) {
        self.allocations += gone.allocations;
        self.frees += gone.frees;
        self.allocated_bytes = self.allocated_bytes.wrapping_add(gone.allocated_bytes);
        let peak = gone.earlier_peak.max(gone.recent_peak);
        self.earlier_peak = self.earlier_peak.saturating_add(peak);
    }

    pub fn add_to(&self, stats: &mut MemoryStats) {
        stats.live_blocks += self.allocations - self.frees;
        stats.live_bytes += self.live_bytes;
        let peak = self.earlier_peak.max(self.recent_peak);
        stats.peak_live_bytes = stats.peak_live_bytes.saturating_add(peak);
        stats.total_allocations += self.allocations;
        stats.total_frees += self.frees;
        stats.total_allocated_bytes =
            stats.total_allocated_bytes.wrapping_add(self.allocated_bytes);
        for (total, bytes) in stats.live_by_usage.iter_mut().zip(self.live_by_usage) {
            *total += bytes;
        }
    }
}
