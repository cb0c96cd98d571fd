//! A dropped pool's memory returns to the driver when the graph that holds it is dropped.

use crate::concurrency::wait_until;
use crate::lane::*;
use crate::support::Rig;
use streamalloc::{DeviceBuffer, Stream};

on_simulator_and_gpu!(
    a_dropped_pools_memory_is_released_with_its_graph,
    a_dropped_pools_memory_is_released_after_its_graphs_last_launch,
    a_dropped_pools_memory_is_released_with_another_librarys_graph,
);

const BUFFER_BYTES: usize = 1024 * MIB;

fn get_used_bytes(rig: &Rig) -> usize {
    match rig {
        Rig::Simulator(simulator) => simulator.outstanding().bytes,
        Rig::Gpu(_) => {
            let (free_bytes, total_bytes) = cudarc::driver::result::mem_get_info().unwrap();
            total_bytes - free_bytes
        }
    }
}

/// Tells whether the device still has a buffer of `BUFFER_BYTES` allocated.
struct UsageProbe<'a> {
    rig: &'a Rig,
    baseline_bytes: usize,
}

impl UsageProbe<'_> {
    fn is_allocated(&self) -> bool {
        get_used_bytes(self.rig) > self.baseline_bytes + BUFFER_BYTES / 2
    }

    fn is_released(&self) -> bool {
        // A GPU's figure includes the driver's own allocations, so it needs a tolerance.
        let tolerance = if let Rig::Gpu(_) = self.rig { 32 * MIB } else { 0 };
        get_used_bytes(self.rig) <= self.baseline_bytes + tolerance
    }
}

/// Has `capture_use` capture a use of a large buffer, then drops the buffer and its pool.
fn capture_and_drop_pool<G>(
    rig: &Rig,
    capture_use: impl FnOnce(&Stream, &mut DeviceBuffer<u8>) -> G,
) -> (Stream, G, UsageProbe<'_>) {
    let pool = rig.pool();
    let stream = pool.create_stream().unwrap();
    let probe = UsageProbe { rig, baseline_bytes: get_used_bytes(rig) };
    // The capacity is never written, so it takes no real memory on the simulator.
    let mut buffer = pool.bind(&stream).zeroed::<u8>(1).unwrap();
    buffer.reserve(BUFFER_BYTES).unwrap();
    let graph = capture_use(&stream, &mut buffer);
    drop((buffer, pool));
    assert!(probe.is_allocated(), "the memory was released while its graph was alive");
    (stream, graph, probe)
}

fn a_dropped_pools_memory_is_released_with_its_graph(rig: &Rig) {
    let (_stream, graph, probe) =
        capture_and_drop_pool(rig, |stream, buffer| capture(stream, || buffer.zero(..).unwrap()));
    drop(graph);
    wait_until(|| probe.is_released());
}

fn a_dropped_pools_memory_is_released_after_its_graphs_last_launch(rig: &Rig) {
    let (stream, graph, probe) =
        capture_and_drop_pool(rig, |stream, buffer| capture(stream, || buffer.zero(..).unwrap()));
    let stall = rig.stall(&stream);
    graph.launch(&stream).unwrap();
    drop(graph);
    assert!(probe.is_allocated(), "the memory was released while a launch was pending");
    drop(stall);
    wait_until(|| probe.is_released());
    assert_eq!(stream.synchronize(), Ok(()));
}

fn a_dropped_pools_memory_is_released_with_another_librarys_graph(rig: &Rig) {
    let (_stream, graph, probe) = capture_and_drop_pool(rig, |stream, buffer| {
        rig.begin_capture(stream);
        buffer.zero(..).unwrap();
        rig.end_capture(stream)
    });
    drop(graph);
    wait_until(|| probe.is_released());
}
