//! Seeded operations on the slabs and the span heap, checked against a map of the live blocks.
//!
//! The live count rises and falls far enough that each metadata array grows, shrinks with
//! survivors in it, and grows again.

use crate::support::subject::{Block, KIB, MIB, Route, Subject};
use fastrand::Rng;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use streamalloc::MemoryPlacement::{self, Cpu, Gpu};
use streamalloc::{MemoryPool, sim::Simulator};

struct Model {
    routes: [Route; 3],
    sizes: RangeInclusive<usize>,
    blocks: Vec<Block>,
    /// The end address of each live block, by start address.
    ranges: BTreeMap<usize, usize>,
    random: Rng,
}

impl Model {
    /// Each power of two in `sizes` is about equally likely.
    fn choose_size(&mut self) -> usize {
        let power = self.random.u32(self.sizes.start().ilog2()..=self.sizes.end().ilog2());
        self.random.usize(1 << power..2 << power).clamp(*self.sizes.start(), *self.sizes.end())
    }

    fn insert_block(&mut self, block: Block) {
        let range = block.range();
        let below = self.ranges.range(..range.end).next_back();
        assert!(below.is_none_or(|(_, &end)| end <= range.start), "{block:?} overlaps {below:?}");
        assert!(block.address.is_multiple_of(block.layout.align()), "{block:?} is misaligned");
        self.ranges.insert(range.start, range.end);
        self.blocks.push(block);
    }

    fn remove_block(&mut self, index: usize) -> Block {
        let block = self.blocks.swap_remove(index);
        self.ranges.remove(&block.address);
        block
    }

    /// Allocates, frees and resizes at random until `live_count` blocks are live.
    fn run_until(&mut self, live_count: usize) {
        while self.blocks.len() != live_count {
            let (route, size) = (self.random.usize(..self.routes.len()), self.choose_size());
            let allocates = (self.blocks.len() < live_count) == (self.random.u8(..4) > 0);
            if allocates || self.blocks.is_empty() {
                let align = if self.random.u8(..8) == 0 { 1 << self.random.u32(..14) } else { 1 };
                self.insert_block(self.routes[route].try_allocate(size, align).unwrap());
                continue;
            }
            let index = self.random.usize(..self.blocks.len());
            let mut block = self.remove_block(index);
            if self.random.u8(..8) == 0 {
                self.routes[route].resize_in_place(&mut block, size);
                self.insert_block(block);
            } else {
                self.routes[route].free(block);
            }
        }
    }

    fn check_pool(&self) {
        let stats = self.routes[0].stats();
        self.routes[0].subject.check_invariants();
        assert_eq!(stats.live_blocks, self.blocks.len());
        assert!(stats.live_bytes >= self.blocks.iter().map(Block::size).sum());
    }
}

fn run_model(placement: MemoryPlacement, sizes: RangeInclusive<usize>, peak_count: usize) {
    let simulator = Simulator::new();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
    let routes = [(); 3].map(|()| subject.on_new_stream(placement));
    let random = Rng::with_seed(peak_count as u64);
    let mut model = Model { routes, sizes, blocks: Vec::new(), ranges: BTreeMap::new(), random };
    for live_count in [peak_count / 50, 5, peak_count, peak_count / 2, 20, peak_count / 4, 1, 0] {
        model.run_until(live_count);
        model.check_pool();
        subject.trim().unwrap();
        model.check_pool();
    }
    subject.assert_clean();
}

#[test]
fn tiny_blocks_agree_with_the_model() {
    run_model(Cpu, 1..=255, 50_000);
}

#[test]
fn slab_blocks_agree_with_the_model() {
    [Cpu, Gpu].into_iter().for_each(|placement| run_model(placement, 256..=64 * KIB, 20_000));
}

#[test]
fn many_spans_agree_with_the_model() {
    run_model(Gpu, 64 * KIB + 1..=80 * KIB, 20_000);
}

#[test]
fn spans_of_both_size_pools_agree_with_the_model() {
    [Cpu, Gpu].into_iter().for_each(|placement| run_model(placement, 32 * KIB..=20 * MIB, 400));
}
