//! Locks, waits and threads. Only this module names `spin`, atomics or `loom`.

mod backoff;
mod blocking_pool;
mod copy_pool;
mod mutex;
mod poller;
#[cfg_attr(loom, path = "spin_lock_model.rs")]
mod spin_lock;
pub mod thread;

pub use backoff::{Backoff, Deadline};
pub use blocking_pool::BlockingPool;
pub use copy_pool::CopyPool;
pub use mutex::{Condvar, Mutex};
pub use poller::{Poller, WaitId, scale_interval};
pub use spin_lock::{SpinGuard, SpinLock, holds_spin_lock};

#[cfg(loom)]
use loom::sync as primitives;
#[cfg(not(loom))]
use std::sync as primitives;

/// For statics. Each thread that finds one empty makes a value, and the first is kept. So a forked child
/// never waits for a thread that it lacks.
pub use once_cell::race::OnceBox;
pub use primitives::MutexGuard;
pub use primitives::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
/// Atomics that models need not explore: they can sit in statics and signal handlers.
pub use std::sync::atomic as plain;
pub use std::sync::{Arc, OnceLock, Weak};

use std::cell::Cell;

/// Chooses a small value under loom, so that models reach the slow paths and stay short.
pub const fn tiny_in_models(real: usize, tiny: usize) -> usize {
    if cfg!(loom) { tiny } else { real }
}

/// A process-wide value, which loom rebuilds for each execution.
macro_rules! global {
    (static $name:ident: $type:ty = $value:expr;) => {
        #[cfg(not(loom))]
        static $name: $type = $value;
        #[cfg(loom)]
        loom::lazy_static! { static ref $name: $type = $value; }
    };
}
pub(crate) use global;

/// A number that this process has not used before. Never 0 or 1.
pub fn unique_id() -> u64 {
    static NEXT: plain::AtomicU64 = plain::AtomicU64::new(2);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A small number that stays with the calling thread.
#[inline]
pub fn thread_number() -> usize {
    static NEXT: plain::AtomicUsize = plain::AtomicUsize::new(1);
    // No destructor, so it can be read while the thread exits.
    thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}
