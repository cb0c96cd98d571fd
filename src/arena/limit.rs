//! Allocating when the pool cannot simply grow: sweeping, moving idle pieces, asking other pools,
//! and waiting in turn.

use super::health::Conditions;
use super::neighbours::ask_neighbours;
use super::parts::Parts;
use super::policy;
use super::request::WaitPolicy;
use super::search::{Search, attempt};
use super::sweep::{Fencing, Sweep};
use crate::driver::GRANULE;
use crate::heap::{Address, Zone};
use crate::sync::{Backoff, Deadline};
use crate::{Error, Result};
use std::time::Duration;

/// Fences that finish this soon are waited for rather than pieces moved, which takes longer.
const BEFORE_MOVING: Duration = Duration::from_millis(1);
/// How often a waiter looks for room that nothing in the pool announces.
const UNANNOUNCED: Duration = Duration::from_millis(2);

enum Outlook {
    Served(Address),
    /// Fences are in flight, or other threads were changing what it looked at.
    Soon,
    /// Only a later free can help. With true, that may wake nobody: it is a graph's, another
    /// pool's, or one that a capture keeps from being fenced.
    NoRoom(bool),
}

pub struct AtLimit<'a> {
    parts: &'a Parts,
    search: &'a Search<'a>,
    sweep: Sweep<'a>,
    deadline: Deadline,
    /// The central heap's, when the sweep began.
    turnover: usize,
}

/// Whether the request must join the wait queue before it looks for room.
pub fn must_queue(parts: &Parts, wait_policy: WaitPolicy) -> bool {
    match wait_policy {
        WaitPolicy::Frees(timeout) => {
            !timeout.is_zero() && parts.health().has_any(Conditions::WAITERS)
        }
        WaitPolicy::Queued(_) => true,
        WaitPolicy::Nothing | WaitPolicy::Fences => false,
    }
}

impl<'a> AtLimit<'a> {
    pub fn new(parts: &'a Parts, search: &'a Search<'a>) -> Self {
        let wait_policy = search.request().wait_policy;
        let deadline = Deadline::after(match wait_policy {
            WaitPolicy::Nothing => Duration::ZERO,
            WaitPolicy::Fences => parts.settings.reclaim_timeout,
            WaitPolicy::Frees(timeout) => timeout,
            WaitPolicy::Queued(_) => Duration::MAX,
        });
        let fencing = Fencing::delegated(Some(search.stream()), wait_policy != WaitPolicy::Nothing);
        let mut sweep = Sweep::new(parts, fencing, !search.has_stream());
        if wait_policy != WaitPolicy::Nothing && deadline.remaining().is_none() {
            sweep.keep_regions();
        }
        Self { parts, search, sweep, deadline, turnover: parts.heaps.central().turnover() }
    }

    pub fn allocate(mut self) -> Result<Address> {
        let (parts, wait_policy) = (self.parts, self.search.request().wait_policy);
        let awaits_frees = matches!(wait_policy, WaitPolicy::Frees(_) | WaitPolicy::Queued(_));
        let is_behind = must_queue(parts, wait_policy);
        if !is_behind {
            match self.round()? {
                Outlook::Served(address) => return Ok(address),
                Outlook::NoRoom(_) if !awaits_frees => return Err(self.refusal()),
                _ => {}
            }
        }
        if self.deadline.remaining().is_none() {
            return Err(self.refusal());
        }
        let (queue, size) = (&parts.wait_queue, self.search.block().size);
        let ticket = match wait_policy {
            WaitPolicy::Queued(ticket) => ticket,
            _ => queue.join(parts.health(), size, awaits_frees, || parts.get_capacity()),
        };
        let mut wait = queue.begin_wait(parts.health(), ticket, self.deadline);
        while let Some(was_woken) = wait.wait_for_turn() {
            // Those ahead may have left room, and a sweep would disturb every stream.
            if is_behind && let Some(address) = self.search.below_limit()? {
                return Ok(address);
            }
            if awaits_frees && was_woken {
                self.restart();
            }
            let has_time = match self.round()? {
                Outlook::Served(address) => return Ok(address),
                Outlook::Soon => Backoff::new(self.deadline).pause(),
                Outlook::NoRoom(is_unannounced) => {
                    awaits_frees
                        && wait.sleep(if is_unannounced { UNANNOUNCED } else { Duration::MAX })
                }
            };
            if !has_time {
                break;
            }
        }
        Err(if wait_policy == WaitPolicy::Queued(ticket) {
            Error::CANCELLED
        } else {
            self.refusal()
        })
    }

    fn restart(&mut self) {
        self.turnover = self.parts.heaps.central().turnover();
        self.sweep.restart();
    }

    /// Tries all that can be done without waiting.
    fn round(&mut self) -> Result<Outlook> {
        let (parts, size) = (self.parts, self.search.block().size);
        parts.health().check_open()?;
        let stats = parts.stats();
        // No free could help, and a waiter would block the queue.
        if size > parts.get_capacity() {
            return Err(self.refusal());
        }
        let held = if self.search.is_in_lane() { 0 } else { stats.graph_held_bytes };
        if size > stats.limit_bytes.saturating_sub(stats.live_bytes + held) {
            self.restart();
            return Ok(Outlook::NoRoom(stats.graph_held_bytes > 0));
        }
        let stays = || parts.heaps.central().ledger().stays();
        let (stays_before, mut in_flight) = (stays(), self.sweep.advance());
        if let Some(address) = self.find_room(&mut in_flight)? {
            return Ok(Outlook::Served(address));
        }
        if in_flight {
            return Ok(Outlook::Soon);
        }
        // Only a round that no other thread can have spoilt is final.
        let version = parts.space.version();
        if let Some(address) = self.take_or_grow()? {
            return Ok(Outlook::Served(address));
        }
        let was_hindered = self.sweep.was_hindered();
        let turned = parts.heaps.central().turnover().wrapping_sub(self.turnover);
        let is_quiet = turned < size && version.is_some() && version == parts.space.version();
        self.restart();
        if !is_quiet || stays() != stays_before {
            return Ok(Outlook::Soon);
        }
        let is_elsewhere = stats.graph_held_bytes > 0 || parts.space.device_is_full(size);
        Ok(Outlook::NoRoom(is_elsewhere || was_hindered))
    }

    fn take_or_grow(&self) -> Result<Option<Address>> {
        attempt!(self.search.take(true));
        attempt!(self.search.take_block(true));
        attempt!(self.search.take_grown(false));
        self.search.take_grown(true)
    }

    fn find_room(&mut self, in_flight: &mut bool) -> Result<Option<Address>> {
        let (Parts { settings, heaps, space, context, .. }, query) =
            (self.parts, self.search.block());
        attempt!(self.take_or_grow());
        // A small block in a large piece could come to hold all of it, so a piece moves first.
        if query.zone == Zone::Large || policy::piece_size(Zone::Large, settings.limit) == GRANULE {
            attempt!(self.take_mixed());
        }
        if *in_flight
            && self.deadline.remaining().is_some()
            && self.deadline.elapsed() < BEFORE_MOVING
        {
            return Ok(None);
        }
        let padding = if query.align > GRANULE { query.align } else { 0 };
        let need = query.size.saturating_add(padding).next_multiple_of(GRANULE).min(settings.limit);
        if space.device_is_full(query.size) {
            let may_block = self.search.request().wait_policy != WaitPolicy::Nothing;
            // A reservation gives way only to a request that it is enough for.
            let target = heaps.reserved().saturating_sub(need);
            if heaps.reserved() >= need {
                *in_flight |= self.sweep.release(target, 0, true);
            }
            *in_flight |= self.sweep.release(target, settings.reservation, false);
            attempt!(self.take_or_grow());
            *in_flight |= ask_neighbours(&context.device, settings.placement, need, may_block);
        } else {
            *in_flight |= self.sweep.release(space.limit().saturating_sub(query.size), 0, true);
            attempt!(self.take_or_grow());
            // A capture's own holes never become idle, but may make up the rest.
            let target = space.limit().saturating_sub(need);
            *in_flight |= self.sweep.release(target, 0, !self.search.is_in_lane());
        }
        attempt!(self.take_or_grow());
        attempt!(self.take_mixed());
        self.search.take_from_huge_region()
    }

    /// Lets the block go into the other zone, and later ones too if that helps.
    fn take_mixed(&self) -> Result<Option<Address>> {
        let (heaps, zone) = (&self.parts.heaps, self.search.block().zone);
        let was_mixing = heaps.central().set_mixing(zone, true);
        attempt!(self.search.take(true));
        attempt!(self.search.take_block(true));
        heaps.central().set_mixing(zone, was_mixing);
        Ok(None)
    }

    fn refusal(&self) -> Error {
        let (parts, size) = (self.parts, self.search.block().size);
        let fits = parts.health().is_sealed() && size <= parts.space.room();
        let sealed = fits.then_some(Error::Sealed { action: "grow past its reservation" });
        let sealed = self.search.lack_of_records().or(sealed);
        sealed.unwrap_or_else(|| parts.out_of_memory(self.search.request().size))
    }
}
