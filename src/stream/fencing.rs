//! Recording and polling a stream's fences on behalf of its frees.

use super::capture::Capture;
use super::state::{FenceRequest, StreamState};
use super::submission::Submission;
use crate::Result;
use crate::driver::CaptureStatus;
use crate::sync::{Arc, Backoff, Deadline, Ordering::Relaxed, tiny_in_models};
use std::time::Duration;

/// Queries spent on a new fence: a few microseconds, in which an idle stream finishes it.
const SETTLE_QUERY_COUNT: usize = tiny_in_models(32, 1);
/// On a busy machine a task may wait this long for a core. That is no reason to grow the pool.
const MAX_SCHEDULING_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Learn which fences have finished.
    Poll,
    /// Also fence the open frees.
    Fence,
    /// Also poll that fence briefly.
    Settle,
}

/// The handle must be alive. It locks only if the stream may be capturing.
pub fn query_capture(stream: &Arc<StreamState>) -> Result<CaptureStatus> {
    match stream.is_announced() {
        true => Submission::lock(stream).query_capture(),
        false if stream.flags.may_be_capturing() => stream.driver().query_capture(stream.handle()),
        false => Ok(CaptureStatus::Idle),
    }
}

/// The capture that the stream is recording, if any. The handle must be alive.
pub fn find_capture(stream: &Arc<StreamState>) -> Result<Option<Arc<Capture>>> {
    if stream.is_surely_uncaptured() { Ok(None) } else { Submission::lock(stream).find_capture() }
}

/// Records a fence. One that only a device-wide fence could replace is tried twice, but the first
/// error is still returned.
pub(super) fn record_required_fence(submission: &mut Submission<'_>) -> Result<bool> {
    let result = submission.record_fence(false);
    let stream = submission.stream();
    if result.is_err()
        && (submission.state().is_closed || submission.state().handle != Some(stream.handle()))
    {
        _ = submission.record_fence(false);
    }
    result
}

/// Advances a stream's fences without waiting. Returns false if another thread was in the way.
///
/// A stream without a handle gets a device-wide fence only if `allows_device_fence`, or if that
/// replaces a lost fence: those frees could otherwise never be reclaimed.
pub fn advance(
    stream: &Arc<StreamState>,
    effort: Effort,
    allows_device_fence: bool,
) -> Result<bool> {
    let (epochs, mut query_count) = (stream.epochs(), 1);
    if effort > Effort::Poll {
        let Some(mut submission) = Submission::try_lock(stream) else {
            stream.is_fence_due.store(true, Relaxed);
            return Ok(false);
        };
        let is_lost = submission.state().is_overdue || stream.timeline().has_lost_fence();
        let is_allowed = allows_device_fence || is_lost || !submission.needs_device_fence();
        if is_allowed && record_required_fence(&mut submission)? && effort == Effort::Settle {
            query_count = SETTLE_QUERY_COUNT;
        }
    }
    for _ in (0..query_count).take_while(|_| epochs.fenced() > epochs.finished()) {
        if !stream.timeline().poll(stream.context())? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Has the blocking pool fence `stream`. Recording blocks while the stream's queue is full, and
/// nothing tells that in advance.
pub(super) fn request_fence(stream: &Arc<StreamState>, allows_device_fence: bool) {
    match &mut *stream.fence_request.lock() {
        request @ FenceRequest::None => *request = FenceRequest::Queued,
        _ => return,
    }
    let (pool, stream) = (stream.context().blocking_pool(), stream.clone());
    let task = move || {
        *stream.fence_request.lock() = FenceRequest::Running(Deadline::never());
        let mut submission = Submission::lock(&stream);
        // After a failure the frees stay unfenced, and the next caller to fence them meets it too.
        if allows_device_fence || !submission.needs_device_fence() {
            _ = submission.record_fence(false);
        }
        drop(submission);
        _ = stream.timeline().poll(stream.context());
        *stream.fence_request.lock() = FenceRequest::None;
    };
    if cfg!(loom) { task() } else { pool.spawn_or_run(task) }
}

/// Fences `streams` on the blocking pool, and waits for each until its fence has taken `timeout`.
/// Returns whether all are done.
pub fn fence_in_background<'a>(
    streams: impl Iterator<Item = &'a Arc<StreamState>> + Clone,
    timeout: Duration,
) -> bool {
    streams.clone().for_each(|stream| request_fence(stream, false));
    let requests = || streams.clone().map(|stream| *stream.fence_request.lock());
    let is_settled = |request| match request {
        FenceRequest::None => true,
        FenceRequest::Queued => timeout.is_zero(),
        FenceRequest::Running(start) => start.elapsed() >= timeout,
    };
    // Waking a thread takes about as long as the shortest sleep.
    let spin_window = Duration::ZERO..Duration::from_micros(100);
    Backoff::precise(Deadline::after(MAX_SCHEDULING_DELAY), spin_window)
        .wait_until(|| requests().all(is_settled));
    requests().all(|request| matches!(request, FenceRequest::None))
}

/// Fences the stream's frees, calls `after_fence`, and has every client collect the finished ones.
fn flush_with(stream: &Arc<StreamState>, after_fence: impl FnOnce(Submission<'_>)) -> Result<()> {
    let mut submission = Submission::lock(stream);
    let result =
        if stream.has_clients() { record_required_fence(&mut submission) } else { Ok(true) };
    after_fence(submission);
    let result = result.and_then(|_| stream.timeline().poll(stream.context())).map(drop);
    stream.for_each_client(|client| client.flush(stream, result));
    result
}

pub(super) fn flush(stream: &Arc<StreamState>) -> Result<()> {
    flush_with(stream, |_| ())
}

/// Fences the last frees. From the call of `on_closed` on, nothing touches the handle.
pub fn close(stream: &Arc<StreamState>, on_closed: impl FnOnce()) {
    Submission::lock(stream).state().is_closed = true;
    // Each pool reports a failure. The remaining frees then need a device-wide fence.
    _ = flush_with(stream, |mut submission| {
        submission.state().handle = None;
        drop(submission);
        on_closed();
    });
    stream.context().events().release(&mut stream.timeline().take_spare_events());
}
