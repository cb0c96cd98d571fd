//! What the fast paths read about a stream, without a lock.

use super::registry::{self, Capturable};
use crate::sync::{AtomicU32, Ordering::Relaxed};

/// What may be queued on a stream. It only increases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Exposure(u32);

impl Exposure {
    /// Nothing.
    pub const UNUSED: Self = Self(0);
    /// Only this crate's copies and fills, which own the host memory that they touch.
    pub const COPIES: Self = Self(1);
    /// Any work, or waits for any.
    pub const WORK: Self = Self(2);
    /// The work of every stream. Only the state of calls without a stream has this.
    pub const DEVICE: Self = Self(3);
}

/// Why a stream may be capturing. The values are summed in one word.
#[derive(Clone, Copy)]
pub enum CaptureReason {
    /// A capture is announced. Set under the submission lock, and at most once.
    Announced = 1,
    /// Other code may begin a capture at any time. Counted once for each wrapper.
    Shared = 2,
}

pub struct StreamFlags {
    exposure: AtomicU32,
    capture_reasons: AtomicU32,
}

impl StreamFlags {
    pub fn new(exposure: Exposure) -> Self {
        Self { exposure: AtomicU32::new(exposure.0), capture_reasons: AtomicU32::new(0) }
    }

    /// Relaxed is enough: whoever frees a block is already ordered after the calls that queued work
    /// on it.
    #[inline(always)]
    pub fn exposure(&self) -> Exposure {
        Exposure(self.exposure.load(Relaxed))
    }

    /// The caller holds the submission lock.
    pub fn raise_exposure(&self, exposure: Exposure) {
        if self.exposure() < exposure {
            self.exposure.store(exposure.0, Relaxed);
        }
    }

    #[inline(always)]
    pub fn may_be_capturing(&self) -> bool {
        self.capture_reasons.load(Relaxed) != 0
    }

    #[inline(always)]
    pub fn is_announced(&self) -> bool {
        self.capture_reasons.load(Relaxed) & CaptureReason::Announced as u32 != 0
    }

    /// Adds or removes a reason, and updates the stream's `entry` in the registry to match.
    pub fn update_reason(
        &self,
        reason: CaptureReason,
        is_added: bool,
        position: usize,
        entry: Capturable,
    ) {
        registry::update_capturable(position, || {
            let (reasons, step) = (self.capture_reasons.load(Relaxed), reason as u32);
            self.capture_reasons
                .store(if is_added { reasons + step } else { reasons - step }, Relaxed);
            self.may_be_capturing()
                .then(|| Capturable { is_announced: self.is_announced(), ..entry })
        });
    }
}
