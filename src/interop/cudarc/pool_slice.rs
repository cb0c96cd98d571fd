//! `CudaSlice`s whose memory is the pool's.

use super::slice_block::{OFFSET, SliceBlock};
use crate::{DeviceAdaptor, DeviceBuffer, Error, MemoryPool, Result};
use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, DriverError,
};
use cudarc::driver::{HostSlice, LaunchArgs, PushKernelArg, SyncOnDrop, ValidAsZeroBits, sys};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// Allocates for a cudarc program. Its methods are those of `CudaStream` that allocate, so a port
/// changes only what they are called on.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let stream = cudarc::driver::CudaContext::new(0)?.default_stream();
/// let allocator = streamalloc::MemoryPool::new()?.cudarc_allocator(&stream)?;
/// let values = allocator.clone_htod(&[1.0_f32, 2.0])?; // It was `stream.clone_htod`.
/// assert_eq!(stream.clone_dtoh(&values)?, [1.0, 2.0]);
/// # Ok(()) }
/// ```
///
/// # Errors
/// They are cudarc's, so that callers need no change. The pool's recorder gets the full cause.
#[derive(Clone, Debug)]
pub struct CudarcAllocator {
    adaptor: DeviceAdaptor,
    stream: Arc<CudaStream>,
}

/// A `CudaSlice` in the pool's memory, from a [`CudarcAllocator`]. It dereferences to one, and cudarc's
/// copies, launches and libraries take it as one. cudarc orders its uses on several streams.
///
/// Two of them may swap their `CudaSlice`s. One that is dropped outside any `PoolSlice` never returns
/// its memory to the pool.
pub struct PoolSlice<T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    block: Arc<SliceBlock>,
}

impl MemoryPool {
    /// An allocator of slices on `stream`.
    ///
    /// # Errors
    /// As [`stream_from_cudarc`](Self::stream_from_cudarc).
    pub fn cudarc_allocator(&self, stream: &Arc<CudaStream>) -> Result<CudarcAllocator> {
        let adaptor = DeviceAdaptor::new(self.device(), self.stream_from_cudarc(stream)?);
        Ok(CudarcAllocator { adaptor, stream: stream.clone() })
    }
}

fn as_cudarc(error: Error) -> DriverError {
    DriverError(match error {
        _ if error.is_out_of_memory() => sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        Error::TooLarge { .. } => sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        Error::Driver(_) => sys::CUresult::CUDA_ERROR_UNKNOWN,
        _ => sys::CUresult::CUDA_ERROR_NOT_PERMITTED,
    })
}

/// Whether `elements` are surely in ordinary host memory, of which the driver knows nothing.
fn is_pageable<T>(elements: &[T]) -> bool {
    let (mut attribute, mut kind) =
        (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0_u32);
    let (mut output, address) = ((&raw mut kind).cast(), elements.as_ptr().addr() as u64);
    // SAFETY: the result is an integer, and stays 0 for an address that the driver does not know.
    unsafe { sys::cuPointerGetAttributes(1, &mut attribute, &mut output, address) }.result().is_ok()
        && kind == 0
}

impl CudarcAllocator {
    /// `len` elements that have not been written.
    ///
    /// # Errors
    /// See [`CudarcAllocator`].
    ///
    /// # Safety
    /// Each is written before it is read.
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<PoolSlice<T>, DriverError> {
        const { assert!(align_of::<T>() <= OFFSET) };
        self.stream.context().bind_to_thread()?;
        let size = len.saturating_mul(size_of::<T>()).saturating_add(OFFSET);
        // SAFETY: the caller's promise.
        let buffer = unsafe { DeviceBuffer::uninit_in(size, self.adaptor.clone()) };
        let block = SliceBlock::new(buffer.map_err(as_cudarc)?);
        // SAFETY: the block has room, and outlives the slice.
        let slice = unsafe { self.stream.upgrade_device_ptr(block.slice_address(), len) };
        Ok(PoolSlice { slice: ManuallyDrop::new(slice), block })
    }

    /// `len` elements whose bytes are all zero.
    ///
    /// # Errors
    /// See [`CudarcAllocator`].
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<PoolSlice<T>, DriverError> {
        // SAFETY: it is written next.
        let mut slice = unsafe { self.alloc(len) }?;
        self.stream.memset_zeros(&mut slice).map(|()| slice)
    }

    /// A copy of host memory. Unlike cudarc's own, it is safe on a slice of pinned memory too.
    ///
    /// # Errors
    /// See [`CudarcAllocator`].
    pub fn clone_htod<T: DeviceRepr>(
        &self,
        source: &(impl HostSlice<T> + ?Sized),
    ) -> Result<PoolSlice<T>, DriverError> {
        // SAFETY: the slice is written next. The source is used only on this stream, under its guard.
        let (mut slice, (elements, guard)) =
            unsafe { (self.alloc(source.len())?, source.stream_synced_slice(&self.stream)) };
        let is_unguarded = matches!(guard, SyncOnDrop::Sync(None));
        let _wait = (is_unguarded && !is_pageable(elements))
            .then(|| super::guard::wait_on_drop(&self.stream));
        let _wait = _wait.transpose().map_err(as_cudarc)?;
        self.stream.memcpy_htod(elements, &mut slice).map(|()| slice)
    }

    /// A copy of device memory.
    ///
    /// # Errors
    /// See [`CudarcAllocator`].
    pub fn clone_dtod<T: DeviceRepr>(
        &self,
        source: &impl DevicePtr<T>,
    ) -> Result<PoolSlice<T>, DriverError> {
        // SAFETY: it is written next.
        let mut slice = unsafe { self.alloc(source.len()) }?;
        self.stream.memcpy_dtod(source, &mut slice).map(|()| slice)
    }
}

impl<T: DeviceRepr> PoolSlice<T> {
    /// A copy, in the same pool.
    ///
    /// # Errors
    /// See [`CudarcAllocator`].
    pub fn try_clone(&self) -> Result<Self, DriverError> {
        let adaptor = self.block.buffer().allocator().clone();
        let stream = adaptor.stream().owner::<Arc<CudaStream>>().expect("it is cudarc's").clone();
        CudarcAllocator { adaptor, stream }.clone_dtod(self)
    }
}

impl<T: DeviceRepr> Clone for PoolSlice<T> {
    /// # Panics
    /// Where [`try_clone`](Self::try_clone) fails, as `CudaSlice` does.
    fn clone(&self) -> Self {
        self.try_clone().unwrap_or_else(|error| panic!("cannot clone a device slice: {error}"))
    }
}

impl<T> Drop for PoolSlice<T> {
    fn drop(&mut self) {
        if self.block.is_forked() {
            return;
        }
        // SAFETY: the field is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        let (stream, len) = (slice.stream().clone(), slice.len());
        // Leaking makes the slice's stream wait for its uses on others.
        let address = slice.leak();
        if !self.block.release_slice(address) {
            // SAFETY: it was an ordinary slice that had been swapped in.
            drop(unsafe { stream.upgrade_device_ptr::<T>(address, len) });
        }
    }
}

impl<T> Deref for PoolSlice<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        self.block.record_borrow(self.slice.stream());
        &self.slice
    }
}

impl<T> DerefMut for PoolSlice<T> {
    fn deref_mut(&mut self) -> &mut CudaSlice<T> {
        self.block.record_borrow(self.slice.stream());
        self.block.mark_swappable();
        &mut self.slice
    }
}

impl<T> DeviceSlice<T> for PoolSlice<T> {
    fn len(&self) -> usize {
        self.slice.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }
}

impl<T> DevicePtr<T> for PoolSlice<T> {
    fn device_ptr<'a>(&'a self, on: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.block.record_capture(on);
        self.slice.device_ptr(on)
    }
}

impl<T> DevicePtrMut<T> for PoolSlice<T> {
    fn device_ptr_mut<'a>(&'a mut self, on: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.block.record_capture(on);
        self.slice.device_ptr_mut(on)
    }
}

// SAFETY: cudarc's own implementation takes the slice.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b PoolSlice<T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b PoolSlice<T>) -> &mut Self {
        slice.block.record_capture(slice.slice.stream());
        self.arg(&*slice.slice)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut PoolSlice<T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b mut PoolSlice<T>) -> &mut Self {
        slice.block.record_capture(slice.slice.stream());
        self.arg(&mut *slice.slice)
    }
}

impl<T> fmt::Debug for PoolSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PoolSlice({} in {:?})", self.slice.len(), self.block.buffer())
    }
}
