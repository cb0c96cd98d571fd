//! Costs that must not grow with the streams that a pool has, or once had.

use crate::KIB;
use anyhow::Result;
use std::alloc::Layout;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::{MemoryPool, PinnedAdaptor, PinnedVec, PoolBuilder, StreamOrderedAllocator};
use streamalloc_benches::replay::{self, Exposure};
use streamalloc_benches::table::{Table, Target::AtMost, size_name};
use streamalloc_benches::{median, time, time_each};

pub fn run(table: &mut Table, has_gpu: bool) -> Result<()> {
    for (count, size) in [(32_768, KIB), (2048, 256 * KIB)] {
        let ns = [foreign_frees(256, count, size)?, foreign_frees(1, count, size)?];
        let work = format!("free {} blocks of 256 other streams", size_name(size));
        table.row(&work, "of one", "ns", ns, Some(AtMost(2.0)));
    }

    // On a GPU, creating the stream is most of a request. The host back end shows the pool's part.
    let gpu = has_gpu.then(|| ("GPU", MemoryPool::builder()));
    for (name, builder) in [("host", MemoryPool::builder().host_only())].into_iter().chain(gpu) {
        let (few, many) = (requests(builder.clone(), 100)?, requests(builder, 8000)?);
        let work = format!("a stream per request after 8,000, {name}");
        table.row(&work, "after 100", "us", [many.0, few.0], Some(AtMost(1.5)));
        table.row("  bookkeeping", "after 100", "KiB", [many.1, few.1], None);
    }
    Ok(())
}

/// Microseconds per request, and KiB of bookkeeping, once `crowd` streams have come and gone.
fn requests(builder: PoolBuilder, crowd: usize) -> Result<(f64, f64)> {
    let pool = builder.build()?;
    let request = || -> Result<_> {
        let pinned = PinnedAdaptor::new(pool.pinned(), replay::stream(&pool, Exposure::Shared)?);
        Ok(PinnedVec::<u8>::try_with_capacity_in(KIB, pinned)?)
    };
    drop((0..crowd).map(|_| request()).collect::<Result<Vec<_>>>()?);
    let ns = time_each(|| drop(request().unwrap()));
    Ok((ns / 1e3, pool.stats(CpuPinned).metadata_bytes as f64 / KIB as f64))
}

/// Nanoseconds to free, on one stream, each of the blocks that `makers` others took in turn.
fn foreign_frees(makers: usize, count: usize, size: usize) -> Result<f64> {
    let layout = Layout::from_size_align(size, 256)?;
    let pool = MemoryPool::new()?;
    let (pinned, freer) = (pool.pinned(), replay::stream(&pool, Exposure::Shared)?);
    let makers = replay::streams(&pool, makers, Exposure::Shared)?;
    let pass = |_| {
        let blocks = makers.iter().cycle().take(count).map(|maker| pinned.allocate(layout, maker));
        let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
        // SAFETY: each block is freed once, and nothing uses it.
        let free = |&block| unsafe { pinned.deallocate(block, layout, &freer) }.unwrap();
        let ns = time(|| blocks.iter().for_each(free));
        freer.synchronize()?;
        Ok(ns / count as f64)
    };
    Ok(median((0..15).map(pass).collect::<Result<Vec<_>>>()?))
}
