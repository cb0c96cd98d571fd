//! While the pool can grow, an allocation waits for no other stream's work and no other thread.

use crate::support::Rig;
use crate::support::subject::{KIB, MIB, Route, Subject};
use crate::waiting::returns;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::MemoryPool;
use streamalloc::sim::Simulator;

/// Lets another thread reach a wait that nothing reports.
const HEAD_START: Duration = Duration::from_millis(50);

on_simulator_and_gpu!(
    growth_does_not_wait_for_a_stream_whose_queue_is_full,
    a_first_block_does_not_wait_for_a_trim_behind_a_pending_free,
);

fn simulated() -> (Simulator, Subject) {
    let simulator = Simulator::new();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
    (simulator, subject)
}

/// The first has left too little idle memory for 34 MiB, but enough to tempt the pool to look for
/// more before it grows.
fn busy_and_idle(subject: &Subject) -> [Route; 2] {
    let [busy, idle] = [(); 2].map(|()| subject.on_new_stream(CpuPinned));
    busy.churn(1, 32 * MIB);
    busy.stream().synchronize().unwrap();
    busy.stream().flush().unwrap();
    [busy, idle]
}

fn growth_does_not_wait_for_a_stream_whose_queue_is_full(rig: &Rig) {
    const LAUNCHES: usize = 3000;
    let subject = Subject::new(rig.builder());
    let [busy, idle] = busy_and_idle(&subject);
    let (counter, freed) = (busy.allocate(4), busy.allocate(64 * KIB));
    let launched = AtomicUsize::new(0);
    let block = thread::scope(|scope| {
        let _stall = rig.stall(busy.stream());
        busy.free(freed);
        scope.spawn(|| {
            for _ in 0..LAUNCHES {
                // SAFETY: the counter is pinned, and is freed behind these launches.
                unsafe { rig.increment(busy.stream(), counter.ptr().cast(), 1) };
                launched.fetch_add(1, Relaxed);
            }
        });
        let mut seen = 0;
        while seen == 0 || seen != launched.load(Relaxed) {
            seen = launched.load(Relaxed);
            thread::sleep(HEAD_START);
        }
        // Only a real queue fills up.
        assert!(seen < LAUNCHES || matches!(rig, Rig::Simulator(_)));
        returns(scope, || idle.allocate(34 * MIB))
    });
    idle.free(block);
    busy.free(counter);
    subject.assert_clean();
}

/// On a GPU, recording an event blocks while the stream's queue is full.
#[test]
fn growth_does_not_wait_to_fence_the_frees_of_another_stream() {
    let left_unfenced = [4 * KIB, 512 * KIB, 8 * MIB].map(|size| {
        let (simulator, subject) = simulated();
        let [busy, idle] = busy_and_idle(&subject);
        let stall = simulator.stall(busy.stream()).unwrap();
        let records = simulator.calls("record");
        busy.churn(1, size);
        let is_unfenced = simulator.calls("record") == records;
        let block = thread::scope(|scope| {
            let _trap = simulator.trap("record");
            returns(scope, || idle.allocate(34 * MIB))
        });
        idle.free(block);
        drop(stall);
        subject.assert_clean();
        is_unfenced
    });
    assert!(left_unfenced.contains(&true));
}

#[test]
fn growth_does_not_wait_for_a_thread_that_is_fencing_another_stream() {
    for size in [4 * KIB, 8 * MIB] {
        let (simulator, subject) = simulated();
        let [busy, idle] = busy_and_idle(&subject);
        let freed = busy.allocate(size);
        let block = thread::scope(|scope| {
            let (_stall, trap) =
                (simulator.stall(busy.stream()).unwrap(), simulator.trap("record"));
            scope.spawn(|| {
                busy.free(freed);
                busy.stream().flush().unwrap();
            });
            trap.wait_for_catch();
            returns(scope, || idle.allocate(34 * MIB))
        });
        idle.free(block);
        subject.assert_clean();
    }
}

/// `hold` gives what blocks a trim, and `caught` returns once it has.
fn allocate_beside_a_trim<H>(subject: &Subject, hold: impl FnOnce() -> H, caught: impl FnOnce(&H)) {
    let route = subject.on_new_stream(CpuPinned);
    let mut block = thread::scope(|scope| {
        let blocker = hold();
        let trimming = scope.spawn(|| subject.trim().unwrap());
        caught(&blocker);
        // Not afterwards: a block in the memory that it waits to give back ends the trim.
        assert!(!trimming.is_finished(), "the trim was not blocked");
        returns(scope, || route.allocate(256).filled(7))
    });
    assert!(block.holds(7));
    route.free(block);
    subject.assert_clean();
}

fn a_first_block_does_not_wait_for_a_trim_behind_a_pending_free(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let busy = subject.on_new_stream(CpuPinned);
    let block = busy.allocate(8 * MIB);
    let hold = || (rig.stall(busy.stream()), busy.free(block));
    allocate_beside_a_trim(&subject, hold, |_| thread::sleep(HEAD_START));
}

/// Giving back memory that was not mapped waits for all work on the device.
fn trim_a_reservation_under_a_kernel(rig: &Rig) {
    let subject = Subject::new(rig.builder().reserve(CpuPinned, 64 * MIB));
    let busy = subject.stream();
    allocate_beside_a_trim(&subject, || rig.stall(&busy), |_| thread::sleep(HEAD_START));
}

#[test]
fn a_first_block_does_not_wait_for_a_trim_behind_a_kernel() {
    Rig::Simulator(Simulator::new().without_mapping()).run(trim_a_reservation_under_a_kernel);
}

#[test]
#[ignore = "needs a GPU"]
fn a_first_block_does_not_wait_for_a_trim_behind_a_real_kernel() {
    Rig::gpu().run(trim_a_reservation_under_a_kernel);
}

#[test]
fn a_first_block_does_not_wait_for_a_trim_that_is_in_the_driver() {
    let (simulator, subject) = simulated();
    subject.on_new_stream(CpuPinned).churn(1, 8 * MIB);
    allocate_beside_a_trim(&subject, || simulator.trap("free"), |trap| trap.wait_for_catch());
}
