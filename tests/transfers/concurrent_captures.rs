//! Threads that capture at the same time, each on its own streams of one pool.

use crate::concurrency::{run_during_capture, wait_until};
use crate::lane::*;
use crate::support::Rig;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use streamalloc::MemoryPool;

on_simulator_and_gpu!(
    threads_capture_forked_graphs_on_one_pool,
    other_streams_are_usable_while_a_forked_capture_is_open,
);

/// Captures, launches and checks a graph that forks and joins. `on_fork` runs between the two.
fn run_forked_graph(rig: &Rig, (origin, fork): &(Lane, Lane), value: u32, on_fork: impl FnOnce()) {
    let (mut first, mut second) = (origin.uploaded(&[value; LEN]), fork.uploaded(&[value; LEN]));
    let graph = capture(&origin.stream, || {
        fork.stream.wait_for(&origin.stream).unwrap();
        increment(rig, &mut first);
        on_fork();
        increment(rig, &mut second);
        origin.stream.wait_for(&fork.stream).unwrap();
        increment(rig, &mut first);
    });
    graph.launch(&origin.stream).unwrap();
    assert_all(&origin.read(&first), value + 2);
    assert_all(&fork.read(&second), value + 1);
}

fn threads_capture_forked_graphs_on_one_pool(rig: &Rig) {
    const THREAD_COUNT: usize = 4;
    const ROUND_COUNT: usize = 50;
    const GRAPHS_PER_ROUND: u32 = 20;
    let (pool, arrival_count) = (rig.pool(), AtomicUsize::new(0));
    let run_rounds = |pool: &MemoryPool| {
        let streams = Lane::pair(pool);
        for round in 1..=ROUND_COUNT {
            // A barrier inside the capture, so that all threads' captures overlap in each round.
            run_forked_graph(rig, &streams, 0, || {
                arrival_count.fetch_add(1, SeqCst);
                wait_until(|| arrival_count.load(SeqCst) >= round * THREAD_COUNT);
            });
            (1..GRAPHS_PER_ROUND).for_each(|value| run_forked_graph(rig, &streams, value, || ()));
        }
    };
    thread::scope(|scope| (0..THREAD_COUNT).for_each(|_| _ = scope.spawn(|| run_rounds(&pool))));
    assert_eq!(arrival_count.into_inner(), THREAD_COUNT * ROUND_COUNT);
    assert_all_comes_back(&pool);
}

fn other_streams_are_usable_while_a_forked_capture_is_open(rig: &Rig) {
    let pool = rig.pool();
    let ((origin, fork), other_streams) = (Lane::pair(&pool), Lane::pair(&pool));
    let mut counter = fork.zeroed(LEN);
    let record = || {
        fork.stream.wait_for(&origin.stream).unwrap();
        increment(rig, &mut counter);
        origin.stream.wait_for(&fork.stream).unwrap();
    };
    // Each step records events, and must not get one that the open capture has recorded.
    let use_other_streams = || {
        let (producer, consumer) = &other_streams;
        for value in 0..64 {
            let (source, mut target) = (producer.uploaded(&[value; LEN]), consumer.zeroed(LEN));
            consumer.stream.wait_for(&producer.stream).unwrap();
            target.copy_from(.., &source, ..).unwrap();
            assert_all(&consumer.read(&target), value);
            run_forked_graph(rig, &other_streams, value, || ());
        }
        assert_eq!(fork.stream.is_capturing(), Ok(true));
    };
    let (graph, ()) = run_during_capture(&origin.stream, record, use_other_streams);
    graph.launch(&origin.stream).unwrap();
    assert_all(&fork.read(&counter), 1);
}
