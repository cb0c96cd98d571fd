//! Periodically releases the memory that has gone unused.

use super::Core;
use crate::Result;
use crate::sync::{Arc, Mutex, WaitId};
use std::time::Duration;

/// Clones are one timer.
#[derive(Clone)]
pub struct IdleTimer {
    core: Arc<Core>,
    period: Duration,
    /// The outer option is None once it is stopped.
    wait_id: Arc<Mutex<Option<Option<WaitId>>>>,
}

impl IdleTimer {
    pub fn start(core: Arc<Core>, period: Duration) -> Result<Self> {
        let timer = Self { core, period, wait_id: Arc::new(Mutex::new(Some(None))) };
        timer.schedule().map(|()| timer)
    }

    fn schedule(&self) -> Result<()> {
        let Some(wait_id) = &mut *self.wait_id.lock() else { return Ok(()) };
        let (timer, period) = (self.clone(), self.period);
        self.core.device_context().spawn_when(
            wait_id,
            move |age| period.checked_sub(age),
            move || {
                timer.core.arenas.iter().for_each(|arena| arena.release_unneeded());
                timer.core.report_faults();
                _ = timer.schedule().inspect_err(|error| error.report_to(&*timer.core.recorder));
            },
        )
    }

    pub fn stop(&self) {
        let wait_id = self.wait_id.lock().take().flatten();
        wait_id.into_iter().for_each(|id| self.core.device_context().poller().cancel_wait(id));
    }
}
