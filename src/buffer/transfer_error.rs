//! An error that hands a buffer back.

use crate::Error;
use std::fmt;

/// A failure, with what the call had taken by value. `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct TransferError<B> {
    /// Why the call failed.
    pub error: Error,
    /// The untouched buffer if no work was queued, or else the [`Transfer`](crate::Transfer) that owns it.
    pub buffer: B,
}

impl<B> From<TransferError<B>> for Error {
    fn from(failure: TransferError<B>) -> Self {
        failure.error
    }
}

/// Leaves out the buffer, which may be huge.
impl<B> fmt::Debug for TransferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferError").field("error", &self.error).finish_non_exhaustive()
    }
}
