//! The lifetime of a raw stream handle. Every wrapper of one handle shares one state, and so one
//! submission lock.

use super::context::DeviceContext;
use super::events::destroy_events;
use super::fencing::close;
use super::flags::{CaptureReason, Exposure};
use super::state::StreamState;
use crate::Result;
use crate::driver::{Driver, PerProcess, RawStream};
use crate::sync::{Arc, Backoff, Deadline, Mutex, Ordering::Relaxed, Weak, global, plain};
use crate::unwind::catch_panic;
use std::any::Any;
use std::collections::BTreeMap;

/// Keeps another library's stream alive.
pub type HandleOwner = Box<dyn Any + Send + Sync>;
/// The streams of one announcement.
pub type Members = Arc<Mutex<Vec<Arc<Wrapper>>>>;

/// One call's view of a handle.
pub struct Wrapper {
    /// The same as `shared.state`, with one indirection fewer.
    state: Arc<StreamState>,
    /// None only during the drop.
    shared: Option<Arc<SharedHandle>>,
    owner: Option<HandleOwner>,
    /// Whether code that got the handle from this wrapper may begin a capture unannounced.
    is_shared: plain::AtomicBool,
}

/// Closes the state when the last wrapper is dropped.
struct SharedHandle {
    state: Arc<StreamState>,
    /// This crate created the stream, and destroys it.
    is_created: bool,
    /// The announcement that it is part of. Written under the submission lock.
    announcement: Mutex<Option<Members>>,
}

global! {
    // By driver identity and handle. An entry stays until its state is closed.
    static HANDLES: PerProcess<BTreeMap<(u64, usize), Weak<SharedHandle>>> = PerProcess::new();
}

/// None for the streams that the host back end creates, which all have the default handle.
fn get_key(driver: &dyn Driver, handle: RawStream, is_created: bool) -> Option<(u64, usize)> {
    (!is_created || !handle.is_default()).then(|| (driver.identity(), handle.0))
}

impl Wrapper {
    /// Without an `owner`, `handle` has just been created and is destroyed with its last wrapper.
    pub fn new(
        context: &Arc<DeviceContext>,
        handle: RawStream,
        owner: Option<HandleOwner>,
    ) -> Result<Arc<Self>> {
        let (is_created, backoff) = (owner.is_none(), Backoff::new(Deadline::never()));
        let (key, mut new_state) = (get_key(&**context.driver(), handle, is_created), None);
        let shared = loop {
            let mut handles = HANDLES.lock();
            match (key.and_then(|key| handles.get(&key)).map(Weak::upgrade), new_state.take()) {
                (Some(Some(shared)), _) => break shared,
                // The previous state is recording its last fence.
                (Some(None), _) => _ = (drop(handles), backoff.pause()),
                (None, None) => {
                    // Creating events may block.
                    drop(handles);
                    new_state = Some(StreamState::new(context, Some(handle), Exposure::UNUSED)?);
                }
                (None, Some(state)) => {
                    let shared = Arc::new(SharedHandle {
                        state,
                        is_created,
                        announcement: Mutex::default(),
                    });
                    handles.extend(key.map(|key| (key, Arc::downgrade(&shared))));
                    break shared;
                }
            }
        };
        let (state, is_shared) = (shared.state.clone(), false.into());
        Ok(Arc::new(Self { state, shared: Some(shared), owner, is_shared }))
    }

    #[inline(always)]
    pub fn state(&self) -> &Arc<StreamState> {
        &self.state
    }

    pub fn owner(&self) -> Option<&HandleOwner> {
        self.owner.as_ref()
    }

    pub fn announcement(&self) -> &Mutex<Option<Members>> {
        &self.shared.as_ref().expect("the wrapper has not been dropped").announcement
    }

    pub fn set_shared(&self, is_shared: bool) {
        if self.is_shared.load(Relaxed) != is_shared && self.state.process().is_current() {
            // The lock keeps the flag and the count in step.
            let _lock = self.announcement().lock();
            if self.is_shared.swap(is_shared, Relaxed) != is_shared {
                self.state.update_capture_reason(CaptureReason::Shared, is_shared);
            }
        }
    }
}

impl Drop for Wrapper {
    fn drop(&mut self) {
        // While this wrapper keeps the handle alive, since the registry may still be querying it.
        self.set_shared(false);
        let (shared, owner) = (self.shared.take().and_then(Arc::into_inner), self.owner.take());
        if !self.state.process().is_current() {
            // The owner's drop would call CUDA.
            return std::mem::forget((shared, owner));
        }
        // Another library may destroy its handle as soon as this returns, so that cannot be deferred.
        shared.iter().filter(|shared| !shared.is_created).for_each(SharedHandle::close);
        let context = self.state.context().clone();
        self.state.context().run_outside_callbacks(move || {
            shared.iter().filter(|shared| shared.is_created).for_each(SharedHandle::close);
            destroy_events(&**context.driver(), context.events().take_surplus());
            catch_panic(|| drop(owner));
        });
    }
}

impl SharedHandle {
    fn close(&self) {
        let (driver, handle) = (self.state.driver(), self.state.handle());
        close(&self.state, || {
            get_key(&**driver, handle, self.is_created).map(|key| HANDLES.lock().remove(&key));
            self.is_created.then(|| driver.destroy_stream(handle));
        });
    }
}
