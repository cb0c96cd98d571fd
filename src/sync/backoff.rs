//! Timeouts, and polling for GPU progress, which cannot wake a thread.

use super::thread;
use std::ops::Range;
use std::time::{Duration, Instant};

const MAX_SLEEP: Duration = Duration::from_millis(1);

/// When a wait times out.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub fn never() -> Self {
        Self::after(Duration::MAX)
    }

    /// Always zero under loom, which has no clock.
    pub fn elapsed(&self) -> Duration {
        if cfg!(loom) { Duration::ZERO } else { self.start.elapsed() }
    }

    /// None once it has expired.
    pub fn remaining(&self) -> Option<Duration> {
        self.timeout.checked_sub(self.elapsed()).filter(|remaining| !remaining.is_zero())
    }
}

/// Yields between polls at first, and then sleeps for a fraction of the elapsed time.
pub struct Backoff {
    deadline: Deadline,
    /// The elapsed times at which it yields instead of sleeping.
    spin_windows: [Range<Duration>; 2],
    sleep_divisor: u32,
}

impl Backoff {
    pub fn new(deadline: Deadline) -> Self {
        let spin_windows = [Duration::ZERO..Duration::from_micros(10), Range::default()];
        Self { deadline, spin_windows, sleep_divisor: 8 }
    }

    /// For latency-sensitive waits: it sleeps in short steps, and not at all during `spin_window`.
    pub fn precise(deadline: Deadline, spin_window: Range<Duration>) -> Self {
        // The shortest sleep takes longer than a small copy does.
        let spin_windows = [Duration::ZERO..Duration::from_micros(20), spin_window];
        Self { deadline, spin_windows, sleep_divisor: 64 }
    }

    /// Pauses before the next poll. Returns false, at once, if the deadline has expired.
    pub fn pause(&self) -> bool {
        let Some(remaining) = self.deadline.remaining() else { return false };
        let elapsed = self.deadline.elapsed();
        if self.spin_windows.iter().any(|window| window.contains(&elapsed)) {
            thread::yield_now();
        } else {
            std::thread::sleep((elapsed / self.sleep_divisor).min(MAX_SLEEP).min(remaining));
        }
        true
    }

    /// Polls `condition` until it is true or the deadline expires.
    pub fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        while !condition() && self.pause() {}
    }
}
