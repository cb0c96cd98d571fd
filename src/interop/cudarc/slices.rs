//! Our buffers as cudarc's slices, and cudarc's slices in a stager.

use super::PoolSlice;
use super::guard::failure;
use super::streams::submit;
use crate::storage::{Storage, StorageMut};
use crate::{
    AsOperand, DeviceArray, Error, MemoryPool, Operand, Result, StagingSource, StagingTarget,
};
use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};
use std::mem::DropGuard;
use std::sync::Arc;
use std::time::Instant;

fn with_slice<T, R>(
    buffer: Operand<'_>,
    len: usize,
    on: &Arc<CudaStream>,
    action: impl FnOnce(&mut CudaSlice<T>) -> R,
) -> Result<R> {
    // A submission locks the streams, so user code runs between two of them.
    submit(on, &[buffer], || on.context().bind_to_thread().map_err(failure("cuCtxSetCurrent")))?;
    let (start, mut ordered) = (Instant::now(), Ok(()));
    // SAFETY: the buffer has these elements, and is borrowed for as long as the slice lives.
    let slice = unsafe { on.upgrade_device_ptr::<T>(buffer.device_address(), len) };
    let mut slice = DropGuard::new(slice, |slice| {
        // cudarc must not free it. Leaking makes its stream wait for its uses on others.
        slice.leak();
        buffer.record_captured_copies(len * size_of::<T>(), start);
        ordered = submit(on, &[buffer], || Ok(())).inspect_err(|_| _ = on.synchronize());
    });
    // This marks a write, so that cudarc orders a use on any other stream after the work so far.
    drop(slice.device_ptr_mut(on));
    let result = action(&mut slice);
    drop(slice);
    ordered.map(|()| result)
}

impl<T: Pod, S: Storage> DeviceArray<T, S> {
    /// Lends the elements as a `CudaSlice` of the stream `on`, for code that wants one, or a view of
    /// one. Nothing is copied, and the work that `action` queues is ordered with this buffer's stream.
    ///
    /// # Errors
    /// As [`Launch::launch`](crate::Launch::launch).
    pub fn with_cudarc_slice<R>(
        &self,
        on: &Arc<CudaStream>,
        action: impl FnOnce(&CudaSlice<T>) -> R,
    ) -> Result<R> {
        with_slice(self.as_operand(), self.len(), on, |slice| action(slice))
    }
}

impl<T: Pod, S: StorageMut> DeviceArray<T, S> {
    /// As [`with_cudarc_slice`](Self::with_cudarc_slice), to write. For code that wants a
    /// `&mut CudaSlice`, allocate a [`PoolSlice`].
    ///
    /// # Errors
    /// The same.
    pub fn with_cudarc_view_mut<R>(
        &mut self,
        on: &Arc<CudaStream>,
        action: impl FnOnce(&mut CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        with_slice(self.as_operand(), self.len(), on, |slice| action(&mut slice.as_view_mut()))
    }
}

macro_rules! staged {
    (read: $($source:ty),*; write: $($target:ty),*) => {
        $(
            // SAFETY: `device_ptr` orders the elements with their own stream until its guard drops.
            unsafe impl<T> StagingSource<T> for $source {
                fn with_source<E: From<Error>>(
                    &self,
                    pool: &MemoryPool,
                    copy: impl FnOnce(Operand<'_>) -> Result<(), E>,
                ) -> Result<(), E> {
                    let on = DeviceSlice::stream(self);
                    let (address, _guard) = self.device_ptr(on);
                    copy(Operand::from_raw(address, self.len(), pool, &pool.stream_from_cudarc(on)?))
                }
            }
        )*
        $(
            // SAFETY: as above, for `device_ptr_mut`.
            unsafe impl<T> StagingTarget<T> for $target {
                fn with_target<E: From<Error>>(
                    &mut self,
                    pool: &MemoryPool,
                    copy: impl FnOnce(Operand<'_>) -> Result<(), E>,
                ) -> Result<(), E> {
                    let (on, len) = (DeviceSlice::stream(self).clone(), self.len());
                    let (address, _guard) = self.device_ptr_mut(&on);
                    copy(Operand::from_raw(address, len, pool, &pool.stream_from_cudarc(&on)?))
                }
            }
        )*
    };
}

staged! {
    read: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>, PoolSlice<T>;
    write: CudaSlice<T>, CudaViewMut<'_, T>, PoolSlice<T>
}
