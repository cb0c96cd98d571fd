//! The calls that take a CUDA stream.

use super::{BLOCK, Bench};
use crate::MemoryPlacement::Gpu;
use crate::capi::blocks::*;
use crate::capi::boundary::guard;
use crate::driver::RawStream;
use crate::sim::Simulator;
use crate::{ErrorCode, ErrorLog, Result};
use std::ffi::c_void;
use std::ptr::{NonNull, without_provenance_mut};

const GPU: u32 = Gpu as u32;

impl Bench {
    fn allocate(&self, stream: *mut c_void) -> Option<NonNull<u8>> {
        let pool = Some(&self.pool);
        // SAFETY: the tests pass live streams.
        unsafe { streamalloc_allocate_async(pool, BLOCK as u64, 0, GPU, 0, stream, None) }
    }

    fn free(&self, block: NonNull<u8>, stream: *mut c_void) -> bool {
        let block = block.as_ptr().cast();
        // SAFETY: the tests pass live streams, and their own blocks.
        unsafe { streamalloc_deallocate_async(Some(&self.pool), block, GPU, stream, None) }
    }
}

#[test]
fn a_free_waits_for_the_work_of_a_stream_destroyed_right_after() {
    let bench = Bench::new();
    let (other, doomed) = (bench.foreign_stream(), bench.foreign_stream());
    let [block, _] = [(); 2].map(|()| bench.allocate(doomed.handle()).unwrap());
    let stall = doomed.drive(Simulator::stall);
    assert!(bench.free(block, doomed.handle()));
    drop(doomed);
    assert_eq!(bench.allocate(other.handle()), None);
    drop(stall);
    assert_eq!(bench.allocate(other.handle()), Some(block));
}

#[test]
fn a_free_does_not_wait_for_other_streams() {
    let bench = Bench::new();
    let (busy, idle) = (bench.foreign_stream(), bench.foreign_stream());
    let _stall = busy.drive(Simulator::stall);
    let events_after = |rounds| {
        for _ in 0..rounds {
            assert!(bench.free(bench.allocate(idle.handle()).unwrap(), idle.handle()));
        }
        bench.gpu.calls("create_event")
    };
    assert_eq!(events_after(4), events_after(100), "events are reused");
}

#[test]
fn a_stream_with_the_handle_of_a_destroyed_one_does_not_take_over_its_fences() {
    let bench = Bench::new();
    let doomed = bench.foreign_stream();
    let (block, handle) = (bench.allocate(doomed.handle()).unwrap(), doomed.handle());
    let stall = doomed.drive(Simulator::stall);
    assert!(bench.free(block, handle));
    drop(doomed);
    let heir = bench.foreign_stream();
    assert_eq!(heir.handle(), handle);
    for _ in 0..20 {
        let other = bench.allocate(handle).unwrap();
        assert!(other != block && bench.free(other, handle));
    }
    drop(stall);
    assert!([(); 2].map(|()| bench.allocate(handle)).contains(&Some(block)));
}

#[test]
fn frees_on_many_busy_streams_each_wait_for_their_own() {
    let bench = Bench::new();
    let (pool, idle) = (Some(&bench.pool), bench.foreign_stream());
    // SAFETY: the stream is alive.
    let small = || unsafe {
        streamalloc_allocate_async(pool, BLOCK as u64 / 16, 0, GPU, 0, idle.handle(), None)
    };
    let blocks: Vec<_> = std::iter::from_fn(small).collect();
    let stall_and_free = |&block: &NonNull<u8>| {
        let busy = bench.foreign_stream();
        let stall = busy.drive(Simulator::stall);
        assert!(bench.free(block, busy.handle()));
        (block, stall)
    };
    let stalled: Vec<_> = blocks.iter().map(stall_and_free).collect();
    assert_eq!((stalled.len(), small()), (32, None));
    for (block, stall) in stalled.into_iter().rev() {
        drop(stall);
        assert_eq!(small(), Some(block));
    }
}

#[test]
fn allocating_leaves_a_capture_intact_though_a_device_fence_would_find_room() {
    let bench = Bench::new();
    let stream = bench.foreign_stream();
    let pool = Some(&bench.pool);
    let failures = [(); 2].map(|()| bench.gpu.fail_next("record_device", 999));
    // SAFETY: the block is ours. It is left without a fence.
    unsafe {
        let small = streamalloc_allocate(pool, 256, 0, GPU, 0, None).unwrap();
        assert!(streamalloc_deallocate(pool, small.as_ptr().cast(), GPU, None));
    }
    assert!(failures.iter().all(|failure| failure.happened()));
    stream.drive(Simulator::begin_capture);
    assert!(bench.allocate(stream.handle()).is_some());
    assert_eq!(bench.allocate(stream.handle()), None);
    drop(stream.drive(Simulator::end_capture));
    assert!(bench.allocate(stream.handle()).is_some());
}

#[test]
fn a_block_freed_in_a_capture_is_held_until_the_graph_goes() {
    let bench = Bench::new();
    let stream = bench.foreign_stream();
    stream.drive(Simulator::begin_capture);
    let [block, _] = [(); 2].map(|()| bench.allocate(stream.handle()).unwrap());
    assert!(bench.free(block, stream.handle()));
    let graph = stream.drive(Simulator::end_capture);
    assert_eq!(bench.pool.stats(Gpu).graph_held_bytes, BLOCK);
    assert_eq!(bench.allocate(stream.handle()), None);
    drop(graph);
    assert_eq!(bench.allocate(stream.handle()), Some(block));
}

#[test]
fn allocating_in_captures_leaves_nothing_behind() {
    let bench = Bench::new();
    let stream = bench.foreign_stream();
    let events_after = |rounds| {
        for _ in 0..rounds {
            stream.drive(Simulator::begin_capture);
            let block = bench.allocate(stream.handle()).unwrap();
            drop(stream.drive(Simulator::end_capture));
            assert!(bench.free(block, stream.handle()));
        }
        bench.gpu.outstanding().events
    };
    assert_eq!(events_after(20), events_after(100));
}

#[test]
fn a_free_on_the_per_thread_stream_covers_the_whole_device() {
    let bench = Bench::new();
    let (busy, per_thread) =
        (bench.foreign_stream(), without_provenance_mut(RawStream::PER_THREAD.0));
    let [block, _] = [(); 2].map(|()| bench.allocate(per_thread).unwrap());
    let stall = busy.drive(Simulator::stall);
    assert!(bench.free(block, per_thread));
    assert_eq!(bench.allocate(per_thread), None);
    drop(stall);
    assert_eq!(bench.allocate(per_thread), Some(block));
}

#[test]
fn a_refused_free_leaves_the_block_live() {
    let bench = Bench::new();
    let stream = bench.foreign_stream();
    let block = bench.allocate(stream.handle()).unwrap();
    let failure = bench.gpu.fail_next("check_stream", 400);
    assert!(!bench.free(block, stream.handle()));
    assert!(failure.happened());
    assert_eq!((bench.log.len(), bench.pool.stats(Gpu).live_blocks), (1, 1));
    assert!(bench.free(block, stream.handle()));
}

#[test]
fn an_attached_stream_reuses_at_once_and_is_fenced_when_detached() {
    let bench = Bench::new();
    let (other, doomed) = (bench.foreign_stream(), bench.foreign_stream());
    let stall = doomed.drive(Simulator::stall);
    // SAFETY: the stream outlives its attachment, and the blocks are ours.
    unsafe {
        let attached = streamalloc_stream_attach(Some(&bench.pool), doomed.handle());
        for _ in 0..3 {
            let on = attached.as_deref();
            let block = streamalloc_allocate_on(on, 2 * BLOCK as u64, 0, GPU, 0, None).unwrap();
            assert!(streamalloc_deallocate_on(on, block.as_ptr().cast(), GPU, None));
        }
        assert!(streamalloc_stream_detach(attached));
    }
    drop(doomed);
    assert_eq!(bench.allocate(other.handle()), None);
    drop(stall);
    assert!(bench.allocate(other.handle()).is_some());
}

#[test]
fn an_announced_stream_asks_about_captures_only_while_one_is_announced() {
    let bench = Bench::new();
    let stream = bench.foreign_stream();
    // SAFETY: the stream outlives its attachment, its capture is announced, and the blocks are ours.
    unsafe {
        let attached = streamalloc_stream_attach_announced(Some(&bench.pool), stream.handle());
        let on = attached.as_deref();
        let take_and_free = || {
            let block = streamalloc_allocate_on(on, BLOCK as u64, 0, GPU, 0, None).unwrap();
            assert!(streamalloc_deallocate_on(on, block.as_ptr().cast(), GPU, None));
        };
        let checks_in_use = || {
            take_and_free();
            let before = bench.gpu.calls("capture");
            (0..10).for_each(|_| take_and_free());
            bench.gpu.calls("capture") - before
        };
        assert_eq!(checks_in_use(), 0);
        assert!(!streamalloc_stream_end_announcement(on));
        assert!(
            streamalloc_stream_announce_capture(on) && !streamalloc_stream_announce_capture(on)
        );
        stream.drive(Simulator::begin_capture);
        assert!(checks_in_use() > 0);
        let graph = stream.drive(Simulator::end_capture);
        assert!(streamalloc_stream_end_announcement(on));
        assert_eq!(bench.pool.stats(Gpu).graph_held_bytes, BLOCK);
        assert_eq!(checks_in_use(), 0);
        drop(graph);
        assert!(streamalloc_stream_detach(attached));
    }
}

#[test]
fn a_panic_becomes_an_internal_error() {
    let log = ErrorLog::with_capacity(1);
    assert_eq!(guard(&log, || -> Result<()> { panic!("planted") }), None);
    assert_eq!(log.get(0).unwrap().code(), ErrorCode::InternalError);
}
