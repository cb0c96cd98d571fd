//! The wait that cudarc makes after a copy, arranged so that it really happens.
//!
//! cudarc takes no callback, only a stream to synchronise, and ignores a wait that fails. Two things
//! would fail it while the copy runs on: a global capture on any stream, and an error that some
//! other call has stored in the stream's `CudaContext`.

use crate::{DriverError, Error, Result};
use cudarc::driver::{self as cuda, CudaContext, CudaStream, SyncOnDrop, result, sys};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

/// A guard that waits for the work on `on` when it is dropped.
///
/// It leaves this thread in relaxed capture mode, since nothing of ours runs after the wait.
pub fn wait_on_drop(on: &CudaStream) -> Result<SyncOnDrop<'_>> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the call swaps a thread-local setting with `mode`.
    let relaxed = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result();
    relaxed.map_err(failure("cuThreadExchangeStreamCaptureMode"))?;
    let twin = twin(on).map_err(failure("CudaContext::from_raw_context"))?;
    // An earlier wait failed and broke its capture, which whoever ends that capture is told. A lost
    // device fails every later call by itself.
    _ = twin.context().check_err();
    Ok(SyncOnDrop::sync_stream(twin))
}

pub fn failure(call: &'static str) -> impl Fn(cuda::DriverError) -> Error {
    move |error| DriverError { call, code: error.0 as i32 }.into()
}

/// The same stream under a `CudaContext` of its own, in which nobody else can store an error.
///
/// The guard borrows it, so it is kept for good. It is only two handles, and so serves any later
/// stream that gets the same ones.
fn twin(of: &CudaStream) -> Result<&CudaStream, cuda::DriverError> {
    static TWINS: Mutex<BTreeMap<[usize; 2], &Arc<CudaStream>>> = Mutex::new(BTreeMap::new());
    let context = of.context();
    let handles = [context.cu_ctx().addr(), of.cu_stream().addr()];
    let mut twins = TWINS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(twin) = twins.get(&handles) {
        return Ok(twin);
    }
    let twin = keeping_context(|| {
        // SAFETY: the twin is used only while a stream with these handles is borrowed. It is never
        // dropped, so it does not destroy the context. Wrapping fails only before it owns anything,
        // or in binding the context, which is current already.
        unsafe {
            result::ctx::set_current(context.cu_ctx())?;
            let own = CudaContext::from_raw_context(
                context.ordinal(),
                context.cu_device(),
                context.cu_ctx(),
            )?;
            Ok(&*Box::leak(Box::new(own.wrap_borrowed_stream(of.cu_stream()))))
        }
    })?;
    Ok(twins.entry(handles).or_insert(twin))
}

/// Opening a context makes it current, in the middle of a copy that has chosen its own.
pub fn keeping_context<T>(
    open: impl FnOnce() -> Result<T, cuda::DriverError>,
) -> Result<T, cuda::DriverError> {
    let current = result::ctx::get_current()?.unwrap_or(std::ptr::null_mut());
    let opened = open();
    // SAFETY: it was this thread's context a moment ago.
    unsafe { result::ctx::set_current(current) }.and(opened)
}
