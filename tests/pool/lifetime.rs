//! Pools, streams and threads come and go, and leave nothing behind.

use crate::support::subject::{KIB, Listener, MIB, Subject, eventually};
use crate::support::{Rig, target::Target};
use std::sync::{Arc, Mutex};
use std::thread;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::allocator_api2::vec::Vec as VecIn;
use streamalloc::{Error, Seal, StreamAllocatorAdaptor};

on_every_back_end!(
    leaks_are_reported_and_released_when_the_pool_goes,
    a_stream_serves_other_pools_and_outlives_its_own,
);
on_simulator_and_gpu!(a_pool_dropped_under_a_graph_keeps_that_memory_until_the_graph_goes);

fn leaks_are_reported_and_released_when_the_pool_goes(target: Target) {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let heard = reports.clone();
    let recorder = Arc::new(Listener(move |text| heard.lock().unwrap().push(text)));
    let pool = target.builder().recorder(recorder).build().unwrap();
    let adaptor = StreamAllocatorAdaptor::new(pool.pinned(), pool.create_stream().unwrap());
    let tagged = adaptor.tagged("frames").unwrap();
    std::mem::forget(VecIn::<u8, _>::with_capacity_in(KIB, &adaptor));
    std::mem::forget(VecIn::<u8, _>::with_capacity_in(MIB, &tagged));
    pool.seal(Seal::Allocation).unwrap();
    drop((pool, adaptor));
    assert!(reports.lock().unwrap().is_empty(), "one handle is left");
    drop(tagged);

    let reports = reports.lock().unwrap();
    let leak = Error::Leak { placement: CpuPinned, blocks: 2, bytes: MIB + KIB };
    assert_eq!((reports.len(), &reports[0]), (3, &leak.to_string()));
    assert!(reports.iter().any(|text| text.contains("1.0 MiB") && text.contains("frames")));
}

fn a_stream_serves_other_pools_and_outlives_its_own(target: Target) {
    let first = target.subject();
    let stream = first.stream();
    first.route(CpuPinned, Some(&stream)).churn(10, KIB);
    drop(first);
    for _ in 0..3 {
        let subject = target.subject();
        subject.route(CpuPinned, Some(&stream)).churn(10, KIB);
        stream.flush().unwrap();
        subject.assert_clean();
    }
    assert_eq!(stream.synchronize(), Ok(()));
}

fn a_pool_dropped_under_a_graph_keeps_that_memory_until_the_graph_goes(rig: &Rig) {
    let (doomed, survivor) = (Subject::new(rig.builder()), Subject::new(rig.builder()));
    let route = survivor.on_new_stream(Gpu);
    let (stream, host) = (route.stream(), survivor.route(CpuPinned, Some(route.stream())));
    let (staged, mut result) = (route.allocate(KIB), host.allocate(KIB).filled(0));
    let source = doomed.route(CpuPinned, Some(stream)).allocate(KIB).filled(7);
    rig.begin_capture(stream);
    // SAFETY: the graph holds the source, and the others outlive the graph.
    unsafe {
        rig.copy(stream, staged.ptr(), source.ptr(), KIB);
        rig.copy(stream, result.ptr(), staged.ptr(), KIB);
    }
    doomed.route(CpuPinned, Some(stream)).free(source);
    let graph = rig.end_capture(stream);
    let log = doomed.log.clone();
    drop(doomed);

    graph.launch(stream);
    stream.synchronize().unwrap();
    assert!(result.holds(7) && log.is_empty());
    drop(graph);
    route.free(staged);
    host.free(result);
    // The dropped pool lets go of its recorder along with the last of its memory.
    eventually(|| survivor.trim().is_ok() && Arc::strong_count(&log) == 1);
    assert!(Target(Some(rig)).simulator().is_none_or(|device| device.outstanding().bytes == 0));
}

#[test]
fn one_allocator_over_many_short_lived_streams_stays_bounded() {
    Target::simulate(Default::default(), |target| {
        let (subject, simulator) = (target.subject(), target.simulator().unwrap());
        for placement in MemoryPlacement::ALL {
            let home = subject.on_new_stream(placement);
            for _ in 0..1000 {
                let block = home.allocate(KIB);
                thread::scope(|scope| {
                    _ = scope.spawn(|| subject.on_new_stream(placement).free(block))
                });
            }
            assert!(home.stats().reserved_bytes <= 2 * MIB && home.stats().metadata_bytes < MIB);
        }
        assert_eq!(simulator.outstanding().streams, 0);
        assert!(simulator.outstanding().events < 64, "{:?}", simulator.outstanding());
        subject.assert_clean();
    });
}
