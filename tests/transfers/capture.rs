//! Graph capture survives the pool and its buffers, and a graph keeps what it uses.

use crate::lane::*;
use crate::support::Rig;
use std::thread;
use std::time::Duration;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{DeviceBuffer, Error, MemoryPool, PinnedVec, Result};

on_simulator_and_gpu!(
    a_captured_upload_keeps_its_dropped_vector,
    a_vector_of_another_stream_is_held_for_the_graph,
    a_captured_transfer_dropped_after_the_capture_is_held_too,
    a_device_buffer_dropped_in_the_capture_is_held,
    polling_and_growing_leave_a_capture_intact,
    running_out_of_memory_leaves_a_capture_intact,
    another_threads_work_leaves_a_capture_intact,
    earlier_transfers_can_be_polled_awaited_and_dropped_in_a_capture,
    what_would_break_a_capture_is_refused,
    a_copy_between_streams_becomes_part_of_the_graph,
    a_lent_vector_feeds_a_graph_again_and_again,
    graph_memory_can_be_released_by_hand,
);

fn held(pool: &MemoryPool) -> [usize; 2] {
    [CpuPinned, Gpu].map(|placement| pool.stats(placement).graph_held_bytes)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl Into<Error>>) {
    let error = result.err().map(Into::into);
    assert!(matches!(error, Some(Error::Capturing { .. })), "{error:?}");
}

/// Captures on `a` an upload from `owner`, and drops the transfer in the capture or after it.
fn replay_upload(rig: &Rig, pool: &MemoryPool, a: &Lane, owner: &Lane, drop_late: bool) {
    let (mut buffer, host) = (a.zeroed(LEN), owner.filled(1));
    rig.begin_capture(&a.stream);
    let kept = drop_late.then_some(buffer.upload(.., host).unwrap());
    let _junk = (a.scribble(), owner.scribble());
    let graph = rig.end_capture(&a.stream);
    if let Some(transfer) = kept {
        assert_refused(transfer.is_finished());
        assert_refused(transfer.wait());
    }
    for _ in 0..2 {
        a.stream.synchronize().unwrap();
        let _junk = (a.scribble(), owner.scribble());
        buffer.zero(..).unwrap();
        graph.launch(&a.stream);
        assert_all(&a.read(&buffer), 1);
    }
    assert_eq!(held(pool), [4 * LEN, 0]);
    drop(graph);
    eventually(|| held(pool) == [0, 0]);
}

fn a_captured_upload_keeps_its_dropped_vector(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    replay_upload(rig, &pool, &a, &a, false);
    pool.trim().unwrap();
    assert_eq!(pool.stats(CpuPinned).reserved_bytes, 0);
}

fn a_vector_of_another_stream_is_held_for_the_graph(rig: &Rig) {
    let pool = rig.pool();
    replay_upload(rig, &pool, &Lane::new(&pool), &Lane::new(&pool), false);
}

fn a_captured_transfer_dropped_after_the_capture_is_held_too(rig: &Rig) {
    let pool = rig.pool();
    replay_upload(rig, &pool, &Lane::new(&pool), &Lane::new(&pool), true);
}

fn a_device_buffer_dropped_in_the_capture_is_held(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut result = a.zeroed(LEN);
    rig.begin_capture(&a.stream);
    let mut scratch = a.zeroed(LEN);
    increment(rig, &mut scratch);
    result.copy_from(.., &scratch, ..).unwrap();
    drop(scratch);
    let graph = rig.end_capture(&a.stream);

    let others: Vec<_> = (0..64).map(|_| a.uploaded(&[JUNK; LEN])).collect();
    graph.launch(&a.stream);
    assert_all(&a.read(&result), 1);
    others.iter().for_each(|other| assert_all(&a.read(other), JUNK));
    assert_eq!(held(&pool), [0, 4 * LEN]);
}

fn polling_and_growing_leave_a_capture_intact(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let reserved = || [CpuPinned, Gpu].map(|placement| pool.stats(placement).reserved_bytes);
    let mut buffer = a.zeroed(LEN);
    let stall = rig.stall(&a.stream);
    // One free has a fence to poll, and the others still need one.
    drop(buffer.upload(.., a.filled(1)).unwrap());
    a.stream.flush().unwrap();
    drop((a.filled(2), a.zeroed(LEN)));
    let before = reserved();

    rig.begin_capture(&a.stream);
    let mut kept = Vec::new();
    while reserved().iter().zip(before).any(|(&now, before)| now < before + 16 * MIB) {
        kept.push((a.scribble(), a.zeroed(MIB / 4)));
    }
    increment(rig, &mut buffer);
    let graph = rig.end_capture(&a.stream);
    drop(stall);
    graph.launch(&a.stream);
    assert_all(&a.read(&buffer), 2);
}

fn running_out_of_memory_leaves_a_capture_intact(rig: &Rig) {
    let builder = rig.builder().limit(CpuPinned, 8 * MIB).limit(Gpu, 8 * MIB);
    let a = Lane::new(&builder.reclaim_timeout(Duration::from_millis(100)).build().unwrap());
    let pinned = || PinnedVec::<u8>::try_zeroed_in(5 * MIB, a.pinned.clone()).map(drop);
    let device = |len| DeviceBuffer::<u8>::zeroed_in(len, a.device.clone()).map(drop);
    let (mut buffer, earlier) = (a.zeroed(LEN), a.zeroed(5 * MIB / 4));
    a.stream.synchronize().unwrap();

    rig.begin_capture(&a.stream);
    // The next launch may read either, so neither is reused.
    drop((earlier, pinned()));
    for error in [pinned().unwrap_err(), device(5 * MIB).unwrap_err()] {
        assert!(matches!(error, Error::OutOfMemory { graph_held, .. } if graph_held == 5 * MIB));
    }
    increment(rig, &mut buffer);
    rig.end_capture(&a.stream).launch(&a.stream);
    assert_all(&a.read(&buffer), 1);
}

fn another_threads_work_leaves_a_capture_intact(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut buffer = a.zeroed(LEN);
    drop((a.scribble(), a.zeroed(MIB)));
    let churn = || {
        let b = Lane::new(&pool);
        for round in 0..200 {
            let values = vec![round; 1 << (round % 20)];
            assert!(b.read(&b.uploaded(&values)) == values);
        }
        b.stream.synchronize().unwrap();
    };

    rig.begin_capture(&a.stream);
    increment(rig, &mut buffer);
    thread::scope(|scope| _ = scope.spawn(churn));
    rig.end_capture(&a.stream).launch(&a.stream);
    assert_all(&a.read(&buffer), 1);
}

fn earlier_transfers_can_be_polled_awaited_and_dropped_in_a_capture(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let mut buffer = a.zeroed(LEN);
    let stall = rig.stall(&a.stream);
    let upload = buffer.upload(.., a.filled(1)).unwrap();
    let download = buffer.download(.., a.filled(0)).unwrap();

    rig.begin_capture(&a.stream);
    assert_eq!(download.is_finished(), Ok(false));
    drop(upload);
    drop((a.scribble(), stall));
    assert_all(&download.wait().unwrap(), 1);
    increment(rig, &mut buffer);
    rig.end_capture(&a.stream).launch(&a.stream);
    assert_all(&a.read(&buffer), 2);
}

fn what_would_break_a_capture_is_refused(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let (mut inside, mut outside) = (a.zeroed(LEN), b.zeroed(LEN));
    rig.begin_capture(&a.stream);
    assert_refused(a.stream.synchronize());
    assert_refused(a.stream.wait_for(&b.stream));
    assert_refused(inside.copy_from(.., &outside, ..));
    assert_refused(inside.move_to(&b.stream));
    assert_refused(outside.move_to(&a.stream));
    assert_refused(inside.to_pinned_in(a.pinned.clone()).unwrap().wait());
    assert_refused(a.filled(0).lend(&a.stream).unwrap().wait());
    increment(rig, &mut inside);
    rig.end_capture(&a.stream).launch(&a.stream);
    assert_all(&a.read(&inside), 1);
}

fn a_copy_between_streams_becomes_part_of_the_graph(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let (mut source, mut target) = (a.zeroed(LEN), b.zeroed(LEN));
    b.stream.synchronize().unwrap();
    rig.begin_capture(&a.stream);
    increment(rig, &mut source);
    target.copy_from(.., &source, ..).unwrap();
    assert_eq!(b.stream.is_capturing(), Ok(true));
    let graph = rig.end_capture(&a.stream);
    for launches in 1..=2 {
        graph.launch(&a.stream);
        b.stream.wait_for(&a.stream).unwrap();
        assert_all(&b.read(&target), launches);
    }
}

fn a_lent_vector_feeds_a_graph_again_and_again(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let lent = a.filled(0).lend(&a.stream).unwrap();
    rig.begin_capture(&a.stream);
    increment_lent(rig, &lent);
    let graph = rig.end_capture(&a.stream);
    let mut values = lent.wait().unwrap();
    for input in [10, 20] {
        values.fill(input);
        let lent = values.lend(&a.stream).unwrap();
        graph.launch(&a.stream);
        values = lent.wait().unwrap();
        assert_all(&values, input + 1);
    }
}

fn graph_memory_can_be_released_by_hand(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    rig.begin_capture(&a.stream);
    drop(a.uploaded(&[1; LEN]));
    let _graph = rig.end_capture(&a.stream);
    assert_eq!(held(&pool), [4 * LEN; 2]);
    // SAFETY: the graph never runs.
    unsafe { pool.release_graph_memory() }.unwrap();
    assert_eq!(held(&pool), [0, 0]);
    pool.trim().unwrap();
    assert_eq!([CpuPinned, Gpu].map(|placement| pool.stats(placement).reserved_bytes), [0, 0]);
}
