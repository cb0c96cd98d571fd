//! A tokio service whose requests wait for room under a limit, and whose clients may give up.
//! Needs a GPU: `cargo run --release --features cudarc --example async_service`.

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use std::sync::Arc;
use std::time::Duration;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{BoundPool, MemoryPool, OrderedLaunch, PinnedVec};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Values in a batch: 1 MiB.
const LEN: u32 = 1 << 18;
/// Room for a quarter of the clients at a time.
const LIMIT: usize = 32 << 20;
const CLIENTS: u32 = 128;
const REQUESTS: u32 = 20;

#[derive(Clone)]
struct Model {
    gpu: BoundPool,
    cuda: Arc<CudaStream>,
    multiply: CudaFunction,
}

impl Model {
    /// Dropping the future at any `await` frees its buffers behind the work that uses them.
    async fn infer(&self, first: u32) -> Result<PinnedVec<u32>> {
        let mut batch = self.gpu.vec_when_room(LEN as usize).await?;
        batch.extend(first..first + LEN);
        let mut values = self.gpu.zeroed_when_room::<u32>(batch.len()).await?;
        let batch = values.upload(.., batch)?.await?;
        let shape = LaunchConfig::for_num_elems(LEN);
        // SAFETY: these are the kernel's arguments.
        unsafe {
            self.cuda
                .ordered_launch(&self.multiply)
                .arg(&mut values)
                .arg(&LEN)
                .arg(&3_u32)
                .launch(shape)
        }?;
        Ok(values.download(.., batch)?.await?)
    }
}

/// Returns how many of its requests were answered. Every fourth is in a hurry.
async fn client(model: Model, number: u32) -> Result<u32> {
    let mut answered = 0;
    for request in number..number + REQUESTS {
        let patience = Duration::from_millis(if request % 4 == 0 { 1 } else { 60_000 });
        if let Ok(answer) = tokio::time::timeout(patience, model.infer(request)).await {
            assert!(answer?.into_iter().eq((request..request + LEN).map(|value| 3 * value)));
            answered += 1;
        }
    }
    Ok(answered)
}

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    // First, because cudarc panics where there is no driver.
    let pool = MemoryPool::builder().device(0).limit(CpuPinned, LIMIT).limit(Gpu, LIMIT).build()?;
    let context = CudaContext::new(0)?;
    let multiply = context
        .load_module(Ptx::from_src(include_str!("kernels.ptx")))?
        .load_function("multiply")?;
    let mut models = Vec::new();
    for _ in 0..4 {
        let cuda = context.new_stream()?;
        let gpu = pool.bind(&pool.stream_from_cudarc(&cuda)?);
        models.push(Model { gpu, cuda, multiply: multiply.clone() });
    }

    let clients = models.iter().cycle().zip(0..CLIENTS);
    let clients: JoinSet<_> =
        clients.map(|(model, number)| client(model.clone(), number)).collect();
    let answered: u32 = clients.join_all().await.into_iter().sum::<Result<_>>()?;

    let stats = pool.stats(CpuPinned);
    println!(
        "{answered} answers are right, and {} requests gave up",
        CLIENTS * REQUESTS - answered
    );
    println!(
        "{} waited, and at most {} MiB was pinned",
        stats.total_waits,
        stats.peak_reserved_bytes >> 20
    );
    assert!(answered >= CLIENTS * REQUESTS / 4 * 3);
    pool.trim()?;
    assert_eq!([CpuPinned, Gpu].map(|placement| pool.stats(placement).reserved_bytes), [0, 0]);
    Ok(())
}
