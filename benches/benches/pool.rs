//! Criterion benchmarks of the core, the adaptor and the containers, with or without a GPU.

#![allow(missing_docs, reason = "criterion's macros make public items")]

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use std::alloc::Layout;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::allocator_api2::alloc::{Allocator, Global};
use streamalloc::{
    LogRecorder, MemoryPool, MemoryUsage, PinnedAllocator, SafeMemAllocator, StreamAllocatorAdaptor,
};
use streamalloc_benches::containers::{Life, Mimalloc};
use streamalloc_benches::replay::{self, Exposure};

const SIZES: [usize; 3] = [256, 4096, 1 << 20];

fn pinned_adaptor() -> StreamAllocatorAdaptor<PinnedAllocator> {
    let pool = MemoryPool::new().unwrap();
    StreamAllocatorAdaptor::new(pool.pinned(), replay::stream(&pool, Exposure::Shared).unwrap())
}

fn core(criterion: &mut Criterion) {
    let pool = MemoryPool::new().unwrap();
    for size in SIZES {
        criterion.bench_function(&format!("core/allocate and free/{size}"), |bencher| {
            bencher.iter(|| {
                let block = pool.allocate(size, 256, CpuPinned, MemoryUsage::Generic, &LogRecorder);
                // SAFETY: the block is ours and unused.
                unsafe { pool.deallocate(block.unwrap().as_ptr(), CpuPinned, &LogRecorder) }
                    .unwrap();
            });
        });
    }
}

fn adaptor(criterion: &mut Criterion) {
    let adapted = pinned_adaptor();
    criterion.bench_function("adaptor/clone", |bencher| bencher.iter(|| adapted.clone()));
    for layout in SIZES.map(|size| Layout::from_size_align(size, 8).unwrap()) {
        criterion.bench_function(
            &format!("adaptor/allocate and free/{}", layout.size()),
            |bencher| {
                // SAFETY: the block is ours and unused.
                bencher.iter(|| unsafe {
                    adapted.deallocate(adapted.allocate(layout).unwrap().cast(), layout)
                });
            },
        );
    }
}

fn containers(criterion: &mut Criterion) {
    let (adapted, mut group) = (pinned_adaptor(), criterion.benchmark_group("containers"));
    for life in Life::ALL {
        let id = |allocator| BenchmarkId::new(format!("{life:?}"), allocator);
        group.bench_function(id("pinned"), |bencher| bencher.iter(|| life.live(adapted.clone())));
        group.bench_function(id("global"), |bencher| bencher.iter(|| life.live(Global)));
        group.bench_function(id("mimalloc"), |bencher| bencher.iter(|| life.live(Mimalloc)));
    }
}

criterion_group!(benches, core, adaptor, containers);
criterion_main!(benches);
