//! A vector in pinned memory, with bulk operations at std's speed.

mod extend;
mod io;
#[cfg(feature = "serde")]
mod serde;
mod traits;

use crate::alloc::{PinnedAllocator, StreamAllocatorAdaptor};
use crate::{Error, Result, Stream};
use allocator_api2::vec::Vec;
use bytemuck::Zeroable;
use hashbrown::{DefaultHashBuilder, HashMap};
use std::alloc::Layout;
use std::ptr::{self, NonNull};

/// The allocator of containers in pinned, device-mapped memory.
pub type PinnedAdaptor = StreamAllocatorAdaptor<PinnedAllocator>;

/// A hash map whose table is in pinned memory. What its keys and values point to, such as a
/// `String`'s bytes, is not.
pub type PinnedHashMap<K, V, S = DefaultHashBuilder> = HashMap<K, V, S, PinnedAdaptor>;

/// A vector in page-locked host memory, which the GPU sees at the same address.
///
/// It dereferences to allocator-api2's [`Vec`], and converts to and from it for free. It replaces
/// that type's slow bulk methods, and its `try_` methods say why they failed. The others abort when
/// memory runs out, as std's do, once the pool has recorded the cause.
///
/// ```
/// use streamalloc::{MemoryPool, PinnedAdaptor, PinnedVec};
///
/// let pool = MemoryPool::new()?;
/// let pinned = PinnedAdaptor::new(pool.pinned(), pool.create_stream()?);
/// let mut batch = PinnedVec::from_slice_in(&[1, 2], pinned);
/// batch.extend(3..5);
/// batch.try_push(5)?;
/// assert_eq!(batch, [1, 2, 3, 4, 5]);
/// # Ok::<(), streamalloc::Error>(())
/// ```
///
/// Making and dropping one is fastest on a stream that gets no work, where a freed block is reused
/// while still in the CPU's cache. Transfers and loans may use any other stream.
///
/// # Do not give it to cudarc's copies
/// They assume that a slice is pageable, and so do not wait for it. On a slice of this vector they
/// return while the GPU is still reading or writing it, and `&vector` becomes such a slice whenever
/// a function takes `&[T]`. Use [`BoundPool::upload`](crate::BoundPool::upload), or a
/// [`Stager`](crate::Stager) for a `CudaSlice`.
pub struct PinnedVec<T>(Vec<T, PinnedAdaptor>);

/// The layout of `len` elements.
pub(super) fn array<T>(len: usize) -> Result<Layout> {
    Layout::array::<T>(len).map_err(|_| too_large::<T>(len))
}

fn too_large<T>(len: usize) -> Error {
    Error::TooLarge { size: len.saturating_mul(size_of::<T>()), alignment: align_of::<T>() }
}

impl<T> PinnedVec<T> {
    /// An empty vector, which has not allocated.
    #[inline]
    #[must_use]
    pub fn new_in(adaptor: PinnedAdaptor) -> Self {
        Self(Vec::new_in(adaptor))
    }

    /// An empty vector with room for `capacity` elements.
    #[inline]
    #[must_use]
    pub fn with_capacity_in(capacity: usize, adaptor: PinnedAdaptor) -> Self {
        Self(Vec::with_capacity_in(capacity, adaptor))
    }

    /// As [`with_capacity_in`](Self::with_capacity_in).
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve).
    pub fn try_with_capacity_in(capacity: usize, adaptor: PinnedAdaptor) -> Result<Self> {
        let mut vec = Self::new_in(adaptor);
        vec.try_reserve_exact(capacity).map(|()| vec)
    }

    pub(super) async fn with_capacity_in_turn(
        capacity: usize,
        adaptor: PinnedAdaptor,
    ) -> Result<Self> {
        let (allocator, layout) = (adaptor.underlying_allocator(), array::<T>(capacity)?);
        let start = allocator.allocate_in_turn(layout, adaptor.stream()).await?;
        // SAFETY: the block is from this adaptor's allocator, and has that capacity.
        Ok(Self(unsafe {
            Vec::from_raw_parts_in(ptr::with_exposed_provenance_mut(start), 0, capacity, adaptor)
        }))
    }

    /// Collects an iterator.
    #[inline]
    #[must_use]
    pub fn from_iter_in(values: impl IntoIterator<Item = T>, adaptor: PinnedAdaptor) -> Self {
        let mut vec = Self::new_in(adaptor);
        vec.extend(values);
        vec
    }

    /// As [`from_iter_in`](Self::from_iter_in).
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve).
    pub fn try_from_iter_in(
        values: impl IntoIterator<Item = T>,
        adaptor: PinnedAdaptor,
    ) -> Result<Self> {
        let mut vec = Self::new_in(adaptor);
        vec.try_extend(values).map(|()| vec)
    }

    /// The plain vector, with the same buffer.
    #[must_use]
    pub fn into_vec(self) -> Vec<T, PinnedAdaptor> {
        self.0
    }

    /// The stream that orders its frees.
    pub fn stream(&self) -> &Stream {
        self.0.allocator().stream()
    }

    /// The `CUdeviceptr` of the first element. Growing or shrinking the vector may change it.
    ///
    /// Nothing keeps the CPU away while a kernel uses this address; [`lend`](Self::lend) does.
    pub fn device_address(&self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    /// Makes room for `additional` more elements, at least doubling the capacity if it must grow.
    ///
    /// # Errors
    /// [`Error::TooLarge`], or the pool's, such as [`Error::OutOfMemory`]. The vector is unchanged.
    #[inline]
    pub fn try_reserve(&mut self, additional: usize) -> Result<()> {
        self.make_room(additional, self.capacity().saturating_mul(2))
    }

    /// Makes room for just `additional` more elements.
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve).
    #[inline]
    pub fn try_reserve_exact(&mut self, additional: usize) -> Result<()> {
        self.make_room(additional, 0)
    }

    #[inline]
    fn make_room(&mut self, additional: usize, least_capacity: usize) -> Result<()> {
        if additional <= self.capacity() - self.len() {
            return Ok(());
        }
        self.grow(additional, least_capacity)
    }

    /// As the plain vector's `reserve`, whose growth would be inlined into every bulk method.
    #[inline]
    fn reserve_or_abort(&mut self, additional: usize) {
        #[cold]
        #[inline(never)]
        fn grow<T>(vec: &mut Vec<T, PinnedAdaptor>, additional: usize) {
            vec.reserve(additional);
        }

        if additional > self.capacity() - self.len() {
            grow(&mut self.0, additional);
        }
    }

    /// The plain vector's own growth would lose the error's cause.
    #[cold]
    fn grow(&mut self, additional: usize, least_capacity: usize) -> Result<()> {
        let len = self.len();
        let needed = len.checked_add(additional).ok_or(too_large::<T>(usize::MAX))?;
        let capacity = needed.max(least_capacity);
        let (old, new) = (array::<T>(self.capacity())?, array::<T>(capacity)?);
        // SAFETY: the buffer came from this adaptor with the layout `old`. The new one has its
        // elements, and the adaptor moves to a vector that overwrites the old one without a drop.
        unsafe {
            let block = NonNull::new_unchecked(self.0.as_mut_ptr()).cast();
            let block = self.0.allocator().reallocate(block, old, new)?.cast().as_ptr();
            let adaptor = ptr::read(self.0.allocator());
            ptr::write(&mut self.0, Vec::from_raw_parts_in(block, len, capacity, adaptor));
        }
        Ok(())
    }

    /// Appends an element.
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve). The element is dropped.
    #[inline]
    pub fn try_push(&mut self, value: T) -> Result<()> {
        self.try_reserve(1).map(|()| self.0.push(value))
    }
}

impl<T: Clone> PinnedVec<T> {
    /// A copy of `values`.
    #[inline]
    #[must_use]
    pub fn from_slice_in(values: &[T], adaptor: PinnedAdaptor) -> Self {
        let mut vec = Self::with_capacity_in(values.len(), adaptor);
        vec.extend_from_slice(values);
        vec
    }

    /// As [`from_slice_in`](Self::from_slice_in).
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve).
    pub fn try_from_slice_in(values: &[T], adaptor: PinnedAdaptor) -> Result<Self> {
        let mut vec = Self::new_in(adaptor);
        vec.try_extend_from_slice(values).map(|()| vec)
    }

    /// As `clone`.
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve).
    pub fn try_clone(&self) -> Result<Self> {
        Self::try_from_slice_in(self, self.allocator().clone())
    }

    /// Appends a copy of `values`.
    #[inline]
    pub fn extend_from_slice(&mut self, values: &[T]) {
        self.reserve_or_abort(values.len());
        let len = self.len() + values.len();
        self.0.spare_capacity_mut()[..values.len()].write_clone_of_slice(values);
        // SAFETY: the new elements were just written.
        unsafe { self.0.set_len(len) };
    }

    /// As [`extend_from_slice`](Self::extend_from_slice).
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve).
    #[inline]
    pub fn try_extend_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.try_reserve(values.len()).map(|()| self.extend_from_slice(values))
    }

    /// Sets the length, by truncating or by appending clones of `value`.
    #[inline]
    pub fn resize(&mut self, len: usize, value: T) {
        self.0.truncate(len);
        let count = len - self.len();
        if std::mem::needs_drop::<T>() {
            return self.extend(std::iter::repeat_n(value, count));
        }
        // With nothing to drop after a panic, the loop keeps no length, and runs as fast as std's.
        self.reserve_or_abort(count);
        self.0.spare_capacity_mut()[..count]
            .iter_mut()
            .for_each(|slot| _ = slot.write(value.clone()));
        // SAFETY: the new elements were just written.
        unsafe { self.0.set_len(len) };
    }

    /// As [`resize`](Self::resize).
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve).
    pub fn try_resize(&mut self, len: usize, value: T) -> Result<()> {
        self.try_reserve(len.saturating_sub(self.len())).map(|()| self.resize(len, value))
    }
}

impl<T: Zeroable> PinnedVec<T> {
    /// `len` elements whose bytes are all zero.
    #[must_use]
    pub fn zeroed_in(len: usize, adaptor: PinnedAdaptor) -> Self {
        let mut vec = Self::with_capacity_in(len, adaptor);
        vec.extend_zeroed(len);
        vec
    }

    /// As [`zeroed_in`](Self::zeroed_in).
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve).
    pub fn try_zeroed_in(len: usize, adaptor: PinnedAdaptor) -> Result<Self> {
        let mut vec = Self::try_with_capacity_in(len, adaptor)?;
        vec.extend_zeroed(len);
        Ok(vec)
    }

    /// Panics unless the room is there already.
    fn extend_zeroed(&mut self, count: usize) {
        let len = self.len();
        let spare = self.0.spare_capacity_mut()[..count].as_mut_ptr();
        // SAFETY: the spare capacity has `count` elements, and zeroes are a valid `T`.
        unsafe {
            spare.write_bytes(0, count);
            self.0.set_len(len + count);
        }
    }
}
