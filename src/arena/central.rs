//! Large blocks, which belong to the pool and not to a stream, and the loans that shards live on.

use super::counts::Counts;
use super::freers::Freers;
use super::ledger::Ledger;
use super::pending::{Backlog, COLLECT_STEP, Free, Freed, Holder, PendingFrees, Spent, Wait};
use super::policy::{self, Pressure};
use super::shared_heap::{Order, Query, SharedHeap, Taker, Tenant};
use super::space::{Piece, Withdrawn};
use crate::MemoryStats;
use crate::heap::{Address, AddressIndex, Block, Deficit, GRAIN, Label, List, NodeId};
use crate::heap::{MetadataReserve, PAGE, PART, Span, State, Zone};
use crate::stream::Clock;
use crate::sync::tiny_in_models;

pub struct Central {
    freers: Freers,
    fence_bytes: usize,
    counts: Counts,
    heap: SharedHeap,
    live: Box<AddressIndex<{ tiny_in_models(16_384, 2) }>>,
    pending: PendingFrees,
    /// By zone, whether its blocks may go into the other one.
    mixes: [bool; 2],
    /// In debug mode, the finished blocks that have yet to be poisoned.
    suspects: Option<List>,
    /// The bytes of those, and of the blocks in the quarantine.
    quarantined: usize,
    ledger: Ledger,
    /// The totals of shards that have gone.
    inherited: Counts,
    /// The arena's total, at the last look for unneeded memory.
    allocations_seen: usize,
}

impl Central {
    pub fn new(debug: bool) -> Self {
        Self {
            freers: Freers::default(),
            fence_bytes: policy::central_fence_bytes(0, 1),
            counts: Counts::default(),
            heap: SharedHeap::new(),
            live: Box::new(AddressIndex::new()),
            pending: PendingFrees::default(),
            mixes: [false; 2],
            suspects: debug.then(List::default),
            quarantined: 0,
            ledger: Ledger::default(),
            inherited: Counts::default(),
            allocations_seen: 0,
        }
    }

    #[inline(always)]
    pub fn heap(&self) -> &SharedHeap {
        &self.heap
    }

    pub fn heap_mut(&mut self) -> &mut SharedHeap {
        &mut self.heap
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Allocates from what is at hand. `size` is a multiple of [`GRAIN`].
    #[inline(always)]
    pub fn allocate(
        &mut self,
        size: usize,
        align: usize,
        label: Label,
        order: Order<'_>,
    ) -> Option<Address> {
        let zone = policy::zone_of(size);
        if !self.heap.ranges().has_room() {
            return None;
        }
        let found = self.heap.take(zone, size, align, order);
        let query = Query { size, align: align.max(GRAIN), most: size, zone, taker: Taker::Stream };
        let id = match found {
            Some(id) => id,
            None => self.take_usual(query, order)?,
        };
        Some(self.enter(id, label, 0))
    }

    #[inline(never)]
    fn take_usual(&mut self, query: Query, order: Order<'_>) -> Option<NodeId> {
        self.take(query, order, false)
    }

    /// Takes a range from its own zone, or from the other if that is allowed. It needs room for one
    /// step.
    pub fn take(&mut self, query: Query, order: Order<'_>, thorough: bool) -> Option<NodeId> {
        let mut zones = self.zones_for(query);
        if let Some(lane) = order.filter(|_| query.taker != Taker::Stream) {
            let own = self.take_in_lane(query, lane, None);
            // A group would rather grow its run, while it can.
            let (heap, takes_idle) = (&mut self.heap, query.taker == Taker::Graph || thorough);
            return own
                .or_else(|| zones.clone().find_map(|zone| heap.take_lengthened(zone, query, lane)))
                .or_else(|| {
                    takes_idle.then(|| {
                        zones.find_map(|zone| heap.take_from(zone, query, None, thorough))
                    })?
                });
        }
        let huge = (query.size >= policy::LEAST_IN_HUGE).then_some(Zone::Huge);
        let mut taken = zones.filter_map(|zone| {
            self.heap.take_from(zone, query, order, thorough).or_else(|| {
                let padded = query.size.saturating_add(query.align - GRAIN);
                self.heap.gather(zone, padded, order?, thorough).then_some(())?;
                self.heap.take_from(zone, query, order, true)
            })
        });
        taken.next().or_else(|| self.heap.take_from(huge?, query, None, thorough))
    }

    fn zones_for(&self, query: Query) -> impl Iterator<Item = Zone> + Clone + use<> {
        let other = if query.zone == Zone::Small { Zone::Large } else { Zone::Small };
        [query.zone].into_iter().chain(self.mixes[query.zone as usize].then_some(other))
    }

    /// Takes from a lane's holes, if need be after drawing on `stock`. It needs room for one step.
    pub fn take_in_lane(
        &mut self,
        query: Query,
        lane: &Clock,
        stock: Option<&Clock>,
    ) -> Option<NodeId> {
        let (mut zones, heap) = (self.zones_for(query), &mut self.heap);
        zones.clone().find_map(|zone| heap.take_own(zone, query, lane)).or_else(|| {
            zones.find_map(|zone| {
                heap.draw(zone, query, stock?, lane)?;
                heap.take_own(zone, query, lane)
            })
        })
    }

    /// Lets a zone's blocks go into the other, or stops that. Returns the old setting.
    pub fn set_mixing(&mut self, zone: Zone, on: bool) -> bool {
        std::mem::replace(&mut self.mixes[zone as usize], on)
    }

    /// Makes a taken node a live block. `capture` is the id of the one it is allocated in, or 0.
    #[inline(always)]
    pub fn enter(&mut self, id: NodeId, label: Label, capture: u64) -> Address {
        let nodes = self.heap.ranges_mut().nodes_mut();
        self.live.insert(nodes, id);
        let node = &mut nodes[id];
        (node.state, node.label) = (State::Live, label);
        node.freed_at = capture;
        self.counts.allocate(node.size, label);
        node.start
    }

    /// Makes a taken node a loan to a shard.
    pub fn lend(&mut self, id: NodeId) -> (Span, Zone) {
        let zone = self.heap.ranges().nodes()[id].zone;
        let span = self.heap.ranges_mut().evict(id);
        self.ledger.lend(span.size);
        (span, zone)
    }

    /// Takes back part of a loan, as a hole of `order` if its work may be using it.
    pub fn take_back(&mut self, (span, zone): (Span, Zone), order: Order<'_>) {
        self.ledger.take_back(span.size);
        self.adopt(span, zone, order);
    }

    fn adopt(&mut self, span: Span, zone: Zone, order: Order<'_>) {
        let id = self.heap.ranges_mut().adopt(span, zone);
        match order.filter(|on| self.heap.tenant(on).is_some()) {
            Some(on) => _ = self.heap.release_hole(id, on, self.is_alone(), usize::MAX),
            None => self.heap.release_idle(id),
        }
    }

    #[inline(always)]
    fn is_alone(&self) -> bool {
        self.freers.count() <= 1
    }

    #[inline(always)]
    pub fn free(&mut self, address: Address, free: Free<'_>) -> Freed {
        let Some(free) = self.route(free) else {
            return if self.find(address).is_some() { Freed::NoQueue } else { Freed::NotLive };
        };
        match self.end_life(address, 0) {
            Some(id) => self.release(id, free),
            None => Freed::NotLive,
        }
    }

    /// Takes the live block at `address`, if that is the capture it was allocated in.
    #[inline(always)]
    fn end_life(&mut self, address: Address, capture: u64) -> Option<NodeId> {
        let nodes = self.heap.ranges_mut().nodes_mut();
        let id = self.live.remove(nodes, address, |node| node.freed_at == capture)?;
        let node = &mut nodes[id];
        node.state = State::Range;
        self.counts.free(node.size, node.label);
        Some(id)
    }

    /// Frees a block into a lane of the capture that it was allocated in.
    pub fn free_into_lane(&mut self, address: Address, capture: u64, lane: &Clock) -> Option<()> {
        let id = self.end_life(address, capture)?;
        self.heap.release_hole(id, lane, false, usize::MAX);
        Some(())
    }

    /// The capture that the live block at `address` was allocated in. `free` does not see such a
    /// block until `forget_capture`.
    pub fn capture_of(&self, address: Address) -> Option<u64> {
        Some(self.heap.ranges().nodes()[self.find(address)?].freed_at)
            .filter(|&capture| capture != 0)
    }

    pub fn forget_capture(&mut self, address: Address) -> Option<u64> {
        let id = self.find(address)?;
        Some(std::mem::take(&mut self.heap.ranges_mut().nodes_mut()[id].freed_at))
            .filter(|&capture| capture != 0)
    }

    /// The free as it can be done here: a stream that has no tenant has no holes. None if it has no
    /// queue either.
    #[inline(always)]
    fn route<'a>(&mut self, free: Free<'a>) -> Option<Free<'a>> {
        match free.wait {
            Wait::Nothing => Some(free),
            Wait::Order if self.heap.tenant(free.stream.clock()).is_some() => Some(free),
            _ => self.pending.queue(free.key).map(|_| Free { wait: Wait::Fence, ..free }),
        }
    }

    #[inline(always)]
    fn release(&mut self, id: NodeId, free: Free<'_>) -> Freed {
        if self.freers.note(free.stream.position()) {
            self.fence_bytes =
                policy::central_fence_bytes(self.ledger.demand(), self.freers.count());
        }
        let is_due = match free.wait {
            Wait::Order => {
                self.heap.release_hole(id, free.stream.clock(), self.is_alone(), self.fence_bytes)
            }
            Wait::Nothing => {
                self.heap.release_idle(id);
                false
            }
            Wait::Fence => {
                let (nodes, stamp) =
                    (self.heap.ranges_mut().nodes_mut(), free.stream.epochs().current());
                let fence_bytes =
                    if free.stream.is_stream() { self.fence_bytes } else { policy::LEAST_FENCED };
                let node = &mut nodes[id];
                let block = (id.0, node.size, node.link());
                let queue = self.pending.queue(free.key);
                queue.is_some_and(|queue| queue.push(block, stamp, fence_bytes))
            }
        };
        if is_due { Freed::ChoreDue } else { Freed::Done }
    }

    fn find(&self, address: Address) -> Option<NodeId> {
        self.live.find(self.heap.ranges().nodes(), address, |_| true)
    }

    pub fn size_at(&self, address: Address) -> Option<usize> {
        Some(self.heap.ranges().nodes()[self.find(address)?].size)
    }

    /// Makes a live block at least `size` bytes, as [`SharedHeap::lengthen`] does, with the zone.
    pub fn lengthen(
        &mut self,
        address: Address,
        size: usize,
        order: Order<'_>,
    ) -> Result<(), Option<(Span, Zone)>> {
        let id = self.find(address).ok_or(None)?;
        let node = self.heap.ranges().nodes()[id];
        // A capture's block may have its graph's scratch in its spare bytes.
        if node.freed_at != 0 {
            return Err(None);
        }
        if size > node.size {
            let extra = size.next_multiple_of(GRAIN) - node.size;
            // A block that has outgrown its zone moves, rather than make that zone grow.
            let may_grow = node.zone == policy::zone_of(size);
            let missing = |span: Option<Span>| span.filter(|_| may_grow).zip(Some(node.zone));
            self.heap.lengthen(id, extra, order).map_err(missing)?;
            self.counts.add_bytes(extra, node.label);
        }
        Ok(())
    }

    /// Frees what a live block has beyond `size` bytes, a multiple of [`GRAIN`].
    pub fn shorten(&mut self, address: Address, size: usize, free: Free<'_>) -> Freed {
        let Some(id) = self.find(address) else { return Freed::NotLive };
        let node = self.heap.ranges().nodes()[id];
        if node.freed_at != 0 || (node.zone == Zone::Huge && size < policy::LEAST_IN_HUGE) {
            return Freed::NotLive;
        }
        let Some(free) = self.route(free) else { return Freed::NoQueue };
        if size >= node.size {
            return Freed::Done;
        }
        self.counts.remove_bytes(node.size - size, node.label);
        let rest = self.heap.ranges_mut().shorten(id, size);
        self.release(rest, free)
    }

    /// Adds memory from the driver. It needs room for one step.
    pub fn deposit(&mut self, piece: Piece, order: Order<'_>, taker: Taker) {
        match order {
            // Nobody else may take its end, and the run is not the one to keep growing at.
            Some(lane) if taker == Taker::Group => {
                let id = self.heap.ranges_mut().adopt_aside(piece.span, piece.zone);
                self.heap.release_hole(id, lane, false, usize::MAX);
            }
            _ => {
                // Other streams would need a fence to use a hole.
                let owner = order
                    .filter(|on| taker == Taker::Stream && self.freers.grows_alone(on.position()));
                self.adopt(piece.span, piece.zone, owner);
            }
        }
        self.ledger.add(piece);
    }

    /// Sets a piece aside for the driver, as [`SharedHeap::withdraw`] does. That ends mixing, except
    /// for small blocks if `mixes_small` is set.
    pub fn withdraw(&mut self, id: NodeId, piece: Piece, mixes_small: bool) -> Option<Withdrawn> {
        self.heap.withdraw(id, piece.span).then(|| self.ledger.begin_leaving(piece))?;
        self.mixes = [mixes_small, false];
        Some(Withdrawn(piece))
    }

    /// Ends a withdrawal of a piece that the driver would not take. It needs room for one step.
    pub fn restore(&mut self, piece: Piece) {
        self.ledger.stay(piece);
        self.adopt(piece.span, piece.zone, None);
    }

    /// Ends a withdrawal. The piece is no longer counted.
    pub fn write_off(&mut self, piece: Piece) {
        self.ledger.leave(piece);
    }

    /// Reserves nodes for one step.
    pub fn reserve_step(&mut self, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        self.heap.ranges_mut().reserve(0, reserve)
    }

    /// The counters for a request that found nothing.
    pub fn pressure(&mut self, query: Query, order: Order<'_>) -> Pressure {
        let ledger = &mut self.ledger;
        ledger.note_demand(self.counts.live_bytes() + query.size);
        self.fence_bytes = policy::central_fence_bytes(ledger.demand(), self.freers.count());
        let other = if query.zone == Zone::Small { Zone::Large } else { Zone::Small };
        let holes = order.and_then(|on| self.heap.tenant(on)).map_or(0, |t| t.bytes_in(other));
        Pressure {
            request: query.size,
            reserved: ledger.reserved(),
            demand: ledger.demand(),
            zone_bytes: ledger.zone_bytes(query.zone),
            idle_elsewhere: self.heap.idle(other).bytes() + holes,
        }
    }

    /// Rises, wrapping, with each byte that is allocated, freed or lent.
    pub fn turnover(&self) -> usize {
        self.counts.turnover().wrapping_add(self.ledger.ever_lent())
    }

    /// The most that has been needed since the last call. Shards need what they have only while
    /// the arena is in use.
    pub fn take_recent_need(&mut self, stats: &MemoryStats) -> usize {
        let is_in_use = std::mem::replace(&mut self.allocations_seen, stats.total_allocations)
            != stats.total_allocations;
        let recent = self.counts.take_recent_peak() + self.ledger.lent();
        stats.graph_held_bytes + if is_in_use { recent } else { stats.live_bytes }
    }

    pub fn inherit(&mut self, gone: &Counts) {
        self.inherited.inherit(gone);
    }

    pub fn reset_peaks(&mut self) {
        self.counts.reset_peak();
        self.inherited.reset_peak();
        self.ledger.reset_peak();
    }

    /// In debug mode, a finished block for the quarantine.
    pub fn next_suspect(&mut self) -> Option<(NodeId, Span)> {
        let nodes = self.heap.ranges_mut().nodes_mut();
        let id = NodeId(self.suspects.as_mut()?.pop(nodes)?);
        Some((id, nodes[id].span()))
    }

    /// Takes a block back from the quarantine.
    pub fn acquit(&mut self, id: NodeId) {
        self.quarantined -= self.heap.ranges().nodes()[id].size;
        self.heap.release_idle(id);
    }

    /// The live blocks in one part of the nodes. None past the last.
    pub fn live_in_part(&self, part: usize) -> Option<impl Iterator<Item = Block>> {
        let nodes = self.heap.ranges().nodes().records().chunks(PART).nth(part)?;
        Some(nodes.iter().filter_map(|node| node.as_live()))
    }

    pub fn add_to(&self, stats: &mut MemoryStats) {
        self.ledger.add_to(stats);
        stats.pending_bytes += self.quarantined;
        self.counts.add_to(stats);
        self.inherited.add_to(stats);
        self.pending.add_to(stats);
        for tenant in self.pending.streams().filter_map(|on| self.heap.tenant(on)) {
            stats.cached_bytes += tenant.bytes();
            stats.metadata_bytes += size_of::<Tenant>();
        }
        let largest = self.heap.largest(self.pending.streams());
        stats.largest_free_block = stats.largest_free_block.max(largest);
        stats.metadata_bytes +=
            self.heap.ranges().nodes().resident_bytes() + size_of_val(&*self.live);
    }

    /// Recounts everything from the nodes, and panics if a counter or an invariant is off.
    pub fn check(&mut self, lent: usize) {
        let in_nodes = self.heap.ranges().check(self.heap.all_bins());
        assert_eq!(
            (lent, in_nodes),
            (self.ledger.lent(), self.ledger.at_home()),
            "no byte is lost"
        );
        let live = (0..).map_while(|part| self.live_in_part(part)).flatten();
        let live = live.inspect(|block| assert!(self.find(block.start).is_some()));
        let live: usize = live.map(|block| block.size).sum();
        assert_eq!(live, self.counts.live_bytes());
        let free: usize = self.heap.all_bins().map(|bins| bins.bytes()).sum();
        let pending = self.pending.check(self.heap.ranges_mut().nodes_mut());
        assert_eq!(live + free + pending + self.quarantined, in_nodes, "no range is lost");
    }
}

impl Holder for Central {
    fn pending(&mut self) -> &mut PendingFrees {
        &mut self.pending
    }

    /// A stream's holes count with its own queue, which it has for as long as it has a tenant.
    fn backlog_from(&mut self, key: u64) -> Option<Backlog> {
        let mut backlog = self.pending.backlog_from(key)?;
        if let Some(tenant) =
            self.heap.tenant(backlog.stream.clock()).filter(|tenant| tenant.bytes() > 0)
            && backlog.key == backlog.stream.id().0
        {
            let (oldest, newest) = tenant.stamps();
            backlog.bytes += tenant.bytes();
            (backlog.oldest, backlog.newest) =
                (backlog.oldest.min(oldest), backlog.newest.max(newest));
        }
        Some(backlog)
    }

    fn remove_if_spent(&mut self, key: u64) -> Option<Spent> {
        let stream = self.pending.queue(key)?.stream();
        let tenant = self.heap.tenant(stream.clock()).filter(|_| stream.id().0 == key);
        let (has_tenant, has_holes) = (tenant.is_some(), tenant.is_some_and(|t| t.bytes() > 0));
        let queue = (!has_holes).then(|| self.pending.remove_if_spent(key))??;
        let tenant = has_tenant.then(|| self.heap.dismiss(queue.stream().clock())).flatten();
        Some((queue, tenant.map(|tenant| tenant as _)))
    }

    fn collect(&mut self, key: u64) -> bool {
        let Some(queue) = self.pending.queue(key) else { return false };
        let finished = queue.finished();
        for _ in 0..COLLECT_STEP {
            let nodes = self.heap.ranges_mut().nodes_mut();
            let Some(id) = queue.pop(nodes, finished) else {
                return self.heap.collect_holes(queue.stream().clock());
            };
            match &mut self.suspects {
                Some(suspects) => {
                    let node = &mut nodes[NodeId(id)];
                    self.quarantined += node.size;
                    suspects.push(id, node.size, node.link());
                }
                None => self.heap.release_idle(NodeId(id)),
            }
        }
        true
    }

    fn reserve_blocks(
        &mut self,
        block_count: usize,
        bytes: usize,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit> {
        let all_streams = block_count.saturating_mul(self.pending.len()).min(bytes / (8 * PAGE));
        self.heap.ranges_mut().reserve(all_streams.max(block_count.min(bytes / PAGE)) + 16, reserve)
    }

    fn shrink(&mut self, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        self.heap.ranges_mut().nodes_mut().shrink(reserve)
    }
}
