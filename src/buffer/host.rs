//! The kinds of pinned memory that a stream's work can be given.

use super::allocation::{Allocation, Block};
use super::pinned::PinnedVec;
use super::span::Span;
use crate::{MemoryPlacement::CpuPinned, MemoryPool, Result, Stream};
use bytemuck::Pod;

/// Pinned memory that nothing can change, move or free while its owner is left alone.
pub trait Lendable<T>: Sized {
    #[doc(hidden)]
    fn pool(&self) -> &MemoryPool;

    #[doc(hidden)]
    fn span(&self) -> Result<Span>;

    /// Gives it up behind the work on `stream`, and behind the graphs of `allocation`.
    ///
    /// # Safety
    /// `span` is its own.
    #[doc(hidden)]
    unsafe fn free_behind(self, span: Span, stream: &Stream, allocation: Allocation);
}

/// Pinned memory that can be uploaded: a [`PinnedVec`], a [`PinnedPiece`](crate::PinnedPiece) or a
/// [`PinnedSlice`](crate::PinnedSlice).
pub trait HostBuffer<T>: Lendable<T> + AsRef<[T]> {}

/// Pinned memory that can be downloaded to as well: a [`PinnedVec`] or a
/// [`PinnedPiece`](crate::PinnedPiece).
pub trait HostBufferMut<T>: HostBuffer<T> + AsMut<[T]> {}

impl<T: Pod> PinnedVec<T> {
    /// `Pod` elements need no drop, so this is all that there is to give up.
    pub(super) fn into_block(self) -> (Block, super::pinned::PinnedAdaptor) {
        // With allocator-api2's `nightly` feature `into_raw_parts_with_alloc` does not exist.
        let mut vec = std::mem::ManuallyDrop::new(self.into_vec());
        // SAFETY: `vec` is never dropped, so the adaptor is moved out once.
        let adaptor = unsafe { std::ptr::read(vec.allocator()) };
        let (start, capacity) = (vec.as_mut_ptr(), vec.capacity());
        let size = capacity.saturating_mul(size_of::<T>());
        (Block { placement: CpuPinned, start: start.expose_provenance(), size }, adaptor)
    }
}

impl<T: Pod> Lendable<T> for PinnedVec<T> {
    fn pool(&self) -> &MemoryPool {
        self.allocator().underlying_allocator().pool()
    }

    fn span(&self) -> Result<Span> {
        Ok(Span { start: self.device_address() as usize, len: self.len() })
    }

    /// Its own drop would wait for its adaptor's stream, and miss a capture on this one.
    unsafe fn free_behind(self, _: Span, stream: &Stream, allocation: Allocation) {
        let (block, adaptor) = self.into_block();
        block.free(adaptor.underlying_allocator().pool(), stream, allocation);
    }
}

impl<T: Pod> HostBuffer<T> for PinnedVec<T> {}
impl<T: Pod> HostBufferMut<T> for PinnedVec<T> {}
