//! One way to stall, copy and capture on either the simulator or a real GPU.

#![allow(dead_code, unused_macros, reason = "each test binary uses a part")]

pub mod gpu;
pub mod subject;
#[macro_use]
pub mod target;

use std::any::Any;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use streamalloc::sim::Simulator;
use streamalloc::{MemoryPool, PoolBuilder, Stream};

/// Turns each `fn case(rig: &Rig)` into the tests `case::simulator` and `case::gpu`.
macro_rules! on_simulator_and_gpu {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use $crate::support::Rig;

            #[test]
            fn simulator() {
                Rig::simulator().run(super::$case);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                Rig::gpu().run(super::$case);
            }
        }
    )*};
}

pub enum Rig {
    Simulator(Simulator),
    Gpu(gpu::Gpu),
}

/// Holds back a stream's work until it is dropped.
#[must_use]
pub struct Stall(Box<dyn Any + Send>);

/// Captured work. Dropping it destroys the graph; a GPU tells the pool a moment later.
pub enum Graph {
    Simulator(streamalloc::sim::Graph),
    Gpu(gpu::Graph),
}

impl Graph {
    pub fn launch(&self, stream: &Stream) {
        match self {
            Self::Simulator(graph) => graph.launch(stream).unwrap(),
            Self::Gpu(graph) => graph.launch(stream),
        }
    }
}

impl Rig {
    pub fn simulator() -> Self {
        Self::Simulator(Simulator::new())
    }

    /// Panics without a GPU. Tests take turns, since stalls and captures affect the whole device.
    pub fn gpu() -> Self {
        Self::Gpu(gpu::Gpu::take_turn())
    }

    pub fn run(self, case: impl FnOnce(&Self)) {
        case(&self);
        if let Self::Simulator(simulator) = &self {
            assert_eq!(simulator.misuses(), [""; 0]);
        }
    }

    pub fn builder(&self) -> PoolBuilder {
        match self {
            Self::Simulator(simulator) => MemoryPool::builder().simulator(simulator),
            Self::Gpu(_) => MemoryPool::builder().device(0),
        }
    }

    pub fn pool(&self) -> MemoryPool {
        self.builder().build().unwrap()
    }

    pub fn stall(&self, stream: &Stream) -> Stall {
        match self {
            Self::Simulator(simulator) => Stall(Box::new(simulator.stall(stream).unwrap())),
            Self::Gpu(gpu) => Stall(Box::new(gpu.stall(stream))),
        }
    }

    /// Queues a copy behind the pool's back, as a user's own CUDA call would.
    ///
    /// # Safety
    /// Both ranges are pool memory that is still mapped when the copy runs.
    pub unsafe fn copy(&self, stream: &Stream, to: *mut u8, from: *const u8, size: usize) {
        let (to, from) = (to.expose_provenance(), from.expose_provenance());
        match self {
            Self::Simulator(simulator) => {
                // SAFETY: the caller's promise; all simulated memory is host memory.
                let copy = move || unsafe {
                    with_exposed_provenance_mut::<u8>(to)
                        .copy_from(with_exposed_provenance(from), size);
                };
                simulator.launch(stream, copy).unwrap();
            }
            // SAFETY: the caller's promise.
            Self::Gpu(gpu) => unsafe { gpu.copy(stream, to, from, size) },
        }
    }

    /// Queues a kernel that adds 1 to each of `len` values.
    ///
    /// # Safety
    /// The values are GPU-visible, and still mapped when the kernel runs.
    pub unsafe fn increment(&self, stream: &Stream, values: *mut u32, len: usize) {
        let address = values.expose_provenance();
        match self {
            Self::Simulator(simulator) => {
                let kernel = move || {
                    let values = with_exposed_provenance_mut::<u32>(address);
                    // SAFETY: the caller's promise; all simulated memory is host memory.
                    let values = unsafe { std::slice::from_raw_parts_mut(values, len) };
                    values.iter_mut().for_each(|value| *value = value.wrapping_add(1));
                };
                simulator.launch(stream, kernel).unwrap();
            }
            // SAFETY: the caller's promise.
            Self::Gpu(gpu) => unsafe { gpu.increment(stream, address, len) },
        }
    }

    /// Begins a capture in global mode, the one that is easiest to break.
    pub fn begin_capture(&self, stream: &Stream) {
        stream.as_raw();
        self.begin_announced_capture(stream);
    }

    pub fn begin_announced_capture(&self, stream: &Stream) {
        match self {
            Self::Simulator(simulator) => simulator.begin_capture(stream).unwrap(),
            Self::Gpu(gpu) => gpu.begin_capture(stream),
        }
    }

    /// Panics if the capture was invalidated.
    pub fn end_capture(&self, stream: &Stream) -> Graph {
        match self {
            Self::Simulator(simulator) => Graph::Simulator(simulator.end_capture(stream).unwrap()),
            Self::Gpu(gpu) => Graph::Gpu(gpu.end_capture(stream)),
        }
    }
}
