//! Pools that outlive a reset of their device.

use crate::child::in_child;
use crate::fake_driver::{ask, with_driver};
use crate::modern_driver::MODERN;
use crate::support::subject::{KIB, MIB, Subject};
use cudarc::driver::sys;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::{DriverError, Error, MemoryPool, Result};

#[track_caller]
fn assert_reset<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(result, Err(Error::Driver(DriverError { code: 709, .. }))), "{result:?}");
}

/// Returns where a device block was.
fn outlive(reset: impl FnOnce()) -> usize {
    let builder = || MemoryPool::builder().device(0);
    let [subject, untouched] = [builder(), builder().reserve(CpuPinned, 4 * MIB)].map(Subject::new);
    let routes = MemoryPlacement::ALL.map(|placement| subject.routes(placement)).concat();
    let blocks: Vec<_> = routes.iter().map(|route| route.allocate(3 * MIB)).collect();
    routes.iter().for_each(|route| route.churn(2, KIB));
    let (stream, idle) = (subject.stream(), untouched.on_new_stream(Gpu));
    let told = Subject::new(builder()).on_new_stream(Gpu);
    told.churn(2, KIB);
    // The first call on each of these would find a block at hand.
    let unaware = [true, false].map(|has_stream| {
        let subject = Subject::new(builder());
        let route = if has_stream { subject.on_new_stream(Gpu) } else { subject.route(Gpu, None) };
        route.churn(2, KIB);
        route
    });
    let freeing = Subject::new(builder()).on_new_stream(CpuPinned);
    let last = freeing.allocate(KIB);
    let address = idle.free(idle.allocate(MIB)).start;
    reset();

    unaware.iter().for_each(|route| assert_reset(route.try_allocate(KIB, 1)));
    freeing.free(last);
    assert_reset(subject.route(Gpu, None).try_allocate(64 * MIB, 1));
    for (route, block) in routes.iter().zip(blocks) {
        assert_reset(route.try_allocate(KIB, 1));
        route.free(block);
    }
    assert_reset(stream.synchronize());
    assert_reset(subject.create_stream());
    assert_reset(subject.trim());
    assert!(subject.take_errors()[0].contains("the device was reset"));

    // A trim is how the manual has a pool find out.
    assert_reset(told.subject.trim());
    assert_reset(told.try_allocate(KIB, 1));

    let fresh = Subject::new(builder());
    fresh.routes(Gpu).iter().for_each(|route| route.churn(2, MIB));
    fresh.assert_clean();
    let stale = fresh.route(CpuPinned, Some(&stream)).try_allocate(KIB, 1);
    assert!(matches!(stale, Err(Error::BadStream { .. })), "{stale:?}");

    drop((routes, stream, idle, told, unaware, freeing));
    let logs = [&subject.log, &untouched.log].map(|log| (log.clear(), log.clone()).1);
    drop((subject, untouched));
    assert_eq!(logs.map(|log| log.len()), [0, 0]);
    address
}

#[test]
fn after_a_reset_calls_fail_and_a_drop_gives_back_what_is_left() {
    with_driver(MODERN, || {
        outlive(|| {
            assert!(ask("fake_mapped_bytes") > 0);
            ask("fake_reset");
        });
        assert_eq!((ask("fake_mapped_bytes"), ask("fake_address_ranges")), (0, 0));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn after_a_reset_of_a_gpu_calls_fail_and_a_drop_gives_back_what_is_left() {
    in_child(|| {
        // SAFETY: in this process only the pools use the context.
        let address = outlive(|| unsafe { sys::cuDevicePrimaryCtxReset_v2(0) }.result().unwrap());
        let mut memory = 0;
        // SAFETY: the call only writes through the pointer, and any address may be asked about.
        let mapped = unsafe { sys::cuMemRetainAllocationHandle(&mut memory, address as _) };
        assert_eq!(mapped, sys::CUresult::CUDA_ERROR_INVALID_VALUE);
    });
}
