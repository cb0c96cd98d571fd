//! Blocks that cross threads, threads that contend, and more threads than cores.

use crate::{KIB, MIB};
use anyhow::Result;
use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::mpsc::sync_channel;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::{MemoryPool, PinnedAllocator, Stream, StreamOrderedAllocator};
use streamalloc_benches::replay::{self, Exposure, Setup};
use streamalloc_benches::table::{Table, Target::AtMost};
use streamalloc_benches::{median, synthetic, time, time_each, trace::Trace};

const BATCH: usize = 256;
const BATCHES: usize = 2000;
const LAYOUT: Layout = Layout::new::<[u8; 1024]>();

struct Batch([NonNull<u8>; BATCH]);

// SAFETY: the blocks belong to whoever holds the batch.
unsafe impl Send for Batch {}

impl Batch {
    fn allocate(pinned: &PinnedAllocator, stream: &Stream) -> Self {
        Self(std::array::from_fn(|_| pinned.allocate(LAYOUT, stream).unwrap()))
    }

    fn free(self, pinned: &PinnedAllocator, stream: &Stream) {
        // SAFETY: the batch owns the blocks, which nothing uses.
        self.0
            .into_iter()
            .for_each(|block| unsafe { pinned.deallocate(block, LAYOUT, stream) }.unwrap());
    }
}

pub fn run(table: &mut Table, has_gpu: bool) -> Result<()> {
    hand_off(table)?;
    let small = synthetic::churn("16 B to 64 KiB", 1, 2048, 20_000, [16, 64 * KIB], 1);
    let large = synthetic::churn("128 KiB to 8 MiB", 1, 32, 10_000, [128 * KIB, 8 * MIB], 1);
    for placement in has_gpu.then_some(Gpu).into_iter().chain([CpuPinned]) {
        for trace in [&small, &large] {
            eight_threads(table, placement, trace)?;
        }
    }
    Ok(())
}

/// Times are over one thread's operations, so threads that never met would have a ratio of 1.
fn eight_threads(table: &mut Table, placement: MemoryPlacement, trace: &Trace) -> Result<()> {
    let measure = |threads, share_streams| {
        let setup = Setup { threads, share_streams, ..Setup::default() };
        replay::measure(&MemoryPool::new()?, placement, trace, setup)
    };
    let alone = measure(1, false)?;
    for (streams, share_streams) in [("own streams", false), ("one stream", true)] {
        let eight = measure(8, share_streams)?;
        let work = format!("8 threads, {streams}, {placement:?} {}", trace.name);
        table.row(&work, "one thread", "ns", [eight.ns_per_op, alone.ns_per_op], None);
        table.row("  footprint", "one thread", "x", [eight.footprint, alone.footprint], None);
    }
    Ok(())
}

/// Wall time per call, with both threads running. The time that they spend inside calls, waits for
/// each other included, is given beside it.
fn hand_off(table: &mut Table) -> Result<()> {
    let pinned = &MemoryPool::new()?.pinned();
    let [own, other] = &[
        replay::stream(pinned.pool(), Exposure::Shared)?,
        replay::stream(pinned.pool(), Exposure::Shared)?,
    ];
    let local = time_each(|| Batch::allocate(pinned, own).free(pinned, own)) / (2 * BATCH) as f64;
    for (name, stream) in [("the same stream", own), ("another stream", other)] {
        let pass = || {
            let (sender, receiver) = sync_channel::<Batch>(8);
            std::thread::scope(|scope| {
                let frees = receiver.into_iter().map(|batch| time(|| batch.free(pinned, stream)));
                let freeing = scope.spawn(|| frees.sum::<f64>());
                let mut allocating = 0.0;
                for _ in 0..BATCHES {
                    let mut batch = None;
                    allocating += time(|| batch = Some(Batch::allocate(pinned, own)));
                    sender.send(batch.unwrap()).unwrap();
                }
                drop(sender);
                (allocating + freeing.join().unwrap()) / (2 * BATCH * BATCHES) as f64
            })
        };
        let mut in_calls = Vec::new();
        let wall =
            median((0..7).map(|_| time(|| in_calls.push(pass())))) / (2 * BATCH * BATCHES) as f64;
        let work = format!("free on another thread, {name}");
        table.row(&work, "one thread", "ns", [wall, local], Some(AtMost(3.0)));
        table.figure("  inside calls", "ns", median(in_calls), None);
    }
    Ok(())
}

pub fn oversubscribed(table: &mut Table) -> Result<()> {
    // A pass outlasts a time slice, so that threads are preempted inside the pool.
    let trace = synthetic::churn("churn", 1, 256, 100_000, [16, 16 * KIB], 1);
    let cost = |threads| -> Result<f64> {
        let setup = Setup { threads, ..Setup::default() };
        let outcome = replay::measure(&MemoryPool::new()?, CpuPinned, &trace, setup)?;
        Ok(outcome.wall_ns_per_op / threads as f64)
    };
    let work = format!("64 threads on {} cores", std::thread::available_parallelism()?);
    table.row(&work, "2 threads", "ns", [cost(64)?, cost(2)?], Some(AtMost(3.0)));
    Ok(())
}
