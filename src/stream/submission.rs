//! The submission lock. Every copy, launch, event record and wait on a stream is queued under it,
//! and so are the beginning and the end of a capture. It is never held during a wait for the GPU.

use super::capture::{Capture, Owner, retry};
use super::epochs::Epoch;
use super::flags::Exposure;
use super::state::{StreamId, StreamState, SubmissionState};
use crate::driver::{CaptureStatus, Driver, Event, RawGraph, RawStream};
use crate::sync::{Arc, MutexGuard, Ordering::Relaxed};
use crate::{Error, Result};

/// A copy of up to this many bytes takes less time to run than to queue.
const MAX_SMALL_COPY_SIZE: usize = 64 << 10;
/// Small copies that may share one fence.
const MAX_UNFENCED_COPY_COUNT: u32 = 32;

#[derive(Clone, Copy)]
pub enum WorkKind {
    /// A copy of this many bytes between host and device.
    Transfer(usize),
    /// Other work of this crate, which touches only memory that it owns.
    Internal,
    /// Work that may touch any memory.
    Arbitrary,
}

/// A locked stream.
pub struct Submission<'a> {
    stream: &'a Arc<StreamState>,
    state: MutexGuard<'a, SubmissionState>,
}

impl<'a> Submission<'a> {
    #[inline]
    pub fn lock(stream: &'a Arc<StreamState>) -> Self {
        Self { stream, state: stream.submission.lock() }
    }

    /// None while another thread has the lock, which lasts for as long as the stream's queue is full.
    pub fn try_lock(stream: &'a Arc<StreamState>) -> Option<Self> {
        Some(Self { stream, state: stream.submission.try_lock()? })
    }

    pub fn stream(&self) -> &'a Arc<StreamState> {
        self.stream
    }

    pub fn driver(&self) -> &'a dyn Driver {
        &**self.stream.driver()
    }

    pub(super) fn state(&mut self) -> &mut SubmissionState {
        &mut self.state
    }

    /// The handle, for queueing work of this `kind`.
    #[inline]
    pub fn get_handle(&mut self, kind: WorkKind) -> RawStream {
        if !is_small_copy(kind) {
            self.fence_copies();
        }
        if self.stream.is_fence_due.load(Relaxed) {
            _ = self.record_fence(false);
        }
        let is_arbitrary = matches!(kind, WorkKind::Arbitrary);
        self.stream.flags.raise_exposure(if is_arbitrary {
            Exposure::WORK
        } else {
            Exposure::COPIES
        });
        self.stream.handle()
    }

    /// Fences the small copies, so that waiting for one never waits for slower work. After a failure,
    /// whoever polls such a copy tries again.
    #[inline]
    pub(super) fn fence_copies(&mut self) {
        if self.state.unfenced_copy_count > 0 {
            _ = self.record_fence(true);
        }
    }

    #[inline]
    pub fn query_capture(&self) -> Result<CaptureStatus> {
        match self.stream.flags.may_be_capturing() {
            true => self.driver().query_capture(self.stream.handle()),
            false => Ok(CaptureStatus::Idle),
        }
    }

    /// The capture that the stream is recording, if any.
    pub fn find_capture(&mut self) -> Result<Option<Arc<Capture>>> {
        if !self.stream.flags.may_be_capturing() {
            return Ok(None);
        }
        self.find_capture_as(None)
    }

    fn find_capture_as(&mut self, owner: Option<Owner>) -> Result<Option<Arc<Capture>>> {
        let capture = Capture::find(self.driver(), self.stream.handle(), self.state.group, owner)?;
        Ok(capture.inspect(|capture| self.enter_capture(capture)))
    }

    fn enter_capture(&mut self, capture: &Arc<Capture>) {
        if self.state.capture_id != capture.id() {
            // An announcement's group applies to one capture.
            (self.state.capture_id, self.state.group) = (capture.id(), None);
            self.state.predecessors.clear();
        }
    }

    /// The capture that work from this thread would become part of, if any.
    #[inline]
    pub fn check_capture(&mut self, is_capturable: bool) -> Result<Option<Arc<Capture>>> {
        let action = match self.query_capture()? {
            CaptureStatus::Idle => return Ok(None),
            CaptureStatus::Blocked => "queue work outside the graph",
            CaptureStatus::Recording if !is_capturable => "queue work that a graph cannot record",
            CaptureStatus::Recording => {
                return self.find_capture()?.map(Capture::check_thread).transpose();
            }
        };
        Err(Error::Capturing { action })
    }

    /// Begins a capture on the stream, which is announced and idle.
    pub fn begin_capture(&mut self, owner: Owner) -> Result<Arc<Capture>> {
        let (driver, handle) = (self.driver(), self.stream.handle());
        driver.begin_capture(handle)?;
        let missing = Error::BadStream { reason: "its capture ended at once" };
        let capture = self.find_capture_as(Some(owner)).and_then(|capture| capture.ok_or(missing));
        capture.inspect_err(|_| _ = self.end_capture().map(|graph| driver.destroy_raw_graph(graph)))
    }

    /// The caller has locked the capture's other streams too. It is over even after an error.
    pub fn end_capture(&mut self) -> Result<RawGraph> {
        self.driver().end_capture(self.stream.handle())
    }

    /// Delays later work on this stream until the work now queued on `other` has finished. During
    /// the `capture` that `other` is recording, this becomes an edge of the graph.
    pub fn wait_for(
        &mut self,
        other: &mut Submission<'_>,
        capture: Option<&Arc<Capture>>,
    ) -> Result<()> {
        let (driver, handle) = (self.driver(), self.get_handle(WorkKind::Internal));
        // A free on this stream now stands for whatever is queued on the other.
        self.stream.flags.raise_exposure(other.stream.exposure().min(Exposure::WORK));
        let link = |event| {
            driver
                .record(event, other.stream.handle())
                .and_then(|()| driver.enqueue_wait(handle, event))
        };
        let Some(capture) = capture else { return link(other.next_event()) };
        // Recording an event again while its capture ends corrupts the driver's heap, so an event
        // that a capture records is never reused.
        let (end, event) = (other.stream.epochs().end(), driver.create_event()?);
        let result = link(event);
        _ = driver.destroy_event(event);
        result?;
        self.enter_capture(capture);
        let predecessors = &mut self.state.predecessors;
        predecessors.extend(other.state.predecessors.iter().chain([&(other.stream.id(), end)]));
        predecessors.sort_unstable_by(|a, b| b.cmp(a));
        predecessors.dedup_by_key(|(stream, _)| *stream);
        Ok(())
    }

    /// As `wait_for`, for work that is already queued and so must be ordered. Only if the driver
    /// keeps failing does the CPU wait.
    pub fn follow(
        &mut self,
        other: &mut Submission<'_>,
        capture: Option<&Arc<Capture>>,
    ) -> Result<()> {
        retry(|| self.wait_for(other, capture)).or_else(|error| match capture {
            Some(_) => Err(error),
            None => self.driver().synchronize(other.stream.handle()),
        })
    }

    /// In the current capture, this stream's work follows the frees that each of these streams
    /// stamped before the epoch.
    pub fn get_predecessors(&self) -> Vec<(StreamId, Epoch)> {
        self.state.predecessors.clone()
    }

    /// Returns a stamp that finishes with the work of this `kind` that was just queued. If its fence
    /// fails, whoever polls the stamp tries again.
    #[inline]
    pub fn stamp_work(&mut self, kind: WorkKind) -> Epoch {
        let (stamp, flags) = (self.stream.epochs().current(), &self.stream.flags);
        // An event costs half as much as a small copy. It can be deferred only where this crate sees
        // all of the stream's work, and so can record it in time.
        let is_deferred = is_small_copy(kind)
            && flags.exposure() == Exposure::COPIES
            && !flags.may_be_capturing();
        self.state.unfenced_copy_count += 1;
        if !is_deferred || self.state.unfenced_copy_count >= MAX_UNFENCED_COPY_COUNT {
            _ = self.record_fence(true);
        }
        stamp
    }

    /// Whether a fence must cover the whole device, because there is no handle to record it on.
    pub fn needs_device_fence(&self) -> bool {
        self.state.handle.is_none() && self.stream.exposure() != Exposure::UNUSED
    }

    /// Records a fence after every free so far. Returns false if a capture prevents that.
    pub fn record_fence(&mut self, is_exact: bool) -> Result<bool> {
        let (stream, epochs) = (self.stream, self.stream.epochs());
        let is_exact = std::mem::take(&mut self.state.unfenced_copy_count) > 0 || is_exact;
        stream.is_fence_due.store(false, Relaxed);
        if epochs.fenced() == Epoch::LAST {
            return Ok(true);
        }
        let end = epochs.end();
        let end = if self.state.is_closed { Epoch::LAST } else { end };
        if stream.exposure() == Exposure::UNUSED
            && (self.state.is_closed || self.state.handle.is_none())
        {
            epochs.finish(end);
            return Ok(true);
        }
        let result = match self.state.handle {
            Some(handle) => self.record_event(handle),
            None => stream.context().record_device_event(self.next_event()),
        };
        _ = result.err().filter(Error::is_permanent).map(|error| stream.lost.set(error));
        self.state.is_overdue = result != Ok(true);
        if !self.state.is_overdue {
            stream.timeline().push(&mut self.state.next_fence, end, is_exact, stream.context());
        }
        result
    }

    fn next_event(&self) -> Event {
        self.state.next_fence.front().expect("a stream always has a next event").event
    }

    /// Another library begins its captures outside the lock, so they can only be detected afterwards.
    fn record_event(&mut self, handle: RawStream) -> Result<bool> {
        let (driver, event) = (self.driver(), self.next_event());
        // The flags are clear for a stream that is closing, and for a borrowed handle.
        let must_check = self.stream.flags.may_be_capturing() || self.state.is_closed;
        if must_check && driver.query_capture(handle)? != CaptureStatus::Idle {
            return Ok(false);
        }
        if self.state.is_device_wide {
            return self.stream.context().record_device_event(event);
        }
        driver.record(event, handle)?;
        let must_check = must_check || handle != self.stream.handle();
        if !must_check || driver.query_capture(handle)? == CaptureStatus::Idle {
            return Ok(true);
        }
        // The capture may have recorded the event, which is then not reused.
        let replacement = driver.create_event()?;
        self.state.next_fence.iter_mut().for_each(|fence| fence.event = replacement);
        driver.destroy_event(event).map(|()| false)
    }
}

fn is_small_copy(kind: WorkKind) -> bool {
    matches!(kind, WorkKind::Transfer(size) if size <= MAX_SMALL_COPY_SIZE)
}
