//! Frees skip their fence for as long as their stream's work cannot be using them, and no longer.

use crate::lane::*;
use crate::support::Rig;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::sim::Simulator;
use streamalloc::{Error, MemoryPool, PinnedVec, StreamOrderedAllocator};

on_simulator_and_gpu!(
    blocks_are_reused_at_once,
    a_block_of_another_stream_is_reused_at_once,
    every_way_for_other_work_to_reach_a_stream_brings_the_fence_back,
    the_crates_own_copies_hold_back_only_what_was_lent_to_them,
    the_first_upload_keeps_its_dropped_buffer,
    debug_mode_still_delays_reuse,
);

fn blocks_are_reused_at_once(rig: &Rig) {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    // None of these gives `a` any work.
    a.stream.synchronize().unwrap();
    a.stream.flush().unwrap();
    b.stream.wait_for(&a.stream).unwrap();
    drop(b.zeroed(LEN).upload(.., a.filled(1)).unwrap().wait().unwrap());

    for len in [1, LEN, MIB] {
        let zeroed = || PinnedVec::<u32>::zeroed_in(len, a.pinned.clone());
        let address = zeroed().device_address();
        let mut again = zeroed();
        assert_eq!(again.device_address(), address);
        again.truncate(len / 3);
        again.shrink_to_fit();
        assert_eq!(pool.stats(CpuPinned).pending_bytes, 0);
    }
}

fn a_block_of_another_stream_is_reused_at_once(rig: &Rig) {
    let pool = rig.pool();
    let (busy, unused) = Lane::pair(&pool);
    let _stall = rig.stall(&busy.stream);
    let vec = busy.filled(1);
    let address = vec.device_address();
    drop(vec.lend(&unused.stream).unwrap());
    assert_eq!(busy.filled(2).device_address(), address);
}

/// What dropping a vector of `a`'s adds to the pending bytes after `queue_work`.
fn pending_after(rig: &Rig, queue_work: fn(&Lane, &Lane), end: fn(PinnedVec<u32>, &Lane)) -> usize {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    let vec = a.filled(1);
    queue_work(&a, &b);
    let pending = pool.stats(CpuPinned).pending_bytes;
    end(vec, &a);
    pool.stats(CpuPinned).pending_bytes - pending
}

fn every_way_for_other_work_to_reach_a_stream_brings_the_fence_back(rig: &Rig) {
    let ways: [fn(&Lane, &Lane); 3] = [
        |a, _| _ = a.stream.as_raw(),
        |a, b| _ = (b.stream.as_raw(), a.stream.wait_for(&b.stream).unwrap()),
        |a, b| {
            let between = Lane::new(a.pinned.underlying_allocator().pool());
            b.stream.as_raw();
            between.stream.wait_for(&b.stream).unwrap();
            between.zeroed(LEN).move_to(&a.stream).unwrap();
        },
    ];
    for (way, queue_work) in ways.into_iter().enumerate() {
        assert_eq!(pending_after(rig, queue_work, |vec, _| drop(vec)), 4 * LEN, "way {way}");
    }
}

fn the_crates_own_copies_hold_back_only_what_was_lent_to_them(rig: &Rig) {
    let ways: [fn(&Lane, &Lane); 4] = [
        |a, b| a.stream.wait_for(&b.stream).unwrap(),
        |a, _| drop(a.zeroed(LEN)),
        |a, _| drop(a.uploaded(&[1])),
        |a, b| b.zeroed(LEN).move_to(&a.stream).unwrap(),
    ];
    for (way, queue_work) in ways.into_iter().enumerate() {
        assert_eq!(pending_after(rig, queue_work, |vec, _| drop(vec)), 0, "way {way}");
        let lend = |vec: PinnedVec<u32>, a: &Lane| drop(vec.lend(&a.stream).unwrap());
        assert_eq!(pending_after(rig, queue_work, lend), 4 * LEN, "way {way}");
    }
}

/// Only this crate ever has the uploading stream's handle.
fn the_first_upload_keeps_its_dropped_buffer(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let host = a.filled(1);
    let stall = rig.stall(&b.stream);
    a.stream.wait_for(&b.stream).unwrap();
    let mut buffer = a.zeroed(LEN);
    drop(buffer.upload(.., host).unwrap());
    drop((a.scribble(), stall));
    assert_all(&a.read(&buffer), 1);
}

fn debug_mode_still_delays_reuse(rig: &Rig) {
    let a = Lane::new(&rig.builder().debug(true).build().unwrap());
    let address = a.filled(1).device_address();
    assert_ne!(a.filled(1).device_address(), address);
}

#[test]
fn an_unused_stream_of_another_device_frees_nothing() {
    let pool = || MemoryPool::builder().simulator(&Simulator::new()).build().unwrap();
    let (ours, foreign) = (pool(), pool().create_stream().unwrap());
    let (stream, layout) = (ours.create_stream().unwrap(), std::alloc::Layout::new::<u64>());
    let block = ours.pinned().allocate(layout, &stream).unwrap();
    // SAFETY: the block is live and unused, and stays live after an error.
    let free_on = |stream| unsafe { ours.pinned().deallocate(block, layout, stream) };
    assert!(matches!(free_on(&foreign), Err(Error::BadStream { .. })));
    assert_eq!(free_on(&stream), Ok(()));
    assert!(matches!(free_on(&stream), Err(Error::DoubleFree { .. })));
}
