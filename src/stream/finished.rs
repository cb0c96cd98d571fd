//! Awaiting a stream's work.

use super::state::StreamState;
use super::sync_point::SyncPoint;
use crate::Result;
use crate::sync::Arc;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

/// The end of the work that was queued on a stream when [`Stream::finished`](crate::Stream::finished)
/// was called. Await it on any executor. Dropping it cancels nothing.
#[must_use = "it does nothing unless it is awaited or polled"]
pub struct Finished(Result<SyncPoint>);

impl Finished {
    pub(super) fn new(stream: &Arc<StreamState>) -> Self {
        Self(SyncPoint::record(stream))
    }

    /// Whether the work has finished. It does not wait.
    ///
    /// # Errors
    /// As [`Stream::synchronize`](crate::Stream::synchronize).
    pub fn is_finished(&self) -> Result<bool> {
        self.0.as_ref().map_err(|&error| error)?.query()
    }
}

impl Future for Finished {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.as_mut().map_err(|&mut error| error)?.poll(context)
    }
}

impl fmt::Debug for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Finished").field(&self.0.as_ref().map(|point| point.stream().id())).finish()
    }
}
