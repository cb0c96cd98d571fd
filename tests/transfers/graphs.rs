//! The crate's own captures and launches, and streams that need no check for captures.

use crate::lane::*;
use crate::support::Rig;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::sim::Simulator;
use streamalloc::{DeviceBuffer, Error, Graph, GraphGroup, Result, Transfer};
use streamalloc::{LogRecorder, MemoryPool, MemoryUsage, SafeMemAllocator};

on_simulator_and_gpu!(
    inputs_and_outputs_change_between_launches,
    a_launch_on_another_stream_is_ordered_with_its_buffers,
    a_moved_buffer_stays_ordered_with_its_graph,
    a_graph_keeps_a_buffer_that_only_a_kernel_used,
    a_graph_dropped_while_it_runs_keeps_its_memory,
    a_groups_launches_run_one_after_another,
    a_group_refuses_device_memory_that_outlives_its_capture,
    a_group_stops_once_device_memory_has_escaped_from_it,
    an_error_or_a_panic_leaves_the_streams_usable,
    what_would_race_with_a_launch_is_refused,
    a_capture_that_outlasts_its_announcement_is_still_seen,
);

type Ports = (Transfer<u32>, Transfer<u32>);

/// Uploads, adds 1 in scratch memory, and downloads.
fn add_one(rig: &Rig, a: &Lane) -> Result<Ports> {
    let (mut scratch, input) = DeviceBuffer::from_pinned_in(a.filled(0), a.device.clone())?;
    increment(rig, &mut scratch);
    Ok((input, scratch.to_pinned_in(a.pinned.clone())?))
}

fn incrementing(rig: &Rig, buffer: &mut DeviceBuffer<u32>) -> Graph {
    capture(&buffer.stream().clone(), || increment(rig, buffer))
}

fn inputs_and_outputs_change_between_launches(rig: &Rig) {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    let mut graph = a.stream.capture(|| add_one(rig, &a)).unwrap();
    for (value, on) in [(10, &a), (20, &b), (30, &a)] {
        graph.kept_mut().0.with_host(|input| input.fill(value)).unwrap();
        graph.launch(&on.stream).unwrap();
        drop((a.scribble(), b.scribble()));
        graph.kept_mut().1.with_host(|output| assert_all(output, value + 1)).unwrap();
    }
    drop(graph);
    assert_all_comes_back(&pool);
}

/// Launches on a stalled stream, between an upload and a download on the buffer's own.
fn assert_ordered(rig: &Rig, graph: &Graph, buffer: &mut DeviceBuffer<u32>, lanes: [&Lane; 2]) {
    let [owner, launcher] = lanes;
    for stalled in lanes {
        let (input, output) = (owner.filled(5), owner.filled(0));
        let stall = rig.stall(&stalled.stream);
        drop(buffer.upload(.., input).unwrap());
        graph.launch(&launcher.stream).unwrap();
        let download = buffer.download(.., output).unwrap();
        pause();
        assert_eq!(download.is_finished(), Ok(false));
        drop(stall);
        assert_all(&download.wait().unwrap(), 6);
    }
}

fn a_launch_on_another_stream_is_ordered_with_its_buffers(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let mut buffer = a.zeroed(LEN);
    let graph = incrementing(rig, &mut buffer);
    assert_ordered(rig, &graph, &mut buffer, [&a, &b]);
}

fn a_moved_buffer_stays_ordered_with_its_graph(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let mut buffer = a.zeroed(LEN);
    let graph = incrementing(rig, &mut buffer);
    buffer.move_to(&b.stream).unwrap();
    assert_ordered(rig, &graph, &mut buffer, [&b, &a]);
}

fn a_graph_keeps_a_buffer_that_only_a_kernel_used(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let graph = incrementing(rig, &mut a.zeroed(LEN));
    pool.trim().unwrap();
    let others: Vec<_> = (0..64).map(|_| a.uploaded(&[JUNK; LEN])).collect();
    graph.launch(&a.stream).unwrap();
    others.iter().for_each(|other| assert_all(&a.read(other), JUNK));
    drop((graph, others));
    assert_all_comes_back(&pool);
}

fn a_graph_dropped_while_it_runs_keeps_its_memory(rig: &Rig) {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    let graph = a.stream.capture(|| add_one(rig, &a)).unwrap();
    let stall = rig.stall(&a.stream);
    graph.launch(&a.stream).unwrap();
    drop(graph);
    assert_eq!([Gpu, CpuPinned].map(|p| pool.stats(p).graph_held_bytes), [4 * LEN, 8 * LEN]);
    let hosts = b.scribble();
    drop(stall);
    a.stream.synchronize().unwrap();
    hosts.into_iter().for_each(|host| assert_all(&host, JUNK));
    assert_all_comes_back(&pool);
}

fn a_groups_launches_run_one_after_another(rig: &Rig) {
    let pool = rig.pool();
    let ((a, b), group) = (Lane::pair(&pool), GraphGroup::new());
    let mut graphs = [&a, &b].map(|on| group.capture(&on.stream, || add_one(rig, on)).unwrap());
    let held = pool.stats(Gpu).graph_held_bytes;
    assert_eq!(held, 2 * MIB);
    for (graph, value) in graphs.iter_mut().zip([10, 20]) {
        graph.kept_mut().0.with_host(|input| input.fill(value)).unwrap();
    }
    let stall = rig.stall(&a.stream);
    graphs[0].launch(&a.stream).unwrap();
    graphs[1].launch(&b.stream).unwrap();
    let marker = b.marker();
    pause();
    assert_eq!(marker.is_finished(), Ok(false));
    drop(stall);
    for (graph, value) in graphs.iter_mut().zip([11, 21]) {
        graph.kept_mut().1.with_host(|output| assert_all(output, value)).unwrap();
    }
    let [first, second] = graphs;
    drop(first);
    assert_eq!(pool.stats(Gpu).graph_held_bytes, held);
    drop((second, marker));
    assert_all_comes_back(&pool);
}

fn a_group_refuses_device_memory_that_outlives_its_capture(rig: &Rig) {
    let pool = rig.pool();
    let (a, output) = (Lane::new(&pool), |a: &Lane| Result::<_>::Ok(a.zeroed(LEN)));
    let group = GraphGroup::new();
    for _ in 0..2 {
        let error = group.capture(&a.stream, || output(&a)).unwrap_err();
        assert!(error.to_string().contains("before the capture"), "{error}");
    }
    let alone = a.stream.capture(|| output(&a)).unwrap();
    alone.launch(&a.stream).unwrap();
    assert_all(&a.read(alone.kept()), 0);
    drop(alone);
    assert_all_comes_back(&pool);
}

fn an_error_or_a_panic_leaves_the_streams_usable(rig: &Rig) {
    let pool = rig.pool();
    let ((a, b), group) = (Lane::pair(&pool), GraphGroup::new());
    let given_up = Error::InvalidArgument { reason: "given up" };
    for panics in [false, true] {
        let work = || {
            b.stream.wait_for(&a.stream)?;
            let _ports = (add_one(rig, &a)?, add_one(rig, &b)?);
            assert!(!panics, "given up");
            Err::<(), _>(given_up)
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| group.capture(&a.stream, work).err()));
        assert_eq!(outcome.ok(), (!panics).then_some(Some(given_up)));
        for lane in [&a, &b] {
            assert_all(&lane.read(&lane.uploaded(&[3; LEN])), 3);
        }
        assert_all_comes_back(&pool);
    }
    group.capture(&b.stream, || add_one(rig, &b)).unwrap().launch(&a.stream).unwrap();
}

fn what_would_race_with_a_launch_is_refused(rig: &Rig) {
    let pool = rig.pool();
    let ((a, b), mut ports) = (Lane::pair(&pool), None);
    let graph = a.stream.capture(|| add_one(rig, &a).map(|made| ports = Some(made))).unwrap();
    let refused = ports.unwrap().0.with_host(|_| graph.launch(&b.stream)).unwrap();
    assert!(matches!(refused, Err(Error::InvalidArgument { .. })));
    let nothing = || Result::<_>::Ok(());
    let outer = a.stream.capture(|| {
        assert!(matches!(graph.launch(&b.stream), Err(Error::Capturing { .. })));
        assert!(matches!(a.stream.capture(nothing), Err(Error::Capturing { .. })));
        nothing()
    });
    outer.unwrap().launch(&a.stream).unwrap();
    let default = pool.default_stream().unwrap();
    assert!(matches!(default.capture(nothing), Err(Error::BadStream { .. })));
    assert!(matches!(a.marker().with_host(|_| ()), Err(Error::InvalidArgument { .. })));
}

fn a_capture_that_outlasts_its_announcement_is_still_seen(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let announcement = a.stream.announce_capture().unwrap();
    rig.begin_announced_capture(&a.stream);
    drop(announcement);
    drop(a.zeroed(LEN));
    let _graph = rig.end_capture(&a.stream);
    assert_eq!(pool.stats(Gpu).graph_held_bytes, 4 * LEN);
}

#[test]
fn a_stream_whose_captures_are_ours_never_asks_the_driver() {
    let simulator = Simulator::new();
    let rig = Rig::Simulator(simulator.clone());
    let (a, b) = Lane::pair(&rig.pool());
    let checks_in_use = || {
        let before = simulator.calls("capture");
        drop([&a, &b].map(|lane| add_one(&rig, lane).unwrap()));
        simulator.calls("capture") - before
    };
    assert_eq!(checks_in_use(), 0);
    let graph = a.stream.capture(|| b.stream.wait_for(&a.stream).and_then(|()| add_one(&rig, &b)));
    graph.unwrap().launch(&a.stream).unwrap();
    assert_eq!(checks_in_use(), 0);
    a.stream.as_raw();
    assert!(checks_in_use() > 0);
}

#[test]
fn any_one_driver_call_of_a_capture_and_its_launches_may_fail() {
    let survives = |nth| {
        let simulator = Simulator::new();
        let rig = Rig::Simulator(simulator.clone());
        let pool = rig.pool();
        let ((a, b), group) = (Lane::pair(&pool), GraphGroup::new());
        let (input, output, start) = (a.filled(4), a.filled(0), simulator.total_calls());
        simulator.fail_call(nth, 999);
        let work = || {
            let (mut scratch, _) = DeviceBuffer::from_pinned_in(input, a.device.clone())?;
            increment(&rig, &mut scratch);
            Result::<_>::Ok(scratch.download(.., output)?)
        };
        let outcome = group.capture(&a.stream, work).and_then(|mut graph| {
            graph.launch(&b.stream)?;
            graph.kept_mut().with_host(|output| assert_all(output, 5))
        });
        let has_failed = simulator.total_calls() >= start + nth;
        simulator.fail_call(0, 0);
        assert!(has_failed || outcome.is_ok());
        assert_all(&a.read(&a.uploaded(&[3; LEN])), 3);
        assert_all_comes_back(&pool);
        assert_eq!(simulator.misuses(), [""; 0]);
        has_failed
    };
    assert!((1..).take_while(|&nth| survives(nth)).count() > 20);
}

fn a_group_stops_once_device_memory_has_escaped_from_it(rig: &Rig) {
    let (a, group, mut cache) = (Lane::new(&rig.pool()), GraphGroup::new(), None);
    let graph = group.capture(&a.stream, || add_one(rig, &a)).unwrap();
    graph.launch(&a.stream).unwrap();
    let fill_cache = || DeviceBuffer::zeroed_in(LEN, a.device.clone()).map(|new| cache = Some(new));
    assert!(group.capture(&a.stream, fill_cache).is_err());
    let mut cache = cache.unwrap();
    drop(cache.upload(.., a.filled(42)).unwrap());
    assert!(graph.launch(&a.stream).unwrap_err().to_string().contains("new group"));
    assert!(group.capture(&a.stream, || add_one(rig, &a)).is_err());
    assert_all(&a.read(&cache), 42);
}

#[test]
fn a_launch_that_is_halfway_queued_holds_off_captures_and_other_launches() {
    let simulator = Simulator::new();
    let rig = Rig::Simulator(simulator.clone());
    let pool = rig.pool();
    let ((a, b), c) = (Lane::pair(&pool), Lane::new(&pool));
    let mut buffer = a.zeroed(LEN);
    let [first, second] = [(); 2].map(|()| incrementing(&rig, &mut buffer));
    let rivals: [&(dyn Fn() + Sync); 2] =
        [&|| second.launch(&c.stream).unwrap(), &|| drop(capture(&a.stream, || ()))];
    for rival in rivals {
        thread::scope(|scope| {
            let trap = simulator.trap("launch_graph");
            scope.spawn(|| first.launch(&b.stream).unwrap());
            trap.wait_for_catch();
            let rival = scope.spawn(rival);
            pause();
            assert!(!rival.is_finished());
        });
    }
    assert_all(&a.read(&buffer), 3);
}

#[test]
fn a_graph_lets_go_of_the_streams_that_its_buffers_have_left() {
    let simulator = Simulator::new();
    let rig = Rig::Simulator(simulator.clone());
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut buffer = a.zeroed(LEN);
    let graph = incrementing(&rig, &mut buffer);
    for _ in 0..100 {
        buffer.move_to(&pool.create_stream().unwrap()).unwrap();
        graph.launch(&a.stream).unwrap();
    }
    assert_eq!(simulator.outstanding().streams, 2);
    buffer.move_to(&a.stream).unwrap();
    assert_all(&a.read(&buffer), 100);
}

#[test]
fn a_fence_on_the_whole_device_never_lands_in_a_capture_that_is_beginning() {
    let simulator = Simulator::new();
    let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
    let a = Lane::new(&pool);
    let mut buffer = a.zeroed(LEN);
    let free_without_a_stream = || {
        let block = pool.allocate(1 << 20, 256, Gpu, MemoryUsage::Generic, &LogRecorder).unwrap();
        // SAFETY: nothing uses it.
        unsafe { pool.deallocate(block.as_ptr(), Gpu, &LogRecorder) }.unwrap();
    };
    thread::scope(|scope| {
        let trap = simulator.trap("record_device");
        let fencer = scope.spawn(|| (free_without_a_stream(), pool.trim()).1);
        trap.wait_for_catch();
        let capturer = scope.spawn(|| a.stream.capture(|| (pause(), buffer.zero(..)).1));
        pause();
        assert_eq!(simulator.calls("begin_capture"), 0);
        drop(trap);
        drop(capturer.join().unwrap().unwrap());
        fencer.join().unwrap().unwrap();
    });

    // An announced capture may begin at any moment.
    let (announcement, before) = (a.stream.announce_capture(), simulator.calls("record_device"));
    free_without_a_stream();
    _ = pool.trim();
    assert_eq!(simulator.calls("record_device"), before);
    drop(announcement.unwrap());
    pool.trim().unwrap();
    assert!(simulator.calls("record_device") > before);
}
