//! Device memory on streams that have work, whose fences finish late.

use crate::MIB;
use crate::cuda::{self, Device, DriverPool};
use anyhow::Result;
use std::time::{Duration, Instant};
use streamalloc::MemoryPlacement::Gpu;
use streamalloc::{MemoryPool, Stream, StreamOrderedAllocator};
use streamalloc_benches::replay::{self, Exposure, Player};
use streamalloc_benches::table::Table;
use streamalloc_benches::{median, synthetic, trace::Trace};

/// In each round, every busy stream gets one kernel, and then this many operations are timed.
const ROUND: usize = 64;
/// Longer than the CPU takes over a round, so that the streams never run dry.
const KERNEL: Duration = Duration::from_micros(500);
const TIMED_PASSES: usize = 3;

struct Load {
    name: &'static str,
    trace: Trace,
    /// The trace's first streams get kernels, and the rest stay idle.
    busy: usize,
    /// How many kernels the CPU may be ahead of each.
    lead: usize,
}

pub fn run(table: &mut Table) -> Result<()> {
    const SIZES: [usize; 2] = [256, 15 * MIB];
    let device = Device::open()?;
    let even = |streams| synthetic::churn("", 5, 400, 10_000, SIZES, streams);
    let uneven = synthetic::main_and_side(5, 400, 10_000, SIZES);
    for load in [
        Load { name: "64 idle streams", trace: even(64), busy: 0, lead: 1 },
        Load { name: "16 busy streams", trace: even(16), busy: 16, lead: 2 },
        Load { name: "64 busy streams", trace: even(64), busy: 64, lead: 2 },
        Load {
            name: "main stream 64 ms behind, and a side one",
            trace: uneven,
            busy: 1,
            lead: 128,
        },
    ] {
        let (pool, theirs) = (MemoryPool::new()?, DriverPool::new()?);
        let streams = replay::streams(&pool, load.trace.streams, Exposure::Shared)?;
        let ns = [
            load.ns_per_op(&device, &pool.device(), &streams)?,
            load.ns_per_op(&device, &theirs, &streams)?,
        ];
        let reserved = [pool.stats(Gpu).peak_reserved_bytes, theirs.peak_reserved_bytes()?];
        let footprints = reserved.map(|bytes| bytes as f64 / load.trace.peak as f64);
        table.row(load.name, "driver's pool", "ns", ns, None);
        table.row("  footprint", "driver's pool", "x", footprints, None);
    }
    Ok(())
}

impl Load {
    /// Only the allocator's calls are timed. The first pass warms it.
    fn ns_per_op(
        &self,
        device: &Device,
        allocator: &impl StreamOrderedAllocator,
        streams: &[Stream],
    ) -> Result<f64> {
        let mut player = Player::new(allocator, &self.trace, streams);
        let marks = (0..self.busy * self.lead).map(|_| device.context().new_event(None));
        let marks = marks.collect::<Result<Vec<_>, _>>()?;
        let (mut marks, mut passes) = (marks.iter().cycle(), [Duration::ZERO; 1 + TIMED_PASSES]);
        for pass in &mut passes {
            for ops in self.trace.ops.chunks(ROUND) {
                for (stream, mark) in streams[..self.busy].iter().zip(&mut marks) {
                    // It was last recorded on this stream, `lead` rounds ago.
                    mark.synchronize()?;
                    device.delay(stream, KERNEL)?;
                    cuda::record(mark, stream)?;
                }
                let start = Instant::now();
                player.steps(ops)?;
                *pass += start.elapsed();
            }
        }
        device.context().synchronize()?;
        let ns = median(passes[1..].iter().map(|pass| pass.as_secs_f64() * 1e9));
        Ok(ns / self.trace.ops.len() as f64)
    }
}
