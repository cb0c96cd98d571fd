//! What frees are ordered on: one stream, or the whole device. It outlives the stream's handle,
//! because fences do.

use super::clock::Clock;
use super::contention::Contention;
use super::context::DeviceContext;
use super::epochs::{Epoch, Epochs};
use super::events::{FenceList, split_back};
use super::flags::{CaptureReason, Exposure, StreamFlags};
use super::registry::Capturable;
use super::timeline::{INITIAL_EVENT_COUNT, Timeline};
use crate::driver::{Driver, Process, RawStream};
use crate::sync::{Arc, Deadline, Mutex, OnceLock, Weak, plain, unique_id};
use crate::{Error, Result};

/// Unique in the process, whereas CUDA reuses handles at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(pub u64);

impl StreamId {
    /// No stream has it.
    pub const NONE: Self = Self(0);
}

/// A pool that holds frees made on a stream.
pub trait StreamClient: Send + Sync {
    /// Collects the frees that have finished, and reports the result of fencing the others.
    fn flush(&self, stream: &Arc<StreamState>, fence_result: Result<()>);

    /// Closes if `error` is permanent, and wakes its waiters. It runs no user code.
    fn lose_device(&self, error: Error);
}

pub struct StreamState {
    id: StreamId,
    timeline: Timeline,
    pub(super) flags: StreamFlags,
    /// For the fast paths, which do not lock. Read only while a wrapper keeps it alive.
    handle: RawStream,
    driver: Arc<dyn Driver>,
    driver_identity: u64,
    process: Process,
    contention: Contention,
    context: Arc<DeviceContext>,
    pub(super) submission: Mutex<SubmissionState>,
    /// A fence was skipped because the submission lock was taken. The next submission records it.
    pub(super) is_fence_due: plain::AtomicBool,
    /// The permanent error that recording a fence has met.
    pub(super) lost: OnceLock<Error>,
    pub(super) fence_request: Mutex<FenceRequest>,
    /// Awaits in a row that did not finish while spinning. Only a hint.
    pub(super) failed_spin_count: plain::AtomicU32,
    clients: Mutex<Vec<Weak<dyn StreamClient>>>,
}

/// What the submission lock protects.
#[derive(Default)]
pub(super) struct SubmissionState {
    /// None for the whole device, after the stream is closed, and while no handle is borrowed.
    pub handle: Option<RawStream>,
    /// The single event that is recorded next.
    pub next_fence: FenceList,
    /// Small copies since the last fence.
    pub unfenced_copy_count: u32,
    /// No more frees will come.
    pub is_closed: bool,
    /// The last fence was lost, to an error or to a capture.
    pub is_overdue: bool,
    /// Its fences cover the work on every stream.
    pub is_device_wide: bool,
    /// The group of the announced capture.
    pub group: Option<u64>,
    /// The id of the latest capture that it was part of.
    pub capture_id: u64,
    /// The streams of that capture that it has waited for, and up to which epochs.
    pub predecessors: Vec<(StreamId, Epoch)>,
}

/// A fence that the blocking pool has been asked to record.
#[derive(Clone, Copy)]
pub(super) enum FenceRequest {
    None,
    Queued,
    Running(Deadline),
}

impl StreamState {
    /// With [`Exposure::DEVICE`] and no `handle`, it stands for the calls that have no stream.
    pub fn new(
        context: &Arc<DeviceContext>,
        handle: Option<RawStream>,
        exposure: Exposure,
    ) -> Result<Arc<Self>> {
        let driver = context.driver();
        let mut events = context.events().take(&**driver, INITIAL_EVENT_COUNT + 1)?;
        let next_fence = split_back(&mut events, 1);
        let clock =
            if exposure == Exposure::DEVICE { Clock::without_position() } else { Clock::new() };
        Ok(Arc::new(Self {
            id: StreamId(unique_id()),
            timeline: Timeline::new(clock, events),
            flags: StreamFlags::new(exposure),
            handle: handle.unwrap_or(RawStream::DEFAULT),
            driver: driver.clone(),
            driver_identity: driver.identity(),
            process: context.process(),
            contention: Contention::default(),
            context: context.clone(),
            submission: Mutex::new(SubmissionState { handle, next_fence, ..Default::default() }),
            is_fence_due: false.into(),
            lost: OnceLock::new(),
            fence_request: Mutex::new(FenceRequest::None),
            failed_spin_count: 0.into(),
            clients: Mutex::default(),
        }))
    }

    #[inline(always)]
    pub fn id(&self) -> StreamId {
        self.id
    }

    /// Unique among the streams that exist, and small.
    #[inline(always)]
    pub fn position(&self) -> usize {
        self.clock().position()
    }

    #[inline(always)]
    pub fn clock(&self) -> &Clock {
        self.timeline.clock()
    }

    #[inline(always)]
    pub fn epochs(&self) -> &Epochs {
        self.timeline.epochs()
    }

    pub(super) fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    #[inline(always)]
    pub fn exposure(&self) -> Exposure {
        self.flags.exposure()
    }

    #[inline(always)]
    pub fn is_stream(&self) -> bool {
        self.exposure() != Exposure::DEVICE
    }

    #[inline(always)]
    pub fn contention(&self) -> &Contention {
        &self.contention
    }

    pub fn context(&self) -> &Arc<DeviceContext> {
        &self.context
    }

    pub fn driver(&self) -> &Arc<dyn Driver> {
        &self.driver
    }

    #[inline(always)]
    pub fn process(&self) -> Process {
        self.process
    }

    pub(super) fn handle(&self) -> RawStream {
        self.handle
    }

    #[inline(always)]
    pub fn shares_device_with(&self, other: &Self) -> bool {
        self.driver_identity == other.driver_identity
    }

    pub fn check_device(&self, other: &Self) -> Result<()> {
        self.process.check()?;
        let reason = "it belongs to another device or back end";
        if self.shares_device_with(other) { Ok(()) } else { Err(Error::BadStream { reason }) }
    }

    /// The check of the fast paths. The handle must be alive.
    #[inline(always)]
    pub fn is_surely_uncaptured(&self) -> bool {
        !self.flags.may_be_capturing()
            || (!self.flags.is_announced() && self.driver.is_surely_uncaptured(self.handle))
    }

    pub fn is_default(&self) -> bool {
        self.handle.is_default()
    }

    pub fn is_announced(&self) -> bool {
        self.flags.is_announced()
    }

    pub(super) fn update_capture_reason(&self, reason: CaptureReason, is_added: bool) {
        let Self { driver_identity, handle, .. } = *self;
        let entry = Capturable { driver_identity, handle, is_announced: false };
        self.flags.update_reason(reason, is_added, self.position(), entry);
    }

    /// Returns whether `client` is new.
    pub fn attach(&self, client: &Weak<dyn StreamClient>) -> bool {
        let mut clients = self.clients.lock();
        let is_new = !clients.iter().any(|known| known.ptr_eq(client));
        if is_new {
            clients.retain(|known| known.strong_count() > 0);
            clients.push(client.clone());
        }
        is_new
    }

    pub(super) fn has_clients(&self) -> bool {
        !self.clients.lock().is_empty()
    }

    pub(super) fn for_each_client(&self, action: impl Fn(&dyn StreamClient)) {
        // In reverse: `attach` may move clients to lower indices meanwhile, but never to higher ones.
        let count = self.clients.lock().len();
        for index in (0..count).rev() {
            let client = self.clients.lock().get(index).and_then(Weak::upgrade);
            client.inspect(|client| action(&**client));
        }
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if self.process.is_current() {
            let mut events = self.timeline.take_all_events();
            events.append(&mut self.submission.lock().next_fence);
            self.context.events().release(&mut events);
        }
    }
}
