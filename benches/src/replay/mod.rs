//! Replays a trace through the public stream-ordered API, by the protocol of `peers/replay.cpp`.

mod exposure;
mod graphs;
mod player;

pub use exposure::{Exposure, stream, streams};
pub use graphs::{GraphFootprints, graph_footprints};
pub use player::Player;

use crate::median;
use crate::trace::Trace;
use anyhow::Result;
use cudarc::driver::CudaContext;
use std::ops::Range;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use streamalloc::MemoryPlacement::{self, Cpu, CpuPinned, Gpu, Managed};
use streamalloc::{Backend, MemoryPool, StreamOrderedAllocator};

/// They follow one that warms the pool.
const TIMED_PASSES: usize = 7;

/// How often a [`history`] reads the pool's counters: every third pixel of a plot.
const STRETCHES: usize = 256;

/// Evaluates `$body` with a placement's own allocator type, so that no call is dynamic.
macro_rules! with_allocator {
    ($pool:expr, $placement:expr, |$allocator:ident| $body:expr) => {
        with_allocator!(@ $pool, $placement, $allocator, $body, Gpu device, CpuPinned pinned, Cpu host, Managed managed)
    };
    (@ $pool:expr, $placement:expr, $allocator:ident, $body:expr, $($variant:ident $method:ident),*) => {
        match $placement {
            $($variant => {
                let $allocator = &$pool.$method();
                $body
            })*
        }
    };
}

/// Who replays a trace. The default is one thread, with the streams' handles out.
#[derive(Clone, Copy)]
pub struct Setup {
    /// Each has its own copy of the trace.
    pub threads: usize,
    /// Of every stream.
    pub exposure: Exposure,
    /// Whether all threads use one set of streams.
    pub share_streams: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self { threads: 1, exposure: Exposure::Shared, share_streams: false }
    }
}

/// What a replay measured. Times are over one thread's operations.
pub struct Outcome {
    /// The median pass, each as long as its slowest thread.
    pub ns_per_op: f64,
    /// The warming pass, which takes memory from the driver.
    pub first_ns_per_op: f64,
    /// The median pass, from its first start to its last end: for threads that must take turns.
    pub wall_ns_per_op: f64,
    /// Peak reserved bytes over peak requested bytes, after all passes.
    pub footprint: f64,
}

/// Has each thread replay its own copy of the trace. The pool must be new.
pub fn measure(
    pool: &MemoryPool,
    placement: MemoryPlacement,
    trace: &Trace,
    setup: Setup,
) -> Result<Outcome> {
    let sets = if setup.share_streams { 1 } else { setup.threads };
    let streams = streams(pool, sets * trace.streams, setup.exposure)?;
    let context = match pool.backend() {
        Backend::Cuda { device } => Some(CudaContext::new(device as usize)?),
        _ => None,
    };
    let edge = Barrier::new(setup.threads);
    let worker = |streams| {
        with_allocator!(pool, placement, |allocator| {
            time_passes(Player::new(allocator, trace, streams), &edge, context.as_deref())
        })
    };
    let threads: Vec<_> = std::thread::scope(|scope| {
        let sets = streams.chunks(trace.streams).cycle().take(setup.threads);
        let workers: Vec<_> = sets.map(|set| scope.spawn(move || worker(set))).collect();
        workers.into_iter().map(|it| it.join().expect("a replay panicked")).collect::<Result<_>>()
    })?;

    let spans = |pass: usize| threads.iter().map(move |passes| &passes[pass]);
    let per_op = |time: Option<Duration>| {
        time.expect("there is a thread").as_secs_f64() * 1e9 / trace.ops.len() as f64
    };
    let slowest = |pass| per_op(spans(pass).map(|span| span.end - span.start).max());
    let wall = |pass| {
        let (start, end) = (spans(pass).map(|s| s.start).min(), spans(pass).map(|s| s.end).max());
        per_op(end.zip(start).map(|(end, start)| end - start))
    };
    let reserved = pool.stats(placement).peak_reserved_bytes;
    Ok(Outcome {
        ns_per_op: median((1..=TIMED_PASSES).map(slowest)),
        first_ns_per_op: slowest(0),
        wall_ns_per_op: median((1..=TIMED_PASSES).map(wall)),
        footprint: reserved as f64 / (trace.peak * setup.threads) as f64,
    })
}

/// When each of one thread's passes began and ended.
fn time_passes(
    mut player: Player<'_, impl StreamOrderedAllocator>,
    edge: &Barrier,
    context: Option<&CudaContext>,
) -> Result<Vec<Range<Instant>>> {
    // As for the peers, this goes past the pool: `Stream::synchronize` would reclaim off the clock.
    let synchronize = || Ok(context.map_or(Ok(()), CudaContext::synchronize)?);
    // A thread that fails still meets the others at every edge.
    let (mut outcome, mut passes): (Result<()>, _) = (synchronize(), Vec::new());
    for _ in 0..=TIMED_PASSES {
        edge.wait();
        let start = Instant::now();
        outcome = outcome.and_then(|()| Ok(player.play()?));
        passes.push(start..Instant::now());
        edge.wait();
        outcome = outcome.and_then(|()| synchronize());
    }
    outcome.map(|()| passes)
}

/// Requested and reserved bytes after each operation of one replay.
///
/// Reading the pool's counters visits every stream, so a long trace is cut into a fixed number of
/// stretches, and each shows the most that was reserved in it.
pub fn history(
    pool: &MemoryPool,
    placement: MemoryPlacement,
    trace: &Trace,
) -> Result<Vec<[usize; 2]>> {
    let streams = streams(pool, trace.streams, Exposure::Shared)?;
    let (mut history, mut live) = (Vec::with_capacity(trace.ops.len()), 0);
    with_allocator!(pool, placement, |allocator| {
        let mut player = Player::new(allocator, trace, &streams);
        for stretch in trace.ops.chunks(trace.ops.len().div_ceil(STRETCHES).max(1)) {
            pool.reset_peaks();
            player.steps(stretch)?;
            let reserved = pool.stats(placement).peak_reserved_bytes;
            for op in stretch {
                live = if op.allocates { live + op.layout.size() } else { live - op.layout.size() };
                history.push([live, reserved]);
            }
        }
    });
    Ok(history)
}
