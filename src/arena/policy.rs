//! When to fence, how much to take at a time, and when to reclaim rather than grow. Each is a pure
//! function of counters.

use crate::driver::GRANULE;
use crate::heap::{GRAIN, LARGEST_SMALL, Zone};

const MIB: usize = 1 << 20;
/// Blocks under this keep to small pieces of their own.
const SMALL_ZONE: usize = MIB;
/// Frees are not fenced for fewer bytes than this.
pub const LEAST_FENCED: usize = MIB;
/// No shard has a larger block.
pub const LARGEST_APART: usize = 64 * MIB;
/// A block of this size gets a region to itself, where that is the faster way to take memory.
pub const HUGE_BLOCK: usize = 1024 * MIB;
/// Below the limit, no smaller block goes into such a region: one survivor would hold all of it.
pub const LEAST_IN_HUGE: usize = 64 * MIB;

#[inline(always)]
pub fn zone_of(size: usize) -> Zone {
    if size < SMALL_ZONE { Zone::Small } else { Zone::Large }
}

/// Whether a large block comes from its stream's shard. That takes more memory than sharing, and
/// is many times faster for threads that would otherwise queue at the central heap.
#[inline(always)]
pub fn keeps_apart(size: usize, is_contended: bool) -> bool {
    is_contended && size > LARGEST_SMALL && size <= LARGEST_APART
}

/// The most of a limit that one live block should be able to hold.
pub fn largest_piece(limit: usize) -> usize {
    limit / 64
}

/// A piece is unmapped whole, so one live block can hold this much.
pub fn piece_size(zone: Zone, limit: usize) -> usize {
    if zone == Zone::Small {
        GRANULE
    } else {
        (largest_piece(limit) / GRANULE).clamp(1, 8) * GRANULE
    }
}

/// The least that a zone maps at a time, which bounds the number of growths.
pub fn mapping_step(zone_bytes: usize) -> usize {
    zone_bytes / 1024 / GRANULE * GRANULE
}

/// Regions never merge, so they grow faster, which keeps a growing `Vec` from leaving a trail.
pub fn region_size(zone_bytes: usize, need: usize) -> usize {
    let step = (zone_bytes / 2).min(need.saturating_mul(2).max(64 * MIB)).max(GRANULE);
    need.max(step / GRAIN * GRAIN)
}

/// What a shard that has `owned` bytes borrows at a time: whole slabs, so that equal blocks leave
/// nothing over.
pub fn loan_size(owned: usize, slab: usize) -> usize {
    let (least, most) = if slab > LARGEST_SMALL { (4 * MIB, 64 * MIB) } else { (32 << 10, MIB) };
    (owned / if slab > LARGEST_SMALL { 4 } else { 16 }).clamp(least, most).next_multiple_of(slab)
}

/// A shard's queue is fenced each time it has gained this much.
#[inline(always)]
pub fn shard_fence_bytes(owned: usize) -> usize {
    (owned.saturating_sub(16 * MIB) / 8).max(LEAST_FENCED)
}

/// A shard's cache is flushed when it has this many blocks, which bounds a flush.
pub const MOST_CACHED: usize = 4096;

/// Whether a shard that is out of room should flush its cache rather than borrow.
pub fn is_bloated(cached_bytes: usize, owned: usize) -> bool {
    cached_bytes > (owned / 16).max(MIB / 4)
}

/// The size from which a shard's holes go back to the central heap, if any do.
pub fn surplus_hole(hole_bytes: usize, live_bytes: usize) -> Option<usize> {
    (hole_bytes > live_bytes / 2 + MIB).then_some(128 << 10)
}

/// A stream's frees into the central heap are fenced each time they have gained this much. A fence
/// costs as much as a dozen operations, and the streams together keep this share of `demand` back.
pub fn central_fence_bytes(demand: usize, streams: usize) -> usize {
    (demand / 5 / streams.max(1)).max(LEAST_FENCED)
}

/// The least that another stream must hold back for a request to have it fenced.
pub fn least_debt(request: usize) -> usize {
    (request / 4).max(MIB / 4)
}

/// What a pool that releases idle memory keeps when it has lately needed this much. Holes between
/// live blocks take the rest.
pub fn kept_for(need: usize) -> usize {
    need.saturating_add(need / 2)
}

/// The counters that decide what a request that found nothing does next.
#[derive(Clone, Copy)]
pub struct Pressure {
    pub request: usize,
    pub reserved: usize,
    /// The most that has been in use when about to grow, this request included.
    pub demand: usize,
    /// Reserved bytes of the request's zone, and idle bytes of the other.
    pub zone_bytes: usize,
    pub idle_elsewhere: usize,
}

impl Pressure {
    /// Whether to fence unfinished frees before growing. A little over the demand is not worth it.
    pub fn calls_for_fences(&self) -> bool {
        let grown = self.reserved + self.request.next_multiple_of(GRANULE);
        grown > self.demand + self.demand / 10 * 3 + 2 * GRANULE
    }

    /// Whether to use the other zone's idle memory before growing. A few small blocks still get
    /// pieces of their own.
    pub fn calls_for_mixing(&self) -> bool {
        let is_few = self.request < SMALL_ZONE && self.zone_bytes < 16 * MIB;
        !is_few && self.idle_elsewhere > (self.reserved / 3).max(16 * MIB)
    }
}
