//! An upload and its wait, against the driver's bare copy between its own buffers.

use crate::bare::Bare;
use crate::loader::Result;
use cudarc::driver::CudaContext;
use std::sync::Arc;
use streamalloc::{MemoryPool, PinnedVec};
use streamalloc_benches::race;
use streamalloc_benches::table::{Table, Target, size_name};

pub fn run(pool: &MemoryPool, context: &Arc<CudaContext>, table: &mut Table) -> Result<()> {
    let gpu = pool.bind(&pool.create_stream()?);
    for size in [4 << 10, 64 << 10, 1 << 20, 16 << 20, 40 << 20, 64 << 20, 256 << 20] {
        let mut host = Some(PinnedVec::<u8>::try_zeroed_in(size, gpu.pinned())?);
        let (mut buffer, bare) = (gpu.zeroed(size)?, Bare::new(context, size)?);
        let ours = || {
            let upload = |host| buffer.upload(.., host).expect("the upload starts");
            host = host.take().map(upload).map(|it| it.wait().expect("the upload finishes"));
        };
        let speeds = race(31, ours, || bare.copy_and_wait(true, size))
            .map(|seconds| size as f64 / seconds / 1e9);
        let target = (size >= 16 << 20).then_some(Target::AtLeast(0.95));
        table.row(
            &format!("upload, {}", size_name(size)),
            "bare pinned copy",
            "GB/s",
            speeds,
            target,
        );
    }
    Ok(())
}
