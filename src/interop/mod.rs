//! Other CUDA libraries' streams, copies and launches. It uses only the crate's public API.

#[cfg(feature = "cuda-core")]
mod cuda_core;
#[cfg(feature = "cudarc")]
mod cudarc;
#[cfg(feature = "cust")]
mod cust;

#[cfg(feature = "cuda-core")]
pub use self::cuda_core::CudaCoreAllocation;
#[cfg(feature = "cudarc")]
pub use self::cudarc::{CudarcAllocator, Launch, OrderedLaunch, PoolSlice};
