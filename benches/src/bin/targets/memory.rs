//! Footprint in awkward patterns, and cost at scale.

use crate::MIB;
use anyhow::Result;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::allocator_api2::vec::Vec as PoolVec;
use streamalloc::{MemoryPool, StreamAllocatorAdaptor};
use streamalloc_benches::replay::{self, Exposure, Player};
use streamalloc_benches::table::{Table, Target::AtMost};
use streamalloc_benches::{synthetic, time};

pub fn growth(table: &mut Table) -> Result<()> {
    let pool = MemoryPool::new()?;
    let adapted =
        StreamAllocatorAdaptor::new(pool.pinned(), replay::stream(&pool, Exposure::Shared)?);
    let mut report = |work, live: usize| {
        let mib = [pool.stats(CpuPinned).peak_reserved_bytes, live].map(|n| (n / MIB) as f64);
        table.row(work, "live", "MiB", mib, Some(AtMost(2.2)));
        pool.trim().map(|()| pool.reset_peaks())
    };
    for (name, exact) in
        [("Vec to 1 GiB by reserve_exact", true), ("Vec to 1 GiB by doubling", false)]
    {
        let mut bytes = PoolVec::<u8, _>::new_in(&adapted);
        // Only the capacity matters here.
        (1..=1024).for_each(|n| {
            if exact { bytes.reserve_exact(n * MIB) } else { bytes.reserve(n * MIB) }
        });
        drop(bytes);
        report(name, 1024 * MIB)?;
    }
    for size in [4096, 64 * MIB] {
        let blocks =
            (0..256 * MIB / size).map(|_| PoolVec::<u8, _>::with_capacity_in(size, &adapted));
        drop(blocks.collect::<Vec<_>>());
    }
    Ok(report("many small blocks, then a few large", 256 * MIB)?)
}

pub fn many_blocks(table: &mut Table) -> Result<()> {
    const STEPS: usize = 1_000_000;
    let measure = |live: usize| -> Result<(f64, f64)> {
        let trace = synthetic::churn("", 1, live, STEPS, [16, 1024], 1);
        let pool = MemoryPool::new()?;
        let (pinned, streams) = (pool.pinned(), replay::streams(&pool, 1, Exposure::Shared)?);
        let mut player = Player::new(&pinned, &trace, &streams);
        player.play()?;
        let (fill, rest) = trace.ops.split_at(live);
        let (steady, drain) = rest.split_at(2 * STEPS);
        player.steps(fill)?;
        let ns = time(|| player.steps(steady).unwrap());
        let metadata = pool.stats(CpuPinned).metadata_bytes;
        player.steps(drain)?;
        Ok((ns / steady.len() as f64, metadata as f64 / live as f64))
    };
    let ((few, _), (many, metadata)) = (measure(10_000)?, measure(1_000_000)?);
    table.row("1,000,000 live blocks", "10,000", "ns", [many, few], Some(AtMost(2.0)));
    table.figure("  bookkeeping per block", "B", metadata, Some(AtMost(100.0)));
    Ok(())
}

pub fn tiny_rows(table: &mut Table) -> Result<()> {
    const ROWS: usize = 1_000_000;
    let pool = MemoryPool::new()?;
    let adapted =
        StreamAllocatorAdaptor::new(pool.pinned(), replay::stream(&pool, Exposure::Shared)?);
    let _rows: Vec<_> =
        (0..ROWS).map(|_| PoolVec::<u32, _>::with_capacity_in(4, &adapted)).collect();
    let stats = pool.stats(CpuPinned);
    let each = (stats.reserved_bytes + stats.metadata_bytes) as f64 / ROWS as f64;
    table.figure("a pinned row of 16 B, with its bookkeeping", "B", each, Some(AtMost(24.0)));
    Ok(())
}
