//! From an address to its shard and slot, without a lock.

use super::slabs::Slot;
use super::span::{Address, PAGE, Span};
use crate::driver::SparseArray;
use crate::sync::Ordering::Relaxed;
use std::ops::Range;

/// An entry is written under its shard's lock when a slab is made, and stays true while any block
/// of the slab is live. It is never cleared: the reader checks it against the slab, under that lock.
pub struct PageMap(SparseArray);

fn pages(span: Span) -> Range<usize> {
    span.start.0 / PAGE..span.end().0.div_ceil(PAGE)
}

impl PageMap {
    /// The map takes a byte for this many of slabs.
    pub const COVERAGE: usize = PAGE / size_of::<u64>();

    pub fn new() -> Self {
        Self(SparseArray::new())
    }

    /// Lets slabs lie in `span`. Returns false if the system has no addresses for that.
    pub fn cover(&self, span: Span) -> bool {
        self.0.prepare(pages(span))
    }

    /// Gives back the entries of addresses that hold no slab.
    pub fn forget(&self, addresses: Range<Address>) {
        self.0.discard(addresses.start.0.div_ceil(PAGE)..addresses.end.0 / PAGE);
    }

    /// Writes `slots` to the entries of consecutive pages from `start`.
    pub fn set(&self, start: Address, slots: impl Iterator<Item = Slot>) {
        for (slot, page) in slots.zip(start.0 / PAGE..) {
            self.0.get(page).inspect(|entry| entry.store(slot.0, Relaxed));
        }
    }

    #[inline(always)]
    pub fn get(&self, address: Address) -> Option<Slot> {
        Some(Slot(self.0.get(address.0 / PAGE)?.load(Relaxed))).filter(|slot| slot.0 != 0)
    }
}
