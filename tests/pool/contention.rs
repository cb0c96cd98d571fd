//! Threads that keep meeting at the central heap get their large blocks from their own shards.

use crate::support::Rig;
use crate::support::subject::{Block, KIB, MIB, Route, Subject, overlap, within};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};

on_simulator_and_gpu!(
    a_contended_streams_large_blocks_are_checked_and_fenced_as_any_others,
    what_a_contended_stream_keeps_serves_others_at_the_limit,
);

const LIMIT: usize = 64 * MIB;

/// A route whose stream has lost many races for the central heap. That shows in a large block that
/// cannot grow where it lies, as one in the otherwise empty central heap could.
pub fn contended(rig: &Rig, placement: MemoryPlacement) -> Route {
    let subject = Subject::new(rig.builder().limit(placement, LIMIT));
    // Its frees need no fence yet, so it spends its time at the lock.
    let route = subject.route(placement, Some(&subject.create_stream().unwrap()));
    let is_kept_apart = || {
        let mut block = route.allocate(2 * MIB);
        let grew = route.resize_in_place(&mut block, 3 * MIB);
        route.free(block);
        !grew
    };
    assert!(!is_kept_apart());
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        // Several, so that on a busy machine one of them runs at the same time as the route.
        for _ in 0..4 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    _ = subject.stats(placement);
                }
            });
        }
        let contend = scope.spawn(|| {
            within(Duration::from_secs(60), || {
                route.churn(1000, MIB);
                is_kept_apart()
            })
        });
        let outcome = contend.join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
    route
}

fn a_contended_streams_large_blocks_are_checked_and_fenced_as_any_others(rig: &Rig) {
    for placement in [Gpu, CpuPinned] {
        let route = contended(rig, placement);
        let other = route.subject.on_new_stream(placement);
        let sizes = [65 * KIB, 300 * KIB, MIB + 1, 5 * MIB];
        let blocks =
            [1, 4096].map(|align| sizes.map(|size| route.try_allocate(size, align).unwrap()));
        assert!(blocks[1].iter().all(|block| block.address % 4096 == 0));
        let blocks: Vec<Block> = blocks.into_iter().flatten().collect();
        let live: usize = blocks.iter().map(|block| block.size().next_multiple_of(256)).sum();
        assert_eq!(route.stats().live_bytes, live);
        for block in &blocks {
            let (address, block_start) = (block.range().end - 1, block.address);
            // SAFETY: no block starts there.
            let refused = unsafe { route.free_at(address, block.layout) };
            assert_eq!(
                refused,
                Err(streamalloc::Error::InteriorPointer { address, block: block_start })
            );
        }
        route.subject.take_errors();
        route.subject.check_invariants();

        let stall = rig.stall(route.stream());
        let freed: Vec<_> = blocks.into_iter().map(|block| route.free(block)).collect();
        let hasty = other.waiting(Duration::ZERO);
        let taken: Vec<_> = std::iter::from_fn(|| hasty.try_allocate(128 * KIB, 1).ok()).collect();
        assert!(!taken.iter().any(|new| freed.iter().any(|old| overlap(&new.range(), old))));
        assert!(!taken.is_empty());
        drop(stall);
        other.free_all(taken);
        route.subject.take_errors();
        route.subject.assert_clean();
    }
}

fn what_a_contended_stream_keeps_serves_others_at_the_limit(rig: &Rig) {
    for placement in [Gpu, CpuPinned] {
        let route = contended(rig, placement);
        let other = route.subject.on_new_stream(placement);
        // Freed on a stream that never contended.
        other.free_all(route.allocate_many(4, 4 * MIB));
        route.free_all(route.allocate_many(16, 4 * MIB));
        other.churn(1, LIMIT);
        route.subject.assert_clean();
    }
}
