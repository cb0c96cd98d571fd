//! Finished frees get back to where any stream can use them, and what tracked them goes too.

use crate::contention::contended;
use crate::fences::{SIZES, on_unused_stream, simulated};
use crate::support::Rig;
use crate::support::subject::{Block, KIB, MIB, Route};
use std::collections::VecDeque;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};

#[track_caller]
fn assert_all_free(route: &Route) {
    let stats = route.stats();
    assert!(stats.reserved_bytes > 0 && stats.free_bytes == stats.reserved_bytes, "{stats:?}");
}

#[test]
fn a_device_block_counts_as_cached_while_only_its_stream_may_have_it() {
    let (simulator, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(Gpu);
    let _stall = simulator.stall(route.stream()).unwrap();
    route.churn(1, 8 * MIB);
    let stats = route.stats();
    assert_eq!((stats.cached_bytes, stats.largest_free_block), (8 * MIB, 8 * MIB));
    assert_eq!(stats.free_bytes, 0);
}

#[test]
fn one_flush_takes_in_any_number_of_finished_frees() {
    let (simulator, subject) = simulated(|builder| builder.reserve(CpuPinned, 640 * MIB));
    let route = subject.on_new_stream(CpuPinned);
    let blocks = route.allocate_many(9000, 65 * KIB);
    let stall = simulator.stall(route.stream()).unwrap();
    route.free_all(blocks);
    assert_eq!(route.stats().pending_bytes, 9000 * 65 * KIB);
    drop(stall);
    route.stream().flush().unwrap();
    assert_all_free(&route);
}

#[test]
fn a_stream_keeps_a_few_small_blocks_at_hand_until_it_is_dropped() {
    for placement in [CpuPinned, Gpu] {
        let (_, subject) = simulated(|builder| builder);
        for route in [on_unused_stream(&subject, placement), subject.on_new_stream(placement)] {
            route.churn(1, 4 * KIB);
            route.stream().flush().unwrap();
            assert!(route.stats().cached_bytes >= 4 * KIB);
        }
        assert_all_free(&subject.route(placement, None));
    }
}

#[test]
fn a_stream_gives_up_most_of_a_burst_of_small_blocks_unasked() {
    let (_, subject) = simulated(|builder| builder);
    let route = on_unused_stream(&subject, CpuPinned);
    let blocks = route.allocate_many(4 * 4096, 4 * KIB);
    assert!(route.stats().free_bytes < 4 * MIB);
    route.free_all(blocks);
    assert!(route.stats().free_bytes > 32 * MIB, "{:?}", route.stats());
}

/// A stream that the pool has not let go of keeps an event.
#[test]
fn dropped_streams_that_freed_anothers_blocks_leave_nothing_behind() {
    // With a longer life, a stream's queue is already empty when it is dropped.
    for (size, life) in SIZES.into_iter().flat_map(|size| [(size, 0), (size, 4)]) {
        let (simulator, subject) = simulated(|builder| builder);
        let owner = subject.on_new_stream(CpuPinned);
        let mut blocks = owner.allocate_many(206, size);
        let mut free_on_a_new_stream = || {
            let route = subject.on_new_stream(CpuPinned);
            let _stall = simulator.stall(route.stream()).unwrap();
            route.free(blocks.pop().unwrap());
            route.stream().flush().unwrap();
            assert!(route.stats().pending_bytes >= size);
            route
        };
        // Their queues come first, and stay.
        let _elders = [(); 6].map(|()| free_on_a_new_stream());
        let mut living = VecDeque::new();
        let [early, late] = [50, 150].map(|streams| {
            for _ in 0..streams {
                living.push_front(free_on_a_new_stream());
                living.truncate(life);
            }
            simulator.outstanding().events
        });
        assert!(late < early + 30, "{early} events became {late}");
    }
}

#[test]
fn destroyed_graphs_leave_nothing_behind() {
    for size in SIZES {
        let (simulator, subject) = simulated(|builder| builder);
        let route = subject.on_new_stream(CpuPinned);
        let [early, late] = [20, 200].map(|graphs| {
            for _ in 0..graphs {
                let block = route.allocate(size);
                simulator.begin_capture(route.stream()).unwrap();
                route.free(block);
                let _graph = simulator.end_capture(route.stream()).unwrap();
                assert_eq!(route.stats().graph_held_bytes, size);
                route.stream().flush().unwrap();
            }
            route.stats().metadata_bytes
        });
        assert!(late < early + 16 * KIB, "{early} bytes became {late}");
    }
}

#[test]
fn a_flush_gives_up_most_of_a_burst_of_small_blocks_that_finished_together() {
    let (simulator, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(CpuPinned);
    let blocks = route.allocate_many(4 * 4096, 4 * KIB);
    let stall = simulator.stall(route.stream()).unwrap();
    route.free_all(blocks);
    assert_eq!(route.stats().pending_bytes, 64 * MIB);
    drop(stall);
    route.stream().flush().unwrap();
    assert!(route.stats().free_bytes > 32 * MIB, "{:?}", route.stats());
}

/// Blocks that a live one keeps from merging once they are freed.
fn walled(route: &Route, count: usize, size: usize) -> Vec<Block> {
    (0..count).map(|_| (route.allocate(size), route.allocate(size)).0).collect()
}

#[test]
fn a_fence_gives_others_only_the_device_blocks_that_were_freed_before_it() {
    let (simulator, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(Gpu);
    let [before, after] = walled(&route, 2, 2 * MIB).try_into().unwrap();
    let first = simulator.stall(route.stream()).unwrap();
    route.free(before);
    route.stream().flush().unwrap();
    let _second = simulator.stall(route.stream()).unwrap();
    route.free(after);
    assert_eq!((route.stats().cached_bytes, route.stats().free_bytes), (4 * MIB, 0));
    drop(first);
    route.stream().flush().unwrap();
    assert_eq!((route.stats().cached_bytes, route.stats().free_bytes), (2 * MIB, 2 * MIB));
}

#[test]
fn one_flush_gives_others_any_number_of_scattered_device_blocks() {
    let (_, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(Gpu);
    let blocks = [(200, 128 * KIB), (2, 2 * MIB)].map(|(count, size)| walled(&route, count, size));
    route.free_all(blocks.into_iter().flatten());
    assert!(route.stats().cached_bytes >= 29 * MIB);
    route.stream().flush().unwrap();
    assert_eq!(route.stats().cached_bytes, 0);
}

#[test]
fn streams_that_share_device_memory_fence_it_in_batches() {
    let (simulator, subject) = simulated(|builder| builder);
    let [a, b] = [(); 2].map(|()| subject.on_new_stream(Gpu));
    let (small, large) = (a.allocate_many(3, 128 * KIB), a.allocate(16 * MIB));
    b.churn(1, 128 * KIB);
    a.free_all(small);
    assert_eq!(simulator.calls("record"), 0);
    a.free(large);
    assert_eq!(simulator.calls("record"), 1);
    assert!(a.stats().free_bytes >= 16 * MIB);
}

#[test]
fn a_stream_inherits_nothing_from_the_one_dropped_before_it() {
    let (simulator, subject) = simulated(|builder| builder);
    for _ in 0..4 {
        let route = subject.on_new_stream(Gpu);
        let _stall = simulator.stall(route.stream()).unwrap();
        route.churn(1, 8 * MIB);
        assert_eq!((route.stats().cached_bytes, route.stats().reserved_bytes), (8 * MIB, 8 * MIB));
    }
    subject.assert_clean();
}

#[test]
fn a_burst_of_streams_takes_its_events_with_it() {
    for placement in [CpuPinned, Gpu] {
        let (simulator, subject) = simulated(|builder| builder);
        let routes: Vec<_> = (0..100).map(|_| subject.on_new_stream(placement)).collect();
        routes.iter().for_each(|route| route.churn(1, 4 * KIB));
        assert!(simulator.outstanding().events > 100);
        drop(routes);
        assert!(simulator.outstanding().events < 50, "{:?}", simulator.outstanding());
    }
}

#[test]
fn a_huge_block_shrinks_in_place_unless_a_remnant_would_hold_its_region() {
    let (_, subject) = simulated(|builder| builder);
    let route = on_unused_stream(&subject, CpuPinned);
    let mut block = route.allocate(1024 * MIB);
    let shrunk = [512, 64, 63].map(|size| route.resize_in_place(&mut block, size * MIB));
    assert_eq!((shrunk, route.stats().live_bytes), ([true, true, false], 64 * MIB));
}

#[test]
fn a_stream_dropped_with_many_scattered_device_blocks_loses_none() {
    let (simulator, subject) = simulated(|builder| builder);
    let (route, streamless) = (subject.on_new_stream(Gpu), subject.route(Gpu, None));
    let mut blocks = route.allocate_many(2000, 65 * KIB);
    let stall = simulator.stall(route.stream()).unwrap();
    route.free_all(blocks.extract_if(.., |block| (block.address / (65 * KIB)).is_multiple_of(2)));
    drop((route, stall));
    let before = streamless.stats();
    // A first call takes in only some of them.
    streamless.churn(1, 65 * KIB);
    let after = streamless.stats();
    assert!((1..before.cached_bytes).contains(&after.cached_bytes), "{before:?} {after:?}");
    streamless.free_all(blocks);
    subject.assert_clean();
}

#[test]
fn a_contended_streams_large_blocks_merge_as_they_are_freed() {
    let route = contended(&Rig::simulator(), Gpu);
    route.subject.trim().unwrap();
    route.free_all(route.allocate_many(4, MIB));
    let stats = route.stats();
    assert!(stats.cached_bytes >= 4 * MIB && stats.largest_free_block >= 4 * MIB, "{stats:?}");
    route.subject.assert_clean();
}
