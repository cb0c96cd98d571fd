//! Whether a stream keeps running into other threads at a lock that they share.

use crate::sync::{Ordering::Relaxed, plain};

/// A collision outweighs this many clear runs, and this much weight makes a stream contended.
const COLLISION: u32 = 16;
const CONTENDED: u32 = 256;
/// The operations that it then stays contended for, before it tries sharing again.
const TERM: u32 = 1 << 15;

/// Only a hint, so threads that share a stream may lose updates.
#[derive(Default)]
pub struct Contention(plain::AtomicU32);

impl Contention {
    #[inline(always)]
    pub fn is_high(&self) -> bool {
        self.0.load(Relaxed) >= CONTENDED
    }

    #[cold]
    pub fn collide(&self) {
        let weight = self.0.load(Relaxed) + COLLISION;
        self.0.store(if weight >= CONTENDED { CONTENDED + TERM } else { weight }, Relaxed);
    }

    /// Counts an operation that met no other thread.
    #[inline(always)]
    pub fn pass(&self) {
        match self.0.load(Relaxed) {
            0 => {}
            weight => self.0.store(weight - 1, Relaxed),
        }
    }
}
