//! The CUDA driver's functions, loaded at run time so that building needs no toolkit.

use crate::sync::OnceBox;
use crate::{DriverError, Error, Result};
use libloading::Library;
use std::error::Error as _;
use std::ffi::{c_char, c_int, c_uint, c_void};

/// A context, stream, event, graph or user object: all are opaque pointers.
pub type Handle = usize;
/// `CUdeviceptr`. CUDA supports 64-bit processes only.
pub type Address = usize;

/// The words of a `CUDA_MEMCPY3D`, or of the smaller `CUDA_MEMSET_NODE_PARAMS`.
pub type NodeParameters = [usize; 25];

/// `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

/// `CUmemAllocationProp`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Properties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: Location,
    pub win32_metadata: usize,
    pub compression: u8,
    pub rdma_capable: u8,
    pub other_flags: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: c_int,
}

/// `CUmemcpyAttributes`.
#[derive(Default)]
#[repr(C)]
pub struct CopyAttributes {
    pub source_order: c_int,
    pub hints: [Location; 2],
    pub flags: c_uint,
}

/// Declares each function once, as a method that turns a status or a missing symbol into an error.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $($name: Option<unsafe extern "system" fn($($type),*) -> c_int>,)*
            _library: Library,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            fn bind(library: Library) -> Self {
                Self {
                    // SAFETY: the type is the one that cuda.h declares for this symbol.
                    $($name: unsafe { library.get(stringify!($name)) }.ok().map(|f| *f),)*
                    _library: library,
                }
            }

            $(#[inline]
            pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                let call = stringify!($name);
                let Some(function) = self.$name else {
                    return Err(Error::MissingSymbol { symbol: call });
                };
                // SAFETY: the caller meets the function's contract in cuda.h.
                match unsafe { function($($argument),*) } {
                    0 => Ok(()),
                    code => Err(DriverError { call, code }.into()),
                }
            })*
        }
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDeviceGet(device: &mut c_int, ordinal: c_int);
    cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int);
    cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int);
    cuDeviceCanAccessPeer(can: &mut c_int, device: c_int, owner: c_int);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: &mut Handle);
    cuCtxGetCurrent(context: &mut Handle);
    cuCtxGetId(context: Handle, id: &mut u64);
    cuCtxGetDevice(device: &mut c_int);
    cuCtxEnablePeerAccess(owner: Handle, flags: c_uint);
    cuCtxSynchronize();
    cuCtxRecordEvent(context: Handle, event: Handle);
    cuThreadExchangeStreamCaptureMode(mode: &mut c_int);

    cuMemAlloc_v2(start: &mut Address, size: usize);
    cuMemAllocManaged(start: &mut Address, size: usize, flags: c_uint);
    cuMemFree_v2(start: Address);
    cuMemHostAlloc(start: &mut Address, size: usize, flags: c_uint);
    cuMemFreeHost(start: Address);
    cuMemHostRegister_v2(start: Address, size: usize, flags: c_uint);
    cuMemHostUnregister(start: Address);
    cuMemGetAllocationGranularity(size: &mut usize, properties: &Properties, option: c_int);
    cuMemAddressReserve(start: &mut Address, size: usize, align: usize, hint: Address, flags: u64);
    cuMemAddressFree(start: Address, size: usize);
    cuMemCreate(memory: &mut u64, size: usize, properties: &Properties, flags: u64);
    cuMemRelease(memory: u64);
    cuMemMap(start: Address, size: usize, offset: usize, memory: u64, flags: u64);
    cuMemSetAccess(start: Address, size: usize, access: *const Access, count: usize);
    cuMemUnmap(start: Address, size: usize);
    cuMemcpyHtoDAsync_v2(to: Address, from: Address, size: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: Address, from: Address, size: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: Address, from: Address, size: usize, stream: Handle);
    cuMemcpyBatchAsync_v2(
        to: *const Address, from: *const Address, sizes: *const usize, count: usize,
        attributes: &CopyAttributes, first_with_each: &usize, attribute_count: usize, stream: Handle
    );
    cuPointerGetAttributes(count: c_uint, names: &c_int, values: &*mut c_uint, address: Address);
    cuMemsetD8Async(start: Address, value: u8, size: usize, stream: Handle);

    cuStreamCreate(stream: &mut Handle, flags: c_uint);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamGetCtx(stream: Handle, context: &mut Handle);
    cuStreamGetId(stream: Handle, id: &mut u64);
    cuStreamGetGreenCtx(stream: Handle, green: &mut Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuStreamIsCapturing(stream: Handle, status: &mut c_int);
    cuStreamGetCaptureInfo_v2(
        stream: Handle, status: &mut c_int, id: &mut u64, graph: &mut Handle,
        dependencies: *mut c_void, count: *mut usize
    );
    cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphExecDestroy(executable: Handle);
    cuGraphDestroy(graph: Handle);
    cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: &mut usize);
    cuGraphNodeGetType(node: Handle, kind: &mut c_int);
    cuGraphMemcpyNodeGetParams(node: Handle, parameters: &mut NodeParameters);
    cuGraphMemsetNodeGetParams(node: Handle, parameters: &mut NodeParameters);
    cuUserObjectCreate(
        object: &mut Handle, data: *mut c_void, destroy: unsafe extern "system" fn(*mut c_void),
        references: c_uint, flags: c_uint
    );
    cuGraphRetainUserObject(graph: Handle, object: Handle, references: c_uint, flags: c_uint);

    cuEventCreate(event: &mut Handle, flags: c_uint);
    cuEventDestroy_v2(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);

    cuModuleLoadData(module: &mut Handle, image: *const c_void);
    cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: Handle,
        arguments: *const *const c_void, extra: *mut c_void
    );
}

impl Api {
    pub fn has_batch_copy(&self) -> bool {
        self.cuMemcpyBatchAsync_v2.is_some()
    }

    /// None where no driver is installed. It is never unloaded: its threads outlive our pools.
    pub fn get() -> Result<Option<&'static Self>> {
        static API: OnceBox<Result<Api, String>> = OnceBox::new();
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let cause = |error: libloading::Error| error.source().unwrap_or(&error).to_string();
        // SAFETY: the CUDA driver's initialisers are safe to run.
        let load = || unsafe { Library::new(name) }.map(Self::bind).map_err(cause);
        match API.get_or_init(|| Box::new(load())) {
            Ok(api) => Ok(Some(api)),
            // glibc gives the bare name only if it found no such file: else its path, or the name
            // of what it depends on.
            Err(reason)
                if cfg!(all(target_os = "linux", target_env = "gnu"))
                    && !reason.starts_with(name) =>
            {
                Err(Error::UnloadableDriver { reason })
            }
            Err(_) => Ok(None),
        }
    }
}

/// The `CUresult` of a failed call.
pub fn status<T>(result: &Result<T>) -> Option<c_int> {
    match result {
        Err(Error::Driver(error)) => Some(error.code),
        _ => None,
    }
}
