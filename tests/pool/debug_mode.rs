//! Debug mode finds what a pool hides from sanitizers.

use crate::support::subject::{KIB, Listener, MIB, Route, Subject, eventually, overlap};
use crate::support::{Rig, target::Target};
use std::sync::{Arc, Mutex};
use streamalloc::Error::{DoubleFree, Overrun, WriteAfterFree};
use streamalloc::ErrorLog;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};

on_every_back_end!(
    an_overrun_is_found,
    a_write_after_free_is_found,
    the_quarantine_exposes_a_late_double_free,
    the_quarantine_gives_way_at_the_limit,
);
on_simulator_and_gpu!(
    queued_work_on_a_freed_block_is_neither_poisoned_nor_blamed,
    every_overrun_on_a_busy_stream_is_reported,
    every_overrun_is_reported_to_a_recorder_that_uses_the_pool,
    set_limit_reports_the_overruns_that_it_finds,
);

fn host_routes(target: Target) -> impl Iterator<Item = Route> {
    let subject = Subject::new(target.builder().debug(true));
    target.host_placements().flat_map(move |placement| subject.routes(placement))
}

/// Trimming empties the quarantine, so every check has been made.
fn findings(route: &Route) -> Vec<String> {
    route.subject.trim().unwrap();
    route.subject.take_errors()
}

fn an_overrun_is_found(target: Target) {
    for route in host_routes(target) {
        for (size, offset) in [(1, 1), (256, 256), (100 * KIB, 100 * KIB + 255)] {
            route.free(route.allocate(size).filled(0xFF));
            let block = route.allocate(size);
            // SAFETY: in debug mode the byte is a guard, inside the pool's memory.
            unsafe { block.ptr().add(offset).write(0) };
            let address = route.free(block).start;
            assert_eq!(findings(&route), [Overrun { address, size, offset }.to_string()]);
        }
    }
}

fn a_write_after_free_is_found(target: Target) {
    for route in host_routes(target) {
        let block = route.allocate(KIB).filled(0);
        let (stale, address) = (block.ptr(), route.free(block).start);
        // Poison goes on only once a later call sees the fence finished.
        eventually(|| {
            route.churn(1, 1);
            // SAFETY: the quarantine keeps the block mapped and unused.
            unsafe { stale.add(KIB - 1).read() == 0xDB }
        });
        // SAFETY: as above.
        unsafe { stale.add(40).write(0) };
        assert_eq!(findings(&route), [WriteAfterFree { address, offset: 40 }.to_string()]);
    }
}

fn the_quarantine_exposes_a_late_double_free(target: Target) {
    let subject = Subject::new(target.builder().debug(true));
    for route in target.placements().iter().flat_map(|&placement| subject.routes(placement)) {
        let block = route.allocate(KIB);
        let (layout, freed) = (block.layout, route.free(block));
        route.churn(1500, KIB);
        let others = route.allocate_many(1000, KIB);
        assert!(!others.iter().any(|other| overlap(&other.range(), &freed)));
        // SAFETY: no live block has the address.
        let late = unsafe { route.free_at(freed.start, layout) };
        assert_eq!(late, Err(DoubleFree { address: freed.start }));
        route.free_all(others);
        assert_eq!(findings(&route).len(), 1);
    }
}

fn the_quarantine_gives_way_at_the_limit(target: Target) {
    for &placement in target.placements() {
        let subject = Subject::new(target.builder().debug(true).limit(placement, 2 * MIB));
        subject.routes(placement).iter().for_each(|route| route.churn(4, MIB + 1));
        subject.assert_clean();
    }
}

fn queued_work_on_a_freed_block_is_neither_poisoned_nor_blamed(rig: &Rig) {
    let subject = Subject::new(rig.builder().debug(true));
    let route = subject.on_new_stream(CpuPinned);
    let device = subject.route(Gpu, Some(route.stream()));
    let (source, staged) = (route.allocate(KIB).filled(0), device.allocate(KIB));
    let mut result = route.allocate(KIB);
    let stall = rig.stall(route.stream());
    // SAFETY: the pool keeps its memory mapped until `assert_clean`.
    unsafe {
        rig.increment(route.stream(), source.ptr().cast(), KIB / 4);
        rig.copy(route.stream(), staged.ptr(), source.ptr(), KIB);
        rig.copy(route.stream(), result.ptr(), staged.ptr(), KIB);
    }
    route.free(source);
    route.churn(10, KIB);
    drop(stall);
    route.stream().synchronize().unwrap();
    assert!(result.bytes().chunks(4).all(|value| value == 1_u32.to_ne_bytes()));
    route.free(result);
    device.free(staged);
    subject.assert_clean();
}

/// Overruns and frees 100 blocks on a stalled stream. Returns the expected reports, sorted.
fn overrun_blocks(rig: &Rig, route: &Route) -> Vec<String> {
    let blocks = route.allocate_many(100, KIB);
    let _stall = rig.stall(route.stream());
    let mut expected = Vec::new();
    for block in blocks {
        // SAFETY: in debug mode the byte is a guard, inside the pool's memory.
        unsafe { block.ptr().add(KIB).write(0) };
        let address = route.free(block).start;
        expected.push(Overrun { address, size: KIB, offset: KIB }.to_string());
    }
    sort_reports(expected)
}

fn sort_reports(mut reports: Vec<String>) -> Vec<String> {
    reports.sort();
    reports
}

fn create_debug_route(rig: &Rig) -> Route {
    let log = Arc::new(ErrorLog::with_capacity(200));
    let pool = rig.builder().debug(true).recorder(log.clone()).build().unwrap();
    Subject { pool, log }.on_new_stream(CpuPinned)
}

fn every_overrun_on_a_busy_stream_is_reported(rig: &Rig) {
    let route = create_debug_route(rig);
    let expected = overrun_blocks(rig, &route);
    assert_eq!(sort_reports(findings(&route)), expected);
}

fn set_limit_reports_the_overruns_that_it_finds(rig: &Rig) {
    let route = create_debug_route(rig);
    let expected = overrun_blocks(rig, &route);
    route.subject.set_limit(CpuPinned, 0).unwrap();
    assert_eq!(sort_reports(route.subject.take_errors()), expected);
}

fn every_overrun_is_reported_to_a_recorder_that_uses_the_pool(rig: &Rig) {
    let state = Arc::new(Mutex::new((None::<Route>, Vec::new())));
    let recorder_state = state.clone();
    let recorder = Listener(move |report| {
        let (route, reports) = &mut *recorder_state.lock().unwrap();
        reports.push(report);
        route.iter().for_each(|route| route.churn(1, KIB));
    });
    let pool = rig.builder().debug(true).recorder(Arc::new(recorder)).build().unwrap();
    let subject = Subject { pool, log: Arc::new(ErrorLog::with_capacity(0)) };
    let route = subject.on_new_stream(CpuPinned);
    state.lock().unwrap().0 = Some(route.clone());
    let expected = overrun_blocks(rig, &route);
    subject.trim().unwrap();
    let (_route, reports) = std::mem::take(&mut *state.lock().unwrap());
    assert_eq!(sort_reports(reports), expected);
}
