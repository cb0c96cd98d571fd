//! A step of several layers, captured for several batch sizes in memory that the graphs share, and
//! checked against running it directly.
//! Needs a GPU: `cargo run --release --features cudarc --example graphs`.

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use std::sync::Arc;
use streamalloc::{BoundPool, DeviceBuffer, OrderedLaunch, PinnedVec, Transfer};
use streamalloc::{GraphGroup, MemoryPlacement::Gpu, MemoryPool};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Values in one sample.
const WIDTH: usize = 1 << 18;
const BATCHES: [usize; 5] = [1, 2, 4, 8, 16];
const LAYERS: u32 = 8;

struct Model {
    cuda: Arc<CudaStream>,
    multiply: CudaFunction,
    gpu: BoundPool,
}

impl Model {
    /// Queues the upload, the layers and the download. Returns the two transfers.
    fn step(&self, input: PinnedVec<u32>) -> Result<(Transfer<u32>, Transfer<u32>)> {
        let (mut values, upload) = DeviceBuffer::from_pinned_in(input, self.gpu.device())?;
        for layer in 0..LAYERS {
            values = self.layer(&values, 2 * layer + 3)?;
        }
        Ok((upload, self.gpu.download(&values)?))
    }

    /// Rotates the values by one place and multiplies them, by way of a wider scratch buffer.
    fn layer(&self, values: &DeviceBuffer<u32>, factor: u32) -> Result<DeviceBuffer<u32>> {
        let len = values.len();
        let mut wide = self.gpu.zeroed(2 * len)?;
        wide.copy_from(..len, values, ..)?;
        wide.copy_from(len.., values, ..)?;
        let (count, mut launch) =
            (u32::try_from(2 * len)?, self.cuda.ordered_launch(&self.multiply));
        launch.arg(&mut wide).arg(&count).arg(&factor);
        // SAFETY: these are the kernel's arguments.
        unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }?;
        let mut output = self.gpu.zeroed(len)?;
        output.copy_from(.., &wide, 1..=len)?;
        Ok(output)
    }
}

fn main() -> Result<()> {
    // First, because cudarc panics where there is no driver.
    let pool = MemoryPool::builder().device(0).build()?;
    let context = CudaContext::new(0)?;
    let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx")))?;
    let cuda = context.new_stream()?;
    let stream = pool.stream_from_cudarc(&cuda)?;
    // SAFETY: this program captures only through `stream`.
    unsafe { stream.assume_announced_captures() };
    let model =
        Model { cuda, multiply: module.load_function("multiply")?, gpu: pool.bind(&stream) };

    let (group, mut graphs) = (GraphGroup::new(), Vec::new());
    for batch in BATCHES {
        let input = PinnedVec::zeroed_in(batch * WIDTH, model.gpu.pinned());
        graphs.push(group.capture(&stream, || model.step(input))?);
        println!("up to batch {batch:2}: {} MiB reserved", pool.stats(Gpu).reserved_bytes >> 20);
    }

    for (request, which) in (1..).zip([4, 0, 2, 1, 3, 0, 4]) {
        let (graph, batch) = (&mut graphs[which], BATCHES[which]);
        let input = PinnedVec::from_iter_in((request..).take(batch * WIDTH), model.gpu.pinned());
        graph.kept_mut().0.with_host(|host| host.copy_from_slice(&input))?;
        graph.launch(&stream)?;
        let direct = model.step(input)?.1.wait()?;
        graph.kept_mut().1.with_host(|output| assert!(*output == *direct && output[0] != 0))?;
        println!("request {request}, batch {batch:2}: the graph agrees with the direct run");
    }
    Ok(())
}
