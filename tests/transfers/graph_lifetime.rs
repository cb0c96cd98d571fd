//! A device buffer stays allocated until every graph that captured work on it is gone.

use crate::lane::*;
use crate::support::{Graph, Rig};
use std::thread;
use streamalloc::MemoryPlacement::Gpu;
use streamalloc::sim::{Outstanding, Simulator};
use streamalloc::{DeviceBuffer, MemoryPool};

on_simulator_and_gpu!(
    a_buffer_dropped_after_its_capture_is_held_for_the_graph,
    both_sides_of_a_captured_copy_are_held,
    a_buffer_moved_after_its_capture_is_held,
    a_moved_buffer_also_waits_for_its_new_stream,
    a_buffer_is_held_until_its_last_graph_goes,
    a_buffer_dropped_in_another_capture_is_held_for_both_graphs,
    a_buffer_that_outlives_its_graph_is_freed_as_usual,
    a_buffer_of_several_graphs_can_be_released_by_hand,
    a_captured_buffer_outlives_its_pool,
);

const BYTES: usize = 4 * LEN;

fn held(pool: &MemoryPool) -> usize {
    pool.stats(Gpu).graph_held_bytes
}

fn capture_zero(rig: &Rig, buffer: &mut DeviceBuffer<u32>) -> Graph {
    rig.begin_capture(buffer.stream());
    buffer.zero(..).unwrap();
    rig.end_capture(buffer.stream())
}

/// Launches the graph among new buffers, which would take any memory that was freed too soon.
#[track_caller]
fn assert_harmless(pool: &MemoryPool, graph: &Graph, lane: &Lane) {
    pool.trim().unwrap();
    let others: Vec<_> = (0..64).map(|_| lane.uploaded(&[JUNK; LEN])).collect();
    graph.launch(&lane.stream);
    others.iter().for_each(|other| assert_all(&lane.read(other), JUNK));
}

fn a_buffer_dropped_after_its_capture_is_held_for_the_graph(rig: &Rig) {
    let uses: [fn(&Lane, &mut DeviceBuffer<u32>); 4] = [
        |_, buffer| buffer.zero(..).unwrap(),
        |a, buffer| drop(buffer.upload(.., a.filled(1)).unwrap()),
        |a, buffer| drop(buffer.download(.., a.filled(1)).unwrap()),
        |_, buffer| buffer.copy_within(8..16, 0).unwrap(),
    ];
    let pool = rig.pool();
    let a = Lane::new(&pool);
    for queue_work in uses {
        let mut buffer = a.zeroed(LEN);
        rig.begin_capture(&a.stream);
        queue_work(&a, &mut buffer);
        let graph = rig.end_capture(&a.stream);
        drop(buffer);
        assert_eq!(held(&pool), BYTES);
        assert_harmless(&pool, &graph, &a);
        drop(graph);
        assert_all_comes_back(&pool);
    }
}

fn both_sides_of_a_captured_copy_are_held(rig: &Rig) {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    for lane in [&a, &b] {
        let (source, mut target) = (a.zeroed(LEN), lane.zeroed(LEN));
        lane.stream.synchronize().unwrap();
        rig.begin_capture(&a.stream);
        target.copy_from(.., &source, ..).unwrap();
        let graph = rig.end_capture(&a.stream);
        drop((source, target));
        assert_eq!(held(&pool), 2 * BYTES);
        assert_harmless(&pool, &graph, &a);
        drop(graph);
        assert_all_comes_back(&pool);
    }
}

fn a_buffer_moved_after_its_capture_is_held(rig: &Rig) {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    let mut buffer = a.zeroed(LEN);
    let graph = capture_zero(rig, &mut buffer);
    buffer.move_to(&b.stream).unwrap();
    drop((buffer, b));
    assert_eq!(held(&pool), BYTES);
    assert_harmless(&pool, &graph, &a);
    drop(graph);
    assert_all_comes_back(&pool);
}

fn a_moved_buffer_also_waits_for_its_new_stream(rig: &Rig) {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    let (mut stays, mut moves) = (a.zeroed(LEN), a.zeroed(LEN));
    rig.begin_capture(&a.stream);
    stays.copy_from(.., &moves, ..).unwrap();
    let graph = rig.end_capture(&a.stream);
    moves.move_to(&b.stream).unwrap();
    let address = moves.device_address();
    let stall = rig.stall(&b.stream);
    increment(rig, &mut moves);
    drop((stays, moves, graph));
    eventually(|| held(&pool) == 0);
    let others: Vec<_> = (0..1024).map(|_| a.zeroed(LEN)).collect();
    assert!(others.iter().all(|other| other.device_address() != address));
    drop(stall);
}

fn a_buffer_is_held_until_its_last_graph_goes(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    for last in 0..3 {
        let mut buffer = a.zeroed(LEN);
        let mut graphs: Vec<_> = (0..3).map(|_| capture_zero(rig, &mut buffer)).collect();
        let last = graphs.remove(last);
        drop((buffer, graphs));
        pause();
        assert_eq!(held(&pool), BYTES);
        assert_harmless(&pool, &last, &a);
        drop(last);
        assert_all_comes_back(&pool);
    }
}

fn a_buffer_dropped_in_another_capture_is_held_for_both_graphs(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    for last in 0..2 {
        let mut buffer = a.zeroed(LEN);
        let first = capture_zero(rig, &mut buffer);
        rig.begin_capture(&a.stream);
        increment(rig, &mut buffer);
        drop(buffer);
        let mut graphs = vec![first, rig.end_capture(&a.stream)];
        let last = graphs.remove(last);
        drop(graphs);
        pause();
        assert_eq!(held(&pool), BYTES);
        assert_harmless(&pool, &last, &a);
        drop(last);
        assert_all_comes_back(&pool);
    }
}

fn a_buffer_that_outlives_its_graph_is_freed_as_usual(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let (mut buffer, mut witness) = (a.zeroed(LEN), a.zeroed(LEN));
    rig.begin_capture(&a.stream);
    witness.copy_from(.., &buffer, ..).unwrap();
    drop((witness, rig.end_capture(&a.stream)));
    eventually(|| held(&pool) == 0);
    buffer.zero(..).unwrap();
    let address = buffer.device_address();
    drop(buffer);
    assert_eq!(a.zeroed(LEN).device_address(), address);
}

fn a_buffer_of_several_graphs_can_be_released_by_hand(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut buffer = a.zeroed(LEN);
    let _graphs = [(); 2].map(|()| capture_zero(rig, &mut buffer));
    drop(buffer);
    assert_eq!(held(&pool), BYTES);
    // SAFETY: the graphs never run.
    unsafe { pool.release_graph_memory() }.unwrap();
    assert_all_comes_back(&pool);
}

fn a_captured_buffer_outlives_its_pool(rig: &Rig) {
    let survivor = rig.pool();
    let a = Lane::new(&survivor);
    let mut result = a.zeroed(LEN);
    let source = Lane::on(&rig.pool(), a.stream.clone()).uploaded(&[7; LEN]);
    rig.begin_capture(&a.stream);
    result.copy_from(.., &source, ..).unwrap();
    let graph = rig.end_capture(&a.stream);
    // It has the last handle to its pool.
    drop(source);
    assert_harmless(&survivor, &graph, &a);
    assert_all(&a.read(&result), 7);
    drop((graph, result));
    assert_all_comes_back(&survivor);
    drop((a, survivor));
    if let Rig::Simulator(simulator) = rig {
        eventually(|| simulator.outstanding() == Outstanding::default());
    }
}

#[test]
fn a_capture_that_begins_while_work_is_queued_holds_the_buffer() {
    let simulator = Simulator::new();
    let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
    let a = Lane::new(&pool);
    let mut buffer = a.zeroed(LEN);
    // The first call waits for the submission lock.
    a.stream.as_raw();
    let trap = simulator.trap("zero");
    thread::scope(|scope| {
        scope.spawn(|| buffer.zero(..).unwrap());
        trap.wait_for_catch();
        simulator.begin_capture(&a.stream).unwrap();
        drop(trap);
    });
    let graph = simulator.end_capture(&a.stream).unwrap();
    drop(buffer);
    assert_eq!(held(&pool), BYTES);
    drop(graph);
    assert_all_comes_back(&pool);
}
