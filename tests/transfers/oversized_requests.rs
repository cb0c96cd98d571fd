//! Requests that no free could satisfy fail without waiting for the requests ahead of them.

use crate::concurrency::{join_with_timeout, wait_until};
use crate::lane::MIB;
use crate::support::Rig;
use crate::support::subject::FOREVER;
use futures_lite::future::block_on;
use std::thread;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::{BoundPool, Error, MemoryPool, Result, Seal};

on_simulator_and_gpu!(
    a_task_above_the_limit_fails_behind_a_waiter,
    a_thread_above_the_limit_fails_behind_a_waiter,
    a_task_above_a_sealed_reservation_fails_behind_a_waiter,
    a_thread_above_a_sealed_reservation_fails_behind_a_waiter,
    lowering_the_limit_fails_a_task_behind_a_waiter,
    lowering_the_limit_fails_a_thread_behind_a_waiter,
);

const CAPACITY: usize = 8 * MIB;
const LIVE_BYTES: usize = 4 * MIB;
/// The first waiter's request, which fits only once `LIVE_BYTES` are freed.
const HEAD_BYTES: usize = 6 * MIB;

/// Allocates and frees the given number of bytes, waiting for capacity if necessary.
type Allocate = fn(&BoundPool, usize) -> Result<()>;

const AS_TASK: Allocate = |gpu, size| block_on(gpu.vec_when_room::<u8>(size)).map(drop);
const AS_THREAD: Allocate = |gpu, size| gpu.vec::<u8>(size).map(drop);

/// Requests `size` bytes behind a blocked waiter, calls `after_request`, and returns the error.
fn fail_behind_waiter(
    pool: &MemoryPool,
    allocate: Allocate,
    size: usize,
    seal: Option<Seal>,
    after_request: impl FnOnce(),
) -> Error {
    let stream = pool.create_stream().unwrap();
    let gpu = BoundPool::new(pool.pinned().waiting(FOREVER), pool.device(), &stream);
    seal.into_iter().for_each(|seal| pool.seal(seal).unwrap());
    thread::scope(|scope| {
        // A panic frees it before the scope joins, which unblocks both threads.
        let live = gpu.vec::<u8>(LIVE_BYTES).unwrap();
        let head = scope.spawn(|| allocate(&gpu, HEAD_BYTES));
        wait_until(|| pool.stats(CpuPinned).waiters == 1);
        let oversized = scope.spawn(|| allocate(&gpu, size));
        after_request();
        let error = join_with_timeout(oversized).unwrap_err();
        assert!(!head.is_finished(), "the first waiter stopped waiting");
        drop(live);
        assert_eq!(join_with_timeout(head), Ok(()));
        error
    })
}

fn assert_fails_above_limit(rig: &Rig, allocate: Allocate) {
    let pool = rig.builder().limit(CpuPinned, CAPACITY).build().unwrap();
    let error = fail_behind_waiter(&pool, allocate, CAPACITY + 1, None, || ());
    assert!(error.is_out_of_memory(), "{error}");
}

fn assert_fails_above_reservation(rig: &Rig, allocate: Allocate) {
    let pool = rig.builder().reserve(CpuPinned, CAPACITY).build().unwrap();
    let error = fail_behind_waiter(&pool, allocate, CAPACITY + 1, Some(Seal::Growth), || ());
    assert!(matches!(error, Error::Sealed { .. }) || error.is_out_of_memory(), "{error}");
}

fn assert_fails_when_limit_is_lowered(rig: &Rig, allocate: Allocate) {
    let pool = rig.builder().limit(CpuPinned, CAPACITY).build().unwrap();
    let error = fail_behind_waiter(&pool, allocate, CAPACITY, None, || {
        wait_until(|| pool.stats(CpuPinned).waiters == 2);
        pool.set_limit(CpuPinned, HEAD_BYTES).unwrap();
    });
    assert!(error.is_out_of_memory(), "{error}");
}

fn a_task_above_the_limit_fails_behind_a_waiter(rig: &Rig) {
    assert_fails_above_limit(rig, AS_TASK);
}

fn a_thread_above_the_limit_fails_behind_a_waiter(rig: &Rig) {
    assert_fails_above_limit(rig, AS_THREAD);
}

fn a_task_above_a_sealed_reservation_fails_behind_a_waiter(rig: &Rig) {
    assert_fails_above_reservation(rig, AS_TASK);
}

fn a_thread_above_a_sealed_reservation_fails_behind_a_waiter(rig: &Rig) {
    assert_fails_above_reservation(rig, AS_THREAD);
}

fn lowering_the_limit_fails_a_task_behind_a_waiter(rig: &Rig) {
    assert_fails_when_limit_is_lowered(rig, AS_TASK);
}

fn lowering_the_limit_fails_a_thread_behind_a_waiter(rig: &Rig) {
    assert_fails_when_limit_is_lowered(rig, AS_THREAD);
}
