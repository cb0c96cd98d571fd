//! What a trim, or an allocation at the limit, waits for, fences and gives back.

use crate::fences::{SIZES, on_unused_stream, simulated};
use crate::support::subject::{Block, FOREVER, KIB, MIB, Route, Subject, eventually, within};
use crate::waiting::returns;
use std::alloc::Layout;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::sim::{Graph, Simulator};
use streamalloc::{MemoryPool, Seal, StreamOrderedAllocator};

const LIMIT: usize = 8 * MIB;
const UNKNOWN: i32 = 999;

/// Starts `call`, and returns once it has asked about a fence many times over.
#[track_caller]
fn polling<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    simulator: &Simulator,
    call: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let before = simulator.calls("query");
    let calling = scope.spawn(call);
    eventually(|| calling.is_finished() || simulator.calls("query") > before + 64);
    assert!(!calling.is_finished(), "it did not wait");
    calling
}

fn without_blocking(route: &Route, size: usize) -> Option<Block> {
    let layout = Layout::from_size_align(size, 1).unwrap();
    let start = route.subject.pinned().never_blocking().allocate(layout, route.stream()).ok()?;
    Some(Block { address: start.as_ptr().expose_provenance(), layout })
}

#[test]
fn a_trim_waits_for_the_work_behind_a_free_of_any_size() {
    for (placement, size) in [CpuPinned, Gpu].into_iter().flat_map(|p| SIZES.map(|size| (p, size)))
    {
        let (simulator, subject) = simulated(|builder| builder);
        let route = subject.on_new_stream(placement);
        thread::scope(|scope| {
            let _stall = simulator.stall(route.stream()).unwrap();
            route.churn(1, size);
            polling(scope, &simulator, || subject.trim().unwrap());
        });
        assert_eq!((route.stats().reserved_bytes, simulator.calls("record")), (0, 1));
    }
}

#[test]
fn a_trim_waits_for_no_free_made_after_it_began() {
    let (simulator, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(CpuPinned);
    let [before, after] = [(); 2].map(|()| route.allocate(128 * KIB));
    thread::scope(|scope| {
        let first = simulator.stall(route.stream()).unwrap();
        route.free(before);
        let trimming = polling(scope, &simulator, || subject.trim().unwrap());
        let _second = simulator.stall(route.stream()).unwrap();
        route.free(after);
        let asked = simulator.calls("query");
        eventually(|| simulator.calls("query") > asked + 4);
        drop(first);
        returns(scope, || trimming.join().unwrap());
        assert_eq!((route.stats().pending_bytes, simulator.calls("record")), (128 * KIB, 1));
    });
}

#[test]
fn a_trim_of_mapped_memory_fences_nothing_when_no_free_is_pending() {
    let (simulator, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(CpuPinned);
    let _live = route.allocate(KIB);
    on_unused_stream(&subject, CpuPinned).churn(1, 8 * MIB);
    assert_eq!(route.stats().reserved_bytes, 10 * MIB);
    subject.trim().unwrap();
    assert_eq!(route.stats().reserved_bytes, 2 * MIB);
    assert_eq!(["record", "record_device"].map(|call| simulator.calls(call)), [0, 0]);
}

/// The driver's own wait would hold up every other thread.
#[test]
fn a_trim_waits_outside_the_driver_for_the_work_before_a_region_goes() {
    let simulator = Simulator::new().without_mapping();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator).reserve(Gpu, LIMIT));
    let busy = subject.stream();
    thread::scope(|scope| {
        let _stall = simulator.stall(&busy).unwrap();
        polling(scope, &simulator, || subject.trim().unwrap());
        assert_eq!(simulator.calls("free"), 0);
    });
    assert_eq!((subject.stats(Gpu).reserved_bytes, simulator.calls("record_device")), (0, 1));
}

#[test]
fn memory_that_the_driver_would_not_take_back_still_serves() {
    let (simulator, subject) = simulated(|builder| builder.limit(Gpu, LIMIT));
    let route = subject.on_new_stream(Gpu);
    route.churn(1, LIMIT);
    let failure = simulator.fail_next("free", UNKNOWN);
    assert!(subject.trim().is_err() && failure.happened());
    subject.log.clear();
    route.churn(1, LIMIT);
    subject.assert_clean();
}

#[test]
fn idle_memory_goes_back_for_a_request_only_if_that_makes_room() {
    let simulator = Simulator::new().without_mapping();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator).limit(Gpu, 7 * MIB));
    let route = on_unused_stream(&subject, Gpu);
    let _live = route.allocate(KIB);
    route.churn(1, 4 * MIB);
    assert_eq!(route.stats().reserved_bytes, 6 * MIB);
    assert!(route.try_allocate(6 * MIB, 1).unwrap_err().is_out_of_memory());
    assert_eq!(simulator.calls("free"), 0);
    route.allocate(5 * MIB);
    assert_eq!(simulator.calls("free"), 1);
}

/// On a GPU, recording an event blocks while the stream's queue is full.
#[test]
fn a_never_blocking_allocation_at_the_limit_has_another_thread_record_its_fences() {
    let (simulator, subject) = simulated(|builder| builder.limit(CpuPinned, LIMIT));
    let [other, hasty] = [(); 2].map(|()| subject.on_new_stream(CpuPinned));
    other.churn(1, 128 * KIB);
    thread::scope(|scope| {
        let trap = simulator.trap("record");
        assert!(returns(scope, || without_blocking(&hasty, LIMIT)).is_none());
        eventually(|| simulator.calls("record") == 1);
        drop(trap);
    });
    eventually(|| without_blocking(&hasty, LIMIT).is_some());
}

#[test]
fn a_never_blocking_allocation_in_a_sealed_pool_records_its_own_fences() {
    let (_, subject) = simulated(|builder| builder.reserve(CpuPinned, LIMIT));
    let [other, hasty] = [(); 2].map(|()| subject.on_new_stream(CpuPinned));
    subject.seal(Seal::Growth).unwrap();
    other.churn(1, 128 * KIB);
    assert_eq!(other.stats().pending_bytes, 128 * KIB);
    assert!(without_blocking(&hasty, LIMIT).is_some());
}

#[test]
fn a_never_blocking_allocation_has_another_thread_record_other_pools_fences_too() {
    let (simulator, [other, hasty]) = pools_on_a_small_device();
    other.churn(1, 128 * KIB);
    thread::scope(|scope| {
        let _trap = simulator.trap("record");
        assert!(returns(scope, || without_blocking(&hasty, LIMIT)).is_none());
        eventually(|| simulator.calls("record") == 1);
    });
    eventually(|| without_blocking(&hasty, LIMIT).is_some());
}

/// Routes into two pools that share a device of `LIMIT` bytes.
fn pools_on_a_small_device() -> (Simulator, [Route; 2]) {
    let simulator = Simulator::new().with_capacity(LIMIT);
    let builder = || MemoryPool::builder().simulator(&simulator).limit(CpuPinned, LIMIT);
    let pools = [(); 2].map(|()| Subject::new(builder().reclaim_timeout(FOREVER)));
    (simulator, pools.map(|subject| subject.on_new_stream(CpuPinned)))
}

/// An allocation has to wait until `make_room` is called, and is then served.
#[track_caller]
fn assert_served_after(route: &Route, size: usize, make_room: impl FnOnce()) {
    let waiter = thread::spawn({
        let route = route.clone();
        move || route.allocate(size)
    });
    eventually(|| waiter.is_finished() || route.stats().waiters == 1);
    // Lets it fall asleep, which nothing reports.
    thread::sleep(Duration::from_millis(10));
    assert!(!waiter.is_finished(), "it did not wait");
    make_room();
    within(FOREVER / 4, || waiter.is_finished());
    route.free(waiter.join().unwrap());
}

#[test]
fn an_allocation_on_a_full_device_waits_for_the_pending_frees_of_any_pool() {
    for asker in 0..2 {
        let (simulator, routes) = pools_on_a_small_device();
        let _live = routes[1].allocate(4 * MIB);
        let stall = simulator.stall(routes[0].stream()).unwrap();
        routes[0].churn(1, 4 * MIB);
        assert_eq!(simulator.outstanding().bytes, LIMIT);
        assert_served_after(&routes[asker], 4 * MIB, || drop(stall));
    }
}

#[test]
fn a_waiter_gets_what_another_pool_frees_later() {
    let (_, [holder, waiter]) = pools_on_a_small_device();
    let block = holder.allocate(LIMIT);
    assert_served_after(&waiter.waiting(FOREVER), LIMIT, || _ = holder.free(block));
}

fn graph_holding(simulator: &Simulator, route: &Route, size: usize) -> Graph {
    let block = route.allocate(size);
    simulator.begin_capture(route.stream()).unwrap();
    route.free(block);
    assert_eq!(route.stats().graph_held_bytes, size);
    simulator.end_capture(route.stream()).unwrap()
}

#[test]
fn a_waiter_gets_what_a_graph_held_once_that_is_destroyed() {
    // One leaves too few bytes. The other leaves enough, but holds a piece.
    for size in [4 * MIB, 128 * KIB] {
        let (simulator, subject) = simulated(|builder| builder.limit(CpuPinned, LIMIT));
        let route = subject.on_new_stream(CpuPinned);
        let graph = graph_holding(&simulator, &route, size);
        assert_served_after(&route.waiting(FOREVER), 7 * MIB, || drop(graph));
    }
}

#[test]
fn a_request_that_a_graph_leaves_no_room_for_waits_for_no_fence() {
    let (simulator, subject) = simulated(|builder| builder.limit(CpuPinned, LIMIT));
    let route = subject.on_new_stream(CpuPinned);
    let _graph = graph_holding(&simulator, &route, 6 * MIB);
    let _stall = simulator.stall(route.stream()).unwrap();
    route.churn(1, 128 * KIB);
    assert!(route.try_allocate(4 * MIB, 1).unwrap_err().is_out_of_memory());
    assert_eq!((route.stats().pending_bytes, route.stats().total_waits), (128 * KIB, 0));
}

#[test]
fn an_allocation_that_may_wait_does_not_while_there_is_room() {
    let (_, subject) = simulated(|builder| builder);
    let route = subject.on_new_stream(CpuPinned).waiting(FOREVER);
    route.churn(1, MIB);
    assert_eq!((route.stats().driver_allocations, route.stats().total_waits), (1, 0));
}

#[test]
fn an_allocation_waits_for_the_room_that_a_trim_is_making() {
    let (simulator, subject) =
        simulated(|builder| builder.limit(CpuPinned, LIMIT).reclaim_timeout(FOREVER));
    let route = on_unused_stream(&subject, CpuPinned);
    route.churn(1, LIMIT);
    thread::scope(|scope| {
        let trap = simulator.trap("free");
        scope.spawn(|| subject.trim().unwrap());
        trap.wait_for_catch();
        assert_served_after(&route, LIMIT, || drop(trap));
    });
}

#[test]
fn at_the_limit_small_and_large_blocks_share_a_piece() {
    for (limit, first, second) in [(2 * MIB, KIB, MIB), (256 * MIB, 255 * MIB, KIB)] {
        let (_, subject) = simulated(|builder| builder.limit(Gpu, limit));
        let route = subject.on_new_stream(Gpu);
        route.allocate(first);
        assert_eq!(route.stats().reserved_bytes, limit);
        route.allocate(second);
    }
}

/// A small block could come to hold all of a large piece. The reverse wastes nothing.
#[test]
fn at_the_limit_one_idle_piece_moves_for_a_small_block_and_none_for_a_large_one() {
    for (live, idle, size, moved) in [(0, 256 * MIB, KIB, 1), (254 * MIB, 128 * KIB, MIB, 0)] {
        let (simulator, subject) = simulated(|builder| builder.limit(Gpu, 256 * MIB));
        let route = on_unused_stream(&subject, Gpu);
        let _live = (live > 0).then(|| route.allocate(live));
        route.churn(1, idle);
        assert_eq!(route.stats().reserved_bytes, 256 * MIB);
        route.allocate(size);
        assert_eq!(simulator.calls("free"), moved);
    }
}

#[test]
fn idle_regions_make_way_for_a_block_and_its_alignment() {
    let simulator = Simulator::new().without_mapping();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator).limit(Gpu, 16 * MIB));
    let route = on_unused_stream(&subject, Gpu);
    route.free_all(route.allocate_many(5, 2 * MIB));
    assert!(route.stats().reserved_bytes >= 10 * MIB && route.stats().largest_free_block < 6 * MIB);
    route.try_allocate(6 * MIB, 8 * MIB).unwrap();
}
