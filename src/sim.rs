//! A simulated GPU, for testing stream-ordered code on any machine.
//!
//! ```
//! use streamalloc::{MemoryPool, StreamAllocatorAdaptor, allocator_api2::vec::Vec, sim::Simulator};
//!
//! let gpu = Simulator::new();
//! let pool = MemoryPool::builder().simulator(&gpu).build()?;
//! let stream = pool.create_stream()?;
//! let adapted = StreamAllocatorAdaptor::new(pool.pinned(), stream.clone());
//!
//! let stall = gpu.stall(&stream)?;
//! let first = Vec::<u8, _>::with_capacity_in(64, &adapted).as_ptr();
//! let second = Vec::<u8, _>::with_capacity_in(64, &adapted).as_ptr();
//! assert_ne!(first, second, "queued work may still use the first block");
//! drop(stall);
//! # Ok::<(), streamalloc::Error>(())
//! ```

use crate::driver::RawStream;
use crate::driver::sim::{Recording, SimDriver, Work, call_position};
use crate::sync::Arc;
use crate::{PoolBuilder, Result, Stream};
use std::time::Duration;

/// A device whose streams can be stalled and whose calls can be failed. Clones are one device.
///
/// All of its memory is host memory, so a test may read and write `Gpu` blocks too. Calls are
/// named `map`, `allocate`, `free`, `register`, `unregister`,
/// `create_stream`, `check_stream`, `stream_id`, `synchronize`,
/// `capture`, `capture_id`, `watch_graph`, `begin_capture`, `end_capture`, `launch_graph`,
/// `create_event`, `record`, `record_device`, `query`, `enqueue_wait`, `copy`, `zero`,
/// `load_kernels` and `kernel`.
#[derive(Clone)]
pub struct Simulator(Arc<SimDriver>);

impl PoolBuilder {
    /// Runs the pool on a simulated device.
    pub fn simulator(self, simulator: &Simulator) -> Self {
        self.driver(simulator.0.clone())
    }
}

fn get_handle(stream: &Stream) -> RawStream {
    RawStream(stream.launch_handle().addr())
}

impl Default for Simulator {
    fn default() -> Self {
        Self::new()
    }
}

impl Simulator {
    /// A device with 64 GiB of each placement. Only bytes that are written take real memory.
    pub fn new() -> Self {
        Self(Arc::new(SimDriver::new()))
    }

    /// Sets how many bytes of each placement the device has.
    #[must_use]
    pub fn with_capacity(self, bytes: usize) -> Self {
        self.0.script().capacity = bytes;
        self
    }

    /// Makes it a device that cannot map memory into an address range.
    #[must_use]
    pub fn without_mapping(self) -> Self {
        self.0.script().maps = false;
        self
    }

    /// Makes it a device without concurrent managed access.
    #[must_use]
    pub fn without_concurrent_managed_access(self) -> Self {
        self.0.script().concurrent_managed = false;
        self
    }

    /// Makes a fence take at least this long to be seen finished, as on a real device, even when
    /// no work is ahead of it.
    #[must_use]
    pub fn with_fence_latency(self, latency: Duration) -> Self {
        self.0.script().latency = latency;
        self
    }

    /// Holds back the work queued on `stream` from now on, until the result is dropped.
    pub fn stall(&self, stream: &Stream) -> Result<Stall> {
        let (raw, machine) = (get_handle(stream), &mut self.0.script().machine);
        let id = machine.tick();
        machine.stalls.insert(id);
        machine.enqueue(raw, Work::Stall(id))?;
        Ok(Stall { device: self.0.clone(), id })
    }

    /// Queues `kernel` on `stream`. It must not call the simulator or a pool on it.
    pub fn launch(&self, stream: &Stream, kernel: impl Fn() + Send + Sync + 'static) -> Result<()> {
        let raw = get_handle(stream);
        self.0.script().machine.enqueue(raw, Work::Run(Arc::new(kernel)))
    }

    /// Starts capturing the work queued on `stream` into a graph.
    pub fn begin_capture(&self, stream: &Stream) -> Result<()> {
        let handle =
            if stream.state().is_announced() { stream.launch_handle() } else { stream.as_raw() };
        let raw = RawStream(handle.addr());
        self.0.script().machine.begin_capture(raw, None)
    }

    /// Ends a capture. Fails if a call has invalidated it.
    pub fn end_capture(&self, stream: &Stream) -> Result<Graph> {
        let raw = get_handle(stream);
        let recording = Arc::new(self.0.script().machine.end_capture(raw)?);
        Ok(Graph { device: self.0.clone(), recording })
    }

    /// Fails the next call named `call` with a `CUresult`, unless the result is dropped first.
    /// Several failures of one call fire in the order that they were arranged.
    ///
    /// ```
    /// use streamalloc::{MemoryPool, sim::Simulator};
    ///
    /// let gpu = Simulator::new();
    /// let pool = MemoryPool::builder().simulator(&gpu).build()?;
    /// let failure = gpu.fail_next("create_stream", 2);
    /// assert!(pool.create_stream().is_err() && failure.happened());
    /// # Ok::<(), streamalloc::Error>(())
    /// ```
    ///
    /// # Panics
    /// If no call has that name.
    #[track_caller]
    pub fn fail_next(&self, call: &'static str, code: i32) -> Failure {
        let id = self.0.script().calls.fail_next(call, code);
        Failure { device: self.0.clone(), id }
    }

    /// Fails the `n`th call from now, counted from 1, with a `CUresult`. It is for trying every `n`
    /// in turn; [`fail_next`](Self::fail_next) aims at one call.
    pub fn fail_call(&self, n: usize, code: i32) {
        self.0.script().calls.fail_nth(n, code);
    }

    /// Fails every call from now on with a `CUresult`, as CUDA does after a kernel faults.
    pub fn lose_device(&self, code: i32) {
        self.0.update(|script| script.lost = Some(code));
    }

    /// Stops the next thread that makes `call` inside it, until the result is dropped.
    ///
    /// # Panics
    /// If no call has that name.
    #[track_caller]
    pub fn trap(&self, call: &'static str) -> Trap {
        call_position(call);
        self.0.script().trap = Some(call);
        Trap(self.0.clone())
    }

    /// How many times `call` has been made.
    ///
    /// # Panics
    /// If no call has that name.
    #[track_caller]
    pub fn calls(&self, call: &str) -> usize {
        self.0.script().calls.made(call)
    }

    /// How many calls have been made in all.
    pub fn total_calls(&self) -> usize {
        self.0.script().calls.total()
    }

    /// What has been taken from the device and not returned.
    pub fn outstanding(&self) -> Outstanding {
        let script = self.0.script();
        let (bytes, machine) =
            (script.bytes.iter().chain(script.registered.values()).sum(), &script.machine);
        Outstanding {
            bytes,
            addresses: script.addresses,
            streams: machine.streams(),
            events: machine.events(),
        }
    }

    /// Calls that could crash a real driver: uses of destroyed handles, work that another thread queues
    /// in a [`Stream::capture`], and events that are reused before their capture ends. Also calls made
    /// under one of the pool's spin locks.
    pub fn misuses(&self) -> Vec<String> {
        self.0.script().machine.misuses.clone()
    }
}

/// Whether the calling thread holds one of a pool's spin locks. Always false without debug
/// assertions. A test's global allocator or logger can check that it never runs under one.
#[doc(hidden)]
pub fn holds_spin_lock() -> bool {
    crate::sync::holds_spin_lock()
}

/// The resources that a [`Simulator`] has handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outstanding {
    /// Bytes of all placements, and of registered memory.
    pub bytes: usize,
    /// Bytes of address ranges that are reserved, whether or not memory is mapped there.
    pub addresses: usize,
    /// Created streams.
    pub streams: usize,
    /// Events.
    pub events: usize,
}

/// A call that is set to fail. Dropping it before then lets the call succeed.
#[must_use = "dropping it disarms the failure"]
pub struct Failure {
    device: Arc<SimDriver>,
    id: u64,
}

impl Failure {
    /// Whether the call has been made, and has failed.
    #[must_use]
    pub fn happened(&self) -> bool {
        !self.device.script().calls.is_armed(self.id)
    }
}

impl Drop for Failure {
    fn drop(&mut self) {
        self.device.script().calls.disarm(self.id);
    }
}

/// Holds back a stream's work until it is dropped.
#[must_use = "dropping it lifts the stall"]
pub struct Stall {
    device: Arc<SimDriver>,
    id: u64,
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.device.update(|script| script.machine.stalls.remove(&self.id));
    }
}

/// Holds one thread inside a driver call until it is dropped.
#[must_use = "dropping it lets the thread go"]
pub struct Trap(Arc<SimDriver>);

impl Trap {
    /// Blocks until a thread is caught.
    pub fn wait_for_catch(&self) {
        drop(self.0.wait_until(self.0.script(), |script| script.trapped));
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        self.0.update(|script| (script.trap, script.trapped) = (None, false));
    }
}

/// Captured work. Dropping it releases the blocks that are held for it.
#[must_use = "dropping it destroys the graph"]
pub struct Graph {
    device: Arc<SimDriver>,
    recording: Arc<Recording>,
}

impl Graph {
    /// Queues the captured work on `stream`.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let raw = get_handle(stream);
        self.device.script().machine.launch(&self.recording, raw)
    }
}
