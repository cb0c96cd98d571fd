//! Process heap use by queued tasks, and by the shared blocks of a sealed pool.

#[macro_use]
mod support;

#[path = "process/child.rs"]
mod child;

use child::in_child;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Waker};
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{BoundPool, HostBuffer, MemoryPool, PinnedVec, Seal};
use support::Rig;
use support::subject::{KIB, MIB};

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
thread_local! {
    static ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it forwards every call to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: `System` has the same preconditions.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `System` has the same preconditions.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn cancelled_tasks_behind_a_blocked_waiter_retain_no_heap() {
    const LIMIT: usize = 2 * MIB;
    // Covers the start-up of the pool's threads. A leak of one byte per task exceeds it.
    const TOLERANCE: usize = 16 * KIB;
    in_child(|| {
        let pool = Rig::simulator().builder().limit(CpuPinned, LIMIT).build().unwrap();
        let gpu = pool.bind(&pool.create_stream().unwrap());
        let queue_task = || {
            let mut task = Box::pin(gpu.vec_when_room::<u8>(LIMIT));
            assert!(task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            task
        };
        let (_live, _head) = (gpu.vec::<u8>(LIMIT).unwrap(), queue_task());
        let [initial_bytes, final_bytes] = [10, 500].map(|round_count| {
            (0..round_count).for_each(|_| drop([(); 100].map(|()| queue_task())));
            assert_eq!(pool.stats(CpuPinned).waiters, 1);
            LIVE_BYTES.load(Relaxed)
        });
        assert!(final_bytes <= initial_bytes + TOLERANCE, "{initial_bytes} grew to {final_bytes}");
    });
}

on_simulator_and_gpu!(
    uploads_of_unshared_vectors_use_no_uncounted_heap,
    heap_use_of_a_frozen_vector_is_counted,
    heap_use_of_split_pinned_parts_is_counted,
    heap_use_of_split_device_parts_is_counted,
);

const LEN: usize = 4096;

/// Compares this thread's heap allocations with the `metadata_allocations` of a sealed pool.
struct Auditor<'a> {
    rig: &'a Rig,
    pool: MemoryPool,
    origin: BoundPool,
    consumers: [BoundPool; 2],
}

impl<'a> Auditor<'a> {
    fn new(rig: &'a Rig) -> Self {
        let builder = rig.builder().reserve(CpuPinned, 8 * MIB).reserve(Gpu, 8 * MIB);
        let pool = builder.reserve_blocks(1000).build().unwrap();
        let [origin, consumers @ ..] = [(); 3].map(|()| pool.bind(&pool.create_stream().unwrap()));
        pool.seal(Seal::Growth).unwrap();
        Self { rig, pool, origin, consumers }
    }

    fn create_host(&self, len: usize) -> PinnedVec<u32> {
        PinnedVec::from_slice_in(&vec![5; len], self.origin.pinned())
    }

    /// Runs `step`, which must raise `metadata_allocations` if the pool uses the heap in it.
    #[track_caller]
    fn audit_step<T>(&self, step: impl FnOnce() -> T) -> T {
        let count_metadata_allocations = || {
            self.pool.stats(CpuPinned).metadata_allocations
                + self.pool.stats(Gpu).metadata_allocations
        };
        // The simulator makes one heap allocation of its own for each copy that it queues.
        let count_pool_allocations = || match self.rig {
            Rig::Simulator(simulator) => {
                ALLOCATION_COUNT.get().wrapping_sub(simulator.calls("copy"))
            }
            Rig::Gpu(_) => ALLOCATION_COUNT.get(),
        };
        let (metadata_count, initial_count) =
            (count_metadata_allocations(), count_pool_allocations());
        let result = step();
        let allocation_count = count_pool_allocations().wrapping_sub(initial_count);
        assert!(
            allocation_count == 0 || count_metadata_allocations() > metadata_count,
            "{allocation_count} heap allocations left `metadata_allocations` at {metadata_count}"
        );
        result
    }

    /// Uploads and drops one of `parts` on each consumer's stalled stream.
    fn audit_uploads(&self, parts: [impl HostBuffer<u32>; 2]) {
        let mut targets = self.consumers.each_ref().map(|it| it.zeroed::<u32>(LEN).unwrap());
        let stalls = self.consumers.each_ref().map(|it| self.rig.stall(it.stream()));
        for (target, part) in targets.iter_mut().zip(parts) {
            let upload = self.audit_step(|| target.upload(.., part).unwrap());
            self.audit_step(|| drop(upload));
        }
        drop(stalls);
        for target in &targets {
            assert!(self.origin.download(target).unwrap().wait().unwrap() == [5; LEN]);
        }
    }
}

/// The control case: it fails if `audit_step` miscounts the simulator's own allocations.
fn uploads_of_unshared_vectors_use_no_uncounted_heap(rig: &Rig) {
    let auditor = Auditor::new(rig);
    auditor.audit_uploads([(); 2].map(|()| auditor.create_host(LEN)));
}

fn heap_use_of_a_frozen_vector_is_counted(rig: &Rig) {
    let auditor = Auditor::new(rig);
    let host = auditor.create_host(LEN);
    let frozen = auditor.audit_step(|| host.freeze());
    auditor.audit_uploads([auditor.audit_step(|| frozen.clone()), frozen]);
}

fn heap_use_of_split_pinned_parts_is_counted(rig: &Rig) {
    let auditor = Auditor::new(rig);
    let host = auditor.create_host(2 * LEN);
    let mut front = auditor.audit_step(|| host.into_piece());
    let back = auditor.audit_step(|| front.split_off(LEN).unwrap());
    auditor.audit_uploads([front, back]);
}

fn heap_use_of_split_device_parts_is_counted(rig: &Rig) {
    let auditor = Auditor::new(rig);
    let mut front = auditor.origin.zeroed::<u32>(2 * LEN).unwrap();
    let back = auditor.audit_step(|| front.split_off(LEN).unwrap());
    let mut stalls = Vec::new();
    for (mut part, consumer) in [front, back].into_iter().zip(&auditor.consumers) {
        auditor.audit_step(|| part.move_to(consumer.stream()).unwrap());
        stalls.push(rig.stall(consumer.stream()));
        let host = auditor.create_host(LEN);
        auditor.audit_step(|| drop(part.upload(.., host).unwrap()));
        auditor.audit_step(|| drop(part));
    }
    assert_eq!(auditor.pool.stats(Gpu).live_blocks, 0);
}
