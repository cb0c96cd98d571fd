//! The state that all workers of a run share.

use crate::support::Rig;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use streamalloc::{GraphGroup, MemoryPool, Stream};

#[derive(Clone, Copy)]
pub enum RunLength {
    /// Steps for each worker.
    Steps(usize),
    Time(Duration),
}

#[derive(Clone, Copy)]
pub struct Config {
    pub thread_count: usize,
    /// Streams that every worker uses, in addition to its private ones.
    pub common_stream_count: usize,
    pub length: RunLength,
}

impl Config {
    /// Whether one worker can use a stream that another is capturing.
    pub fn has_contention(self) -> bool {
        self.thread_count > 1 && self.common_stream_count > 0
    }
}

pub struct Context<'a> {
    pub rig: &'a Rig,
    pub pool: &'a MemoryPool,
    pub config: Config,
    pub common_streams: Vec<Mutex<Stream>>,
    /// Locked for a capture, since a group captures one graph at a time. Launches take no lock.
    pub common_group: Mutex<GraphGroup>,
    /// A stream whose capture stays open until another worker has probed it.
    pub probe_request: Mutex<Option<Stream>>,
    /// Held during `trim`, which may wait for a capture: other workers must stay free to probe it.
    pub trim_lock: Mutex<()>,
    /// Workers that have steps left.
    pub active_worker_count: AtomicUsize,
    pub has_failed: AtomicBool,
    start_time: Instant,
}

impl<'a> Context<'a> {
    pub fn new(rig: &'a Rig, pool: &'a MemoryPool, config: Config) -> Self {
        let common_streams =
            (0..config.common_stream_count).map(|kind| Mutex::new(create_stream(pool, kind)));
        Self {
            rig,
            pool,
            config,
            common_streams: common_streams.collect(),
            common_group: Mutex::default(),
            probe_request: Mutex::default(),
            trim_lock: Mutex::default(),
            active_worker_count: config.thread_count.into(),
            has_failed: false.into(),
            start_time: Instant::now(),
        }
    }

    pub fn should_continue(&self, step_count: usize) -> bool {
        !self.has_failed.load(Relaxed)
            && match self.config.length {
                RunLength::Steps(limit) => step_count < limit,
                RunLength::Time(duration) => self.start_time.elapsed() < duration,
            }
    }
}

/// Creates a copies-only, own or shared stream, for `kind % 3` of 0, 1 or 2.
pub fn create_stream(pool: &MemoryPool, kind: usize) -> Stream {
    let stream = pool.create_stream().unwrap();
    match kind % 3 {
        0 => {}
        1 => _ = stream.launch_handle(),
        _ => _ = stream.as_raw(),
    }
    stream
}
