//! Size classes for small blocks: steps of 16 bytes up to 256, of 256 up to 2 KiB, then eight per
//! doubling.

use super::span::{GRAIN, PAGE};

pub const SMALLEST_BLOCK: usize = 16;
/// The largest block that has a class.
pub const LARGEST_SMALL: usize = 64 << 10;
/// The last is [`Class::LARGE`].
pub const CLASSES: usize = 64;
/// The classes under [`GRAIN`] bytes.
const TINY: usize = GRAIN / SMALLEST_BLOCK - 1;
/// The most blocks in a slab of a tiny class, and in any other.
pub const WIDE_SLOTS: usize = 256;
pub const SLOTS: usize = 16;
/// No slab of several blocks is larger: part-filled ones cost footprint.
const LARGEST_SHARED_SLAB: usize = 4 * PAGE;

const SIZES: [u32; CLASSES] = {
    let (mut sizes, mut class) = ([0; CLASSES], 0);
    while class < CLASSES {
        sizes[class] = match class.checked_sub(TINY) {
            None => (class + 1) * SMALLEST_BLOCK,
            Some(step @ ..8) => (step + 1) * GRAIN,
            Some(step) => ((step % 8 + 9) << (step / 8 - 1)) * GRAIN,
        } as u32;
        class += 1;
    }
    sizes
};

/// Multiplying by one of these divides by the size, exactly for any offset within a slab.
const RECIPROCALS: [u32; CLASSES] = {
    let (mut reciprocals, mut class) = ([0; CLASSES], 0);
    while class < CLASSES {
        reciprocals[class] = (1_u64 << 32).div_ceil(SIZES[class] as u64) as u32;
        class += 1;
    }
    reciprocals
};

const BY_GRAIN: [u8; LARGEST_SMALL / GRAIN] = {
    let mut classes = [0; LARGEST_SMALL / GRAIN];
    let (mut grain, mut class) = (0, TINY);
    while grain < classes.len() {
        if grain * GRAIN >= SIZES[class] as usize {
            class += 1;
        }
        classes[grain] = class as u8;
        grain += 1;
    }
    classes
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Class(pub(super) u8);

impl Class {
    /// Any block that is not small, with a slab of just its size.
    pub const LARGE: Self = Self(CLASSES as u8 - 1);

    /// The class of a block, if it is small and not empty. `align` is a power of two. Blocks that
    /// share a slab all have the alignment asked for, if that is at most a page.
    #[inline(always)]
    pub fn of(size: usize, align: usize) -> Option<Self> {
        let last = size.wrapping_sub(1) | (align - 1);
        let coarse = *BY_GRAIN.get(last / GRAIN)?;
        let tiny = (last / SMALLEST_BLOCK) as u8;
        Some(Self(std::hint::select_unpredictable(last < GRAIN, tiny, coarse)))
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        usize::from(self.0) % CLASSES
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        SIZES[self.index()] as usize
    }

    /// How many blocks fit in `offset` bytes of a slab. Meaningless past its end.
    #[inline(always)]
    pub(super) fn slot_at(self, offset: usize) -> usize {
        ((u64::from(offset as u32) * u64::from(RECIPROCALS[self.index()])) >> 32) as usize
    }

    pub(super) fn is_tiny(self) -> bool {
        self.index() < TINY
    }

    /// The bytes and the alignment of a slab. A block of over a page has one to itself; the page
    /// map can then name it by the page that it starts in. Any other slab is whole pages.
    pub fn slab_layout(self, align: usize) -> (usize, usize) {
        match self.size() {
            size if size > PAGE => (size, align.max(GRAIN)),
            size if self.is_tiny() => (size.div_ceil(64) * PAGE, PAGE),
            size => ((size * SLOTS).min(LARGEST_SHARED_SLAB), PAGE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_size_fits_its_class_with_little_waste() {
        for size in 1..=LARGEST_SMALL {
            let class = Class::of(size, 1).unwrap();
            let waste = if size <= GRAIN { SMALLEST_BLOCK } else { GRAIN.max(size / 8 + 1) };
            assert!((size..size + waste).contains(&class.size()), "{size}");
            assert_eq!(Class::of(class.size(), 1), Some(class));
            let slots = class.slab_layout(1).0 / class.size();
            assert_eq!(class.slot_at(size), size / class.size());
            assert_eq!(class.slot_at(class.slab_layout(1).0), slots);
            assert!(slots <= if class.is_tiny() { WIDE_SLOTS } else { SLOTS });
        }
        assert_eq!((Class::of(0, 1), Class::of(LARGEST_SMALL + 1, 1)), (None, None));
    }

    #[test]
    fn blocks_that_share_a_slab_are_all_aligned() {
        for (size, align) in (1..=PAGE).flat_map(|size| (0..=12).map(move |p| (size, 1 << p))) {
            assert!(Class::of(size, align).unwrap().size().is_multiple_of(align));
        }
    }
}
