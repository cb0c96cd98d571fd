//! Allocating when nothing is at hand: each source below the limit in turn, from cheapest to
//! dearest.

use super::central::Central;
use super::graph_memory::Lane;
use super::growth::Growth;
use super::heaps::Place;
use super::parts::Parts;
use super::policy;
use super::reclaim::{Extent, Reclaimer};
use super::request::{AllocationArgs, Caller, WaitPolicy};
use super::shard::Shard;
use super::shared_heap::{Order, Query, Taker};
use crate::driver::CaptureStatus;
use crate::heap::{Address, Class, GRAIN, NodeId, PAGE, Zone};
use crate::stream::{Effort, StreamState, fence_in_background, find_capture, query_capture};
use crate::sync::{Arc, Ordering::Relaxed, tiny_in_models};
use crate::{Error, Result};
use std::cell::Cell;
use std::time::Duration;

/// How many of each a request looks at before the pool grows.
const OWN_QUEUES: usize = 8;
const CENTRAL_QUEUES: usize = tiny_in_models(64, 4);
const SHARDS: usize = 8;
/// The most streams that one request has fenced, and how long one fence may take: about as long as
/// growing would take.
const DEBTORS: usize = 16;
const FENCE_TIMEOUT: Duration = Duration::from_micros(500);

/// Returns the address if the source has one.
macro_rules! attempt {
    ($source:expr) => {
        if let Some(address) = $source? {
            return Ok(Some(address));
        }
    };
}
pub(super) use attempt;

pub struct Search<'a> {
    parts: &'a Parts,
    caller: Caller<'a>,
    request: AllocationArgs,
    /// None where the block must come from the central heap.
    class: Option<Class>,
    /// During a capture, which cannot rely on its stream's order: a graph may be launched anywhere.
    is_captured: bool,
    lane: Option<Arc<Lane>>,
    /// Why a sealed pool could not use the room that it had.
    lack_of_records: Cell<Option<Error>>,
}

impl<'a> Search<'a> {
    pub fn new(parts: &'a Parts, caller: Caller<'a>, request: AllocationArgs) -> Result<Self> {
        let is_captured = parts.is_device() && query_capture(caller.stream)? != CaptureStatus::Idle;
        let uses_shard = !is_captured && !parts.settings.debug && request.block_align() <= PAGE;
        let keeps_apart = policy::keeps_apart(request.size, caller.stream.contention().is_high());
        let class =
            Class::of(request.size, request.block_align()).or(keeps_apart.then_some(Class::LARGE));
        let class = class.filter(|_| uses_shard);
        let is_reusing = is_captured && parts.reuses_in_order(caller.stream);
        let capture = if is_reusing { find_capture(caller.stream)? } else { None };
        parts.graphs.collect(&parts.heaps);
        // Any other thread than the capture's owner gets idle memory.
        let capture = capture.filter(|capture| capture.accepts_current_thread());
        let lane = capture.map(|capture| parts.graphs.lane(&parts.heaps, caller.stream, &capture));
        Ok(Self {
            parts,
            caller,
            request,
            class,
            is_captured,
            lane,
            lack_of_records: Cell::new(None),
        })
    }

    fn order(&self) -> Order<'_> {
        let is_in_order = self.parts.reuses_in_order(self.caller.stream) && !self.is_captured;
        self.lane
            .as_ref()
            .map(|lane| lane.clock())
            .or(is_in_order.then(|| self.caller.stream.clock()))
    }

    fn taker(&self) -> Taker {
        match self.lane.as_ref().map(|lane| lane.capture().group()) {
            None => Taker::Stream,
            // Moving pieces to a run of the group's own would break up a reservation.
            Some(Some(_)) if self.parts.settings.reservation == 0 => Taker::Group,
            Some(_) => Taker::Graph,
        }
    }

    /// In a capture, takes a hole of its own lane, or else one that its stream has waited for. Failing
    /// that, it draws on the group's stock.
    fn take_in_capture(&self, lane: &Lane) -> Result<Option<Address>> {
        let (query, on) = (self.block(), lane.clock());
        attempt!(self.take_block_with(|central| central.take_in_lane(query, on, None)));
        self.parts.graphs.take_over_joined(&self.parts.heaps, lane, self.caller.stream);
        self.take_block_with(|central| central.take_in_lane(query, on, Some(&lane.stock().clock)))
    }

    /// Whether memory that graphs hold may serve it.
    pub fn is_in_lane(&self) -> bool {
        self.lane.is_some()
    }

    pub fn request(&self) -> AllocationArgs {
        self.request
    }

    pub fn stream(&self) -> &'a StreamState {
        self.caller.stream
    }

    pub fn has_stream(&self) -> bool {
        self.caller.stream.is_stream()
    }

    pub fn lack_of_records(&self) -> Option<Error> {
        self.lack_of_records.take()
    }

    /// The block alone, from the central heap.
    pub fn block(&self) -> Query {
        // Rounding must not put a request for the whole limit out of reach.
        let size = self.request.size.next_multiple_of(GRAIN).min(self.parts.settings.limit);
        let taker = self.taker();
        let zone = if taker == Taker::Group { Zone::Large } else { policy::zone_of(size) };
        Query { size, align: self.request.block_align().max(GRAIN), most: size, zone, taker }
    }

    /// What it usually takes from the central heap: a slab, or the block.
    pub fn query(&self) -> Query {
        self.class.filter(|&class| class != Class::LARGE).map_or(self.block(), |class| {
            let (size, align) = class.slab_layout(self.request.block_align());
            Query { size, align, most: size, zone: Zone::Small, taker: Taker::Stream }
        })
    }

    pub fn below_limit(&self) -> Result<Option<Address>> {
        attempt!(self.without_growing());
        self.take_grown(false)
    }

    pub fn without_growing(&self) -> Result<Option<Address>> {
        let (heaps, reclaimer, query) =
            (&self.parts.heaps, Reclaimer::new(self.parts), self.query());
        let home = self.class.map_or(Place::Central, |_| Place::Shard(self.caller.slot));
        if let Some(lane) = &self.lane {
            attempt!(self.take_in_capture(lane));
        }
        attempt!(self.take_at_home());
        reclaimer.serve(home, self.caller, Effort::Poll);
        if home != Place::Central {
            reclaimer.tour(home, OWN_QUEUES, drop);
        }
        attempt!(self.take(false));

        let pressure = heaps.central().pressure(query, self.order());
        let is_tight = pressure.calls_for_fences() || heaps.health().is_sealed();
        if is_tight {
            for place in [Place::Shard(self.caller.slot), Place::Central] {
                reclaimer.serve(place, self.caller, self.own_effort(place == home));
            }
            for slot in heaps.slots_in_turn(SHARDS).chain([self.caller.slot]) {
                reclaimer.tour(Place::Shard(slot), OWN_QUEUES, drop);
                reclaimer.tidy(slot, Extent::Tight);
            }
        }
        attempt!(self.take_from_other_streams(query, is_tight));
        if is_tight && heaps.central().pressure(query, self.order()).calls_for_mixing() {
            heaps.central().set_mixing(query.zone, true);
            attempt!(self.take(false));
        }
        Ok(None)
    }

    /// A stream needs no fence to reuse its own holes.
    fn own_effort(&self, is_home: bool) -> Effort {
        let may_fence = self.order().is_none()
            && !self.is_captured
            && self.request.wait_policy != WaitPolicy::Nothing;
        if may_fence && (is_home || self.class.is_none()) { Effort::Settle } else { Effort::Poll }
    }

    /// Takes in what other streams' fences have covered. If that is not enough and memory is
    /// tight, it has those fenced that hold much more.
    fn take_from_other_streams(&self, query: Query, is_tight: bool) -> Result<Option<Address>> {
        let (heaps, reclaimer) = (&self.parts.heaps, Reclaimer::new(self.parts));
        let (mut debtors, mut count, mut bytes) = ([const { None }; DEBTORS], 0, 0);
        let is_nonblocking = self.request.wait_policy == WaitPolicy::Nothing;
        let mut left = heaps
            .with(Place::Central, |holder| holder.pending().len())
            .unwrap_or(0)
            .min(CENTRAL_QUEUES);
        while left > 0 {
            reclaimer.tour(Place::Central, left.min(OWN_QUEUES), |backlog| {
                let is_own = backlog.stream.id() == self.caller.stream.id();
                let is_worthwhile =
                    backlog.is_unfenced() && backlog.bytes >= policy::least_debt(query.size);
                if is_worthwhile && backlog.stream.is_stream() && !is_own && count < DEBTORS {
                    (bytes, count) = (bytes + backlog.bytes, count + 1);
                    debtors[count - 1] = Some(backlog);
                }
            });
            left = left.saturating_sub(OWN_QUEUES);
            attempt!(self.take(false));
        }
        // A sealed pool cannot start a thread, and goes on to sweep instead.
        if !is_tight || bytes < query.size || heaps.health().is_sealed() {
            return Ok(None);
        }
        let timeout = if is_nonblocking { Duration::ZERO } else { FENCE_TIMEOUT };
        fence_in_background(debtors.iter().flatten().map(|debtor| &debtor.stream), timeout);
        debtors
            .iter()
            .flatten()
            .for_each(|debtor| reclaimer.collect(Place::Central, debtor, Extent::Bounded));
        self.take(false)
    }

    fn take_from_shard(&self, shard: &mut Shard, class: Class) -> Option<Address> {
        let (map, align, label) =
            (self.parts.heaps.map(), self.request.block_align(), self.request.label);
        match class {
            Class::LARGE => shard.allocate_large(self.block().size, align, label, map),
            _ => shard.allocate(class, align, label, map),
        }
    }

    /// Takes what the fast path would have, given bookkeeping.
    fn take_at_home(&self) -> Result<Option<Address>> {
        let heaps = &self.parts.heaps;
        let Some(class) = self.class else { return self.take_block(false) };
        self.unless_out_of_records(heaps.with_shard_step(
            self.caller.slot,
            self.class,
            |shard, _| Ok(heaps.health().check_open().map(|()| self.take_from_shard(shard, class))),
        ))
    }

    /// Takes from the caller's shard, if need be with a loan, or from the central heap. A thorough
    /// search misses nothing that fits.
    pub fn take(&self, thorough: bool) -> Result<Option<Address>> {
        let heaps = &self.parts.heaps;
        let Some(class) = self.class else { return self.take_block(thorough) };
        attempt!(self.take_at_home());
        let flushed = heaps.with_shard(self.caller.slot, |shard| {
            policy::is_bloated(shard.slabs().cached_bytes(), shard.owned())
                .then(|| shard.flush_cache())
        });
        if flushed.flatten().is_some() {
            attempt!(self.take_at_home());
        }
        let borrowed = heaps.with_both(self.caller.slot, self.class, |shard, central| {
            heaps.health().check_open()?;
            let query = self.query();
            let most =
                if thorough { query.size } else { policy::loan_size(shard.owned(), query.size) };
            let Some(id) = central.take(Query { most, ..query }, self.order(), thorough) else {
                return Ok(None);
            };
            shard.receive(central.lend(id));
            Ok(self.take_from_shard(shard, class))
        });
        self.unless_out_of_records(borrowed)
    }

    pub fn take_block(&self, thorough: bool) -> Result<Option<Address>> {
        self.take_block_with(|central| central.take(self.block(), self.order(), thorough))
    }

    /// Puts a block of any size into a huge region, as a last resort.
    pub fn take_from_huge_region(&self) -> Result<Option<Address>> {
        self.take_block_with(|central| {
            central.heap_mut().take_from(Zone::Huge, self.block(), None, true)
        })
    }

    fn take_block_with(
        &self,
        take: impl Fn(&mut Central) -> Option<NodeId>,
    ) -> Result<Option<Address>> {
        let (heaps, capture) = (&self.parts.heaps, self.lane.as_ref().map(|lane| lane.capture()));
        let taken = heaps.with_central_step(|central| {
            heaps.health().check_open()?;
            Ok(take(central).map(|id| {
                capture.inspect(|capture| _ = capture.live_block_count().fetch_add(1, Relaxed));
                central.enter(id, self.request.label, capture.map_or(0, |capture| capture.id()))
            }))
        });
        self.unless_out_of_records(taken.map(Some))
    }

    /// A sealed pool that is out of bookkeeping may win some back by merging its pending frees.
    fn unless_out_of_records(
        &self,
        step: Result<Option<Result<Option<Address>>>>,
    ) -> Result<Option<Address>> {
        match step {
            Err(error @ Error::Sealed { .. }) => {
                self.lack_of_records.set(Some(error));
                Ok(None)
            }
            step => step?.unwrap_or(Ok(None)),
        }
    }

    /// Grows the pool. A `frugal` search takes no more than the block needs.
    pub fn take_grown(&self, frugal: bool) -> Result<Option<Address>> {
        let mut query = if frugal { self.block() } else { self.query() };
        if self.class == Some(Class::LARGE) && !frugal {
            // Loans that are much larger than their blocks leave holes that can merge.
            let owned = self.parts.heaps.with_shard(self.caller.slot, |shard| shard.owned());
            let size =
                policy::loan_size(owned.unwrap_or(0), query.size).min(self.parts.space.room());
            query.size = size.max(query.size);
        }
        let _growing = self.parts.space.lock_growth(query.zone);
        // Another thread may have grown first, or may take what this one adds.
        let mut thorough = false;
        loop {
            attempt!(self.take(thorough && frugal));
            if thorough {
                attempt!(if frugal { self.take_block(true) } else { self.take(true) });
            }
            let growth = Growth::new(self.parts, self.order(), self.taker());
            let has_grown = match self.lane.as_ref().filter(|_| query.taker == Taker::Group) {
                Some(lane) => growth.grow_run(query, frugal, &mut lane.stock().run_end.lock())?,
                None => growth.grow(query, frugal)?,
            };
            if !has_grown {
                return Ok(None);
            }
            thorough = true;
        }
    }
}
