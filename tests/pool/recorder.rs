//! `ErrorLog`'s bounds, and recorders that misbehave.

use crate::support::subject::{KIB, Listener, MIB, Subject};
use crate::support::target::Target;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex};
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::{ErrorCode, ErrorLog, MemoryPool, SafeRecorder};

#[test]
fn an_error_log_keeps_the_first_errors_and_says_when_it_dropped_more() {
    for capacity in [0, 3] {
        let log = ErrorLog::with_capacity(capacity);
        let report = |n: usize| log.report_error(ErrorCode::InvalidState, format_args!("{n}"));
        (0..capacity).for_each(report);
        assert_eq!((log.len(), log.has_overflowed()), (capacity, false));
        report(99);
        assert_eq!((log.len(), log.has_overflowed()), (capacity, true));
        assert!((0..).map_while(|i| log.get(i)?.text().parse::<usize>().ok()).eq(0..capacity));
        log.clear();
        assert!(log.is_empty() && !log.has_overflowed() && log.get(0).is_none());
    }
}

#[test]
fn an_error_log_cuts_long_text_between_characters() {
    let (log, long) = (ErrorLog::with_capacity(1), "é".repeat(200));
    log.report_error(ErrorCode::InternalError, format_args!("{long}!"));
    assert_eq!(log.get(0).unwrap().text(), "é".repeat(127));
}

/// Makes a pool report from an allocation, a free and its drop. Returns how often it did.
fn provoke(listener: impl Fn(Option<MemoryPool>) + Send + Sync + 'static) -> usize {
    let (handle, calls) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(0)));
    let (pool, counted) = (handle.clone(), calls.clone());
    let recorder = Listener(move |_| {
        *counted.lock().unwrap() += 1;
        let pool = pool.lock().unwrap().clone();
        listener(pool);
    });
    let folder = tempfile::tempdir().unwrap();
    // The log and debug mode each have a lock that a report must not be made under.
    let builder = Target(None).builder().log_allocations(CpuPinned, folder.path().join("log"));
    let pool = builder.debug(true).limit(CpuPinned, MIB).recorder(Arc::new(recorder)).build();
    let route = with_scratch_log(pool.unwrap()).on_new_stream(CpuPinned);
    *handle.lock().unwrap() = Some(route.subject.pool.clone());

    assert!(route.try_allocate(2 * MIB, 1).is_err());
    let (_leaked, overrun) = (route.allocate(KIB), route.allocate(KIB));
    // SAFETY: in debug mode the byte is a guard, and no block starts at the second address.
    unsafe {
        overrun.ptr().add(KIB).write(0);
        assert!(route.free_at(overrun.address + 1, overrun.layout).is_err());
    }
    route.free(overrun);
    route.subject.check_invariants();
    handle.lock().unwrap().take();
    drop(route);
    *calls.lock().unwrap()
}

fn with_scratch_log(pool: MemoryPool) -> Subject {
    Subject { pool, log: Arc::new(ErrorLog::with_capacity(0)) }
}

#[test]
fn a_panicking_recorder_never_unwinds_out_of_the_pool() {
    struct PanicsWhenDropped;
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            resume_unwind(Box::new(()));
        }
    }
    assert_eq!(provoke(|_| resume_unwind(Box::new(()))), 5);
    assert_eq!(provoke(|_| resume_unwind(Box::new(PanicsWhenDropped))), 5);
}

#[test]
fn a_recorder_may_use_the_pool_that_calls_it() {
    let finished = Arc::new(Mutex::new(0));
    let counted = finished.clone();
    let calls = provoke(move |pool| {
        let Some(subject) = pool.map(with_scratch_log) else { return };
        for route in subject.routes(CpuPinned) {
            route.churn(1, KIB);
            assert!(route.try_allocate(2 * MIB, 1).is_err());
        }
        assert!(!subject.snapshot().to_string().is_empty());
        subject.trim().unwrap();
        // A panic above would be caught, so reaching this point is counted.
        *counted.lock().unwrap() += 1;
    });
    assert_eq!((calls, *finished.lock().unwrap()), (5, 3));
}
