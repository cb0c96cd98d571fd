//! The threads that copy and touch host memory.

use crate::{Error, Result};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// This many threads saturate the link to the GPU.
const DEFAULT_THREAD_COUNT: usize = 16;

/// The calling thread, and worker threads that start on first use.
pub struct CopyPool {
    thread_count: usize,
    workers: Option<ThreadPool>,
}

impl CopyPool {
    pub fn new(thread_count: usize) -> Self {
        Self { thread_count: thread_count.max(1), workers: None }
    }

    /// One thread for each core, and at most `max_count`.
    pub fn for_cores(max_count: usize) -> Self {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        Self::new(core_count.min(max_count).min(DEFAULT_THREAD_COUNT))
    }

    pub fn thread_count(&self) -> usize {
        self.thread_count
    }

    /// Runs `work` on up to `thread_count` threads, and waits for them.
    pub fn run(&mut self, thread_count: usize, work: impl Fn() + Sync) -> Result<()> {
        match thread_count.min(self.thread_count) {
            ..=1 => work(),
            thread_count => self.get_workers()?.in_place_scope(|scope| {
                (1..thread_count).for_each(|_| scope.spawn(|_| work()));
                work();
            }),
        }
        Ok(())
    }

    fn get_workers(&mut self) -> Result<&ThreadPool> {
        let builder = ThreadPoolBuilder::new().num_threads(self.thread_count - 1);
        let start = || builder.thread_name(|_| "streamalloc-copy".into()).build();
        let error = Error::Io { action: "start a thread", kind: std::io::ErrorKind::Other };
        let workers = self.workers.take().map_or_else(start, Ok).map_err(|_| error)?;
        Ok(self.workers.insert(workers))
    }
}
