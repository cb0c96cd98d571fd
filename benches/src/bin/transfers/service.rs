//! A tokio service at its limit: 128 tasks on 4 workers, 1 MiB batches and a 0.5 ms kernel.

use crate::bare::{cpu_seconds, delay, delay_kernel, kernel_stream};
use crate::loader::Result;
use cudarc::driver::{CudaContext, CudaFunction, CudaStream};
use std::sync::Arc;
use std::time::{Duration, Instant};
use streamalloc::{
    BoundPool, DeviceBuffer, MemoryPlacement::CpuPinned, MemoryPool, PinnedVec, Transfer,
};
use streamalloc_benches::table::{Table, Target};
use tokio::task::JoinSet;

const SIZE: usize = 1 << 20;
const RUN: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    Await,
    /// Polls by hand, and lets other tasks run in between.
    Yield,
    /// Polls by hand, and sleeps for the timer's shortest time in between.
    Sleep,
}

impl Waiting {
    async fn until<T>(self, mut poll: impl FnMut() -> Option<T>) -> T {
        loop {
            match poll() {
                Some(done) => return done,
                None if self == Self::Yield => tokio::task::yield_now().await,
                None => tokio::time::sleep(TICK).await,
            }
        }
    }

    async fn for_room(self, gpu: &BoundPool) -> PinnedVec<u8> {
        match self {
            Self::Await => gpu.vec_when_room(SIZE).await.expect("room comes"),
            _ => self.until(|| gpu.vec(SIZE).ok()).await,
        }
    }

    async fn for_transfer(self, transfer: Transfer<u8>) -> PinnedVec<u8> {
        if self != Self::Await {
            self.until(|| (transfer.is_finished() != Ok(false)).then_some(())).await;
        }
        transfer.await.expect("the transfer finishes")
    }
}

/// Returns the requests that it served.
async fn client(
    waiting: Waiting,
    mut values: DeviceBuffer<u8>,
    gpu: BoundPool,
    cuda: Arc<CudaStream>,
    kernel: CudaFunction,
) -> usize {
    let (start, mut served) = (Instant::now(), 0);
    while start.elapsed() < RUN {
        let mut batch = waiting.for_room(&gpu).await;
        batch.resize(SIZE, served as u8);
        let batch = waiting.for_transfer(values.upload(.., batch).expect("it starts")).await;
        delay(&cuda, &kernel, 500_000);
        let batch = waiting.for_transfer(values.download(.., batch).expect("it starts")).await;
        assert_eq!(batch[SIZE - 1], served as u8);
        served += 1;
    }
    served
}

/// Requests a second, cores in use, and the most milliseconds that a timer was late.
fn serve(context: &Arc<CudaContext>, waiting: Waiting) -> Result<[f64; 3]> {
    let pool = MemoryPool::builder().limit(CpuPinned, 64 << 20).build()?;
    let (kernel, mut lanes) = (delay_kernel(context)?, Vec::new());
    for _ in 0..4 {
        let (stream, cuda) = kernel_stream(&pool, context)?;
        lanes.push((BoundPool::new(pool.pinned().never_blocking(), pool.device(), &stream), cuda));
    }
    let new_client = |(gpu, cuda): &(BoundPool, Arc<CudaStream>)| {
        delay(cuda, &kernel, 0);
        Ok(client(waiting, gpu.zeroed(SIZE)?, gpu.clone(), cuda.clone(), kernel.clone()))
    };
    let clients = lanes.iter().cycle().take(128).map(new_client).collect::<Result<Vec<_>>>()?;
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_time().build()?;
    let (start, cpu) = (Instant::now(), cpu_seconds());
    let timer = runtime.spawn(async move {
        let (mut latest, mut last) = (Duration::ZERO, start);
        while start.elapsed() < RUN {
            tokio::time::sleep(TICK).await;
            latest = latest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
        }
        latest.saturating_sub(TICK)
    });
    let (served, latest) = runtime.block_on(async {
        let clients = JoinSet::from_iter(clients);
        (clients.join_all().await.into_iter().sum::<usize>(), timer.await)
    });
    let seconds = start.elapsed().as_secs_f64();
    Ok([served as f64 / seconds, (cpu_seconds() - cpu) / seconds, latest?.as_secs_f64() * 1e3])
}

pub fn run(context: &Arc<CudaContext>, table: &mut Table) -> Result<()> {
    let ours = serve(context, Waiting::Await)?;
    for (waiting, name) in
        [(Waiting::Yield, "polled, yielding"), (Waiting::Sleep, "polled, sleeping")]
    {
        let theirs = serve(context, waiting)?;
        table.row(
            "service, requests",
            name,
            "/s",
            [ours[0], theirs[0]],
            Some(Target::AtLeast(0.95)),
        );
        table.row("service, CPU", name, "core", [ours[1], theirs[1]], Some(Target::AtMost(1.0)));
        table.row("service, latest timer", name, "ms", [ours[2], theirs[2]], None);
    }
    table.figure("service, latest timer", "ms", ours[2], Some(Target::AtMost(10.0)));
    Ok(())
}
