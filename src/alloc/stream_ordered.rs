//! The traits that a stream-ordered allocator implements.

use crate::{Result, Stream};
use std::alloc::Layout;
use std::ptr::NonNull;

/// Allocates and frees in the order of a stream's work.
///
/// [`MemoryPool::pinned`](crate::MemoryPool::pinned) and its siblings return implementations.
/// Applications may write their own, and use them with a
/// [`StreamAllocatorAdaptor`](crate::StreamAllocatorAdaptor).
///
/// # Safety
/// - A block fits its layout, overlaps no other, and is valid for work queued on its stream after
///   the call, until it is freed or every clone of the allocator is dropped.
/// - Bytes that are freed or cut off go to no new use that could overtake the work already queued
///   on the stream that freed them.
/// - Clones, and allocators that compare equal, are one allocator.
pub unsafe trait StreamOrderedAllocator {
    /// Allocates a block for use on `stream`. The adaptor never asks for 0 bytes.
    ///
    /// # Errors
    /// Whatever kept the allocator from serving the request. [`Error::Custom`](crate::Error::Custom)
    /// is there for causes of its own.
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<NonNull<u8>>;

    /// Frees a block, which work already queued on `stream` may still use.
    ///
    /// # Errors
    /// If the allocator can tell that `block` is not one of its live blocks.
    ///
    /// # Safety
    /// `block` came from this allocator with `layout`, and has not been freed. Nothing uses it
    /// afterwards but that queued work. Unless the allocator is [`HostWritable`], `stream` is the
    /// one that allocated the block, or has [waited for](Stream::wait_for) it since.
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout, stream: &Stream) -> Result<()>;

    /// Changes a block's size without moving it. Returns false, having changed nothing, if it cannot.
    ///
    /// # Safety
    /// As for [`deallocate`](Self::deallocate), for the bytes that are cut off. Neither size is 0,
    /// and `size` with the old alignment is a valid layout.
    unsafe fn resize_in_place(
        &self,
        _block: NonNull<u8>,
        _layout: Layout,
        _size: usize,
        _stream: &Stream,
    ) -> bool {
        false
    }
}

/// Marks an allocator whose blocks the CPU may use at once, as a container does.
///
/// # Safety
/// The CPU may read and write every byte as soon as the allocator returns it: the memory is
/// CPU-visible, and all work that used it before has *finished*.
pub unsafe trait HostWritable: StreamOrderedAllocator {}
