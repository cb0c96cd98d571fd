//! Looking at an arena's heaps: counters, live blocks, stray addresses and invariants.

use super::central::Central;
use super::heaps::{Heaps, ShardCell};
use super::policy::LARGEST_APART;
use super::shard::Shard;
use crate::MemoryStats;
use crate::heap::{Address, BLOCKS_PER_PART, Block, LARGEST_SMALL, PAGE};
use crate::sync::SpinGuard;

/// How an address stands to an arena.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Whereabouts {
    Outside,
    /// In the arena's memory, but in no live block.
    Idle,
    /// In the live block that starts here.
    InBlock(Address),
}

/// Visits each shard and keeps it locked until `last` has run. The guards live on the stack, many
/// to a frame, since a sealed pool may not allocate.
fn with_all_locked<'a, S>(
    shards: &mut impl Iterator<Item = SpinGuard<'a, ShardCell>>,
    state: &mut S,
    visit: &impl Fn(&mut S, &mut Shard),
    last: &impl Fn(&mut S),
) {
    let mut guards = [const { None }; 128];
    for guard in &mut guards {
        let Some(mut cell) = shards.next() else { return last(state) };
        cell.iter_mut().for_each(|shard| visit(state, shard));
        *guard = Some(cell);
    }
    with_all_locked(shards, state, visit, last);
}

/// Adds the heaps' counters, all read at one instant.
pub fn add_stats(
    heaps: &Heaps,
    stats: &mut MemoryStats,
    more: &dyn Fn(&Central, &mut MemoryStats),
) {
    let roster = heaps.roster();
    let mut shards = roster.slots().filter_map(|slot| heaps.shard(slot));
    let add_shard = |stats: &mut MemoryStats, shard: &mut Shard| shard.add_to(stats);
    with_all_locked(&mut shards, stats, &add_shard, &|stats| {
        let central = heaps.central();
        central.add_to(stats);
        more(&central, stats);
    });
    let used = stats.live_bytes + stats.pending_bytes + stats.cached_bytes + stats.graph_held_bytes;
    stats.free_bytes = stats.reserved_bytes - used;
    stats.peak_live_bytes = stats.peak_live_bytes.min(stats.peak_reserved_bytes);
    stats.live_by_usage[0] = stats.live_bytes - stats.live_by_usage.iter().sum::<usize>();
    stats.metadata_allocations = heaps.enlargements();
}

/// Lists a part of records at a time, so that no lock is held for long.
pub fn live_blocks(heaps: &Heaps) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut list = |list_part: &dyn Fn(usize, &mut Vec<Block>) -> Option<()>| {
        for part in 0.. {
            blocks.reserve(BLOCKS_PER_PART);
            let Some(()) = list_part(part, &mut blocks) else { break };
        }
    };
    for slot in heaps.slots() {
        list(&|part, blocks| {
            heaps.with_shard(slot, |shard| {
                shard.slabs().live_in_part(part).map(|live| blocks.extend(live))
            })?
        });
    }
    list(&|part, blocks| heaps.central().live_in_part(part).map(|live| blocks.extend(live)));
    blocks
}

/// The size of the live block that starts at `address`.
pub fn size_at(heaps: &Heaps, address: Address) -> Option<usize> {
    let in_slab = heaps.map().get(address).and_then(|slab| {
        let is_there = |block: &Block| block.start == address;
        heaps.with_shard(slab.shard(), |shard| shard.slabs().live_in_slab(slab).find(is_there))?
    });
    in_slab.map(|block| block.size).or_else(|| heaps.central().size_at(address))
}

/// The live block that holds `address`. Slow: it is for explaining a rejected free.
pub fn block_around(heaps: &Heaps, address: Address) -> Option<Block> {
    // The map names a block of over a page only at its first.
    let mut slabs = (0..=LARGEST_APART).step_by(PAGE).filter_map(|back| {
        let slab = heaps.map().get(Address(address.0.checked_sub(back)?))?;
        (back <= LARGEST_SMALL || slab.is_large()).then_some(slab)
    });
    let holds = |block: &Block| block.holds(address);
    let small = slabs.find_map(|slab| {
        heaps.with_shard(slab.shard(), |shard| shard.slabs().live_in_slab(slab).find(holds))?
    });
    let in_part = |part| heaps.central().live_in_part(part).map(|mut live| live.find(holds));
    small.or_else(|| (0..).map_while(in_part).flatten().next())
}

/// Recounts everything from the records, and panics if a counter or an invariant is off.
pub fn check_invariants(heaps: &Heaps) {
    let roster = heaps.roster();
    let mut shards = roster.slots().filter_map(|slot| heaps.shard(slot));
    let check_shard = |lent: &mut usize, shard: &mut Shard| {
        shard.check(heaps.map());
        *lent += shard.owned();
    };
    with_all_locked(&mut shards, &mut 0, &check_shard, &|lent| heaps.central().check(*lent));
}
