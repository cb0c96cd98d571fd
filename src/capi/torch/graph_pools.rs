//! PyTorch's graph pools, each of which is a group of graphs.

use crate::{Announcement, GraphGroup, Result, Stream};
use hashbrown::HashMap;

/// `c10::cuda::MempoolId_t`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct PoolId(pub u64, pub u64);

#[derive(Default)]
pub struct GraphPools {
    /// Each with the number of graphs that have yet to release it.
    groups: HashMap<PoolId, (GraphGroup, usize)>,
    capturing: Vec<(PoolId, Stream, Announcement)>,
}

impl GraphPools {
    /// A graph is about to be captured.
    pub fn begin(&mut self, pool: PoolId, stream: Stream) -> Result<()> {
        // A capture that fails is never ended.
        self.capturing.retain(|(old, on, _)| *old != pool && *on != stream);
        let (group, graphs) = self.groups.entry(pool).or_default();
        *graphs += 1;
        // `use_mem_pool` calls this too, and may do so within a capture.
        if stream.is_capturing() == Ok(false) {
            // SAFETY: PyTorch asks the same of those who share a pool.
            let announcement = unsafe { group.announce_capture(&stream) }?;
            self.capturing.push((pool, stream, announcement));
        }
        Ok(())
    }

    pub fn end(&mut self, pool: PoolId) {
        self.capturing.retain(|(ended, ..)| *ended != pool);
    }

    /// Ends the announcements that a failed capture may have left, since they prevent every fence.
    /// Returns whether there were any.
    pub fn end_idle_announcements(&mut self) -> bool {
        self.capturing.extract_if(.., |(_, stream, _)| stream.is_capturing() == Ok(false)).count()
            > 0
    }

    /// The memory goes back by itself, once the driver has destroyed the graphs.
    pub fn release(&mut self, pool: PoolId) {
        if let Some((_, graphs)) = self.groups.get_mut(&pool) {
            *graphs -= 1;
            if *graphs == 0 {
                self.groups.remove(&pool);
            }
        }
    }
}
