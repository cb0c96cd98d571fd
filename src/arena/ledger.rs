//! Where an arena's reserved bytes are, other than in the central heap's own ranges.

use super::space::Piece;
use crate::MemoryStats;
use crate::heap::Zone;

#[derive(Default)]
pub struct Ledger {
    reserved: usize,
    by_zone: [usize; 3],
    peak_reserved: usize,
    unlocked: usize,
    lent: usize,
    ever_lent: usize,
    /// Withdrawn, and on their way back to the driver.
    leaving: usize,
    /// Pieces that were withdrawn and then stayed.
    stays: u64,
    /// The most in use when about to grow.
    demand: usize,
}

impl Ledger {
    pub fn reserved(&self) -> usize {
        self.reserved
    }

    pub fn zone_bytes(&self, zone: Zone) -> usize {
        self.by_zone[zone as usize]
    }

    pub fn lent(&self) -> usize {
        self.lent
    }

    /// It wraps.
    pub fn ever_lent(&self) -> usize {
        self.ever_lent
    }

    pub fn demand(&self) -> usize {
        self.demand
    }

    /// The reserved bytes that must be in the central heap's ranges.
    pub fn at_home(&self) -> usize {
        self.reserved - self.lent - self.leaving
    }

    /// Notes that this much is wanted besides what is lent.
    pub fn note_demand(&mut self, bytes: usize) {
        self.demand = self.demand.max(bytes + self.lent);
    }

    pub fn lend(&mut self, bytes: usize) {
        self.lent += bytes;
        self.ever_lent = self.ever_lent.wrapping_add(bytes);
    }

    pub fn take_back(&mut self, bytes: usize) {
        self.lent -= bytes;
    }

    pub fn add(&mut self, piece: Piece) {
        self.reserved += piece.span.size;
        self.by_zone[piece.zone as usize] += piece.span.size;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        self.unlocked += piece.unlocked;
    }

    pub fn begin_leaving(&mut self, piece: Piece) {
        self.leaving += piece.span.size;
    }

    pub fn stay(&mut self, piece: Piece) {
        self.leaving -= piece.span.size;
        self.stays += 1;
    }

    pub fn stays(&self) -> u64 {
        self.stays
    }

    pub fn leave(&mut self, piece: Piece) {
        self.leaving -= piece.span.size;
        self.reserved -= piece.span.size;
        self.by_zone[piece.zone as usize] -= piece.span.size;
        self.unlocked -= piece.unlocked;
        self.demand = self.demand.min(self.reserved);
    }

    /// Whether any piece is on its way to the driver.
    pub fn is_giving_back(&self) -> bool {
        self.leaving > 0
    }

    pub fn reset_peak(&mut self) {
        self.peak_reserved = self.reserved;
    }

    pub fn add_to(&self, stats: &mut MemoryStats) {
        (stats.reserved_bytes, stats.peak_reserved_bytes) = (self.reserved, self.peak_reserved);
        stats.unlocked_bytes = self.unlocked;
    }
}
