//! Which frees need a fence, when one is recorded, and which frees it covers.

use crate::support::subject::{KIB, MIB, Route, Subject, overlap};
use std::thread;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::sim::Simulator;
use streamalloc::{MemoryPool, PoolBuilder};

/// A block from a shard and one from the central heap. Neither makes a fence due.
pub const SIZES: [usize; 2] = [4 * KIB, 128 * KIB];

pub fn simulated(configure: impl FnOnce(PoolBuilder) -> PoolBuilder) -> (Simulator, Subject) {
    let simulator = Simulator::new();
    let subject = Subject::new(configure(MemoryPool::builder().simulator(&simulator)));
    (simulator, subject)
}

/// A route on a stream that nothing can have been queued on.
pub fn on_unused_stream(subject: &Subject, placement: MemoryPlacement) -> Route {
    subject.route(placement, Some(&subject.create_stream().unwrap()))
}

/// The pool cannot know at which moment of the call the event took its place in the stream.
#[test]
fn a_fence_does_not_cover_a_free_made_while_it_is_recorded() {
    for size in SIZES {
        let (simulator, subject) = simulated(|builder| builder);
        let route = subject.on_new_stream(CpuPinned);
        let [before, during] = [(); 2].map(|()| route.allocate(size));
        route.free(before);
        thread::scope(|scope| {
            let trap = simulator.trap("record");
            scope.spawn(|| route.stream().flush().unwrap());
            trap.wait_for_catch();
            route.free(during);
            assert_eq!(route.stats().pending_bytes, 2 * size);
        });
        assert_eq!((simulator.calls("record"), route.stats().pending_bytes), (1, size));
        subject.assert_clean();
    }
}

#[test]
fn a_fence_that_a_new_capture_swallows_is_not_queried_and_covers_nothing() {
    for size in SIZES {
        let (simulator, subject) = simulated(|builder| builder);
        let route = subject.on_new_stream(CpuPinned);
        route.churn(1, size);
        let flushed = thread::scope(|scope| {
            let trap = simulator.trap("record");
            let flushing = scope.spawn(|| route.stream().flush());
            trap.wait_for_catch();
            simulator.begin_capture(route.stream()).unwrap();
            drop(trap);
            flushing.join().unwrap()
        });
        assert_eq!((flushed, simulator.calls("query")), (Ok(()), 0));
        assert_eq!(route.stats().pending_bytes, size);
        drop(simulator.end_capture(route.stream()).expect("the capture is intact"));
        subject.assert_clean();
    }
}

#[test]
fn each_fence_releases_its_own_frees_while_later_ones_wait() {
    for size in SIZES {
        let (simulator, subject) = simulated(|builder| builder);
        let route = subject.on_new_stream(CpuPinned);
        let free_behind_a_stall = |block| {
            let stall = simulator.stall(route.stream()).unwrap();
            route.free(block);
            route.stream().flush().unwrap();
            stall
        };
        let mut stalls: Vec<_> =
            route.allocate_many(4, size).into_iter().map(free_behind_a_stall).collect();
        while !stalls.is_empty() {
            assert_eq!(route.stats().pending_bytes, stalls.len() * size);
            drop(stalls.remove(0));
            route.stream().flush().unwrap();
        }
        subject.assert_clean();
    }
}

#[test]
fn a_flush_takes_in_the_frees_of_every_pool_on_the_stream() {
    let (simulator, first) = simulated(|builder| builder);
    let stream = first.stream();
    let mut routes = vec![first.route(CpuPinned, Some(&stream))];
    for _ in 0..2 {
        let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
        routes.push(subject.route(CpuPinned, Some(&stream)));
    }
    for route in &routes {
        route.churn(1, 128 * KIB);
        assert_eq!(route.stats().pending_bytes, 128 * KIB);
    }
    stream.flush().unwrap();
    for stats in routes.iter().map(Route::stats) {
        assert_eq!(stats.free_bytes, stats.reserved_bytes, "{stats:?}");
    }
}

#[test]
fn many_tiny_frees_get_a_fence_though_their_bytes_are_few() {
    let (simulator, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(CpuPinned);
    let blocks = route.allocate_many(4000, 16);
    assert_eq!(simulator.calls("record"), 0);
    route.free_all(blocks);
    assert!((1..100).contains(&simulator.calls("record")));
    assert!(route.stats().pending_bytes < 2000 * 16);
}

#[test]
fn a_device_block_freed_without_a_stream_is_not_reused_before_queued_work() {
    for size in SIZES {
        let (simulator, subject) = simulated(|builder| builder);
        let [streamless, busy] = subject.routes(Gpu);
        let block = streamless.allocate(size);
        let stall = simulator.stall(busy.stream()).unwrap();
        let freed = streamless.free(block);
        assert_eq!(streamless.stats().pending_bytes, size);
        assert!(!overlap(&streamless.free(streamless.allocate(size)), &freed));
        drop(stall);
        subject.assert_clean();
    }
}

#[test]
fn a_free_on_an_unused_stream_is_at_once_free_for_all() {
    for placement in [CpuPinned, Gpu] {
        let (simulator, subject) = simulated(|builder| builder);
        let route = on_unused_stream(&subject, placement);
        route.churn(1, 8 * MIB);
        assert_eq!((route.stats().free_bytes, simulator.calls("record")), (8 * MIB, 0));
    }
}

#[test]
fn a_host_free_needs_a_fence_once_its_stream_waits_for_unknown_work() {
    for size in SIZES {
        let (_, subject) = simulated(|builder| builder);
        let route = on_unused_stream(&subject, CpuPinned);
        route.stream().wait_for(&subject.create_stream().unwrap()).unwrap();
        route.churn(1, size);
        assert_eq!(route.stats().pending_bytes, 0);

        route.stream().wait_for(&subject.stream()).unwrap();
        route.churn(1, size);
        assert_eq!(route.stats().pending_bytes, size);
    }
}

/// Logging takes every free off the fast path.
#[test]
fn logged_frees_wait_and_are_fenced_as_any_others() {
    let folder = tempfile::tempdir().unwrap();
    let (simulator, subject) = simulated(|builder| {
        let builder = builder.log_allocations(Gpu, folder.path().join("device"));
        builder.log_allocations(CpuPinned, folder.path().join("pinned"))
    });
    let [device, pinned] = [Gpu, CpuPinned].map(|placement| subject.on_new_stream(placement));
    device.churn(1, 4 * KIB);
    assert_eq!(device.stats().pending_bytes, 0);

    let large = pinned.allocate(8 * MIB);
    pinned.free_all(pinned.allocate_many(10, 4 * KIB));
    assert_eq!((simulator.calls("record"), pinned.stats().pending_bytes), (0, 40 * KIB));
    pinned.free(large);
    assert_eq!((simulator.calls("record"), pinned.stats().pending_bytes), (1, 0));
}

#[test]
fn a_block_shrinks_to_an_odd_size_only_while_no_work_can_be_using_it() {
    let (simulator, subject) = simulated(|builder| builder);
    let unused = on_unused_stream(&subject, CpuPinned);
    let mut block = unused.allocate(MIB);
    assert!(unused.resize_in_place(&mut block, MIB - 1));
    assert_eq!(simulator.calls("record"), 0);

    let (simulator, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(CpuPinned);
    let mut block = route.allocate(MIB);
    assert!(route.resize_in_place(&mut block, MIB - 1));
    let _stall = simulator.stall(route.stream()).unwrap();
    assert!(!route.resize_in_place(&mut block, MIB - 2));
    assert!(route.resize_in_place(&mut block, MIB / 2));
    assert_eq!(route.stats().pending_bytes, MIB / 2);
}

/// The graph may use the bytes that would be cut off.
#[test]
fn a_host_block_grows_in_place_during_a_capture_but_does_not_shrink() {
    let (simulator, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(CpuPinned);
    let [mut small, mut large] = [KIB, MIB].map(|size| route.allocate(size));
    simulator.begin_capture(route.stream()).unwrap();
    assert!(!route.resize_in_place(&mut large, MIB / 2));
    assert!(route.resize_in_place(&mut large, 2 * MIB));
    assert!(route.resize_in_place(&mut small, KIB));
    drop(simulator.end_capture(route.stream()).unwrap());
}
