//! Device, managed and pinned memory from CUDA. Pageable memory is the host back end's.

use super::CudaDriver;
use super::api::{Properties, status};
use crate::MemoryPlacement::{self, Cpu, CpuPinned, Gpu, Managed};
use crate::driver::{Extent, GRANULE, HostDriver, Memory, Source, cgroup, pages};
use crate::{DriverError, Error, Result};
use std::ffi::{c_int, c_uint};

const ALLOCATION_PINNED: c_int = 1;
const ATTACH_GLOBAL: c_uint = 1;
/// The same two bits serve `cuMemHostAlloc` and `cuMemHostRegister`.
const PORTABLE_AND_MAPPED: c_uint = 1 | 2;
const READ_ONLY: c_uint = 8;

/// Whether the code says that a route is closed, as some virtual machines and containers close those
/// that the device's attributes claim: an invalid value or device, a failed system call, not
/// permitted, or not supported.
fn is_refusal(code: c_int) -> bool {
    matches!(code, 1 | 101 | 304 | 800 | 801)
}

impl CudaDriver {
    /// Memory to map. Device memory can serve GPUDirect RDMA where `cuMemAlloc`'s can.
    fn create(&self, placement: MemoryPlacement, size: usize) -> Result<u64> {
        let create = |for_rdma: bool| {
            let properties =
                Properties { rdma_capable: for_rdma.into(), ..self.properties(placement) };
            let mut memory = 0;
            // SAFETY: the call only writes through the reference.
            unsafe { self.api.cuMemCreate(&mut memory, size, &properties, 0) }.map(|()| memory)
        };
        let for_rdma = placement == Gpu && self.has_rdma;
        let created = create(for_rdma);
        if for_rdma && status(&created).is_some_and(is_refusal) { create(false) } else { created }
    }

    fn properties(&self, placement: MemoryPlacement) -> Properties {
        let location = if placement == Gpu { self.device } else { self.host };
        Properties { kind: ALLOCATION_PINNED, location, ..Properties::default() }
    }

    /// Huge pages that are already faulted in pin several times faster than `cuMemHostAlloc`.
    fn register_pages(&self, size: usize, in_bulk: bool) -> Result<Extent> {
        let start = pages::allocate(size)?;
        pages::keep_from_children(start, size);
        if in_bulk {
            // SAFETY: the pages are new.
            unsafe { pages::touch_in_parallel(start, size) };
        }
        // SAFETY: the pages are ours, and stay until they are unregistered.
        let register =
            || unsafe { self.api.cuMemHostRegister_v2(start, size, PORTABLE_AND_MAPPED) };
        // SAFETY: nobody has seen the pages.
        self.in_context(register).inspect_err(|_| unsafe { pages::free(start, size) })?;
        Ok(Extent { start, size, source: Source::Registered })
    }
}

impl Memory for CudaDriver {
    fn capacity(&self, placement: MemoryPlacement) -> Option<usize> {
        match placement {
            Gpu => Some(self.total_memory),
            Managed => {
                self.has_managed.then(|| self.total_memory.saturating_add(pages::physical_memory()))
            }
            Cpu | CpuPinned => HostDriver.capacity(placement),
        }
    }

    fn resident_capacity(&self, placement: MemoryPlacement) -> Option<usize> {
        match placement {
            Gpu => Some(self.total_memory),
            Managed => {
                self.has_managed.then(|| self.total_memory.saturating_add(cgroup::allowed_memory()))
            }
            Cpu | CpuPinned => HostDriver.resident_capacity(placement),
        }
    }

    fn may_allocate_instead(&self, placement: MemoryPlacement, code: i32) -> bool {
        // A pinned mapping draws on one NUMA node, and an allocation on any.
        is_refusal(code) || (placement == CpuPinned && code == DriverError::OUT_OF_MEMORY)
    }

    fn has_seams(&self, placement: MemoryPlacement) -> bool {
        placement == CpuPinned && self.maps_host
    }

    fn grant_peer_access(&self, device: u32) -> Result<()> {
        self.context.check()?;
        self.relaxed(|| self.peers.add(&self.context, (self.ordinal, self.device), device))
    }

    fn has_concurrent_managed_access(&self) -> bool {
        self.has_concurrent_managed
    }

    fn allocates_faster_in_bulk(&self, placement: MemoryPlacement) -> bool {
        placement == CpuPinned && self.registers_host
    }

    fn reserve_addresses(&self, placement: MemoryPlacement, size: usize) -> Option<usize> {
        match placement {
            Cpu => return HostDriver.reserve_addresses(placement, size),
            Gpu if self.maps_device => {}
            CpuPinned if self.maps_host => {}
            _ => return None,
        }
        let (mut granularity, mut start) = (0, 0);
        let properties = self.properties(placement);
        // SAFETY: the call only writes through the reference.
        unsafe { self.api.cuMemGetAllocationGranularity(&mut granularity, &properties, 0) }.ok()?;
        if !GRANULE.is_multiple_of(granularity) {
            return None;
        }
        // SAFETY: as above.
        let reserve = || unsafe { self.api.cuMemAddressReserve(&mut start, size, GRANULE, 0, 0) };
        self.in_context(reserve).ok().map(|()| start)
    }

    unsafe fn release_addresses(&self, placement: MemoryPlacement, start: usize, size: usize) {
        if placement == Cpu {
            // SAFETY: the caller's promise.
            return unsafe { HostDriver.release_addresses(placement, start, size) };
        }
        // SAFETY: the range came from `reserve_addresses`, and nothing is mapped in it.
        // Addresses belong to no context, and outlast a reset.
        _ = self.relaxed(|| unsafe { self.api.cuMemAddressFree(start, size) });
    }

    unsafe fn map(&self, placement: MemoryPlacement, start: usize, size: usize) -> Result<Extent> {
        if placement == Cpu {
            // SAFETY: the caller's promise.
            return unsafe { HostDriver.map(placement, start, size) };
        }
        let api = self.api;
        let owners = &[self.device, self.host][..if placement == Gpu { 1 } else { 2 }];
        // SAFETY: the range is reserved and unmapped. The mapping keeps the memory alive, so the
        // handle can go at once, and unmapping frees it.
        self.in_context(|| unsafe {
            let memory = self.create(placement, size)?;
            let mapped = api.cuMemMap(start, size, 0, memory, 0);
            _ = api.cuMemRelease(memory);
            mapped?;
            self.peers.admit(start, size, owners).inspect_err(|_| _ = api.cuMemUnmap(start, size))
        })?;
        Ok(Extent { start, size, source: Source::Mapped { unlocked: false } })
    }

    fn allocate(&self, placement: MemoryPlacement, size: usize, in_bulk: bool) -> Result<Extent> {
        if placement == Cpu {
            return HostDriver.allocate(placement, size, in_bulk);
        }
        if self.allocates_faster_in_bulk(placement) {
            match self.register_pages(size, in_bulk) {
                // Some systems let the driver pin only pages of its own.
                Err(Error::Driver(error)) if !error.is_permanent() => {}
                registered => return registered,
            }
        }
        let mut start = 0;
        // SAFETY: each call only writes through the reference.
        self.in_context(|| unsafe {
            match placement {
                Gpu => self.api.cuMemAlloc_v2(&mut start, size),
                Managed => self.api.cuMemAllocManaged(&mut start, size, ATTACH_GLOBAL),
                _ => self.api.cuMemHostAlloc(&mut start, size, PORTABLE_AND_MAPPED),
            }
        })?;
        Ok(Extent { start, size, source: Source::Allocated { unlocked: false } })
    }

    unsafe fn register(&self, start: usize, size: usize) -> Result<()> {
        if !self.registers_host {
            return Err(Error::InvalidArgument { reason: "this device cannot register memory" });
        }
        let register = |flags| {
            // SAFETY: the caller's promise.
            self.in_context(|| unsafe { self.api.cuMemHostRegister_v2(start, size, flags) })
        };
        // Read-only comes second, in case a page is shared with memory that someone downloads to.
        let registered = register(PORTABLE_AND_MAPPED);
        if self.registers_read_only && status(&registered).is_some_and(is_refusal) {
            return register(PORTABLE_AND_MAPPED | READ_ONLY);
        }
        registered
    }

    unsafe fn unregister(&self, start: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.in_context(|| unsafe { self.api.cuMemHostUnregister(start) })
    }

    unsafe fn free(&self, placement: MemoryPlacement, extent: &Extent) -> Result<()> {
        if placement == Cpu {
            // SAFETY: the caller's promise.
            return unsafe { HostDriver.free(placement, extent) };
        }
        let Extent { start, size, source } = *extent;
        if self.context.check().is_err() {
            // SAFETY: a reset has ended all work, and undone all but mappings and our own pages.
            unsafe {
                match source {
                    Source::Mapped { .. } => self.relaxed(|| self.peers.unmap(start, size))?,
                    Source::Registered => pages::free(start, size),
                    Source::Allocated { .. } => {}
                }
            }
            return Ok(());
        }
        // SAFETY: each call undoes the one that made the extent, which no work uses any more.
        self.in_context(|| unsafe {
            match (source, placement) {
                (Source::Mapped { .. }, _) => self.peers.unmap(start, size),
                (Source::Registered, _) => {
                    self.api.cuMemHostUnregister(start).map(|()| pages::free(start, size))
                }
                (_, CpuPinned) => self.api.cuMemFreeHost(start),
                _ => self.api.cuMemFree_v2(start),
            }
        })
    }
}
