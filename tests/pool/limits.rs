//! Limits are exact and recoverable, and an allocation can wait for room.

use crate::support::Rig;
use crate::support::subject::{FOREVER, KIB, MIB, Subject, eventually, overlap};
use crate::support::target::Target;
use std::thread;
use std::time::{Duration, Instant};
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu, Managed};
use streamalloc::sim::Simulator;
use streamalloc::{Error, MemoryPool};

on_every_back_end!(
    an_idle_pool_serves_its_whole_limit,
    an_idle_pool_with_a_reservation_serves_its_whole_limit,
    equal_blocks_fill_the_limit_exactly,
    a_limit_can_be_lowered_and_raised_again,
    a_reservation_serves_without_growing,
    a_waiting_allocation_gets_what_another_thread_frees,
    a_waiting_allocation_gives_up_at_its_deadline,
);
on_simulator_and_gpu!(
    the_out_of_memory_error_says_where_the_bytes_are,
    an_allocation_at_the_limit_waits_for_pending_frees,
    the_deadline_holds_behind_the_work_of_a_dropped_stream,
);

/// Scatters idle memory over every kind of cache, then asks for all of it at once.
fn serve_whole_limit(subject: &Subject, placement: MemoryPlacement, limit: usize) {
    let routes = [subject.routes(placement), subject.routes(placement)].concat();
    for route in &routes {
        for (other, size) in routes.iter().zip([1, 3000, 70 * KIB, MIB]) {
            other.churn(2, size.min(limit));
        }
        let whole = route.try_allocate(limit, 1).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(route.stats().reserved_bytes, limit);
        assert!(route.try_allocate(1, 1).unwrap_err().is_out_of_memory());
        route.free(whole);
        assert!(route.try_allocate(limit + 1, 1).unwrap_err().is_out_of_memory());
    }
    assert_eq!(subject.stats(placement).peak_reserved_bytes, limit);
    assert_eq!(subject.take_errors().len(), 2 * routes.len());
    subject.assert_clean();
}

fn an_idle_pool_serves_its_whole_limit(target: Target) {
    for &placement in target.placements() {
        for limit in [1, 1000, 65_000, 100_001, 2 * MIB, 3 * MIB + 5, 8 * MIB] {
            let subject = Subject::new(target.builder().limit(placement, limit));
            serve_whole_limit(&subject, placement, limit);
        }
    }
}

fn an_idle_pool_with_a_reservation_serves_its_whole_limit(target: Target) {
    for &placement in target.placements() {
        for (reserve, limit) in [(1000, 1000), (MIB, 4 * MIB), (3 * MIB + 5, 3 * MIB + 5)] {
            let builder = target.builder().limit(placement, limit).reserve(placement, reserve);
            serve_whole_limit(&Subject::new(builder), placement, limit);
        }
    }
}

fn equal_blocks_fill_the_limit_exactly(target: Target) {
    for &placement in target.placements() {
        let subject = Subject::new(target.builder().limit(placement, 4 * MIB));
        let routes = [subject.routes(placement), subject.routes(placement)].concat();
        for size in [4 * KIB, MIB, 64 * KIB, 128 * KIB] {
            let takers = routes.iter().cycle().take(4 * MIB / size);
            let blocks: Vec<_> = takers.map(|route| (route, route.allocate(size))).collect();
            assert_eq!(subject.stats(placement).live_bytes, 4 * MIB);
            assert!(routes[0].try_allocate(1, 1).unwrap_err().is_out_of_memory());
            blocks.into_iter().for_each(|(route, block)| _ = route.free(block));
            // Larger blocks would otherwise go between frees that are still pending.
            routes[0].churn(1, 4 * MIB);
        }
        assert_eq!(subject.take_errors().len(), 4);
        subject.assert_clean();
    }
}

fn a_reservation_serves_without_growing(target: Target) {
    for &placement in target.placements() {
        let subject = Subject::new(target.builder().reserve(placement, 8 * MIB));
        let route = subject.on_new_stream(placement);
        assert_eq!((route.stats().reserved_bytes, route.stats().free_bytes), (8 * MIB, 8 * MIB));
        route.free_all([route.allocate(100), route.allocate(6 * MIB), route.allocate(MIB)]);
        assert_eq!(route.stats().peak_reserved_bytes, 8 * MIB);
        subject.assert_clean();
    }
}

fn a_waiting_allocation_gets_what_another_thread_frees(target: Target) {
    let subject = Subject::new(target.builder().limit(CpuPinned, 2 * MIB));
    let (holder, waiter) = (subject.on_new_stream(CpuPinned), subject.on_new_stream(CpuPinned));
    let whole = holder.allocate(2 * MIB);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| waiter.waiting(FOREVER).allocate(MIB));
        thread::sleep(Duration::from_millis(20));
        assert!(!waiting.is_finished());
        holder.free(whole);
        waiter.free(waiting.join().unwrap());
    });
    subject.assert_clean();
}

fn a_waiting_allocation_gives_up_at_its_deadline(target: Target) {
    let subject = Subject::new(target.builder().limit(CpuPinned, MIB).reclaim_timeout(FOREVER));
    let route = subject.on_new_stream(CpuPinned);
    let (whole, timeout) = (route.allocate(MIB), Duration::from_millis(30));
    let start = Instant::now();
    let late = route.waiting(timeout).try_allocate(1, 1);
    assert!(late.unwrap_err().is_out_of_memory() && start.elapsed() >= timeout);

    // Neither of these could be helped by waiting.
    assert!(route.waiting(FOREVER).try_allocate(MIB + 1, 1).is_err());
    assert!(route.try_allocate(1, 1).is_err());
    assert!(start.elapsed() < FOREVER);
    route.free(whole);
}

fn the_out_of_memory_error_says_where_the_bytes_are(rig: &Rig) {
    let builder = rig.builder().limit(CpuPinned, 8 * MIB).reserve(CpuPinned, 8 * MIB);
    let subject = Subject::new(builder.reclaim_timeout(Duration::from_millis(5)));
    let route = subject.on_new_stream(CpuPinned);
    let [live, pending, held] = [3 * MIB, 2 * MIB, MIB].map(|size| route.allocate(size));
    rig.begin_capture(route.stream());
    route.free(held);
    let _graph = rig.end_capture(route.stream());
    let stall = rig.stall(route.stream());
    route.free(pending);

    let error = route.try_allocate(4 * MIB, 1).unwrap_err();
    drop(stall);
    let Error::OutOfMemory {
        placement,
        requested,
        limit,
        reserved,
        live: used,
        pending,
        cached,
        graph_held,
        free,
        ..
    } = error
    else {
        panic!("{error}")
    };
    assert_eq!((placement, [requested, limit, reserved]), (CpuPinned, [4 * MIB, 8 * MIB, 8 * MIB]));
    assert_eq!([used, pending, cached, graph_held, free], [3 * MIB, 2 * MIB, 0, MIB, 2 * MIB]);
    assert_eq!(subject.take_errors(), [error.to_string()]);
    route.free(live);
    // SAFETY: the graph is never launched.
    unsafe { subject.release_graph_memory() }.unwrap();
    subject.assert_clean();
}

fn an_allocation_at_the_limit_waits_for_pending_frees(rig: &Rig) {
    for placement in [CpuPinned, Gpu] {
        let builder = rig.builder().limit(placement, 2 * MIB).reclaim_timeout(FOREVER);
        let subject = Subject::new(builder);
        let (a, b) = (subject.on_new_stream(placement), subject.on_new_stream(placement));
        let whole = a.allocate(2 * MIB);
        thread::scope(|scope| {
            let stall = rig.stall(a.stream());
            let freed = a.free(whole);
            let waiting = scope.spawn(|| b.allocate(2 * MIB));
            eventually(|| a.stats().waiters == 1);
            thread::sleep(Duration::from_millis(20));
            assert!(!waiting.is_finished());
            drop(stall);
            assert!(overlap(&b.free(waiting.join().unwrap()), &freed));
        });
        subject.assert_clean();
    }
}

/// Making room here means freeing a region, which waits for all work on the device.
fn the_deadline_holds_behind_the_work_of_a_dropped_stream(rig: &Rig) {
    let builder = rig.builder().limit(Managed, 4 * MIB).reserve(Managed, 2 * MIB);
    let subject = Subject::new(builder.reclaim_timeout(Duration::from_millis(5)));
    let route = subject.on_new_stream(Managed);
    thread::scope(|scope| {
        let stall = rig.stall(&subject.stream());
        let allocating = scope.spawn(|| route.try_allocate(4 * MIB, 1));
        eventually(|| allocating.is_finished());
        drop(stall);
        assert!(allocating.join().unwrap().unwrap_err().is_out_of_memory());
    });
    route.waiting(FOREVER).churn(1, 4 * MIB);
}

#[test]
fn a_full_device_is_out_of_memory_and_recovers() {
    for simulator in [Simulator::new(), Simulator::new().without_mapping()] {
        let simulator = simulator.with_capacity(8 * MIB);
        let [ours, rival] = [(); 2]
            .map(|()| Subject::new(MemoryPool::builder().simulator(&simulator)).on_new_stream(Gpu));
        let taken = rival.allocate(4 * MIB);
        ours.churn(1, 100);
        ours.churn(1, MIB);
        assert!(ours.try_allocate(6 * MIB, 1).unwrap_err().is_out_of_memory());
        // It fits only once the pool's own idle memory has gone back.
        ours.churn(1, 100);
        ours.churn(1, 4 * MIB);
        rival.free(taken);
        rival.subject.assert_clean();
        ours.churn(1, 8 * MIB);
    }
}

#[test]
fn a_reservation_that_cannot_be_had_fails_the_build() {
    let simulator = Simulator::new().with_capacity(4 * MIB);
    let builder = MemoryPool::builder().simulator(&simulator).reserve(CpuPinned, 2 * MIB);
    let over_limit = builder.clone().limit(CpuPinned, MIB).build();
    assert!(matches!(over_limit, Err(Error::InvalidArgument { .. })));
    for size in [6 * MIB, usize::MAX] {
        assert!(builder.clone().reserve(Gpu, size).build().unwrap_err().is_out_of_memory());
    }
    assert_eq!(simulator.outstanding(), Default::default());
}

fn a_limit_can_be_lowered_and_raised_again(target: Target) {
    for &placement in target.placements() {
        let subject = Subject::new(target.builder().limit(placement, 16 * MIB));
        let route = subject.on_new_stream(placement);
        route.churn(1, 16 * MIB);
        subject.set_limit(placement, 4 * MIB).unwrap();
        assert!(route.stats().reserved_bytes <= 4 * MIB);
        let whole = route.allocate(4 * MIB);
        for limit in [4 * MIB, MIB] {
            subject.set_limit(placement, limit).unwrap();
            assert!(route.try_allocate(1, 1).unwrap_err().is_out_of_memory());
        }
        route.free(whole);
        subject.set_limit(placement, usize::MAX).unwrap();
        assert_eq!(route.stats().limit_bytes, 16 * MIB);
        route.churn(1, 16 * MIB);
        assert_eq!(subject.take_errors().len(), 2);
        subject.assert_clean();
    }
}
