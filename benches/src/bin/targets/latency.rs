//! Single calls for pinned memory, on a stream that is idle and on one that is busy.

use crate::{KIB, MIB, cuda};
use anyhow::Result;
use cudarc::driver::{CudaContext, result, sys::CUdeviceptr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::MemoryPool;
use streamalloc_benches::replay::{self, Exposure, Player};
use streamalloc_benches::table::Table;
use streamalloc_benches::{synthetic, trace::Trace};

const FILL: usize = 256 * MIB;
const FIGURES: [(&str, &str); 4] =
    [("mean", "ns"), ("median", "ns"), ("99.9%", "ns"), ("footprint", "x")];

pub fn run(table: &mut Table) -> Result<()> {
    let context = CudaContext::new(0)?;
    // SAFETY: the memory is never read.
    let target = unsafe { result::malloc_sync(FILL) }?;
    let churn = synthetic::churn("churn", 7, 2048, 20_000, [16, 64 * KIB], 1);
    let staging = synthetic::queue("staging", 7, 16, [64 * KIB, 32 * MIB]);
    // Work is queued every so many operations: about 90 µs of it for each batch of a loader.
    for (trace, period) in [(&churn, 2000), (&staging, 2)] {
        let idle = measure(&context, trace, period, None)?;
        let busy = measure(&context, trace, period, Some(target))?;
        for (at, (figure, unit)) in FIGURES.into_iter().enumerate() {
            let work = format!("pinned {} on a busy stream, {figure}", trace.name);
            table.row(&work, "idle stream", unit, [busy[at], idle[at]], None);
        }
    }
    // SAFETY: the work that used it has finished.
    Ok(unsafe { result::free_sync(target) }?)
}

/// Every operation is timed, so each time includes one reading of the clock.
fn measure(
    context: &Arc<CudaContext>,
    trace: &Trace,
    period: usize,
    fill: Option<CUdeviceptr>,
) -> Result<[f64; FIGURES.len()]> {
    let pool = MemoryPool::new()?;
    let (pinned, streams) = (pool.pinned(), replay::streams(&pool, 1, Exposure::Shared)?);
    let (mut player, stream) = (Player::new(&pinned, trace, &streams), &streams[0]);
    let marks: Vec<_> = (0..4).map(|_| context.new_event(None)).collect::<Result<_, _>>()?;
    let mut latencies = Vec::new();
    for pass in 0..4 {
        for (ops, mark) in trace.ops.chunks(period).zip(marks.iter().cycle()) {
            if let Some(target) = fill {
                // The stream always has three or four such fills to do.
                mark.synchronize()?;
                // SAFETY: the target and the stream are alive.
                unsafe { result::memset_d8_async(target, 0, FILL, stream.as_raw().cast()) }?;
                cuda::record(mark, stream)?;
            }
            let mut last = Instant::now();
            for op in ops {
                player.step(op)?;
                let before = std::mem::replace(&mut last, Instant::now());
                latencies.extend((pass > 0).then(|| last - before));
            }
        }
    }
    stream.synchronize()?;
    latencies.sort();
    let mean = latencies.iter().sum::<Duration>() / latencies.len() as u32;
    let [middle, tail] = [500, 999].map(|rank| latencies[latencies.len() * rank / 1000]);
    let [mean, middle, tail] = [mean, middle, tail].map(|time| time.as_nanos() as f64);
    Ok([mean, middle, tail, pool.stats(CpuPinned).peak_reserved_bytes as f64 / trace.peak as f64])
}
