//! A stream's epochs, and the events that tell when each has finished.

use super::clock::Clock;
use super::context::DeviceContext;
use super::epochs::{Epoch, Epochs};
use super::events::{FenceList, split_back};
use crate::Result;
use crate::driver::Event;
use crate::sync::{Mutex, tiny_in_models};

/// Events that a timeline starts with. With this many in flight, an inexact fence replaces the newest.
pub const INITIAL_EVENT_COUNT: usize = tiny_in_models(8, 2);
/// Spare events beyond this many return to the pool.
const MAX_SPARE_COUNT: usize = 2 * INITIAL_EVENT_COUNT;
/// With this many in flight, a timeline recycles its own events before it takes more from the pool.
const RECYCLE_THRESHOLD: usize = 128;

pub struct Timeline {
    clock: Clock,
    /// Separate from the submission lock, so that polling works while a launch is blocked.
    fences: Mutex<Fences>,
}

/// The two lists are never both empty.
struct Fences {
    /// Oldest first.
    in_flight: FenceList,
    spare: FenceList,
    /// The fence whose query last failed.
    failed_query: Option<Epoch>,
}

impl Timeline {
    pub fn new(clock: Clock, spare: FenceList) -> Self {
        let fences = Fences { in_flight: FenceList::new(), spare, failed_query: None };
        Self { clock, fences: Mutex::new(fences) }
    }

    #[inline(always)]
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    #[inline(always)]
    pub fn epochs(&self) -> &Epochs {
        self.clock.epochs()
    }

    /// Appends the single fence in `next`, which has been recorded, and leaves a spare one there.
    pub(super) fn push(
        &self,
        next: &mut FenceList,
        end: Epoch,
        is_exact: bool,
        context: &DeviceContext,
    ) {
        next.iter_mut().for_each(|fence| (fence.end, fence.is_exact) = (end, is_exact));
        let mut guard = self.fences.lock();
        let Fences { in_flight, spare, .. } = &mut *guard;
        let is_replaceable = in_flight.back().is_some_and(|newest| !newest.is_exact);
        let is_full = !is_exact && is_replaceable && in_flight.len() >= INITIAL_EVENT_COUNT;
        let mut recorded =
            split_back(if is_full || spare.is_empty() { in_flight } else { spare }, 1);
        std::mem::swap(next, &mut recorded);
        guard.in_flight.append(&mut recorded);
        self.epochs().set_fenced(end);
        // The next fence may be that of a free, which must not create an event.
        let needs_events = is_exact && guard.spare.is_empty();
        if needs_events
            && !(guard.in_flight.len() >= RECYCLE_THRESHOLD
                && self.recycle_batch(&mut guard, context))
        {
            drop(guard);
            let new_events = context.events().take(&**context.driver(), INITIAL_EVENT_COUNT);
            let mut guard = self.fences.lock();
            match new_events {
                Ok(mut new_events) => guard.spare.append(&mut new_events),
                // Without an event the next fence replaces this one, which only delays its waiters.
                Err(_) => _ = self.recycle_batch(&mut guard, context),
            }
        }
    }

    /// Recycles the oldest events with one query, for streams whose fences nobody polls.
    fn recycle_batch(&self, fences: &mut Fences, context: &DeviceContext) -> bool {
        let count = fences.in_flight.len().min(RECYCLE_THRESHOLD).div_ceil(2);
        let last = count.checked_sub(1).and_then(|index| fences.in_flight.iter().nth(index));
        let last = last.filter(|last| context.driver().is_finished(last.event) == Ok(true));
        let Some(end) = last.map(|last| last.end) else { return false };
        self.epochs().finish(end);
        fences.recycle_oldest(count);
        true
    }

    /// Learns which fences have finished. Returns false if another thread is doing so.
    pub fn poll(&self, context: &DeviceContext) -> Result<bool> {
        let Some(mut fences) = self.fences.try_lock() else { return Ok(false) };
        while let Some((event, end)) =
            fences.in_flight.front().map(|oldest| (oldest.event, oldest.end))
        {
            match context.driver().is_finished(event) {
                Ok(false) => break,
                Ok(true) => self.epochs().finish(end),
                Err(error) => {
                    // An event that fails twice may never answer, so its epoch needs another fence.
                    if !error.is_permanent() && fences.failed_query.replace(end) == Some(end) {
                        fences.recycle_oldest(1);
                        let newest = fences.in_flight.back();
                        self.epochs().set_fenced(newest.map_or_else(Epoch::default, |it| it.end));
                    }
                    return Err(error);
                }
            }
            fences.recycle_oldest(1);
        }
        if fences.spare.len() > MAX_SPARE_COUNT {
            context.events().release(&mut fences.spare.split_off(INITIAL_EVENT_COUNT));
        }
        Ok(true)
    }

    /// Whether the last fence was abandoned because its event could not be queried.
    pub(super) fn has_lost_fence(&self) -> bool {
        self.fences
            .try_lock()
            .is_some_and(|fences| fences.failed_query > Some(self.epochs().fenced()))
    }

    /// Calls `action` with the first event that covers `stamp`. None if no such event is in flight.
    pub(super) fn with_event<T>(&self, stamp: Epoch, action: impl FnOnce(Event) -> T) -> Option<T> {
        let fences = self.fences.lock();
        let covering = fences.in_flight.iter().rev().take_while(|fence| fence.end > stamp);
        covering.last().map(|fence| action(fence.event))
    }

    /// Removes the spare events, except for one if none is in flight.
    pub(super) fn take_spare_events(&self) -> FenceList {
        let Fences { in_flight, spare, .. } = &mut *self.fences.lock();
        spare.split_off(usize::from(in_flight.is_empty()))
    }

    /// Removes every event. The timeline is not used again.
    pub(super) fn take_all_events(&self) -> FenceList {
        let Fences { in_flight, spare, .. } = &mut *self.fences.lock();
        spare.append(in_flight);
        std::mem::take(spare)
    }
}

impl Fences {
    fn recycle_oldest(&mut self, count: usize) {
        let newer = self.in_flight.split_off(count);
        self.spare.append(&mut std::mem::replace(&mut self.in_flight, newer));
    }
}
