//! No early reuse: a freed block goes to no new use that could overtake queued work.

use crate::support::subject::{Block, KIB, MIB, Route, Subject, is_all, overlap};
use crate::support::{Rig, target::Target};
use std::ops::Range;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::allocator_api2::{alloc::Allocator, vec::Vec as VecIn};

on_simulator_and_gpu!(
    a_dropped_vec_is_not_overwritten_before_its_upload,
    a_grown_vec_leaves_its_old_bytes_for_the_upload,
    a_shrunk_vec_leaves_its_old_bytes_for_the_upload,
    a_shrunk_vec_does_not_regrow_over_the_upload,
    bytes_cut_off_on_one_stream_outlast_a_free_on_another,
    a_device_block_goes_to_no_other_stream_early,
    a_new_stream_with_an_old_handle_gets_nothing_early,
    a_free_without_a_stream_covers_all_queued_work,
    a_stalled_stream_does_not_make_another_grow_or_poll,
    a_producer_and_a_consumer_stay_bounded,
    device_memory_is_reused_at_once_on_its_own_stream,
    a_device_block_does_not_grow_into_unfinished_bytes_during_a_capture,
);

const FIRST: u8 = 0x11;
const SIZES: [usize; 2] = [4 * KIB, 512 * KIB];

/// A pool small enough to fill, which gives up on pending frees at once.
fn tight_pool(rig: &Rig, placement: MemoryPlacement) -> Subject {
    let builder = rig.builder().limit(placement, 4 * MIB).reserve(placement, 4 * MIB);
    Subject::new(builder.reclaim_timeout(Duration::ZERO))
}

/// Takes every block that the route will give, overwrites it, and frees it again. The limit makes
/// the pool reclaim, split and merge all that it thinks is idle.
fn exhaust(route: &Route, size: usize) -> Vec<Range<usize>> {
    let blocks = std::iter::from_fn(|| route.try_allocate(size, 1).ok());
    let scribble = |block: Block| if route.placement == Gpu { block } else { block.filled(0xEE) };
    let blocks: Vec<_> = blocks.map(scribble).collect();
    route.subject.log.clear();
    blocks.into_iter().map(|block| route.free(block)).collect()
}

#[track_caller]
fn assert_withheld(routes: &[&Route], freed: &Range<usize>) {
    let mut taken = 0;
    for size in [freed.len(), 20 * KIB, 300 * KIB] {
        let blocks: Vec<_> = routes.iter().flat_map(|route| exhaust(route, size)).collect();
        assert!(!blocks.iter().any(|block| overlap(block, freed)), "reused early");
        taken += blocks.len();
    }
    assert!(taken > 0);
}

/// Queues an upload from a pinned `Vec` on a stalled stream, lets `disturb` have the `Vec`, then
/// overwrites all the memory that two streams can get.
fn upload_survives(
    rig: &Rig,
    disturb: impl for<'a> Fn(VecIn<u8, &'a dyn Allocator>) -> Option<VecIn<u8, &'a dyn Allocator>>,
) {
    for size in SIZES {
        let subject = tight_pool(rig, CpuPinned);
        let (a, b) = (subject.on_new_stream(CpuPinned), subject.on_new_stream(CpuPinned));
        let device = subject.route(Gpu, Some(a.stream()));
        let (uploaded, mut result) = (device.allocate(size), a.allocate(size).filled(0));
        let adaptor = subject.adaptor(CpuPinned, a.stream());
        let mut batch = VecIn::with_capacity_in(size, &*adaptor);
        batch.resize(size, FIRST);

        let stall = rig.stall(a.stream());
        // SAFETY: the pool keeps its memory mapped until `assert_clean`.
        unsafe {
            rig.copy(a.stream(), uploaded.ptr(), batch.as_ptr(), size);
            rig.copy(a.stream(), result.ptr(), uploaded.ptr(), size);
        }
        let kept = disturb(batch);
        assert!(!exhaust(&b, size).is_empty());
        exhaust(&a, size);
        drop(stall);
        a.stream().synchronize().unwrap();

        assert!(result.holds(FIRST), "the upload of {size} bytes was overwritten");
        assert!(kept.is_none_or(|batch| is_all(&batch[..100], FIRST)));
        a.free(result);
        device.free(uploaded);
        subject.assert_clean();
    }
}

fn a_dropped_vec_is_not_overwritten_before_its_upload(rig: &Rig) {
    upload_survives(rig, |_| None);
}

fn a_grown_vec_leaves_its_old_bytes_for_the_upload(rig: &Rig) {
    upload_survives(rig, |mut batch| {
        // A neighbour, so that the `Vec` has to move.
        let _wall = VecIn::<u8, _>::with_capacity_in(batch.len(), *batch.allocator());
        batch.resize(2 * batch.len(), 0xEE);
        Some(batch)
    });
}

fn a_shrunk_vec_leaves_its_old_bytes_for_the_upload(rig: &Rig) {
    upload_survives(rig, |mut batch| {
        batch.truncate(100);
        batch.shrink_to_fit();
        Some(batch)
    });
}

fn a_shrunk_vec_does_not_regrow_over_the_upload(rig: &Rig) {
    upload_survives(rig, |mut batch| {
        batch.truncate(100);
        batch.shrink_to_fit();
        batch.resize(200, 0xEE);
        batch.resize(4 * KIB, 0xEE);
        Some(batch)
    });
}

fn bytes_cut_off_on_one_stream_outlast_a_free_on_another(rig: &Rig) {
    for size in SIZES {
        let subject = tight_pool(rig, CpuPinned);
        let (a, b) = (subject.on_new_stream(CpuPinned), subject.on_new_stream(CpuPinned));
        let mut block = a.allocate(size);
        let cut = block.address + 100..block.range().end;
        let _stall = rig.stall(a.stream());
        // A block that cannot shrink where it is would be moved, and freed whole on A.
        if a.resize_in_place(&mut block, 100) {
            b.free(block)
        } else {
            a.free(block)
        };
        assert_withheld(&[&b], &cut);
    }
}

fn a_device_block_goes_to_no_other_stream_early(rig: &Rig) {
    for size in SIZES {
        let subject = tight_pool(rig, Gpu);
        let [a, b, c] = [(); 3].map(|()| subject.on_new_stream(Gpu));
        let [before, block, after] = [(); 3].map(|()| a.allocate(size));
        let stall = rig.stall(a.stream());
        let freed = a.free(block);
        // Finished neighbours must not carry it along when they merge.
        b.free(before);
        c.free(after);
        assert_withheld(&[&b, &c, &subject.route(Gpu, None)], &freed);
        drop(stall);
        subject.assert_clean();
    }
}

fn a_new_stream_with_an_old_handle_gets_nothing_early(rig: &Rig) {
    for (placement, size) in [CpuPinned, Gpu].into_iter().flat_map(|p| SIZES.map(|size| (p, size)))
    {
        let subject = tight_pool(rig, placement);
        let a = subject.on_new_stream(placement);
        let (block, handle) = (a.allocate(size), a.stream().as_raw());
        let stall = rig.stall(a.stream());
        let freed = a.free(block);
        drop(a);
        let b = subject.on_new_stream(placement);
        // CUDA is free to choose another handle.
        assert!(b.stream().as_raw() == handle || Target(Some(rig)).is_gpu());
        assert_withheld(&[&b], &freed);
        drop(stall);
        subject.assert_clean();
    }
}

fn a_free_without_a_stream_covers_all_queued_work(rig: &Rig) {
    for size in SIZES {
        let subject = tight_pool(rig, CpuPinned);
        let [streamless, a] = subject.routes(CpuPinned);
        let b = subject.on_new_stream(CpuPinned);
        let mut block = streamless.allocate(size).filled(FIRST);
        let stall = rig.stall(a.stream());
        // SAFETY: the pool keeps its memory mapped until `assert_clean`.
        unsafe { rig.increment(a.stream(), block.ptr().cast(), size / 4) };
        assert!(block.holds(FIRST));
        let freed = streamless.free(block);
        assert_withheld(&[&b, &streamless, &a], &freed);
        drop(stall);
        a.stream().synchronize().unwrap();

        // SAFETY: the memory is still mapped, and no block has had it since.
        let seen: &[u32] = unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(freed.start), size / 4)
        };
        assert!(seen.iter().all(|&value| value == u32::from_ne_bytes([FIRST; 4]) + 1));
        subject.assert_clean();
    }
}

/// How much a pool may keep in rotation. A real fence takes as long as the machine likes.
fn rotation(rig: &Rig) -> usize {
    if Target(Some(rig)).is_gpu() { 256 * MIB } else { 24 * MIB }
}

fn a_stalled_stream_does_not_make_another_grow_or_poll(rig: &Rig) {
    const PAIRS: usize = 500_000;
    for placement in [CpuPinned, Gpu] {
        let subject = Subject::new(rig.builder());
        let (a, b) = (subject.on_new_stream(placement), subject.on_new_stream(placement));
        // Blocks of B's too, so that the stalled fence is one that B comes across.
        let blocks = [&a, &b].map(|route| route.allocate(4 * KIB));
        let simulator = Target(Some(rig)).simulator();
        let queries = || simulator.map_or(0, |simulator| simulator.calls("query"));
        let (stall, before) = (rig.stall(a.stream()), queries());
        a.free_all(blocks);
        a.stream().flush().unwrap();
        b.churn(PAIRS, 4 * KIB);
        assert!(b.stats().peak_reserved_bytes <= rotation(rig), "{:?}", b.stats());
        assert!(queries() - before < PAIRS / 25, "{} queries", queries() - before);
        drop(stall);
        subject.assert_clean();
    }
}

fn a_producer_and_a_consumer_stay_bounded(rig: &Rig) {
    for placement in [CpuPinned, Gpu] {
        let subject = Subject::new(rig.builder());
        for (from, to) in subject.routes(placement).iter().zip(&subject.routes(placement)) {
            let (sender, receiver) = mpsc::sync_channel(4);
            thread::scope(|scope| {
                scope.spawn(|| to.free_all(receiver.into_iter().flatten()));
                for _ in 0..2000 {
                    let batch = [300, 300, 4 * KIB, 20 * KIB, 64 * KIB, 100 * KIB, 300 * KIB];
                    sender.send(batch.map(|size| from.allocate(size))).unwrap();
                }
                drop(sender);
            });
            let stats = from.stats();
            assert!(stats.total_allocated_bytes > 900 * MIB);
            assert!(stats.peak_reserved_bytes <= rotation(rig), "{stats:?}");
        }
        subject.assert_clean();
    }
}

fn device_memory_is_reused_at_once_on_its_own_stream(rig: &Rig) {
    let subject = tight_pool(rig, Gpu);
    let route = subject.on_new_stream(Gpu);
    let _stall = rig.stall(route.stream());
    route.churn(100, 4 * MIB);
    assert_eq!((route.stats().total_allocations, route.stats().pending_bytes), (100, 0));
}

fn a_device_block_does_not_grow_into_unfinished_bytes_during_a_capture(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let route = subject.on_new_stream(Gpu);
    let earlier = route.allocate(256);
    let stall = rig.stall(route.stream());
    let freed = route.free(earlier);
    let mut block = route.allocate(10);
    assert!(overlap(&block.range(), &freed));
    rig.begin_capture(route.stream());
    let grew = route.resize_in_place(&mut block, 256);
    drop((rig.end_capture(route.stream()), stall));
    assert!(!grew);
    route.free(block);
    subject.assert_clean();
}
