//! Buffers for the collections under a spin lock, which may not call the process heap.
//!
//! Code under the lock asks a [`MetadataReserve`] for a buffer, and returns the [`Deficit`] if it
//! has none. The caller unlocks, refills the reserve and retries. The collection then swaps its
//! buffer with the new one, so that the old one is dropped outside the lock too.

use std::any::Any;
use std::collections::VecDeque;

pub trait Buffer: Any + Sized {
    /// An empty buffer for at least `capacity` elements, in an arena of at most `limit` bytes.
    fn allocate(capacity: usize, limit: usize) -> Option<Self>;
}

impl<T: 'static> Buffer for VecDeque<T> {
    fn allocate(capacity: usize, _limit: usize) -> Option<Self> {
        let mut buffer = Self::new();
        buffer.try_reserve_exact(capacity).ok().map(|()| buffer)
    }
}

/// The buffer that an operation needs before it can be retried.
pub struct Deficit {
    capacity: usize,
    allocate: fn(usize, usize) -> Option<Box<dyn Any>>,
}

#[derive(Default)]
pub struct MetadataReserve {
    buffer: Option<Box<dyn Any>>,
    /// The capacity that `buffer` was allocated with. None once it has been handed out.
    capacity: Option<usize>,
}

impl MetadataReserve {
    /// Allocates the buffer that `deficit` names. None if the system has no memory for it.
    pub fn allocate(Deficit { capacity, allocate }: Deficit, limit: usize) -> Option<Self> {
        Some(Self { buffer: Some(allocate(capacity, limit)?), capacity: Some(capacity) })
    }

    /// An empty buffer for at least `capacity` elements, to fill and swap with.
    pub fn take_buffer<B: Buffer>(&mut self, capacity: usize) -> Result<&mut B, Deficit> {
        let allocate = |capacity, limit| Some(Box::new(B::allocate(capacity, limit)?) as _);
        let buffer = self.buffer.as_mut().and_then(|buffer| buffer.downcast_mut());
        buffer
            .filter(|_| self.capacity.take_if(|available| *available >= capacity).is_some())
            .ok_or(Deficit { capacity, allocate })
    }
}
