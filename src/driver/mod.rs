//! One trait over CUDA, the host and a simulator.
//!
//! Handles and addresses are plain numbers here. The layer above passes only those that this
//! driver gave out and has not taken back.

mod canary;
mod cgroup;
mod cuda;
mod fork;
mod host;
pub mod kernels;
mod mappings;
mod metadata;
mod pages;
pub mod sim;
mod sparse;

pub use canary::Canary;
pub use fork::{PerProcess, Process};
pub use host::HostDriver;
pub use kernels::{CopyJob, Kernel, MapDescriptor};
pub use mappings::check_registrable;
pub use metadata::MetadataHeap;
pub use sparse::SparseArray;

use crate::sync::{Arc, Ordering, plain};
use crate::{Backend, Error, MemoryPlacement, Result};
use std::collections::BTreeSet;

/// Address ranges are mapped in multiples of this.
pub const GRANULE: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawStream(pub usize);

impl RawStream {
    pub const DEFAULT: Self = Self(0);
    pub const LEGACY: Self = Self(1);
    /// Names a different stream on each thread.
    pub const PER_THREAD: Self = Self(2);

    pub fn is_default(self) -> bool {
        self == Self::DEFAULT || self == Self::LEGACY
    }

    pub fn as_pointer(self) -> *mut std::ffi::c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Event(pub usize);

/// A captured graph that has not been instantiated.
#[derive(Clone, Copy)]
pub struct RawGraph(pub usize);

/// A graph that is ready to launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Executable(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureStatus {
    /// Work on the stream runs.
    Idle,
    /// Work on the stream goes into a graph.
    Recording,
    /// No graph will come of the stream, but it takes no work either.
    Blocked,
}

/// Which sides of a copy are on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Upload,
    Download,
    OnDevice,
}

/// Says when a graph, and every executable made from it, is gone.
#[derive(Clone, Default)]
pub struct GraphWatch(Arc<plain::AtomicBool>);

impl GraphWatch {
    pub fn is_released(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    pub fn release(&self) {
        self.0.store(true, Ordering::Release);
    }
}

/// Memory from one driver call. It is freed whole.
#[derive(Debug)]
pub struct Extent {
    pub start: usize,
    pub size: usize,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Part of a reserved address range: a block may span it and its neighbours.
    Mapped { unlocked: bool },
    /// Stands alone. Freeing it waits for running kernels.
    Allocated { unlocked: bool },
    /// As `Allocated`, but made of our own pages, registered with CUDA.
    Registered,
}

impl Extent {
    pub fn is_mapped(&self) -> bool {
        matches!(self.source, Source::Mapped { .. })
    }

    /// Bytes that should be page-locked and are not.
    pub fn unlocked_bytes(&self) -> usize {
        match self.source {
            Source::Mapped { unlocked: true } | Source::Allocated { unlocked: true } => self.size,
            _ => 0,
        }
    }
}

pub trait Driver: Memory + Streams + Send + Sync {
    fn backend(&self) -> Backend;

    /// Equal for two drivers whose streams are interchangeable.
    fn identity(&self) -> u64;

    /// The `CUcontext`, or 0 if there is none.
    fn cuda_context(&self) -> usize {
        0
    }

    /// Fails, for good, once the device has been reset. That ends all work, and destroys every
    /// stream, event and separate allocation.
    fn check_not_reset(&self) -> Result<()> {
        Ok(())
    }

    /// Whether this thread is running a stream callback, where the driver refuses most calls.
    fn is_in_callback(&self) -> bool {
        false
    }
}

pub trait Memory {
    /// The most of this placement that could ever be had, or None if there is no such memory.
    fn capacity(&self, placement: MemoryPlacement) -> Option<usize>;

    /// The part of the capacity that the process can count on. The rest would be swapped out.
    fn resident_capacity(&self, placement: MemoryPlacement) -> Option<usize> {
        self.capacity(placement)
    }

    fn has_concurrent_managed_access(&self) -> bool;

    /// Whether `allocate` may succeed where `map` has failed with this code.
    fn may_allocate_instead(&self, _placement: MemoryPlacement, _code: i32) -> bool {
        false
    }

    /// Whether some calls refuse a block that spans two mappings.
    fn has_seams(&self, _placement: MemoryPlacement) -> bool {
        false
    }

    /// Lets another device use the memory that has been and will be handed out.
    fn grant_peer_access(&self, device: u32) -> Result<()> {
        Err(Error::NoDevice { device, reason: "this back end has no peer devices" })
    }

    /// Whether a huge amount is faster through `allocate` than through `map`.
    fn allocates_faster_in_bulk(&self, _placement: MemoryPlacement) -> bool {
        false
    }

    /// Sets aside addresses for `map`, aligned to [`GRANULE`], where the placement supports that.
    fn reserve_addresses(&self, placement: MemoryPlacement, size: usize) -> Option<usize>;

    /// # Safety
    /// The range came from `reserve_addresses`, and nothing is mapped in it.
    unsafe fn release_addresses(&self, placement: MemoryPlacement, start: usize, size: usize);

    /// # Safety
    /// The range is part of one from `reserve_addresses`, and is not mapped.
    unsafe fn map(&self, placement: MemoryPlacement, start: usize, size: usize) -> Result<Extent>;

    /// With `in_bulk`, the call may use several threads.
    fn allocate(&self, placement: MemoryPlacement, size: usize, in_bulk: bool) -> Result<Extent>;

    /// After an error the extent is still usable.
    ///
    /// # Safety
    /// The extent came from this driver, and neither a caller nor queued work uses it.
    unsafe fn free(&self, placement: MemoryPlacement, extent: &Extent) -> Result<()>;

    /// Pins someone else's memory, for the device to read at the same address.
    ///
    /// # Safety
    /// The range is readable, and stays so until it is unregistered.
    unsafe fn register(&self, _start: usize, _size: usize) -> Result<()> {
        Ok(())
    }

    /// It waits for running kernels.
    ///
    /// # Safety
    /// A registered range starts here, and no queued work uses it.
    unsafe fn unregister(&self, _start: usize) -> Result<()> {
        Ok(())
    }
}

/// Only `synchronize` and `record_device` may invalidate a capture.
pub trait Streams {
    fn create_stream(&self) -> Result<RawStream>;

    fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// Refuses a foreign stream that is not in this driver's context.
    fn check_stream(&self, stream: RawStream) -> Result<()>;

    /// A number that no other stream ever has, if the driver gives one. Not during a capture.
    fn stream_id(&self, stream: RawStream) -> Result<Option<u64>>;

    fn synchronize(&self, stream: RawStream) -> Result<()>;

    fn query_capture(&self, stream: RawStream) -> Result<CaptureStatus>;

    /// Whether the stream is surely part of no capture. It is on the fast paths, so it returns in a
    /// register.
    fn is_surely_uncaptured(&self, stream: RawStream) -> bool {
        self.query_capture(stream) == Ok(CaptureStatus::Idle)
    }

    /// Names the capture that the stream is recording, if any.
    fn capture_id(&self, stream: RawStream) -> Result<Option<u64>>;

    /// Has the graph being recorded release `watch` when it goes.
    fn watch_graph(&self, stream: RawStream, watch: &GraphWatch) -> Result<()>;

    /// Begins a capture that forbids nothing on other streams.
    fn begin_capture(&self, stream: RawStream) -> Result<()>;

    /// The capture is over even after an error.
    fn end_capture(&self, stream: RawStream) -> Result<RawGraph>;

    /// Where each of the graph's copies and fills starts, if another library could have queued them.
    fn list_copied_addresses(&self, _graph: RawGraph) -> Result<BTreeSet<usize>> {
        Ok(BTreeSet::new())
    }

    /// It consumes `graph`, even after an error.
    fn instantiate_graph(&self, graph: RawGraph) -> Result<Executable>;

    fn destroy_raw_graph(&self, graph: RawGraph);

    fn launch_graph(&self, graph: Executable, stream: RawStream) -> Result<()>;

    /// Launches that are queued still run.
    fn destroy_graph(&self, graph: Executable) -> Result<()>;

    fn create_event(&self) -> Result<Event>;

    fn destroy_event(&self, event: Event) -> Result<()>;

    fn record(&self, event: Event, stream: RawStream) -> Result<()>;

    /// Makes `event` cover the work queued on every stream.
    fn record_device(&self, event: Event) -> Result<()>;

    fn is_finished(&self, event: Event) -> Result<bool>;

    /// Holds back later work on `stream`.
    fn enqueue_wait(&self, stream: RawStream, event: Event) -> Result<()>;

    /// # Safety
    /// Both ranges are valid, disjoint and otherwise unused until the copy has finished.
    unsafe fn enqueue_copy(&self, on: RawStream, way: Direction, copy: CopyJob) -> Result<()>;

    /// Whether `enqueue_batch` works, on any stream but the default one.
    fn can_batch_copies(&self) -> bool {
        false
    }

    /// Queues `copies` in one call, which leaves no gaps between them.
    ///
    /// # Safety
    /// As `enqueue_copy`, for each. The stream is not capturing.
    unsafe fn enqueue_batch(&self, _on: RawStream, _copies: &[CopyJob]) -> Result<()> {
        Err(Error::MissingSymbol { symbol: "cuMemcpyBatchAsync_v2" })
    }

    /// Queues a small upload whose source is read before this returns. False, with nothing queued, if
    /// the driver cannot do that at once.
    ///
    /// # Safety
    /// As `enqueue_copy`, but the source is needed only for the call. The stream is not capturing.
    unsafe fn upload_pageable(&self, _on: RawStream, _copy: CopyJob) -> Result<bool> {
        Ok(false)
    }

    /// Makes the crate's kernels ready to queue. The first call may wait for running kernels.
    fn load_kernels(&self) -> Result<()> {
        Ok(())
    }

    /// # Safety
    /// It has work to do. The device can reach what it reads and writes, which nothing else writes
    /// until it has finished.
    unsafe fn enqueue_kernel(&self, on: RawStream, kernel: Kernel) -> Result<()>;

    /// # Safety
    /// The range is valid and otherwise unused until it has been zeroed.
    unsafe fn enqueue_zero(&self, on: RawStream, start: usize, size: usize) -> Result<()>;
}

/// Opens a GPU. Fails with [`Error::NoDevice`] if it is simply absent.
pub fn open_cuda(device: u32) -> Result<Arc<dyn Driver>> {
    Ok(Arc::new(cuda::CudaDriver::open(device)?))
}
