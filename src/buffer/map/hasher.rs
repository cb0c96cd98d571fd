//! A seeded hash that kernels can compute too.

use crate::driver::kernels::hash_word;
use bytemuck::Pod;
use hashbrown::DefaultHashBuilder;
use std::hash::{BuildHasher, Hash, Hasher};

/// A key that a kernel can look up: an integer, or an array of them.
///
/// A kernel hashes and compares the key's bytes. Store a float as its `to_bits()`, after mapping -0.0
/// and NaN to one value each. A type with its own notion of equality is not a key:
///
/// ```compile_fail,E0200
/// # use std::hash::{Hash, Hasher};
/// # use streamalloc::bytemuck::{Pod, Zeroable};
/// #[derive(Clone, Copy, PartialEq)]
/// #[repr(transparent)]
/// struct Float(f32);
/// # unsafe impl Zeroable for Float {}
/// # unsafe impl Pod for Float {}
/// # impl Eq for Float {}
/// # impl Hash for Float {
/// #     fn hash<H: Hasher>(&self, state: &mut H) {
/// #         (self.0 + 0.0).to_bits().hash(state);
/// #     }
/// # }
/// impl streamalloc::MapKey for Float {}
/// ```
///
/// # Safety
/// Two values are equal exactly when their bytes are, and `Hash` writes those bytes in order. That holds
/// for a `#[repr(C)]` struct of `MapKey` fields that derives `PartialEq`, `Eq` and `Hash`.
pub unsafe trait MapKey: Pod + Hash + Eq {}

macro_rules! integer_keys {
    ($($integer:ty),*) => {$(
        // SAFETY: an integer compares and hashes as its bytes.
        unsafe impl MapKey for $integer {}
        // SAFETY: so does an array of integers. `GpuHasher` skips the length prefix.
        unsafe impl<const N: usize> MapKey for [$integer; N] where Self: Pod {}
    )*};
}

integer_keys!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

/// The hash of a [`GpuHashMap`](crate::GpuHashMap). It is fast and seeded, but not cryptographic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuHashBuilder {
    seed: u64,
}

impl GpuHashBuilder {
    /// The same seed gives the same hashes in every run. The default is a random one.
    #[must_use]
    pub fn with_seed(seed: u64) -> Self {
        Self { seed }
    }

    pub(super) fn seed(self) -> u64 {
        self.seed
    }
}

impl Default for GpuHashBuilder {
    fn default() -> Self {
        Self::with_seed(DefaultHashBuilder::default().hash_one(0_u8))
    }
}

impl BuildHasher for GpuHashBuilder {
    type Hasher = GpuHasher;

    #[inline(always)]
    fn build_hasher(&self) -> GpuHasher {
        GpuHasher { hash: self.seed, word: 0, bits: 0, size: None }
    }
}

/// What a [`GpuHashBuilder`] builds. It hashes the bytes that it is given, however they are cut up.
#[derive(Clone, Debug)]
pub struct GpuHasher {
    hash: u64,
    /// The bytes that do not yet make a word.
    word: u64,
    bits: u32,
    /// Held back, since it may be the length that an array gives before its bytes.
    size: Option<usize>,
}

impl GpuHasher {
    #[inline(always)]
    fn push(&mut self, value: u64, bits: u32) {
        self.word |= value << self.bits;
        if self.bits + bits >= 64 {
            self.hash = hash_word(self.hash, self.word);
            self.word = value.unbounded_shr(64 - self.bits);
        }
        self.bits = (self.bits + bits) % 64;
    }

    #[inline(always)]
    fn push_size(&mut self) {
        if let Some(size) = self.size.take() {
            self.push(size as u64, usize::BITS);
        }
    }
}

macro_rules! write_integers {
    ($($method:ident: $integer:ty),*) => {$(
        #[inline(always)]
        fn $method(&mut self, value: $integer) {
            self.push_size();
            self.push(value.into(), <$integer>::BITS);
        }
    )*};
}

impl Hasher for GpuHasher {
    write_integers!(write_u8: u8, write_u16: u16, write_u32: u32, write_u64: u64);

    #[inline(always)]
    fn write_u128(&mut self, value: u128) {
        self.write_u64(value as u64);
        self.write_u64((value >> 64) as u64);
    }

    #[inline(always)]
    fn write_usize(&mut self, value: usize) {
        self.push_size();
        self.size = Some(value);
    }

    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.size = None;
        let (words, rest) = bytes.as_chunks();
        words.iter().for_each(|&word| self.push(u64::from_le_bytes(word), 64));
        rest.iter().for_each(|&byte| self.push(byte.into(), 8));
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        let mut last = self.clone();
        last.push_size();
        if last.bits == 0 { last.hash } else { hash_word(last.hash, last.word) }
    }
}
