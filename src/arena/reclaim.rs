//! Driving frees through their fences and idle memory back to the central heap, a bounded amount
//! at a time.

use super::heaps::Place;
use super::parts::Parts;
use super::pending::{Backlog, Queue};
use super::policy;
use super::request::Caller;
use crate::Result;
use crate::heap::GRAIN;
use crate::stream::{Dependencies, Effort, Epoch, StreamState, advance};
use crate::sync::Arc;

/// Steps that an allocation or a free spends on one chore. Enough to outpace the frees.
const STEPS: usize = 8;
/// Queues that are looked at for each one opened, so that those of dropped streams make way.
const QUEUES_PER_OPENING: usize = 4;
/// Holes that leave a shard under one hold of the locks.
const SHED_STEP: usize = 64;

/// How much of a chore to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Bounded,
    /// As much, while the pool is about to grow far.
    Tight,
    All,
}

impl Extent {
    fn steps(self) -> usize {
        if self == Self::All { usize::MAX } else { STEPS }
    }
}

#[derive(Clone, Copy)]
pub struct Reclaimer<'a>(&'a Parts);

impl<'a> Reclaimer<'a> {
    pub fn new(parts: &'a Parts) -> Self {
        Self(parts)
    }

    pub fn backlog(self, place: Place, key: u64) -> Option<Backlog> {
        self.0
            .heaps
            .with(place, |holder| holder.backlog_from(key))?
            .filter(|found| found.key == key)
    }

    /// Moves along the caller's own frees in one place.
    pub fn serve(self, place: Place, caller: Caller<'_>, effort: Effort) {
        let key = caller.stream.id().0;
        let Some(backlog) = self.backlog(place, key) else { return };
        let effort = if backlog.is_unfenced() { effort } else { Effort::Poll };
        if self.0.health().lost().is_none() {
            self.0.health().tolerate(advance(caller.stream, effort, true));
        }
        self.collect(place, &backlog, Extent::Bounded);
    }

    /// Takes in a queue's finished frees, and lets go of it once it is spent.
    pub fn collect(self, place: Place, backlog: &Backlog, extent: Extent) {
        let (Parts { heaps, quarantine, .. }, Backlog { key, stream, .. }) = (self.0, backlog);
        let is_over = stream.epochs().finished() == Epoch::LAST;
        if is_over && place == Place::Central && heaps.unbind(Caller::stream(stream)) {
            let slot = Caller::stream(stream).slot;
            self.backlog(Place::Shard(slot), stream.id().0)
                .inspect(|own| self.collect(Place::Shard(slot), own, extent));
            self.tidy(slot, Extent::All);
        }
        let mut steps = 0..extent.steps();
        while steps.next().is_some()
            && heaps.with(place, |holder| holder.collect(*key)) == Some(true)
        {}
        if let Some(quarantine) = quarantine {
            quarantine.admit_suspects(heaps);
        }
        if (is_over || *key != stream.id().0)
            && let Some(Some(_spent)) = heaps.with(place, |holder| holder.remove_if_spent(*key))
        {
            heaps.shrink_metadata(place, |holder, reserve| holder.pending().shrink(reserve));
        }
    }

    /// Takes in what has finished in up to `most` queues, in turn, and shows what is left to `rest`.
    pub fn tour(self, place: Place, most: usize, mut rest: impl FnMut(Backlog)) {
        let heaps = &self.0.heaps;
        for _ in 0..heaps.with(place, |holder| holder.pending().len().min(most)).unwrap_or(0) {
            let next = heaps.with(place, |holder| {
                let key = holder.pending().next_in_turn()?;
                holder.backlog_from(key)
            });
            let Some(Some(mut backlog)) = next else { break };
            heaps.health().tolerate(advance(&backlog.stream, Effort::Poll, false));
            if backlog.may_have_finished() {
                self.collect(place, &backlog, Extent::Bounded);
                let Some(left) = self.backlog(place, backlog.key) else { continue };
                backlog = left;
            }
            rest(backlog);
        }
    }

    /// Sends a shard's surplus, or all of its idle memory, to the central heap.
    pub fn tidy(self, slot: usize, extent: Extent) {
        let heaps = &self.0.heaps;
        for _ in 0..extent.steps() {
            let step = heaps.with_shard(slot, |shard| {
                let takes_all = extent == Extent::All || !shard.has_owner();
                let is_bloated = extent == Extent::Tight
                    && policy::is_bloated(shard.slabs().cached_bytes(), shard.owned());
                let must_flush =
                    takes_all || is_bloated || shard.slabs().cached_blocks() > policy::MOST_CACHED;
                let more = must_flush && shard.flush_cache() && takes_all;
                let least = if takes_all {
                    Some(GRAIN)
                } else {
                    shard.surplus_hole(extent == Extent::Tight)
                };
                (more, least.filter(|&least| shard.has_hole(least)))
            });
            match step {
                Some((_, Some(least))) if self.shed(slot, least) => {}
                Some((true, _)) => {}
                _ => break,
            }
        }
        if extent == Extent::All {
            heaps.shrink_metadata(Place::Shard(slot), |holder, reserve| holder.shrink(reserve));
        }
        heaps.remove_if_deserted(slot);
    }

    /// What lacks the bookkeeping to move stays in its shard. Returns whether any hole moved.
    fn shed(self, slot: usize, least: usize) -> bool {
        let shed = self.0.heaps.with_both(slot, None, |shard, central| {
            for _ in 0..SHED_STEP {
                let has_room = central.heap().ranges().has_room();
                let Some(hole) = has_room.then(|| shard.shed(least)).flatten() else { break };
                central.take_back(hole, shard.order());
            }
        });
        shed == Ok(Some(()))
    }

    /// Gives a stream, or its deferred frees, a queue in one place.
    pub fn open_queue(
        self,
        place: Place,
        key: u64,
        stream: &Arc<StreamState>,
        dependencies: Option<Arc<Dependencies>>,
    ) -> Result<()> {
        stream.check_device(&self.0.context.device)?;
        if stream.attach(&self.0.context.client) {
            self.0.heaps.count_metadata_allocation();
        }
        self.tour(place, QUEUES_PER_OPENING, drop);
        // A sealed pool may allocate here, since frees need the queue.
        let mut queue = Some(Queue::new(key, stream.clone(), dependencies));
        self.0
            .heaps
            .resize_metadata(place, |holder, reserve| holder.pending().open(&mut queue, reserve))
    }
}
