//! Memory for the pool's own tables.

use super::{GRANULE, pages};
use allocator_api2::alloc::{AllocError, Allocator, Global};
use std::alloc::Layout;
use std::num::NonZero;
use std::ptr::NonNull;

/// The global allocator for blocks under [`GRANULE`] bytes, and huge pages from the operating system
/// for larger ones. Lookups land at random in a large table, and would otherwise each miss the TLB.
#[derive(Clone, Copy, Default)]
pub struct MetadataHeap;

// SAFETY: a block is the global allocator's, or a page-aligned mapping of its own. Its size says which.
unsafe impl Allocator for MetadataHeap {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if layout.size() < GRANULE {
            return Global.allocate(layout);
        }
        assert!(layout.align() <= 4096);
        let start = pages::allocate(layout.size()).ok().and_then(NonZero::new).ok_or(AllocError)?;
        Ok(NonNull::slice_from_raw_parts(NonNull::with_exposed_provenance(start), layout.size()))
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller gives up a block from `allocate`, which had this layout.
        unsafe {
            match layout.size() {
                ..GRANULE => Global.deallocate(block, layout),
                size => pages::free(block.addr().get(), size),
            }
        }
    }
}
