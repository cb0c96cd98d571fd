//! One device's pool, and what PyTorch expects of an allocator beyond stream order.
//!
//! Programs rely on PyTorch never moving memory between streams, and so read tensors on other streams
//! without `record_stream`. Every stream here therefore has device-wide fences. PyTorch passes a free
//! the stream that *allocated* the block, which may have been destroyed by then.

use super::graph_pools::{GraphPools, PoolId};
use crate::MemoryPlacement::Gpu;
use crate::MemoryUsage::Generic;
use crate::capi::boundary::lock;
use crate::{Error, MemoryPool, Result, SafeRecorder, Stream};
use hashbrown::HashMap;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard};

/// PyTorch's own. Textures need it.
const ALIGN: usize = 512;

pub struct Device {
    pub pool: MemoryPool,
    /// What a memory fraction is a share of.
    capacity: usize,
    /// By handle, the streams that are never destroyed.
    streams: Mutex<HashMap<usize, Stream>>,
    /// Stands for every other stream, since its fences cover them all.
    any_stream: Stream,
    graph_pools: Mutex<GraphPools>,
}

/// A `CUstream` that is alive until the call from PyTorch returns.
#[derive(Clone, Copy)]
pub struct CallStream(*mut c_void);

impl CallStream {
    /// # Safety
    /// The stream outlives the result. If it is said to be permanent, it is never destroyed.
    pub unsafe fn new(stream: *mut c_void) -> Self {
        Self(stream)
    }
}

/// Whole multiples leave no slivers between blocks.
fn pad_size(size: usize) -> usize {
    size.checked_next_multiple_of(ALIGN).unwrap_or(size)
}

impl Device {
    pub fn new(pool: MemoryPool) -> Result<Self> {
        let (capacity, any_stream) = (pool.stats(Gpu).limit_bytes, pool.create_stream()?);
        _ = any_stream.launch_handle();
        any_stream.enable_device_wide_fences();
        Ok(Self {
            pool,
            capacity,
            streams: Mutex::default(),
            any_stream,
            graph_pools: Mutex::default(),
        })
    }

    fn recorder(&self) -> &dyn SafeRecorder {
        &**self.pool.recorder()
    }

    /// Fails in a forked child, such as a data loader's worker, where the lock may be stuck.
    fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
        if self.pool.is_forked() { Err(Error::Forked) } else { Ok(lock(mutex)) }
    }

    pub fn graph_pools(&self) -> Result<MutexGuard<'_, GraphPools>> {
        self.lock(&self.graph_pools)
    }

    /// Wraps `stream` for good if it `is_permanent`. None for any other, and for the per-thread stream.
    fn wrap_stream(
        &self,
        stream: CallStream,
        is_permanent: impl FnOnce() -> bool,
    ) -> Result<Option<Stream>> {
        let mut streams = self.lock(&self.streams)?;
        if let Some(known) = streams.get(&stream.0.addr()) {
            return Ok(Some(known.clone()));
        }
        // SAFETY: it is never destroyed.
        let wrapped = is_permanent().then(|| unsafe { self.pool.stream_from_raw(stream.0) }.ok());
        Ok(wrapped.flatten().inspect(|wrapped| {
            wrapped.enable_device_wide_fences();
            streams.insert(stream.0.addr(), wrapped.clone());
        }))
    }

    /// `handle` is only a key, since its stream may have been destroyed.
    fn find_stream(&self, handle: usize) -> Result<Stream> {
        Ok(self.lock(&self.streams)?.get(&handle).unwrap_or(&self.any_stream).clone())
    }

    pub fn allocate(
        &self,
        size: usize,
        stream: CallStream,
        is_permanent: impl FnOnce() -> bool,
    ) -> Result<NonNull<u8>> {
        let Some(stream) = self.wrap_stream(stream, is_permanent)? else {
            // A permanent stream may have this handle by the time of the free.
            let block = self.allocate_finished(size, stream)?;
            return self.pool.record_stream(block, Gpu, &self.any_stream).map(|()| block);
        };
        let allocate =
            || self.pool.allocate_on(pad_size(size), ALIGN, Gpu, Generic, &stream, self.recorder());
        allocate().or_else(|error| {
            let can_retry = error.is_out_of_memory() && stream.is_capturing() == Ok(false);
            if can_retry && self.graph_pools()?.end_idle_announcements() {
                allocate()
            } else {
                Err(error)
            }
        })
    }

    /// A block that no queued work uses.
    pub fn allocate_finished(&self, size: usize, stream: CallStream) -> Result<NonNull<u8>> {
        // SAFETY: the stream is alive during the call.
        unsafe {
            self.pool.allocate_async(pad_size(size), ALIGN, Gpu, Generic, stream.0, self.recorder())
        }
    }

    /// # Safety
    /// The caller gives up the block.
    pub unsafe fn free(&self, block: NonNull<u8>, stream: usize) {
        // A forked child frees its parent's tensors as it ends.
        if let Ok(stream) = self.find_stream(stream) {
            // SAFETY: the caller's promise. The pool reports a failure.
            _ = unsafe { self.pool.deallocate_on(block, Gpu, &stream, self.recorder()) };
        }
    }

    /// Releases the memory once the device is done with it, as `cudaFree` does.
    ///
    /// # Safety
    /// The caller gives up the block.
    pub unsafe fn free_segment(&self, block: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.free(block, usize::MAX) };
        self.empty_cache()
    }

    /// It ignores a block that is another device's.
    pub fn record_stream(&self, block: NonNull<u8>, stream: usize) {
        _ = self
            .find_stream(stream)
            .and_then(|stream| self.pool.record_stream(block, Gpu, &stream));
    }

    pub fn empty_cache(&self) -> Result<()> {
        self.graph_pools()?.end_idle_announcements();
        self.pool.trim()
    }

    pub fn set_memory_fraction(&self, fraction: f64) -> Result<()> {
        self.pool.set_limit(Gpu, (fraction * self.capacity as f64) as usize)
    }

    /// `stream` is the one that will capture, if it is never destroyed.
    pub fn begin_pool(&self, pool: PoolId, stream: Option<CallStream>) -> Result<()> {
        let stream = stream.map(|stream| self.wrap_stream(stream, || true)).transpose()?.flatten();
        // An announcement on any stream keeps device-wide fences out of the capture.
        let stream = stream.map_or_else(|| self.pool.create_stream(), Ok)?;
        self.graph_pools()?.begin(pool, stream)
    }
}
