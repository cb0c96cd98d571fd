//! States for streams that are alive only during a call.
//!
//! A state borrows the handle for one free, which it fences before it returns the handle. It
//! recognizes its stream by the driver's id, since handles are reused, and serves another once idle.

use super::context::DeviceContext;
use super::fencing::record_required_fence;
use super::flags::Exposure;
use super::state::{StreamClient, StreamState};
use super::submission::Submission;
use crate::Result;
use crate::driver::RawStream;
use crate::sync::{Arc, Mutex, OnceLock, Ordering::Relaxed, Weak, plain};

/// Streams that can have fences in flight at once.
const SLOT_COUNT: usize = 8;

pub struct BorrowedStreams {
    context: Arc<DeviceContext>,
    client: Weak<dyn StreamClient>,
    slots: [Slot; SLOT_COUNT],
}

#[derive(Default)]
struct Slot {
    state: OnceLock<Arc<StreamState>>,
    /// The complement of the driver's id of its last stream, so 0 for none. Written under `lock`.
    stream_id: plain::AtomicU64,
    lock: Mutex<()>,
}

impl BorrowedStreams {
    pub fn new(context: Arc<DeviceContext>, client: Weak<dyn StreamClient>) -> Self {
        Self { context, client, slots: Default::default() }
    }

    /// Takes now what later calls would take from the heap and the driver.
    pub fn preallocate(&self) -> Result<()> {
        self.slots.iter().try_for_each(|slot| self.get_state(slot).map(drop))
    }

    fn get_state<'a>(&self, slot: &'a Slot) -> Result<&'a Arc<StreamState>> {
        if let Some(state) = slot.state.get() {
            return Ok(state);
        }
        let state = StreamState::new(&self.context, None, Exposure::WORK)?;
        state.attach(&self.client);
        Ok(slot.state.get_or_init(|| state))
    }

    /// Runs `free` on a state that has borrowed `handle`, which is not capturing, and then fences it.
    /// Returns both results, or None if every slot is busy with another stream.
    pub fn with_handle<T>(
        &self,
        handle: RawStream,
        stream_id: u64,
        free: impl FnOnce(&Arc<StreamState>) -> T,
    ) -> Result<Option<(T, Result<bool>)>> {
        let is_match = |slot: &Slot| slot.stream_id.load(Relaxed) == !stream_id;
        for slot in self.slots.iter().filter(|slot| is_match(slot)).chain(&self.slots) {
            // A recorder may call the pool from within the free, so this never waits.
            let Some(_lock) = slot.lock.try_lock() else { continue };
            let state = self.get_state(slot)?;
            if !is_match(slot) {
                if !self.is_idle(state) {
                    continue;
                }
                self.context.driver().check_stream(handle)?;
                slot.stream_id.store(!stream_id, Relaxed);
            }
            Submission::lock(state).state().handle = Some(handle);
            let result = free(state);
            let mut submission = Submission::lock(state);
            let fence_result = record_required_fence(&mut submission);
            submission.state().handle = None;
            return Ok(Some((result, fence_result)));
        }
        Ok(None)
    }

    /// Whether every free on `state` has finished.
    fn is_idle(&self, state: &Arc<StreamState>) -> bool {
        state.timeline().poll(&self.context).is_ok()
            && state.epochs().fenced() == state.epochs().finished()
            && !state.timeline().has_lost_fence()
            && !Submission::lock(state).state().is_overdue
    }
}
