//! Driver calls that fail, once or for good.

use crate::support::subject::{KIB, MIB, Subject, overlap};
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::allocator_api2::vec::Vec as VecIn;
use streamalloc::sim::{Failure, Outstanding, Simulator};
use streamalloc::{DriverError, Error, MemoryPool, Result};

const LIMIT: usize = 8 * MIB;
const OUT_OF_MEMORY: i32 = 2;
const SHUTTING_DOWN: i32 = 4;
const ILLEGAL_ADDRESS: i32 = 700;
const UNKNOWN: i32 = 999;

/// Touches every kind of driver call. A step may fail, but a free may not.
fn workload(simulator: &Simulator, subject: &Subject, tolerate: &dyn Fn(Error)) -> Result<()> {
    let (a, b) = (subject.create_stream()?, subject.default_stream()?);
    a.wait_for(&b)?;
    for placement in MemoryPlacement::ALL {
        let routes = [Some(&a), Some(&b), None].map(|stream| subject.route(placement, stream));
        for (turn, size) in [100, 3 * MIB, 70 * KIB, 5 * MIB, LIMIT].into_iter().enumerate() {
            match routes[turn % 3].try_allocate(size, 1) {
                Ok(block) => _ = routes[turn / 2].free(block),
                Err(error) => tolerate(error),
            }
        }
    }
    let adaptor = subject.adaptor(CpuPinned, &a);
    let mut values = VecIn::new_in(&*adaptor);
    for byte in 0..3 {
        if values.try_reserve_exact(MIB).is_ok() {
            values.resize(values.len() + MIB, byte);
        }
    }
    assert!(values.iter().step_by(MIB / 2).is_sorted());
    simulator.begin_capture(&a)?;
    drop(values);
    drop(simulator.end_capture(&a).expect("the capture survives"));
    b.wait_for(&a)?;
    a.flush()?;
    a.synchronize()?;
    subject.trim_to(2 * MIB)
}

/// Returns whether the workload got as far as the failing call.
fn survives_failure(simulator: &Simulator, nth: usize, code: i32) -> bool {
    let tolerate = |error| match error {
        Error::Driver(error) => assert_eq!(error.code, code),
        _ => assert!(error.is_out_of_memory() && code == OUT_OF_MEMORY, "call {nth}: {error}"),
    };
    let builder = MemoryPool::builder().simulator(simulator).reserve(Gpu, 2 * MIB);
    let builder = MemoryPlacement::ALL.iter().fold(builder, |b, &p| b.limit(p, LIMIT));
    simulator.fail_call(nth, code);
    let subject = Subject::try_new(builder.reserve_blocks(64)).map_err(tolerate);
    if let Ok(subject) = &subject {
        workload(simulator, subject, &tolerate).unwrap_or_else(tolerate);
        subject.check_invariants();
        if simulator.total_calls() >= nth {
            for placement in MemoryPlacement::ALL {
                subject.route(placement, None).churn(1, LIMIT);
            }
            subject.log.clear();
            subject.assert_clean();
        }
    }
    drop(subject);
    assert_eq!(simulator.outstanding(), Outstanding::default(), "call {nth}, code {code}");
    assert_eq!(simulator.misuses(), [""; 0]);
    simulator.total_calls() >= nth
}

#[test]
fn any_one_driver_call_may_fail() {
    for device in [Simulator::new, || Simulator::new().without_mapping()] {
        for code in [OUT_OF_MEMORY, UNKNOWN] {
            let calls = (1..).take_while(|&nth| survives_failure(&device(), nth, code)).count();
            assert!(calls > 100);
        }
    }
}

#[test]
fn after_a_permanent_error_drops_are_recorded_and_nothing_is_reused() {
    for (placement, size) in [(CpuPinned, KIB), (CpuPinned, 2 * MIB), (Gpu, KIB), (Gpu, 2 * MIB)] {
        let simulator = Simulator::new();
        let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
        let route = subject.on_new_stream(placement);
        let blocks = [route.allocate(size), route.allocate(size)];
        let _stall = simulator.stall(route.stream()).unwrap();
        simulator.lose_device(ILLEGAL_ADDRESS);

        let freed = blocks.map(|block| route.free(block));
        assert!(subject.take_errors()[0].contains("700 (the device context is lost)"));
        for route in [route.clone(), subject.route(placement, None)] {
            let Err(Error::Driver(error)) = route.try_allocate(size, 1) else { panic!("served") };
            assert!(error.is_permanent());
        }
        assert!(subject.trim().is_err());
        let stats = route.stats();
        assert_eq!(stats.live_blocks, 0);
        assert!(stats.pending_bytes + stats.graph_held_bytes >= 2 * freed[0].len());
        subject.check_invariants();
    }
}

#[test]
fn a_failed_fence_never_counts_as_finished() {
    // The numbers also reach the second and later calls of each name.
    let named = ["capture", "record", "query"].map(|call| (Some(call), 0));
    for (call, nth) in named.into_iter().chain((1..=12).map(|nth| (None, nth))) {
        let simulator = Simulator::new();
        let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
        let route = subject.on_new_stream(CpuPinned);
        let block = route.allocate(2 * MIB);
        let stall = simulator.stall(route.stream()).unwrap();
        let failure = call.map(|call| simulator.fail_next(call, UNKNOWN));
        simulator.fail_call(nth, UNKNOWN);
        let freed = route.free(block);
        (0..12).for_each(|_| _ = route.stream().flush());
        assert!(failure.is_none_or(|failure| failure.happened()), "{call:?}");
        let next = route.allocate(2 * MIB);
        assert!(!overlap(&route.free(next), &freed));
        drop(stall);
    }
}

#[test]
fn a_driver_that_is_shutting_down_is_not_an_error() {
    let simulator = Simulator::new();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
    let (route, log) = (subject.on_new_stream(CpuPinned), subject.log.clone());
    let block = route.allocate(2 * MIB);
    simulator.lose_device(SHUTTING_DOWN);
    route.free(block);
    let refused = route.stream().synchronize();
    assert!(matches!(refused, Err(Error::Driver(DriverError { code: SHUTTING_DOWN, .. }))));
    drop((route, subject));
    assert!(log.is_empty(), "{log:?}");
}

#[test]
fn a_free_on_another_devices_stream_is_rejected_and_changes_nothing() {
    let [ours, theirs] =
        [(); 2].map(|()| Subject::new(MemoryPool::builder().simulator(&Simulator::new())));
    let route = ours.on_new_stream(Gpu);
    let (block, foreign) = (route.allocate(KIB), ours.route(Gpu, Some(&theirs.stream())));
    // SAFETY: the block is ours, and is used again only because the free is rejected.
    let refused = unsafe { foreign.free_at(block.address, block.layout) };
    assert!(matches!(refused, Err(Error::BadStream { .. })));
    assert_eq!(ours.take_errors().len(), 1);
    route.free(block);
    ours.assert_clean();
}

#[test]
fn a_driver_error_during_a_resize_is_recorded_by_that_call() {
    // One needs a fence for its end, one asks whether the stream is idle, and one must map more.
    for size in [MIB, MIB + 1, 64 * MIB] {
        let mut reported = 0;
        for nth in 1..=4 {
            let simulator = Simulator::new();
            let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
            let route = subject.on_new_stream(CpuPinned);
            let mut block = route.allocate(4 * MIB);
            simulator.fail_call(nth, UNKNOWN);
            route.resize_in_place(&mut block, size);
            simulator.fail_call(0, 0);
            reported += subject.take_errors().len();
            route.free(block);
            subject.assert_clean();
        }
        assert!(reported > 0, "resizing to {size}");
    }
}

#[test]
fn a_stream_reclaims_frees_that_lost_their_fence_on_the_whole_device() {
    let losses: [fn(&Simulator, &Subject); 3] = [
        |simulator, subject| {
            let failures = [(); 2].map(|()| simulator.fail_next("record_device", UNKNOWN));
            subject.route(Gpu, None).churn(1, LIMIT);
            assert!(failures.iter().all(Failure::happened));
        },
        |simulator, subject| {
            let failures = [(); 2].map(|()| simulator.fail_next("query", UNKNOWN));
            subject.route(Gpu, None).churn(1, LIMIT);
            subject.on_new_stream(Gpu).churn(1, LIMIT);
            assert!(failures.iter().all(Failure::happened));
        },
        |simulator, subject| {
            let (origin, fork) = (subject.stream(), subject.on_new_stream(Gpu));
            fork.churn(1, LIMIT);
            simulator.begin_capture(&origin).unwrap();
            fork.stream().wait_for(&origin).and(origin.wait_for(fork.stream())).unwrap();
            drop(fork);
            drop(simulator.end_capture(&origin));
            assert_eq!(subject.stats(Gpu).free_bytes, 0);
        },
    ];
    for lose_fence in losses {
        let simulator = Simulator::new();
        let subject = Subject::new(MemoryPool::builder().simulator(&simulator).limit(Gpu, LIMIT));
        lose_fence(&simulator, &subject);
        subject.on_new_stream(Gpu).churn(1, LIMIT);
    }
}

#[test]
fn a_stream_reclaims_a_free_that_came_during_another_threads_fence() {
    let simulator = Simulator::new();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator).limit(Gpu, LIMIT));
    let [streamless, route] = subject.routes(Gpu);
    let [first, second] = [(); 2].map(|()| streamless.allocate(LIMIT / 2));
    std::thread::scope(|scope| {
        let trap = simulator.trap("record_device");
        scope.spawn(|| streamless.free(first));
        trap.wait_for_catch();
        streamless.free(second);
    });
    assert_eq!(simulator.calls("record_device"), 1);
    route.churn(1, LIMIT);
}
