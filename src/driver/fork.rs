//! Tells a forked child from its parent. The child must not touch inherited pools: CUDA is
//! unusable there, and threads that no longer exist may hold their locks.

use crate::sync::{Mutex, MutexGuard, OnceBox, Ordering, plain};
use crate::{Error, Result};

static FORKS: plain::AtomicUsize = plain::AtomicUsize::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(usize);

impl Process {
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn count_fork() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            // Racing threads each add the handler, which is harmless: the count only has to change.
            static WATCH: OnceBox<libc::c_int> = OnceBox::new();
            // SAFETY: the handler only touches an atomic, which is allowed after a fork.
            let watch = || unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            WATCH.get_or_init(|| Box::new(watch()));
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    pub fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(Error::Forked) }
    }
}

/// A locked value of which a forked child gets a new one: its parent's may be locked for good.
pub struct PerProcess<T>(OnceBox<Generation<T>>);

struct Generation<T> {
    process: Process,
    value: Mutex<T>,
    later: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let generation = self.0.get_or_init(|| {
            let process = Process::current();
            Box::new(Generation { process, value: Mutex::default(), later: Self::new() })
        });
        if generation.process.is_current() {
            generation.value.lock()
        } else {
            generation.later.lock()
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use std::sync::Barrier;

    static GATE: Barrier = Barrier::new(2);

    /// The parent's thread stops in the middle of making it.
    struct Slow(u32);

    impl Default for Slow {
        fn default() -> Self {
            if std::thread::current().name() == Some("maker") {
                (0..2).for_each(|_| _ = GATE.wait());
            }
            Self(0)
        }
    }

    fn child_sees_a_new_value(shared: &PerProcess<Slow>) -> bool {
        // SAFETY: the child only allocates, which the C library allows, and never returns.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(15);
                libc::_exit(shared.lock().0 as i32);
            }
            libc::waitpid(child, &mut status, 0) == child && status == 0
        }
    }

    #[test]
    fn a_child_waits_for_no_thread_that_was_making_or_holding_the_value() {
        static SHARED: PerProcess<Slow> = PerProcess::new();
        let maker = std::thread::Builder::new().name("maker".into()).spawn(|| SHARED.lock().0 = 7);
        GATE.wait();
        let while_made = child_sees_a_new_value(&SHARED);
        GATE.wait();
        maker.unwrap().join().unwrap();
        let held = SHARED.lock();
        assert!(while_made && child_sees_a_new_value(&SHARED) && held.0 == 7);
    }
}
