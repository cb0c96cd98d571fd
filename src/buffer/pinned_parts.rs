//! Parts of pinned memory: owned pieces, and shared slices that nobody can change.

use super::allocation::Allocation;
use super::host::{HostBuffer, HostBufferMut, Lendable};
use super::pinned::PinnedVec;
use super::registration::Registration;
use super::shared_block::{Memory, SharedBlock};
use super::span::Span;
use super::{Lent, TransferError};
use crate::{Error, MemoryPool, Result, Stream};
use bytemuck::Pod;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::{fmt, slice};

/// Pinned memory that is shared and read-only, as `bytes::Bytes` is. Clones and slices copy nothing,
/// and any number of uploads may read it at once.
///
/// Get one from [`PinnedVec::freeze`] or [`MemoryPool::register`]. The memory goes back when the last
/// clone has gone and the last upload has finished.
///
/// ```
/// use streamalloc::{MemoryPool, PinnedVec};
///
/// let pool = MemoryPool::new()?;
/// let gpu = pool.bind(&pool.create_stream()?);
/// let frozen = PinnedVec::from_slice_in(b"header, body", gpu.pinned()).freeze();
/// let body = bytes::Bytes::from_owner(frozen.slice(8..)?);
/// assert_eq!((&body[..], body.as_ptr()), (&b"body"[..], frozen[8..].as_ptr()));
/// # Ok::<(), streamalloc::Error>(())
/// ```
#[derive(Clone)]
pub struct PinnedSlice<T> {
    block: Arc<SharedBlock>,
    span: Span,
    elements: PhantomData<T>,
}

/// An owned part of a [`PinnedVec`], as `bytes::BytesMut` is. Each piece can be written, uploaded and
/// downloaded to by itself, on any thread and stream.
///
/// ```
/// use streamalloc::{MemoryPool, PinnedVec};
///
/// let pool = MemoryPool::new()?;
/// let gpu = pool.bind(&pool.create_stream()?);
/// let mut front = PinnedVec::<u32>::zeroed_in(4, gpu.pinned()).into_piece();
/// let mut back = front.split_off(1)?;
/// back.fill(7);
/// front.unsplit(back)?;
/// assert_eq!(*front, [0, 7, 7, 7]);
/// # Ok::<(), streamalloc::Error>(())
/// ```
pub struct PinnedPiece<T>(PinnedSlice<T>);

impl<T: Pod> PinnedVec<T> {
    /// Makes it shared and read-only, without a copy.
    #[must_use]
    pub fn freeze(self) -> PinnedSlice<T> {
        let span = Span { start: self.device_address() as usize, len: self.len() };
        let (block, adaptor) = self.into_block();
        let (pool, home) = (adaptor.underlying_allocator().pool(), adaptor.stream().clone());
        let block = SharedBlock::new(pool, Memory::Pooled(block, home));
        PinnedSlice { block, span, elements: PhantomData }
    }

    /// Fixes its length, so that it can be split, without a copy.
    #[must_use]
    pub fn into_piece(self) -> PinnedPiece<T> {
        PinnedPiece(self.freeze())
    }
}

impl MemoryPool {
    /// Pins the elements of `owner` where they are, so that they upload at the link's speed. It may be
    /// a `Vec`, a `Bytes`, an Arrow buffer or a mapped file. It does not count against the limit.
    ///
    /// Once the last clone and its uploads are gone, a thread unpins the memory and drops `owner`.
    /// [`trim`](Self::trim) and dropping the pool wait for that.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for a private read-only mapping, or the driver's, as for memory that
    /// is pinned already. The error holds `owner`.
    pub fn register<T: Pod, O: AsRef<[T]> + Send + Sync + 'static>(
        &self,
        owner: O,
    ) -> Result<PinnedSlice<T>, TransferError<O>> {
        let registered = Registration::new(self, owner);
        let (memory, span) =
            registered.map_err(|(error, buffer)| TransferError { error, buffer })?;
        let block = SharedBlock::new(self, Memory::Registered(memory));
        Ok(PinnedSlice { block, span, elements: PhantomData })
    }
}

impl<T: Pod> PinnedSlice<T> {
    fn with_span<U>(&self, span: Span) -> PinnedSlice<U> {
        PinnedSlice { block: self.block.clone(), span, elements: PhantomData }
    }

    /// A part of it.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.span.slice::<T>(range).map(|span| self.with_span(span))
    }

    /// The same bytes, as elements of another type.
    ///
    /// # Errors
    /// [`Error::BadCast`].
    pub fn cast<U: Pod>(&self) -> Result<PinnedSlice<U>> {
        self.span.cast::<T, U>().map(|span| self.with_span(span))
    }

    /// As [`PinnedVec::lend`], for kernels that only read it.
    ///
    /// # Errors
    /// As [`PinnedVec::lend`].
    pub fn lend(self, stream: &Stream) -> Result<Lent<T, Self>, TransferError<Self>> {
        Lent::new(self, stream)
    }
}

impl<T: Pod> PinnedPiece<T> {
    /// The pool that its memory is from.
    pub fn pool(&self) -> &MemoryPool {
        self.0.block.pool()
    }

    /// Keeps the elements before `at`, and returns the rest.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let rest;
        (self.0.span, rest) = self.0.span.split_at::<T>(at)?;
        Ok(Self(self.0.with_span(rest)))
    }

    /// Returns the elements before `at`, and keeps the rest.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn split_to(&mut self, at: usize) -> Result<Self> {
        self.split_off(at).map(|rest| std::mem::replace(self, rest))
    }

    /// Takes back the piece that begins where this one ends.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for any other, which the error holds.
    pub fn unsplit(&mut self, next: Self) -> Result<(), TransferError<Self>> {
        let is_next = Arc::ptr_eq(&self.0.block, &next.0.block)
            && self.0.span.start + size_of_val(&**self) == next.0.span.start;
        if !is_next {
            let reason = "the pieces are not neighbours in one vector";
            return Err(TransferError { error: Error::InvalidArgument { reason }, buffer: next });
        }
        self.0.span.len += next.len();
        Ok(())
    }

    /// Makes it shared and read-only, without a copy.
    #[must_use]
    pub fn freeze(self) -> PinnedSlice<T> {
        self.0
    }

    /// As [`PinnedVec::lend`].
    ///
    /// # Errors
    /// As [`PinnedVec::lend`].
    pub fn lend(self, stream: &Stream) -> Result<Lent<T, Self>, TransferError<Self>> {
        Lent::new(self, stream)
    }
}

impl<T> Deref for PinnedSlice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block keeps the elements, which are initialised, and nothing writes them.
        unsafe {
            slice::from_raw_parts(with_exposed_provenance_mut(self.span.start), self.span.len)
        }
    }
}

impl<T> Deref for PinnedPiece<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for PinnedPiece<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let Span { start, len } = self.0.span;
        // SAFETY: no other part has these elements.
        unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(start), len) }
    }
}

impl<T> AsRef<[T]> for PinnedSlice<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsRef<[T]> for PinnedPiece<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for PinnedPiece<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod> Lendable<T> for PinnedSlice<T> {
    fn pool(&self) -> &MemoryPool {
        self.block.pool()
    }

    fn span(&self) -> Result<Span> {
        Ok(self.span)
    }

    unsafe fn free_behind(self, _: Span, stream: &Stream, allocation: Allocation) {
        self.block.release_part(stream, allocation);
    }
}

impl<T: Pod> Lendable<T> for PinnedPiece<T> {
    fn pool(&self) -> &MemoryPool {
        self.0.pool()
    }

    fn span(&self) -> Result<Span> {
        self.0.span()
    }

    unsafe fn free_behind(self, _: Span, stream: &Stream, allocation: Allocation) {
        self.0.block.release_part(stream, allocation);
    }
}

impl<T: Pod> HostBuffer<T> for PinnedSlice<T> {}
impl<T: Pod> HostBuffer<T> for PinnedPiece<T> {}
impl<T: Pod> HostBufferMut<T> for PinnedPiece<T> {}

impl<T: fmt::Debug> fmt::Debug for PinnedSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for PinnedPiece<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
