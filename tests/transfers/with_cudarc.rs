//! cudarc's streams, copies, launches and graphs, on our buffers.

use crate::cudarc_setup::Setup;
use crate::lane::*;
use cudarc::driver::{CudaContext, DevicePtr, LaunchConfig, PushKernelArg, sys};
use cudarc::driver::{DriverError, HostSlice};
use std::sync::Arc;
use std::thread;
use streamalloc::{DeviceBuffer, Error, MemoryPlacement::Gpu, OrderedLaunch};

/// Runs `action` with `stream` stalled, and lifts the stall a moment later from another thread.
fn while_stalled(setup: &Setup, stream: &streamalloc::Stream, action: impl FnOnce()) {
    let stall = setup.rig.stall(stream);
    let lifter = thread::spawn(move || {
        pause();
        drop(stall);
    });
    action();
    lifter.join().unwrap();
}

/// Runs `action` during a global capture on a new stream: once on the capturing thread, and once
/// on another. Each is a new thread, so that it starts in the default capture mode.
fn during_captures(setup: &Setup, action: impl Fn() + Sync) {
    let on_new_thread = |work: &(dyn Fn() + Sync)| thread::scope(|scope| _ = scope.spawn(work));
    for elsewhere in [false, true] {
        on_new_thread(&|| {
            let lane = Lane::new(&setup.pool);
            let mut counter = lane.zeroed(LEN);
            setup.rig.begin_capture(&lane.stream);
            increment(&setup.rig, &mut counter);
            if elsewhere {
                on_new_thread(&action)
            } else {
                action()
            }
            setup.rig.end_capture(&lane.stream).launch(&lane.stream);
            assert_all(&lane.read(&counter), 1);
            assert_eq!(setup.streams[0].context().check_err(), Ok(()));
        });
    }
}

macro_rules! triple {
    ($setup:expr, $values:expr) => {{
        let mut launch = $setup.streams[0].ordered_launch(&$setup.multiply);
        launch.arg($values).arg(&(LEN as u32)).arg(&3_u32);
        // SAFETY: these are the kernel's arguments.
        unsafe { launch.launch(LaunchConfig::for_num_elems(LEN as u32)) }.unwrap();
    }};
}

#[test]
#[ignore = "needs a GPU"]
fn launches_take_device_buffers_and_lent_vectors() {
    let setup @ Setup { lanes: [a, _], .. } = &Setup::new();
    let (mut buffer, mut lent) = (a.uploaded(&[1; LEN]), a.filled(2).lend(&a.stream).unwrap());
    triple!(setup, &mut buffer);
    triple!(setup, &buffer);
    triple!(setup, &mut lent);
    triple!(setup, &lent);
    assert_all(&a.read(&buffer), 9);
    assert_all(&lent.wait().unwrap(), 18);
}

#[test]
#[ignore = "needs a GPU"]
fn safe_copies_wait_for_a_pinned_vector() {
    let setup @ Setup { lanes: [a, _], streams: [theirs, _], .. } = &Setup::new();
    let (mut buffer, mut host) = (a.zeroed(LEN), a.filled(1));
    while_stalled(setup, &a.stream, || {
        theirs.memcpy_htod(&host, &mut buffer).unwrap();
        host.fill(JUNK);
    });
    while_stalled(setup, &a.stream, || {
        theirs.memcpy_dtoh(&buffer, &mut host).unwrap();
        assert_all(&host, 1);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn copies_on_the_buffers_own_stream_do_not_wait() {
    let Setup { lanes: [a, _], streams: [theirs, _], rig, .. } = &Setup::new();
    let (source, mut target) = (a.uploaded(&[1; LEN]), a.zeroed(LEN));
    let stall = rig.stall(&a.stream);
    theirs.memcpy_dtod(&source, &mut target).unwrap();
    assert_eq!(a.marker().is_finished(), Ok(false));
    drop(stall);
    assert_all(&a.read(&target), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn copies_on_another_stream_are_ordered_both_ways() {
    let setup @ Setup { lanes: [a, _], streams: [theirs, _], pool, rig, .. } = &Setup::new();
    // Not adopted from cudarc, so cudarc has to be told the context some other way.
    let b = Lane::new(pool);
    let (mut source, mut target) = (b.zeroed(LEN), a.zeroed(LEN));
    while_stalled(setup, &b.stream, || {
        increment(rig, &mut source);
        theirs.memcpy_dtod(&source, &mut target).unwrap();
    });
    assert_all(&a.read(&target), 1);

    increment(rig, &mut source);
    while_stalled(setup, &a.stream, || {
        theirs.memcpy_dtod(&source, &mut target).unwrap();
        source.zero(..).unwrap();
    });
    assert_all(&a.read(&target), 2);
}

#[test]
#[ignore = "needs a GPU"]
fn an_upload_from_a_pinned_vector_is_awaited_during_another_streams_capture() {
    let setup @ Setup { lanes: [a, _], streams: [theirs, _], .. } = &Setup::new();
    during_captures(setup, || {
        let (mut buffer, mut host) = (a.zeroed(LEN), a.filled(1));
        while_stalled(setup, &a.stream, || {
            theirs.memcpy_htod(&host, &mut buffer).unwrap();
            host.fill(JUNK);
        });
        assert_all(&a.read(&buffer), 1);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_download_to_a_pinned_vector_is_awaited_during_another_streams_capture() {
    let setup @ Setup { lanes: [a, _], streams: [theirs, _], .. } = &Setup::new();
    during_captures(setup, || {
        let (buffer, mut host) = (a.uploaded(&[1; LEN]), a.filled(JUNK));
        while_stalled(setup, &a.stream, || {
            theirs.memcpy_dtoh(&buffer, &mut host).unwrap();
            assert_all(&host, 1);
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_on_another_stream_is_awaited_during_a_third_streams_capture() {
    let setup @ Setup { lanes: [a, _], streams: [theirs, _], pool, .. } = &Setup::new();
    let b = Lane::new(pool);
    during_captures(setup, || {
        let (mut source, mut target) = (b.uploaded(&[1; LEN]), a.zeroed(LEN));
        while_stalled(setup, &a.stream, || {
            theirs.memcpy_dtod(&source, &mut target).unwrap();
            source.zero(..).unwrap();
        });
        assert_all(&a.read(&target), 1);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_error_stored_in_cudarcs_context_does_not_skip_the_wait() {
    let setup @ Setup { lanes: [a, _], streams: [theirs, _], pool, .. } = &Setup::new();
    let (host, buffer) = (a.filled(1), Lane::new(pool).zeroed(LEN));
    let stored = Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE));
    // SAFETY: the slice is not used.
    let guards = [unsafe { host.stream_synced_slice(theirs) }.1, buffer.device_ptr(theirs).1];
    for guard in guards {
        while_stalled(setup, &a.stream, || {
            let marker = a.marker();
            theirs.context().record_err(stored);
            drop(guard);
            assert_eq!(marker.is_finished(), Ok(true));
        });
        assert_eq!(theirs.context().check_err(), stored);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_on_another_stream_holds_the_buffer_that_it_copies() {
    let Setup { lanes: [a, _], streams: [theirs, _], pool, rig, .. } = &Setup::new();
    let b = Lane::new(pool);
    let (source, mut target) = (b.uploaded(&[1; LEN]), a.zeroed(LEN));
    rig.begin_capture(&a.stream);
    theirs.memcpy_dtod(&source, &mut target).unwrap();
    let graph = rig.end_capture(&a.stream);
    drop(source);
    assert_eq!(pool.stats(Gpu).graph_held_bytes, 4 * LEN);
    let _junk = b.uploaded(&[JUNK; LEN]);
    b.stream.synchronize().unwrap();
    graph.launch(&a.stream);
    assert_all(&a.read(&target), 1);
    drop(graph);
    eventually(|| pool.stats(Gpu).graph_held_bytes == 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_in_a_capture_gives_another_stream_no_address() {
    let Setup { streams: [theirs, _], pool, rig, .. } = &Setup::new();
    let b = Lane::new(pool);
    let mut buffer = b.zeroed(LEN);
    rig.begin_capture(&b.stream);
    assert_eq!(buffer.device_ptr(theirs).0, 0);
    increment(rig, &mut buffer);
    rig.end_capture(&b.stream).launch(&b.stream);
    assert_all(&b.read(&buffer), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_begun_through_cudarc_holds_its_buffers() {
    let setup @ Setup { lanes: [a, _], streams: [theirs, _], .. } = &Setup::new();
    let mut result = a.zeroed(LEN);
    triple!(setup, &mut result);
    theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let (mut scratch, _) = DeviceBuffer::from_pinned_in(a.filled(2), a.device.clone()).unwrap();
    triple!(setup, &mut scratch);
    result.copy_from(.., &scratch, ..).unwrap();
    drop(scratch);
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = theirs.end_capture(flags).unwrap().unwrap();
    let _junk = a.scribble();
    graph.launch().unwrap();
    assert_all(&a.read(&result), 6);
}

#[test]
#[ignore = "needs a GPU"]
fn buffers_in_a_captured_cudarc_copy_are_held_for_the_graph() {
    let Setup { lanes: [a, _], streams: [theirs, _], pool, rig, .. } = &Setup::new();
    let (source, mut target) = (a.zeroed(LEN), a.zeroed(LEN));
    rig.begin_capture(&a.stream);
    theirs.memcpy_dtod(&source, &mut target).unwrap();
    let graph = rig.end_capture(&a.stream);
    drop((source, target));
    assert_eq!(pool.stats(Gpu).graph_held_bytes, 2 * 4 * LEN);
    let others: Vec<_> = (0..64).map(|n| a.uploaded(&[n; LEN])).collect();
    graph.launch(&a.stream);
    others.iter().zip(0..).for_each(|(other, n)| assert_all(&a.read(other), n));
    drop(graph);
    eventually(|| pool.stats(Gpu).graph_held_bytes == 0);
}

#[test]
#[ignore = "needs a GPU"]
fn an_adopted_stream_lives_as_long_as_its_buffers() {
    let Setup { streams: [theirs, _], pool, .. } = &Setup::new();
    let short_lived = theirs.context().new_stream().unwrap();
    let watch = Arc::downgrade(&short_lived);
    let buffer = Lane::on(pool, pool.stream_from_cudarc(&short_lived).unwrap()).zeroed(LEN);
    drop(short_lived);
    assert_eq!(watch.strong_count(), 1);
    drop(buffer);
    assert_eq!(watch.strong_count(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn per_thread_streams_and_other_contexts_are_refused() {
    let Setup { streams: [theirs, _], pool, .. } = &Setup::new();
    let other_context = CudaContext::new_non_primary(0, 0).unwrap();
    for stream in [theirs.context().per_thread_stream(), other_context.new_stream().unwrap()] {
        assert!(matches!(pool.stream_from_cudarc(&stream), Err(Error::BadStream { .. })));
    }
    let default = other_context.default_stream();
    assert!(matches!(pool.stream_from_cudarc(&default), Err(Error::BadStream { .. })));
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_is_ordered_with_a_buffer_that_cudarc_copied_from_outside_the_capture() {
    let Setup { lanes: [a, _], streams: [theirs, _], pool, rig, .. } = &Setup::new();
    let b = Lane::new(pool);
    let (mut source, mut target) = (b.zeroed(LEN), a.zeroed(LEN));
    // SAFETY: its only capture is the crate's.
    unsafe { a.stream.assume_announced_captures() };
    let graph = capture(&a.stream, || theirs.memcpy_dtod(&source, &mut target).unwrap());
    let stall = rig.stall(&b.stream);
    increment(rig, &mut source);
    graph.launch(&a.stream).unwrap();
    pause();
    drop(stall);
    assert_all(&a.read(&target), 1);
}
