//! What PyTorch relies on.

use super::{BLOCK, Bench, Foreign};
use crate::MemoryPlacement::Gpu;
use crate::capi::torch::{PoolId, device::CallStream, device::Device};
use crate::sim::Simulator;
use std::ptr::NonNull;

type Block = NonNull<u8>;

struct Torch {
    device: Device,
    /// Whether the streams are PyTorch's own.
    is_permanent: bool,
}

fn call_stream(stream: &Foreign<'_>) -> CallStream {
    // SAFETY: each test whose streams are permanent drops the device before them.
    unsafe { CallStream::new(stream.handle()) }
}

impl Torch {
    fn new(bench: &Bench, is_permanent: bool) -> Self {
        Self { device: Device::new(bench.pool.clone()).unwrap(), is_permanent }
    }

    fn allocate(&self, stream: &Foreign<'_>) -> Option<Block> {
        self.device.allocate(BLOCK, call_stream(stream), || self.is_permanent).ok()
    }

    /// Fills the pool, and returns one of the blocks.
    fn fill(&self, stream: &Foreign<'_>) -> Block {
        self.allocate(stream).and(self.allocate(stream)).unwrap()
    }

    fn free(&self, block: Block, stream: usize) {
        // SAFETY: the tests free their own blocks.
        unsafe { self.device.free(block, stream) };
    }
}

#[test]
fn a_block_that_a_side_stream_uses_is_not_reused_early() {
    for is_permanent in [false, true] {
        let bench = Bench::new();
        let (main, side) = (bench.foreign_stream(), bench.foreign_stream());
        let torch = Torch::new(&bench, is_permanent);
        let block = torch.allocate(&main).unwrap();
        let stall = side.drive(Simulator::stall);
        torch.device.record_stream(block, side.raw.0);
        torch.free(block, main.raw.0);
        assert_ne!(torch.allocate(&main).unwrap(), block);
        drop(stall);
        assert_eq!(torch.allocate(&main), Some(block));
    }
}

#[test]
fn memory_changes_streams_only_after_the_work_queued_on_the_device() {
    for is_graph_output in [false, true] {
        let bench = Bench::new();
        let [side, reader, third] = [(); 3].map(|()| bench.foreign_stream());
        let torch = Torch::new(&bench, true);
        let _other = torch.allocate(&third).unwrap();
        is_graph_output.then(|| side.drive(Simulator::begin_capture));
        let block = torch.allocate(&side).unwrap();
        drop(is_graph_output.then(|| side.drive(Simulator::end_capture)));
        // The reader has never allocated, and is not recorded.
        let stall = reader.drive(Simulator::stall);
        torch.free(block, side.raw.0);
        assert_eq!(torch.allocate(&third), None);
        assert!(!is_graph_output || torch.allocate(&side).is_none());
        drop(stall);
        assert_eq!(torch.allocate(&third), Some(block));
    }
}

#[test]
fn a_capture_that_fails_does_not_prevent_fences_for_good() {
    let bench = Bench::new();
    let (main, side) = (bench.foreign_stream(), bench.foreign_stream());
    let torch = Torch::new(&bench, true);
    let block = torch.fill(&side);
    torch.device.begin_pool(PoolId(0, 1), Some(call_stream(&side))).unwrap();
    torch.free(block, side.raw.0);
    assert_eq!(torch.allocate(&main), Some(block));
}

#[test]
fn a_block_that_only_its_own_stream_used_is_reused_at_once() {
    let bench = Bench::new();
    let main = bench.foreign_stream();
    let torch = Torch::new(&bench, true);
    let block = torch.fill(&main);
    let _stall = main.drive(Simulator::stall);
    torch.device.record_stream(block, main.raw.0);
    torch.free(block, main.raw.0);
    assert_eq!(torch.allocate(&main), Some(block));
}

#[test]
fn a_tensor_may_outlive_an_external_stream() {
    let bench = Bench::new();
    let (main, doomed) = (bench.foreign_stream(), bench.foreign_stream());
    let torch = Torch::new(&bench, false);
    let (block, handle) = (torch.fill(&doomed), doomed.raw.0);
    drop(doomed);
    torch.free(block, handle);
    assert_eq!(torch.allocate(&main), Some(block));
}

#[test]
fn a_graph_keeps_its_blocks_even_if_they_are_freed_after_the_capture() {
    for is_permanent in [false, true] {
        let bench = Bench::new();
        let stream = bench.foreign_stream();
        let torch = Torch::new(&bench, is_permanent);
        stream.drive(Simulator::begin_capture);
        let [during, after] = [(); 2].map(|()| torch.allocate(&stream).unwrap());
        torch.free(during, stream.raw.0);
        let graph = stream.drive(Simulator::end_capture);
        torch.free(after, stream.raw.0);
        assert_eq!(torch.allocate(&stream), None);
        drop(graph);
        torch.fill(&stream);
        assert_eq!(bench.pool.stats(Gpu).total_frees, 2);
    }
}

#[test]
fn freeing_an_older_tensor_leaves_a_capture_intact() {
    let bench = Bench::new();
    let (main, capturing) = (bench.foreign_stream(), bench.foreign_stream());
    let torch = Torch::new(&bench, false);
    let older = torch.allocate(&main).unwrap();
    torch.device.begin_pool(PoolId(0, 1), None).unwrap();
    capturing.drive(Simulator::begin_capture);
    torch.free(older, main.raw.0);
    assert_ne!(torch.allocate(&capturing).unwrap(), older);
    let _graph = capturing.drive(Simulator::end_capture);
    torch.device.graph_pools().unwrap().end(PoolId(0, 1));
    assert_eq!(torch.allocate(&main), Some(older));
}

#[test]
fn graphs_share_memory_only_within_a_pool() {
    let bench = Bench::new();
    let stream = bench.foreign_stream();
    let torch = Torch::new(&bench, true);
    let capture = |pool| {
        torch.device.begin_pool(pool, Some(call_stream(&stream))).unwrap();
        stream.drive(Simulator::begin_capture);
        let scratch = torch.allocate(&stream).unwrap();
        torch.free(scratch, stream.raw.0);
        let graph = stream.drive(Simulator::end_capture);
        torch.device.graph_pools().unwrap().end(pool);
        (scratch, graph)
    };
    let [first, other, second] = [PoolId(0, 1), PoolId(1, 0), PoolId(0, 1)].map(capture);
    assert!(first.0 == second.0 && first.0 != other.0);
    drop((first, other, second));
    torch.device.empty_cache().unwrap();
    assert_eq!(bench.pool.stats(Gpu).reserved_bytes, 0);
}

#[test]
fn blocks_of_every_size_are_aligned_as_pytorchs_are() {
    let bench = Bench::new();
    let stream = bench.foreign_stream();
    let torch = Torch::new(&bench, true);
    for size in [1, 200, 700, 1300, 65_537, 70_000].repeat(3) {
        let block = torch.device.allocate(size, call_stream(&stream), || true).unwrap();
        assert_eq!(block.addr().get() % 512, 0);
    }
}
