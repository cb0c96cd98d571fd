//! What the pool takes from the process heap, and when.

use crate::child::in_child;
use crate::support::subject::{KIB, MIB, Subject};
use crate::support::target::Target;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use streamalloc::MemoryPlacement::{self, CpuPinned};
use streamalloc::MemoryUsage::Generic;
use streamalloc::allocator_api2::vec::Vec as VecIn;
use streamalloc::hashbrown::HashMap;
use streamalloc::{Seal, sim};

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;
static BYTES: AtomicUsize = AtomicUsize::new(0);
thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static CALLS_UNDER_SPIN_LOCK: Cell<usize> = const { Cell::new(0) };
}

fn note_call() {
    CALLS_UNDER_SPIN_LOCK.set(CALLS_UNDER_SPIN_LOCK.get() + usize::from(sim::holds_spin_lock()));
}

// SAFETY: it passes every call on to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note_call();
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        note_call();
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(block, layout) }
    }
}

on_every_back_end!(a_sealed_pool_takes_nothing_from_the_heap_or_the_driver);

fn a_sealed_pool_takes_nothing_from_the_heap_or_the_driver(target: Target) {
    let builder = target.builder().reserve_blocks(4096);
    let subject =
        Subject::new(target.placements().iter().fold(builder, |b, &p| b.reserve(p, 16 * MIB)));
    let streams = [subject.stream(), subject.stream(), subject.stream()];
    let ways = [Some(&streams[0]), Some(&streams[1]), Some(&streams[2]), None];
    let adaptor = subject.adaptor(CpuPinned, &streams[0]);
    let (mut blocks, mut random) = (Vec::with_capacity(32), fastrand::Rng::with_seed(1));
    // A process's first hash map seeds itself on the heap.
    let (mut values, mut index) = (VecIn::new_in(&*adaptor), HashMap::new_in(&*adaptor));
    let handles: Vec<_> = streams.iter().map(|stream| stream.as_raw()).collect();
    subject.seal(Seal::Growth).unwrap();

    let taken = || {
        let calls = ["map", "allocate", "create_event"];
        let calls = target.simulator().map(|device| calls.map(|call| device.calls(call)));
        let stats = MemoryPlacement::ALL.map(|placement| subject.stats(placement));
        (ALLOCATIONS.get(), calls, stats.map(|s| (s.driver_allocations, s.metadata_allocations)))
    };
    let before = taken();
    for &placement in target.placements() {
        let routes = ways.map(|stream| subject.route(placement, stream));
        for _ in 0..10_000 {
            let route = &routes[random.usize(..routes.len())];
            if blocks.len() == blocks.capacity() {
                route.free(blocks.swap_remove(random.usize(..blocks.len())));
            } else {
                let size = 1 << random.u32(..18);
                blocks.push(
                    route.try_allocate(size + random.usize(..size), 1 << random.u32(..11)).unwrap(),
                );
            }
        }
        // Reporting a failure must not allocate either.
        assert!(routes[0].try_allocate(17 * MIB, 1).is_err());
        // SAFETY: no block starts there.
        assert!(unsafe { routes[1].free_at(blocks[0].address + 1, blocks[0].layout) }.is_err());
        routes[2].free_all(blocks.drain(..));
        routes[3].churn(1, 16 * MIB);
        for (turn, size) in [100, 5000, 3 * MIB].into_iter().cycle().take(100).enumerate() {
            let (raw, log) = (handles[turn % handles.len()], &*subject.log);
            // SAFETY: the stream is alive, and the block is ours.
            unsafe {
                let block = subject.allocate_async(size, 0, placement, Generic, raw, log).unwrap();
                subject.deallocate_async(block, placement, raw, log).unwrap();
            }
        }
    }
    for value in 0..20_000_u64 {
        values.push(value);
        index.insert(value, value);
    }
    values.shrink_to_fit();
    drop((values, index));
    streams[0].flush().unwrap();
    streams[0].synchronize().unwrap();
    assert_eq!(taken(), before);
    assert_eq!(subject.take_errors().len(), 2 * target.placements().len());
}

#[test]
#[cfg(debug_assertions)]
fn the_heap_is_never_called_under_a_spin_lock() {
    Target::simulate(Default::default(), |target| {
        (1000..1040)
            .for_each(|seed| _ = crate::model::run(target, &crate::model::seeded_input(seed)));
        // Enough blocks to enlarge every table, and enough churn to fill them with tombstones.
        let route = target.subject().on_new_stream(CpuPinned);
        for size in [256, 512, 65 * KIB] {
            route.free_all(route.allocate_many(20_000, size));
            route.subject.trim().unwrap();
        }
    });
    assert_eq!(CALLS_UNDER_SPIN_LOCK.get(), 0);
}

#[test]
fn threads_streams_and_pools_that_come_and_go_leave_nothing_behind() {
    in_child(|| {
        Target::simulate(Default::default(), |target| {
            let (subject, device) = (target.subject(), target.simulator().unwrap());
            let lasting = subject.stream();
            let visit = || {
                for placement in MemoryPlacement::ALL {
                    let [streamless, own] = subject.routes(placement);
                    let resident = subject.route(placement, Some(&lasting));
                    own.free_all([
                        streamless.allocate(KIB),
                        resident.allocate(KIB),
                        own.allocate(MIB),
                    ]);
                }
                target.subject().route(CpuPinned, Some(&lasting)).churn(1, KIB);
            };
            let footprint_after = |visits| {
                (0..visits).for_each(|_| thread::scope(|scope| scope.spawn(visit).join().unwrap()));
                subject.assert_clean();
                (BYTES.load(Relaxed), device.outstanding())
            };
            let [(first, early), (second, _), (third, late)] = [400; 3].map(footprint_after);
            // The footprint may take one late step, depending on timing. A leak goes on.
            let is_flat = second < first + 400 * 8 || third < second + 400 * 8;
            assert!(is_flat, "{first} grew to {second} and {third}");
            assert!(late.streams == 1 && late.events < early.events + 16, "{early:?}, {late:?}");
        });
    });
}
