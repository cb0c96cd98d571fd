//! Pageable memory through a stager, against the driver's pageable copy and its pinned one.

use crate::bare::{Bare, direction};
use crate::loader::Result;
use cudarc::driver::{CudaContext, result};
use std::cell::RefCell;
use std::sync::Arc;
use streamalloc::MemoryPool;
use streamalloc_benches::race;
use streamalloc_benches::table::{Table, Target::AtLeast, size_name};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// Every time runs to the last byte's arrival.
pub fn run(pool: &MemoryPool, context: &Arc<CudaContext>, table: &mut Table) -> Result<()> {
    let (gpu, mut stager) = (pool.bind(&pool.create_stream()?), pool.stager()?);
    let (bare, pageable) = (Bare::new(context, GIB)?, RefCell::new(vec![1_u8; GIB]));
    let mut buffer = gpu.zeroed::<u8>(GIB)?;
    let small = [4, 20, 64, 150, 256, 700].map(|size| size * KIB);
    for size in small.into_iter().chain([1, 2, 3, 7, 16, 64, 300, 1024].map(|size| size * MIB)) {
        for is_upload in [true, false] {
            let mut view = buffer.slice_mut(..size)?;
            let mut ours = || {
                let host = &mut pageable.borrow_mut()[..size];
                let copied = match is_upload {
                    true => {
                        stager.upload(&mut view, host).and_then(|()| gpu.stream().synchronize())
                    }
                    false => stager.download(&view, host),
                };
                copied.expect("the staged copy finishes");
            };
            let plain = || {
                let (host, stream) = (&mut pageable.borrow_mut()[..size], bare.stream.cu_stream());
                // SAFETY: both sides have `size` bytes, and outlive the wait.
                let copied = unsafe {
                    match is_upload {
                        true => result::memcpy_htod_async(bare.device, host, stream),
                        false => result::memcpy_dtoh_async(host, bare.device, stream),
                    }
                };
                copied.expect("the plain copy is queued");
                bare.wait();
            };
            let (work, speed) =
                (format!("pageable {}, {}", direction(is_upload), size_name(size)), |seconds| {
                    size as f64 / seconds / 1e9
                });
            let samples = if size > 64 * MIB { 3 } else { 15 };
            let least = if size == 64 * MIB { 2.0 } else { 0.91 };
            table.row(
                &work,
                "cudaMemcpy",
                "GB/s",
                race(samples, &mut ours, plain).map(speed),
                Some(AtLeast(least)),
            );
            if size >= GIB {
                let speeds = race(5, ours, || bare.copy_and_wait(is_upload, size)).map(speed);
                let least = if is_upload { 0.8 } else { 0.75 };
                table.row(&work, "bare pinned copy", "GB/s", speeds, Some(AtLeast(least)));
            }
        }
    }
    Ok(())
}
