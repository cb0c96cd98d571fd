//! A failing driver never gets a buffer handed back early, nor lost.

use crate::concurrency::wait_until;
use crate::lane::*;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::sim::{Failure, Simulator};
use streamalloc::{DeviceBuffer, Error, MemoryPool, TransferError};

const PASSING: i32 = 999;
const ILLEGAL_ADDRESS: i32 = 700;

struct Bench {
    simulator: Simulator,
    pool: MemoryPool,
    a: Lane,
    b: Lane,
}

impl Bench {
    fn new() -> Self {
        let simulator = Simulator::new();
        let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
        let (a, b) = Lane::pair(&pool);
        Self { simulator, pool, a, b }
    }

    /// Runs `action` with its `n`th driver call failing. Says whether it made that many.
    fn failing<T>(&self, n: usize, action: impl FnOnce() -> T) -> (T, bool) {
        let before = self.simulator.total_calls();
        self.simulator.fail_call(n, PASSING);
        let result = action();
        self.simulator.fail_call(0, PASSING);
        (result, self.simulator.total_calls() >= before + n)
    }
}

/// Runs `case` for each call that it can fail, and checks that nothing leaks.
fn for_each_call(case: impl Fn(&Bench, usize) -> bool) {
    for n in 1.. {
        let bench = Bench::new();
        let failed = case(&bench, n);
        assert_eq!(
            [CpuPinned, Gpu].map(|placement| bench.pool.stats(placement).live_blocks),
            [0; 2]
        );
        let simulator = bench.simulator.clone();
        drop(bench);
        assert_eq!(simulator.outstanding(), Default::default(), "call {n}");
        assert_eq!(simulator.misuses(), [""; 0]);
        if !failed {
            return assert!(n > 1, "no call was failed");
        }
    }
}

#[test]
fn an_upload_either_runs_or_hands_its_vector_back_unused() {
    for_each_call(|bench @ Bench { simulator, a, b, .. }, n| {
        let (mut buffer, host) = (a.zeroed(LEN), b.filled(1));
        let stall = simulator.stall(&a.stream).unwrap();
        let (started, failed) = bench.failing(n, || buffer.upload(.., host));
        if let Ok(transfer) = &started {
            assert_eq!(transfer.is_finished(), Ok(false));
        }
        drop(stall);
        assert_all(&a.read(&buffer), u32::from(started.is_ok()));
        assert_all(&started.map_or_else(|failure| failure.buffer, |t| t.wait().unwrap()), 1);
        failed
    });
}

#[test]
fn a_buffer_that_cannot_be_made_hands_its_vector_back() {
    for_each_call(|bench @ Bench { a, .. }, n| {
        let host = a.filled(1);
        let (made, failed) =
            bench.failing(n, || DeviceBuffer::from_pinned_in(host, a.device.clone()));
        match made {
            Ok((buffer, _)) => assert_all(&a.read(&buffer), 1),
            Err(failure) => assert_all(&failure.buffer, 1),
        }
        failed
    });
}

#[test]
fn a_transfer_that_lacks_its_fence_is_still_freed_behind_its_copy() {
    for_each_call(|bench @ Bench { simulator, a, b, .. }, n| {
        let (mut buffer, host) = (a.zeroed(LEN), b.filled(1));
        let stall = simulator.stall(&a.stream).unwrap();
        let (started, failed) = bench.failing(n, || buffer.upload(.., host).is_ok());
        drop((a.scribble(), b.scribble(), stall));
        assert_all(&a.read(&buffer), u32::from(started));
        failed
    });
}

#[test]
fn a_copy_between_streams_is_never_left_half_ordered() {
    for_each_call(|bench @ Bench { simulator, a, b, .. }, n| {
        let (mut source, mut target) = (a.uploaded(&[1; LEN]), b.uploaded(&[2; LEN]));
        let stall = simulator.stall(&b.stream).unwrap();
        let (copied, failed) = bench.failing(n, || target.copy_from(.., &source, ..));
        source.zero(..).unwrap();
        drop(stall);
        assert_all(&b.read(&target), if copied.is_ok() { 1 } else { 2 });
        failed
    });
}

#[test]
fn a_failed_move_leaves_the_buffer_on_its_stream() {
    for_each_call(|bench @ Bench { a, b, .. }, n| {
        let mut buffer = a.uploaded(&[1; LEN]);
        let (moved, failed) = bench.failing(n, || buffer.move_to(&b.stream));
        assert_eq!(moved.is_err(), failed);
        assert_eq!(buffer.stream(), if failed { &a.stream } else { &b.stream });
        failed
    });
}

#[test]
fn a_failure_in_a_capture_never_frees_a_vector_that_the_graph_reads() {
    for_each_call(|bench @ Bench { simulator, pool, a, b }, n| {
        let (mut buffer, host) = (a.zeroed(LEN), b.filled(1));
        simulator.begin_capture(&a.stream).unwrap();
        let (started, failed) = bench.failing(n, || buffer.upload(.., host).map_err(Error::from));
        let graph = simulator.end_capture(&a.stream).unwrap();
        let captured = started.map(|transfer| transfer.wait().unwrap_err()).is_ok();
        let _junk = (a.scribble(), b.scribble());
        graph.launch(&a.stream).unwrap();
        assert_all(&a.read(&buffer), u32::from(captured));
        // SAFETY: the graph has run for the last time. A failed watch is released only this way.
        unsafe { pool.release_graph_memory() }.unwrap();
        failed
    });
}

#[test]
fn work_is_refused_if_its_graph_cannot_be_made_to_hold_the_buffer() {
    for call in ["capture_id", "watch_graph"] {
        let Bench { simulator, pool, a, .. } = &Bench::new();
        let mut buffer = a.uploaded(&[1; LEN]);
        simulator.begin_capture(&a.stream).unwrap();
        let failures = [(); 3].map(|()| simulator.fail_next(call, PASSING));
        assert!(buffer.zero(..).is_err() && failures.iter().all(Failure::happened));
        let graph = simulator.end_capture(&a.stream).unwrap();
        graph.launch(&a.stream).unwrap();
        assert_all(&a.read(&buffer), 1);
        drop(buffer);
        assert_eq!(pool.stats(Gpu).graph_held_bytes, 0);
    }
}

#[test]
fn a_failed_wait_keeps_the_buffer_and_can_be_repeated() {
    let Bench { simulator, a, .. } = &Bench::new();
    let buffer = a.uploaded(&[1; LEN]);
    let stall = simulator.stall(&a.stream).unwrap();
    let download = buffer.download(.., a.filled(0)).unwrap();
    let failures = ["query", "query"].map(|call| simulator.fail_next(call, PASSING));
    assert!(download.is_finished().is_err());
    let TransferError { error, buffer: download } = download.wait().unwrap_err();
    assert!(failures.iter().all(Failure::happened));
    assert!(matches!(error, Error::Driver(failure) if failure.code == PASSING));
    drop(stall);
    assert_all(&download.wait().unwrap(), 1);
}

#[test]
fn a_lost_device_finishes_nothing_and_reuses_nothing() {
    let Bench { simulator, pool, a, b } = &Bench::new();
    let (mut buffer, other, unsent) = (a.zeroed(LEN), b.zeroed(LEN), a.filled(2));
    let _stall = simulator.stall(&a.stream).unwrap();
    let upload = buffer.upload(.., a.filled(1)).unwrap();
    simulator.lose_device(ILLEGAL_ADDRESS);

    let is_lost = |error| matches!(error, Error::Driver(failure) if failure.is_permanent());
    assert!(is_lost(upload.is_finished().unwrap_err()));
    assert!(is_lost(upload.wait().unwrap_err().error));
    assert!(is_lost(buffer.copy_from(.., &other, ..).unwrap_err()));
    let refusal = buffer.upload(.., unsent).unwrap_err();
    assert!(is_lost(refusal.error));
    assert_all(&refusal.buffer, 2);
    assert!(a.stream.flush().is_err());
    let stats = pool.stats(CpuPinned);
    assert_eq!(stats.pending_bytes + stats.graph_held_bytes, 4 * LEN);
}

#[test]
fn a_lost_device_releases_the_owner_of_registered_memory() {
    let Bench { simulator, pool, a, .. } = &Bench::new();
    let owner = std::sync::Arc::<[u8]>::from(vec![1; MIB]);
    let _stall = simulator.stall(&a.stream).unwrap();
    let registered = pool.register(owner.clone()).unwrap();
    let upload = DeviceBuffer::from_pinned_in(registered, a.device.clone()).unwrap();
    simulator.lose_device(ILLEGAL_ADDRESS);
    assert_eq!(std::sync::Arc::strong_count(&owner), 2);
    drop(upload);
    wait_until(|| std::sync::Arc::strong_count(&owner) == 1);
}

#[cfg(unix)]
#[test]
fn a_forked_child_gets_errors_and_leaves_the_parent_intact() {
    let Bench { a, b, .. } = &Bench::new();
    let (mut buffer, other, host) = (a.zeroed(LEN), b.zeroed(LEN), a.filled(2));
    let upload = buffer.upload(.., a.filled(1)).unwrap();
    // SAFETY: the child takes no lock that another thread could hold, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors = [
            upload.is_finished().err(),
            upload.wait().err().map(Error::from),
            buffer.download(.., host).err().map(Error::from),
            buffer.zero(..).err(),
            buffer.copy_from(.., &other, ..).err(),
            buffer.move_to(&b.stream).err(),
            DeviceBuffer::<u8>::zeroed_in(1, a.device.clone()).err(),
        ];
        drop((buffer, other));
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(i32::from(errors != [Some(Error::Forked); 7])) };
    }
    let mut status = -1;
    // SAFETY: the call only writes through the reference.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);
    assert_all(&upload.wait().unwrap(), 1);
    assert_all(&a.read(&buffer), 1);
}
