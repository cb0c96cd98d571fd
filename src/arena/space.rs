//! The pieces that an arena has from the driver, and the limit on them.
//!
//! Where it can, it maps pieces into one reserved address range, so that free neighbours merge. The
//! small zone has the first quarter of that range and the large zone the rest. No lock that an
//! allocation needs is held while a piece goes back to the driver.

#![allow(unsafe_code, reason = "it maps and unmaps")]

use super::policy;
use crate::driver::{Extent, GRANULE};
use crate::heap::{Address, RegionId, Span, Zone};
use crate::stream::DeviceContext;
use crate::sync::{Arc, Mutex, MutexGuard, Ordering::Relaxed, plain};
use crate::{MemoryPlacement, Result};
use std::collections::BTreeMap;
use std::ops::Range;

/// The region of everything mapped into the address range.
pub const MAPPED: RegionId = RegionId(0);

/// Memory that goes back to the driver whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    pub span: Span,
    pub zone: Zone,
    /// Bytes that should be page-locked and are not.
    pub unlocked: usize,
}

pub struct AddressSpace {
    context: Arc<DeviceContext>,
    placement: MemoryPlacement,
    /// The highest that the limit can be, which the addresses and pieces are sized for.
    ceiling: usize,
    /// It orders nothing.
    limit: plain::AtomicUsize,
    /// By zone. Only its holder takes addresses out of the zone's gaps.
    growth: [Mutex<()>; 2],
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Empty where the driver has none to give. None until it has been asked.
    addresses: Option<Range<usize>>,
    pieces: BTreeMap<Address, (Piece, Extent)>,
    /// By zone, the start and end of each unmapped stretch.
    gaps: [BTreeMap<Address, Address>; 2],
    /// Bytes in pieces, and in those that are on their way.
    claimed: usize,
    smallest_piece: Option<usize>,
    regions: u32,
    in_transit: usize,
    changes: u64,
    /// The driver refused the last growth, so the limit is not what binds.
    device_is_full: bool,
    has_stopped_mapping: bool,
}

impl State {
    fn close_gap(&mut self, zone: Zone, span: Span) {
        let gaps = &mut self.gaps[zone as usize];
        let Some((&start, &end)) = gaps.range(..=span.start).next_back() else { return };
        gaps.remove(&start);
        let rest = [(start, span.start), (span.end(), end)];
        gaps.extend(rest.into_iter().filter(|(start, end)| start < end));
    }

    fn open_gap(&mut self, zone: Zone, span: Span) {
        let gaps = &mut self.gaps[zone as usize];
        let end = gaps.remove(&span.end()).unwrap_or(span.end());
        let below = gaps.range(..span.start).next_back().filter(|&(_, &end)| end == span.start);
        gaps.insert(below.map_or(span.start, |(&start, _)| start), end);
    }
}

/// Pieces are coming or going until this is dropped.
pub struct Transit<'a>(&'a AddressSpace);

impl Drop for Transit<'_> {
    fn drop(&mut self) {
        self.0.state.lock().in_transit -= 1;
    }
}

impl AddressSpace {
    pub fn new(context: Arc<DeviceContext>, placement: MemoryPlacement, limit: usize) -> Self {
        let (growth, state) = (Default::default(), Mutex::default());
        Self { context, placement, ceiling: limit, limit: limit.into(), growth, state }
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes.min(self.ceiling), Relaxed);
    }

    /// The right to grow a zone. Huge regions count as large.
    pub fn lock_growth(&self, zone: Zone) -> MutexGuard<'_, ()> {
        self.growth[usize::from(zone != Zone::Small)].lock()
    }

    pub fn begin_transit(&self) -> Transit<'_> {
        self.state.lock().in_transit += 1;
        Transit(self)
    }

    /// Changes whenever a piece comes or goes. None while one may be on its way.
    pub fn version(&self) -> Option<u64> {
        let state = self.state.lock();
        (state.in_transit == 0).then_some(state.changes)
    }

    /// Bytes left under the limit.
    pub fn room(&self) -> usize {
        self.limit().saturating_sub(self.state.lock().claimed)
    }

    /// Whether it is the device, and not the limit, that has no room for `size` more bytes.
    pub fn device_is_full(&self, size: usize) -> bool {
        let state = self.state.lock();
        state.device_is_full && size <= self.limit().saturating_sub(state.claimed)
    }

    pub fn smallest_piece(&self) -> Option<usize> {
        self.state.lock().smallest_piece
    }

    pub fn contains(&self, address: Address) -> bool {
        let state = self.state.lock();
        let below = state.pieces.range(..=address).next_back();
        below.is_some_and(|(_, (piece, _))| address < piece.span.end())
    }

    /// Whether a block lies in more than one piece.
    pub fn has_seam(&self, start: Address, size: usize) -> bool {
        self.state.lock().pieces.range(start + 1..start + size).next().is_some()
    }

    /// From now on there are no gaps to map in. Returns whether the last mapped piece has gone.
    pub fn stop_mapping(&self) -> bool {
        if !self.state.lock().has_stopped_mapping {
            let _growing = [Zone::Small, Zone::Large].map(|zone| self.lock_growth(zone));
            self.state.lock().has_stopped_mapping = true;
        }
        let state = self.state.lock();
        state.in_transit == 0 && !state.pieces.values().any(|(_, extent)| extent.is_mapped())
    }

    /// The pieces that lie wholly in `span`, from the lowest up.
    pub fn pieces_in(&self, span: Span) -> Vec<Piece> {
        let state = self.state.lock();
        let pieces = state.pieces.range(span.start..span.end()).map(|(_, (piece, _))| *piece);
        pieces.filter(|piece| span.contains(piece.span)).collect()
    }

    /// Where a zone could map, from the lowest up.
    pub fn gaps(&self, zone: Zone) -> Vec<Span> {
        let mut state = self.state.lock();
        if state.has_stopped_mapping {
            return Vec::new();
        }
        if state.addresses.is_none() {
            // Live blocks can strand unmapped holes, so the range is well over the limit.
            let quarter = self.ceiling.min(1 << 40).next_multiple_of(GRANULE);
            let start = self.context.driver().reserve_addresses(self.placement, 4 * quarter);
            state.addresses = Some(start.map_or(0..0, |start| start..start + 4 * quarter));
            if let Some(start) = start.map(Address) {
                state.gaps[Zone::Small as usize].insert(start, start + quarter);
                state.gaps[Zone::Large as usize].insert(start + quarter, start + 4 * quarter);
            }
        }
        let gaps = state.gaps[zone as usize].iter();
        gaps.map(|(&start, &end)| Span { start, size: end - start, region: MAPPED }).collect()
    }

    /// Maps part of a gap, in pieces, and has `keep` take it in. Returns false if there is no room.
    pub fn map(&self, span: Span, zone: Zone, keep: impl Fn(Piece) -> Result<()>) -> Result<bool> {
        let step = policy::piece_size(zone, self.ceiling);
        let extents = (span.start.0..span.end().0).step_by(step).map(|start| {
            // SAFETY: the span is in a gap, which only the holder of the zone's growth can fill.
            unsafe {
                self.context.driver().map(self.placement, start, step.min(span.end().0 - start))
            }
        });
        self.obtain(span.size, zone, MAPPED, extents, keep)
    }

    /// As `map`, for a region of its own.
    pub fn allocate(
        &self,
        size: usize,
        zone: Zone,
        in_bulk: bool,
        keep: impl Fn(Piece) -> Result<()>,
    ) -> Result<bool> {
        let mut state = self.state.lock();
        state.regions = state.regions.wrapping_add(1).max(1);
        let region = RegionId(state.regions);
        drop(state);
        let extent =
            std::iter::once_with(|| self.context.driver().allocate(self.placement, size, in_bulk));
        self.obtain(size, zone, region, extent, keep)
    }

    fn obtain(
        &self,
        size: usize,
        zone: Zone,
        region: RegionId,
        mut extents: impl Iterator<Item = Result<Extent>>,
        keep: impl Fn(Piece) -> Result<()>,
    ) -> Result<bool> {
        let _transit = self.begin_transit();
        let mut state = self.state.lock();
        if size > self.limit().saturating_sub(state.claimed) {
            return Ok(false);
        }
        state.claimed += size;
        drop(state);
        let mut pieces = Vec::new();
        let obtained =
            extents.try_for_each(|extent| extent.map(|e| pieces.push(self.add(e, zone, region))));
        let outcome = obtained.and_then(|()| {
            let (first, unlocked) = (pieces[0], pieces.iter().map(|piece| piece.unlocked).sum());
            keep(Piece { span: Span { size, ..first.span }, zone, unlocked })
        });
        let mut lost = 0;
        if outcome.is_err() {
            lost = size - pieces.iter().map(|piece| piece.span.size).sum::<usize>();
            // What cannot be given back is kept, so that nothing is lost.
            pieces.retain(|&piece| {
                // SAFETY: nobody has seen the piece.
                unsafe { self.free_unused(piece, || ()) }.is_err() && keep(piece).is_ok()
            });
        }
        let mut state = self.state.lock();
        state.claimed -= lost;
        state.changes += u64::from(!pieces.is_empty());
        state.device_is_full = outcome.is_err_and(|error| error.is_out_of_memory());
        if state.device_is_full { Ok(false) } else { outcome.map(|()| true) }
    }

    fn add(&self, extent: Extent, zone: Zone, region: RegionId) -> Piece {
        let span = Span { start: Address(extent.start), size: extent.size, region };
        let piece = Piece { span, zone, unlocked: extent.unlocked_bytes() };
        let mut state = self.state.lock();
        if region == MAPPED {
            state.close_gap(zone, span);
        }
        state.smallest_piece =
            Some(state.smallest_piece.map_or(span.size, |size| size.min(span.size)));
        state.pieces.insert(span.start, (piece, extent));
        piece
    }

    /// Gives back a piece. `write_off` runs before its bytes count as room. After an error the piece
    /// is still there. Returns false if it has gone already, and other memory lies in its place.
    pub fn free(&self, piece: Withdrawn, write_off: impl FnOnce()) -> Result<bool> {
        if self.state.lock().pieces.get(&piece.0.span.start).is_none_or(|(now, _)| *now != piece.0)
        {
            return Ok(false);
        }
        // SAFETY: the piece was idle, and is in no heap.
        unsafe { self.free_unused(piece.0, write_off) }?;
        self.state.lock().changes += 1;
        Ok(true)
    }

    /// # Safety
    /// Neither a caller nor queued work uses the piece.
    unsafe fn free_unused(&self, piece: Piece, write_off: impl FnOnce()) -> Result<()> {
        let Some((_, extent)) = self.state.lock().pieces.remove(&piece.span.start) else {
            return Ok(());
        };
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.context.driver().free(self.placement, &extent) } {
            self.state.lock().pieces.insert(piece.span.start, (piece, extent));
            return Err(error);
        }
        write_off();
        let mut state = self.state.lock();
        state.claimed -= piece.span.size;
        if extent.is_mapped() {
            state.open_gap(piece.zone, piece.span);
        }
        Ok(())
    }
}

/// A piece that was idle, and has been taken out of the central heap.
pub struct Withdrawn(pub(super) Piece);

impl Drop for AddressSpace {
    /// Memory still reserved here may be in use, and is left alone, unless a reset has ended all work.
    fn drop(&mut self) {
        let mut state = self.state.lock();
        if !state.pieces.is_empty() && self.context.driver().check_not_reset().is_err() {
            // SAFETY: no work is left, and no caller, since each holds the pool.
            let free =
                |extent: &Extent| unsafe { self.context.driver().free(self.placement, extent) };
            state.pieces.retain(|_, (_, extent)| free(extent).is_err());
        }
        let in_use = state.pieces.values().any(|(_, extent)| extent.is_mapped());
        if let Some(range) = state.addresses.take().filter(|range| !range.is_empty() && !in_use) {
            let (driver, placement) = (self.context.driver().clone(), self.placement);
            // SAFETY: the range is the one that was reserved, and nothing is mapped in it.
            let release =
                move || unsafe { driver.release_addresses(placement, range.start, range.len()) };
            self.context.run_outside_callbacks(release);
        }
    }
}
