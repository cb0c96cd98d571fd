//! Allocations that must not wait for a long kernel on another stream. Each stands beside the
//! driver's own call in the same plight, which shows any wait that is the driver's.

use crate::cuda::{Device, HostBlock};
use crate::{KIB, MIB};
use anyhow::Result;
use std::thread;
use std::time::Duration;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::{MemoryPool, PinnedAdaptor, PinnedVec, Stream};
use streamalloc_benches::replay::{self, Exposure};
use streamalloc_benches::table::{Table, Target, size_name};
use streamalloc_benches::time_making;

const KERNEL: Duration = Duration::from_millis(800);
/// Long enough for another thread to get stuck behind the kernel.
const HEAD_START: Duration = Duration::from_millis(150);
/// In milliseconds: far more than pinning takes, and far less than the kernel has left.
const NO_WAIT: Option<Target> = Some(Target::AtMost(100.0));

pub fn run(table: &mut Table) -> Result<()> {
    let device = Device::open()?;
    beside_a_full_queue(table, &device)?;
    beside_a_trim(table, &device)
}

fn adaptor(pool: &MemoryPool) -> Result<PinnedAdaptor> {
    Ok(PinnedAdaptor::new(pool.pinned(), replay::stream(pool, Exposure::Shared)?))
}

fn block(size: usize, adaptor: &PinnedAdaptor) -> PinnedVec<u8> {
    PinnedVec::with_capacity_in(size, adaptor.clone())
}

fn beside_a_full_queue(table: &mut Table, device: &Device) -> Result<()> {
    const SIZE: usize = 34 * MIB;
    let fill = |stream: &Stream| (0..3000).try_for_each(|_| device.delay(stream, Duration::ZERO));
    for freed in [64 * KIB, 8 * MIB] {
        let pool = MemoryPool::new()?;
        let (busy, idle) = (adaptor(&pool)?, adaptor(&pool)?);
        // Too little idle memory for the block, but enough to tempt the pool to look for more.
        drop(block(32 * MIB, &busy));
        busy.stream().synchronize()?;
        busy.stream().flush()?;
        let old = block(freed, &busy);
        device.delay(busy.stream(), KERNEL)?;
        drop(old);
        let ms = beside(device, || fill(busy.stream()), || block(SIZE, &idle))?;
        let work = format!("34 MiB beside a full queue that freed {}", size_name(freed));
        table.figure(&work, "ms", ms, NO_WAIT);
    }
    let busy = replay::stream(&MemoryPool::new()?, Exposure::Shared)?;
    device.delay(&busy, KERNEL)?;
    let ms = beside(device, || fill(&busy), || HostBlock::new(SIZE))?;
    table.figure("  cuMemHostAlloc beside a full queue", "ms", ms, None);
    Ok(())
}

fn beside_a_trim(table: &mut Table, device: &Device) -> Result<()> {
    const SIZE: usize = 64 * MIB;
    let pool = MemoryPool::builder().reserve(CpuPinned, SIZE).build()?;
    let (busy, idle) = (replay::stream(&pool, Exposure::Shared)?, adaptor(&pool)?);
    device.delay(&busy, KERNEL)?;
    let ms = beside(device, || Ok(pool.trim()?), || block(256, &idle))?;
    table.figure("256 B beside a trim that waits for a kernel", "ms", ms, NO_WAIT);

    let old = HostBlock::new(SIZE);
    device.delay(&busy, KERNEL)?;
    let free = || {
        device.context().bind_to_thread()?;
        drop(old);
        Ok(())
    };
    let ms = beside(device, free, || HostBlock::new(2 * MIB))?;
    table.figure("  cuMemHostAlloc beside such a cuMemFreeHost", "ms", ms, None);
    Ok(())
}

/// Milliseconds that `make` takes while another thread is stuck in `blocker`.
fn beside<T>(
    device: &Device,
    blocker: impl FnOnce() -> Result<()> + Send,
    make: impl FnOnce() -> T,
) -> Result<f64> {
    thread::scope(|scope| {
        let blocked = scope.spawn(blocker);
        thread::sleep(HEAD_START);
        let was_stuck = !blocked.is_finished();
        let ns = time_making(make);
        blocked.join().expect("the blocker panicked")?;
        device.context().synchronize()?;
        if !was_stuck {
            println!("in the next row, the other thread was not stuck");
        }
        Ok(ns / 1e6)
    })
}
