//! Seeing where memory went: counters, tags, snapshots, the allocation log, and trimming.

use crate::support::subject::{FOREVER, KIB, MIB, Route, Subject, eventually};
use crate::support::{Rig, target::Target};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use streamalloc::MemoryPlacement::{Cpu, CpuPinned, Gpu};
use streamalloc::allocator_api2::vec::Vec as VecIn;
use streamalloc::{Error, MemoryStats, MemoryUsage, StreamAllocatorAdaptor};

on_every_back_end!(
    peaks_hold_until_reset_and_totals_only_rise,
    bytes_are_counted_by_usage,
    the_largest_free_block_follows_merging,
    counters_are_read_at_one_instant,
    trimming_keeps_live_blocks_and_stops_at_its_target,
    the_allocation_log_has_a_row_for_each_operation,
);
on_simulator_and_gpu!(bytes_move_from_live_through_pending_or_graph_held_to_idle);

/// Live, pending, graph-held and idle bytes, which must be all there are.
fn parts(s: MemoryStats) -> [usize; 4] {
    let parts = [s.live_bytes, s.pending_bytes, s.graph_held_bytes, s.cached_bytes + s.free_bytes];
    assert_eq!(parts.iter().sum::<usize>(), s.reserved_bytes);
    parts
}

/// Flushes until the route's frees have been seen to finish.
fn settle(route: &Route) {
    eventually(|| {
        route.stream().flush().unwrap();
        route.stats().pending_bytes == 0
    });
}

fn bytes_move_from_live_through_pending_or_graph_held_to_idle(rig: &Rig) {
    let subject = Subject::new(rig.builder().reserve(CpuPinned, 8 * MIB));
    let route = subject.on_new_stream(CpuPinned);
    let mebibytes = || parts(route.stats()).map(|bytes| bytes / MIB);
    let [one, two] = [MIB, 2 * MIB].map(|size| route.allocate(size));
    assert_eq!(mebibytes(), [3, 0, 0, 5]);

    let stall = rig.stall(route.stream());
    route.free(one);
    assert_eq!(mebibytes(), [2, 1, 0, 5]);
    drop(stall);
    settle(&route);
    assert_eq!(mebibytes(), [2, 0, 0, 6]);

    rig.begin_capture(route.stream());
    route.free(two);
    let graph = rig.end_capture(route.stream());
    assert_eq!(mebibytes(), [0, 0, 2, 6]);
    drop(graph);
    eventually(|| route.stats().graph_held_bytes == 0);
    subject.assert_clean();
}

fn peaks_hold_until_reset_and_totals_only_rise(target: Target) {
    for &placement in target.placements() {
        let subject = target.subject();
        let route = subject.on_new_stream(placement);
        let kept = route.allocate(KIB);
        route.churn(1, 6 * MIB);
        let high = route.stats().reserved_bytes;
        subject.trim().unwrap();
        let before = route.stats();
        assert!(before.reserved_bytes < high);
        assert_eq!((before.peak_live_bytes, before.peak_reserved_bytes), (6 * MIB + KIB, high));

        subject.reset_peaks();
        let after = route.stats();
        assert_eq!((after.peak_live_bytes, after.peak_reserved_bytes), (KIB, after.reserved_bytes));
        let totals = (after.total_allocations, after.total_frees, after.total_allocated_bytes);
        assert_eq!(totals, (2, 1, 6 * MIB + KIB));
        route.free(kept);
    }
}

fn bytes_are_counted_by_usage(target: Target) {
    let subject = target.subject();
    for route in target.placements().iter().flat_map(|&placement| subject.routes(placement)) {
        let by_usage = || MemoryUsage::ALL.map(|usage| route.stats().live_bytes_for(usage));
        let sizes = [KIB, 2 * KIB, 128 * KIB, 256 * KIB];
        let allocate = |(usage, size)| Route { usage, ..route.clone() }.allocate(size);
        let blocks: Vec<_> = MemoryUsage::ALL.into_iter().zip(sizes).map(allocate).collect();
        assert_eq!(by_usage(), sizes);
        route.free_all(blocks);
        assert_eq!(by_usage(), [0; 4]);
    }
}

fn the_largest_free_block_follows_merging(target: Target) {
    let subject = Subject::new(target.builder().limit(Cpu, 4 * MIB).reserve(Cpu, 4 * MIB));
    let route = subject.on_new_stream(Cpu);
    assert_eq!(route.stats().largest_free_block, 4 * MIB);
    let mut blocks = [(); 4].map(|()| route.allocate(MIB));
    assert_eq!(route.stats().largest_free_block, 0);
    blocks.sort_by_key(|block| block.address);
    let [first, second, third, fourth] = blocks;
    for (block, largest) in [(first, 1), (third, 1), (second, 3), (fourth, 4)] {
        route.free(block);
        settle(&route);
        assert_eq!(route.stats().largest_free_block, largest * MIB);
    }
}

fn counters_are_read_at_one_instant(target: Target) {
    let subject = Subject::new(target.builder().limit(Cpu, 8 * MIB).reclaim_timeout(FOREVER));
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let workers = subject.routes(Cpu).map(|route| scope.spawn(move || route.churn(3000, MIB)));
        scope.spawn(|| {
            while !done.load(Relaxed) {
                let stats = subject.stats(Cpu);
                assert_eq!(parts(stats)[0], (stats.total_allocations - stats.total_frees) * MIB);
                assert!(stats.live_blocks <= 2 && stats.reserved_bytes <= 8 * MIB);
                subject.trim().unwrap();
            }
        });
        let finished = workers.map(|worker| worker.join().is_ok());
        done.store(true, Relaxed);
        assert_eq!(finished, [true; 2]);
    });
    subject.assert_clean();
}

fn trimming_keeps_live_blocks_and_stops_at_its_target(target: Target) {
    let subject = target.subject();
    let route = subject.on_new_stream(CpuPinned);
    let mut kept = route.allocate(2 * MIB).filled(7);
    route.free_all(route.allocate_many(7, 2 * MIB));
    let reserved = route.stats().reserved_bytes;
    let trim_to = |bytes| subject.trim_to(bytes).map(|()| route.stats().reserved_bytes).unwrap();
    assert_eq!(trim_to(reserved), reserved);
    assert!((2 * MIB + 1..reserved).contains(&trim_to(reserved - 1)));
    assert!(trim_to(6 * MIB) <= 6 * MIB);
    assert_eq!(trim_to(0), 2 * MIB);
    assert!(kept.holds(7));
    route.free(kept);
    subject.assert_clean();
}

fn the_allocation_log_has_a_row_for_each_operation(target: Target) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pinned.csv");
    let subject = Subject::new(target.builder().log_allocations(CpuPinned, &path));
    let [streamless, ordered] = subject.routes(CpuPinned);
    let mut expected = Vec::new();
    for route in [&ordered, &ordered, &streamless] {
        let (address, has_stream) = (route.free(route.allocate(100)).start, route.stream.is_some());
        expected
            .extend(["allocate", "free"].map(|a| (format!("{a},{address:#x},100"), has_stream)));
    }
    ordered.try_allocate(1 << 60, 1).unwrap_err();
    expected.push((format!("allocate failure,0x0,{}", 1_u64 << 60), true));
    subject.route(Cpu, None).churn(1, 100);

    let log = std::fs::read_to_string(&path).unwrap();
    assert_eq!(log.lines().next(), Some("Thread,Time,Action,Pointer,Size,Stream"));
    let rows = log.lines().skip(1).map(|row| row.split(',').collect::<Vec<_>>());
    let rows: Vec<_> = rows.map(|row| (row[2..5].join(","), row[5] != "0x0")).collect();
    assert_eq!(rows, expected);
}

#[test]
fn an_allocation_log_that_cannot_be_made_fails_the_build() {
    let folder = tempfile::tempdir().unwrap();
    let logging = |name| Target(None).builder().log_allocations(Cpu, folder.path().join(name));
    assert!(matches!(logging("missing/log.csv").build(), Err(Error::Log { .. })));
    let shared = logging("log.csv").log_allocations(Gpu, folder.path().join("log.csv"));
    assert!(matches!(shared.build(), Err(Error::InvalidArgument { .. })));
}

#[test]
fn a_snapshot_lists_blocks_by_size_and_sums_them_by_tag() {
    let subject = Subject::new(Target(None).builder().limit(CpuPinned, 4 * MIB));
    let plain = StreamAllocatorAdaptor::new(subject.pinned(), subject.stream());
    let [weights, batch] = ["weights", "batch"].map(|tag| plain.tagged(tag).unwrap());
    let again = plain.tagged("batch").unwrap();
    let requests = [(&batch, KIB), (&weights, MIB), (&plain, 256), (&again, 2 * KIB)];
    let vecs = requests.map(|(adaptor, size)| VecIn::<u8, _>::with_capacity_in(size, adaptor));

    let snapshot = subject.snapshot();
    let listed = snapshot.blocks().iter().map(|b| (b.address, b.size, b.tag.as_deref()));
    let expected = [(1, Some("weights")), (3, Some("batch")), (0, Some("batch")), (2, None)];
    assert!(listed.eq(expected.map(|(i, tag)| (vecs[i].as_ptr().addr(), vecs[i].capacity(), tag))));
    assert_eq!(snapshot.bytes_by_tag(CpuPinned), [("batch", 3 * KIB), ("weights", MIB)].into());
    assert_eq!(snapshot.stats(CpuPinned), subject.stats(CpuPinned));

    let table = snapshot.to_string();
    let has_row = |row: &str| table.lines().any(|line| line.split_whitespace().eq(row.split(' ')));
    assert!(has_row("placement reserved live pending cached graph-held free limit"), "{table}");
    assert!(has_row("CpuPinned 3.0 KiB batch"), "{table}");
    assert!(
        has_row(&format!("CpuPinned 1.0 MiB {:p} Generic weights", vecs[1].as_ptr())),
        "{table}"
    );
}
