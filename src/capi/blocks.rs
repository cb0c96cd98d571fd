//! Allocating and freeing: with no stream, with a CUDA stream, and with an attached one.

use super::boundary::{AsPool, Recorder, destroy, known_placement, lock, required};
use super::boundary::{saturate, with_handle};
use crate::{Announcement, Error, MemoryPlacement, MemoryPool, MemoryUsage, Result};
use crate::{SafeMemAllocator, SafeRecorder, Stream};
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Mutex;

/// `streamalloc_stream`. The stream is dropped first, so that its frees are fenced on it.
pub struct Attached {
    announcement: Mutex<Option<Announcement>>,
    stream: Stream,
    pool: MemoryPool,
}

impl AsPool for Attached {
    fn pool(&self) -> &MemoryPool {
        &self.pool
    }
}

#[inline(always)]
fn known_usage(usage: u32) -> Result<MemoryUsage> {
    required(MemoryUsage::from_value(usage), "unknown memory usage")
}

/// Null is freed whatever its placement: it may stand for an allocation refused for that placement.
#[inline(always)]
fn deallocate<H: AsPool>(
    handle: Option<&H>,
    block: *mut c_void,
    placement: u32,
    recorder: Option<&Recorder>,
    free: impl FnOnce(&H, NonNull<u8>, MemoryPlacement, &dyn SafeRecorder) -> Result<()>,
) -> bool {
    with_handle(handle, recorder, |handle, recorder| {
        let Some(block) = NonNull::new(block.cast()) else { return Ok(Ok(())) };
        Ok(free(handle, block, known_placement(placement)?, recorder))
    })
    .is_some()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_allocate(
    pool: Option<&MemoryPool>,
    size: u64,
    alignment: u64,
    placement: u32,
    usage: u32,
    recorder: Option<&Recorder>,
) -> Option<NonNull<u8>> {
    with_handle(pool, recorder, |pool, recorder| {
        let (placement, usage) = (known_placement(placement)?, known_usage(usage)?);
        Ok(pool.allocate(saturate(size), saturate(alignment), placement, usage, recorder))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_deallocate(
    pool: Option<&MemoryPool>,
    block: *mut c_void,
    placement: u32,
    recorder: Option<&Recorder>,
) -> bool {
    // SAFETY: the caller gives up the block.
    deallocate(pool, block, placement, recorder, |pool, block, placement, recorder| unsafe {
        pool.deallocate(block.as_ptr(), placement, recorder)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_allocate_async(
    pool: Option<&MemoryPool>,
    size: u64,
    alignment: u64,
    placement: u32,
    usage: u32,
    stream: *mut c_void,
    recorder: Option<&Recorder>,
) -> Option<NonNull<u8>> {
    with_handle(pool, recorder, |pool, recorder| {
        let (placement, usage) = (known_placement(placement)?, known_usage(usage)?);
        let (size, alignment) = (saturate(size), saturate(alignment));
        // SAFETY: the stream is alive during the call.
        Ok(unsafe { pool.allocate_async(size, alignment, placement, usage, stream, recorder) })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_deallocate_async(
    pool: Option<&MemoryPool>,
    block: *mut c_void,
    placement: u32,
    stream: *mut c_void,
    recorder: Option<&Recorder>,
) -> bool {
    // SAFETY: the caller gives up the block, and the stream is alive during the call.
    deallocate(pool, block, placement, recorder, |pool, block, placement, recorder| unsafe {
        pool.deallocate_async(block, placement, stream, recorder)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_stream_attach(
    pool: Option<&MemoryPool>,
    stream: *mut c_void,
) -> Option<Box<Attached>> {
    with_handle(pool, None, |pool, _| {
        // SAFETY: the caller keeps the stream alive until it detaches it.
        let stream = unsafe { pool.stream_from_raw(stream) }?;
        Ok(Ok(Box::new(Attached { announcement: Mutex::default(), stream, pool: pool.clone() })))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_stream_attach_announced(
    pool: Option<&MemoryPool>,
    stream: *mut c_void,
) -> Option<Box<Attached>> {
    // SAFETY: the caller keeps the stream alive until it detaches it, and announces its captures.
    unsafe {
        streamalloc_stream_attach(pool, stream)
            .inspect(|new| new.stream.assume_announced_captures())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_stream_announce_capture(stream: Option<&Attached>) -> bool {
    with_handle(stream, None, |attached, _| {
        let announcement = attached.stream.announce_capture()?;
        *lock(&attached.announcement) = Some(announcement);
        Ok(Ok(()))
    })
    .is_some()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_stream_end_announcement(stream: Option<&Attached>) -> bool {
    with_handle(stream, None, |attached, _| {
        if attached.pool.is_forked() {
            return Err(Error::Forked);
        }
        let announcement = lock(&attached.announcement).take();
        required(announcement, "no capture is announced").map(drop).map(Ok)
    })
    .is_some()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_stream_detach(stream: Option<Box<Attached>>) -> bool {
    destroy(stream)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_allocate_on(
    stream: Option<&Attached>,
    size: u64,
    alignment: u64,
    placement: u32,
    usage: u32,
    recorder: Option<&Recorder>,
) -> Option<NonNull<u8>> {
    with_handle(stream, recorder, |Attached { pool, stream, .. }, recorder| {
        let (placement, usage) = (known_placement(placement)?, known_usage(usage)?);
        Ok(pool.allocate_on(
            saturate(size),
            saturate(alignment),
            placement,
            usage,
            stream,
            recorder,
        ))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_deallocate_on(
    stream: Option<&Attached>,
    block: *mut c_void,
    placement: u32,
    recorder: Option<&Recorder>,
) -> bool {
    // SAFETY: the caller gives up the block, and has ordered its other streams before this one.
    deallocate(stream, block, placement, recorder, |on, block, placement, recorder| unsafe {
        on.pool.deallocate_on(block, placement, &on.stream, recorder)
    })
}
