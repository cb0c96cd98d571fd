//! One thread that polls for what cannot wake anyone: events, graph releases and timers.
//!
//! The driver's notifications cost more: a host function delays its stream and never runs after an
//! error, and a blocking event is slower to record and takes a thread for each wait.

use super::{Arc, BlockingPool, Condvar, Deadline, Mutex, thread};
use crate::Result;
use crate::unwind::catch_panic;
use std::collections::BTreeMap;
use std::time::Duration;

const MIN_SLEEP: Duration = Duration::from_micros(10);
/// A new wait interrupts any sleep that is longer than this.
const MAX_UNINTERRUPTED_SLEEP: Duration = Duration::from_micros(200);
/// A sleep is this many times as long as a round of polls, and this fraction of a wait's age.
const SLEEP_RATIO: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitId(u64);

pub struct Poller {
    thread: BlockingPool,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Polled under the lock, so that none is polled after its cancellation.
    waits: BTreeMap<WaitId, Wait>,
    last_id: u64,
    is_polling: bool,
    is_sleep_interruptible: bool,
}

struct Wait {
    poll: Box<dyn Fn(Duration) -> Option<Duration> + Send>,
    on_ready: Box<dyn FnOnce() + Send>,
    start: Deadline,
}

/// The polling interval of a wait that has lasted for `age`.
pub fn scale_interval(age: Duration, max_interval: Duration) -> Duration {
    (age / SLEEP_RATIO).min(max_interval)
}

impl Poller {
    pub fn new() -> Self {
        Self { thread: BlockingPool::new("streamalloc-poll"), shared: Arc::default() }
    }

    /// Calls `on_ready` once `poll` returns None. `poll` gets the wait's age, and otherwise returns
    /// the time until its next call. Neither may block. It replaces an earlier wait with this `id`.
    pub fn add_wait(
        &self,
        id: &mut Option<WaitId>,
        poll: impl Fn(Duration) -> Option<Duration> + Send + 'static,
        on_ready: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let (poll, on_ready) = (Box::new(poll), Box::new(on_ready));
        let wait = Wait { poll, on_ready, start: Deadline::never() };
        let mut state = self.shared.state.lock();
        if !state.is_polling {
            let shared = self.shared.clone();
            self.thread.spawn(move || shared.poll_waits()).map_err(|(error, _)| error)?;
            state.is_polling = true;
        }
        state.last_id += 1;
        let id = *id.get_or_insert(WaitId(state.last_id));
        // Dropped after the lock: a waker's drop may drop a task, which cancels its waits.
        let _replaced = state.waits.insert(id, wait);
        let must_wake = std::mem::take(&mut state.is_sleep_interruptible);
        drop(state);
        if must_wake {
            self.shared.changed.notify_all();
        }
        Ok(())
    }

    pub fn cancel_wait(&self, id: WaitId) {
        let mut state = self.shared.state.lock();
        let _removed = state.waits.remove(&id);
        let must_wake = state.waits.is_empty() && state.is_sleep_interruptible;
        drop(state);
        if must_wake {
            self.shared.changed.notify_all();
        }
    }

    /// Ends the thread. Streams may outlive their pool, so it stays for as long as it has waits.
    pub fn stop(&self) {
        let is_idle = self.shared.state.lock().waits.is_empty();
        if is_idle { self.thread.stop() } else { self.thread.retire() }
    }
}

impl Shared {
    fn poll_waits(&self) {
        let mut state = self.state.lock();
        while !state.waits.is_empty() {
            let (round, mut interval) = (Deadline::never(), Duration::MAX);
            let is_ready = |_: &WaitId, wait: &mut Wait| {
                let next_poll = (wait.poll)(wait.start.elapsed());
                next_poll.inspect(|&next_poll| interval = interval.min(next_poll)).is_none()
            };
            let ready: Vec<_> = state.waits.extract_if(.., is_ready).collect();
            let min_sleep =
                (round.elapsed() * SLEEP_RATIO).clamp(MIN_SLEEP, Duration::from_millis(1));
            let last_id = state.last_id;
            drop(state);
            ready.into_iter().for_each(|(_, wait)| catch_panic(wait.on_ready));
            if cfg!(loom) {
                thread::yield_now();
            }
            state = self.state.lock();
            if !cfg!(loom) && !state.waits.is_empty() {
                let sleep =
                    if state.last_id == last_id { interval.max(min_sleep) } else { min_sleep };
                state.is_sleep_interruptible = sleep > min_sleep.max(MAX_UNINTERRUPTED_SLEEP);
                state = self.changed.wait(state, sleep);
            }
        }
        state.is_polling = false;
    }
}
