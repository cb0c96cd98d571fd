//! A stream-ordered allocator bound to one stream, for containers.

use super::{HostWritable, Placement, PoolAllocator, StreamOrderedAllocator};
use crate::sync::Arc;
use crate::unwind::catch_panic;
use crate::{Result, Stream};
use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// Binds a [`StreamOrderedAllocator`] to a stream: RMM's `stream_allocator_adaptor`.
///
/// It keeps both alive. Over a [`HostWritable`] allocator it is an
/// [`Allocator`](allocator_api2::alloc::Allocator), for elements of any type. It is std's too.
/// `&adaptor` is one as well, and saves a reference count.
///
/// ```
/// use streamalloc::{MemoryPool, StreamAllocatorAdaptor, allocator_api2::vec::Vec, hashbrown::HashMap};
///
/// let pool = MemoryPool::new()?;
/// let adapted = StreamAllocatorAdaptor::new(pool.pinned(), pool.create_stream()?);
/// let mut batch = Vec::new_in(adapted.clone());
/// batch.push(1.0_f32);
/// let mut index = HashMap::new_in(adapted);
/// index.insert(7_u32, batch.len());
/// # Ok::<(), streamalloc::Error>(())
/// ```
///
/// The CPU cannot touch device memory, so a container over it does not compile:
///
/// ```compile_fail,E0277
/// use streamalloc::{MemoryPool, StreamAllocatorAdaptor, allocator_api2::vec::Vec};
///
/// let pool = MemoryPool::new()?;
/// let adapted = StreamAllocatorAdaptor::new(pool.device(), pool.create_stream()?);
/// let batch = Vec::<f32, _>::new_in(adapted);
/// # Ok::<(), streamalloc::Error>(())
/// ```
#[derive(Debug)]
pub struct StreamAllocatorAdaptor<A>(ManuallyDrop<Arc<Bound<A>>>);

/// Nothing that is left out of line sees the adaptor's own address, here or below. If it did, a
/// `Vec` around the adaptor could not live in registers, and `push` would take twice as long.
impl<A> Drop for StreamAllocatorAdaptor<A> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        drop(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// Has a reference count of its own, apart from the data, so that cloning an adaptor contends
/// with neither the pool's other users nor this adaptor's readers.
#[derive(Debug)]
#[repr(align(64))]
struct Bound<A> {
    allocator: ManuallyDrop<A>,
    stream: Stream,
}

/// `A` may be an application's own allocator, and the adaptor's `Drop` must not unwind.
impl<A> Drop for Bound<A> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        catch_panic(|| unsafe { ManuallyDrop::drop(&mut self.allocator) });
    }
}

impl<A> StreamAllocatorAdaptor<A> {
    /// Binds `allocator` to `stream`.
    #[must_use]
    pub fn new(allocator: A, stream: Stream) -> Self {
        Self(ManuallyDrop::new(Arc::new(Bound { allocator: ManuallyDrop::new(allocator), stream })))
    }

    /// The stream that orders its allocations and frees.
    #[inline(always)]
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// The allocator that it wraps.
    #[inline(always)]
    pub fn underlying_allocator(&self) -> &A {
        &self.0.allocator
    }

    /// The same allocator, bound to another stream.
    #[must_use]
    pub fn with_stream(&self, stream: Stream) -> Self
    where
        A: Clone,
    {
        Self::new(self.underlying_allocator().clone(), stream)
    }
}

impl<P: Placement> StreamAllocatorAdaptor<PoolAllocator<P>> {
    /// An equal adaptor that names its blocks, as [`PoolAllocator::tagged`] does.
    ///
    /// # Errors
    /// As [`PoolAllocator::tagged`].
    pub fn tagged(&self, tag: &str) -> Result<Self> {
        Ok(Self::new(self.underlying_allocator().clone().tagged(tag)?, self.0.stream.clone()))
    }
}

impl<A: StreamOrderedAllocator> StreamAllocatorAdaptor<A> {
    /// Allocates on the adaptor's stream. 0 bytes give a dangling pointer.
    ///
    /// # Errors
    /// The underlying allocator's.
    #[inline(always)]
    pub fn allocate_block(&self, layout: Layout) -> Result<NonNull<u8>> {
        self.0.allocate(layout)
    }

    /// Frees on the adaptor's stream.
    ///
    /// # Errors
    /// The underlying allocator's.
    ///
    /// # Safety
    /// As for [`StreamOrderedAllocator::deallocate`]. The block may come from any equal adaptor.
    #[inline(always)]
    pub unsafe fn deallocate_block(&self, block: NonNull<u8>, layout: Layout) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.deallocate(block, layout) }
    }
}

impl<A: HostWritable> StreamAllocatorAdaptor<A> {
    /// Gives a block a new layout, in place if possible. After an error the old block is intact.
    ///
    /// # Safety
    /// `block` is live, and came from an equal adaptor with the layout `old`.
    #[inline(always)]
    pub(crate) unsafe fn reallocate(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.reallocate(block, old, new) }
    }
}

impl<A: StreamOrderedAllocator> Bound<A> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>> {
        if layout.size() == 0 {
            return Ok(layout.dangling_ptr());
        }
        self.allocator.allocate(layout, &self.stream)
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) -> Result<()> {
        // Empty boxes free a pointer that was never allocated.
        if layout.size() == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.allocator.deallocate(block, layout, &self.stream) }
    }

    #[inline(never)]
    unsafe fn reallocate(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<u8>>
    where
        A: HostWritable,
    {
        let kept = old.size().min(new.size());
        // SAFETY: the block is live, neither size is 0, and `new` has the old alignment.
        let resize =
            || unsafe { self.allocator.resize_in_place(block, old, new.size(), &self.stream) };
        if kept > 0 && old.align() == new.align() && (old.size() == new.size() || resize()) {
            return Ok(block);
        }
        let moved = self.allocate(new)?;
        // SAFETY: both blocks are live, distinct, CPU-visible and at least `kept` bytes long. The
        // allocator reports a failed free itself, and the new block is good either way.
        unsafe {
            moved.copy_from_nonoverlapping(block, kept);
            _ = self.deallocate(block, old);
        }
        Ok(moved)
    }
}

impl<A> Clone for StreamAllocatorAdaptor<A> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// By allocator alone, as in RMM: a block may be freed through any equal adaptor.
impl<A: PartialEq> PartialEq for StreamAllocatorAdaptor<A> {
    fn eq(&self, other: &Self) -> bool {
        self.0.allocator == other.0.allocator
    }
}

impl<A: Eq> Eq for StreamAllocatorAdaptor<A> {}
