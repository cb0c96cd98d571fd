//! What it costs to take memory from the driver.

use crate::cuda::HostBlock;
use anyhow::Result;
use cudarc::driver::{CudaContext, result};
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::{MemoryPool, PinnedAdaptor, PinnedVec};
use streamalloc_benches::replay::{self, Exposure};
use streamalloc_benches::table::{Table, Target::AtLeast};
use streamalloc_benches::{median, time_each, time_making};

const GIB: usize = 1 << 30;

pub fn gibibyte(table: &mut Table) -> Result<()> {
    let _context = CudaContext::new(0)?;
    let speed = |ns: &dyn Fn() -> f64| GIB as f64 / median((0..3).map(|_| ns()));
    let driver = speed(&|| time_making(|| HostBlock::new(GIB)));
    let reserve =
        speed(&|| time_making(|| MemoryPool::builder().reserve(CpuPinned, GIB).build().unwrap()));
    let block = speed(&|| {
        let pool = MemoryPool::new().unwrap();
        let stream = replay::stream(&pool, Exposure::Shared).unwrap();
        let pinned = PinnedAdaptor::new(pool.pinned(), stream);
        time_making(|| PinnedVec::<u8>::with_capacity_in(GIB, pinned))
    });
    for (work, ours, least) in
        [("reserve 1 GiB pinned", reserve, 5.0), ("a new pinned block of 1 GiB", block, 3.0)]
    {
        table.row(work, "cuMemHostAlloc", "GB/s", [ours, driver], Some(AtLeast(least)));
    }
    Ok(())
}

pub fn driver_calls(table: &mut Table) -> Result<()> {
    let _context = CudaContext::new(0)?;
    let stream = replay::stream(&MemoryPool::new()?, Exposure::Shared)?;
    let raw = stream.as_raw().cast();
    // SAFETY: the block is freed once and never used.
    let device =
        time_each(|| unsafe { result::free_sync(result::malloc_sync(4096).unwrap()) }.unwrap());
    let host = time_each(|| drop(HostBlock::new(4096)));
    // SAFETY: the stream is alive.
    let check = time_each(|| _ = unsafe { result::stream::is_capturing(raw) });
    table.figure("cuMemAlloc or its free, 4 KiB", "ns", device / 2.0, None);
    table.figure("cuMemHostAlloc or its free, 4 KiB", "ns", host / 2.0, None);
    table.figure("cuStreamIsCapturing", "ns", check, None);
    Ok(())
}
