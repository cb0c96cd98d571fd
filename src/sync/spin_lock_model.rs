//! loom cannot see `spin`, so models use its mutex.

pub use super::{Mutex as SpinLock, MutexGuard as SpinGuard};

impl<T> SpinLock<T> {
    pub fn lock_noting(&self, _: impl FnOnce()) -> SpinGuard<'_, T> {
        self.lock()
    }
}

pub fn holds_spin_lock() -> bool {
    false
}
