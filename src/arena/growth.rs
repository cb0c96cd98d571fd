//! Moving pieces between the driver and the central heap.

use super::heaps::Place;
use super::parts::Parts;
use super::policy;
use super::shared_heap::{Order, Query, Taker};
use super::space::{MAPPED, Piece};
use crate::driver::GRANULE;
use crate::heap::{Address, GRAIN, NodeId, Span, Zone};
use crate::sync::Ordering::Relaxed;
use crate::{DriverError, Error, Result};

/// Its methods return false if there is no room. `grow`, `grow_run` and `extend` need the zone's
/// growth lock.
pub struct Growth<'a> {
    parts: &'a Parts,
    /// The stream that asks, whose holes count as room.
    order: Order<'a>,
    taker: Taker,
}

/// A piece that no block lies in, and the idle node that it is part of.
pub type IdlePiece = (NodeId, Piece);

impl<'a> Growth<'a> {
    pub fn new(parts: &'a Parts, order: Order<'a>, taker: Taker) -> Self {
        Self { parts, order, taker }
    }

    /// Adds memory that can serve `query`, and no more than that if it is `frugal`.
    pub fn grow(&self, query: Query, frugal: bool) -> Result<bool> {
        let Parts { space, heaps, .. } = self.parts;
        if self.parts.health().is_sealed() {
            return Ok(false);
        }
        let room = space.room();
        if self.deserves_region(query)
            && query.size <= room
            && self.allocate_region(
                query.size.next_multiple_of(GRANULE).min(room),
                Zone::Huge,
                true,
            )?
        {
            return Ok(true);
        }
        let sites = space
            .gaps(query.zone)
            .into_iter()
            .filter_map(|gap| Some((gap, self.need_in(gap, query)?)));
        if let Some((gap, need)) =
            sites.min_by_key(|&(_, need)| need).filter(|&(_, need)| need <= room)
        {
            let mapped = self.map(gap, need, query.zone, frugal);
            if !self.may_allocate_instead(mapped) {
                return mapped;
            }
        }
        let need = query.size.saturating_add(query.align - GRAIN);
        let zone_bytes = heaps.central().ledger().zone_bytes(query.zone);
        let size = if frugal { need } else { policy::region_size(zone_bytes, need) };
        // Short of its padding, a region may still turn out aligned.
        let fits = need <= room || (query.size <= room && query.align <= GRANULE);
        Ok(fits && self.allocate_region(size.min(room), query.zone, false)?)
    }

    /// As `grow`, for a group whose run ends at `end`. A new run starts far from everything, so that
    /// it can keep growing there.
    pub fn grow_run(&self, query: Query, frugal: bool, end: &mut Address) -> Result<bool> {
        let Parts { space, heaps, .. } = self.parts;
        let gaps = space.gaps(query.zone);
        let site = |gap: Span| Some((gap, self.need_in(gap, query)?));
        let site =
            gaps.iter().find(|gap| gap.start == *end).and_then(|&gap| site(gap)).or_else(|| {
                let widest = gaps.iter().max_by_key(|gap| gap.size)?;
                let skip = widest.size.checked_sub(query.size)? / 2 / GRANULE * GRANULE;
                site(Span { start: widest.start + skip, size: widest.size - skip, ..*widest })
            });
        let Some((gap, need)) = site.filter(|_| !heaps.health().is_sealed()) else {
            return self.grow(query, frugal);
        };
        // Moving idle pieces here keeps the group in one run, for no more memory.
        let is_movable = |piece: &Piece| piece.span.region == MAPPED && piece.zone == Zone::Large;
        release_idle_pieces(self.parts, is_movable, heaps.reserved().saturating_sub(need), 0)?;
        let mapped = self.map(gap, need, query.zone, true);
        if self.may_allocate_instead(mapped) {
            return self.grow(query, frugal);
        }
        let has_grown = mapped?;
        if has_grown {
            *end = gap.start + need;
        }
        Ok(has_grown)
    }

    /// A region that has been outgrown stops this: a growing `Vec` would leave a trail of them.
    fn deserves_region(&self, query: Query) -> bool {
        query.size >= policy::HUGE_BLOCK
            && query.align <= GRANULE
            && self.is_faster_in_bulk()
            && self.parts.heaps.central().heap().idle(Zone::Huge).bytes() == 0
    }

    fn is_faster_in_bulk(&self) -> bool {
        self.parts.context.device.driver().allocates_faster_in_bulk(self.parts.settings.placement)
    }

    fn allocate_region(&self, size: usize, zone: Zone, in_bulk: bool) -> Result<bool> {
        self.parts.space.allocate(size, zone, in_bulk, |piece| self.keep(piece))
    }

    /// What must be mapped at the start of a gap, given the free bytes on either side of it.
    fn need_in(&self, gap: Span, query: Query) -> Option<usize> {
        let [below, above] =
            self.parts.heaps.central().heap().room_around(gap, query.zone, self.order);
        let start = Address(gap.start.0 - below);
        let whole = Span { start, size: below + gap.size + above, ..gap };
        let end = whole.fit(query.size, query.align)? + query.size;
        Some(end.0.saturating_sub(gap.start.0).max(1).next_multiple_of(GRANULE).min(gap.size))
    }

    /// Maps the bytes that are `missing` at the end of a run, if that is where a gap starts.
    pub fn extend(&self, missing: Span, zone: Zone) -> Result<bool> {
        let need = missing.size.next_multiple_of(GRANULE);
        if self.parts.health().is_sealed() || missing.region != MAPPED {
            return Ok(false);
        }
        let gap = self.parts.space.gaps(zone).into_iter().find(|gap| gap.start == missing.start);
        let gap = gap.filter(|gap| need <= gap.size);
        let mapped = gap.map_or(Ok(false), |gap| self.map(gap, need, zone, false));
        if self.may_allocate_instead(mapped) { Ok(false) } else { mapped }
    }

    /// Whether a region may be had where this mapping could not.
    fn may_allocate_instead(&self, mapped: Result<bool>) -> bool {
        let Parts { settings, context, .. } = self.parts;
        let code = match mapped {
            Ok(false) => DriverError::OUT_OF_MEMORY,
            Err(Error::Driver(error)) => error.code,
            _ => return false,
        };
        context.device.driver().may_allocate_instead(settings.placement, code)
    }

    fn map(&self, gap: Span, need: usize, zone: Zone, frugal: bool) -> Result<bool> {
        let Parts { space, heaps, .. } = self.parts;
        let step = if frugal {
            0
        } else {
            policy::mapping_step(heaps.central().ledger().zone_bytes(zone))
        };
        let size = need.max(step.min(space.room()).min(gap.size) / GRANULE * GRANULE);
        let map = |size| space.map(Span { size, ..gap }, zone, |piece| self.keep(piece));
        // A device that is nearly full may still have what is needed.
        Ok(map(size)? || (size > need && map(need)?))
    }

    /// Takes `size` bytes from the driver ahead of need. They serve blocks of any size.
    pub fn reserve(&self, size: usize) -> Result<bool> {
        let _growing = self.parts.space.lock_growth(Zone::Large);
        self.parts.heaps.central().set_mixing(Zone::Small, true);
        if self.is_faster_in_bulk() {
            return self.allocate_region(size, Zone::Large, true);
        }
        self.grow(
            Query { size, align: GRAIN, most: size, zone: Zone::Large, taker: self.taker },
            true,
        )
    }

    /// Takes a region for `size` bytes, if that is faster than mapping them. A zone that is as large
    /// already may have them idle or pending, and is left alone.
    pub fn grow_ahead(&self, size: usize) -> Result<bool> {
        let Parts { space, heaps, .. } = self.parts;
        let _growing = space.lock_growth(Zone::Large);
        let is_worthwhile = self.is_faster_in_bulk()
            && !self.parts.health().is_sealed()
            && size <= policy::largest_piece(space.limit())
            && heaps.central().ledger().zone_bytes(Zone::Large) < size;
        Ok(is_worthwhile && self.allocate_region(size, Zone::Large, true)?)
    }

    fn keep(&self, piece: Piece) -> Result<()> {
        let Parts { heaps, tallies, .. } = self.parts;
        tallies.driver_allocations.fetch_add(1, Relaxed);
        heaps.map().cover(piece.span).then_some(()).ok_or(Error::OutOfMetadata)?;
        heaps.with_central_step(|central| central.deposit(piece, self.order, self.taker))
    }
}

/// As `release_pieces`, for the idle pieces that `filter` accepts.
pub fn release_idle_pieces(
    parts: &Parts,
    filter: fn(&Piece) -> bool,
    target: usize,
    floor: usize,
) -> Result<()> {
    let idle = find_idle_pieces(parts).into_iter().filter(|(_, piece)| filter(piece));
    release_pieces(parts, idle, target, floor)
}

/// The pieces that could go back to the driver: those of the largest blocks first.
pub fn find_idle_pieces(parts: &Parts) -> Vec<IdlePiece> {
    let Parts { space, heaps, .. } = parts;
    let Some(least) = space.smallest_piece().filter(|_| !heaps.health().is_sealed()) else {
        return Vec::new();
    };
    let mut spans = Vec::new();
    for zone in [Zone::Huge, Zone::Large, Zone::Small] {
        let count = {
            let central = heaps.central();
            central.heap().idle(zone).iter_from(central.heap().ranges().nodes(), least).count()
        };
        spans.reserve(count);
        let central = heaps.central();
        let nodes = central.heap().ranges().nodes();
        let idle = central.heap().idle(zone).iter_from(nodes, least).take(count);
        spans.extend(idle.map(|id| (id, nodes[id].span())));
    }
    let pieces = |(id, span)| space.pieces_in(span).into_iter().map(move |piece| (id, piece));
    spans.into_iter().flat_map(pieces).collect()
}

/// Gives back those of `pieces` that are still idle, until `target` bytes are left, and never
/// leaves fewer than `floor`.
pub fn release_pieces(
    parts: &Parts,
    pieces: impl IntoIterator<Item = IdlePiece>,
    target: usize,
    floor: usize,
) -> Result<()> {
    let Parts { space, heaps, wait_queue, settings, .. } = parts;
    let (_transit, mut unmapped) = (space.begin_transit(), Address(usize::MAX)..Address(0));
    for (id, piece) in pieces {
        let step = heaps.with_central_step(|central| {
            let reserved = central.ledger().reserved();
            let is_done = reserved <= target || heaps.health().is_sealed();
            let is_spare = reserved >= floor.saturating_add(piece.span.size);
            // What is left of a reservation goes on serving small blocks.
            let keeps_mixing = settings.reservation > 0 && reserved > piece.span.size;
            (!is_done).then(|| is_spare.then(|| central.withdraw(id, piece, keeps_mixing))?)
        });
        let withdrawn = match step {
            Ok(None) | Err(Error::Sealed { .. }) => break,
            step => step?.flatten(),
        };
        let Some(withdrawn) = withdrawn else { continue };
        if piece.zone == Zone::Small && piece.span.region == MAPPED {
            unmapped = unmapped.start.min(piece.span.start)..unmapped.end.max(piece.span.end());
        } else {
            heaps.map().forget(piece.span.start..piece.span.end());
        }
        let write_off = || heaps.central().write_off(piece);
        let freed = space.free(withdrawn, write_off);
        if freed != Ok(true) {
            // The pool may have been sealed since the withdrawal.
            heaps
                .resize_metadata(Place::Central, |it, reserve| it.reserve_blocks(0, 0, reserve))?;
            heaps.with_central_step(|central| central.restore(piece))?;
            freed?;
        }
        wait_queue.notify(heaps.health());
    }
    // Small pieces are many, and a system call for each would take as long as unmapping them.
    if !unmapped.is_empty() {
        let _growing = space.lock_growth(Zone::Small);
        for gap in space.gaps(Zone::Small) {
            heaps.map().forget(gap.start.max(unmapped.start)..gap.end().min(unmapped.end));
        }
    }
    Ok(())
}
