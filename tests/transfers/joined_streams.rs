//! Transfers that are captured on a stream outside the capture's own announcement.

use crate::concurrency::spawn_until_blocked;
use crate::lane::*;
use crate::support::Rig;
use std::thread;
use streamalloc::{Graph, Stream, Transfer};

on_simulator_and_gpu!(with_host_waits_for_a_launch_after_a_separately_announced_stream_joins);

/// Launches `graph` on the stalled `launch_stream`. Its download must produce `expected`.
pub fn assert_with_host_waits(
    rig: &Rig,
    graph: &mut Graph<Transfer<u32>>,
    launch_stream: &Stream,
    expected: u32,
) {
    graph.kept_mut().with_host(|output| output.fill(JUNK)).unwrap();
    thread::scope(|scope| {
        let stall = rig.stall(launch_stream);
        graph.launch(launch_stream).unwrap();
        let reader = spawn_until_blocked(scope, || graph.kept_mut().with_host(|it| it.to_vec()));
        assert!(!reader.is_finished(), "`with_host` returned while the launch was stalled");
        drop(stall);
        assert_all(&reader.join().unwrap().unwrap(), expected);
    });
}

fn with_host_waits_for_a_launch_after_a_separately_announced_stream_joins(rig: &Rig) {
    let pool = rig.pool();
    let ((origin, fork), external) = (Lane::pair(&pool), Lane::new(&pool));
    let (buffer, host) = (fork.uploaded(&[7; LEN]), fork.filled(0));
    let announcement = fork.stream.announce_capture().unwrap();
    let mut graph = capture(&origin.stream, || {
        fork.stream.wait_for(&origin.stream).unwrap();
        let download = buffer.download(.., host).unwrap();
        origin.stream.wait_for(&fork.stream).unwrap();
        download
    });
    drop(announcement);
    for launch_stream in [&origin.stream, &external.stream] {
        assert_with_host_waits(rig, &mut graph, launch_stream, 7);
    }
}
