//! The public handle to a stream.

use super::announcement::Announcement;
use super::capture::Capture;
use super::context::DeviceContext;
use super::fencing::{flush, query_capture};
use super::finished::Finished;
use super::flags::Exposure;
use super::state::StreamState;
use super::submission::{Submission, WorkKind};
use super::sync_point::SyncPoint;
use super::wrapper::{HandleOwner, Wrapper};
use crate::driver::{CaptureStatus, Driver, RawStream};
use crate::sync::Arc;
use crate::{Backend, Error, Result};
use smallvec::SmallVec;
use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

/// After this long, the overshoot of a sleep is small beside the time that `synchronize` has waited.
const SYNCHRONIZE_SPIN: Duration = Duration::from_millis(10);

/// A queue of GPU work. Clones are one stream, which lives until the last of them is dropped.
///
/// Get one from [`MemoryPool::create_stream`](crate::MemoryPool::create_stream). It serves every
/// pool on the same device. Dropping it does not wait: its pending frees are fenced first.
#[derive(Clone)]
pub struct Stream(Arc<Wrapper>);

/// The locks of one submission. A sealed pool takes no heap for the four streams of a lookup.
struct LockedStreams<'a> {
    target: Submission<'a>,
    others: SmallVec<Submission<'a>, 4>,
    /// The capture that the work becomes part of.
    capture: Option<Arc<Capture>>,
}

impl Stream {
    pub(crate) fn create(context: &Arc<DeviceContext>) -> Result<Self> {
        let handle = context.driver().create_stream()?;
        let wrapper = Wrapper::new(context, handle, None);
        wrapper.map(Self).inspect_err(|_| _ = context.driver().destroy_stream(handle))
    }

    /// `handle` must stay valid for as long as `owner` lives.
    pub(crate) fn wrap(
        context: &Arc<DeviceContext>,
        handle: RawStream,
        owner: HandleOwner,
    ) -> Result<Self> {
        if handle == RawStream::PER_THREAD {
            let reason = "the per-thread handle names a different stream on each thread";
            return Err(Error::BadStream { reason });
        }
        context.driver().check_stream(handle)?;
        Wrapper::new(context, handle, Some(owner)).map(Self).inspect(|stream| _ = stream.as_raw())
    }

    /// As `wrap`, for a checked handle that takes no free. It closes without a fence, which the
    /// capture that it allocates in would prevent.
    pub(crate) fn wrap_for_allocation(
        context: &Arc<DeviceContext>,
        handle: RawStream,
    ) -> Result<Self> {
        Wrapper::new(context, handle, Some(Box::new(())))
            .map(Self)
            .inspect(|it| it.set_shared(true))
    }

    /// The `CUstream`, for launching kernels and copies. It is valid while any clone lives. Null on
    /// the host back end.
    ///
    /// From the first call on, frees on this stream wait for its work. Whoever begins a capture on
    /// the handle must [announce](Self::announce_capture) it first. [`capture`](Self::capture) does.
    /// If another thread may capture on this stream, launch through [`submit`](Self::submit) instead.
    #[must_use]
    pub fn launch_handle(&self) -> *mut c_void {
        let state = self.state();
        if state.exposure() < Exposure::WORK && state.process().is_current() {
            Submission::lock(state).get_handle(WorkKind::Arbitrary);
        }
        state.handle().as_pointer()
    }

    /// As [`launch_handle`](Self::launch_handle), for code that may begin a capture unannounced.
    /// From the first call on, frees and device allocations each ask the driver about captures,
    /// which slows them.
    pub fn as_raw(&self) -> *mut c_void {
        let handle = self.launch_handle();
        self.set_shared(true);
        handle
    }

    /// Whether this is the `CUstream` `handle`. Unlike [`launch_handle`](Self::launch_handle), it
    /// does not change the kind of stream.
    pub fn has_handle(&self, handle: *mut c_void) -> bool {
        self.state().handle().0 == handle.addr()
    }

    /// The value that was given to [`stream_from_owner`](crate::MemoryPool::stream_from_owner), if
    /// it is a `T`.
    pub fn owner<T: Any>(&self) -> Option<&T> {
        self.0.owner()?.downcast_ref()
    }

    /// From now on, memory that is freed on this stream goes to other streams only after all the work
    /// that was queued on the *device* has finished. That protects programs that use a block on
    /// several streams without saying so.
    ///
    /// Its fences, and so its waits, then cover every stream. They invalidate a capture that the pool
    /// does not know of, and waits give [`Error::Capturing`] during any that it does.
    pub fn enable_device_wide_fences(&self) {
        if self.state().process().is_current() {
            Submission::lock(self.state()).state().is_device_wide = true;
        }
    }

    /// Says that another library is about to capture on this stream. Drop the result once that
    /// capture has ended. It fences the stream's frees first, so that the capture can have them.
    ///
    /// # Errors
    /// The driver's, or [`Error::Capturing`] if a capture is under way or announced.
    pub fn announce_capture(&self) -> Result<Announcement> {
        self.announce(None, |_| Ok(())).map(|(announcement, ())| announcement)
    }

    /// Announces a capture of `group`, and calls `begin` under the same hold of the lock.
    pub(crate) fn announce<T>(
        &self,
        group: Option<u64>,
        begin: impl FnOnce(&mut Submission<'_>) -> Result<T>,
    ) -> Result<(Announcement, T)> {
        self.flush()?;
        let mut submission = Submission::lock(self.state());
        submission.fence_copies();
        let announcement = Announcement::begin(&self.0, &mut submission, group)?;
        let result = begin(&mut submission);
        // The announcement's drop takes the lock.
        drop(submission);
        result.map(|value| (announcement, value))
    }

    /// Joins the announcement of `source`, as a fork of its capture. The caller has locked this stream.
    pub(crate) fn join_announcement(&self, source: &Stream) {
        Announcement::extend(&source.0, &self.0);
    }

    /// The stream that `announcement` was made on, and those that have joined its capture.
    pub(crate) fn list_announced(announcement: &Announcement) -> impl Iterator<Item = Self> {
        announcement.get_members().into_iter().map(Self)
    }

    /// What runs this stream.
    pub fn backend(&self) -> Backend {
        self.driver().backend()
    }

    /// Blocks until all the work queued on the stream has finished. None of its earlier frees
    /// is then pending. It spins for 10 ms, and then sleeps between polls.
    ///
    /// # Errors
    /// The driver's, which may stem from earlier work. [`Error::Capturing`] during a capture,
    /// which is left intact.
    pub fn synchronize(&self) -> Result<()> {
        SyncPoint::deferred(self.state()).wait(Duration::ZERO..SYNCHRONIZE_SPIN)
    }

    /// As [`synchronize`](Self::synchronize), for a task to await. It covers the work queued before
    /// this call.
    ///
    /// ```
    /// # futures_lite::future::block_on(async {
    /// let stream = streamalloc::MemoryPool::new()?.create_stream()?;
    /// stream.finished().await?;
    /// # Ok::<(), streamalloc::Error>(()) }).unwrap();
    /// ```
    pub fn finished(&self) -> Finished {
        Finished::new(self.state())
    }

    /// Holds back later work on this stream until the work now queued on `other` has finished. The
    /// CPU does not wait. If `other` is capturing, this stream joins its capture.
    ///
    /// # Errors
    /// [`Error::BadStream`] if the streams are on different back ends or devices.
    /// [`Error::Capturing`] if only this one is capturing, or another thread owns either's capture.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        if self == other { Ok(()) } else { self.lock_and_wait([other].into_iter(), true).map(drop) }
    }

    /// As `wait_for`, but refused during a capture, where it would order only the graph's work.
    pub(crate) fn wait_outside_captures(&self, other: &Stream) -> Result<()> {
        self.lock_and_wait([other].into_iter(), false).map(drop)
    }

    /// Has `work` queue its work on this stream, under the submission locks of this stream and of
    /// `others`. It follows their queued work, and their later work follows it. `work` gets the
    /// capture that it becomes part of, which is refused unless `is_capturable`.
    #[inline]
    pub(crate) fn submit_with<'a, T>(
        &'a self,
        others: impl Iterator<Item = &'a Stream> + Clone,
        is_capturable: bool,
        work: impl FnOnce(&mut Submission<'a>, Option<&Arc<Capture>>) -> Result<T>,
    ) -> Result<T> {
        let others = others.filter(move |&other| other != self);
        if others.clone().next().is_none() {
            self.state().process().check()?;
            let mut submission = Submission::lock(self.state());
            let capture = submission.check_capture(is_capturable)?;
            return work(&mut submission, capture.as_ref());
        }
        let LockedStreams { mut target, mut others, capture } =
            self.lock_and_wait(others, is_capturable)?;
        let result = work(&mut target, capture.as_ref());
        let follow = |other: &mut Submission<'_>| other.follow(&mut target, capture.as_ref());
        let followed = others.iter_mut().map(follow).fold(Ok(()), Result::and);
        result.and_then(|value| followed.map(|()| value))
    }

    /// Locks this stream and `others` in id order, and makes it wait for each. Nothing is queued if
    /// their captures do not allow that.
    fn lock_and_wait<'a>(
        &'a self,
        others: impl Iterator<Item = &'a Stream>,
        is_capturable: bool,
    ) -> Result<LockedStreams<'a>> {
        let mut streams: SmallVec<&Stream, 5> = others.chain([self]).collect();
        streams.iter().try_for_each(|stream| stream.state().check_device(self.state()))?;
        streams.sort_unstable_by_key(|stream| stream.state().id());
        streams.dedup();
        let mut others: SmallVec<_, 4> =
            streams.iter().map(|it| Submission::lock(it.state())).collect();
        let index = streams.partition_point(|stream| stream.state().id() < self.state().id());
        let (mut target, _) = (others.remove(index), streams.remove(index));

        // An idle target joins the capture of the others. Any other mix would cross a graph's boundary.
        let own_capture = target.check_capture(is_capturable)?;
        let mut capture = own_capture.clone();
        for (index, other) in others.iter_mut().enumerate() {
            let other_capture = other.check_capture(is_capturable)?;
            if index == 0 && own_capture.is_none() {
                capture = other_capture;
            } else if other_capture.map(|it| it.id()) != capture.as_ref().map(|it| it.id()) {
                return Err(Error::Capturing { action: "wait for work outside the graph" });
            }
        }
        for (other, stream) in others.iter_mut().zip(streams) {
            if capture.is_some() {
                // Fences cannot be recorded once it has joined.
                target.fence_copies();
                self.join_announcement(stream);
            }
            target.wait_for(other, capture.as_ref())?;
        }
        Ok(LockedStreams { target, others, capture })
    }

    /// Fences the frees made on this stream now, in every pool, and reclaims those whose work has
    /// finished. It does not wait. Use it before queueing long work, which a later fence would sit
    /// behind.
    ///
    /// # Errors
    /// The driver's. The frees stay pending.
    pub fn flush(&self) -> Result<()> {
        self.state().process().check()?;
        flush(self.state())
    }

    /// Whether work queued now would not run, because a graph capture is under way.
    ///
    /// # Errors
    /// The driver's, or [`Error::Forked`].
    pub fn is_capturing(&self) -> Result<bool> {
        self.state().process().check()?;
        Ok(query_capture(self.state())? != CaptureStatus::Idle)
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> &Arc<StreamState> {
        self.0.state()
    }

    pub(crate) fn driver(&self) -> &Arc<dyn Driver> {
        self.state().driver()
    }

    pub(crate) fn set_shared(&self, is_shared: bool) {
        self.0.set_shared(is_shared);
    }
}

/// A panic in a capture or a submission leaves the stream usable.
impl RefUnwindSafe for Stream {}
impl UnwindSafe for Stream {}

/// Wrappers of one handle are equal.
impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.state(), other.state())
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} on {})", self.state().id().0, self.backend())
    }
}
