//! Idle memory goes to whoever needs it: the pool's other streams, other pools, or the system.

use crate::support::Rig;
use crate::support::subject::{KIB, MIB, Route, Subject, eventually};
use std::time::Duration;
use streamalloc::MemoryPlacement::{Cpu, CpuPinned, Gpu, Managed};
use streamalloc::sim::Simulator;
use streamalloc::{Error, Exhausted, MemoryPool, PoolBuilder, Seal};

const IDLE: Duration = Duration::from_millis(10);

on_simulator_and_gpu!(
    a_pool_takes_the_idle_memory_of_another_on_its_device,
    a_sealed_pool_keeps_its_idle_memory_from_others,
    the_error_tells_a_full_device_from_a_full_limit,
    synchronizing_a_stream_leaves_none_of_its_frees_pending,
    memory_that_stays_idle_goes_back_by_itself,
    memory_behind_unfinished_work_is_not_idle,
    a_reservation_stays_however_long_it_is_idle,
    a_sealed_pool_gives_nothing_back_by_itself,
);

/// Routes into two pools, and a size that the device has room for only once.
fn rivals(rig: &Rig) -> ([Route; 2], usize) {
    let routes = [(); 2].map(|()| Subject::new(rig.builder()).on_new_stream(Gpu));
    let size = routes[0].stats().limit_bytes / 5 * 3;
    (routes, size)
}

#[track_caller]
fn cause_of_refusal(route: &Route, size: usize) -> Exhausted {
    let error = route.try_allocate(size, 1).unwrap_err();
    assert_eq!(route.subject.take_errors(), [error.to_string()]);
    let Error::OutOfMemory { cause, .. } = error else { panic!("{error}") };
    cause
}

fn a_pool_takes_the_idle_memory_of_another_on_its_device(rig: &Rig) {
    let ([idle, needy], size) = rivals(rig);
    let mut kept = idle.subject.route(CpuPinned, None).allocate(KIB).filled(7);
    let survivor = idle.allocate(KIB);
    idle.churn(1, size);
    assert!(idle.stats().reserved_bytes >= size);

    needy.churn(1, size);
    assert!(idle.stats().reserved_bytes < size && kept.holds(7));
    // It works both ways.
    idle.churn(1, size);
    idle.free(survivor);
    idle.subject.route(CpuPinned, None).free(kept);
    [idle, needy].iter().for_each(|route| route.subject.assert_clean());
}

fn a_sealed_pool_keeps_its_idle_memory_from_others(rig: &Rig) {
    let ([sealed, needy], size) = rivals(rig);
    sealed.churn(1, size);
    sealed.stream().synchronize().unwrap();
    sealed.subject.seal(Seal::Growth).unwrap();
    let reserved = sealed.stats().reserved_bytes;
    assert_eq!(cause_of_refusal(&needy, size), Exhausted::Device);
    assert!(reserved >= size && sealed.stats().reserved_bytes == reserved);
}

fn the_error_tells_a_full_device_from_a_full_limit(rig: &Rig) {
    let ([holder, needy], size) = rivals(rig);
    let held = holder.allocate(size);
    assert_eq!(cause_of_refusal(&needy, size), Exhausted::Device);
    holder.free(held);

    let limited = Subject::new(rig.builder().limit(Gpu, 4 * MIB)).on_new_stream(Gpu);
    let held = limited.allocate(3 * MIB);
    for size in [2 * MIB, 5 * MIB] {
        assert_eq!(cause_of_refusal(&limited, size), Exhausted::Limit);
    }
    limited.free(held);
}

fn synchronizing_a_stream_leaves_none_of_its_frees_pending(rig: &Rig) {
    // One stream serves two pools, and frees what another stream made too.
    let subjects = [(); 2].map(|()| Subject::new(rig.builder()));
    let (stream, other) = (subjects[0].stream(), subjects[0].stream());
    let mut work = Vec::new();
    for (subject, placement) in subjects.iter().flat_map(|s| [(s, CpuPinned), (s, Gpu)]) {
        let [own, foreign] = [&stream, &other].map(|on| subject.route(placement, Some(on)));
        let sizes = [4 * MIB, 300 * KIB, 3000, 16].repeat(8);
        let blocks = sizes.iter().flat_map(|&size| [own.allocate(size), foreign.allocate(size)]);
        work.push((blocks.collect::<Vec<_>>(), own));
    }
    stream.wait_for(&other).unwrap();

    let stall = rig.stall(&stream);
    let free = |(blocks, route): (_, Route)| {
        route.free_all(blocks);
        assert!(route.stats().pending_bytes > 0);
        route
    };
    let routes: Vec<_> = work.into_iter().map(free).collect();
    drop(stall);
    stream.synchronize().unwrap();
    routes.iter().for_each(|route| assert_eq!(route.stats().pending_bytes, 0));
    subjects.iter().for_each(Subject::assert_clean);
}

#[test]
fn synchronizing_leaves_no_frees_pending_where_fences_are_slow_to_finish() {
    Rig::Simulator(Simulator::new().with_fence_latency(Duration::from_millis(5)))
        .run(synchronizing_a_stream_leaves_none_of_its_frees_pending);
}

fn releasing(rig: &Rig) -> PoolBuilder {
    rig.builder().release_idle_after(IDLE)
}

/// Returns once a pool with that setting has had several turns to give memory back.
fn outlast_idle_time(rig: &Rig) {
    let witness = Subject::new(releasing(rig)).on_new_stream(Gpu);
    for _ in 0..3 {
        witness.churn(1, 4 * MIB);
        eventually(|| witness.stats().reserved_bytes == 0);
    }
}

fn memory_that_stays_idle_goes_back_by_itself(rig: &Rig) {
    for placement in [CpuPinned, Gpu] {
        let subject = Subject::new(releasing(rig));
        let route = subject.on_new_stream(placement);
        let survivor = route.allocate(KIB);
        // No call follows these frees, so nothing else would fence them.
        route.free_all([64 * MIB, 300 * KIB, 100].map(|size| route.allocate(size)));
        eventually(|| route.stats().reserved_bytes <= 2 * MIB);
        assert_eq!(route.stats().live_blocks, 1);
        route.free(survivor);
        eventually(|| route.stats().reserved_bytes == 0);
        assert_eq!(subject.take_errors(), [""; 0]);
    }
}

fn memory_behind_unfinished_work_is_not_idle(rig: &Rig) {
    let route = Subject::new(releasing(rig)).on_new_stream(Gpu);
    let block = route.allocate(8 * MIB);
    let stall = rig.stall(route.stream());
    route.free(block);
    outlast_idle_time(rig);
    assert!(route.stats().reserved_bytes >= 8 * MIB);
    drop(stall);
    eventually(|| route.stats().reserved_bytes == 0);
}

fn a_reservation_stays_however_long_it_is_idle(rig: &Rig) {
    for placement in [CpuPinned, Gpu] {
        let route =
            Subject::new(releasing(rig).reserve(placement, 32 * MIB)).on_new_stream(placement);
        route.churn(1, 128 * MIB);
        // Memory goes back in whole pieces.
        eventually(|| route.stats().reserved_bytes < 48 * MIB);
        outlast_idle_time(rig);
        assert!(route.stats().reserved_bytes >= 32 * MIB, "{:?}", route.stats());
    }
}

fn a_sealed_pool_gives_nothing_back_by_itself(rig: &Rig) {
    let route = Subject::new(releasing(rig)).on_new_stream(Gpu);
    let block = route.allocate(8 * MIB);
    route.subject.seal(Seal::Growth).unwrap();
    let reserved = route.stats().reserved_bytes;
    route.free(block);
    route.stream().synchronize().unwrap();
    outlast_idle_time(rig);
    assert_eq!(route.stats().reserved_bytes, reserved);
}

#[test]
fn regions_go_back_however_slow_the_fences_are() {
    let slow = Simulator::new().with_capacity(1024 * MIB).with_fence_latency(IDLE / 50);
    let builder = || MemoryPool::builder().simulator(&slow);
    let [idle, needy] = [(); 2].map(|()| Subject::new(builder()).on_new_stream(Managed));
    idle.churn(1, 900 * MIB);
    needy.churn(1, 200 * MIB);
    let roomy = MemoryPool::builder().simulator(&Simulator::new().with_fence_latency(IDLE / 50));
    let timed = Subject::new(roomy.release_idle_after(IDLE)).on_new_stream(CpuPinned);
    timed.churn(1, 1024 * MIB);
    eventually(|| timed.stats().reserved_bytes == 0);
}

#[test]
fn a_request_waits_for_memory_that_another_pool_is_giving_back() {
    for placement in [Managed, Gpu] {
        let device = Simulator::new().with_capacity(16 * MIB);
        let builder = || MemoryPool::builder().simulator(&device).reclaim_timeout(Duration::MAX);
        let [idle, needy] = [(); 2].map(|()| Subject::new(builder()).on_new_stream(placement));
        idle.churn(1, 2 * MIB);
        let trap = device.trap("free");
        std::thread::scope(|scope| {
            scope.spawn(|| idle.subject.trim().unwrap());
            trap.wait_for_catch();
            let request = scope.spawn(|| needy.churn(1, 16 * MIB));
            eventually(|| needy.stats().waiters == 1 || request.is_finished());
            drop(trap);
        });
        assert_eq!(needy.stats().total_waits, 1);
    }
}

#[test]
fn a_request_that_fails_leaves_the_reservation() {
    let device = Simulator::new().with_capacity(1024 * MIB);
    let builder = || MemoryPool::builder().simulator(&device);
    let ours = Subject::new(builder().reserve(Gpu, 256 * MIB)).on_new_stream(Gpu);
    let theirs = Subject::new(builder()).on_new_stream(Gpu);
    let block = theirs.allocate(700 * MIB);
    assert_eq!(cause_of_refusal(&ours, 512 * MIB), Exhausted::Device);
    assert_eq!(ours.stats().reserved_bytes, 256 * MIB);
    theirs.free(block);
}

/// The first trim has listed two pieces. Before it comes to the second, a larger one lies there.
#[test]
fn a_trim_that_was_overtaken_leaves_newer_memory_alone() {
    for (is_reversed, parts) in [false, true].into_iter().flat_map(|r| [(r, 1), (r, 2), (r, 4)]) {
        let device = Simulator::new();
        let subject = Subject::new(MemoryPool::builder().simulator(&device).limit(Cpu, 1024 * MIB));
        let route = subject.route(Cpu, Some(&subject.create_stream().unwrap()));
        let take = |count, size| {
            let mut blocks = route.allocate_many(count, size);
            blocks.sort_by_key(|block| if is_reversed { !block.address } else { block.address });
            blocks
        };
        route.free_all(take(2, 2 * MIB));
        let trap = device.trap("free");
        let mut survivor = std::thread::scope(|scope| {
            scope.spawn(|| subject.trim().unwrap());
            trap.wait_for_catch();
            subject.trim().unwrap();
            route.churn(1, 16 * MIB);
            let below = take(parts, 4 * MIB / parts.max(2));
            let survivor = route.allocate(4 * MIB).filled(7);
            route.free_all(below);
            drop(trap);
            survivor
        });
        assert_eq!(device.outstanding().bytes, route.stats().reserved_bytes);
        assert!(survivor.holds(7));
        route.free(survivor);
        subject.assert_clean();
    }
}
