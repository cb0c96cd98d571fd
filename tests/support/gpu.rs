//! CUDA calls made behind the pool's back, as another library would make them.

use cudarc::driver::{CudaContext, result, sys};
use std::ffi::{CStr, c_void};
use std::ptr::{from_mut, null_mut};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use streamalloc::Stream;

const FLAGS: usize = 1 << 16;

/// `spin` gives up after 15 seconds, so that a deadlock fails a test rather than hanging it.
const KERNELS: &CStr = c"
.version 7.0
.target sm_60
.address_size 64
.visible .entry spin(.param .u64 flag) {
    .reg .pred %p<2>; .reg .b32 %value; .reg .b64 %flag, %end, %now;
    ld.param.u64 %flag, [flag];
    mov.u64 %end, %globaltimer;
    add.u64 %end, %end, 15000000000;
AGAIN:
    ld.volatile.u32 %value, [%flag];
    mov.u64 %now, %globaltimer;
    setp.eq.u32 %p0, %value, 0;
    setp.lt.and.u64 %p1, %now, %end, %p0;
    @%p1 bra AGAIN;
    ret;
}
.visible .entry increment(.param .u64 values, .param .u64 len) {
    .reg .pred %past; .reg .b32 %r<4>; .reg .b64 %values, %len, %i;
    ld.param.u64 %values, [values];
    ld.param.u64 %len, [len];
    mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;
    mad.lo.u32 %r0, %r0, %r1, %r2;
    cvt.u64.u32 %i, %r0;
    setp.ge.u64 %past, %i, %len;
    @%past ret;
    mad.lo.u64 %values, %i, 4, %values;
    ld.u32 %r3, [%values];
    add.u32 %r3, %r3, 1;
    st.u32 [%values], %r3;
    ret;
}
.visible .entry copy_bytes(.param .u64 to, .param .u64 from, .param .u64 len) {
    .reg .pred %past; .reg .b16 %byte; .reg .b32 %r<3>; .reg .b64 %to, %from, %len, %i;
    ld.param.u64 %to, [to];
    ld.param.u64 %from, [from];
    ld.param.u64 %len, [len];
    mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;
    mad.lo.u32 %r0, %r0, %r1, %r2;
    cvt.u64.u32 %i, %r0;
    setp.ge.u64 %past, %i, %len;
    @%past ret;
    add.u64 %from, %from, %i;
    add.u64 %to, %to, %i;
    ld.u8 %byte, [%from];
    st.u8 [%to], %byte;
    ret;
}
";

/// Loaded once, up front: loading a kernel waits for running ones.
struct Device {
    context: Arc<CudaContext>,
    spin: usize,
    increment: usize,
    copy_bytes: usize,
    flags: &'static [AtomicU32],
    next_flag: AtomicUsize,
}

static DEVICE: LazyLock<Device> = LazyLock::new(|| {
    let context = CudaContext::new(0).expect("this test needs a GPU");
    // SAFETY: the PTX is NUL-terminated, and the flags are zeroed and never freed.
    unsafe {
        let module = result::module::load_data(KERNELS.as_ptr().cast()).unwrap();
        let [spin, increment, copy_bytes] = [c"spin", c"increment", c"copy_bytes"].map(|name| {
            let function = result::module::get_function(module, name.into()).unwrap();
            sys::cuFuncLoad(function).result().unwrap();
            function as usize
        });
        let flags = result::malloc_host(4 * FLAGS, sys::CU_MEMHOSTALLOC_DEVICEMAP).unwrap();
        flags.cast::<u32>().write_bytes(0, FLAGS);
        let flags = std::slice::from_raw_parts(flags.cast(), FLAGS);
        Device { context, spin, increment, copy_bytes, flags, next_flag: AtomicUsize::new(0) }
    }
});

/// The GPU, held by one test at a time.
pub struct Gpu(MutexGuard<'static, ()>);

pub struct Stall(&'static AtomicU32);

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.store(1, SeqCst);
    }
}

/// Makes the context current on this thread, and gives the stream's handle.
fn enter(stream: &Stream) -> sys::CUstream {
    DEVICE.context.bind_to_thread().unwrap();
    stream.launch_handle().cast()
}

/// # Safety
/// The arguments are the kernel's.
unsafe fn launch(function: usize, stream: &Stream, threads: usize, arguments: &mut [usize]) {
    let mut arguments: Vec<*mut c_void> =
        arguments.iter_mut().map(|a| from_mut(a).cast()).collect();
    let (grid, block) = ((threads.div_ceil(256) as u32, 1, 1), (threads.min(256) as u32, 1, 1));
    // SAFETY: the caller's promise.
    unsafe { result::launch_kernel(function as _, grid, block, 0, enter(stream), &mut arguments) }
        .unwrap();
}

/// Whether it is pinned or managed.
fn is_mapped_host_memory(address: usize) -> bool {
    use sys::CUpointer_attribute::{
        CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    };
    let attribute = |attribute| {
        let mut value = 0_u64;
        // SAFETY: both attributes fit in the value. Pageable memory is an error, and leaves it 0.
        _ = unsafe {
            sys::cuPointerGetAttribute(from_mut(&mut value).cast(), attribute, address as u64)
        };
        value
    };
    attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u64
        || attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED) != 0
}

impl Gpu {
    pub fn take_turn() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        DEVICE.context.bind_to_thread().unwrap();
        Self(turn)
    }

    pub fn stall(&self, stream: &Stream) -> Stall {
        let flag = &DEVICE.flags[DEVICE.next_flag.fetch_add(1, SeqCst)];
        // SAFETY: the flag is mapped for good.
        unsafe { launch(DEVICE.spin, stream, 1, &mut [flag.as_ptr() as usize]) };
        Stall(flag)
    }

    /// # Safety
    /// Both ranges are mapped when the copy runs.
    pub unsafe fn copy(&self, stream: &Stream, to: usize, from: usize, size: usize) {
        let raw = enter(stream);
        // SAFETY: the caller's promise.
        unsafe {
            // CUDA makes the CPU wait for a copy between two host buffers, stall and all.
            if is_mapped_host_memory(to) && is_mapped_host_memory(from) {
                return launch(DEVICE.copy_bytes, stream, size, &mut [to, from, size]);
            }
            sys::cuMemcpyAsync(to as u64, from as u64, size, raw).result().unwrap();
        }
    }

    /// # Safety
    /// The values are mapped when the kernel runs.
    pub unsafe fn increment(&self, stream: &Stream, values: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { launch(DEVICE.increment, stream, len, &mut [values, len]) };
    }

    pub fn begin_capture(&self, stream: &Stream) {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is alive.
        unsafe { result::stream::begin_capture(enter(stream), mode) }.unwrap();
    }

    pub fn end_capture(&self, stream: &Stream) -> Graph {
        let mut executable = null_mut();
        // SAFETY: the stream is alive, and the executable does not need the graph.
        unsafe {
            let graph = result::stream::end_capture(enter(stream)).expect("the capture survives");
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
            result::graph::destroy(graph).unwrap();
        }
        Graph(executable)
    }
}

pub struct Graph(sys::CUgraphExec);

impl Graph {
    pub fn launch(&self, stream: &Stream) {
        // SAFETY: both are alive.
        unsafe { result::graph::launch(self.0, enter(stream)) }.unwrap();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { result::graph::exec_destroy(self.0) }.unwrap();
    }
}
