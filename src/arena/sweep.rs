//! Reclaiming all that every stream can spare: at the limit, in a trim, and for another pool.

use super::freeing::is_urgent;
use super::growth::{find_idle_pieces, release_pieces};
use super::heaps::Place;
use super::neighbours::Neighbour;
use super::parts::Parts;
use super::pending::Backlog;
use super::reclaim::{Extent, Reclaimer};
use super::space::MAPPED;
use crate::stream::{Effort, Epoch, StreamState, Submission, advance, fence_in_background};
use crate::sync::{Arc, Backoff, Deadline, Ordering::Relaxed};
use crate::{Error, Result};
use std::time::Duration;

/// How long a background fence may take before its stream is thought to have a full queue.
const FENCE_TIMEOUT: Duration = Duration::from_millis(20);

/// Who records a sweep's fences. That blocks while the stream's queue is full.
#[derive(Clone, Copy)]
pub enum Fencing<'a> {
    Direct,
    /// The blocking pool, but for those of the caller's own stream if it may wait.
    Delegated {
        own: Option<&'a StreamState>,
        timeout: Duration,
    },
}

impl<'a> Fencing<'a> {
    pub fn delegated(own: Option<&'a StreamState>, may_wait: bool) -> Self {
        Self::Delegated { own, timeout: if may_wait { FENCE_TIMEOUT } else { Duration::ZERO } }
    }
}

/// It waits only for frees made before it began, so other threads cannot keep it going.
pub struct Sweep<'a> {
    parts: &'a Parts,
    fencing: Fencing<'a>,
    /// Some frees could not be fenced.
    was_hindered: bool,
    /// Whether fences on the whole device are allowed. They break captures that we cannot see.
    device_wide: bool,
    /// Whether its caller will be there when a region has gone back.
    frees_regions: bool,
    /// The shards' horizon, until they are done. What they shed comes after it.
    shards: Option<Epoch>,
    central: Epoch,
    /// Before the device-wide fence that giving back a region waits for.
    regions: Option<Epoch>,
    failure: Option<Error>,
}

impl<'a> Sweep<'a> {
    pub fn new(parts: &'a Parts, fencing: Fencing<'a>, device_wide: bool) -> Self {
        let now = Epoch::now();
        let (shards, regions, failure) = (Some(now), None, None);
        Self {
            parts,
            fencing,
            was_hindered: false,
            device_wide,
            frees_regions: true,
            shards,
            central: now,
            regions,
            failure,
        }
    }

    /// Whether the last round left frees that it could not fence.
    pub fn was_hindered(&self) -> bool {
        self.was_hindered
    }

    pub fn keep_regions(&mut self) {
        self.frees_regions = false;
    }

    /// Takes in the frees made since it began too.
    pub fn restart(&mut self) {
        (self.shards, self.was_hindered) = (Some(Epoch::now()), false);
    }

    /// Does all that can be done without waiting. Returns whether fences are in flight.
    pub fn advance(&mut self) -> bool {
        let (Parts { heaps, quarantine, .. }, mut in_flight) = (self.parts, false);
        self.parts.graphs.collect(heaps);
        if let Some(horizon) = self.shards {
            for slot in heaps.slots() {
                in_flight |= self.drain(Place::Shard(slot), horizon);
                Reclaimer::new(self.parts).tidy(slot, Extent::All);
            }
            (self.shards, self.central) = (in_flight.then_some(horizon), Epoch::now());
        }
        in_flight |= self.drain(Place::Central, self.central);
        quarantine.iter().for_each(|quarantine| quarantine.shrink(heaps, 0));
        in_flight && heaps.health().lost().is_none()
    }

    fn drain(&mut self, place: Place, horizon: Epoch) -> bool {
        let (reclaimer, mut from, mut in_flight) = (Reclaimer::new(self.parts), 0, false);
        let is_awaited = |backlog: &Backlog| backlog.bytes > 0 && backlog.oldest < horizon;
        while let Some(Some(backlog)) =
            self.parts.heaps.with(place, |holder| holder.backlog_from(from))
        {
            from = backlog.key + 1;
            let epochs = backlog.stream.epochs();
            let needs_fence =
                is_awaited(&backlog) && backlog.is_unfenced() && epochs.fenced() < horizon;
            let is_done = self.advance_fences(&backlog, needs_fence);
            reclaimer.collect(place, &backlog, Extent::All);
            let left = reclaimer.backlog(place, backlog.key).filter(is_awaited);
            // A deferred free has moved on to its next dependency.
            if left.as_ref().is_some_and(|left| left.stream.id() != backlog.stream.id()) {
                from = backlog.key;
                continue;
            }
            self.was_hindered |= left.is_some();
            in_flight |= left.is_some_and(|left| !is_done || left.oldest < epochs.fenced());
        }
        in_flight
    }

    /// Returns false if it could not be done now, and may be later.
    fn advance_fences(&mut self, backlog: &Backlog, mut needs_fence: bool) -> bool {
        let stream = &backlog.stream;
        let is_device_wide =
            || Submission::try_lock(stream).is_some_and(|it| it.needs_device_fence());
        // A sealed pool cannot start a thread.
        if let Fencing::Delegated { own, timeout } = self.fencing
            && needs_fence
            && (timeout.is_zero() || own.is_none_or(|own| own.id() != stream.id()))
            && !self.parts.health().is_sealed()
            && !is_device_wide()
        {
            if !fence_in_background([stream].into_iter(), timeout) {
                return false;
            }
            // If that failed, it at least did not block, and the error is to be had here.
            needs_fence = backlog.is_unfenced();
        }
        let effort = if needs_fence { Effort::Settle } else { Effort::Poll };
        // Such a free owes its fence, but skips it while another thread has the submission lock.
        let is_owed = is_urgent(self.parts, stream);
        self.check(advance(stream, effort, self.device_wide || is_owed)) == Some(true)
    }

    fn check<T>(&mut self, result: Result<T>) -> Option<T> {
        self.failure = self.failure.or(result.as_ref().err().copied());
        self.parts.health().tolerate(result)
    }

    /// Gives back idle pieces until `target` bytes are left, and never leaves fewer than `floor`.
    /// With `all_or_none`, it gives back nothing unless that would reach the target. Returns whether
    /// more may follow once a fence has finished.
    pub fn release(&mut self, target: usize, floor: usize, all_or_none: bool) -> bool {
        let Parts { heaps, context, .. } = self.parts;
        let pieces = find_idle_pieces(self.parts);
        let idle: usize = pieces.iter().map(|(_, piece)| piece.span.size).sum();
        if all_or_none && heaps.reserved().saturating_sub(idle) > target {
            return false;
        }
        let (mapped, regions): (Vec<_>, Vec<_>) =
            pieces.into_iter().partition(|(_, p)| p.span.region == MAPPED);
        if self.check(release_pieces(self.parts, mapped, target, floor)).is_none() {
            return heaps.health().lost().is_none();
        }
        let reserved = heaps.reserved();
        if reserved <= target
            || regions.iter().all(|(_, piece)| reserved < floor.saturating_add(piece.span.size))
        {
            return false;
        }
        if !self.device_wide {
            return self.frees_regions && self.spawn_release(target, floor);
        }
        // Freeing a region waits for the GPU without a deadline, and holds up every other thread's
        // fences meanwhile. So first wait for the work that is queued.
        let (horizon, epochs) =
            (*self.regions.get_or_insert_with(Epoch::now), context.device.epochs());
        let effort = if epochs.fenced() < horizon { Effort::Settle } else { Effort::Poll };
        if self.check(advance(&context.device, effort, true)) != Some(true) {
            return heaps.health().lost().is_none();
        }
        if epochs.finished() < horizon {
            return epochs.fenced() > horizon;
        }
        self.regions = None;
        let released = context.device.context().is_capturing().and_then(|is_capturing| {
            if is_capturing { Ok(()) } else { release_pieces(self.parts, regions, target, floor) }
        });
        self.check(released).is_none() && heaps.health().lost().is_none()
    }

    /// The driver frees a region only once the whole device is idle, however long that takes. Learning
    /// that beforehand takes a device-wide fence, which would break a capture that we cannot see. So a
    /// thread makes the call, and the allocation keeps its deadline. Returns whether it is at work.
    fn spawn_release(&self, target: usize, floor: usize) -> bool {
        let Parts { context, settings, is_releasing, .. } = self.parts;
        if is_releasing.swap(true, Relaxed) {
            return true;
        }
        let (threads, placement) = (context.device.context().blocking_pool(), settings.placement);
        let spawn = |pool: Arc<dyn Neighbour>| {
            threads.spawn(move || pool.release_regions(placement, target, floor)).is_ok()
        };
        let is_spawned = context.pool.upgrade().is_some_and(spawn);
        if !is_spawned {
            is_releasing.store(false, Relaxed);
        }
        is_spawned
    }

    /// Waits for the frees, then gives back idle pieces as `release` does, each for up to `timeout`.
    pub fn trim(mut self, target: usize, floor: usize, timeout: Duration) -> Result<()> {
        let backoff = || Backoff::new(Deadline::after(timeout));
        backoff().wait_until(|| !self.advance() || self.failure.is_some());
        backoff().wait_until(|| !self.release(target, floor, false) || self.failure.is_some());
        self.parts.heaps.shrink_metadata(Place::Central, |holder, reserve| holder.shrink(reserve));
        self.failure.or(self.parts.health().lost().map(Error::Driver)).map_or(Ok(()), Err)
    }
}
