//! Short-lived containers, over any allocator.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ptr::NonNull;
use streamalloc::allocator_api2::alloc::{AllocError, Allocator};
use streamalloc::allocator_api2::vec::Vec;
use streamalloc::hashbrown::HashMap;

/// A container's whole life.
#[derive(Clone, Copy, Debug)]
pub enum Life {
    /// Reserves this many `u64`s, writes one, and drops.
    Reserve(usize),
    /// Pushes this many `u64`s one by one, and drops.
    Push(u64),
    /// Inserts this many pairs of `u64`s into a map one by one, and drops.
    Insert(u64),
}

impl Life {
    /// Small and large ones of each kind.
    pub const ALL: [Self; 9] = [
        Self::Reserve(16),
        Self::Reserve(512),
        Self::Reserve(1 << 17),
        Self::Push(16),
        Self::Push(1000),
        Self::Push(100_000),
        Self::Insert(16),
        Self::Insert(1000),
        Self::Insert(100_000),
    ];

    /// Lives it once.
    #[inline]
    pub fn live<A: Allocator>(self, allocator: A) {
        match self {
            Self::Reserve(len) => black_box(Vec::with_capacity_in(len, allocator)).push(1_u64),
            Self::Push(len) => {
                let mut values = Vec::new_in(allocator);
                (0..len).for_each(|value| values.push(value));
                black_box(values);
            }
            Self::Insert(len) => {
                let mut map = HashMap::new_in(allocator);
                (0..len).for_each(|key| _ = map.insert(key, key));
                black_box(map);
            }
        }
    }
}

/// mimalloc, for one container at a time.
#[derive(Clone, Copy)]
pub struct Mimalloc;

fn block(start: *mut u8, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
    Ok(NonNull::slice_from_raw_parts(NonNull::new(start).ok_or(AllocError)?, layout.size()))
}

// SAFETY: it forwards to a global allocator, and the lives above never ask for 0 bytes or change
// an alignment.
unsafe impl Allocator for Mimalloc {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the size is not 0.
        block(unsafe { mimalloc::MiMalloc.alloc(layout) }, layout)
    }

    #[inline]
    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { mimalloc::MiMalloc.dealloc(start.as_ptr(), layout) }
    }

    #[inline]
    unsafe fn grow(
        &self,
        start: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's promise is the same.
        block(unsafe { mimalloc::MiMalloc.realloc(start.as_ptr(), old, new.size()) }, new)
    }
}
