//! One timeline's fences. Each ends an epoch, and covers every free stamped with an earlier one, in
//! every shard and pool.
//!
//! ```text
//!    finished          in flight            open
//!  ───────────┤finished        ┤fenced               ┤current
//! ```

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, unique_id};

/// A moment on a clock that all timelines share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(pub u64);

impl Epoch {
    /// Ends the last epoch of a stream that gets no more frees.
    pub const LAST: Self = Self(u64::MAX);

    /// Later than every stamp so far.
    pub fn now() -> Self {
        Self(unique_id())
    }
}

pub struct Epochs {
    current: AtomicU64,
    fenced: AtomicU64,
    finished: AtomicU64,
}

impl Epochs {
    pub fn new() -> Self {
        // Stamp 0 is left for what no work of this timeline has used.
        let [current, fenced, finished] = [1, 0, 0].map(AtomicU64::new);
        Self { current, fenced, finished }
    }

    /// The stamp for a free made now. Relaxed is enough: if a fence missed the work before this
    /// free, then the driver has ordered the end of that fence's epoch before this load.
    #[inline(always)]
    pub fn current(&self) -> Epoch {
        Epoch(self.current.load(Relaxed))
    }

    /// Frees stamped before this have a fence.
    pub fn fenced(&self) -> Epoch {
        Epoch(self.fenced.load(Acquire)).max(self.finished())
    }

    /// No queued work uses frees stamped before this.
    #[inline]
    pub fn finished(&self) -> Epoch {
        Epoch(self.finished.load(Acquire))
    }

    /// Ends the current epoch. This must come before the fence that covers it: a free that came in
    /// between might follow work that the fence misses. The caller holds the submission lock.
    pub(super) fn end(&self) -> Epoch {
        let end = Epoch::now();
        self.current.store(end.0, Relaxed);
        end
    }

    /// Makes later stamps those of another timeline.
    pub fn catch_up(&self, other: &Self) {
        self.current.fetch_max(other.current().0, Relaxed);
    }

    pub(super) fn set_fenced(&self, end: Epoch) {
        self.fenced.store(end.0, Release);
    }

    pub(super) fn finish(&self, end: Epoch) {
        self.finished.fetch_max(end.0, Release);
    }
}
