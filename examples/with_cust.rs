//! Fill, upload, launch and download with cust, then run the same kernel on pinned memory in
//! place. Needs a GPU and CUDA: `cargo run --release --features cust --example with_cust`.

use cust::prelude::{Module, Stream, StreamFlags, launch};
use std::sync::Arc;
use streamalloc::{DeviceAdaptor, DeviceBuffer, MemoryPool, PinnedAdaptor, PinnedVec};

const LEN: u32 = 1 << 20;
const BLOCK: u32 = 256;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let _context = cust::quick_init()?;
    let module = Module::from_ptx(include_str!("kernels.ptx"), &[])?;
    let multiply = module.get_function("multiply")?;
    let cuda = Arc::new(Stream::new(StreamFlags::DEFAULT, None)?);

    let pool = MemoryPool::builder().device(0).build()?;
    let stream = pool.stream_from_cust(&cuda)?;
    let pinned = PinnedAdaptor::new(pool.pinned(), stream.clone());

    // The CPU waits only at the end.
    let (values, _) = DeviceBuffer::from_pinned_in(
        PinnedVec::from_iter_in(0..LEN, pinned.clone()),
        DeviceAdaptor::new(pool.device(), stream.clone()),
    )?;
    // SAFETY: these are the kernel's arguments, and the buffer is on this stream.
    unsafe {
        launch!(multiply<<<LEN / BLOCK, BLOCK, 0, cuda>>>(values.as_device_ptr(), LEN, 3_u32))
    }?;
    let tripled = values.to_pinned_in(pinned)?.wait()?;
    assert!(tripled.iter().copied().eq((0..LEN).map(|n| n * 3)));
    println!("upload, launch, download: {LEN} values are right");

    let lent = tripled.lend(&stream)?;
    // SAFETY: these are the kernel's arguments, and the vector is lent to this stream.
    unsafe {
        launch!(multiply<<<LEN / BLOCK, BLOCK, 0, cuda>>>(lent.as_device_ptr(), LEN, 4_u32))
    }?;
    assert!(lent.wait()?.into_iter().eq((0..LEN).map(|n| n * 12)));
    println!("in place, with no copy: {LEN} values are right");
    Ok(())
}
