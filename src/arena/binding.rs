//! Setting an arena up for a stream, and for a seal.

use super::heaps::Place;
use super::parts::Parts;
use super::reclaim::Reclaimer;
use super::request::{Caller, STREAMLESS_SHARDS};
use crate::heap::Zone;
use crate::sync::{Backoff, Deadline};
use crate::{Result, Seal};

/// Freeing streams and captures that a sealed pool makes room for in each place.
const RESERVED_QUEUES: usize = 16;

/// Sets up the caller's shard on first use.
pub fn bind(parts: &Parts, caller: Caller<'_>) -> Result<()> {
    let (heaps, stream, key) = (&parts.heaps, caller.stream, caller.stream.id().0);
    if heaps.is_bound(caller) {
        return Ok(());
    }
    Reclaimer::new(parts).open_queue(Place::Central, key, stream, None)?;
    heaps.bind(caller, parts.reuses_in_order(stream));
    let mut places = [Place::Shard(caller.slot), Place::Central]
        .into_iter()
        .filter(|_| parts.health().is_sealed());
    places.try_for_each(|place| provision(parts, place))
}

/// Sets aside the bookkeeping that a place needs once the pool is sealed.
fn provision(parts: &Parts, place: Place) -> Result<()> {
    let (heaps, blocks) = (&parts.heaps, parts.settings.reserved_blocks);
    let reserved = heaps.reserved();
    if reserved == 0 {
        return Ok(());
    }
    heaps.resize_metadata(place, |holder, reserve| {
        holder.reserve_blocks(blocks, reserved, reserve)?;
        holder.pending().reserve(RESERVED_QUEUES, reserve)
    })
}

pub fn seal(parts: &Parts, seal: Seal) -> Result<()> {
    let Parts { heaps, space, context, .. } = parts;
    // Waits out any growth under way.
    let growing = [Zone::Small, Zone::Large].map(|zone| space.lock_growth(zone));
    let was_sealed = parts.health().is_sealed();
    parts.health().seal(seal);
    drop(growing);
    Backoff::new(Deadline::never()).wait_until(|| space.version().is_some());
    // Reading the counters takes every lock, and so waits out the allocations under way.
    let has_memory = parts.stats().reserved_bytes > 0;
    parts.wait_queue.notify_capacity(parts.health(), parts.get_capacity());
    if was_sealed || !has_memory {
        return Ok(());
    }
    let streamless = Caller::streamless(&context.device);
    (0..STREAMLESS_SHARDS).try_for_each(|slot| bind(parts, Caller { slot, ..streamless }))?;
    heaps
        .slots()
        .map(Place::Shard)
        .chain([Place::Central])
        .try_for_each(|place| provision(parts, place))
}
