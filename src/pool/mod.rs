//! The pool: its handle, its validation, and everything it reports.

#![forbid(unsafe_code)]

mod async_allocation;
mod builder;
mod core;
mod deferred_release;
mod handle;
mod idle_timer;
mod journal;
mod recorder;
mod shutdown;
mod snapshot;

pub use builder::PoolBuilder;
pub use handle::MemoryPool;
pub use recorder::{ErrorLog, LogRecorder, RecordedError, SafeRecorder, Severity};
pub use snapshot::{LiveBlock, Snapshot};

pub(crate) use self::core::Core;
pub(crate) use crate::arena::AllocationArgs;
pub(crate) use async_allocation::allocate_async;
