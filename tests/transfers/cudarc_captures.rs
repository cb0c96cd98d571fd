//! Captures of cudarc calls that reach pool memory without calling this crate.

use crate::cudarc_setup::Setup;
use crate::joined_streams::assert_with_host_waits;
use crate::lane::*;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use streamalloc::MemoryPlacement::Gpu;

/// Launches a graph on the first stream, and owns that graph.
type Launcher<'a> = Box<dyn Fn() + 'a>;
/// Captures the work that its closure queues on the first stream.
type Capturer = for<'a> fn(&'a Setup, &mut dyn FnMut()) -> Launcher<'a>;

/// cudarc's event tracking would wait for events from outside the capture, which invalidates it.
fn create_setup_without_event_tracking() -> Setup {
    let setup = Setup::new();
    // SAFETY: no slice exists yet, and each slice is used on one stream only.
    unsafe { setup.streams[0].context().disable_event_tracking() };
    setup
}

fn capture_with_pool<'a>(setup: &'a Setup, record: &mut dyn FnMut()) -> Launcher<'a> {
    let stream = &setup.lanes[0].stream;
    let graph = capture(stream, record);
    Box::new(move || graph.launch(stream).unwrap())
}

fn capture_with_cudarc<'a>(setup: &'a Setup, record: &mut dyn FnMut()) -> Launcher<'a> {
    let stream = &setup.streams[0];
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    record();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    Box::new(move || graph.launch().unwrap())
}

fn assert_graph_holds_pool_slice(capturer: Capturer, is_view_made_in_capture: bool) {
    let setup @ Setup { streams: [stream, _], pool, .. } = &create_setup_without_event_tracking();
    let allocator = pool.cudarc_allocator(stream).unwrap();
    let mut slice = allocator.clone_htod(&[1_u32; LEN]).unwrap();
    let launch = if is_view_made_in_capture {
        capturer(setup, &mut || stream.memset_zeros(&mut slice.as_view_mut()).unwrap())
    } else {
        let mut view = slice.as_view_mut();
        capturer(setup, &mut || stream.memset_zeros(&mut view).unwrap())
    };
    launch();
    assert_all(&stream.clone_dtoh(&slice).unwrap(), 0);

    drop(slice);
    stream.synchronize().unwrap();
    let later_slices = [(); 64].map(|()| allocator.clone_htod(&[JUNK; LEN]).unwrap());
    launch();
    for slice in later_slices {
        assert_all(&stream.clone_dtoh(&slice).unwrap(), JUNK);
    }
    drop(launch);
    assert_all_comes_back(pool);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_holds_a_pool_slice_whose_view_is_made_in_the_capture() {
    assert_graph_holds_pool_slice(capture_with_pool, true);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_holds_a_pool_slice_whose_view_is_made_before_the_capture() {
    assert_graph_holds_pool_slice(capture_with_pool, false);
}

#[test]
#[ignore = "needs a GPU"]
fn a_cudarc_graph_holds_a_pool_slice_whose_view_is_made_in_the_capture() {
    assert_graph_holds_pool_slice(capture_with_cudarc, true);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_holds_only_the_pool_slices_that_it_copies() {
    let setup @ Setup { streams: [stream, _], pool, .. } = &create_setup_without_event_tracking();
    let allocator = pool.cudarc_allocator(stream).unwrap();
    let [source, mut target, unused] =
        [(); 3].map(|()| allocator.clone_htod(&[1_u32; LEN]).unwrap());
    let launch = {
        let (source, mut target, _unused) =
            (source.slice(1..), target.slice_mut(1..), unused.as_view());
        capture_with_pool(setup, &mut || stream.memcpy_dtod(&source, &mut target).unwrap())
    };
    let block_bytes = pool.stats(Gpu).live_bytes / 3;
    let held_bytes = [unused, source, target].map(|slice| {
        drop(slice);
        pool.stats(Gpu).graph_held_bytes
    });
    assert_eq!(held_bytes, [0, block_bytes, 2 * block_bytes]);
    drop(launch);
    assert_all_comes_back(pool);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_captured_inside_with_cudarc_slice_holds_the_buffer() {
    let setup @ Setup { streams: [stream, _], lanes: [origin, _], .. } =
        &create_setup_without_event_tracking();
    let (source, mut target) = (origin.uploaded(&[1; LEN]), stream.alloc_zeros(LEN).unwrap());
    let launch = source.with_cudarc_slice(stream, |slice| {
        capture_with_pool(setup, &mut || stream.memcpy_dtod(slice, &mut target).unwrap())
    });
    let launch = launch.unwrap();
    drop(source);
    origin.stream.synchronize().unwrap();
    let _later_buffers = [(); 64].map(|()| origin.uploaded(&[JUNK; LEN]));
    launch();
    assert_all(&stream.clone_dtoh(&target).unwrap(), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn with_host_waits_for_a_launch_after_a_stream_joins_through_cudarc() {
    let Setup { streams, lanes: [origin, fork], pool, rig, .. } = &Setup::new();
    let (buffer, host, external) = (fork.uploaded(&[7; LEN]), fork.filled(0), Lane::new(pool));
    let mut graph = capture(&origin.stream, || {
        streams[1].join(&streams[0]).unwrap();
        let download = buffer.download(.., host).unwrap();
        streams[0].join(&streams[1]).unwrap();
        download
    });
    for launch_stream in [&origin.stream, &external.stream] {
        assert_with_host_waits(rig, &mut graph, launch_stream, 7);
    }
}
