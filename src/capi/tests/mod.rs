//! What the C drivers in `tests/c` cannot see without a GPU: stream order, on the simulator.

#[cfg(unix)]
mod layout;
mod streams;
mod torch;

use crate::sim::Simulator;
use crate::sync::Arc;
use crate::{ErrorLog, MemoryPlacement::Gpu, MemoryPool};
use std::ffi::c_void;
use std::time::Duration;

/// Large enough for a fence after each free. The pool has room for two.
const BLOCK: usize = 2 << 20;

struct Bench {
    gpu: Simulator,
    pool: MemoryPool,
    log: Arc<ErrorLog>,
}

impl Bench {
    fn new() -> Self {
        let (gpu, log) = (Simulator::new(), Arc::new(ErrorLog::with_capacity(16)));
        let builder = MemoryPool::builder().simulator(&gpu).recorder(log.clone());
        let pool = builder.limit(Gpu, 2 * BLOCK).reclaim_timeout(Duration::from_millis(20));
        Self { pool: pool.build().unwrap(), gpu, log }
    }

    /// A stream that no pool knows, as an application's is.
    fn foreign_stream(&self) -> Foreign<'_> {
        Foreign { bench: self, raw: self.pool.core().driver().create_stream().unwrap() }
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || self.gpu.misuses().is_empty(),
            "a dead handle was used"
        );
    }
}

struct Foreign<'a> {
    bench: &'a Bench,
    raw: crate::driver::RawStream,
}

impl Foreign<'_> {
    fn handle(&self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.raw.0)
    }

    /// Calls the simulator, which takes only known streams.
    fn drive<T>(&self, call: impl FnOnce(&Simulator, &crate::Stream) -> crate::Result<T>) -> T {
        call(&self.bench.gpu, &self.bench.pool.adopt_stream(self.raw, ()).unwrap()).unwrap()
    }
}

impl Drop for Foreign<'_> {
    fn drop(&mut self) {
        self.bench.pool.core().driver().destroy_stream(self.raw).unwrap();
    }
}
