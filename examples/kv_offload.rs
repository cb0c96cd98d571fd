//! A paged KV cache that swaps scattered blocks out to the host and others in, both at once.
//! `cargo run --release --example kv_offload`

mod common;

use common::Result;
use half::f16;
use std::time::Instant;
use streamalloc::{CopyRange, PinnedVec};

/// Values in one block: 16 KiB.
const BLOCK: usize = 8192;
const BLOCKS: usize = 4096;
const SWAPPED: usize = BLOCKS / 2;

/// Each block holds its own number, so that a misplaced one shows.
fn block(number: usize) -> impl Iterator<Item = f16> {
    std::iter::repeat_n(f16::from_bits(number as u16), BLOCK)
}

fn main() -> Result<()> {
    let pool = common::pool()?;
    let (out, inward) = (pool.create_stream()?, pool.create_stream()?);
    let gpu = pool.bind(&out);

    // Two halves of one cache, each on its own stream.
    let mut old =
        gpu.upload(PinnedVec::from_iter_in((0..2 * BLOCKS).flat_map(block), gpu.pinned()))?;
    let mut new = old.split_off(BLOCKS * BLOCK)?;
    new.move_to(&inward)?;
    // Two pieces of one host store: blocks to restore, and room for those that are evicted.
    let stored = (0..2 * SWAPPED).flat_map(|slot| block(10_000 + slot));
    let mut to_restore = PinnedVec::from_iter_in(stored, gpu.pinned()).into_piece();
    let mut evicted = to_restore.split_off(SWAPPED * BLOCK)?;

    let (mut random, mut pages) = (fastrand::Rng::with_seed(1), Vec::from_iter(0..BLOCKS));
    for round in 0..3 {
        random.shuffle(&mut pages);
        let slots = || pages[..SWAPPED].iter().copied().enumerate();
        let range = |from, to| CopyRange { from: from * BLOCK, to: to * BLOCK, len: BLOCK };

        gpu.stream().synchronize()?;
        let start = Instant::now();
        let eviction =
            old.download_ranges(slots().map(|(slot, page)| range(page, slot)), evicted)?;
        let restoration =
            new.upload_ranges(slots().map(|(slot, page)| range(slot, page)), to_restore)?;
        (evicted, to_restore) = (eviction.wait()?, restoration.wait()?);
        let rate = (2 * size_of_val(&*evicted)) as f64 / start.elapsed().as_secs_f64() / 1e9;

        let restored = gpu.download(&new)?.wait()?;
        for (slot, page) in slots() {
            assert!(evicted[slot * BLOCK..][..BLOCK].iter().copied().eq(block(page)));
            assert!(restored[page * BLOCK..][..BLOCK].iter().copied().eq(block(10_000 + slot)));
        }
        println!("round {round}: {SWAPPED} blocks each way are right, at {rate:.1} GB/s in all");
    }
    Ok(())
}
