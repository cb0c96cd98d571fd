//! Our buffers in cudarc's own copies and library calls.

use super::guard::{keeping_context, wait_on_drop};
use super::streams::is_own_stream;
use crate::storage::{Storage, StorageMut};
use crate::{AsOperand, Backend, DeviceArray, MemoryPool, Operand, Result};
use crate::{PinnedPiece, PinnedVec};
use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, SyncOnDrop};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

/// Has the pool record an error that cudarc's traits have no way to return.
fn report_error<T>(pool: &MemoryPool, result: Result<T>) -> Option<T> {
    result.inspect_err(|error| error.report_to(&**pool.recorder())).ok()
}

/// How many of `len` elements cudarc may copy on `on`, and its guard. Without a wait it gets none.
fn offer<'a>(pool: &MemoryPool, len: usize, on: &'a CudaStream) -> (usize, SyncOnDrop<'a>) {
    if let Some(guard) = report_error(pool, wait_on_drop(on)) {
        return (len, guard);
    }
    on.context().record_err::<()>(Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_PERMITTED)));
    (0, SyncOnDrop::Sync(None))
}

macro_rules! host_slice {
    ($([$($generics:tt)*] $host:ty: $pool:expr;)*) => {$(
        /// cudarc only borrows the memory, so its copies wait for their stream before they return. A
        /// graph capture on that stream does not survive the wait. One on any other does, because the
        /// calling thread is put in CUDA's relaxed capture mode, where it stays.
        /// [`DeviceArray::upload`] and [`DeviceArray::download`] do not wait.
        impl<$($generics)*> HostSlice<T> for $host {
            fn len(&self) -> usize {
                self[..].len()
            }

            unsafe fn stream_synced_slice<'a>(&'a self, on: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
                let (len, guard) = offer($pool(self), self[..].len(), on);
                (&self[..len], guard)
            }

            unsafe fn stream_synced_mut_slice<'a>(
                &'a mut self,
                on: &'a CudaStream,
            ) -> (&'a mut [T], SyncOnDrop<'a>) {
                let (len, guard) = offer($pool(self), self[..].len(), on);
                (&mut self[..len], guard)
            }
        }
    )*};
}

fn pool_of<T>(vec: &PinnedVec<T>) -> &MemoryPool {
    vec.allocator().underlying_allocator().pool()
}

host_slice! {
    [T] PinnedVec<T>: pool_of;
    [T: Pod] PinnedPiece<T>: PinnedPiece::pool;
}

impl<T: Pod, S: Storage> DeviceSlice<T> for DeviceArray<T, S> {
    fn len(&self) -> usize {
        self.len()
    }

    /// The stream that the buffer's was adopted from, or else the default stream of its device.
    ///
    /// # Panics
    /// If that default stream is needed, and cudarc cannot open the device.
    fn stream(&self) -> &Arc<CudaStream> {
        self.stream().owner().unwrap_or_else(|| {
            let Backend::Cuda { device } = self.stream().backend() else {
                panic!("cudarc cannot use a buffer on the {}", self.stream().backend())
            };
            default_stream(device).expect("cudarc can open a device that the pool has open")
        })
    }
}

/// cudarc asks a buffer for its stream to learn its context. Like ours, this one is kept for good.
fn default_stream(device: u32) -> Result<&'static Arc<CudaStream>, DriverError> {
    static STREAMS: Mutex<BTreeMap<u32, &Arc<CudaStream>>> = Mutex::new(BTreeMap::new());
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(stream) = streams.get(&device) {
        return Ok(stream);
    }
    let stream = keeping_context(|| CudaContext::new(device as usize))?.default_stream();
    Ok(streams.entry(device).or_insert(Box::leak(Box::new(stream))))
}

/// Orders a use on `on` against the buffer's other uses and its free.
fn order_use<'a>(buffer: Operand<'_>, on: &'a CudaStream) -> Result<SyncOnDrop<'a>> {
    let is_ordered = is_own_stream(on, &buffer);
    if !is_ordered {
        buffer.stream().synchronize()?;
    }
    // SAFETY: the stream is borrowed.
    let is_captured = unsafe { buffer.record_capture(on.cu_stream().cast()) }?;
    if is_ordered || is_captured { Ok(SyncOnDrop::Sync(None)) } else { wait_on_drop(on) }
}

/// On the buffer's own stream, nothing waits. On any other the CPU waits, for the buffer's stream
/// before the use and for the other one after it, and the calling thread stays in CUDA's relaxed
/// capture mode. A graph that captures the use holds the buffer instead of that second wait.
///
/// If the use cannot be ordered, as on another stream while the buffer's is capturing, the pool
/// records why and the address is null.
impl<T: Pod, S: Storage> DevicePtr<T> for DeviceArray<T, S> {
    fn device_ptr<'a>(&'a self, on: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let operand = self.as_operand();
        match report_error(operand.pool(), order_use(operand, on)) {
            Some(guard) => (operand.device_address(), guard),
            None => (0, SyncOnDrop::Sync(None)),
        }
    }
}

/// Ordered as [`DevicePtr`] is.
impl<T: Pod, S: StorageMut> DevicePtrMut<T> for DeviceArray<T, S> {
    fn device_ptr_mut<'a>(&'a mut self, on: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.device_ptr(on)
    }
}
