//! One thread of the model: what it owns, and how it chooses and checks its operations.

use crate::buffers::Buffer;
use crate::context::{Context, create_stream};
use crate::graphs::{ModelGraph, Recording};
use crate::shadow::{Effect, Shadow};
use crate::support::subject::eventually as wait_until;
use crate::support::{Rig, Stall};
use crate::totals::{Counter, Totals};
use crate::transfers::HostBuffers;
use fastrand::Rng;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use streamalloc::{Error, GraphGroup, Result, Stream};

const PRIVATE_STREAM_COUNT: usize = 3;

pub struct Worker<'a> {
    /// Declared first, so that a panic releases them before any drop that waits. They are also
    /// released before every blocking call, since other workers' streams may depend on them.
    pub stalls: Vec<Stall>,
    pub context: &'a Context<'a>,
    pub rng: Rng,
    pub totals: Totals,
    pub private_streams: Vec<Stream>,
    pub private_group: GraphGroup,
    pub buffers: Vec<Buffer>,
    pub host: HostBuffers,
    pub graphs: Vec<ModelGraph>,
    /// `Some` while this worker is inside a capture's closure.
    pub recording: Option<Recording>,
}

/// Sets its flag if the thread panics, which stops the other workers.
struct PanicGuard<'a>(&'a AtomicBool);

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_or(std::thread::panicking(), Relaxed);
    }
}

pub fn take_random<T>(rng: &mut Rng, items: &mut Vec<T>) -> Option<T> {
    rng.choice(0..items.len()).map(|index| items.swap_remove(index))
}

/// Adds `item`, after dropping random items until fewer than `limit` are left.
pub fn push_bounded<T>(rng: &mut Rng, items: &mut Vec<T>, limit: usize, item: T) {
    while items.len() >= limit {
        take_random(rng, items);
    }
    items.push(item);
}

impl<'a> Worker<'a> {
    pub fn new(context: &'a Context<'a>, rng: Rng) -> Self {
        let streams = (0..PRIVATE_STREAM_COUNT).map(|kind| create_stream(context.pool, kind));
        Self {
            stalls: Vec::new(),
            context,
            rng,
            totals: Totals::default(),
            private_streams: streams.collect(),
            private_group: GraphGroup::new(),
            buffers: Vec::new(),
            host: HostBuffers::default(),
            graphs: Vec::new(),
            recording: None,
        }
    }

    /// Runs its steps, and then serves probes until every worker has run its own.
    pub fn run(mut self) -> Self {
        let context = self.context;
        let _guard = PanicGuard(&context.has_failed);
        let mut step_rng = self.rng.fork();
        for _ in (0..).take_while(|&step_count| context.should_continue(step_count)) {
            self.serve_probe();
            // Reseeding keeps the sequence of operations independent of earlier refusals.
            self.rng = step_rng.fork();
            self.run_step();
        }
        self.stalls.clear();
        context.active_worker_count.fetch_sub(1, Relaxed);
        wait_until(|| {
            self.serve_probe();
            context.active_worker_count.load(Relaxed) == 0 || context.has_failed.load(Relaxed)
        });
        self
    }

    /// Verifies everything that it owns. All captures have ended, so no call may be refused.
    pub fn finish(mut self) -> Totals {
        let refusal_count = self.totals.get(Counter::Refusals);
        self.verify_graphs();
        self.verify_host_buffers();
        self.verify_device_buffers();
        assert_eq!(self.totals.get(Counter::Refusals), refusal_count, "refused with no capture");
        self.totals
    }

    fn run_step(&mut self) {
        if self.rng.bool() {
            return self.run_capturable_operation();
        }
        self.count(Counter::Operations);
        // An operation returns `None` if it is refused or lacks an operand.
        _ = match self.rng.u32(..32) {
            0..8 => self.capture_graph(),
            8..14 => self.launch_graph(),
            14..17 => self.access_captured_transfers(),
            17 => self.drop_graph_or_transfer(),
            18..23 => self.finish_transfer(),
            23..26 => self.move_buffer(),
            26 => self.split_buffer(),
            27 => self.synchronize_stream(),
            28 => self.replace_stream(),
            29 | 30 => self.toggle_stall(),
            _ => self.trim_pool(),
        };
    }

    /// Runs an operation that is legal both inside and outside a capture.
    pub fn run_capturable_operation(&mut self) {
        self.count(Counter::Operations);
        _ = match self.rng.u32(..24) {
            0..3 => self.create_buffer(),
            3 => self.drop_buffer(),
            4 => self.zero_range(),
            5..8 => self.copy_between_buffers(),
            8 | 9 => self.launch_kernel(),
            10 => self.grow_buffer(),
            11..14 => self.change_host_buffers(),
            14..19 => self.start_transfer(),
            19..22 => self.download_buffer(),
            _ => self.order_streams(),
        };
    }

    pub fn count(&mut self, counter: Counter) {
        self.totals.add(counter, 1);
    }

    #[track_caller]
    pub fn verify_values(&mut self, actual: &[u32], shadow: &Shadow) {
        shadow.assert_matches(actual);
        self.totals.add(Counter::BytesChecked, size_of_val(actual));
    }

    /// Returns `None` if another worker's capture refused the call. Panics on any other error,
    /// and on a refusal inside a capture, whose streams this worker owns.
    #[track_caller]
    pub fn check_result<T>(&mut self, result: Result<T>) -> Option<T> {
        let is_refusable = self.recording.is_none();
        self.check_refusable_result(result, is_refusable)
    }

    #[track_caller]
    pub fn check_refusable_result<T>(
        &mut self,
        result: Result<T>,
        is_refusable: bool,
    ) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Error::Capturing { .. })
                if is_refusable && self.context.config.has_contention() =>
            {
                self.count(Counter::Refusals);
            }
            Err(error) => panic!("unexpected error: {error:?}"),
        }
        None
    }

    /// Applies `effect` now, or records it for the launches of the graph being captured.
    pub fn submit_effect(&mut self, effect: Effect) {
        match &mut self.recording {
            Some(recording) => recording.effects.push(effect),
            None => effect.apply(),
        }
    }

    /// Few distinct sizes, so that freed blocks are soon reused. The rare large ones delay a GPU.
    pub fn choose_len(&mut self) -> usize {
        match self.rng.u32(..256) {
            0 => 300_000,
            1..24 => 20_000,
            _ => self.rng.choice([1, 7, 256, 256, 1024]).unwrap(),
        }
    }

    /// A non-empty range within `0..len`.
    pub fn choose_range(&mut self, len: usize) -> Range<usize> {
        let start = if self.rng.bool() { 0 } else { self.rng.usize(..len) };
        start..self.rng.usize(start + 1..=len)
    }

    /// A private or a common stream. Inside a capture, the stream joins it.
    pub fn choose_stream(&mut self) -> Option<Stream> {
        let common_streams = &self.context.common_streams;
        let index = self.rng.usize(..PRIVATE_STREAM_COUNT + common_streams.len());
        let stream = match common_streams.get(index) {
            Some(slot) => slot.lock().unwrap().clone(),
            None => self.private_streams[index - common_streams.len()].clone(),
        };
        self.fork_capture_to(&stream).map(|()| stream)
    }

    fn order_streams(&mut self) -> Option<()> {
        let (waiter, producer) = (self.choose_stream()?, self.choose_stream()?);
        self.check_result(waiter.wait_for(&producer))
    }

    fn synchronize_stream(&mut self) -> Option<()> {
        let stream = self.choose_stream()?;
        self.stalls.clear();
        self.check_result(stream.synchronize())
    }

    /// The old stream is destroyed with the last buffer or graph that uses it.
    fn replace_stream(&mut self) -> Option<()> {
        let mut stream = create_stream(self.context.pool, self.rng.usize(..));
        if self.rng.u32(..8) == 0 {
            let slot = self.rng.choice(&self.context.common_streams)?;
            std::mem::swap(&mut *slot.lock().unwrap(), &mut stream);
        } else {
            self.private_streams[self.rng.usize(..PRIVATE_STREAM_COUNT)] = stream;
        }
        Some(())
    }

    /// The simulator runs work immediately unless it is stalled. A GPU is never stalled, since CUDA
    /// may wait for running kernels when it builds or destroys a graph.
    fn toggle_stall(&mut self) -> Option<()> {
        if self.stalls.len() == 2 {
            take_random(&mut self.rng, &mut self.stalls);
        } else if let Rig::Simulator(_) = self.context.rig {
            // A stall is a raw launch, so it must not race with another worker's capture.
            self.stalls.push(self.context.rig.stall(self.rng.choice(&self.private_streams)?));
        }
        Some(())
    }

    /// Rare, since unmapping and mapping memory would dominate a GPU run.
    fn trim_pool(&mut self) -> Option<()> {
        if self.rng.u32(..8) == 0 {
            let _guard = self.context.trim_lock.try_lock().ok()?;
            self.stalls.clear();
            self.context.pool.trim().unwrap();
        }
        Some(())
    }
}
