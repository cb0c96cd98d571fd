//! A device's primary context, and whether it is still the one that was retained.
//!
//! A reset keeps the context's handle, and leaves those of its streams and events dangling. Nothing
//! announces it, but the context's id changes. So calls ask for that before they pass a handle.

use super::api::{Api, Handle, status};
use crate::{DriverError, Error, Result};
use std::ffi::c_int;

const RESET: Error =
    Error::Driver(DriverError { call: "cuCtxGetId", code: DriverError::CONTEXT_DESTROYED });

/// Retained for the life of the process, as the CUDA runtime does: work and events may outlast the
/// pool, and a new context takes hundreds of milliseconds.
pub struct Context {
    api: &'static Api,
    handle: Handle,
    /// None before CUDA 12.
    id: Option<u64>,
}

impl Context {
    pub fn retain(api: &'static Api, device: c_int) -> Result<Self> {
        let (mut handle, mut id) = (0, 0);
        // SAFETY: both calls only write through the references.
        let has_id = unsafe {
            api.cuDevicePrimaryCtxRetain(&mut handle, device)?;
            api.cuCtxGetId(handle, &mut id).is_ok()
        };
        Ok(Self { api, handle, id: has_id.then_some(id) })
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Differs before and after a reset. A handle is an address, so its top bits are free.
    pub fn identity(&self) -> u64 {
        self.handle as u64 ^ (self.id.unwrap_or(0) << 48)
    }

    /// Fails after a reset, and in a stream callback.
    #[inline]
    pub fn check_takes_work(&self) -> Result<()> {
        let (Some(ours), mut id) = (self.id, 0) else { return Ok(()) };
        // SAFETY: a primary context's handle outlasts a reset, and its id never comes back.
        match unsafe { self.api.cuCtxGetId(self.handle, &mut id) } {
            Ok(()) if id == ours => Ok(()),
            Ok(()) | Err(RESET) => Err(RESET),
            refused if status(&refused) == Some(DriverError::NOT_PERMITTED) => refused,
            // Any other failure is for the call that follows to report.
            Err(_) => Ok(()),
        }
    }

    /// Fails after a reset.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Err(RESET) = self.check_takes_work() { Err(RESET) } else { Ok(()) }
    }

    pub fn enter<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_takes_work()?;
        // SAFETY: the context is retained for good.
        unsafe { with_current(self.api, self.handle, call) }
    }
}

/// Runs `call` with `context` current, and leaves the thread's context as it was.
///
/// # Safety
/// The context is alive.
pub unsafe fn with_current<T>(
    api: &Api,
    context: Handle,
    call: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let mut current = 0;
    // SAFETY: the call only writes through the reference. Unlike a push, it takes no lock.
    if unsafe { api.cuCtxGetCurrent(&mut current) }.is_ok() && current == context {
        return call();
    }
    // SAFETY: the caller's promise.
    unsafe { api.cuCtxPushCurrent_v2(context) }?;
    let result = call();
    // SAFETY: it pops what was just pushed.
    _ = unsafe { api.cuCtxPopCurrent_v2(&mut 0) };
    result
}
