//! Below the limit, streams use each other's idle memory rather than grow far, but never early.

use crate::support::Rig;
use crate::support::subject::{MIB, Subject, eventually, overlap};
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};

on_simulator_and_gpu!(
    streams_that_take_turns_share_one_peak,
    a_busy_streams_hole_is_lent_only_once_its_work_is_done,
    memory_of_many_small_blocks_serves_large_ones,
);

const LARGE: usize = 32 * MIB;

fn streams_that_take_turns_share_one_peak(rig: &Rig) {
    for placement in [Gpu, CpuPinned] {
        let subject = Subject::new(rig.builder());
        let routes = [(); 8].map(|()| subject.on_new_stream(placement));
        for route in routes.iter().cycle().take(32) {
            route.free(route.allocate(LARGE));
            route.stream().synchronize().unwrap();
        }
        // A fence can take longer than the pool will poll, so a GPU may grow once or twice.
        assert!(subject.stats(placement).peak_reserved_bytes <= 3 * LARGE);
        subject.assert_clean();
    }
}

fn a_busy_streams_hole_is_lent_only_once_its_work_is_done(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let [a, b] = [(); 2].map(|()| subject.on_new_stream(Gpu));
    // With this much live, A never counts as idle, and keeps its hole.
    let (kept, block) = (a.allocate(LARGE), a.allocate(LARGE));
    let stall = rig.stall(a.stream());
    let hole = a.free(block);
    let own = b.allocate(LARGE);
    assert!(!overlap(&own.range(), &hole));
    b.free(own);
    drop(stall);
    a.stream().synchronize().unwrap();

    eventually(|| {
        let guest = subject.on_new_stream(Gpu);
        let visitor = guest.allocate(LARGE);
        overlap(&guest.free(visitor), &hole)
    });
    a.free(kept);
    subject.assert_clean();
}

fn memory_of_many_small_blocks_serves_large_ones(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let route = subject.on_new_stream(CpuPinned);
    for size in [4096, 8 * MIB] {
        route.free_all(route.allocate_many(2 * LARGE / size, size));
    }
    assert!(route.stats().peak_reserved_bytes < 4 * LARGE);
    subject.assert_clean();
}
