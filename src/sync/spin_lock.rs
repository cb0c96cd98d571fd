//! The lock of the allocation fast paths.

use spin::mutex::{SpinMutex, SpinMutexGuard};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};

thread_local!(static SPIN_LOCKS_HELD: Cell<usize> = const { Cell::new(0) });

/// Whether this thread holds a spin lock. Tracked only with debug assertions.
pub fn holds_spin_lock() -> bool {
    SPIN_LOCKS_HELD.get() > 0
}

/// A lock for a few dozen instructions. No driver call, heap allocation, log line or callback
/// may run under it. Aligned so that two locks never share a prefetched pair of cache lines.
#[derive(Default)]
#[repr(align(128))]
pub struct SpinLock<T>(SpinMutex<T>);

pub struct SpinGuard<'a, T>(SpinMutexGuard<'a, T>);

impl<T> SpinLock<T> {
    pub fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        self.lock_noting(|| ())
    }

    /// Calls `collide` first if another thread has the lock.
    #[inline(always)]
    pub fn lock_noting(&self, collide: impl FnOnce()) -> SpinGuard<'_, T> {
        let guard = match self.0.try_lock() {
            Some(guard) => guard,
            None => {
                collide();
                self.lock_contended()
            }
        };
        if cfg!(debug_assertions) {
            SPIN_LOCKS_HELD.set(SPIN_LOCKS_HELD.get() + 1);
        }
        SpinGuard(guard)
    }

    /// Backs off steeply: a holder left alone keeps its cache lines and does many operations
    /// for the price of one hand-over. Then yields, in case the holder was descheduled, and in
    /// the end sleeps, since a yield never runs a holder of lower priority.
    #[cold]
    fn lock_contended(&self) -> SpinMutexGuard<'_, T> {
        let mut round = 0_u32;
        loop {
            match round {
                ..5 => (0..16 << round).for_each(|_| std::hint::spin_loop()),
                5..25 => std::thread::yield_now(),
                _ => std::thread::sleep(std::time::Duration::from_micros(20)),
            }
            round = round.saturating_add(1);
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;
    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            SPIN_LOCKS_HELD.set(SPIN_LOCKS_HELD.get() - 1);
        }
    }
}
