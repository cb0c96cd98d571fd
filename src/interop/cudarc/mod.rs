//! cudarc's streams, copies, launches and slices.

mod guard;
mod slice_block;
mod streams;

mod buffers;
mod launch;
mod pool_slice;
mod slices;

pub use launch::{Launch, OrderedLaunch};
pub use pool_slice::{CudarcAllocator, PoolSlice};
