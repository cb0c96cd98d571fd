//! Transfers that race with the beginning or the end of another thread's capture on their stream.

use crate::capture_ownership::wrap_handle;
use crate::concurrency::{spawn_until_blocked, wait_until};
use crate::lane::*;
use crate::support::Rig;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use streamalloc::sim::Simulator;
use streamalloc::{Error, MemoryPool, Stream, Transfer, TransferError};

on_simulator_and_gpu!(
    racing_transfers_complete_or_are_refused,
    racing_transfers_through_a_second_wrapper_complete_or_are_refused,
);

fn assert_capture_waits_for_copy(uses_second_wrapper: bool) {
    let simulator = Simulator::new();
    Rig::Simulator(simulator.clone()).run(|rig| {
        let pool = rig.pool();
        let stream = pool.create_stream().unwrap();
        // SAFETY: `stream` is declared first, so it is dropped last.
        let wrapper = uses_second_wrapper.then(|| unsafe { wrap_handle(&pool, &stream) });
        let target = Lane::on(&pool, wrapper.unwrap_or_else(|| stream.clone()));
        let (mut buffer, host) = (target.uploaded(&[1; LEN]), target.filled(JUNK));
        let is_downloaded = AtomicBool::new(false);
        let (graph, host) = thread::scope(|scope| {
            let trap = simulator.trap("copy");
            let downloader = scope.spawn(|| {
                let result = buffer.download(.., host).unwrap().wait();
                is_downloaded.store(true, SeqCst);
                result.unwrap()
            });
            trap.wait_for_catch();
            let capturer = spawn_until_blocked(scope, || {
                capture(&stream, || wait_until(|| is_downloaded.load(SeqCst)))
            });
            assert_eq!(simulator.calls("begin_capture"), 0, "a capture began during the copy call");
            drop(trap);
            (capturer.join().unwrap(), downloader.join().unwrap())
        });
        assert_all(&host, 1);

        // A captured download would now overwrite `host` with zeroes.
        buffer.zero(..).unwrap();
        graph.launch(&stream).unwrap();
        stream.synchronize().unwrap();
        assert_all(&host, 1);
    });
}

#[test]
fn a_capture_cannot_begin_while_a_copy_is_being_queued() {
    assert_capture_waits_for_copy(false);
}

#[test]
fn a_capture_cannot_begin_while_a_second_wrapper_is_queueing_a_copy() {
    assert_capture_waits_for_copy(true);
}

/// The transfer, or None if it was refused with `Error::Capturing`.
fn allow_refusal<B>(result: Result<Transfer<u32>, TransferError<B>>) -> Option<Transfer<u32>> {
    let check_error = |refusal: &TransferError<B>| {
        assert!(matches!(refusal.error, Error::Capturing { .. }), "{refusal}");
    };
    result.inspect_err(check_error).ok()
}

/// Captures and launches on `stream`, while this thread transfers on `transfer_stream`.
fn race_transfers_with_captures(
    rig: &Rig,
    pool: &MemoryPool,
    stream: &Stream,
    transfer_stream: Stream,
) {
    const CAPTURE_COUNT: u32 = 1000;
    let (origin, target) = (Lane::on(pool, stream.clone()), Lane::on(pool, transfer_stream));
    let (mut counter, mut buffer) = (origin.zeroed(LEN), target.zeroed(LEN));
    // The host vectors use a stream outside the captures, which would hold their frees.
    let (external, attempt_count) = (Lane::new(pool), AtomicUsize::new(0));
    let wait_for_whole_attempt = || {
        let start_count = attempt_count.load(SeqCst);
        wait_until(|| attempt_count.load(SeqCst) >= start_count + 2);
    };
    let (mut expected, mut completed_count, mut refused_count) = (0, 0, 0);
    thread::scope(|scope| {
        let capturer = scope.spawn(|| {
            for index in 0..CAPTURE_COUNT {
                // Every tenth iteration forces both outcomes, whatever the schedule.
                let force_attempt = || (index % 10 == 0).then(wait_for_whole_attempt);
                let graph = capture(stream, || {
                    increment(rig, &mut counter);
                    force_attempt();
                });
                graph.launch(stream).unwrap();
                force_attempt();
            }
        });
        while !capturer.is_finished() {
            if let Some(upload) = allow_refusal(buffer.upload(.., external.filled(expected + 1))) {
                expected += 1;
                assert_all(&upload.wait().unwrap(), expected);
            }
            match allow_refusal(buffer.download(.., external.filled(JUNK))) {
                Some(download) => {
                    assert_all(&download.wait().unwrap(), expected);
                    completed_count += 1;
                }
                None => refused_count += 1,
            }
            attempt_count.fetch_add(1, SeqCst);
        }
    });
    assert!(completed_count > 0 && refused_count > 0, "{completed_count}, {refused_count}");
    assert_all(&origin.read(&counter), CAPTURE_COUNT);
    assert_all(&target.read(&buffer), expected);
}

fn racing_transfers_complete_or_are_refused(rig: &Rig) {
    let pool = rig.pool();
    let stream = pool.create_stream().unwrap();
    race_transfers_with_captures(rig, &pool, &stream, stream.clone());
}

fn racing_transfers_through_a_second_wrapper_complete_or_are_refused(rig: &Rig) {
    let pool = rig.pool();
    let stream = pool.create_stream().unwrap();
    // SAFETY: the call drops the wrapper before `stream` is dropped.
    race_transfers_with_captures(rig, &pool, &stream, unsafe { wrap_handle(&pool, &stream) });
}
