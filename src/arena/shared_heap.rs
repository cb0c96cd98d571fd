//! The free ranges that all streams draw on.
//!
//! Most are idle: no queued work uses them. A range that a stream freed in its own order is one of
//! that stream's holes instead. The stream may reuse and merge its holes at once, even while a fence
//! is in flight, and those that it leaves alone become idle when a later fence has finished.

use crate::heap::{Address, Bins, GRAIN, NodeId, Nodes, Owner, Ranges};
use crate::heap::{Span, State, Zone};
use crate::stream::{Clock, Epoch};

/// Holes looked at under one hold of the lock.
const HOLE_STEP: usize = 64;

/// The stream whose holes a request may use, or whose hole a free becomes.
pub type Order<'a> = Option<&'a Clock>;

/// One stream's holes.
pub struct Tenant {
    /// Bounds on their stamps.
    oldest: Epoch,
    newest: Epoch,
    /// Bytes freed since a fence was last due.
    unfenced: usize,
    /// The last hole that an unfinished walk passed.
    passed: Option<NodeId>,
    /// By zone. Huge regions are for CPU-visible memory, which has no holes.
    holes: [Bins; 2],
}

impl Tenant {
    pub fn new(clock: &Clock) -> Self {
        let (owner, now) = (Owner(clock.position() as u32 + 2), clock.epochs().current());
        Self {
            oldest: now,
            newest: now,
            unfenced: 0,
            passed: None,
            holes: [owner; 2].map(Bins::new),
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.holes[0].bytes() + self.holes[1].bytes()
    }

    pub fn bytes_in(&self, zone: Zone) -> usize {
        self.holes[zone as usize % 2].bytes()
    }

    pub fn stamps(&self) -> (Epoch, Epoch) {
        (self.oldest, self.newest)
    }

    #[inline(always)]
    fn release(&mut self, ranges: &mut Ranges, id: NodeId, stamp: Epoch) -> NodeId {
        let zone = ranges.nodes()[id].zone as usize % 2;
        let merged = ranges.release(&mut self.holes[zone], id);
        (ranges.nodes_mut()[merged].freed_at, self.newest) = (stamp.0, stamp);
        merged
    }
}

/// Tenants by their clocks' positions.
pub type Tenants = Vec<Option<Box<Tenant>>>;

#[inline(always)]
fn tenant_of<'a>(tenants: &'a mut Tenants, order: Order<'_>) -> Option<&'a mut Tenant> {
    tenants.get_mut(order?.position())?.as_deref_mut()
}

/// Who takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taker {
    Stream,
    /// A capture.
    Graph,
    /// A capture in a group, whose memory keeps to one run so that a larger graph can have it all.
    Group,
}

/// What to take.
#[derive(Clone, Copy)]
pub struct Query {
    pub size: usize,
    pub align: usize,
    /// More than `size` for a loan, which takes what it can up to this.
    pub most: usize,
    /// The zone that the block belongs in.
    pub zone: Zone,
    pub taker: Taker,
}

pub struct SharedHeap {
    ranges: Ranges,
    tenants: Tenants,
    /// By zone.
    idle: Box<[Bins; 3]>,
}

impl SharedHeap {
    pub fn new() -> Self {
        let idle = Box::new([Owner::ANY; 3].map(Bins::new));
        Self { ranges: Ranges::new(), tenants: Vec::new(), idle }
    }

    #[inline(always)]
    pub fn ranges(&self) -> &Ranges {
        &self.ranges
    }

    #[inline(always)]
    pub fn ranges_mut(&mut self) -> &mut Ranges {
        &mut self.ranges
    }

    pub fn idle(&self, zone: Zone) -> &Bins {
        &self.idle[zone as usize]
    }

    #[inline(always)]
    pub fn tenant(&self, clock: &Clock) -> Option<&Tenant> {
        self.tenants.get(clock.position())?.as_deref()
    }

    pub fn positions(&self) -> usize {
        self.tenants.len()
    }

    /// Adds the tenant, unless the clock has one. `longer` is empty, or long enough and all None.
    pub fn admit(&mut self, at: usize, tenant: &mut Option<Box<Tenant>>, longer: &mut Tenants) {
        if longer.len() > self.tenants.len() {
            longer[..self.tenants.len()].swap_with_slice(&mut self.tenants);
            std::mem::swap(&mut self.tenants, longer);
        }
        if self.tenants[at].is_none() {
            self.tenants[at] = tenant.take();
        }
    }

    /// Removes a tenant that has no holes.
    pub fn dismiss(&mut self, clock: &Clock) -> Option<Box<Tenant>> {
        self.tenants.get_mut(clock.position())?.take_if(|tenant| tenant.bytes() == 0)
    }

    /// Takes `size` bytes from the best fit among a zone's idle ranges and the stream's holes,
    /// unless that does not start aligned.
    #[inline(always)]
    pub fn take(
        &mut self,
        zone: Zone,
        size: usize,
        align: usize,
        order: Order<'_>,
    ) -> Option<NodeId> {
        let (nodes, idle) = (self.ranges.nodes(), &mut self.idle[zone as usize]);
        let found = if idle.bytes() >= size { idle.find(nodes, size) } else { None };
        let holes = tenant_of(&mut self.tenants, order).map(|t| &mut t.holes[zone as usize % 2]);
        let aligned = |id: NodeId| (nodes[id].start.0 & (align - 1) == 0).then_some(id);
        let Some(holes) = holes else {
            let id = aligned(found?)?;
            return Some(self.ranges.take_front(idle, id, size));
        };
        let (bins, id) = match (holes.find(nodes, size), found) {
            (Some(own), Some(id)) if Bins::prefers(nodes, own, id) => (holes, own),
            (Some(own), None) => (holes, own),
            (_, found) => {
                let [before, _] = nodes[found?].neighbours();
                if nodes[before].owner() != holes.owner() {
                    (idle, found?)
                } else if nodes[before].size >= size {
                    (holes, before)
                } else {
                    // Starting in the hole below leaves no gap, and takes less that others could use.
                    let extra = size - nodes[aligned(before)?].size;
                    self.ranges.take(holes, before);
                    self.ranges.lengthen(idle, before, extra);
                    return Some(before);
                }
            }
        };
        let id = aligned(id)?;
        Some(self.ranges.take_front(bins, id, size))
    }

    /// As `take`, for any want from any zone. A thorough search misses nothing that fits.
    pub fn take_from(
        &mut self,
        zone: Zone,
        query: Query,
        order: Order<'_>,
        thorough: bool,
    ) -> Option<NodeId> {
        let (nodes, Query { size, align, most, .. }) = (self.ranges.nodes(), query);
        let holes = tenant_of(&mut self.tenants, order).map(|t| &mut t.holes[zone as usize % 2]);
        let fit = |id: NodeId| Some((id, nodes[id].span().fit(size, align)?));
        let candidates =
            holes.into_iter().chain([&mut self.idle[zone as usize]]).filter_map(|bins| {
                let whole = (most > size).then(|| fit(bins.find(nodes, most)?)).flatten();
                let found = whole.or_else(|| bins.find_aligned(nodes, size, align));
                let found = found
                    .or_else(|| thorough.then(|| bins.iter_from(nodes, size).find_map(fit))?);
                Some((whole.is_none(), found?, bins))
            });
        let (_, (id, mut start), bins) = candidates.reduce(|a, b| {
            let is_better = if a.0 == b.0 { Bins::prefers(nodes, a.1.0, b.1.0) } else { b.0 };
            if is_better { a } else { b }
        })?;
        let end = nodes[id].span().end();
        let size = ((end - start) / GRAIN * GRAIN).clamp(size, most);
        if query.zone == Zone::Small && zone != Zone::Small {
            // Small blocks come off the top and large ones off the bottom, so that they do not mix.
            start = Address((end.0 - size) / align * align).max(start);
        }
        Some(self.ranges.take_at(bins, id, start, size))
    }

    /// Makes a taken node idle.
    #[inline(always)]
    pub fn release_idle(&mut self, id: NodeId) {
        let zone = self.ranges.nodes()[id].zone;
        self.ranges.release(&mut self.idle[zone as usize], id);
    }

    /// Makes a taken node a hole of a stream that has a tenant. Returns whether its holes have
    /// gained `fence_bytes`. A stream that is `alone` is never due, and takes in idle neighbours
    /// that are no larger than the hole.
    #[inline(always)]
    pub fn release_hole(
        &mut self,
        id: NodeId,
        on: &Clock,
        alone: bool,
        fence_bytes: usize,
    ) -> bool {
        let (node, stamp) = (&self.ranges.nodes()[id], on.epochs().current());
        let (size, has_idle) = (node.size, self.idle[node.zone as usize].bytes() > 0);
        let Some(tenant) = tenant_of(&mut self.tenants, Some(on)) else { unreachable!() };
        let merged = tenant.release(&mut self.ranges, id, stamp);
        if alone {
            if has_idle {
                self.annex_around(merged, on, self.ranges.nodes()[merged].size);
            }
            return false;
        }
        tenant.unfenced = (tenant.unfenced + size).min(tenant.bytes());
        let is_due = tenant.unfenced >= fence_bytes;
        if is_due {
            tenant.unfenced = 0;
        }
        is_due
    }

    /// Merges a hole with the idle ranges of up to `most` bytes, and the further holes, that it touches.
    #[inline(never)]
    fn annex_around(&mut self, mut hole: NodeId, on: &Clock, most: usize) {
        let (ranges, stamp) = (&mut self.ranges, on.epochs().current());
        let Some(tenant) = tenant_of(&mut self.tenants, Some(on)) else { return };
        let is_idle =
            |nodes: &Nodes, id: NodeId| nodes[id].owner() == Owner::ANY && nodes[id].size <= most;
        while let Some(id) =
            ranges.nodes()[hole].neighbours().into_iter().find(|&id| is_idle(ranges.nodes(), id))
        {
            ranges.take(&mut self.idle[ranges.nodes()[id].zone as usize], id);
            hole = tenant.release(ranges, id, stamp);
        }
    }

    /// The bytes that the stream could use from `first` on, going down (0) or up (1), and the node
    /// that ends them.
    fn stretch(&self, first: NodeId, side: usize, order: Order<'_>) -> (usize, NodeId) {
        let own = order.and_then(|on| self.tenant(on)).map(|tenant| tenant.holes[0].owner());
        let (nodes, mut id, mut bytes) = (self.ranges.nodes(), first, 0);
        while nodes[id].owner() == Owner::ANY || Some(nodes[id].owner()) == own {
            (bytes, id) = (bytes + nodes[id].size, nodes[id].neighbours()[side]);
        }
        (bytes, id)
    }

    /// Merges one of the stream's holes with its idle neighbours, if together they have `size`
    /// bytes. Unless it is thorough, it tries only the largest holes.
    pub fn gather(&mut self, zone: Zone, size: usize, on: &Clock, thorough: bool) -> bool {
        let (Some(tenant), nodes) = (self.tenant(on), self.ranges.nodes()) else { return false };
        let holes = tenant.holes[zone as usize % 2].iter_down(nodes, None);
        let found = holes.take(if thorough { usize::MAX } else { HOLE_STEP }).find(|&id| {
            let [down, up] = [0, 1].map(|side| self.stretch(id, side, Some(on)).0);
            let together = down + up - nodes[id].size;
            together > nodes[id].size && together >= size
        });
        found.map(|hole| self.annex_around(hole, on, usize::MAX)).is_some()
    }

    /// The bytes that the stream could use just below and just above an unmapped gap.
    pub fn room_around(&self, gap: Span, zone: Zone, order: Order<'_>) -> [usize; 2] {
        let below = self.ranges.run_until(gap.start, gap.region, zone);
        let above = self.ranges.run_from(gap.end(), gap.region, zone);
        [(below, 0), (above, 1)]
            .map(|(id, side)| id.map_or(0, |id| self.stretch(id, side, order).0))
    }

    /// Lengthens a block by `extra` bytes. If it cannot, returns where its run ends and the bytes
    /// that are missing there, unless something else is in the way.
    pub fn lengthen(
        &mut self,
        id: NodeId,
        extra: usize,
        order: Order<'_>,
    ) -> Result<(), Option<Span>> {
        let after = |heap: &Self| heap.ranges.nodes()[id].neighbours()[1];
        let (room, end) = self.stretch(after(self), 1, order);
        if room < extra {
            let end = &self.ranges.nodes()[end];
            return Err(
                (end.state == State::Foot).then(|| Span { size: extra - room, ..end.span() })
            );
        }
        let mut left = extra;
        while left > 0 {
            let next = self.ranges.nodes()[after(self)];
            let bins = match tenant_of(&mut self.tenants, order) {
                Some(tenant) if next.owner() != Owner::ANY => {
                    &mut tenant.holes[next.zone as usize % 2]
                }
                _ => &mut self.idle[next.zone as usize],
            };
            self.ranges.lengthen(bins, id, left.min(next.size));
            left -= left.min(next.size);
        }
        Ok(())
    }

    /// Makes some of the stream's finished holes idle. Returns whether there may be more.
    pub fn collect_holes(&mut self, on: &Clock) -> bool {
        let finished = on.epochs().finished();
        if self.tenant(on).is_none_or(|tenant| tenant.oldest >= finished) {
            return false;
        }
        let more = self.move_holes(on, finished, None);
        if let Some(tenant) = tenant_of(&mut self.tenants, Some(on)).filter(|_| !more) {
            tenant.oldest = finished.min(on.epochs().current());
        }
        more
    }

    /// Gives some of the holes that were stamped before `before` to another tenant, or makes them
    /// idle. Returns whether there may be more.
    pub fn move_holes(&mut self, from: &Clock, before: Epoch, to: Option<&Clock>) -> bool {
        let (mut ready, mut count, nodes) =
            ([NodeId::default(); HOLE_STEP], 0, self.ranges.nodes());
        let Some(tenant) = tenant_of(&mut self.tenants, Some(from)) else { return false };
        // Going on from the last hole that was passed keeps many steps from each passing them all.
        let is_hole = |&id: &NodeId| {
            nodes
                .records()
                .get(id.0 as usize)
                .is_some_and(|node| node.owner() == tenant.holes[0].owner())
        };
        let resume = tenant.passed.take().filter(is_hole);
        let first_zone = resume.map_or(0, |id| nodes[id].zone as usize % 2);
        let (mut first, mut passed) = (resume, None);
        'walk: for holes in &tenant.holes[first_zone..] {
            for id in holes.iter_down(nodes, first.take()) {
                if nodes[id].freed_at >= before.0 || Some(id) == resume {
                    passed = Some(id);
                    continue;
                }
                (ready[count], count) = (id, count + 1);
                if count == HOLE_STEP {
                    tenant.passed = passed;
                    break 'walk;
                }
            }
        }
        for &id in &ready[..count] {
            let zone = self.ranges.nodes()[id].zone as usize;
            let Some(tenant) = tenant_of(&mut self.tenants, Some(from)) else { break };
            self.ranges.take(&mut tenant.holes[zone % 2], id);
            match tenant_of(&mut self.tenants, to).zip(to) {
                Some((heir, to)) => _ = heir.release(&mut self.ranges, id, to.epochs().current()),
                None => self.release_idle(id),
            }
        }
        // Only a walk from the top is sure to have missed nothing.
        count == HOLE_STEP || resume.is_some()
    }

    /// Takes from a capture's own holes, so that its graph holds no more than it must. One that
    /// could be lengthened comes last: the layout is then the same however much earlier graphs left.
    pub fn take_own(&mut self, zone: Zone, query: Query, on: &Clock) -> Option<NodeId> {
        let holes = &mut tenant_of(&mut self.tenants, Some(on))?.holes[zone as usize % 2];
        let nodes = self.ranges.nodes();
        let fit = |id: NodeId| Some((id, nodes[id].span().fit(query.size, query.align)?));
        let is_enclosed = |&(id, _): &(NodeId, Address)| {
            let after = &nodes[nodes[id].neighbours()[1]];
            after.state != State::Foot && after.owner() == Owner::NONE
        };
        let fits = || holes.iter_from(nodes, query.size).filter_map(fit);
        let (id, start) = fits().find(is_enclosed).or_else(|| fits().next())?;
        Some(self.ranges.take_at(holes, id, start, query.size))
    }

    /// As `take_own`, by lengthening the largest hole that has enough idle memory after it.
    pub fn take_lengthened(&mut self, zone: Zone, query: Query, on: &Clock) -> Option<NodeId> {
        let holes = &mut tenant_of(&mut self.tenants, Some(on))?.holes[zone as usize % 2];
        let nodes = self.ranges.nodes();
        let found = holes.iter_down(nodes, None).find_map(|id| {
            let (hole, after) = (nodes[id].span(), &nodes[nodes[id].neighbours()[1]]);
            let both = Span { size: hole.size + after.size, ..hole };
            let start =
                both.fit(query.size, query.align).filter(|_| after.owner() == Owner::ANY)?;
            Some((id, start, (start + query.size).0.saturating_sub(hole.end().0)))
        });
        let (id, start, extra) = found.filter(|&(_, _, extra)| extra > 0)?;
        self.ranges.take(holes, id);
        self.ranges.lengthen(&mut self.idle[zone as usize], id, extra);
        let id = self.ranges.release(holes, id);
        // It may have merged into a hole with an earlier stamp.
        self.ranges.nodes_mut()[id].freed_at = on.epochs().current().0;
        Some(self.ranges.take_at(holes, id, start, query.size))
    }

    /// Gives a lane as little of its group's stock as `query` needs. If no hole is enough, it gives
    /// the largest, which growth may then lengthen.
    pub fn draw(&mut self, zone: Zone, query: Query, stock: &Clock, lane: &Clock) -> Option<()> {
        let own = self.tenant(lane)?.holes[0].owner();
        let holes = &mut tenant_of(&mut self.tenants, Some(stock))?.holes[zone as usize % 2];
        let nodes = self.ranges.nodes();
        let need = |id: NodeId| {
            let (hole, before) = (nodes[id].span(), &nodes[nodes[id].neighbours()[0]]);
            let start = if before.owner() == own { before.start } else { hole.start };
            let both = Span { start, size: hole.end() - start, ..hole };
            let end = both.fit(query.size, query.align)? + query.size;
            Some((id, end.0.saturating_sub(hole.start.0).next_multiple_of(GRAIN).min(hole.size)))
        };
        let all = || holes.iter_from(nodes, 0);
        let least = all().filter_map(need).min_by_key(|&(_, size)| size);
        let largest = || all().map(|id| (id, nodes[id].size)).max_by_key(|&(_, size)| size);
        let (id, size) = least.or_else(largest).filter(|&(_, size)| size > 0)?;
        let taken = self.ranges.take_front(holes, id, size);
        self.release_hole(taken, lane, false, usize::MAX);
        Some(())
    }

    /// Removes `span` from an idle node, if the id still names one that has all of it.
    pub fn withdraw(&mut self, id: NodeId, span: Span) -> bool {
        let holder = self.ranges.nodes().records().get(id.0 as usize);
        let holder = holder.filter(|node| node.owner() == Owner::ANY && node.span().contains(span));
        let Some(zone) = holder.map(|node| node.zone) else { return false };
        let taken = self.ranges.take_at(&mut self.idle[zone as usize], id, span.start, span.size);
        self.ranges.evict(taken);
        true
    }

    /// Every set of bins.
    pub fn all_bins(&self) -> impl Iterator<Item = &Bins> {
        self.idle.iter().chain(self.tenants.iter().flatten().flat_map(|tenant| &tenant.holes))
    }

    /// The largest range that is idle, or a hole of one of these streams.
    pub fn largest<'a>(&self, streams: impl Iterator<Item = &'a Clock>) -> usize {
        let holes = streams.filter_map(|on| self.tenant(on)).flat_map(|tenant| &tenant.holes);
        self.idle
            .iter()
            .chain(holes)
            .map(|bins| bins.largest(self.ranges.nodes()))
            .max()
            .unwrap_or(0)
    }
}
