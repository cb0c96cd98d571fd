//! cudarc's streams as ours.

use crate::{MemoryPool, Operand, Result, Stream};
use cudarc::driver::CudaStream;
use std::sync::Arc;

impl MemoryPool {
    /// Wraps a cudarc stream, and keeps it alive.
    ///
    /// # Errors
    /// [`Error::BadStream`](crate::Error::BadStream) for the per-thread stream, and for a stream
    /// outside the primary context of the pool's device.
    pub fn stream_from_cudarc(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        self.check_context(stream.context().cu_ctx().cast())?;
        // SAFETY: the `Arc` keeps the stream alive.
        unsafe { self.stream_from_owner(stream.cu_stream().cast(), stream.clone()) }
    }
}

/// A handle is not enough to identify a stream: every context's default stream has the same one.
pub fn is_own_stream(stream: &CudaStream, operand: &Operand<'_>) -> bool {
    operand.stream().has_handle(stream.cu_stream().cast())
        && operand.pool().check_context(stream.context().cu_ctx().cast()).is_ok()
}

/// As [`Stream::submit`], on one of cudarc's streams.
pub fn submit<T>(
    stream: &Arc<CudaStream>,
    operands: &[Operand<'_>],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Some(first) = operands.first() else { return work() };
    match operands.iter().find(|operand| is_own_stream(stream, operand)) {
        Some(operand) => operand.stream().submit(operands, |_| work()),
        None => first.pool().stream_from_cudarc(stream)?.submit(operands, |_| work()),
    }
}
