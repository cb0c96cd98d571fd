//! Choosing what a free must wait for, and doing what the fast path could not.

use super::heaps::Place;
use super::parts::Parts;
use super::pending::{Free, Freed, Wait};
use super::reclaim::{Extent, Reclaimer};
use super::request::Caller;
use crate::Result;
use crate::driver::CaptureStatus;
use crate::heap::Address;
use crate::stream::{Capture, Dependencies, Effort, Exposure, StreamState};
use crate::stream::{advance, find_capture, query_capture};
use crate::sync::{Arc, Ordering::Relaxed, unique_id};

/// What the fast path left undone.
#[derive(Clone, Copy)]
pub enum Freeing {
    /// The block is freed, and its place needs a fence or tidying.
    Chore(Place),
    /// Nothing is done, but the stream is known not to be capturing.
    Uncaptured,
    NotStarted,
    /// Nothing is done, and no caller has seen the block.
    Unused,
}

/// What a free outside any capture waits for.
#[inline(always)]
pub fn wait_of(caller: Caller<'_>, is_device: bool) -> Wait {
    match caller.stream.exposure() {
        Exposure::UNUSED => Wait::Nothing,
        Exposure::DEVICE => Wait::Fence,
        _ if is_device => Wait::Order,
        exposure if exposure < caller.in_use_from => Wait::Nothing,
        _ => Wait::Fence,
    }
}

/// Finishes what the fast path began. Returns false, changing nothing, if no such block is live.
/// The block also waits for `dependencies`.
pub fn free(
    parts: &Parts,
    address: Address,
    caller: Caller<'_>,
    progress: Freeing,
    mut dependencies: Dependencies,
) -> Result<bool> {
    let (heaps, health, stream) = (&parts.heaps, parts.health(), caller.stream);
    stream.check_device(&parts.context.device)?;
    let status = match progress {
        Freeing::Chore(place) => {
            do_chore(parts, place, caller);
            return Ok(true);
        }
        Freeing::Uncaptured | Freeing::Unused => Some(CaptureStatus::Idle),
        Freeing::NotStarted => health.tolerate(query_capture(stream)),
    };
    let mut capture = None;
    if let Some(lost) = health.lost() {
        health.add_fault(lost.into());
    } else if matches!(status, Some(CaptureStatus::Recording) | None) {
        capture =
            health.tolerate(find_capture(stream)).unwrap_or_else(|| Some(Capture::unidentified()));
    }
    dependencies.remove_covered(stream.id());
    let origin = { heaps.central().capture_of(address) };
    if let Some(origin) = origin {
        // Unless something else has used it since, the capture that it came from can reuse it.
        let is_exclusive = dependencies.sync_points().is_empty()
            && dependencies.get_live_captures().iter().all(|it| it.id() == origin);
        let is_reusable =
            |it: &&Arc<Capture>| is_exclusive && it.id() == origin && it.accepts_current_thread();
        if let Some(capture) = capture.as_ref().filter(is_reusable) {
            let lane = parts.graphs.lane(heaps, stream, capture);
            let freed = heaps.central().free_into_lane(address, origin, lane.clock());
            freed.inspect(|()| _ = capture.live_block_count().fetch_sub(1, Relaxed));
            return Ok(freed.is_some());
        }
        let origin = heaps.central().forget_capture(address);
        origin.into_iter().for_each(|origin| parts.graphs.end_survivor(origin, &mut dependencies));
    }
    capture.into_iter().for_each(|capture| dependencies.add_capture(capture));
    let mut deferral = defer(parts, stream, dependencies);
    // A graph's output may have been read on any stream.
    let is_plain = status == Some(CaptureStatus::Idle)
        && health.lost().is_none()
        && deferral.is_none()
        && origin.is_none();
    let wait = match progress {
        _ if !is_plain || parts.settings.debug => Wait::Fence,
        Freeing::Unused => Wait::Nothing,
        _ => wait_of(caller, parts.is_device()),
    };

    let slab = heaps.map().get(address);
    let mut places =
        slab.map(|slab| Place::Shard(slab.shard())).into_iter().chain([Place::Central]).peekable();
    while let Some(&place) = places.peek() {
        deferral.take_if(|(_, dependencies)| dependencies.is_satisfied());
        let free =
            Free { stream, key: deferral.as_ref().map_or(stream.id().0, |(key, _)| *key), wait };
        let freed = match (place, slab) {
            (Place::Shard(slot), Some(slab)) => {
                heaps.with_shard(slot, |shard| shard.free(slab, address, free))
            }
            _ => Some(heaps.central().free(address, free)),
        };
        match freed.unwrap_or(Freed::NotLive) {
            Freed::NotLive => _ = places.next(),
            Freed::NoQueue => {
                let dependencies = deferral.as_ref().map(|(_, dependencies)| dependencies.clone());
                Reclaimer::new(parts).open_queue(place, free.key, stream, dependencies)?;
            }
            freed => {
                if deferral.is_none()
                    && (freed == Freed::ChoreDue
                        || parts.settings.debug
                        || is_urgent(parts, stream))
                {
                    do_chore(parts, place, caller);
                }
                // Maintenance does not fence a deferred free. One that waits only for graphs has time.
                if deferral
                    .is_some_and(|(_, it)| !stream.is_stream() || !it.sync_points().is_empty())
                {
                    health.tolerate(advance(stream, Effort::Fence, true));
                }
                parts.wait_queue.notify(health);
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The key of the queue in which a free waits for `dependencies`. None if they are satisfied.
fn defer(
    parts: &Parts,
    stream: &StreamState,
    mut dependencies: Dependencies,
) -> Option<(u64, Arc<Dependencies>)> {
    const POSITION_BITS: u32 = 24;
    let key = match (dependencies.sync_points().is_empty(), dependencies.get_live_captures()) {
        (true, []) => return None,
        // The frees of one stream that wait for one graph share a queue.
        (true, [capture]) => {
            1 << 63
                | capture.id() << POSITION_BITS
                | (stream.position() as u64 % (1 << POSITION_BITS))
        }
        _ => unique_id(),
    };
    parts.heaps.count_metadata_allocation();
    Some((key, Arc::new(dependencies)))
}

/// Whether a free must be fenced at once. A stream-ordered call fences the whole device only for a
/// free that owes that, so at the limit it could not reclaim one that had been left open.
#[inline(always)]
pub fn is_urgent(parts: &Parts, stream: &StreamState) -> bool {
    !stream.is_stream() && (parts.settings.is_tight || parts.health().is_sealed())
}

pub fn do_chore(parts: &Parts, place: Place, caller: Caller<'_>) {
    // Debug mode cannot poison a block until its fence is seen to finish.
    let effort = if parts.settings.debug { Effort::Settle } else { Effort::Fence };
    Reclaimer::new(parts).serve(place, caller, effort);
    if let Place::Shard(slot) = place {
        Reclaimer::new(parts).tidy(slot, Extent::Bounded);
    }
}
