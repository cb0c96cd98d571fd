//! A mutex and a condition variable that ignore poisoning.

use super::{MutexGuard, primitives, thread};
use std::sync::{PoisonError, TryLockError};
use std::time::{Duration, Instant};

/// A sleeping lock, for work that calls the driver or the process heap.
#[derive(Debug, Default)]
pub struct Mutex<T>(primitives::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(primitives::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As `lock`, but yields instead of sleeping for the first `spin_duration`.
    pub fn lock_spinning(&self, spin_duration: Duration) -> MutexGuard<'_, T> {
        let mut start = None;
        loop {
            if let Some(guard) = self.try_lock() {
                return guard;
            }
            if start.get_or_insert_with(Instant::now).elapsed() >= spin_duration {
                return self.lock();
            }
            thread::yield_now();
        }
    }

    pub fn into_inner(self) -> T {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// Wakes threads that sleep on a [`Mutex`].
#[derive(Default)]
pub struct Condvar(primitives::Condvar);

impl Condvar {
    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    /// Sleeps until woken, or for at most `timeout`. Models have no clock, and cannot be given one.
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>, timeout: Duration) -> MutexGuard<'a, T> {
        self.0.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
    }
}
