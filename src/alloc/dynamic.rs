//! Stream-ordered calls whose placement, usage and recorder are chosen at each call, as another
//! language's bindings need.

use crate::arena::Caller;
use crate::driver::{CaptureStatus, RawStream};
use crate::pool::{AllocationArgs, Core};
use crate::{Error, MemoryPlacement, MemoryPool, MemoryUsage, Result, SafeRecorder, Stream};
use std::ffi::c_void;
use std::ptr::NonNull;

/// Each of these takes its arguments as [`SafeMemAllocator`](crate::SafeMemAllocator) does, and
/// reports every error to `recorder`.
impl MemoryPool {
    /// Allocates in the order of `stream`.
    ///
    /// # Errors
    /// As [`SafeMemAllocator::allocate`](crate::SafeMemAllocator::allocate).
    #[inline(always)]
    pub fn allocate_on(
        &self,
        size: usize,
        alignment: usize,
        placement: MemoryPlacement,
        usage: MemoryUsage,
        stream: &Stream,
        recorder: &dyn SafeRecorder,
    ) -> Result<NonNull<u8>> {
        let args = AllocationArgs::new(size, alignment, placement, usage);
        self.core().serve(args, Caller::stream(stream.state()), recorder)
    }

    /// Frees behind the work now queued on `stream`.
    ///
    /// # Errors
    /// As [`SafeMemAllocator::deallocate`](crate::SafeMemAllocator::deallocate).
    ///
    /// # Safety
    /// If a block is live at that address, the caller gives it up, and `stream` has waited for any
    /// other that used it.
    #[inline(always)]
    pub unsafe fn deallocate_on(
        &self,
        block: NonNull<u8>,
        placement: MemoryPlacement,
        stream: &Stream,
        recorder: &dyn SafeRecorder,
    ) -> Result<()> {
        let caller = Caller::stream(stream.state());
        self.core().free(placement, (block.addr().get(), 0), caller, Some(recorder))
    }

    /// As [`allocate_on`](Self::allocate_on), for a `CUstream` that may be destroyed as soon as the
    /// call returns. No queued work uses the block. At the limit it may fence the whole device.
    ///
    /// # Errors
    /// Also [`Error::BadStream`], for a stream of another device.
    ///
    /// # Safety
    /// The stream is alive during the call.
    #[inline]
    pub unsafe fn allocate_async(
        &self,
        size: usize,
        alignment: usize,
        placement: MemoryPlacement,
        usage: MemoryUsage,
        stream: *mut c_void,
        recorder: &dyn SafeRecorder,
    ) -> Result<NonNull<u8>> {
        let (core, raw) = (self.core(), RawStream(stream.expose_provenance()));
        let args = AllocationArgs::new(size, alignment, placement, usage);
        let is_created = !raw.is_default() && raw != RawStream::PER_THREAD;
        let capturing = || {
            core.process().check()?;
            if !is_created {
                return Ok(None);
            }
            // A stream whose frees would be refused gets no block.
            core.driver().check_stream(raw)?;
            is_captured(core, raw)?
                .then(|| Stream::wrap_for_allocation(core.device_context(), raw))
                .transpose()
        };
        match capturing().inspect_err(|error| error.report_to(recorder))? {
            // Only a block that comes in the stream's order is held for its graph.
            Some(stream) => core.serve(args, Caller::stream(stream.state()), recorder),
            None => core.serve(args, core.streamless(), recorder),
        }
    }

    /// As [`deallocate_on`](Self::deallocate_on), for a `CUstream` that may be destroyed as soon as
    /// the call returns. So each call records a fence. On the per-thread stream, that covers the
    /// whole device.
    ///
    /// # Errors
    /// Also [`Error::BadStream`], and [`Error::Capturing`] while the per-thread stream is.
    ///
    /// # Safety
    /// As `deallocate_on`. During the call the stream is alive, and no capture begins or ends on it.
    pub unsafe fn deallocate_async(
        &self,
        block: NonNull<u8>,
        placement: MemoryPlacement,
        stream: *mut c_void,
        recorder: &dyn SafeRecorder,
    ) -> Result<()> {
        let (core, raw) = (self.core(), RawStream(stream.expose_provenance()));
        let free = |caller: Caller<'_>| {
            core.free(placement, (block.addr().get(), 0), caller, Some(recorder))
        };
        let route = || {
            core.process().check()?;
            let is_captured = is_captured(core, raw)?;
            if raw == RawStream::PER_THREAD {
                let refusal = Error::Capturing { action: "free on the per-thread stream" };
                return if is_captured { Err(refusal) } else { Ok(free(core.streamless())) };
            }
            if !is_captured && let Some(id) = core.driver().stream_id(raw)? {
                let free_on = |state: &_| free(Caller::stream(state));
                if let Some((freed, fenced)) =
                    core.borrowed_streams.with_handle(raw, id, free_on)?
                {
                    _ = core.conclude(core.arena(placement), fenced, recorder);
                    return Ok(freed);
                }
                if core.arena(placement).health().is_sealed() {
                    return core.driver().check_stream(raw).map(|()| free(core.streamless()));
                }
            }
            // Dropping it fences the free.
            let stream = self.adopt_stream(raw, ())?;
            Ok(free(Caller::stream(stream.state())))
        };
        route().inspect_err(|error| error.report_to(recorder))?
    }
}

fn is_captured(core: &Core, raw: RawStream) -> Result<bool> {
    let driver = core.driver();
    // The per-thread stream is a blocking one, so the default stream reveals its captures. That
    // question needs no current context.
    let is_clear = match raw {
        RawStream::PER_THREAD => driver.query_capture(RawStream::LEGACY)? == CaptureStatus::Idle,
        _ => !raw.is_default() && driver.is_surely_uncaptured(raw),
    };
    Ok(!is_clear && driver.query_capture(raw)? != CaptureStatus::Idle)
}
