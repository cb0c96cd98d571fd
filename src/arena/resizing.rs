//! Growing and shrinking a block where it lies. After None, nothing has changed.

use super::freeing::{do_chore, wait_of};
use super::growth::Growth;
use super::health::Conditions;
use super::heaps::Place;
use super::parts::Parts;
use super::pending::{Free, Freed, Wait};
use super::request::Caller;
use super::shared_heap::Taker;
use crate::heap::{Address, GRAIN};
use crate::stream::{Effort, Epoch, StreamState, advance};

#[inline(never)]
pub fn resize(
    parts: &Parts,
    address: Address,
    old: usize,
    new: usize,
    caller: Caller<'_>,
) -> Option<()> {
    let (heaps, stream) = (&parts.heaps, &**caller.stream);
    stream.check_device(&parts.context.device).ok()?;
    // Even a device block's own spare bytes are good only in its stream's order.
    let is_captured = (parts.is_device() || new < old) && !stream.is_surely_uncaptured();
    if is_captured || parts.health().has_any(Conditions::SLOW_ALLOCATION) {
        return None;
    }
    if new < old {
        // The bytes that are cut off would not wait for the block's recorded streams.
        (!parts.recorded_streams.may_contain(address)).then_some(())?;
        return shorten(parts, address, new, caller);
    }
    let slab = heaps.map().get(address);
    match slab.and_then(|slab| {
        heaps.with_shard(slab.shard(), |shard| shard.spare_for(slab, address, stream))?
    }) {
        Some(size) => (new <= size).then_some(()),
        None => lengthen(parts, address, new, stream),
    }
}

/// Takes the bytes after a large block, from the central heap or from fresh growth.
fn lengthen(parts: &Parts, address: Address, size: usize, stream: &StreamState) -> Option<()> {
    let order = parts.reuses_in_order(stream).then_some(stream.clock());
    let attempt = || {
        let lengthened = parts.heaps.with_central_step(|central| {
            let is_closed = parts.health().has_any(Conditions::CLOSED.or(Conditions::WAITERS));
            if is_closed { Err(None) } else { central.lengthen(address, size, order) }
        });
        lengthened.unwrap_or(Err(None))
    };
    if let Err(missing) = attempt() {
        let (missing, zone) = missing?;
        let _growing = parts.space.lock_growth(zone);
        parts
            .health()
            .tolerate(Growth::new(parts, order, Taker::Stream).extend(missing, zone))?
            .then_some(())?;
        attempt().ok()?;
    }
    Some(())
}

/// Frees what a large block has beyond `size` bytes.
fn shorten(parts: &Parts, address: Address, size: usize, caller: Caller<'_>) -> Option<()> {
    let (stream, wait) = (caller.stream, wait_of(caller, parts.is_device()));
    // Cut-off bytes that stay in the block could be regrown into, or freed in another stream's
    // order, so no work may be using them.
    if wait != Wait::Nothing && !size.is_multiple_of(GRAIN) {
        let now = Epoch::now();
        parts.health().tolerate(advance(stream, Effort::Settle, false))?;
        (stream.epochs().finished() > now).then_some(())?;
    }
    let free = Free { stream, key: stream.id().0, wait };
    let size = size.next_multiple_of(GRAIN);
    match parts.heaps.with_central_step(|central| central.shorten(address, size, free)).ok()? {
        Freed::NotLive | Freed::NoQueue => return None,
        Freed::ChoreDue => do_chore(parts, Place::Central, caller),
        Freed::Done => {}
    }
    parts.wait_queue.notify(parts.health());
    Some(())
}
