//! What a small upload costs to queue and to await, and what a long wait costs the CPU.

use crate::bare::{Bare, cpu_seconds, delay, delay_kernel, kernel_stream};
use crate::loader::Result;
use cudarc::driver::{CudaContext, result::memcpy_htod_async};
use std::sync::{Arc, Barrier};
use streamalloc::{MemoryPool, PinnedVec};
use streamalloc_benches::table::{Table, Target::AtMost};
use streamalloc_benches::{median, race, time};

const SIZE: usize = 4096;
/// Uploads that are queued before any is waited for.
const BURST: usize = 64;

pub fn run(pool: &MemoryPool, context: &Arc<CudaContext>, table: &mut Table) -> Result<()> {
    for (threads, has_kernels) in [(1, false), (8, false), (1, true), (8, true)] {
        let barrier = Barrier::new(threads);
        let times = std::thread::scope(|scope| {
            let measure =
                || queueing(pool, context, &barrier, has_kernels).expect("the uploads run");
            let threads: Vec<_> = (0..threads).map(|_| scope.spawn(measure)).collect();
            threads.into_iter().map(|thread| thread.join().expect("it ends")).collect::<Vec<_>>()
        });
        let times = [0, 1].map(|side| median(times.iter().map(|pair| pair[side])));
        let kind = if has_kernels { "own" } else { "copies-only" };
        let work = format!("queue 4 KiB, {kind} stream, {threads} threads");
        table.row(&work, "bare call", "ns", times, Some(AtMost(1.3)));
    }
    awaiting(pool, context, table)
}

/// Nanoseconds for each of our uploads, whose transfers are kept, and for each bare call on the
/// same buffers.
fn queueing(
    pool: &MemoryPool,
    context: &Arc<CudaContext>,
    barrier: &Barrier,
    has_kernels: bool,
) -> Result<[f64; 2]> {
    let (gpu, bare) = (pool.bind(&pool.create_stream()?), Bare::new(context, SIZE)?);
    if has_kernels {
        _ = gpu.stream().launch_handle();
    }
    let mut hosts =
        Vec::from_iter((0..BURST).map(|_| PinnedVec::<u8>::zeroed_in(SIZE, gpu.pinned())));
    let (mut buffer, mut transfers) = (gpu.zeroed(SIZE)?, Vec::with_capacity(BURST));
    let address = buffer.device_address();
    let timed = |work: &mut dyn FnMut()| {
        barrier.wait();
        let nanoseconds = time(work) / BURST as f64;
        barrier.wait();
        nanoseconds
    };
    let round = |_| {
        let mut upload = |host| buffer.upload(.., host).expect("it starts");
        let ours = timed(&mut || transfers.extend(hosts.drain(..).map(&mut upload)));
        hosts.extend(transfers.drain(..).map(|transfer| transfer.wait().expect("it finishes")));
        // SAFETY: the buffers are ours, and outlive the wait.
        let copy = |host: &PinnedVec<u8>| unsafe {
            memcpy_htod_async(address, host, bare.stream.cu_stream())
        };
        let theirs = timed(&mut || hosts.iter().try_for_each(copy).expect("they start"));
        bare.wait();
        [ours, theirs]
    };
    let rounds: Vec<_> = (0..201).map(round).collect();
    Ok([0, 1].map(|side| median(rounds.iter().map(|pair| pair[side]))))
}

fn awaiting(pool: &MemoryPool, context: &Arc<CudaContext>, table: &mut Table) -> Result<()> {
    let (gpu, bare) = (pool.bind(&pool.create_stream()?), Bare::new(context, SIZE)?);
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let (mut buffer, mut host) =
        (gpu.zeroed(SIZE)?, Some(PinnedVec::<u8>::zeroed_in(SIZE, gpu.pinned())));
    let ours = || {
        let upload = |host| buffer.upload(.., host).expect("it starts");
        host = host.take().map(upload).map(|it| runtime.block_on(it).expect("it finishes"));
    };
    let times = race(51, ours, || bare.copy_and_wait(true, SIZE)).map(|seconds| seconds * 1e6);
    table.row("upload 4 KiB and await it", "bare copy, spinning", "us", times, Some(AtMost(1.3)));

    let ((stream, cuda), kernel) = (kernel_stream(pool, context)?, delay_kernel(context)?);
    let gpu = pool.bind(&stream);
    let buffer = gpu.zeroed::<u8>(SIZE)?;
    for is_awaited in [false, true] {
        delay(&cuda, &kernel, 300_000_000);
        let (download, before) = (gpu.download(&buffer)?, cpu_seconds());
        let seconds = time(|| {
            let waited = if is_awaited { runtime.block_on(download) } else { download.wait() };
            drop(waited.expect("it finishes"));
        }) / 1e9;
        let work = format!("CPU of a 300 ms {}", if is_awaited { "await" } else { "wait" });
        table.figure(&work, "%", (cpu_seconds() - before) / seconds * 100.0, Some(AtMost(5.0)));
    }
    Ok(())
}
