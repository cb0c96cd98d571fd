//! Nothing overtakes a copy or a kernel: not the CPU, not a free, not another stream.

use crate::lane::*;
use crate::support::Rig;
use std::time::Duration;
use std::{mem, ptr, thread};
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{DeviceBuffer, Error};

on_simulator_and_gpu!(
    waiting_returns_the_buffer_only_after_the_copy,
    a_forgotten_transfer_keeps_its_buffer,
    a_lent_vector_comes_back_only_after_its_kernels,
    an_upload_on_another_stream_keeps_its_dropped_buffer,
    a_dropped_download_writes_into_no_new_vector,
    a_dropped_loan_keeps_its_memory_for_the_borrowing_stream,
    a_transfer_does_not_wait_for_later_work,
    a_copy_between_streams_follows_the_sources_work,
    a_later_write_does_not_overtake_a_copy_between_streams,
    a_free_does_not_overtake_a_copy_between_streams,
    a_moved_buffer_follows_its_old_stream_and_is_freed_on_its_new_one,
    waiting_for_a_stream_holds_back_the_gpu_but_not_the_cpu,
    flushing_keeps_frees_from_sitting_behind_later_work,
    allocating_never_makes_a_stream_wait_for_another,
    dropping_the_last_handle_leaves_a_kernel_its_memory,
    the_per_thread_stream_is_refused,
    the_default_stream_is_one_stream_on_every_thread,
);

fn waiting_returns_the_buffer_only_after_the_copy(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let mut buffer = a.zeroed(LEN);
    let stall = rig.stall(&a.stream);
    let upload = buffer.upload(.., a.filled(1)).unwrap();
    let download = buffer.download(.., a.filled(2)).unwrap();
    assert_eq!((upload.is_finished(), download.is_finished()), (Ok(false), Ok(false)));

    let overwriter = thread::spawn(move || upload.wait().unwrap().fill(JUNK));
    pause();
    assert!(!overwriter.is_finished());
    drop(stall);
    overwriter.join().unwrap();
    eventually(|| download.is_finished().unwrap());
    assert_all(&download.wait().unwrap(), 1);
}

fn a_forgotten_transfer_keeps_its_buffer(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut buffer = a.zeroed(LEN);
    let stall = rig.stall(&a.stream);
    let forgotten = mem::ManuallyDrop::new(buffer.upload(.., a.filled(1)).unwrap());
    drop((a.scribble(), stall));
    assert_all(&a.read(&buffer), 1);
    assert_eq!(pool.stats(CpuPinned).live_blocks, 1);
    // Only to keep leak checkers quiet.
    drop(mem::ManuallyDrop::into_inner(forgotten));
}

fn a_lent_vector_comes_back_only_after_its_kernels(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let stall = rig.stall(&a.stream);
    let lent = a.filled(1).lend(&a.stream).unwrap();
    increment_lent(rig, &lent);
    increment_lent(rig, &lent);
    let reader = thread::spawn(move || lent.wait().unwrap().to_vec());
    pause();
    drop(stall);
    assert_all(&reader.join().unwrap(), 3);
}

fn an_upload_on_another_stream_keeps_its_dropped_buffer(rig: &Rig) {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    let mut buffer = b.zeroed(LEN);
    let stall = rig.stall(&b.stream);
    drop(buffer.upload(.., a.filled(1)).unwrap());
    a.stream.synchronize().unwrap();
    let junk = (b.scribble(), a.scribble());
    assert_eq!(pool.stats(CpuPinned).pending_bytes, 4 * LEN);
    drop(stall);

    b.stream.synchronize().unwrap();
    b.stream.flush().unwrap();
    assert_eq!(pool.stats(CpuPinned).pending_bytes, 0, "the block comes back in the end");
    assert_all(&b.read(&buffer), 1);
    drop(junk);
}

fn a_dropped_download_writes_into_no_new_vector(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let buffer = b.zeroed(LEN);
    let stall = rig.stall(&b.stream);
    drop(buffer.download(.., a.filled(1)).unwrap());
    a.stream.flush().unwrap();
    let junk = [b.scribble(), a.scribble()];
    drop(stall);
    b.stream.synchronize().unwrap();
    junk.iter().flatten().for_each(|vec| assert_all(vec, JUNK));
}

fn a_dropped_loan_keeps_its_memory_for_the_borrowing_stream(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let stall = rig.stall(&b.stream);
    increment_lent(rig, &a.filled(1).lend(&b.stream).unwrap());
    let done = b.marker();
    b.stream.flush().unwrap();
    let junk = [a.scribble(), a.scribble()];
    drop(stall);
    done.wait().unwrap();
    junk.iter().flatten().for_each(|vec| assert_all(vec, JUNK));
}

fn a_transfer_does_not_wait_for_later_work(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let download = a.uploaded(&[5; LEN]).to_pinned_in(a.pinned.clone()).unwrap();
    let _stall = rig.stall(&a.stream);
    assert_all(&download.wait().unwrap(), 5);
    assert_eq!(a.marker().is_finished(), Ok(false));
}

fn a_copy_between_streams_follows_the_sources_work(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let (mut source, mut target) = (a.zeroed(LEN), b.zeroed(LEN));
    let stall = rig.stall(&a.stream);
    increment(rig, &mut source);
    target.copy_from(.., &source, ..).unwrap();
    pause();
    drop(stall);
    assert_all(&b.read(&target), 1);
}

/// Copies from stream A to stalled B, then lets `spoil` do its worst to the source.
fn copy_survives<Kept>(rig: &Rig, spoil: impl FnOnce(&Lane, DeviceBuffer<u32>) -> Kept) {
    let (a, b) = Lane::pair(&rig.pool());
    let (source, mut target) = (a.uploaded(&[1; LEN]), b.zeroed(LEN));
    let stall = rig.stall(&b.stream);
    target.copy_from(.., &source, ..).unwrap();
    let _kept = spoil(&a, source);
    pause();
    drop(stall);
    assert_all(&b.read(&target), 1);
}

fn a_later_write_does_not_overtake_a_copy_between_streams(rig: &Rig) {
    copy_survives(rig, |_, mut source| source.zero(..).map(|()| source).unwrap());
}

fn a_free_does_not_overtake_a_copy_between_streams(rig: &Rig) {
    copy_survives(rig, |a, source| {
        let address = source.device_address();
        drop(source);
        let reused = a.zeroed(LEN);
        assert_eq!(reused.device_address(), address, "its own stream reuses the block at once");
        reused
    });
}

fn a_moved_buffer_follows_its_old_stream_and_is_freed_on_its_new_one(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let mut buffer = a.zeroed(LEN);
    let stall_a = rig.stall(&a.stream);
    increment(rig, &mut buffer);
    buffer.move_to(&b.stream).unwrap();
    assert_eq!(buffer.stream(), &b.stream);
    let early = buffer.to_pinned_in(b.pinned.clone()).unwrap();
    pause();
    drop(stall_a);
    assert_all(&early.wait().unwrap(), 1);

    let stall_b = rig.stall(&b.stream);
    let late = buffer.to_pinned_in(b.pinned.clone()).unwrap();
    drop(buffer);
    b.stream.flush().unwrap();
    let _others: Vec<_> = (0..64).map(|_| a.zeroed(LEN)).collect();
    pause();
    drop(stall_b);
    assert_all(&late.wait().unwrap(), 1);
}

fn waiting_for_a_stream_holds_back_the_gpu_but_not_the_cpu(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let stall = rig.stall(&a.stream);
    b.stream.wait_for(&a.stream).unwrap();
    let marker = b.marker();
    pause();
    assert_eq!(marker.is_finished(), Ok(false));
    drop(stall);
    marker.wait().unwrap();
}

fn flushing_keeps_frees_from_sitting_behind_later_work(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let first = rig.stall(&a.stream);
    drop(a.filled(1));
    a.stream.flush().unwrap();
    let _second = rig.stall(&a.stream);
    assert_eq!(pool.stats(CpuPinned).pending_bytes, 4 * LEN);
    drop(first);
    eventually(|| a.stream.flush().is_ok() && pool.stats(CpuPinned).pending_bytes == 0);
    assert_eq!(a.marker().is_finished(), Ok(false));
}

/// The stall stands for work on A that needs B's: it is lifted only once B has finished.
fn allocating_never_makes_a_stream_wait_for_another(rig: &Rig) {
    let builder = rig.builder().limit(Gpu, 8 * MIB).reclaim_timeout(Duration::from_millis(100));
    let (a, b) = Lane::pair(&builder.build().unwrap());
    let bytes = |lane: &Lane, len| DeviceBuffer::<u8>::zeroed_in(len, lane.device.clone());
    drop(bytes(&a, 4 * MIB).unwrap());
    let stall = rig.stall(&a.stream);
    let a_done = a.marker();

    let fits = bytes(&b, 2 * MIB).unwrap();
    let needs_the_freed_block = bytes(&b, 6 * MIB).unwrap_err();
    assert!(needs_the_freed_block.is_out_of_memory(), "{needs_the_freed_block}");
    b.stream.synchronize().unwrap();
    assert_eq!(a_done.is_finished(), Ok(false));

    drop((stall, fits));
    a_done.wait().unwrap();
    bytes(&b, 6 * MIB).unwrap();
}

fn dropping_the_last_handle_leaves_a_kernel_its_memory(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let witness = a.filled(0).lend(&a.stream).unwrap();
    let last_handle = Lane::on(&rig.pool(), a.stream.clone()).filled(1);

    let stall = rig.stall(&a.stream);
    let values = pointer(last_handle.device_address());
    // SAFETY: both vectors are freed behind this stream's work.
    unsafe {
        rig.increment(&a.stream, values, LEN);
        rig.copy(&a.stream, pointer(witness.device_address()).cast(), values.cast(), 4 * LEN);
    }
    let dropper = thread::spawn(move || drop(last_handle));
    pause();
    assert!(!dropper.is_finished(), "the pool waits before it gives the memory back");
    drop(stall);
    dropper.join().unwrap();
    assert_all(&witness.wait().unwrap(), 2);
}

fn the_per_thread_stream_is_refused(rig: &Rig) {
    // SAFETY: `CU_STREAM_PER_THREAD` is always alive.
    let wrapped = unsafe { rig.pool().stream_from_raw(ptr::without_provenance_mut(2)) };
    assert!(matches!(wrapped, Err(Error::BadStream { reason }) if reason.contains("per-thread")));
}

fn the_default_stream_is_one_stream_on_every_thread(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::on(&pool, pool.default_stream().unwrap());
    let mut buffer = a.zeroed(LEN);
    drop(a.scribble());
    let stall = rig.stall(&a.stream);
    let upload = buffer.upload(.., a.filled(1)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            drop(upload);
            a.scribble()
        });
    });
    drop(stall);
    assert_all(&a.read(&buffer), 1);
}
