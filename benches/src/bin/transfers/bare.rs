//! The driver's own buffers and copies, which the baselines use.

use crate::loader::Result;
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, result, sys};
use cudarc::nvrtc::Ptx;
use std::sync::Arc;
use streamalloc::{MemoryPool, Stream};

/// As many pinned bytes as device ones, and a stream.
pub struct Bare {
    pub stream: Arc<CudaStream>,
    pub host: usize,
    pub device: u64,
}

impl Bare {
    pub fn new(context: &Arc<CudaContext>, size: usize) -> Result<Self> {
        let stream = context.new_stream()?;
        // SAFETY: the bytes are only ever copied.
        let (host, device) = unsafe { (result::malloc_host(size, 0)?, result::malloc_sync(size)?) };
        Ok(Self { stream, host: host.expose_provenance(), device })
    }

    /// Queues a copy between two offsets, which lie in the buffers.
    pub fn copy(&self, is_upload: bool, [to, from]: [usize; 2], size: usize) {
        let host = |offset| std::ptr::with_exposed_provenance_mut(self.host + offset);
        let stream = self.stream.cu_stream();
        // SAFETY: both buffers outlive their stream's work.
        let queued = unsafe {
            match is_upload {
                true => {
                    sys::cuMemcpyHtoDAsync_v2(self.device + to as u64, host(from), size, stream)
                }
                false => {
                    sys::cuMemcpyDtoHAsync_v2(host(to), self.device + from as u64, size, stream)
                }
            }
        };
        queued.result().expect("the bare copy is queued");
    }

    pub fn wait(&self) {
        // SAFETY: the stream is alive.
        unsafe { result::stream::synchronize(self.stream.cu_stream()) }
            .expect("the bare copy finishes");
    }

    pub fn copy_and_wait(&self, is_upload: bool, size: usize) {
        self.copy(is_upload, [0, 0], size);
        self.wait();
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        self.wait();
        // SAFETY: no work uses them any more.
        _ = unsafe { (result::free_sync(self.device), result::free_host(self.host as _)) };
    }
}

/// An own stream, and cudarc's handle to it, which must not be used after it.
pub fn kernel_stream(
    pool: &MemoryPool,
    context: &Arc<CudaContext>,
) -> Result<(Stream, Arc<CudaStream>)> {
    let stream = pool.create_stream()?;
    // SAFETY: the callers keep the two together.
    let cuda = unsafe { context.wrap_borrowed_stream(stream.launch_handle().cast()) };
    Ok((stream, cuda))
}

/// A kernel that takes as many nanoseconds as its argument says.
pub fn delay_kernel(context: &Arc<CudaContext>) -> Result<CudaFunction> {
    let ptx = Ptx::from_src(include_str!("../../../../examples/kernels.ptx"));
    Ok(context.load_module(ptx)?.load_function("delay")?)
}

pub fn delay(stream: &CudaStream, kernel: &CudaFunction, nanoseconds: u64) {
    use cudarc::driver::{LaunchConfig, PushKernelArg};
    let one_thread =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: that is the kernel's argument.
    unsafe { stream.launch_builder(kernel).arg(&nanoseconds).launch(one_thread) }
        .expect("it launches");
}

/// The CPU time that all the threads of this process have taken.
pub fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes through the reference.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub fn direction(is_upload: bool) -> &'static str {
    if is_upload { "up" } else { "down" }
}
