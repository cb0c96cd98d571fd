//! Memory outside the arenas, such as a registration, that is released once its dependencies are
//! satisfied. Releasing it waits for running kernels, so the blocking pool does that.

use crate::Result;
use crate::stream::{Dependencies, DeviceContext, SyncPoint, retry};
use crate::sync::thread::{self, ThreadId};
use crate::sync::{Arc, Backoff, Deadline, Mutex, WaitId, scale_interval};
use crate::unwind::catch_panic;
use std::ops::Range;
use std::time::Duration;

/// Nothing announces that a graph is gone, and that may take months.
pub const MAX_RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct DeferredReleases {
    context: Arc<DeviceContext>,
    state: Mutex<State>,
    wait_id: Mutex<Option<WaitId>>,
}

#[derive(Default)]
struct State {
    pending: Vec<Release>,
    /// One thread at a time releases memory. With the addresses that it is releasing.
    active: Option<(ThreadId, Range<usize>)>,
}

struct Release {
    addresses: Range<usize>,
    dependencies: Arc<Dependencies>,
    action: Box<dyn FnOnce() + Send>,
}

impl Release {
    fn is_ready(&self) -> bool {
        // No work runs on a lost device.
        let is_over = |point: &SyncPoint| {
            point.query_without_blocking().unwrap_or_else(|error| error.is_permanent())
        };
        !self.dependencies.is_held_by_graph() && self.dependencies.sync_points().iter().all(is_over)
    }
}

impl DeferredReleases {
    pub fn new(context: Arc<DeviceContext>) -> Arc<Self> {
        Arc::new(Self { context, state: Mutex::default(), wait_id: Mutex::default() })
    }

    /// After an error, which means that no thread could start, `action` runs in a later `flush`.
    pub fn add(
        self: &Arc<Self>,
        addresses: Range<usize>,
        dependencies: Dependencies,
        action: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let (dependencies, action) = (Arc::new(dependencies), Box::new(action));
        self.state.lock().pending.push(Release { addresses, dependencies, action });
        self.schedule()
    }

    fn schedule(self: &Arc<Self>) -> Result<()> {
        let mut wait_id = self.wait_id.lock();
        if self.state.lock().pending.is_empty() {
            wait_id.take().into_iter().for_each(|id| self.context.poller().cancel_wait(id));
            return Ok(());
        }
        let (polled, run) = (self.clone(), self.clone());
        let poll = move |age| {
            let is_ready = polled.state.lock().pending.iter().any(Release::is_ready);
            (!is_ready).then(|| scale_interval(age, MAX_RELEASE_POLL_INTERVAL))
        };
        self.context.spawn_when(&mut wait_id, poll, move || _ = run.run_ready())
    }

    /// Runs the releases that are ready. Returns false, at once, if another thread is doing so.
    fn run_ready(self: &Arc<Self>) -> bool {
        let (mut state, thread) = (self.state.lock(), thread::current_id());
        if let Some((active_thread, _)) = &state.active {
            // An action may drop the pool's last handle, and so get here itself.
            return *active_thread == thread;
        }
        while let Some(index) = state.pending.iter().rposition(Release::is_ready) {
            let Release { addresses, action, .. } = state.pending.swap_remove(index);
            state.active = Some((thread, addresses));
            drop(state);
            catch_panic(action);
            state = self.state.lock();
        }
        state.active = None;
        drop(state);
        _ = self.schedule();
        true
    }

    /// Waits for every release that no graph holds.
    pub fn flush(self: &Arc<Self>) {
        let pending =
            Vec::from_iter(self.state.lock().pending.iter().map(|it| it.dependencies.clone()));
        for point in
            pending.iter().filter(|it| !it.is_held_by_graph()).flat_map(|it| it.sync_points())
        {
            // After a failure the release stays pending.
            _ = retry(|| point.wait(Range::default()));
        }
        Backoff::new(Deadline::never()).wait_until(|| self.run_ready());
    }

    /// Waits up to `timeout` until none of `addresses` is being released, and returns whether so.
    pub fn wait_for_range(&self, addresses: Range<usize>, timeout: Duration) -> bool {
        let is_clear = || {
            let State { pending, active } = &*self.state.lock();
            let mut ranges =
                pending.iter().map(|it| &it.addresses).chain(active.iter().map(|it| &it.1));
            ranges.all(|range| range.end <= addresses.start || addresses.end <= range.start)
        };
        Backoff::new(Deadline::after(timeout)).wait_until(is_clear);
        is_clear()
    }
}
