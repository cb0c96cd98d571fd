//! Lends a buffer to NVIDIA's cuda-core, which runs a kernel on it and copies it.
//! Needs a GPU: `cargo run --release --features cuda-core --example with_cuda_core`.

use cuda_core::{Context, DeviceAllocation, RawDeviceBuffer, launch_kernel_on_stream};
use std::ptr::from_mut;
use streamalloc::{CudaCoreAllocation, MemoryPool, PinnedVec};

const LEN: u32 = 1 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pool = MemoryPool::builder().device(0).build()?;
    let context = Context::new(0)?;
    let multiply =
        context.load_module_from_ptx_src(include_str!("kernels.ptx"))?.load_function("multiply")?;
    let stream = context.new_stream()?;
    let gpu = pool.bind(&pool.stream_from_cuda_core(&stream)?);

    let values = gpu.upload(PinnedVec::from_iter_in(0..LEN, gpu.pinned()))?;
    let lent = CudaCoreAllocation::new(values, &context)?;
    let storage = RawDeviceBuffer::foreign(lent.clone(), lent.len_bytes());
    // SAFETY: the bytes are initialised, and are used only on this stream.
    let theirs = unsafe { cuda_core::DeviceBuffer::<u32>::from_storage(storage, LEN as usize) }?;

    let (mut address, mut len, mut factor) = (theirs.cu_deviceptr(), LEN, 7_u32);
    let mut arguments =
        [from_mut(&mut address).cast(), from_mut(&mut len).cast(), from_mut(&mut factor).cast()];
    // SAFETY: these are the kernel's arguments, and the buffer is on this stream.
    unsafe {
        launch_kernel_on_stream(
            &multiply,
            (LEN / 256, 1, 1),
            (256, 1, 1),
            0,
            &stream,
            &mut arguments,
        )
    }?;

    let expected = Vec::from_iter((0..LEN).map(|value| 7 * value));
    assert!(theirs.to_host_vec(&stream)? == expected);
    assert!(gpu.download(lent.buffer())?.wait()? == expected);
    println!("both crates read {LEN} right values");
    Ok(())
}
