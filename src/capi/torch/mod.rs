//! The functions that PyTorch's `CUDAPluggableAllocator` loads.

mod c10;
pub mod device;
mod graph_pools;

use super::boundary::{guard, required};
use crate::{Backend, Error};
use crate::{ErrorCode, MemoryPlacement, MemoryPool, Result, SafeRecorder, Severity};
use device::{CallStream, Device};
pub use graph_pools::PoolId;
use std::ffi::{c_int, c_void};
use std::fmt;
use std::io::Write;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// PyTorch's device index is an `int8_t`. The pools are never dropped, since tensors are freed up
/// to the very end of the process.
static DEVICES: [OnceLock<Box<Device>>; 128] = [const { OnceLock::new() }; 128];

/// Training queues seconds of work, and would rather wait for it than run out of memory.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(60);

struct Stderr;

impl SafeRecorder for Stderr {
    fn report_error(&self, _: ErrorCode, text: fmt::Arguments<'_>) {
        self.report_message(Severity::Error, text);
    }

    fn report_message(&self, _: Severity, text: fmt::Arguments<'_>) {
        // There is nowhere else to say that stderr is closed.
        _ = writeln!(std::io::stderr(), "streamalloc: {text}");
    }
}

fn slot(device: c_int) -> Option<&'static OnceLock<Box<Device>>> {
    DEVICES.get(usize::try_from(device).ok()?)
}

fn open(device: c_int) -> Result<&'static Device> {
    let slot = required(slot(device), "no such device index")?;
    if let Some(opened) = slot.get() {
        return Ok(opened);
    }
    let mut builder = MemoryPool::builder().device(device.cast_unsigned());
    if let Some(limit) = std::env::var_os("STREAMALLOC_TORCH_LIMIT") {
        let limit = limit.to_str().and_then(|limit| limit.parse().ok());
        let limit = required(limit, "STREAMALLOC_TORCH_LIMIT is not a number of bytes")?;
        builder = builder.limit(MemoryPlacement::Gpu, limit);
    }
    let pool = builder.reclaim_timeout(RECLAIM_TIMEOUT).recorder(Arc::new(Stderr)).build()?;
    let new_device = Box::new(Device::new(pool)?);
    // If another thread was first, this pool goes unused.
    let opened = slot.get_or_init(|| new_device);
    // PyTorch's kernels read other devices' tensors wherever the hardware allows, and no hook says so.
    for other in all_opened().filter(|&other| !std::ptr::eq(other, &**opened)) {
        grant_access(other, opened).and(grant_access(opened, other))?;
    }
    Ok(opened)
}

fn grant_access(owner: &Device, peer: &Device) -> Result<()> {
    let Backend::Cuda { device } = peer.pool.backend() else { return Ok(()) };
    match owner.pool.grant_peer_access(device) {
        Err(Error::NoPeerAccess { .. }) => Ok(()),
        granted => granted,
    }
}

fn opened(device: c_int) -> Result<&'static Device> {
    required(
        slot(device).and_then(|slot| Some(&**slot.get()?)),
        "that device has had no allocation",
    )
}

fn all_opened() -> impl Iterator<Item = &'static Device> {
    DEVICES.iter().filter_map(|slot| Some(&**slot.get()?))
}

/// PyTorch would take null for a tensor's address, so a failure throws. `is_permanent` says whether
/// `stream` is never destroyed.
fn allocate_or_throw(
    size: usize,
    device: c_int,
    stream: CallStream,
    is_permanent: impl FnOnce() -> bool,
) -> Option<NonNull<u8>> {
    if size == 0 {
        return None;
    }
    // Thrown from outside the guard, which a foreign exception may not cross.
    match guard(&Stderr, || Ok(open(device).and_then(|at| at.allocate(size, stream, is_permanent))))
    {
        Some(Ok(block)) => Some(block),
        // Libraries that retry with a smaller batch look for PyTorch's own words.
        Some(Err(error)) if error.is_out_of_memory() => {
            c10::throw_out_of_memory(format_args!("CUDA out of memory. streamalloc: {error}"))
        }
        Some(Err(error)) => c10::throw(format_args!("streamalloc: {error}")),
        None => c10::throw(format_args!("streamalloc: internal error")),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn streamalloc_torch_tensor_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> Option<NonNull<u8>> {
    let is_permanent = || stream.is_null() || c10::current_own_stream(device) == Some(stream);
    // SAFETY: the stream is alive during the call, and is kept only if PyTorch made it.
    allocate_or_throw(size, device, unsafe { CallStream::new(stream) }, is_permanent)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn streamalloc_torch_ordered_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> Option<NonNull<u8>> {
    // SAFETY: this function's caller promises never to destroy the stream.
    allocate_or_throw(size, device, unsafe { CallStream::new(stream) }, || true)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_ordered_free(
    block: *mut c_void,
    _size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    if let Some(block) = NonNull::new(block.cast()) {
        guard(&Stderr, || {
            // SAFETY: PyTorch gives up the block, and has named each other stream that used it.
            opened(device).map(|device| unsafe { device.free(block, stream.addr()) })
        });
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_record_stream(block: *mut c_void, stream: *mut c_void) {
    guard(&Stderr, || {
        // PyTorch does not say whose block it is.
        let block = NonNull::new(block.cast());
        all_opened()
            .for_each(|device| _ = block.map(|block| device.record_stream(block, stream.addr())));
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_empty_cache() {
    all_opened().for_each(|device| _ = guard(&Stderr, || Ok(device.empty_cache())));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_set_memory_fraction(fraction: f64, device: c_int) {
    guard(&Stderr, || Ok(open(device)?.set_memory_fraction(fraction)));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_begin_pool(
    device: c_int,
    pool: PoolId,
    _: *const c_void,
) {
    guard(&Stderr, || {
        let handle = c10::current_own_stream(device);
        // SAFETY: PyTorch never destroys its own streams.
        open(device)?.begin_pool(pool, handle.map(|handle| unsafe { CallStream::new(handle) }))
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_end_pool(device: c_int, pool: PoolId) {
    guard(&Stderr, || opened(device)?.graph_pools().map(|mut pools| pools.end(pool)));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_release_pool(device: c_int, pool: PoolId) {
    guard(&Stderr, || opened(device)?.graph_pools().map(|mut pools| pools.release(pool)));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_segment_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> Option<NonNull<u8>> {
    // SAFETY: the stream is alive during the call, and is not kept.
    let stream = unsafe { CallStream::new(stream) };
    guard(&Stderr, || Ok(open(device)?.allocate_finished(size, stream)))?.ok()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_segment_free(
    block: *mut c_void,
    _size: usize,
    device: c_int,
    _stream: *mut c_void,
) {
    if let Some(block) = NonNull::new(block.cast()) {
        // SAFETY: PyTorch gives up the segment.
        guard(&Stderr, || unsafe { opened(device)?.free_segment(block) });
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_torch_pool(device: c_int) -> Option<&'static MemoryPool> {
    opened(device).ok().map(|device| &device.pool)
}
