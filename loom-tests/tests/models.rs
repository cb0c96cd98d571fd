//! Races in the real source, over the simulator, in every order that a few preemptions allow.
//!
//! Each model names the outcome of each order, and lists the outcomes that must all occur. That
//! shows that its race really goes both ways.

extern crate streamalloc_loom as streamalloc;

#[allow(dead_code, reason = "the models use a part")]
#[path = "../../tests/support/subject.rs"]
mod subject;

use loom::thread;
use std::alloc::Layout;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::sim::{Outstanding, Simulator};
use streamalloc::{Error, MemoryPool, PinnedVec, Seal};
use subject::{Block, KIB, MIB, Route, Subject, overlap};

/// A pool is built on the stack, and loom's default is a few pages.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 19).spawn(body).unwrap()
}

/// Runs `body` once for each schedule, on a fresh pool that must then give everything back.
/// `LOOM_MAX_PREEMPTIONS` overrides `preemptions`.
fn model<T: Ord + Debug + Send + 'static>(
    preemptions: usize,
    (placement, limit): (MemoryPlacement, usize),
    outcomes: impl IntoIterator<Item = T>,
    body: impl Fn(&Simulator, Route, Route) -> T + Copy + Send + Sync + 'static,
) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(preemptions);
    explorer.max_branches = 10_000;
    let execute = move || {
        let simulator = Simulator::new();
        let builder = MemoryPool::builder().simulator(&simulator).limit(placement, limit);
        let subject = Subject::new(builder.reclaim_timeout(Duration::MAX));
        let outcome =
            body(&simulator, subject.on_new_stream(placement), subject.on_new_stream(placement));
        subject.check_invariants();
        assert_eq!(subject.stats(placement).live_blocks, 0);
        assert!(subject.stats(placement).peak_reserved_bytes <= limit);
        drop(subject);
        assert_eq!(
            (simulator.outstanding(), simulator.misuses()),
            (Outstanding::default(), vec![])
        );
        outcome
    };
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let record = seen.clone();
    explorer.check(move || {
        let outcome = spawn(execute).join().unwrap();
        record.lock().unwrap().insert(outcome);
    });
    assert_eq!(*seen.lock().unwrap(), outcomes.into_iter().collect());
}

/// Runs two actions at once, each with its own handle to a route.
fn race<A: Send + 'static, B>(
    (route, first): (&Route, impl FnOnce(&Route) -> A + Send + 'static),
    second: impl FnOnce() -> B,
) -> (A, B) {
    let route = route.clone();
    let thread = spawn(move || first(&route));
    let second = second();
    (thread.join().unwrap(), second)
}

const ROOMY: (MemoryPlacement, usize) = (CpuPinned, 8 * MIB);
/// Room for one mapping.
const TIGHT: (MemoryPlacement, usize) = (CpuPinned, 2 * MIB);

const EITHER: [bool; 2] = [false, true];

/// Returns whether `a` lies below `b`.
fn assert_disjoint_and_free(route: &Route, a: Block, b: Block) -> bool {
    assert!(!overlap(&a.range(), &b.range()));
    assert_eq!(route.stats().live_bytes, a.size() + b.size());
    route.free(a).start < route.free(b).start
}

#[test]
fn allocate_against_allocate_on_one_stream() {
    model(2, ROOMY, EITHER, |_, a, _| {
        let (first, second) = race((&a, |a| a.allocate(KIB)), || a.allocate(KIB));
        assert_disjoint_and_free(&a, first, second)
    });
}

#[test]
fn allocate_against_allocate_on_two_streams() {
    model(2, ROOMY, EITHER, |_, a, b| {
        let (first, second) = race((&a, |a| a.allocate(MIB)), || b.allocate(MIB));
        assert_disjoint_and_free(&a, first, second)
    });
}

/// The allocation fences the earlier free, and that fence must not be taken to cover the later one.
#[test]
fn allocate_against_free() {
    model(2, TIGHT, EITHER, |simulator, a, b| {
        let [earlier, later] = [(); 2].map(|()| a.allocate(MIB));
        let (simulator, busy) = (simulator.clone(), later.range());
        // A failed fence leaves the free open, for the allocation to fence.
        let failure = simulator.fail_next("record", 999);
        a.free(earlier);
        assert!(failure.happened() && a.stats().pending_bytes == MIB);
        let stall_and_free = move |a: &Route| (simulator.stall(a.stream()).unwrap(), a.free(later));
        let take = || b.waiting(Duration::ZERO).try_allocate(MIB, 1);
        let ((stall, _), taken) = race((&a, stall_and_free), take);
        let was_fenced_first = taken.is_ok();
        let blocks = [taken, take()].into_iter().flatten();
        let reused: Vec<_> = blocks.map(|block| overlap(&b.free(block), &busy)).collect();
        drop(stall);
        assert!(!reused.contains(&true), "reused early");
        was_fenced_first
    });
}

/// A synchronisation ends an epoch too, and covers only the frees before it.
#[test]
fn synchronize_against_free() {
    model(2, ROOMY, EITHER, |simulator, a, _| {
        let (block, device) = (a.allocate(MIB), simulator.clone());
        let free = move |a: &Route| {
            let (_stall, is_later) = (device.stall(a.stream()), device.calls("record") > 0);
            a.free(block);
            assert_eq!(a.stats().pending_bytes, MIB, "a later free was taken to have finished");
            is_later
        };
        race((&a, free), || a.stream().synchronize().unwrap()).0
    });
}

/// A capture that begins just before the event is recorded swallows it, and a query of that event
/// would then destroy the capture.
#[test]
fn capture_against_fence() {
    model(2, ROOMY, ["refused", "swallowed", "recorded"], |simulator, a, _| {
        let (block, device) = (a.allocate(MIB), simulator.clone());
        let failure = simulator.fail_next("record", 999);
        a.free(block);
        assert!(failure.happened());
        let begin = move |a: &Route| device.begin_capture(a.stream()).unwrap();
        race((&a, begin), || a.stream().flush().unwrap());
        let outcome = match (simulator.calls("record"), a.stats().pending_bytes) {
            (1, _) => "refused",
            (_, 0) => "recorded",
            _ => "swallowed",
        };
        assert!(simulator.end_capture(a.stream()).is_ok(), "the capture was destroyed");
        outcome
    });
}

/// On a stream that does not ask the driver, the fence must still learn of a capture that begins.
#[test]
fn announced_capture_against_fence() {
    for is_own in [false, true] {
        model(2, ROOMY, EITHER, move |simulator, a, _| {
            let (a, device) = (unused(a), simulator.clone());
            _ = a.stream().launch_handle();
            let capture = move |a: &Route| {
                if is_own {
                    return a.stream().capture(|| Ok::<_, Error>(())).is_ok();
                }
                let _announcement = a.stream().announce_capture().unwrap();
                device.begin_capture(a.stream()).unwrap();
                device.end_capture(a.stream()).is_ok()
            };
            let (survived, ()) = race((&a, capture), || {
                a.churn(1, KIB);
                a.stream().flush().unwrap();
            });
            assert!(survived, "the capture was destroyed");
            a.stats().pending_bytes == 0
        });
    }
}

/// The same route on a stream that has had no work, whose frees skip the fence.
fn unused(route: Route) -> Route {
    Route { stream: Some(route.subject.create_stream().unwrap()), ..route }
}

fn free_again(route: &Route, address: usize) -> Result<(), Error> {
    // SAFETY: the models never touch their blocks, and each gives up whichever block is there.
    unsafe { route.free_at(address, Layout::new::<u8>()) }
}

#[test]
fn two_frees_of_one_pointer() {
    for size in [KIB, MIB] {
        let body = move |_: &Simulator, a: Route, b: Route| {
            let address = a.allocate(size).address;
            let (own, other) =
                race((&a, move |a| free_again(a, address)), || free_again(&b, address));
            let mut errors = [own, other].into_iter().filter_map(Result::err);
            assert_eq!((errors.next(), errors.next()), (Some(Error::DoubleFree { address }), None));
            own.is_ok()
        };
        model(2, ROOMY, EITHER, body);
        model(2, (Gpu, 8 * MIB), EITHER, body);
        model(2, ROOMY, EITHER, move |simulator, a, b| body(simulator, unused(a), unused(b)));
    }
}

/// The free must be done with the address before anyone else can have it.
#[test]
fn free_against_the_address_being_reissued() {
    let body = |_: &Simulator, a: Route, b: Route| {
        let block = a.allocate(2 * MIB);
        let address = block.address;
        let reissue = || a.try_allocate(2 * MIB, 1).map(|again| a.free(again).start);
        let (_, again) = race((&b, |b| b.free(block)), reissue);
        assert!(again == Ok(address) || again.unwrap_err().is_out_of_memory());
        let stats = a.stats();
        assert_eq!((stats.total_frees, stats.rejected_frees), (stats.total_allocations, 0));
        again.is_ok()
    };
    model(2, TIGHT, EITHER, body);
    model(2, (Gpu, 2 * MIB), EITHER, body);
}

/// The shard's stream goes, and a new stream allocates.
#[test]
fn cross_thread_free_against_its_shards_stream_going() {
    for size in [8 * KIB, MIB] {
        model(2, (Gpu, 8 * MIB), EITHER, move |simulator, a, b| {
            let [idle, crossing] = [(); 2].map(|()| a.allocate(size));
            let stalls = [&a, &b].map(|route| simulator.stall(route.stream()).unwrap());
            let (subject, busy) = (a.subject.clone(), [crossing.range(), a.free(idle)]);
            let succeed = || {
                drop(a);
                let successor = subject.on_new_stream(Gpu);
                (successor.allocate(size), successor.stats().total_frees == 2, successor)
            };
            let (_, (first, came_later, successor)) = race((&b, |b| b.free(crossing)), succeed);
            let taken = [first, successor.allocate(size)].map(|block| successor.free(block));
            drop(stalls);
            assert!(
                !taken.iter().any(|new| busy.iter().any(|old| overlap(new, old))),
                "reused early"
            );
            came_later
        });
    }
}

/// A shard whose stream has gone is dropped with its last block, as a new stream takes its slot.
#[test]
fn last_free_of_a_shard_against_its_next_stream() {
    model(2, (Gpu, 8 * MIB), EITHER, |_, a, b| {
        let (block, subject) = (a.allocate(8 * KIB), a.subject.clone());
        drop(a);
        let successor = subject.on_new_stream(Gpu);
        let allocate = || (successor.allocate(8 * KIB), successor.stats().total_frees == 1);
        let (_, (next, came_later)) = race((&b, |b| b.free(block)), allocate);
        successor.free(next);
        assert_eq!(subject.stats(Gpu).total_allocations, 2);
        came_later
    });
}

/// Rather than grow, B takes A's hole, which A may meanwhile have reused for new work.
#[test]
fn borrowing_a_hole_against_its_reuse() {
    model(2, (Gpu, 64 * MIB), EITHER, |simulator, a, b| {
        let hole = a.free(a.allocate(16 * MIB));
        let simulator = simulator.clone();
        let reuse =
            move |a: &Route| (simulator.stall(a.stream()).unwrap(), a.free(a.allocate(16 * MIB)));
        let ((stall, busy), block) = race((&a, reuse), || b.allocate(16 * MIB));
        drop(stall);
        let taken = b.free(block);
        assert!(!overlap(&taken, &busy), "reused early");
        taken == hole
    });
}

#[test]
fn two_allocations_against_the_limit() {
    model(2, TIGHT, EITHER, |_, a, b| {
        let whole = |route: &Route| route.try_allocate(2 * MIB, 1);
        let outcome = race((&a, whole), || whole(&b));
        let first_won = outcome.0.is_ok();
        match outcome {
            (Ok(block), Err(error)) | (Err(error), Ok(block)) if error.is_out_of_memory() => {
                a.free(block);
            }
            outcome => panic!("exactly one fits: {outcome:?}"),
        }
        first_won
    });
}

#[test]
fn trim_against_allocate() {
    model(2, TIGHT, EITHER, |simulator, a, b| {
        a.churn(1, MIB);
        let (trimmed, block) = race((&a, |a| a.subject.trim()), || b.allocate(MIB));
        trimmed.unwrap();
        assert_eq!(simulator.outstanding().bytes, 2 * MIB, "the block is still mapped");
        b.free(block);
        simulator.calls("free") > 0
    });
}

/// Returns whether the allocation came before the seal.
fn seal_against_allocate(seal: Seal, a: Route, b: Route) -> bool {
    let seal_and_look = move |b: &Route| b.subject.seal(seal).map(|()| b.stats());
    let (sealed, allocated) = race((&b, seal_and_look), || a.try_allocate(KIB, 1));
    let (sealed, late, came_first) = (sealed.unwrap(), a.try_allocate(KIB, 1), allocated.is_ok());
    for outcome in [allocated, late] {
        assert!(matches!(outcome.map(|block| a.free(block)), Ok(_) | Err(Error::Sealed { .. })));
    }
    assert_eq!(a.stats().reserved_bytes, sealed.reserved_bytes);
    assert!(seal == Seal::Growth || a.stats().total_allocations == sealed.total_allocations);
    came_first
}

#[test]
fn growth_seal_against_allocate() {
    model(2, ROOMY, EITHER, |_, a, b| seal_against_allocate(Seal::Growth, a, b));
}

#[test]
fn allocation_seal_against_allocate() {
    model(2, ROOMY, EITHER, |_, a, b| {
        // With idle memory at hand, the allocation never takes the lock that growth needs.
        b.churn(1, KIB);
        seal_against_allocate(Seal::Allocation, a, b)
    });
}

#[test]
fn growth_seal_against_trim() {
    model(2, ROOMY, EITHER, |_, a, b| {
        a.churn(1, MIB);
        let seal_and_look = |b: &Route| b.subject.seal(Seal::Growth).map(|()| b.stats());
        let sealed = race((&b, seal_and_look), || a.subject.trim()).0.unwrap();
        assert_eq!(a.stats().reserved_bytes, sealed.reserved_bytes);
        sealed.reserved_bytes == 0
    });
}

/// Models have no timeouts, so a wake-up that is lost is a deadlock.
#[test]
fn waiting_allocation_against_a_free() {
    for size in [KIB, 2 * MIB] {
        model(2, TIGHT, EITHER, move |_, a, b| {
            let (held, patient) = (a.allocate(size), b.waiting(Duration::MAX));
            b.free(race((&a, |a| a.free(held)), || patient.allocate(2 * MIB)).1);
            b.stats().total_waits > 0
        });
    }
}

/// Each is woken in its turn, the second by the first's free.
#[test]
fn two_waiters_against_each_other() {
    model(2, TIGHT, EITHER, |_, a, b| {
        let churn = |route: &Route| route.waiting(Duration::MAX).churn(1, 2 * MIB);
        race((&a, churn), || churn(&b));
        a.stats().total_waits > 0
    });
}

/// Wherever in a sweep the fence finishes, its memory is found.
#[test]
fn finishing_fence_against_an_allocation_at_the_limit() {
    model(2, TIGHT, EITHER, |simulator, a, _| {
        let (whole, b) = (a.allocate(2 * MIB), a.subject.route(CpuPinned, None));
        let stall = simulator.stall(a.stream()).unwrap();
        a.free(whole);
        b.free(race((&a, move |_| drop(stall)), || b.allocate(2 * MIB)).1);
        b.stats().total_waits > 0
    });
}

/// Polls a future to its end, and says whether it had to be woken. A lost wake-up is a deadlock.
fn await_noting<T>(future: impl Future<Output = T>) -> (T, bool) {
    let (mut future, mut polls) = (std::pin::pin!(future), 0);
    let output = loom::future::block_on(std::future::poll_fn(|context| {
        polls += 1;
        future.as_mut().poll(context)
    }));
    (output, polls > 1)
}

#[test]
fn awaiting_a_stream_against_its_work_finishing() {
    model(2, ROOMY, EITHER, |simulator, a, _| {
        let stall = simulator.stall(a.stream()).unwrap();
        let finished = a.stream().finished();
        let ((), (outcome, was_woken)) =
            race((&a, move |_| drop(stall)), || await_noting(finished));
        assert_eq!(outcome, Ok(()));
        was_woken
    });
}

/// The second wait may come just as the thread finds nothing left to poll.
#[test]
fn a_new_wait_against_the_waking_thread_going_idle() {
    model(2, ROOMY, [true], |simulator, a, _| {
        let await_stalled = || {
            let (mut stall, mut finished) =
                (simulator.stall(a.stream()).ok(), a.stream().finished());
            await_noting(std::future::poll_fn(|context| {
                let polled = std::pin::Pin::new(&mut finished).poll(context);
                stall = None;
                polled
            }))
        };
        [await_stalled(), await_stalled()] == [(Ok(()), true); 2]
    });
}

#[test]
fn awaiting_room_against_the_free_that_makes_it() {
    model(1, TIGHT, EITHER, |_, a, b| {
        let (block, gpu) = (a.allocate(2 * MIB), b.subject.bind(b.stream()));
        let (_, (vec, was_woken)) =
            race((&a, move |a| a.free(block)), || await_noting(gpu.vec_when_room::<u8>(MIB)));
        assert_eq!(vec.unwrap().capacity(), MIB);
        was_woken
    });
}

#[test]
fn giving_up_against_being_served() {
    model(2, ROOMY, EITHER, |_, a, _| {
        let gpu = a.subject.bind(a.stream());
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        drop(Box::pin(gpu.vec_when_room::<u8>(MIB)).as_mut().poll(&mut context));
        // This one is too large to be at hand, and so comes after the other on its thread.
        drop(await_noting(gpu.vec_when_room::<u8>(4 * MIB)).0.unwrap());
        a.stats().total_allocations == 2
    });
}

/// Returns whether the transfer was accepted. The simulator reports a copy that lands in the capture.
#[test]
fn capture_against_transfer() {
    model(2, ROOMY, EITHER, |_, a, _| {
        let a = unused(a);
        let gpu = a.subject.bind(a.stream());
        let buffer = gpu.upload(PinnedVec::from_slice_in(&[7_u8], gpu.pinned())).unwrap();
        let host = PinnedVec::from_slice_in(&[0_u8], gpu.pinned());
        let download = || match buffer.download(.., host) {
            Ok(transfer) => Some(transfer.wait().unwrap()),
            Err(failure) => (assert!(matches!(failure.error, Error::Capturing { .. })), None).1,
        };
        let (_, host) =
            race((&a, |a| drop(a.stream().capture(|| Ok::<_, Error>(())).unwrap())), download);
        host.inspect(|host| assert_eq!(*host, [7])).is_some()
    });
}

/// Returns whether the launch was accepted. It is on another stream, and is ordered with this one.
#[test]
fn capture_against_launch() {
    model(2, ROOMY, EITHER, |_, a, b| {
        let (a, b) = (unused(a), unused(b));
        let gpu = a.subject.bind(a.stream());
        let mut buffer = gpu.upload(PinnedVec::from_slice_in(&[7_u8], gpu.pinned())).unwrap();
        let graph = a.stream().capture(|| buffer.zero(..)).unwrap();
        let capture = |a: &Route| drop(a.stream().capture(|| Ok::<_, Error>(())).unwrap());
        let (_, result) = race((&a, capture), || graph.launch(b.stream()));
        assert!(matches!(result, Ok(()) | Err(Error::Capturing { .. })), "{result:?}");
        assert_eq!(
            gpu.download(&buffer).unwrap().wait().unwrap(),
            [if result.is_ok() { 0 } else { 7 }]
        );
        result.is_ok()
    });
}

/// Another thread records events on the fork and on a new stream, while a capture that has forked ends.
/// Returns whether the fork was outside the capture.
#[test]
fn capture_against_event_reuse() {
    model(2, ROOMY, EITHER, |_, a, b| {
        let (a, b) = (unused(a), unused(b));
        let fork = b.stream().clone();
        let capture =
            move |a: &Route| drop(a.stream().capture(|| fork.wait_for(a.stream())).unwrap());
        let record_events = || {
            let other = b.subject.create_stream().unwrap();
            other.synchronize().unwrap();
            other.wait_for(b.stream())
        };
        let (_, result) = race((&a, capture), record_events);
        assert!(matches!(result, Ok(()) | Err(Error::Capturing { .. })), "{result:?}");
        result.is_ok()
    });
}
