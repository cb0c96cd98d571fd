//! A position in a stream's work, or in the whole device's, and how to wait for it.

use super::epochs::Epoch;
use super::fencing::{Effort, advance, request_fence};
use super::state::StreamState;
use super::submission::{Submission, WorkKind};
use crate::sync::{Arc, Backoff, Deadline, Ordering::Relaxed, WaitId, scale_interval};
use crate::{Error, Result};
use std::ops::Range;
use std::task::{Context, Poll};
use std::time::Duration;

/// How long a task polls before it yields. Being woken takes longer than a small copy does.
const TASK_SPIN: Duration = Duration::from_micros(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(1);

const CAPTURING: Error = Error::Capturing { action: "wait for its work" };

pub struct SyncPoint {
    stream: Arc<StreamState>,
    /// It is reached once a fence that ends a later epoch has finished.
    stamp: Epoch,
    /// Set once the poller has a task to wake for it.
    wait_id: Option<WaitId>,
}

impl SyncPoint {
    /// After the work queued so far. Its fence is recorded when it is first polled, if not before.
    pub fn deferred(stream: &Arc<StreamState>) -> Self {
        Self::at(stream, stream.epochs().current())
    }

    /// After the work queued so far, with its fence recorded now.
    pub fn record(stream: &Arc<StreamState>) -> Result<Self> {
        let point = Self::deferred(stream);
        point.record_fence().map(|()| point)
    }

    /// After the work of this `kind` that has just been queued.
    #[inline]
    pub fn after_work(submission: &mut Submission<'_>, kind: WorkKind) -> Self {
        Self::at(submission.stream(), submission.stamp_work(kind))
    }

    fn at(stream: &Arc<StreamState>, stamp: Epoch) -> Self {
        Self { stream: stream.clone(), stamp, wait_id: None }
    }

    pub fn stream(&self) -> &Arc<StreamState> {
        &self.stream
    }

    pub fn stamp(&self) -> Epoch {
        self.stamp
    }

    /// Whether it is known to be reached. It makes no driver call.
    pub fn is_reached(&self) -> bool {
        self.stream.epochs().finished() > self.stamp
    }

    fn has_fence(&self) -> bool {
        self.stream.epochs().fenced() > self.stamp
    }

    /// Records its fence, unless it has one. That blocks while the stream's queue is full.
    pub fn record_fence(&self) -> Result<()> {
        self.stream.process().check()?;
        if self.has_fence() {
            return Ok(());
        }
        let mut submission = Submission::lock(&self.stream);
        // A capture that began meanwhile has recorded it.
        let result = if self.has_fence() { Ok(true) } else { submission.record_fence(true) };
        drop(submission);
        self.spread_error(result)?.then_some(()).ok_or(CAPTURING)
    }

    /// Tells the pools of a lost device. Their waiters would otherwise keep sleeping.
    fn spread_error<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error) = result
            && error.is_permanent()
        {
            self.stream.for_each_client(|client| client.lose_device(error));
        }
        result
    }

    /// Whether it has been reached. It records a missing fence, unless the stream is locked.
    pub fn query(&self) -> Result<bool> {
        self.stream.process().check()?;
        if !self.is_reached() {
            // The work of a new fence may be long over, and the first query should say so.
            let effort = if self.has_fence() { Effort::Poll } else { Effort::Settle };
            let has_advanced = self.spread_error(advance(&self.stream, effort, true))?;
            if has_advanced && !self.has_fence() {
                return Err(CAPTURING);
            }
        }
        Ok(self.is_reached())
    }

    /// As `query`, for the poller: the blocking pool records a missing fence.
    pub fn query_without_blocking(&self) -> Result<bool> {
        if !self.has_fence() {
            self.stream.lost.get().map_or(Ok(()), |&error| Err(error))?;
            request_fence(&self.stream, true);
        }
        self.spread_error(advance(&self.stream, Effort::Poll, false)).map(|_| self.is_reached())
    }

    /// Blocks until it is reached. It does not sleep while the elapsed time is in `spin_window`.
    pub fn wait(&self, spin_window: Range<Duration>) -> Result<()> {
        let mut result = self.record_fence().map(|()| false);
        Backoff::precise(Deadline::never(), spin_window).wait_until(|| {
            result = result.and_then(|_| self.query());
            result != Ok(false)
        });
        result.map(drop)
    }

    /// Delays later work on `waiter` until it is reached. Its fence has been recorded.
    pub fn enqueue_wait(&self, waiter: &mut Submission<'_>) -> Result<()> {
        let (driver, handle) = (waiter.driver(), waiter.get_handle(WorkKind::Internal));
        let result = self
            .stream
            .timeline()
            .with_event(self.stamp, |event| driver.enqueue_wait(handle, event));
        let lost = Error::BadStream { reason: "the driver lost the event of its earlier work" };
        result.unwrap_or_else(|| self.is_reached().then_some(()).ok_or(lost))
    }

    /// As a future's `poll`.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.query()? || (self.wait_id.is_none() && self.spin()?) {
            return Poll::Ready(Ok(()));
        }
        let (point, waker) = (Self::at(&self.stream, self.stamp), context.waker().clone());
        let poll = move |age| {
            (point.query_without_blocking() == Ok(false))
                .then(|| scale_interval(age, MAX_POLL_INTERVAL))
        };
        self.stream.context().poller().add_wait(&mut self.wait_id, poll, || waker.wake())?;
        Poll::Pending
    }

    /// Queries for up to [`TASK_SPIN`]. After two failures in a row, only one wait in 16 tries again.
    fn spin(&self) -> Result<bool> {
        let (failure_count, mut is_reached) = (self.stream.failed_spin_count.load(Relaxed), false);
        if !cfg!(loom) && (failure_count < 2 || failure_count.is_multiple_of(16)) {
            let deadline = Deadline::after(TASK_SPIN);
            while !is_reached && deadline.remaining().is_some() {
                is_reached = self.query()?;
            }
        }
        self.stream
            .failed_spin_count
            .store(if is_reached { 0 } else { failure_count.wrapping_add(1) }, Relaxed);
        Ok(is_reached)
    }
}

impl Drop for SyncPoint {
    #[inline]
    fn drop(&mut self) {
        if let Some(id) = self.wait_id.filter(|_| self.stream.process().is_current()) {
            self.stream.context().poller().cancel_wait(id);
        }
    }
}
