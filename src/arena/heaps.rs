//! The shards and the central heap behind their locks, and the metadata that is allocated for them
//! outside those locks.

use super::central::Central;
use super::health::Health;
use super::pending::Holder;
use super::request::{Caller, Settings};
use super::shard::Shard;
use super::shared_heap::Tenant;
use crate::heap::{Class, Deficit, MetadataReserve, PageMap};
use crate::stream::{Clock, StreamState};
use crate::sync::{Mutex, MutexGuard, Ordering::Relaxed, SpinGuard, SpinLock, plain};
use crate::table::Table;
use crate::{Error, Result};
use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

/// Where a block is tracked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Shard(usize),
    Central,
}

/// Empty while the slot has neither a stream nor memory.
pub type ShardCell = Option<Box<Shard>>;

/// The slots that have a shard. None comes or goes while it is locked.
#[derive(Default)]
pub struct Roster {
    slots: BTreeSet<usize>,
    /// The slot that the last bounded tour ended at.
    hand: usize,
}

impl Roster {
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.slots.iter().copied()
    }
}

pub struct Heaps {
    health: Health,
    map: PageMap,
    shards: Table<SpinLock<ShardCell>>,
    central: SpinLock<Central>,
    roster: Mutex<Roster>,
    /// The highest that the limit can be, which metadata mappings are sized for.
    max_limit: usize,
    /// It orders nothing, so models need not see it.
    enlargements: plain::AtomicUsize,
}

impl Heaps {
    pub fn new(health: Health, settings: &Settings) -> Self {
        Self {
            health,
            map: PageMap::new(),
            shards: Table::new(),
            central: SpinLock::new(Central::new(settings.debug)),
            roster: Mutex::default(),
            max_limit: settings.limit,
            enlargements: 0.into(),
        }
    }

    #[inline(always)]
    pub fn health(&self) -> &Health {
        &self.health
    }

    #[inline(always)]
    pub fn map(&self) -> &PageMap {
        &self.map
    }

    #[inline(always)]
    pub fn shard(&self, slot: usize) -> Option<SpinGuard<'_, ShardCell>> {
        self.shards.get(slot).map(SpinLock::lock)
    }

    #[inline(always)]
    pub fn central(&self) -> SpinGuard<'_, Central> {
        self.central.lock()
    }

    /// As `central`, counting a collision against the caller's stream.
    #[inline(always)]
    pub fn central_for(&self, stream: &StreamState) -> SpinGuard<'_, Central> {
        self.central.lock_noting(|| {
            if stream.is_stream() {
                stream.contention().collide();
            }
        })
    }

    pub fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock()
    }

    pub fn reserved(&self) -> usize {
        self.central().ledger().reserved()
    }

    pub fn enlargements(&self) -> usize {
        self.enlargements.load(Relaxed)
    }

    pub fn count_metadata_allocation(&self) {
        self.enlargements.fetch_add(1, Relaxed);
    }

    pub fn with_shard<T>(&self, slot: usize, action: impl FnOnce(&mut Shard) -> T) -> Option<T> {
        self.shard(slot)?.as_deref_mut().map(action)
    }

    pub fn with<T>(&self, place: Place, action: impl FnOnce(&mut dyn Holder) -> T) -> Option<T> {
        match place {
            Place::Shard(slot) => self.with_shard(slot, |shard| action(shard)),
            Place::Central => Some(action(&mut *self.central())),
        }
    }

    /// The slots that have a shard, looked up one at a time.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        let after =
            |&slot: &usize| self.roster().slots.range((Excluded(slot), Unbounded)).next().copied();
        let first = self.roster().slots.first().copied();
        std::iter::successors(first, after)
    }

    /// Up to `most` slots in turn, for tours that must be short however many there are.
    pub fn slots_in_turn(&self, most: usize) -> impl Iterator<Item = usize> {
        let count = self.roster().slots.len().min(most);
        (0..count).map_while(|_| {
            let Roster { slots, hand } = &mut *self.roster();
            *hand = *slots.range(*hand + 1..).next().or(slots.first())?;
            Some(*hand)
        })
    }

    /// Retries `operation`, which takes a lock, until it has no deficit. A sealed pool fails
    /// instead of allocating, unless `ignores_seal` is set.
    fn retry_with_reserve<T>(
        &self,
        ignores_seal: bool,
        mut operation: impl FnMut(&mut MetadataReserve) -> Result<T, Deficit>,
    ) -> Result<T> {
        let mut reserve = MetadataReserve::default();
        loop {
            let deficit = match operation(&mut reserve) {
                Ok(value) => return Ok(value),
                Err(deficit) => deficit,
            };
            if self.health.is_sealed() && !ignores_seal {
                return Err(Error::Sealed { action: "track more blocks than `reserve_blocks`" });
            }
            self.count_metadata_allocation();
            reserve =
                MetadataReserve::allocate(deficit, self.max_limit).ok_or(Error::OutOfMetadata)?;
        }
    }

    /// Runs `step` on the central heap, with nodes reserved for it.
    pub fn with_central_step<T>(&self, mut step: impl FnMut(&mut Central) -> T) -> Result<T> {
        self.retry_with_reserve(false, |reserve| {
            let mut central = self.central();
            central.reserve_step(reserve).map(|()| step(&mut central))
        })
    }

    /// Runs `step` on a shard, with records reserved for a refill and for a slab of `class`.
    pub fn with_shard_step<T>(
        &self,
        slot: usize,
        class: Option<Class>,
        mut step: impl FnMut(&mut Shard, &mut MetadataReserve) -> Result<T, Deficit>,
    ) -> Result<Option<T>> {
        self.retry_with_reserve(false, |reserve| {
            let run = |shard: &mut Shard| {
                shard.reserve_step(class, reserve)?;
                step(shard, reserve)
            };
            self.with_shard(slot, run).transpose()
        })
    }

    /// As `with_shard_step`, with the central heap too: memory moves only under both locks.
    pub fn with_both<T>(
        &self,
        slot: usize,
        class: Option<Class>,
        mut step: impl FnMut(&mut Shard, &mut Central) -> T,
    ) -> Result<Option<T>> {
        self.with_shard_step(slot, class, |shard, reserve| {
            let mut central = self.central();
            central.reserve_step(reserve).map(|()| step(shard, &mut central))
        })
    }

    /// Runs `resize`, which may allocate metadata even in a sealed pool.
    pub fn resize_metadata(
        &self,
        place: Place,
        mut resize: impl FnMut(&mut dyn Holder, &mut MetadataReserve) -> Result<(), Deficit>,
    ) -> Result<()> {
        self.retry_with_reserve(true, |reserve| {
            self.with(place, |holder| resize(holder, reserve)).unwrap_or(Ok(()))
        })
    }

    /// Runs `shrink`, unless the pool is sealed. The old buffers stay if there is no memory for
    /// smaller ones.
    pub fn shrink_metadata(
        &self,
        place: Place,
        shrink: impl Fn(&mut dyn Holder, &mut MetadataReserve) -> Result<(), Deficit>,
    ) {
        _ = self.resize_metadata(place, |holder, reserve| {
            if self.health.is_sealed() { Ok(()) } else { shrink(holder, reserve) }
        });
    }

    pub fn is_bound(&self, caller: Caller<'_>) -> bool {
        self.with_shard(caller.slot, |shard| shard.is_owned_by(caller.stream)) == Some(true)
    }

    /// Lets a stream or a lane have holes in the central heap.
    pub fn admit(&self, clock: &Clock) {
        let (position, known) = (clock.position(), self.central().heap().positions());
        let len = if position < known { 0 } else { 2 * position + 16 };
        let mut longer = std::iter::repeat_with(|| None).take(len).collect();
        let mut tenant = Some(Box::new(Tenant::new(clock)));
        self.central().heap_mut().admit(position, &mut tenant, &mut longer);
    }

    /// Gives the caller's stream, which has a queue in the central heap, its shard.
    pub fn bind(&self, caller: Caller<'_>, reuses_in_order: bool) {
        let Caller { stream, slot, .. } = caller;
        self.count_metadata_allocation();
        if reuses_in_order {
            self.admit(stream.clock());
        }
        let mut roster = self.roster();
        let mut new = roster.slots.insert(slot).then(|| Box::new(Shard::new(slot)));
        let mut cell = self.shards.get_or_default(slot).lock();
        if let Some(shard) = cell.as_mut().or(new.as_mut()) {
            shard.bind(stream, reuses_in_order);
        }
        *cell = cell.take().or(new);
    }

    /// Takes its shard from a stream whose work has all finished. Returns whether it had one.
    pub fn unbind(&self, caller: Caller<'_>) -> bool {
        let unbind = |shard: &mut Shard| shard.is_owned_by(caller.stream).then(|| shard.unbind());
        self.with_shard(caller.slot, unbind).flatten().is_some()
    }

    /// Drops a shard that has neither a stream nor memory.
    pub fn remove_if_deserted(&self, slot: usize) {
        let is_deserted = |shard: &mut Shard| !shard.has_owner() && shard.owned() == 0;
        if self.health.is_sealed() || self.with_shard(slot, is_deserted) != Some(true) {
            return;
        }
        let mut roster = self.roster();
        let removed =
            self.shard(slot).and_then(|mut cell| cell.take_if(|shard| is_deserted(shard)));
        if let Some(mut shard) = removed {
            roster.slots.remove(&slot);
            self.central().inherit(shard.counts());
        }
    }
}
