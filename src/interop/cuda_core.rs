//! NVIDIA's cuda-core: its streams, and our buffers as its allocations.

use crate::{AsOperand, DeviceBuffer, MemoryPool, Result, Stream, TransferError};
use bytemuck::Pod;
use cuda_core::{Context, DeviceAllocation};
use std::sync::Arc;

/// A [`DeviceBuffer`] on loan to cuda-core, which keeps it for as long as its own work needs it.
/// `RawDeviceBuffer::foreign` takes it.
#[derive(Debug)]
pub struct CudaCoreAllocation<T> {
    buffer: DeviceBuffer<T>,
    context: Arc<Context>,
}

impl MemoryPool {
    /// Wraps a cuda-core stream, and keeps it alive.
    ///
    /// # Errors
    /// [`Error::BadStream`](crate::Error::BadStream) for a stream outside the primary context of the pool's device.
    pub fn stream_from_cuda_core(&self, stream: &Arc<cuda_core::Stream>) -> Result<Stream> {
        self.check_context(stream.context().cu_ctx().cast())?;
        // SAFETY: the `Arc` keeps the stream alive.
        unsafe { self.stream_from_owner(stream.cu_stream().cast(), stream.clone()) }
    }
}

impl<T: Pod + Send + Sync> CudaCoreAllocation<T> {
    /// Lends `buffer`. It first waits for the buffer's stream, since cuda-core may use it on any other.
    ///
    /// # Errors
    /// As [`Stream::synchronize`], or [`Error::BadStream`](crate::Error::BadStream) for another context. The error holds `buffer`.
    #[allow(clippy::result_large_err, reason = "the error hands the buffer back")]
    pub fn new(
        buffer: DeviceBuffer<T>,
        context: &Arc<Context>,
    ) -> Result<Arc<Self>, TransferError<DeviceBuffer<T>>> {
        let checked = buffer.as_operand().pool().check_context(context.cu_ctx().cast());
        match checked.and_then(|()| buffer.stream().synchronize()) {
            Ok(()) => Ok(Arc::new(Self { buffer, context: context.clone() })),
            Err(error) => Err(TransferError { error, buffer }),
        }
    }

    /// The buffer, to read. Its work is ordered with cuda-core's only if that is on the same stream.
    pub fn buffer(&self) -> &DeviceBuffer<T> {
        &self.buffer
    }
}

// SAFETY: a buffer that is shared cannot grow, move or be freed, and it is in this context.
unsafe impl<T: Pod + Send + Sync> DeviceAllocation for CudaCoreAllocation<T> {
    fn device_ptr(&self) -> u64 {
        self.buffer.device_address()
    }

    fn len_bytes(&self) -> usize {
        self.buffer.len() * size_of::<T>()
    }

    fn context(&self) -> Arc<Context> {
        self.context.clone()
    }
}
