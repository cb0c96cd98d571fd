//! What the streams of one pool share.

use super::events::{EventPool, destroy_events};
use super::registry;
use crate::Result;
use crate::driver::{CaptureStatus, Driver, Event, Process, RawStream};
use crate::sync::{Arc, BlockingPool, Poller, WaitId};
use std::time::Duration;

pub struct DeviceContext {
    driver: Arc<dyn Driver>,
    process: Process,
    events: EventPool,
    poller: Poller,
    blocking_pool: BlockingPool,
}

impl DeviceContext {
    pub fn new(driver: Arc<dyn Driver>) -> Arc<Self> {
        Arc::new(Self {
            driver,
            process: Process::current(),
            events: EventPool::default(),
            poller: Poller::new(),
            blocking_pool: BlockingPool::new("streamalloc-task"),
        })
    }

    pub fn driver(&self) -> &Arc<dyn Driver> {
        &self.driver
    }

    pub fn process(&self) -> Process {
        self.process
    }

    pub fn events(&self) -> &EventPool {
        &self.events
    }

    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    pub fn blocking_pool(&self) -> &BlockingPool {
        &self.blocking_pool
    }

    /// Spawns `task` on the blocking pool once `poll` returns None. See [`Poller::add_wait`].
    pub fn spawn_when(
        &self,
        id: &mut Option<WaitId>,
        poll: impl Fn(Duration) -> Option<Duration> + Send + 'static,
        task: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let pool = self.blocking_pool.clone();
        self.poller.add_wait(id, poll, move || pool.spawn_or_run(task))
    }

    /// Runs `action` now, or on the blocking pool if this thread is in a stream callback, where the
    /// driver refuses most calls.
    pub fn run_outside_callbacks(&self, action: impl FnOnce() + Send + 'static) {
        if self.driver.is_in_callback() {
            self.blocking_pool.spawn_or_run(action)
        } else {
            action()
        }
    }

    /// Waits for the running tasks. Threads that start later exit as soon as they are idle.
    pub fn stop_threads(&self) {
        self.poller.stop();
        self.blocking_pool.stop();
    }

    /// Whether a call that covers the whole device would invalidate a known capture.
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(registry::is_any_capturing(&*self.driver) || self.is_blocking_stream_capturing()?)
    }

    /// The default stream reveals this even for streams that are not wrapped.
    fn is_blocking_stream_capturing(&self) -> Result<bool> {
        Ok(self.driver.query_capture(RawStream::LEGACY)? != CaptureStatus::Idle)
    }

    /// Records `event` after the work on every stream. Returns false if a capture prevents that.
    pub(super) fn record_device_event(&self, event: Event) -> Result<bool> {
        let record = || match self.is_blocking_stream_capturing()? {
            true => Ok(false),
            false => self.driver.record_device(event).map(|()| true),
        };
        registry::exclude_captures(&*self.driver, record).unwrap_or(Ok(false))
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        if self.process.is_current() {
            let (driver, events) = (self.driver.clone(), self.events.take_all());
            self.blocking_pool.retire();
            self.run_outside_callbacks(move || destroy_events(&*driver, events));
        }
    }
}
