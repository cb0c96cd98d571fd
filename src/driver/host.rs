//! The back end for machines without CUDA. Its streams have no queue: work is done at once.

use super::{
    CaptureStatus, CopyJob, Direction, Driver, Event, Executable, Extent, GraphWatch, Kernel,
    Memory, RawGraph, RawStream, Source, Streams, cgroup, pages,
};
use crate::MemoryPlacement::{self, Cpu, CpuPinned};
use crate::{Backend, Error, Result};
use std::ptr;

pub struct HostDriver;

const NO_GRAPHS: Error = Error::BadStream { reason: "the host back end has no graphs" };

fn lock_if_pinned(placement: MemoryPlacement, start: usize, size: usize) -> bool {
    placement != CpuPinned || pages::lock(start, size)
}

impl Driver for HostDriver {
    fn backend(&self) -> Backend {
        Backend::Host
    }

    fn identity(&self) -> u64 {
        0
    }
}

impl Memory for HostDriver {
    fn capacity(&self, placement: MemoryPlacement) -> Option<usize> {
        if placement == Cpu {
            Some(pages::physical_memory())
        } else {
            self.resident_capacity(placement)
        }
    }

    fn resident_capacity(&self, placement: MemoryPlacement) -> Option<usize> {
        matches!(placement, Cpu | CpuPinned).then(cgroup::allowed_memory)
    }

    fn has_concurrent_managed_access(&self) -> bool {
        false
    }

    fn reserve_addresses(&self, _: MemoryPlacement, size: usize) -> Option<usize> {
        pages::reserve(size).ok()
    }

    unsafe fn release_addresses(&self, _: MemoryPlacement, start: usize, size: usize) {
        // SAFETY: the caller's promise.
        unsafe { pages::release(start, size) };
    }

    unsafe fn map(&self, placement: MemoryPlacement, start: usize, size: usize) -> Result<Extent> {
        // SAFETY: the caller's promise.
        unsafe { pages::commit(start, size) }?;
        let unlocked = !lock_if_pinned(placement, start, size);
        Ok(Extent { start, size, source: Source::Mapped { unlocked } })
    }

    fn allocate(&self, placement: MemoryPlacement, size: usize, _: bool) -> Result<Extent> {
        let start = pages::allocate(size)?;
        let unlocked = !lock_if_pinned(placement, start, size);
        Ok(Extent { start, size, source: Source::Allocated { unlocked } })
    }

    unsafe fn free(&self, _: MemoryPlacement, extent: &Extent) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if extent.is_mapped() {
                return pages::decommit(extent.start, extent.size);
            }
            pages::free(extent.start, extent.size);
        }
        Ok(())
    }
}

impl Streams for HostDriver {
    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream::DEFAULT)
    }

    fn destroy_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn check_stream(&self, stream: RawStream) -> Result<()> {
        let reason = "the host back end cannot order work on a CUDA stream";
        if stream.is_default() { Ok(()) } else { Err(Error::BadStream { reason }) }
    }

    fn stream_id(&self, stream: RawStream) -> Result<Option<u64>> {
        self.check_stream(stream).map(|()| Some(0))
    }

    fn synchronize(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn query_capture(&self, _: RawStream) -> Result<CaptureStatus> {
        Ok(CaptureStatus::Idle)
    }

    fn capture_id(&self, _: RawStream) -> Result<Option<u64>> {
        Ok(None)
    }

    fn watch_graph(&self, _: RawStream, watch: &GraphWatch) -> Result<()> {
        watch.release();
        Ok(())
    }

    fn begin_capture(&self, _: RawStream) -> Result<()> {
        Err(NO_GRAPHS)
    }

    fn end_capture(&self, _: RawStream) -> Result<RawGraph> {
        Err(NO_GRAPHS)
    }

    fn instantiate_graph(&self, _: RawGraph) -> Result<Executable> {
        Err(NO_GRAPHS)
    }

    fn destroy_raw_graph(&self, _: RawGraph) {}

    fn launch_graph(&self, _: Executable, _: RawStream) -> Result<()> {
        Err(NO_GRAPHS)
    }

    fn destroy_graph(&self, _: Executable) -> Result<()> {
        Err(NO_GRAPHS)
    }

    fn create_event(&self) -> Result<Event> {
        Ok(Event(0))
    }

    fn destroy_event(&self, _: Event) -> Result<()> {
        Ok(())
    }

    fn record(&self, _: Event, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn record_device(&self, _: Event) -> Result<()> {
        Ok(())
    }

    fn is_finished(&self, _: Event) -> Result<bool> {
        Ok(true)
    }

    fn enqueue_wait(&self, _: RawStream, _: Event) -> Result<()> {
        Ok(())
    }

    unsafe fn enqueue_copy(&self, _: RawStream, _: Direction, copy: CopyJob) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { copy.run() };
        Ok(())
    }

    unsafe fn enqueue_kernel(&self, _: RawStream, kernel: Kernel) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { kernel.run() };
        Ok(())
    }

    unsafe fn enqueue_zero(&self, _: RawStream, start: usize, size: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(start).write_bytes(0, size) };
        Ok(())
    }
}
