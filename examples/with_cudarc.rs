//! Fill, upload, launch and download with cudarc, then run the same kernel on pinned memory in
//! place. Needs a GPU: `cargo run --release --features cudarc --example with_cudarc`.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use streamalloc::{MemoryPool, OrderedLaunch, PinnedVec};

const LEN: u32 = 1 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // First, because cudarc panics where there is no driver.
    let pool = MemoryPool::builder().device(0).build()?;
    let context = CudaContext::new(0)?;
    let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx")))?;
    let (multiply, shape) = (module.load_function("multiply")?, LaunchConfig::for_num_elems(LEN));
    let (first, second) = (context.new_stream()?, context.new_stream()?);
    let gpu = pool.bind(&pool.stream_from_cudarc(&first)?);

    // The launches run in this order, though on two streams, and the CPU waits only at the end.
    let mut values = gpu.upload(PinnedVec::from_iter_in(0..LEN, gpu.pinned()))?;
    for (stream, factor) in [(&second, 2_u32), (&first, 3)] {
        // SAFETY: these are the kernel's arguments.
        unsafe {
            stream.ordered_launch(&multiply).arg(&mut values).arg(&LEN).arg(&factor).launch(shape)
        }?;
    }
    let host = gpu.download(&values)?.wait()?;
    assert!(host.iter().copied().eq((0..LEN).map(|n| n * 6)));
    println!("upload, launch, download: {LEN} values are right");

    let mut lent = host.lend(gpu.stream())?;
    // SAFETY: these are the kernel's arguments.
    unsafe { first.ordered_launch(&multiply).arg(&mut lent).arg(&LEN).arg(&5_u32).launch(shape) }?;
    assert!(lent.wait()?.into_iter().eq((0..LEN).map(|n| n * 30)));
    println!("in place, with no copy: {LEN} values are right");
    Ok(())
}
