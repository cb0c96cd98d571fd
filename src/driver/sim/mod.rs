//! A scriptable device. Every placement is host memory, so tests can read any byte.
//!
//! Its lock is std's even under loom: a driver call is one indivisible step of a model.

mod calls;
mod machine;

pub use calls::{Calls, position as call_position};
pub use machine::{Machine, Recording, Work};

use super::{
    CaptureStatus, CopyJob, Direction, Driver, Event, Executable, Extent, GraphWatch, HostDriver,
    Kernel, Memory, RawGraph, RawStream, Streams,
};
use crate::MemoryPlacement::{self, Cpu, Managed};
use crate::sync::{Arc, AtomicU32, Ordering::AcqRel, holds_spin_lock, thread};
use crate::{Backend, DriverError, Result};
use machine::Point;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// What a test has arranged, and what it can observe.
pub struct Script {
    pub machine: Machine,
    pub capacity: usize,
    pub maps: bool,
    pub concurrent_managed: bool,
    /// How long after it is recorded an event can first be seen to finish.
    pub latency: Duration,
    /// The error that every call now returns.
    pub lost: Option<i32>,
    /// A call that the next thread to make it stops in.
    pub trap: Option<&'static str>,
    pub trapped: bool,
    pub calls: Calls,
    pub bytes: [usize; 4],
    /// Bytes of address ranges that are reserved.
    pub addresses: usize,
    pub graphs: HashMap<usize, Arc<Recording>>,
    /// The size of each registered range, by its start.
    pub registered: BTreeMap<usize, usize>,
}

pub struct SimDriver {
    script: Mutex<Script>,
    changed: Condvar,
    /// Shows a model that the lock orders calls, and lets it switch threads between them.
    steps: AtomicU32,
}

type Guard<'a> = MutexGuard<'a, Script>;

impl SimDriver {
    pub fn new() -> Self {
        let script = Script {
            machine: Machine::new(),
            capacity: 64 << 30,
            maps: true,
            concurrent_managed: true,
            latency: Duration::ZERO,
            lost: None,
            trap: None,
            trapped: false,
            calls: Calls::default(),
            bytes: [0; 4],
            addresses: 0,
            graphs: HashMap::new(),
            registered: BTreeMap::new(),
        };
        Self { script: Mutex::new(script), changed: Condvar::new(), steps: AtomicU32::new(0) }
    }

    pub fn script(&self) -> Guard<'_> {
        self.steps.fetch_add(1, AcqRel);
        self.script.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the script, then lets queued work and waiting threads go on.
    pub fn update<T>(&self, change: impl FnOnce(&mut Script) -> T) -> T {
        let mut script = self.script();
        let result = change(&mut script);
        script.machine.run();
        self.changed.notify_all();
        result
    }

    pub fn wait_until<'a>(&self, script: Guard<'a>, done: impl Fn(&Script) -> bool) -> Guard<'a> {
        let script = self.changed.wait_while(script, |script| !done(script));
        script.unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a call, and traps or fails it as scripted.
    fn enter(&self, call: &'static str) -> Result<Guard<'_>> {
        let mut script = self.script();
        if holds_spin_lock() {
            script.machine.misuses.push(format!("{call} under a spin lock"));
        }
        let ordinal = script.calls.count(call);
        if script.trap.take_if(|trap| *trap == call).is_some() {
            script.trapped = true;
            self.changed.notify_all();
            script = self.wait_until(script, |script| !script.trapped);
        }
        let failure = script.calls.take_failure(call, ordinal);
        match script.lost.or(failure) {
            Some(code) => Err(DriverError { call, code }.into()),
            None => Ok(script),
        }
    }

    fn block_until(&self, script: Guard<'_>, call: &'static str, point: Point) -> Result<()> {
        let script = self.wait_until(script, |s| s.lost.is_some() || s.machine.has_passed(point));
        script.lost.map_or(Ok(()), |code| Err(DriverError { call, code }.into()))
    }

    fn obtain(
        &self,
        call: &'static str,
        placement: MemoryPlacement,
        size: usize,
        pages: impl FnOnce() -> Result<Extent>,
    ) -> Result<Extent> {
        let mut script = self.enter(call)?;
        if script.bytes[placement.index()].saturating_add(size) > script.capacity {
            return Err(DriverError { call, code: DriverError::OUT_OF_MEMORY }.into());
        }
        pages().inspect(|_| script.bytes[placement.index()] += size)
    }

    fn enqueue(
        &self,
        call: &'static str,
        on: RawStream,
        work: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.enter(call)?.machine.enqueue(on, Work::Run(Arc::new(move || _ = work())))
    }
}

impl Driver for SimDriver {
    fn backend(&self) -> Backend {
        Backend::Simulator
    }

    fn identity(&self) -> u64 {
        std::ptr::from_ref(self).addr() as u64
    }
}

impl Memory for SimDriver {
    fn capacity(&self, _: MemoryPlacement) -> Option<usize> {
        Some(self.script().capacity)
    }

    fn has_concurrent_managed_access(&self) -> bool {
        self.script().concurrent_managed
    }

    fn allocates_faster_in_bulk(&self, placement: MemoryPlacement) -> bool {
        placement == MemoryPlacement::CpuPinned
    }

    fn reserve_addresses(&self, placement: MemoryPlacement, size: usize) -> Option<usize> {
        let mut script = self.script();
        let maps = script.maps && placement != Managed;
        maps.then(|| HostDriver.reserve_addresses(Cpu, size))?.inspect(|_| script.addresses += size)
    }

    unsafe fn release_addresses(&self, _: MemoryPlacement, start: usize, size: usize) {
        // SAFETY: the caller's promise.
        unsafe { HostDriver.release_addresses(Cpu, start, size) };
        self.script().addresses -= size;
    }

    unsafe fn map(&self, placement: MemoryPlacement, start: usize, size: usize) -> Result<Extent> {
        // SAFETY: the caller's promise.
        self.obtain("map", placement, size, || unsafe { HostDriver.map(Cpu, start, size) })
    }

    fn allocate(&self, placement: MemoryPlacement, size: usize, _: bool) -> Result<Extent> {
        self.obtain("allocate", placement, size, || HostDriver.allocate(Cpu, size, false))
    }

    unsafe fn free(&self, placement: MemoryPlacement, extent: &Extent) -> Result<()> {
        let mut script = self.enter("free")?;
        if !extent.is_mapped() {
            let now = script.machine.now();
            self.block_until(script, "free", now)?;
            script = self.script();
        }
        // SAFETY: the caller's promise.
        unsafe { HostDriver.free(Cpu, extent) }
            .map(|()| script.bytes[placement.index()] -= extent.size)
    }

    unsafe fn register(&self, start: usize, size: usize) -> Result<()> {
        let mut script = self.enter("register")?;
        let below = script.registered.range(..start + size).next_back();
        if below.is_some_and(|(other, len)| other + len > start) {
            let code = DriverError::ALREADY_REGISTERED;
            return Err(DriverError { call: "register", code }.into());
        }
        script.registered.insert(start, size);
        Ok(())
    }

    unsafe fn unregister(&self, start: usize) -> Result<()> {
        let script = self.enter("unregister")?;
        let now = script.machine.now();
        self.block_until(script, "unregister", now)?;
        self.script().registered.remove(&start);
        Ok(())
    }
}

impl Streams for SimDriver {
    fn create_stream(&self) -> Result<RawStream> {
        Ok(self.enter("create_stream")?.machine.create_stream())
    }

    fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // Nobody could retry a failed destroy, so these calls are never failed.
        self.script().machine.destroy_stream(stream)
    }

    fn check_stream(&self, stream: RawStream) -> Result<()> {
        self.enter("check_stream")?.machine.recording(stream).map(drop)
    }

    fn stream_id(&self, stream: RawStream) -> Result<Option<u64>> {
        self.enter("stream_id")?.machine.stream_id(stream).map(Some)
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        let mut script = self.enter("synchronize")?;
        let now = script.machine.stream_point(stream)?;
        self.block_until(script, "synchronize", now)
    }

    fn query_capture(&self, stream: RawStream) -> Result<CaptureStatus> {
        Ok(match self.enter("capture")?.machine.recording(stream)? {
            None => CaptureStatus::Idle,
            Some((_, recording)) if recording.invalidated => CaptureStatus::Blocked,
            Some(_) => CaptureStatus::Recording,
        })
    }

    fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        Ok(self.enter("capture_id")?.machine.recording(stream)?.map(|(id, _)| id))
    }

    fn watch_graph(&self, stream: RawStream, watch: &GraphWatch) -> Result<()> {
        if let Some((_, recording)) = self.enter("watch_graph")?.machine.recording(stream)? {
            recording.watches.push(watch.clone());
        }
        Ok(())
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        self.enter("begin_capture")?.machine.begin_capture(stream, Some(thread::current_id()))
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let entered = self.enter("end_capture").map(drop);
        let mut script = self.script();
        let (recording, graph) =
            (script.machine.end_capture(stream), script.machine.tick() as usize);
        script.graphs.insert(graph, Arc::new(entered.and(recording)?));
        Ok(RawGraph(graph))
    }

    fn instantiate_graph(&self, graph: RawGraph) -> Result<Executable> {
        Ok(Executable(graph.0))
    }

    fn destroy_raw_graph(&self, graph: RawGraph) {
        self.script().graphs.remove(&graph.0);
    }

    fn launch_graph(&self, graph: Executable, stream: RawStream) -> Result<()> {
        let script = &mut *self.enter("launch_graph")?;
        script.machine.launch(&script.graphs[&graph.0], stream)
    }

    fn destroy_graph(&self, graph: Executable) -> Result<()> {
        self.script().graphs.remove(&graph.0);
        Ok(())
    }

    fn create_event(&self) -> Result<Event> {
        Ok(self.enter("create_event")?.machine.create_event())
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        self.script().machine.destroy_event(event)
    }

    fn record(&self, event: Event, stream: RawStream) -> Result<()> {
        self.enter("record")?.machine.record(event, Some(stream))
    }

    fn record_device(&self, event: Event) -> Result<()> {
        self.enter("record_device")?.machine.record(event, None)
    }

    fn is_finished(&self, event: Event) -> Result<bool> {
        let mut script = self.enter("query")?;
        let point = script.machine.event_point(event)?;
        Ok(script.machine.has_passed(point) && script.machine.age(event) >= script.latency)
    }

    fn enqueue_wait(&self, stream: RawStream, event: Event) -> Result<()> {
        self.enter("enqueue_wait")?.machine.enqueue_wait(stream, event)
    }

    unsafe fn enqueue_copy(&self, on: RawStream, way: Direction, copy: CopyJob) -> Result<()> {
        // SAFETY: the caller keeps both ranges valid until the work has run.
        self.enqueue("copy", on, move || unsafe { HostDriver.enqueue_copy(on, way, copy) })
    }

    fn load_kernels(&self) -> Result<()> {
        self.enter("load_kernels").map(drop)
    }

    unsafe fn enqueue_kernel(&self, on: RawStream, kernel: Kernel) -> Result<()> {
        // SAFETY: the caller keeps its memory valid until the work has run.
        self.enqueue("kernel", on, move || unsafe { HostDriver.enqueue_kernel(on, kernel) })
    }

    unsafe fn enqueue_zero(&self, on: RawStream, start: usize, size: usize) -> Result<()> {
        // SAFETY: the caller keeps the range valid until the work has run.
        self.enqueue("zero", on, move || unsafe { HostDriver.enqueue_zero(on, start, size) })
    }
}
