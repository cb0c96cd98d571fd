//! How a [`DeviceArray`](crate::DeviceArray) has its memory: it owns it, or borrows it.

use crate::alloc::{DeviceAllocator, StreamAllocatorAdaptor};
use crate::buffer::allocation::{Allocation, Block};
use crate::buffer::operand::submit;
use crate::buffer::shared_block::{Memory, SharedBlock};
use crate::{MemoryPlacement::Gpu, MemoryPool, Result, Stream, StreamOrderedAllocator};
use std::alloc::Layout;
use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::Arc;

/// The allocator and stream of a [`DeviceBuffer`](crate::DeviceBuffer).
pub type DeviceAdaptor = StreamAllocatorAdaptor<DeviceAllocator>;

/// [`Owned`], [`Borrowed`] or [`BorrowedMut`].
pub trait Storage: sealed::Sealed {}

/// [`Owned`] or [`BorrowedMut`].
pub trait StorageMut: Storage {}

pub(super) mod sealed {
    pub trait Sealed {
        #[doc(hidden)]
        fn owner(&self) -> &super::Owned;
    }

    pub trait View: super::Storage {}
}

/// The storage of a [`DeviceBuffer`](crate::DeviceBuffer).
pub struct Owned {
    adaptor: DeviceAdaptor,
    allocation: Allocation,
    block: Block,
    /// The end of the elements that `truncate` has cut off. A graph may still read them.
    pub(super) truncated_end: usize,
    /// Once the block has been split, this frees it.
    shared: Option<Arc<SharedBlock>>,
}

/// The storage of a [`DeviceView`](crate::DeviceView).
#[derive(Clone, Copy)]
pub struct Borrowed<'a>(pub(super) &'a Owned);

/// The storage of a [`DeviceViewMut`](crate::DeviceViewMut).
pub struct BorrowedMut<'a>(pub(super) &'a Owned);

impl Owned {
    /// Takes over a block of `adaptor`.
    pub(super) fn new(adaptor: DeviceAdaptor, start: usize, size: usize) -> Self {
        let block = Block { placement: Gpu, start, size };
        Self { adaptor, allocation: Allocation::default(), block, truncated_end: 0, shared: None }
    }

    /// An empty buffer never reaches the pool, and must be refused all the same.
    pub(super) fn check(adaptor: &DeviceAdaptor, layout: Layout) -> Result<()> {
        let core = adaptor.underlying_allocator().pool().core();
        adaptor.stream().state().check_device(core.device())?;
        // Another thread's capture would hold the block, which could not be written anyway.
        if adaptor.stream().state().is_announced() {
            submit(adaptor.stream(), &[], |_, _| Ok(()))?;
        }
        if layout.size() == 0 { core.arena(Gpu).check_supported() } else { Ok(()) }
    }

    pub(super) fn adaptor(&self) -> &DeviceAdaptor {
        &self.adaptor
    }

    pub(super) fn allocation(&self) -> &Allocation {
        &self.allocation
    }

    pub(super) fn pool(&self) -> &MemoryPool {
        self.adaptor.underlying_allocator().pool()
    }

    /// The bytes that it may grow into. None for a part, whose neighbours have the rest.
    pub(super) fn capacity(&self) -> Option<usize> {
        self.shared.is_none().then_some(self.block.size)
    }

    /// Lengthens the block where it lies, if the bytes after it are to be had.
    pub(super) fn grow_in_place(&mut self, layout: Layout) -> bool {
        let (allocator, stream) = (self.adaptor.underlying_allocator(), self.adaptor.stream());
        let old = self.capacity().filter(|&size| size > 0);
        let old = old.and_then(|size| Layout::from_size_align(size, layout.align()).ok());
        let start = NonZero::new(self.block.start).map(NonNull::with_exposed_provenance);
        // SAFETY: the block is ours, in this stream's order, and no byte is cut off.
        let grow =
            |(start, old)| unsafe { allocator.resize_in_place(start, old, layout.size(), stream) };
        let has_grown = start.zip(old).is_some_and(grow);
        if has_grown {
            self.block.size = layout.size();
        }
        has_grown
    }

    /// A second owner of the block.
    pub(super) fn share(&mut self) -> Self {
        let (adaptor, block) = (self.adaptor.clone(), self.block);
        let pool = adaptor.underlying_allocator().pool();
        let shared = self.shared.get_or_insert_with(|| {
            SharedBlock::new(pool, Memory::Pooled(block, adaptor.stream().clone()))
        });
        let (shared, allocation) =
            (Some(shared.clone()), self.allocation.duplicate(adaptor.stream()));
        Self { adaptor, allocation, block, truncated_end: 0, shared }
    }

    pub(super) fn move_to(&mut self, stream: &Stream) -> Result<()> {
        let old = self.adaptor.stream();
        if stream == old {
            return Ok(());
        }
        old.state().process().check()?;
        self.allocation.for_each_ordered_graph(|graph| graph.add_stream(stream));
        let moved = stream.wait_outside_captures(old);
        let unused = if moved.is_ok() { old } else { stream };
        self.allocation.for_each_ordered_graph(|graph| graph.remove_stream(unused));
        moved?;
        self.pool().core().arena(Gpu).count_metadata_allocation();
        self.adaptor = self.adaptor.with_stream(stream.clone());
        Ok(())
    }
}

/// Its stream has waited for every other that used it.
impl Drop for Owned {
    #[inline]
    fn drop(&mut self) {
        let allocation = std::mem::take(&mut self.allocation);
        match self.shared.take() {
            Some(shared) => shared.release_part(self.adaptor.stream(), allocation),
            None => self.block.free(self.pool(), self.adaptor.stream(), allocation),
        }
    }
}

impl sealed::Sealed for Owned {
    fn owner(&self) -> &Owned {
        self
    }
}

impl sealed::Sealed for Borrowed<'_> {
    fn owner(&self) -> &Owned {
        self.0
    }
}

impl sealed::Sealed for BorrowedMut<'_> {
    fn owner(&self) -> &Owned {
        self.0
    }
}

impl Storage for Owned {}
impl Storage for Borrowed<'_> {}
impl Storage for BorrowedMut<'_> {}
impl StorageMut for Owned {}
impl StorageMut for BorrowedMut<'_> {}
impl sealed::View for Borrowed<'_> {}
impl sealed::View for BorrowedMut<'_> {}
