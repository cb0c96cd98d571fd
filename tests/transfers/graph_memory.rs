//! How much device memory graphs take, and when it comes back.

use crate::lane::*;
use crate::support::Rig;
use crate::support::subject::Subject;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::sim::Simulator;
use streamalloc::{DeviceBuffer, GraphGroup, MemoryPool, Result, Seal};

on_simulator_and_gpu!(
    a_capture_reuses_what_it_frees,
    a_group_takes_what_its_largest_graph_does,
    capturing_again_and_again_stays_small,
    memory_from_before_a_capture_serves_it,
    the_limit_leaves_an_unknown_streams_capture_intact,
    a_capture_takes_about_what_running_directly_does,
    a_fork_reuses_only_what_it_has_waited_for,
    a_group_stays_small_whichever_of_its_streams_allocates_first,
    a_group_takes_from_a_reservation_and_leaves_it_whole,
    a_capture_at_the_limit_counts_its_own_holes_as_room,
    a_fork_gets_no_gap_from_a_free_that_it_has_not_waited_for,
    an_output_freed_without_a_stream_comes_back_to_streams,
    an_output_keeps_the_scratch_under_it_for_the_graph,
);

fn bytes(a: &Lane, size: usize) -> DeviceBuffer<u32> {
    a.zeroed(size / 4)
}

fn peak(pool: &MemoryPool) -> usize {
    pool.stats(Gpu).peak_reserved_bytes
}

/// Captures some work, and destroys the graph after one launch.
type Way = fn(&Rig, &Lane, &dyn Fn());

/// The crate's own capture, an announced one, and an unannounced one.
const WAYS: [Way; 3] = [
    |_, a, work| capture(&a.stream, work).launch(&a.stream).unwrap(),
    |rig, a, work| {
        let announcement = a.stream.announce_capture().unwrap();
        rig.begin_announced_capture(&a.stream);
        work();
        let graph = rig.end_capture(&a.stream);
        drop(announcement);
        graph.launch(&a.stream);
    },
    |rig, a, work| {
        rig.begin_capture(&a.stream);
        work();
        rig.end_capture(&a.stream).launch(&a.stream);
    },
];

/// Layers as a transformer has them: sizes that rise and fall, and a residual that each replaces.
fn step(a: &Lane, unit: usize) -> Result<()> {
    let mut residual = bytes(a, unit);
    for _ in 0..4 {
        let (_statistics, projected) = (bytes(a, unit / 256), bytes(a, 3 * unit));
        let scores = bytes(a, 5 * unit / 2);
        let attended = bytes(a, unit);
        drop((projected, scores));
        let wide = bytes(a, 4 * unit);
        let activated = bytes(a, 4 * unit);
        drop((attended, wide));
        residual = bytes(a, unit);
        drop(activated);
    }
    drop(residual);
    Ok(())
}

fn a_capture_reuses_what_it_frees(rig: &Rig) {
    for (way, size) in WAYS.into_iter().flat_map(|way| [(way, 16 * MIB), (way, 4096)]) {
        let pool = rig.pool();
        let a = Lane::new(&pool);
        way(rig, &a, &|| {
            (0..32).for_each(|_| drop(bytes(&a, size)));
            assert_eq!(pool.stats(Gpu).graph_held_bytes, size);
        });
        assert_eq!(peak(&pool), size.max(2 * MIB));
    }
}

fn a_capture_takes_about_what_running_directly_does(rig: &Rig) {
    for unit in [MIB / 8, 3 * MIB / 2, 5 * MIB] {
        let direct = rig.pool();
        step(&Lane::new(&direct), unit).unwrap();
        for way in WAYS {
            let pool = rig.pool();
            let a = Lane::new(&pool);
            way(rig, &a, &|| step(&a, unit).unwrap());
            assert!(peak(&pool) <= peak(&direct) / 10 * 11, "{} {}", peak(&pool), peak(&direct));
        }
    }
}

fn a_group_takes_what_its_largest_graph_does(rig: &Rig) {
    let peak_of = |batches: &[usize]| {
        let (pool, group) = (rig.pool(), GraphGroup::new());
        let a = Lane::new(&pool);
        let capture = |batch| group.capture(&a.stream, || step(&a, batch * MIB / 4)).unwrap();
        let graphs: Vec<_> = batches.iter().copied().map(capture).collect();
        drop(graphs);
        eventually(|| pool.stats(Gpu).graph_held_bytes == 0);
        pool.trim().unwrap();
        assert_eq!(pool.stats(Gpu).reserved_bytes, 0);
        peak(&pool)
    };
    let (largest, mut batches) = (peak_of(&[32]), Vec::from_iter(1..=32));
    let orders: [fn(&mut [usize]); 3] =
        [|_| (), <[_]>::reverse, |batches| fastrand::Rng::with_seed(1).shuffle(batches)];
    for order in orders {
        order(&mut batches);
        let together = peak_of(&batches);
        assert!(together <= largest / 10 * 11, "{together} for {batches:?}, {largest} alone");
    }
}

fn capturing_again_and_again_stays_small(rig: &Rig) {
    for way in WAYS {
        let pool = rig.builder().limit(Gpu, 64 * MIB).build().unwrap();
        let a = Lane::new(&pool);
        for _ in 0..50 {
            way(rig, &a, &|| drop(bytes(&a, 4 * MIB)));
            a.stream.synchronize().unwrap();
            eventually(|| pool.stats(Gpu).graph_held_bytes == 0);
        }
        assert!(peak(&pool) <= 8 * MIB, "{}", peak(&pool));
    }
}

fn memory_from_before_a_capture_serves_it(rig: &Rig) {
    for (way, is_sealed) in WAYS.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let pool = rig.builder().limit(Gpu, 10 * MIB).build().unwrap();
        let a = Lane::new(&pool);
        drop(bytes(&a, 6 * MIB));
        a.stream.synchronize().unwrap();
        if is_sealed {
            pool.seal(Seal::Growth).unwrap();
        }
        way(rig, &a, &|| drop(bytes(&a, 6 * MIB)));
        assert_eq!(peak(&pool), 6 * MIB);
    }
}

#[test]
fn a_driver_call_that_fails_during_a_captured_free_loses_nothing() {
    for call in ["capture", "capture_id", "watch_graph"] {
        for placement in [Gpu, CpuPinned] {
            let simulator = Simulator::new();
            let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
            let route = subject.on_new_stream(placement);
            let block = route.allocate(MIB);
            simulator.begin_capture(route.stream()).unwrap();
            let failure = simulator.fail_next(call, 999);
            route.free(block);
            assert!(failure.happened());
            let graph = simulator.end_capture(route.stream()).unwrap();
            assert_eq!(route.stats().graph_held_bytes, MIB);
            drop(graph);
            subject.log.clear();
            subject.assert_clean();
        }
    }
}

fn the_limit_leaves_an_unknown_streams_capture_intact(rig: &Rig) {
    let subject = Subject::new(rig.builder().limit(Gpu, 8 * MIB).limit(CpuPinned, 8 * MIB));
    let stranger = rig.pool().create_stream().unwrap();
    let routes = [Gpu, CpuPinned].map(|placement| {
        subject.route(placement, None).churn(1, 1000);
        subject.on_new_stream(placement).churn(1, 3 * MIB);
        subject.on_new_stream(placement)
    });
    rig.begin_capture(&stranger);
    // SAFETY: no pool but its own uses the stream. This hides its capture from the others.
    unsafe { stranger.assume_announced_captures() };
    for route in routes {
        let whole = route.allocate(8 * MIB);
        assert!(route.try_allocate(1, 1).unwrap_err().is_out_of_memory());
        route.free(whole);
    }
    drop(rig.end_capture(&stranger));
}

fn a_fork_reuses_only_what_it_has_waited_for(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let address = |lane| bytes(lane, 2 * MIB).device_address();
    let graph = a.stream.capture(|| {
        let first = address(&a);
        b.stream.wait_for(&a.stream)?;
        let on_fork = bytes(&b, 2 * MIB);
        assert_eq!(on_fork.device_address(), first);
        let second = address(&a);
        assert!(![first, second].contains(&address(&b)), "the branches run side by side");
        drop(on_fork);
        let kept = bytes(&a, 2 * MIB);
        assert_eq!(kept.device_address(), second);
        let before_join = bytes(&a, 2 * MIB);
        assert_ne!(before_join.device_address(), first);
        a.stream.wait_for(&b.stream)?;
        let joined = [bytes(&a, 2 * MIB), bytes(&a, 2 * MIB)];
        assert!(joined.iter().any(|buffer| buffer.device_address() == first));
        Result::<_>::Ok(())
    });
    graph.unwrap().launch(&b.stream).unwrap();
    a.stream.synchronize().unwrap();
}

fn an_output_keeps_the_scratch_under_it_for_the_graph(rig: &Rig) {
    let pool = Subject::new(rig.builder());
    let a = Lane::new(&pool);
    let route = pool.route(Gpu, Some(&a.stream));
    rig.begin_capture(&a.stream);
    let scratch = a.zeroed(LEN).device_address();
    let mut output = route.allocate(4 * LEN - 1);
    let graph = rig.end_capture(&a.stream);
    assert!(!route.resize_in_place(&mut output, 4 * LEN), "the last byte is scratch");
    assert_eq!(route.free(output).start as u64, scratch);
    let others: Vec<_> = (0..64).map(|_| a.uploaded(&[JUNK; LEN])).collect();
    graph.launch(&a.stream);
    others.iter().for_each(|other| assert_all(&a.read(other), JUNK));
    assert_eq!(pool.stats(Gpu).graph_held_bytes, 4 * LEN);
}

fn a_group_stays_small_whichever_of_its_streams_allocates_first(rig: &Rig) {
    let peak_of = |batches: &[usize]| {
        let (pool, group) = (rig.pool(), GraphGroup::new());
        let (a, b) = Lane::pair(&pool);
        let branches = |(turn, &batch): (usize, _)| {
            b.stream.wait_for(&a.stream)?;
            [[&b, &a], [&a, &b]][turn % 2].iter().try_for_each(|lane| step(lane, batch * MIB / 4))
        };
        let capture = |round| group.capture(&a.stream, || branches(round)).unwrap();
        let _graphs: Vec<_> = batches.iter().enumerate().map(capture).collect();
        peak(&pool)
    };
    let largest = peak_of(&[16]);
    for batches in [vec![16; 16], Vec::from_iter(1..=16), Vec::from_iter((1..=16).rev())] {
        let together = peak_of(&batches);
        assert!(together <= largest / 10 * 11, "{together} for {batches:?}, {largest} alone");
    }
}

fn a_group_takes_from_a_reservation_and_leaves_it_whole(rig: &Rig) {
    let (pool, group) = (rig.builder().reserve(Gpu, 64 * MIB).build().unwrap(), GraphGroup::new());
    let a = Lane::new(&pool);
    let graphs = [1, 2, 4].map(|batch| group.capture(&a.stream, || step(&a, batch * MIB)).unwrap());
    drop(graphs);
    pool.seal(Seal::Growth).unwrap();
    drop(bytes(&a, 64 * MIB));
    assert_eq!(peak(&pool), 64 * MIB);
}

fn a_capture_at_the_limit_counts_its_own_holes_as_room(rig: &Rig) {
    let a = Lane::new(&rig.builder().limit(Gpu, 10 * MIB).build().unwrap());
    drop(Vec::from_iter((0..96).map(|_| bytes(&a, MIB / 32))));
    a.stream.synchronize().unwrap();
    let graph = capture(&a.stream, || [6, 8].map(|size| bytes(&a, size * MIB).device_address()));
    assert_eq!(graph.kept()[0], graph.kept()[1]);
}

/// An aligned block takes in the idle range between two holes, and leaves a gap in the later free.
fn a_fork_gets_no_gap_from_a_free_that_it_has_not_waited_for(rig: &Rig) {
    let subject = Subject::new(rig.builder().reserve(Gpu, 32 * MIB));
    let stream = || subject.create_stream().unwrap();
    let [origin, fork, outside] = [(); 3].map(|()| subject.route(Gpu, Some(&stream())));
    let [_pad, low, between, high, _top] = [3, 4, 3, 4, 18].map(|n| outside.allocate(n * MIB));
    let make_idle = |block| {
        outside.free(block);
        outside.stream().synchronize().and_then(|()| outside.stream().flush()).unwrap();
    };
    [low, high].into_iter().for_each(make_idle);
    let _graph = capture(origin.stream(), || {
        let mut blocks = [(); 2].map(|()| origin.allocate(4 * MIB));
        blocks.sort_by_key(|block| block.address);
        let [low, high] = blocks;
        make_idle(between);
        origin.free(high);
        fork.stream().wait_for(origin.stream()).unwrap();
        let late = origin.free(low);
        assert_eq!(origin.try_allocate(6 * MIB, 2 * MIB).unwrap().address, late.start + MIB);
        assert!([4, 1].iter().all(|size| !late.contains(&fork.allocate(size * MIB).address)));
    });
}

fn an_output_freed_without_a_stream_comes_back_to_streams(rig: &Rig) {
    let subject = Subject::new(rig.builder().limit(Gpu, 8 * MIB));
    let [streamless, route] = subject.routes(Gpu);
    let mut output = None;
    let graph = capture(route.stream(), || output = Some(route.allocate(MIB)));
    streamless.free_all(output);
    assert_eq!(route.stats().graph_held_bytes, MIB);
    drop(graph);
    route.churn(1, 8 * MIB);
}
