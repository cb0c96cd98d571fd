//! The CUDA back end, on the primary context that cust, cudarc and the CUDA runtime share.

mod api;
mod context;
mod kernels;
mod memory;
mod peers;
mod streams;

use super::Driver;
use crate::{Backend, DriverError, Error, Result};
use api::{Api, Location, status};
use context::Context;
use kernels::Kernels;
use peers::Peers;
use std::ffi::c_int;

const STUB_LIBRARY: c_int = 34;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const NO_SUCH_DEVICE: &str = "the driver has no such device";

const UNIFIED_ADDRESSING: c_int = 41;
const MANAGED_MEMORY: c_int = 83;
const CONCURRENT_MANAGED_ACCESS: c_int = 89;
const REGISTERED_KEEPS_ADDRESS: c_int = 91;
const HOST_REGISTER: c_int = 99;
const DEVICE_MAPPING: c_int = 102;
const RDMA_WITH_MAPPING: c_int = 110;
const READ_ONLY_REGISTER: c_int = 113;
const HOST_NUMA_ID: c_int = 134;
const HOST_NUMA_MAPPING: c_int = 141;

const LOCATION_DEVICE: c_int = 1;
const LOCATION_HOST_NUMA: c_int = 3;
const CAPTURE_MODE_RELAXED: c_int = 2;

pub struct CudaDriver {
    api: &'static Api,
    ordinal: u32,
    context: Context,
    device: Location,
    /// The host memory nearest the device.
    host: Location,
    peers: Peers,
    kernels: Kernels,
    total_memory: usize,
    maps_device: bool,
    maps_host: bool,
    registers_host: bool,
    registers_read_only: bool,
    has_rdma: bool,
    has_managed: bool,
    has_concurrent_managed: bool,
}

impl CudaDriver {
    pub fn open(ordinal: u32) -> Result<Self> {
        let absent = |reason| Error::NoDevice { device: ordinal, reason };
        let api = Api::get()?.ok_or(absent("no CUDA driver is installed"))?;
        let mut device = 0;
        // SAFETY: both calls only write through the reference.
        let found = unsafe {
            api.cuInit(0).and_then(|()| api.cuDeviceGet(&mut device, ordinal.cast_signed()))
        };
        match status(&found) {
            Some(STUB_LIBRARY) => return Err(absent("the CUDA library is a link stub")),
            Some(NO_DEVICE | INVALID_DEVICE) => {
                return Err(absent(NO_SUCH_DEVICE));
            }
            _ => found?,
        }
        // An older driver rejects attributes that it does not know, which means "no".
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the call only writes through the reference.
            _ = unsafe { api.cuDeviceGetAttribute(&mut value, attribute, device) };
            value
        };
        let has = |feature| attribute(feature) != 0;
        let mut total_memory = 0;
        // SAFETY: the call only writes through the reference.
        unsafe { api.cuDeviceTotalMem_v2(&mut total_memory, device) }?;
        let context = Context::retain(api, device)?;
        if !has(UNIFIED_ADDRESSING) {
            return Err(Error::InvalidArgument { reason: "the device lacks unified addressing" });
        }
        Ok(Self {
            api,
            ordinal,
            kernels: Kernels::new(api, context.identity()),
            context,
            device: Location { kind: LOCATION_DEVICE, id: device },
            host: Location { kind: LOCATION_HOST_NUMA, id: attribute(HOST_NUMA_ID).max(0) },
            peers: Peers::new(api),
            total_memory,
            maps_device: has(DEVICE_MAPPING),
            maps_host: has(HOST_NUMA_MAPPING),
            registers_host: has(HOST_REGISTER) && has(REGISTERED_KEEPS_ADDRESS),
            registers_read_only: has(READ_ONLY_REGISTER),
            has_rdma: has(RDMA_WITH_MAPPING),
            has_managed: has(MANAGED_MEMORY),
            has_concurrent_managed: has(CONCURRENT_MANAGED_ACCESS),
        })
    }

    /// Runs `call` with our context current, and leaves the thread's context as it was.
    #[inline(never)]
    fn in_context<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.context.enter(|| self.relaxed(call))
    }

    /// Runs `call` in the mode where queries and allocations leave captures intact.
    #[inline]
    fn relaxed<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps a thread-local setting with `mode`.
        unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        let result = call();
        // SAFETY: as above; it puts the old setting back.
        _ = unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut mode) };
        result
    }
}

impl Driver for CudaDriver {
    fn backend(&self) -> Backend {
        Backend::Cuda { device: self.ordinal }
    }

    fn identity(&self) -> u64 {
        self.context.identity()
    }

    fn cuda_context(&self) -> usize {
        self.context.handle()
    }

    fn check_not_reset(&self) -> Result<()> {
        self.context.check()
    }

    fn is_in_callback(&self) -> bool {
        // SAFETY: the call only writes through the reference.
        let asked = unsafe { self.api.cuDeviceGet(&mut 0, self.ordinal.cast_signed()) };
        status(&asked) == Some(DriverError::NOT_PERMITTED)
    }
}
