//! CUDA calls made beside the pool.

use anyhow::Result;
use cudarc::driver::sys::CUmemPool_attribute::{
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH,
};
use cudarc::driver::{CudaContext, CudaEvent, result, sys};
use std::alloc::Layout;
use std::ffi::c_void;
use std::ptr::{NonNull, from_mut, without_provenance_mut};
use std::sync::Arc;
use std::time::Duration;
use streamalloc::{Stream, StreamOrderedAllocator};

const KERNELS: &str = concat!(include_str!("../../../../examples/kernels.ptx"), "\0");

/// GPU 0, with a kernel that keeps a stream busy for a given time.
pub struct Device {
    context: Arc<CudaContext>,
    delay: usize,
}

impl Device {
    /// Also makes its context current on this thread.
    pub fn open() -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: the PTX is NUL-terminated, and the module is never unloaded.
        let delay = unsafe {
            let module = result::module::load_data(KERNELS.as_ptr().cast())?;
            let function = result::module::get_function(module, c"delay".into())?;
            // Left until the first launch, loading would wait for running kernels.
            sys::cuFuncLoad(function).result()?;
            function as usize
        };
        Ok(Self { context, delay })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Queues a kernel of one thread, so that many streams can run theirs at once.
    pub fn delay(&self, stream: &Stream, time: Duration) -> Result<()> {
        self.context.bind_to_thread()?;
        let mut ns = time.as_nanos() as u64;
        let (one, arguments) = ((1, 1, 1), &mut [from_mut(&mut ns).cast()]);
        let raw = stream.as_raw().cast();
        // SAFETY: the argument is the kernel's, and the stream is alive.
        Ok(unsafe { result::launch_kernel(self.delay as _, one, one, 0, raw, arguments) }?)
    }
}

pub fn record(event: &CudaEvent, stream: &Stream) -> Result<()> {
    // SAFETY: both are alive.
    Ok(unsafe { result::event::record(event.cu_event(), stream.as_raw().cast()) }?)
}

/// A block from `cuMemHostAlloc`. Making or dropping it needs a current context.
pub struct HostBlock(*mut c_void);

// SAFETY: any thread may free the block.
unsafe impl Send for HostBlock {}

impl HostBlock {
    pub fn new(size: usize) -> Self {
        // SAFETY: the memory is never read.
        Self(unsafe { result::malloc_host(size, sys::CU_MEMHOSTALLOC_DEVICEMAP) }.unwrap())
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: the block is ours and unused.
        unsafe { result::free_host(self.0) }.unwrap();
    }
}

/// The driver's own pool of device memory, set to keep all that it takes.
pub struct DriverPool(sys::CUmemoryPool);

impl DriverPool {
    pub fn new() -> Result<Self> {
        let mut keep_all = u64::MAX;
        // SAFETY: zero is valid in every field, and the attribute is 64 bits wide.
        unsafe {
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            let pool = Self(result::mem_pool::create(&properties)?);
            let value = from_mut(&mut keep_all).cast();
            result::mem_pool::set_attribute(pool.0, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, value)?;
            Ok(pool)
        }
    }

    pub fn peak_reserved_bytes(&self) -> Result<usize> {
        let mut bytes = 0_u64;
        let value = from_mut(&mut bytes).cast();
        // SAFETY: the pool is alive, and the attribute is 64 bits wide.
        unsafe {
            result::mem_pool::get_attribute(self.0, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, value)
        }?;
        Ok(bytes as usize)
    }
}

// SAFETY: the driver orders reuse by stream, and aligns to 256 bytes, which is all that traces ask.
unsafe impl StreamOrderedAllocator for DriverPool {
    fn allocate(&self, layout: Layout, stream: &Stream) -> streamalloc::Result<NonNull<u8>> {
        let raw = stream.as_raw().cast();
        // SAFETY: the pool and the stream are alive.
        let address = unsafe { result::mem_pool::alloc_async(self.0, layout.size(), raw) };
        Ok(NonNull::new(without_provenance_mut(address.unwrap() as usize)).unwrap())
    }

    unsafe fn deallocate(
        &self,
        block: NonNull<u8>,
        _: Layout,
        stream: &Stream,
    ) -> streamalloc::Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { result::free_async(block.addr().get() as u64, stream.as_raw().cast()) }.unwrap();
        Ok(())
    }
}

impl Drop for DriverPool {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        _ = unsafe { result::mem_pool::destroy(self.0) };
    }
}
