//! The longest single call, as four million blocks come and go.

use crate::{KIB, MIB};
use anyhow::Result;
use std::alloc::Layout;
use std::time::Instant;
use streamalloc::MemoryPlacement::{self, Cpu, Gpu};
use streamalloc::{MemoryPool, StreamOrderedAllocator};
use streamalloc_benches::replay::{self, Exposure};
use streamalloc_benches::table::{Table, Target::AtMost};
use streamalloc_benches::time;

const BYTES: usize = 4_000_000 * 256;
/// A call that enters the driver takes longer than this many milliseconds.
const SLOW: f64 = 0.0005;

/// Times in milliseconds, and bookkeeping in MiB.
#[derive(Default)]
struct Run {
    allocation: f64,
    growth: f64,
    free: f64,
    trims: [f64; 2],
    /// Before the blocks, with all of them, and after.
    metadata: [f64; 3],
}

pub fn run(table: &mut Table, has_gpu: bool) -> Result<()> {
    report(table, Cpu, MemoryPool::host)?;
    if has_gpu { report(table, Gpu, MemoryPool::device) } else { Ok(()) }
}

fn report<A: StreamOrderedAllocator>(
    table: &mut Table,
    placement: MemoryPlacement,
    allocator: fn(&MemoryPool) -> A,
) -> Result<()> {
    let thrice =
        |size| (0..3).map(|_| once(placement, allocator, size)).collect::<Result<Vec<_>>>();
    // A few large blocks fill the same small pieces, so their last trim is the driver's time.
    let (many, few) = (thrice(256)?, thrice(512 * KIB)?);
    // The scheduler lengthens some call in most runs. The pool's own worst recurs in all.
    let least =
        |runs: &[Run], pick: fn(&Run) -> f64| runs.iter().map(pick).fold(f64::MAX, f64::min);
    let mut figure = |work: &str, unit, value, most: Option<f64>| {
        table.figure(&format!("4M {placement:?} blocks, {work}"), unit, value, most.map(AtMost));
    };
    figure("longest allocation", "ms", least(&many, |run| run.allocation), Some(1.0));
    figure("longest that took memory", "ms", least(&many, |run| run.growth), None);
    figure("longest free", "ms", least(&many, |run| run.free), Some(1.0));
    figure("trim with half live", "ms", least(&many, |run| run.trims[0]), Some(1.0));
    let [ours, driver] = [&many, &few].map(|runs| least(runs, |run| run.trims[1]));
    figure("last trim", "ms", ours, None);
    figure("the driver's part of it", "ms", driver, None);
    figure("the rest of it", "ms", ours - driver, Some(1.0));
    let [before, peak, after] = many[0].metadata;
    figure("bookkeeping before", "MiB", before, None);
    figure("bookkeeping with all live", "MiB", peak, None);
    figure("bookkeeping after", "MiB", after, Some(1.0));
    Ok(())
}

/// Allocates all blocks, frees every other one, trims, frees the rest, and trims.
fn once<A: StreamOrderedAllocator>(
    placement: MemoryPlacement,
    allocator: fn(&MemoryPool) -> A,
    size: usize,
) -> Result<Run> {
    let pool = MemoryPool::new()?;
    let (allocator, stream) = (allocator(&pool), replay::stream(&pool, Exposure::Shared)?);
    let (layout, mut run) = (Layout::from_size_align(size, 256)?, Run::default());
    let metadata = || pool.stats(placement).metadata_bytes as f64 / MIB as f64;
    run.metadata[0] = metadata();

    let (mut blocks, mut reserved) = (Vec::with_capacity(BYTES / size), 0);
    for _ in 0..BYTES / size {
        let start = Instant::now();
        let block = allocator.allocate(layout, &stream)?;
        let ms = start.elapsed().as_secs_f64() * 1e3;
        blocks.push(block);
        let now = if ms > SLOW { pool.stats(placement).reserved_bytes } else { reserved };
        let grew = std::mem::replace(&mut reserved, now) < now;
        let longest = if grew { &mut run.growth } else { &mut run.allocation };
        *longest = longest.max(ms);
    }
    run.metadata[1] = metadata();

    for (half, trim) in run.trims.iter_mut().enumerate() {
        for &block in blocks.iter().skip(half).step_by(2) {
            // SAFETY: each block is freed once, and nothing uses it.
            let ns = time(|| unsafe { allocator.deallocate(block, layout, &stream) }.unwrap());
            run.free = run.free.max(ns / 1e6);
        }
        *trim = time(|| pool.trim().unwrap()) / 1e6;
    }
    run.metadata[2] = metadata();
    Ok(run)
}
