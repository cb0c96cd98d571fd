//! The device side of a staged copy.

use crate::buffer::DeviceArray;
use crate::buffer::device::storage::{Storage, StorageMut};
use crate::buffer::operand::{AsOperand, Operand};
use crate::{Error, MemoryPool, Result};

/// Device memory that a [`Stager`](crate::Stager) can read: a [`DeviceArray`], or one of cudarc's
/// slices or views.
///
/// # Safety
/// The operand is valid device memory with elements of `T`, for the work that `copy` queues on its stream.
pub unsafe trait StagingSource<T> {
    /// Calls `copy` with the memory. `pool` is the stager's, for wrapping a stream.
    ///
    /// # Errors
    /// That of `copy`, or of wrapping the stream.
    fn with_source<E: From<Error>>(
        &self,
        pool: &MemoryPool,
        copy: impl FnOnce(Operand<'_>) -> Result<(), E>,
    ) -> Result<(), E>;
}

/// Device memory that a [`Stager`](crate::Stager) can write.
///
/// # Safety
/// As [`StagingSource`], and no other work uses the memory meanwhile.
pub unsafe trait StagingTarget<T> {
    /// As [`StagingSource::with_source`].
    ///
    /// # Errors
    /// The same.
    fn with_target<E: From<Error>>(
        &mut self,
        pool: &MemoryPool,
        copy: impl FnOnce(Operand<'_>) -> Result<(), E>,
    ) -> Result<(), E>;
}

// SAFETY: the array's stream orders its uses and its free.
unsafe impl<T, S: Storage> StagingSource<T> for DeviceArray<T, S> {
    fn with_source<E>(
        &self,
        _: &MemoryPool,
        copy: impl FnOnce(Operand<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        copy(self.as_operand())
    }
}

// SAFETY: as above, and it is borrowed mutably.
unsafe impl<T, S: StorageMut> StagingTarget<T> for DeviceArray<T, S> {
    fn with_target<E>(
        &mut self,
        _: &MemoryPool,
        copy: impl FnOnce(Operand<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        copy(self.as_operand())
    }
}
