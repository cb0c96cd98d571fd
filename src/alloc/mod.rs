//! The allocator traits, the pool's allocators, and the adaptor for containers.

mod adaptor;
mod allocator;
mod containers;
mod dynamic;
mod escape;
pub mod placement;
mod safe_allocator;
mod stream_ordered;

pub use adaptor::StreamAllocatorAdaptor;
pub use allocator::{
    DeviceAllocator, HostAllocator, ManagedAllocator, PinnedAllocator, PoolAllocator,
};
pub(crate) use containers::std_api::IsDistinct;
pub use placement::Placement;
pub use safe_allocator::SafeMemAllocator;
pub use stream_ordered::{HostWritable, StreamOrderedAllocator};
