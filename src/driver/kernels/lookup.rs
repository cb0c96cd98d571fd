//! Probing a hashbrown table from outside hashbrown, as include/streamalloc/hash_map.cuh does.
//!
//! ```text
//!   … entry 2 │ entry 1 │ entry 0 │ control 0, 1, 2 … │ the first group again
//!                                 ▲ control
//! ```

use bytemuck::{Pod, Zeroable};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

const EMPTY: u8 = 0xff;

/// Folds eight bytes of a key into its hash, which starts as the seed.
#[inline(always)]
pub fn hash_word(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

pub fn hash_bytes(seed: u64, key: &[u8]) -> u64 {
    let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    key.chunks(8).map(word).fold(seed, hash_word)
}

/// What a kernel needs to look keys up in a map: `streamalloc::Map` in the header
/// `streamalloc/hash_map.cuh`. Pass it by value.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MapDescriptor {
    /// 0 for an empty map.
    pub(crate) control: usize,
    pub(crate) bucket_mask: usize,
    pub(crate) seed: u64,
    pub(crate) group_width: u32,
    pub(crate) entry_size: u32,
    pub(crate) key_offset: u32,
    pub(crate) key_size: u32,
    pub(crate) value_offset: u32,
    pub(crate) value_size: u32,
    pub(crate) key_align: u32,
    pub(crate) value_align: u32,
}

// SAFETY: it is integers, with no padding between them.
unsafe impl Zeroable for MapDescriptor {}
// SAFETY: as above.
unsafe impl Pod for MapDescriptor {}

impl MapDescriptor {
    /// The first bucket of each group in which a key with this hash may lie, in order.
    pub(crate) fn groups(&self, hash: u64) -> impl Iterator<Item = usize> + use<> {
        let mask = self.bucket_mask;
        (0..=mask).step_by(self.group_width as usize).scan(hash as usize, move |first, stride| {
            *first = first.wrapping_add(stride) & mask;
            Some(*first)
        })
    }

    pub(crate) fn entry(&self, bucket: usize) -> usize {
        self.control - ((bucket & self.bucket_mask) + 1) * self.entry_size as usize
    }

    /// The address of the entry with this key.
    ///
    /// # Safety
    /// It describes a table in host memory that nothing is changing.
    pub(crate) unsafe fn find(&self, key: &[u8]) -> Option<usize> {
        // SAFETY: it is asked only for control bytes, and for the keys of full buckets.
        let bytes =
            |start, len| unsafe { slice::from_raw_parts(with_exposed_provenance(start), len) };
        let hash = (self.control != 0).then(|| hash_bytes(self.seed, key))?;
        for first in self.groups(hash) {
            let group: &[u8] = bytes(self.control + first, self.group_width as usize);
            let tagged = (first..).zip(group).filter(|&(_, &tag)| u64::from(tag) == hash >> 57);
            let mut entries = tagged.map(|(bucket, _)| self.entry(bucket));
            let found = entries.find(|at| bytes(at + self.key_offset as usize, key.len()) == key);
            if found.is_some() || group.contains(&EMPTY) {
                return found;
            }
        }
        None
    }
}

/// Looks up `count` keys. A key that is absent gets a value of zeroes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Lookup {
    pub map: MapDescriptor,
    pub keys: usize,
    /// 0 if only `found` is wanted.
    pub values: usize,
    pub found: usize,
    pub count: usize,
}

impl Lookup {
    /// # Safety
    /// As [`Kernel::run`](super::Kernel::run).
    pub(super) unsafe fn run(self) {
        let (key_size, value_size) = (self.map.key_size as usize, self.map.value_size as usize);
        let at = with_exposed_provenance_mut::<u8>;
        for i in 0..self.count {
            // SAFETY: the caller's promise, for arrays of `count` elements.
            unsafe {
                let entry =
                    self.map.find(slice::from_raw_parts(at(self.keys + i * key_size), key_size));
                at(self.found + i).write(entry.is_some().into());
                let value = at(self.values + i * value_size);
                match entry {
                    _ if self.values == 0 => {}
                    Some(entry) => {
                        value.copy_from(at(entry + self.map.value_offset as usize), value_size)
                    }
                    None => value.write_bytes(0, value_size),
                }
            }
        }
    }
}
