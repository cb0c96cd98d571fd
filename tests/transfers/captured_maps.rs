//! Getting a lent map back after a graph has captured a lookup on it.

use crate::concurrency::spawn_until_blocked;
use crate::lane::*;
use crate::support::Rig;
use std::thread;
use streamalloc::{DeviceBuffer, Error, GpuHashMap, Graph, LentMap, Transfer};

on_simulator_and_gpu!(
    a_map_is_returned_once_its_graph_is_dropped,
    a_map_is_returned_after_a_dropped_graphs_last_launch,
    a_map_finished_while_its_graph_lives_is_returned_once_the_graph_is_dropped,
    a_map_finished_while_its_graph_lives_is_returned_after_the_last_launch,
);

const KEY: u32 = 21;
const VALUE: u32 = 42;

type Map = GpuHashMap<u32, u32>;

/// The output of a captured lookup, and a stream outside that capture.
struct Lookup {
    origin: Lane,
    external: Lane,
    values: DeviceBuffer<u32>,
}

impl Lookup {
    fn assert_map_is_returned(&self, transfer: Transfer<u8, Map>) {
        assert_eq!(Vec::from_iter(transfer.wait().unwrap()), [(KEY, VALUE)]);
        assert_all(&self.origin.read(&self.values), VALUE);
    }

    /// Launches `graph` on a stalled stream and drops it, before it calls `get_transfer`.
    fn assert_map_waits_for_launch(
        &self,
        rig: &Rig,
        graph: Graph,
        get_transfer: impl FnOnce() -> Transfer<u8, Map>,
    ) {
        thread::scope(|scope| {
            let stall = rig.stall(&self.external.stream);
            graph.launch(&self.external.stream).unwrap();
            drop(graph);
            let transfer = get_transfer();
            assert_eq!(transfer.is_finished(), Ok(false));
            let waiter = spawn_until_blocked(scope, || transfer.wait().unwrap());
            assert!(!waiter.is_finished(), "`wait` returned while the launch was stalled");
            drop(stall);
            assert_eq!(Vec::from_iter(waiter.join().unwrap()), [(KEY, VALUE)]);
        });
        assert_all(&self.origin.read(&self.values), VALUE);
    }
}

fn capture_lookup(rig: &Rig) -> (Lookup, LentMap<Map>, Graph) {
    let pool = rig.pool();
    let (origin, external) = Lane::pair(&pool);
    let gpu = pool.bind(&origin.stream);
    let mut map = gpu.map();
    map.insert(KEY, VALUE);
    let (map, keys) = (gpu.lend_map(map).unwrap(), origin.uploaded(&[KEY; LEN]));
    let (mut values, mut found) = (origin.zeroed(LEN), gpu.zeroed(LEN).unwrap());
    // Loads the kernel now, since loading it would wait for a stall.
    map.contains_many(&keys, &mut found).unwrap();
    let graph = capture(&origin.stream, || map.get_many(&keys, &mut values, &mut found).unwrap());
    (Lookup { origin, external, values }, map, graph)
}

/// Asserts that `wait` gives `Error::Capturing`, and returns the transfer from that error.
fn assert_wait_is_refused(transfer: Transfer<u8, Map>) -> Transfer<u8, Map> {
    let refusal = transfer.wait().unwrap_err();
    assert!(matches!(refusal.error, Error::Capturing { .. }), "{refusal}");
    refusal.buffer
}

fn a_map_is_returned_once_its_graph_is_dropped(rig: &Rig) {
    let (lookup, map, graph) = capture_lookup(rig);
    graph.launch(&lookup.origin.stream).unwrap();
    lookup.origin.stream.synchronize().unwrap();
    drop(graph);
    lookup.assert_map_is_returned(map.finish());
}

fn a_map_is_returned_after_a_dropped_graphs_last_launch(rig: &Rig) {
    let (lookup, map, graph) = capture_lookup(rig);
    lookup.assert_map_waits_for_launch(rig, graph, || map.finish());
}

fn a_map_finished_while_its_graph_lives_is_returned_once_the_graph_is_dropped(rig: &Rig) {
    let (lookup, map, graph) = capture_lookup(rig);
    let transfer = assert_wait_is_refused(map.finish());
    graph.launch(&lookup.origin.stream).unwrap();
    lookup.origin.stream.synchronize().unwrap();
    let transfer = assert_wait_is_refused(transfer);
    drop(graph);
    lookup.assert_map_is_returned(transfer);
}

fn a_map_finished_while_its_graph_lives_is_returned_after_the_last_launch(rig: &Rig) {
    let (lookup, map, graph) = capture_lookup(rig);
    let transfer = assert_wait_is_refused(map.finish());
    lookup.assert_map_waits_for_launch(rig, graph, || transfer);
}
