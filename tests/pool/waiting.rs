//! Who waits at the limit, and in what order they are served.

use crate::support::Rig;
use crate::support::subject::{Block, FOREVER, KIB, MIB, Route, Subject, eventually, within};
use std::alloc::Layout;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{MemoryPool, StreamOrderedAllocator, sim::Simulator};

const LIMIT: usize = 64 * MIB;

on_simulator_and_gpu!(
    waiters_are_served_in_the_order_they_came,
    allocations_that_wait_for_fences_are_served_in_order_too,
    a_small_waiter_does_not_overtake_a_large_one,
    a_waiter_that_gives_up_lets_the_next_one_through,
    a_request_that_live_blocks_leave_no_room_for_fails_at_once,
    a_request_that_live_blocks_leave_no_hole_for_fails_at_once,
    a_never_blocking_allocation_waits_for_neither_fences_nor_waiters,
    a_timeout_of_zero_takes_the_room_that_waiters_cannot_use,
    a_waiter_gets_frees_that_a_capture_kept_from_their_fence,
);

/// Fails the test if `call` is blocked. It gives up before a GPU's stall would.
#[track_caller]
pub fn returns<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    call: impl FnOnce() -> T + Send + 'scope,
) -> T {
    let calling = scope.spawn(call);
    within(Duration::from_secs(12), || calling.is_finished());
    calling.join().unwrap()
}

/// Starts `call`, and returns once it has joined the pool's waiters.
#[track_caller]
fn queue<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    subject: &Subject,
    call: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let ahead = subject.stats(CpuPinned).waiters;
    let waiter = scope.spawn(call);
    eventually(|| waiter.is_finished() || subject.stats(CpuPinned).waiters > ahead);
    assert!(!waiter.is_finished(), "it did not wait");
    waiter
}

fn limited<const ROUTES: usize>(rig: &Rig) -> (Subject, [Route; ROUTES]) {
    let subject = Subject::new(rig.builder().limit(CpuPinned, LIMIT).reclaim_timeout(FOREVER));
    let routes = std::array::from_fn(|_| subject.on_new_stream(CpuPinned));
    (subject, routes)
}

fn waiters_are_served_in_the_order_they_came(rig: &Rig) {
    let (subject, [holder, waiters @ ..]) = limited::<7>(rig);
    let (whole, served) = (holder.allocate(LIMIT), &Mutex::new(Vec::new()));
    assert_eq!((holder.stats().total_waits, holder.stats().total_wait_time), (0, Duration::ZERO));
    thread::scope(|scope| {
        for (turn, waiter) in waiters.iter().enumerate() {
            // Each takes the whole limit, so the next is served only after this one's note.
            queue(scope, &subject, move || {
                let block = waiter.waiting(FOREVER).allocate(LIMIT);
                served.lock().unwrap().push(turn);
                waiter.free(block);
            });
        }
        holder.free(whole);
    });
    assert_eq!(*served.lock().unwrap(), [0, 1, 2, 3, 4, 5]);
    let stats = holder.stats();
    assert!(
        (stats.waiters, stats.total_waits) == (0, 6) && !stats.total_wait_time.is_zero(),
        "{stats:?}"
    );
    subject.assert_clean();
}

fn allocations_that_wait_for_fences_are_served_in_order_too(rig: &Rig) {
    let (subject, [holder, ordinary, patient]) = limited(rig);
    let whole = holder.allocate(LIMIT);
    thread::scope(|scope| {
        let stall = rig.stall(holder.stream());
        holder.free(whole);
        let first = queue(scope, &subject, || ordinary.allocate(LIMIT));
        let second = queue(scope, &subject, || patient.waiting(FOREVER).allocate(MIB));
        drop(stall);
        let block = first.join().unwrap();
        assert!(!second.is_finished());
        ordinary.free(block);
        patient.free(second.join().unwrap());
    });
    subject.assert_clean();
}

fn a_small_waiter_does_not_overtake_a_large_one(rig: &Rig) {
    for size in [64, MIB] {
        let (subject, [holder, large, small]) = limited(rig);
        let half = holder.allocate(LIMIT / 2);
        // The small one has room, and an idle block of its size at hand.
        small.churn(1, size);
        small.stream().synchronize().unwrap();
        thread::scope(|scope| {
            let first = queue(scope, &subject, || large.waiting(FOREVER).allocate(LIMIT));
            let second = queue(scope, &subject, || small.waiting(FOREVER).allocate(size));
            holder.free(half);
            let whole = first.join().unwrap();
            assert!(!second.is_finished());
            large.free(whole);
            small.free(second.join().unwrap());
        });
        subject.assert_clean();
    }
}

fn a_waiter_that_gives_up_lets_the_next_one_through(rig: &Rig) {
    let (subject, [holder, large, small]) = limited(rig);
    let half = holder.allocate(LIMIT / 2);
    // The first must still be waiting when the second comes. On a slow machine, give it longer.
    let both_waited = |patience| {
        let before = holder.stats().total_waits;
        thread::scope(|scope| {
            let first = scope.spawn(|| large.waiting(patience).try_allocate(LIMIT, 1));
            eventually(|| first.is_finished() || holder.stats().waiters == 1);
            small.waiting(FOREVER).churn(1, MIB);
            assert!(first.join().unwrap().unwrap_err().is_out_of_memory());
        });
        holder.stats().total_waits == before + 2
    };
    assert!([50, 500, 5000].map(Duration::from_millis).into_iter().any(both_waited));
    assert_eq!(holder.stats().waiters, 0);
    holder.free(half);
    subject.take_errors();
    subject.assert_clean();
}

/// Asks for `size` while another thread keeps freeing, which must give the request no hope.
fn assert_refused_beside_churn(asker: &Route, busy: &Route, size: usize) {
    let (done, frees) = (AtomicBool::new(false), busy.stats().total_frees);
    thread::scope(|scope| {
        let _stop = SetOnDrop(&done);
        scope.spawn(|| {
            while !done.load(Relaxed) {
                busy.churn(1, 64);
            }
        });
        eventually(|| busy.stats().total_frees > frees + 1000);
        for _ in 0..20 {
            assert!(returns(scope, || asker.try_allocate(size, 1)).unwrap_err().is_out_of_memory());
        }
    });
    assert_eq!(asker.subject.take_errors().len(), 20);
}

fn a_request_that_live_blocks_leave_no_room_for_fails_at_once(rig: &Rig) {
    let (subject, [holder, stalled, busy, asker]) = limited(rig);
    let (half, pending) = (holder.allocate(LIMIT / 2), stalled.allocate(4 * MIB));
    let stall = rig.stall(stalled.stream());
    stalled.free(pending);
    assert_refused_beside_churn(&asker, &busy, LIMIT / 2 + KIB);
    drop(stall);
    holder.free(half);
    subject.assert_clean();
}

fn a_request_that_live_blocks_leave_no_hole_for_fails_at_once(rig: &Rig) {
    let (subject, [holder, busy, asker]) = limited(rig);
    // A quarter of them stay, spread over nearly every piece that the limit allows.
    let blocks = holder.allocate_many((LIMIT - 4 * MIB) / (256 * KIB), 256 * KIB);
    let (kept, freed): (Vec<_>, Vec<_>) =
        blocks.into_iter().partition(|block| block.address % MIB < 256 * KIB);
    holder.free_all(freed);
    holder.stream().synchronize().unwrap();
    assert!(holder.stats().live_bytes < LIMIT / 2);
    assert_refused_beside_churn(&asker, &busy, LIMIT / 4);
    holder.free_all(kept);
    subject.assert_clean();
}

/// Stops a thread even if the test panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn a_never_blocking_allocation_waits_for_neither_fences_nor_waiters(rig: &Rig) {
    let (subject, [holder, waiter, hasty]) = limited(rig);
    let (allocator, layout) = (subject.pinned().never_blocking(), Layout::new::<[u8; MIB]>());
    let attempt = || {
        let start = allocator.allocate(layout, hasty.stream())?;
        streamalloc::Result::<_>::Ok(Block { address: start.as_ptr().expose_provenance(), layout })
    };
    let whole = holder.allocate(LIMIT);
    thread::scope(|scope| {
        let stall = rig.stall(holder.stream());
        holder.free(whole);
        assert!(returns(scope, attempt).unwrap_err().is_out_of_memory());
        assert_eq!(holder.stats().total_waits, 0);
        let waiting = queue(scope, &subject, || waiter.allocate(LIMIT));
        assert!(returns(scope, attempt).unwrap_err().is_out_of_memory());
        drop(stall);
        waiter.free(waiting.join().unwrap());
    });
    waiter.stream().synchronize().unwrap();
    hasty.free(attempt().unwrap());
    assert_eq!(subject.take_errors().len(), 2);
    subject.assert_clean();
}

fn a_timeout_of_zero_takes_the_room_that_waiters_cannot_use(rig: &Rig) {
    let (subject, [holder, patient, hasty]) = limited(rig);
    let half = holder.allocate(LIMIT / 2);
    thread::scope(|scope| {
        let waiter = queue(scope, &subject, || patient.waiting(FOREVER).churn(1, LIMIT));
        let small = hasty.waiting(Duration::ZERO).try_allocate(KIB, 1);
        holder.free(half);
        hasty.free(small.unwrap());
        waiter.join().unwrap();
    });
}

fn a_waiter_gets_frees_that_a_capture_kept_from_their_fence(rig: &Rig) {
    let subject = Subject::new(rig.builder().limit(Gpu, 8 * MIB));
    let [capturing, patient] = [(); 2].map(|()| subject.on_new_stream(Gpu));
    capturing.churn(1, 6 * MIB);
    rig.begin_capture(capturing.stream());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| patient.waiting(FOREVER).churn(1, 6 * MIB));
        eventually(|| patient.stats().waiters > 0);
        thread::sleep(Duration::from_millis(20));
        drop(rig.end_capture(capturing.stream()));
        within(Duration::from_secs(10), || waiter.is_finished());
    });
}

#[test]
fn a_deadline_holds_while_another_streams_queue_is_full() {
    let simulator = Simulator::new();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator).limit(Gpu, 8 * MIB));
    let [full, patient] = [(); 2].map(|()| subject.on_new_stream(Gpu));
    full.churn(1, 6 * MIB);
    thread::scope(|scope| {
        let trap = simulator.trap("record");
        let patient = patient.waiting(Duration::from_millis(50));
        assert!(returns(scope, move || patient.try_allocate(6 * MIB, 1)).is_err());
        trap.wait_for_catch();
    });
}
