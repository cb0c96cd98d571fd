//! Thread coordination for tests of blocking calls and of calls made during a capture.

use crate::lane::capture;
use crate::support::subject::within;
use std::fs;
use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;
use streamalloc::{Graph, Stream};

/// Shorter than the 15 s after which a GPU stall ends by itself.
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// Polls `condition`, and panics if it is still false after [`TIMEOUT`].
#[track_caller]
pub fn wait_until(condition: impl FnMut() -> bool) {
    within(TIMEOUT, condition);
}

/// Joins `thread`, and panics if it is still running after [`TIMEOUT`].
#[track_caller]
pub fn join_with_timeout<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    wait_until(|| thread.is_finished());
    thread.join().unwrap()
}

/// Runs `call` on a new thread, and returns once `call` has either returned or blocked.
#[track_caller]
pub fn spawn_until_blocked<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    call: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    // One sample could be a brief wait for an unrelated lock.
    const BLOCKED_SAMPLE_COUNT: usize = 200;
    let (sender, receiver) = mpsc::channel();
    let thread = scope.spawn(move || {
        sender.send(fs::canonicalize("/proc/thread-self/stat")).unwrap();
        call()
    });
    // Without procfs, the only guarantee is that the thread has started.
    if let Ok(stat_path) = receiver.recv().unwrap() {
        let mut blocked_count = 0;
        wait_until(|| {
            blocked_count += usize::from(is_blocked(&stat_path));
            thread.is_finished() || blocked_count == BLOCKED_SAMPLE_COUNT
        });
    }
    thread
}

/// Whether the thread of `stat_path` is sleeping, or has spun for `SPIN_TICKS` of CPU time.
fn is_blocked(stat_path: &Path) -> bool {
    const SPIN_TICKS: u64 = 5;
    let Ok(stat) = fs::read_to_string(stat_path) else { return false };
    // After the thread's name come `state` at index 0, `utime` at 11 and `stime` at 12.
    let fields: Vec<_> = stat.rsplit(')').next().unwrap().split_whitespace().collect();
    let cpu_ticks: u64 = fields[11..=12].iter().map(|field| field.parse::<u64>().unwrap()).sum();
    fields[0] == "S" || cpu_ticks >= SPIN_TICKS
}

/// Captures `record` on `stream`, then runs `concurrent` on another thread before the capture ends.
#[track_caller]
pub fn run_during_capture<R: Send>(
    stream: &Stream,
    record: impl FnOnce(),
    concurrent: impl FnOnce() -> R + Send,
) -> (Graph, R) {
    let mut result = None;
    // The scope is outside the capture, so that a timeout ends the capture before the join.
    let graph = thread::scope(|scope| {
        capture(stream, || {
            record();
            result = Some(join_with_timeout(scope.spawn(concurrent)));
        })
    });
    (graph, result.unwrap())
}
