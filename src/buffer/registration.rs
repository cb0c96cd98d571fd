//! Someone else's memory, pinned for as long as we own it.

use super::span::Span;
use crate::driver::check_registrable;
use crate::stream::{Dependencies, retry};
use crate::{Error, MemoryPlacement::CpuPinned, MemoryPool, Result};
use std::any::Any;
use std::io::ErrorKind;
use std::mem::ManuallyDrop;
use std::ops::Range;

pub struct Registration {
    /// Empty if there was nothing to register.
    addresses: Range<usize>,
    /// Leaked, unless the GPU is known to be done with it.
    owner: ManuallyDrop<Box<dyn Any + Send + Sync>>,
}

impl Registration {
    /// After an error the owner comes back.
    pub fn new<T, O: AsRef<[T]> + Send + Sync + 'static>(
        pool: &MemoryPool,
        owner: O,
    ) -> Result<(Self, Span), (Error, O)> {
        // Boxed first, since the elements may lie inside it.
        let owner = Box::into_raw(Box::new(owner));
        // SAFETY: the box is whole. Nothing touches it again until the elements are no longer used.
        let span = Span::of(unsafe { &*owner }.as_ref());
        let addresses = span.start..span.start + span.len * size_of::<T>();
        // SAFETY: as above.
        let (registered, owner) =
            unsafe { (register(pool, addresses.clone()), Box::from_raw(owner)) };
        match registered {
            Ok(()) => Ok((Self { addresses, owner: ManuallyDrop::new(owner) }, span)),
            Err(error) => Err((error, *owner)),
        }
    }

    /// Unpins the memory and drops its owner, on another thread, once `dependencies` are satisfied.
    pub fn release(self, pool: &MemoryPool, dependencies: Dependencies) {
        let core = pool.core();
        let (driver, recorder) = (core.driver().clone(), core.recorder.clone());
        let scheduled =
            core.deferred_releases.add(self.addresses.clone(), dependencies, move || {
                // SAFETY: it was registered, and every use of it is over.
                let unregister = || retry(|| unsafe { driver.unregister(self.addresses.start) });
                match if self.addresses.is_empty() { Ok(()) } else { unregister() } {
                    Err(error) if !error.is_permanent() => error.report_to(&*recorder),
                    _ => drop(ManuallyDrop::into_inner(self.owner)),
                }
            });
        scheduled.unwrap_or_else(|error| error.report_to(&*core.recorder));
    }
}

/// # Safety
/// `addresses` are readable until they are unregistered.
unsafe fn register(pool: &MemoryPool, addresses: Range<usize>) -> Result<()> {
    let core = pool.core();
    core.process().check()?;
    if addresses.is_empty() {
        return Ok(());
    }
    check_registrable(pool.backend(), addresses.clone())?;
    let timeout = core.arena(CpuPinned).settings().reclaim_timeout;
    if !core.deferred_releases.wait_for_range(addresses.clone(), timeout) {
        let action = "register memory whose earlier registration is still in use by the GPU";
        return Err(Error::Io { action, kind: ErrorKind::TimedOut });
    }
    // SAFETY: the caller's promise.
    unsafe { core.driver().register(addresses.start, addresses.len()) }
}
