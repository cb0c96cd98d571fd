//! What a pool reserves stays near what is live, whatever the pattern and however many streams.

use crate::support::Rig;
use crate::support::subject::{Block, KIB, MIB, Route, Subject};
use fastrand::Rng;
use std::ops::Range;
use streamalloc::MemoryPlacement::{Cpu, CpuPinned, Gpu};
use streamalloc::{MemoryPool, sim::Simulator};

on_simulator_and_gpu!(
    small_survivors_hold_little_of_what_large_blocks_used,
    streams_that_keep_a_block_each_leave_room_for_a_large_one,
    scattered_idle_memory_serves_a_pool_that_is_nearly_full,
    many_streams_settle_at_a_small_footprint,
    tiny_pinned_rows_cost_little_more_than_their_bytes,
    bookkeeping_goes_back_with_its_blocks,
);

/// Blocks on random streams, freed at random to keep the live bytes under a ceiling.
struct Churn {
    routes: Vec<Route>,
    /// Equally likely in each doubling.
    sizes: Range<usize>,
    ceiling: usize,
    live: Vec<(usize, Block)>,
    bytes: usize,
    random: Rng,
}

impl Churn {
    fn new(subject: &Subject, streams: usize, sizes: Range<usize>, ceiling: usize) -> Self {
        let routes = (0..streams).map(|_| subject.on_new_stream(Gpu)).collect();
        Self { routes, sizes, ceiling, live: Vec::new(), bytes: 0, random: Rng::with_seed(1) }
    }

    /// Returns how many of the blocks were refused.
    fn run(&mut self, blocks: usize) -> usize {
        (0..blocks).filter(|_| !self.step()).count()
    }

    fn step(&mut self) -> bool {
        let [least, most] = [self.sizes.start, self.sizes.end].map(|size| size as f64);
        let size = (least * (most / least).powf(self.random.f64())) as usize;
        while self.bytes + size > self.ceiling {
            let (route, block) = self.live.swap_remove(self.random.usize(..self.live.len()));
            self.bytes -= self.routes[route].free(block).len();
        }
        let route = self.random.usize(..self.routes.len());
        match self.routes[route].try_allocate(size, 256) {
            Ok(block) => self.live.push((route, block)),
            Err(error) if error.is_out_of_memory() => return false,
            Err(error) => panic!("{error}"),
        }
        self.bytes += size;
        true
    }

    fn finish(self) {
        self.live.into_iter().for_each(|(route, block)| _ = self.routes[route].free(block));
    }
}

fn small_survivors_hold_little_of_what_large_blocks_used(rig: &Rig) {
    for placement in [Gpu, CpuPinned] {
        let subject = Subject::new(rig.builder().limit(placement, 1152 * MIB));
        let route = subject.on_new_stream(placement);
        route.churn(1, 1088 * MIB);
        let pairs = (0..16).map(|_| (route.allocate(64 * MIB), route.allocate(128 * KIB)));
        let (large, small): (Vec<_>, Vec<_>) = pairs.unzip();
        route.free_all(large);
        subject.trim().unwrap();
        assert!(route.stats().reserved_bytes <= 16 * MIB, "{:?}", route.stats());
        route.churn(1, 192 * MIB);
        route.free_all(small);
        subject.assert_clean();
    }
}

fn streams_that_keep_a_block_each_leave_room_for_a_large_one(rig: &Rig) {
    for placement in [Gpu, CpuPinned] {
        let subject = Subject::new(rig.builder().limit(placement, 64 * MIB));
        let routes: Vec<_> = (0..32).map(|_| subject.on_new_stream(placement)).collect();
        let kept: Vec<_> = routes.iter().map(|route| route.allocate(70_000)).collect();
        subject.on_new_stream(placement).churn(1, 8 * MIB);
        routes.iter().zip(kept).for_each(|(route, block)| _ = route.free(block));
        subject.assert_clean();
    }
}

fn scattered_idle_memory_serves_a_pool_that_is_nearly_full(rig: &Rig) {
    const LIMIT: usize = 4096 * MIB;
    // A real driver takes milliseconds to move a large block's pieces.
    let blocks = if matches!(rig, Rig::Gpu(_)) { 3000 } else { 20_000 };
    for (percent_live, most_refused) in [(80, 0), (90, blocks / 100 - 1)] {
        let subject = Subject::new(rig.builder().limit(Gpu, LIMIT));
        let mut churn = Churn::new(&subject, 2, 4 * KIB..256 * MIB, LIMIT / 100 * percent_live);
        let refused = churn.run(blocks);
        assert!(refused <= most_refused, "{refused} refused with {percent_live}% live");
        churn.finish();
        subject.take_errors();
        subject.assert_clean();
    }
}

fn many_streams_settle_at_a_small_footprint(rig: &Rig) {
    for (streams, live, most) in [(8, 64 * MIB, 2.4), (64, 512 * MIB, 1.6)] {
        let subject = Subject::new(rig.builder());
        let mut churn = Churn::new(&subject, streams, 256..15 * MIB, live);
        let [early, late] = [(); 2].map(|()| {
            assert_eq!(churn.run(50_000), 0);
            subject.stats(Gpu).peak_reserved_bytes as f64 / live as f64
        });
        assert!(late <= most && late <= early * 1.15, "{streams} streams: {early}, then {late}");
        churn.finish();
        subject.assert_clean();
    }
}

fn tiny_pinned_rows_cost_little_more_than_their_bytes(rig: &Rig) {
    const ROWS: usize = 1_000_000;
    let subject = Subject::new(rig.builder());
    let route = subject.on_new_stream(CpuPinned);
    let rows = route.allocate_many(ROWS, 16);
    let stats = route.stats();
    assert!(stats.reserved_bytes + stats.metadata_bytes <= 24 * ROWS, "{stats:?}");
    route.free_all(rows);
    subject.assert_clean();
}

fn bookkeeping_goes_back_with_its_blocks(rig: &Rig) {
    for placement in [Gpu, Cpu] {
        let subject = Subject::new(rig.builder());
        let route = subject.on_new_stream(placement);
        let trimmed = || subject.trim().map(|()| route.stats().metadata_bytes).unwrap();
        route.churn(1, 256);
        let before = trimmed();

        let pairs = (0..250_000).map(|_| (route.allocate(256), route.allocate(256)));
        let (even, odd): (Vec<_>, Vec<_>) = pairs.unzip();
        let full = route.stats().metadata_bytes;
        assert!(full > before);
        route.free_all(even);
        let holed = trimmed();
        assert!(holed <= full + full / 4, "holes took it from {full} to {holed}");
        route.free_all(odd);
        let after = trimmed();
        assert!(after <= before + (full - before) / 4, "{before}, {full}, then {after}");
        subject.assert_clean();
    }
}

#[test]
fn streams_that_only_allocate_share_new_memory_without_waiting_for_a_fence() {
    for has_freed in [false, true] {
        let simulator = Simulator::new();
        let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
        let routes: Vec<_> = (0..32).map(|_| subject.on_new_stream(Gpu)).collect();
        routes[0].churn(has_freed.into(), 70_000);
        // As if the thread that fences other streams never got a core.
        let trap = simulator.trap("record");
        let kept: Vec<_> = routes.iter().map(|route| route.allocate(70_000)).collect();
        let reserved = subject.stats(Gpu).reserved_bytes;
        drop(trap);
        assert!(reserved <= 6 * MIB, "{reserved}");
        routes.iter().zip(kept).for_each(|(route, block)| _ = route.free(block));
        subject.assert_clean();
    }
}

#[test]
fn a_pool_of_many_gibibytes_grows_in_larger_steps() {
    const BLOCK_COUNT: usize = 4096;
    let simulator = Simulator::new();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
    let route = subject.on_new_stream(Gpu);
    let blocks = route.allocate_many(BLOCK_COUNT, 2 * MIB);
    let stats = route.stats();
    // Without a minimum step, each block would be one growth.
    assert!(stats.driver_allocations <= BLOCK_COUNT * 4 / 5, "{stats:?}");
    assert!(stats.reserved_bytes <= stats.live_bytes + stats.live_bytes / 1024, "{stats:?}");
    route.free_all(blocks);
    subject.assert_clean();
}

#[test]
fn large_blocks_reuse_the_idle_memory_of_small_ones() {
    const BURST_BYTES: usize = 256 * MIB;
    let subject = Subject::new(MemoryPool::builder().simulator(&Simulator::new()));
    let route = subject.on_new_stream(Gpu);
    for size in [256 * KIB, 64 * MIB] {
        route.free_all(route.allocate_many(BURST_BYTES / size, size));
    }
    let stats = route.stats();
    assert!(stats.peak_reserved_bytes <= BURST_BYTES * 3 / 2, "{stats:?}");
}
