//! Addresses, ranges of them, and what a caller says about a block.

use std::ops::{Add, Sub};

/// Every range starts on a multiple of this, which is the alignment CUDA promises.
pub const GRAIN: usize = 256;
/// The unit of the page map, and the largest alignment on the fast paths.
pub const PAGE: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub usize);

impl Address {
    #[inline(always)]
    pub fn is_aligned(self, align: usize) -> bool {
        self.0 & (align - 1) == 0
    }
}

impl Add<usize> for Address {
    type Output = Self;
    #[inline(always)]
    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}

impl Sub for Address {
    type Output = usize;
    #[inline(always)]
    fn sub(self, lower: Self) -> usize {
        self.0 - lower.0
    }
}

/// Names one allocation from the driver. Ranges of two regions never merge, even when they touch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegionId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: Address,
    pub size: usize,
    pub region: RegionId,
}

impl Span {
    pub fn end(&self) -> Address {
        self.start + self.size
    }

    pub fn contains(&self, other: Span) -> bool {
        self.start <= other.start && other.end() <= self.end()
    }

    /// Where the first aligned block would start, if it fits.
    pub fn fit(&self, size: usize, align: usize) -> Option<Address> {
        let start = self.start.0.checked_next_multiple_of(align)?;
        (start.checked_add(size)? <= self.end().0).then_some(Address(start))
    }
}

/// Memory is set apart by the size of its blocks, so that a small survivor neither splits a large
/// hole nor holds a large piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Zone {
    #[default]
    Small,
    Large,
    /// Regions that were each taken for one huge block, and go back only whole.
    Huge,
}

/// What the caller said about a live block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// A position in the pool's list of tags, counted from 1. 0 is no tag.
    pub tag: u16,
    /// A position in `MemoryUsage::ALL`.
    pub usage: u8,
}

/// A live block.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub start: Address,
    pub size: usize,
    pub label: Label,
}

impl Block {
    pub fn holds(&self, address: Address) -> bool {
        address.0.wrapping_sub(self.start.0) < self.size
    }
}
