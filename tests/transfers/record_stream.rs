//! A block's free waits for every stream that `record_stream` has named.

use crate::concurrency::wait_until;
use crate::lane::*;
use crate::support::Rig;
use crate::support::subject::{Block, KIB, Route, Subject, overlap};
use std::ptr::NonNull;
use std::time::Duration;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{Error, Stream};

on_simulator_and_gpu!(
    a_block_is_reused_only_after_every_recorded_stream,
    recording_the_freeing_stream_does_not_delay_reuse,
    a_recorded_stream_that_is_capturing_holds_the_block_for_its_graph,
    a_recorded_block_does_not_shrink_in_place,
    recorded_frees_keep_the_pool_bounded,
    only_a_live_block_can_be_recorded,
);

fn record(route: &Route, block: &Block, stream: &Stream) {
    route
        .subject
        .record_stream(NonNull::new(block.ptr()).unwrap(), route.placement, stream)
        .unwrap();
}

fn a_block_is_reused_only_after_every_recorded_stream(rig: &Rig) {
    for (placement, size, last) in
        [(Gpu, 4 * KIB, 0), (Gpu, MIB, 1), (CpuPinned, 4 * KIB, 1), (CpuPinned, MIB, 0)]
    {
        let subject =
            Subject::new(rig.builder().limit(placement, 2 * MIB).reclaim_timeout(Duration::ZERO));
        let (route, readers) =
            (subject.on_new_stream(placement), [subject.stream(), subject.stream()]);
        let block = route.allocate(size);
        readers.iter().for_each(|reader| record(&route, &block, reader));
        // Work that is queued between the record and the free counts too.
        let mut stalls = readers.each_ref().map(|reader| Some(rig.stall(reader)));
        let freed = route.free(block);
        assert_eq!((route.stats().live_blocks, route.stats().pending_bytes), (0, size));
        stalls[1 - last] = None;
        readers[1 - last].synchronize().unwrap();

        let blocks = Vec::from_iter(std::iter::from_fn(|| route.try_allocate(size, 1).ok()));
        assert!(!blocks.is_empty() && !blocks.iter().any(|block| overlap(&block.range(), &freed)));
        route.free_all(blocks);
        subject.log.clear();
        drop((stalls, readers));
        route.free(route.waiting(Duration::from_secs(10)).allocate(2 * MIB));
        subject.assert_clean();
    }
}

fn recording_the_freeing_stream_does_not_delay_reuse(rig: &Rig) {
    let route = Subject::new(rig.builder()).on_new_stream(Gpu);
    let (block, _stall) = (route.allocate(MIB), rig.stall(route.stream()));
    record(&route, &block, route.stream());
    assert_eq!(route.free(block), route.free(route.allocate(MIB)));
}

fn a_recorded_stream_that_is_capturing_holds_the_block_for_its_graph(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let (route, reader) = (subject.on_new_stream(Gpu), subject.stream());
    let block = route.allocate(MIB);
    let graph = capture(&reader, || (record(&route, &block, &reader), route.free(block)));
    assert_eq!(route.stats().graph_held_bytes, MIB);
    drop(graph);
    wait_until(|| route.stats().graph_held_bytes == 0);
    subject.assert_clean();
}

fn a_recorded_block_does_not_shrink_in_place(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let route = subject.on_new_stream(Gpu);
    let mut blocks = [(); 2].map(|()| route.allocate(4 * MIB));
    record(&route, &blocks[0], &subject.stream());
    assert_eq!(blocks.each_mut().map(|block| route.resize_in_place(block, 2 * MIB)), [false, true]);
    route.free_all(blocks);
}

fn recorded_frees_keep_the_pool_bounded(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let (route, reader) = (subject.on_new_stream(CpuPinned), subject.stream());
    for _ in 0..5000 {
        let block = route.allocate(4 * KIB);
        record(&route, &block, &reader);
        route.free(block);
    }
    let stats = route.stats();
    assert!(stats.reserved_bytes <= 4 * MIB && stats.metadata_bytes < 512 * KIB, "{stats:?}");
}

fn only_a_live_block_can_be_recorded(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let (route, reader) = (subject.on_new_stream(Gpu), subject.stream());
    let block = route.allocate(MIB);
    let address = NonNull::new(block.ptr()).unwrap();
    let wrong_placement = subject.record_stream(address, CpuPinned, &reader);
    route.free(block);
    for result in [wrong_placement, subject.record_stream(address, Gpu, &reader)] {
        assert!(matches!(result, Err(Error::InvalidArgument { .. })), "{result:?}");
    }
    subject.assert_clean();
}
