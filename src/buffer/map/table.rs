//! Finds where hashbrown has put a table's parts.
//!
//! The layout is hashbrown's own affair. So it is worked out from what hashbrown and the pool make
//! public, and is then checked against the table. Nothing is read before it is known to lie in the table.

use super::hasher::{GpuHashBuilder, MapKey};
use crate::buffer::PinnedAdaptor;
use crate::buffer::allocation::{Allocation, Block};
use crate::buffer::host::Lendable;
use crate::buffer::span::Span;
use crate::driver::kernels::{MapDescriptor, hash_bytes};
use crate::heap::Address;
use crate::sync::OnceBox;
use crate::{Error, MemoryPlacement::CpuPinned, MemoryPool, Result, Stream};
use bytemuck::Pod;
use hashbrown::{HashMap, HashSet, HashTable};
use std::hash::BuildHasher;
use std::mem::{ManuallyDrop, offset_of};
use std::ptr::{self, from_ref};

/// Entries that are looked up before a layout is trusted.
const CHECKED: usize = 16;

const UNKNOWN_LAYOUT: Error = Error::InvalidArgument {
    reason: "this version of hashbrown lays its table out in an unknown way",
};

/// A hashbrown map in pinned memory, which kernels can look keys up in. Fill it as any other.
pub type GpuHashMap<K, V> = HashMap<K, V, GpuHashBuilder, PinnedAdaptor>;
/// As [`GpuHashMap`], for a set.
pub type GpuHashSet<K> = HashSet<K, GpuHashBuilder, PinnedAdaptor>;

/// A [`GpuHashMap`] or a [`GpuHashSet`], with keys and values that a kernel can use.
pub trait PinnedTable:
    Table<<Self as PinnedTable>::Key, <Self as PinnedTable>::Value> + Lendable<u8>
{
    /// The type of its keys.
    type Key: MapKey;
    /// The type of its values, which is `()` for a set.
    type Value: Pod;
}

pub trait Table<K, V> {
    #[doc(hidden)]
    fn parts(&self) -> (&PinnedAdaptor, GpuHashBuilder, usize);

    /// Each key, and the address of its value if it has one.
    #[doc(hidden)]
    fn entries<'a>(&'a self) -> impl Iterator<Item = (&'a K, Option<usize>)>
    where
        K: 'a;
}

/// The control bytes that hashbrown looks at together. A table has that many beyond its buckets'.
fn group_width() -> usize {
    static WIDTH: OnceBox<usize> = OnceBox::new();
    *WIDTH.get_or_init(|| {
        let table = HashTable::<u64>::with_capacity(100);
        table.allocation_size().wrapping_sub(table.num_buckets() * (size_of::<u64>() + 1)).into()
    })
}

/// What the types alone decide.
pub fn describe_entries<K, V>(seed: u64, group_width: usize) -> MapDescriptor {
    const { assert!(size_of::<K>() > 0 && size_of::<(K, V)>() <= u32::MAX as usize) };
    MapDescriptor {
        seed,
        group_width: group_width as u32,
        entry_size: size_of::<(K, V)>() as u32,
        key_offset: offset_of!((K, V), 0) as u32,
        key_size: size_of::<K>() as u32,
        value_offset: offset_of!((K, V), 1) as u32,
        value_size: size_of::<V>() as u32,
        key_align: align_of::<K>().min(8) as u32,
        value_align: align_of::<V>().min(8) as u32,
        ..MapDescriptor::default()
    }
}

/// The table's bytes, and how to probe them. A table with no entries has none.
pub fn locate<M: PinnedTable>(table: &M) -> Result<(Span, MapDescriptor)> {
    let ((adaptor, hasher, size), width) = (table.parts(), group_width());
    let core = adaptor.underlying_allocator().pool().core();
    core.process().check()?;
    let mut map = describe_entries::<M::Key, M::Value>(hasher.seed(), width);
    let hash_of = |key: &M::Key| hash_bytes(map.seed, bytemuck::bytes_of(key));
    if table.entries().take(CHECKED).any(|(key, _)| hasher.hash_one(key) != hash_of(key)) {
        let reason =
            "the keys' `Hash` does not give their bytes in order, so a kernel cannot find them";
        return Err(Error::InvalidArgument { reason });
    }
    let Some((first, _)) = table.entries().next() else {
        return Ok((Span { start: 1, len: 0 }, map));
    };
    let (entry_size, align) =
        (map.entry_size as usize, align_of::<(M::Key, M::Value)>().max(width));
    let entries_size =
        |buckets: usize| entry_size.checked_mul(buckets)?.checked_next_multiple_of(align);
    let mut counts = (1..usize::BITS - 1).map(|power| 1 << power).take_while(|&count| count < size);
    let fits = |&buckets: &usize| entries_size(buckets) == size.checked_sub(buckets + width);
    let buckets = counts.find(fits).filter(|_| matches!(width, 8 | 16)).ok_or(UNKNOWN_LAYOUT)?;
    let (hash, control_offset) = (hash_of(first), size - buckets - width);
    map.bucket_mask = buckets - 1;

    // Each bucket that the entry may be in implies a start. Only one is that of a block which holds it.
    let entry = from_ref(first).expose_provenance() - map.key_offset as usize;
    let in_probe_order = map.groups(hash).flat_map(|group| group..group + width);
    let mut starts = in_probe_order.filter_map(|bucket| {
        (entry + (bucket % buckets + 1) * entry_size).checked_sub(control_offset)
    });
    let is_block = |&start: &usize| core.arena(CpuPinned).size_of(Address(start)) >= Some(size);
    let start = starts.find(is_block).ok_or(UNKNOWN_LAYOUT)?;
    map.control = start + control_offset;

    let is_found = |(key, value): (&M::Key, Option<usize>)| {
        // SAFETY: every bucket and control byte lies in the table's block, which is borrowed.
        let entry = unsafe { map.find(bytemuck::bytes_of(key)) };
        let field = |offset: u32| entry.map(|entry| entry + offset as usize);
        field(map.key_offset) == Some(from_ref(key).addr())
            && value.is_none_or(|value| field(map.value_offset) == Some(value))
    };
    let is_right = table.entries().take(CHECKED).all(is_found);
    is_right.then_some((Span { start, len: size }, map)).ok_or(UNKNOWN_LAYOUT)
}

macro_rules! tables {
    ($($table:ty, [$($generics:tt)*], $value:ty, $entry:expr;)*) => {$(
        impl<$($generics)*> PinnedTable for $table {
            type Key = K;
            type Value = $value;
        }

        impl<$($generics)*> Table<K, $value> for $table {
            fn parts(&self) -> (&PinnedAdaptor, GpuHashBuilder, usize) {
                (self.allocator(), *self.hasher(), self.allocation_size())
            }

            fn entries<'a>(&'a self) -> impl Iterator<Item = (&'a K, Option<usize>)>
            where
                K: 'a,
            {
                self.iter().map($entry)
            }
        }

        impl<$($generics)*> Lendable<u8> for $table {
            fn pool(&self) -> &MemoryPool {
                self.allocator().underlying_allocator().pool()
            }

            fn span(&self) -> Result<Span> {
                locate(self).map(|(span, _)| span)
            }

            unsafe fn free_behind(self, span: Span, stream: &Stream, allocation: Allocation) {
                // SAFETY: the caller's promise.
                unsafe { free_behind(self, span, stream, allocation) }
            }
        }
    )*};
}

tables! {
    GpuHashMap<K, V>, [K: MapKey, V: Pod], V, |(key, value)| (key, Some(from_ref(value).addr()));
    GpuHashSet<K>, [K: MapKey], (), |key| (key, None);
}

/// # Safety
/// `span` is the table's own.
unsafe fn free_behind<M: PinnedTable>(
    table: M,
    span: Span,
    stream: &Stream,
    allocation: Allocation,
) {
    // No work uses a table with no entries, so it can free itself.
    if span.len > 0 {
        let table = ManuallyDrop::new(table);
        // SAFETY: the table is forgotten. Its block and its adaptor are all that it owned.
        let adaptor = unsafe { ptr::read(table.parts().0) };
        let block = Block { placement: CpuPinned, start: span.start, size: span.len };
        block.free(adaptor.underlying_allocator().pool(), stream, allocation);
    }
}
