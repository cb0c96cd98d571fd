// loom-tests builds this file as its library, and must not run its tests or doctests again.
#![cfg(not(all(loom, any(test, doctest))))]
#![doc = include_str!("../README.md")]

// Shared types, then the layers from the lowest up. Each imports only from those listed before it.
mod error;
mod kinds;
mod stats;

mod unwind;

mod sync;

mod table;

mod driver;

mod heap;

mod stream;

mod graph;

mod arena;

mod pool;

mod alloc;
pub mod sim;

mod buffer;

#[cfg(feature = "capi")]
mod capi;
mod interop;

pub use {allocator_api2, bytemuck, hashbrown};

pub use alloc::*;
pub use buffer::*;
pub use driver::MapDescriptor;
pub use error::{DriverError, Error, ErrorCode, Exhausted, Result};
pub use graph::{Graph, GraphGroup};
#[cfg(any(feature = "cudarc", feature = "cuda-core"))]
pub use interop::*;
pub use kinds::{Backend, MemoryPlacement, MemoryUsage, Seal};
pub use pool::{ErrorLog, LogRecorder, RecordedError, SafeRecorder, Severity};
pub use pool::{LiveBlock, MemoryPool, PoolBuilder, Snapshot};
pub use stats::MemoryStats;
pub use stream::{Announcement, Finished, Stream};

/// Compiles and runs the manual's snippets.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/operations.md")]
    struct Operations;
    #[doc = include_str!("../docs/buffers.md")]
    struct Buffers;
    #[doc = include_str!("../docs/transfers.md")]
    struct Transfers;
    #[cfg(feature = "cudarc")]
    #[doc = include_str!("../docs/maps.md")]
    struct Maps;
    #[doc = include_str!("../docs/graphs.md")]
    struct Graphs;
    #[cfg(all(feature = "cudarc", feature = "cust"))]
    #[doc = include_str!("../docs/interop.md")]
    struct Interop;
}
