//! Sixteen threads push batches through eight streams under tight limits, and check every byte.
//!
//! `SOAK_SECONDS` sets how long the GPU run lasts. The default is 120.

mod support;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::{Stream, bytemuck};
use support::Rig;
use support::subject::{Block, FOREVER, MIB, Route, Subject};

const THREADS: usize = 16;
const STREAMS: usize = 8;
/// Batches that a thread queues before it checks them.
const DEPTH: usize = 8;
const LIMITS: [(MemoryPlacement, usize); 2] = [(CpuPinned, 24 * MIB), (Gpu, 12 * MIB)];

#[derive(Default)]
struct Totals {
    batches: AtomicUsize,
    bytes: AtomicUsize,
    wrong_values: AtomicUsize,
}

/// Queued work, whose result should count up from `first`.
struct Batch {
    result: Block,
    first: u32,
    device: Option<Block>,
}

struct Worker<'a> {
    rig: &'a Rig,
    host: Route,
    device: Route,
    streamless: Route,
    random: fastrand::Rng,
    queued: VecDeque<Batch>,
    totals: &'a Totals,
}

fn values(block: &mut Block) -> &mut [u32] {
    bytemuck::cast_slice_mut(block.bytes())
}

/// One block from each route, or none at all.
fn allocate_all(routes: [&Route; 3], size: usize) -> Option<[Block; 3]> {
    let mut blocks = Vec::new();
    for route in routes {
        match route.try_allocate(size, 4) {
            Ok(block) => blocks.push(block),
            Err(error) => {
                assert!(error.is_out_of_memory(), "{error}");
                routes.iter().zip(blocks).for_each(|(route, block)| _ = route.free(block));
                return None;
            }
        }
    }
    blocks.try_into().ok()
}

impl Worker<'_> {
    /// Uploads, increments and downloads. The input is freed while all of that is still queued.
    fn submit(&mut self) -> Option<Batch> {
        let scale = 1 << self.random.u32(4..=18);
        let (len, first) = (scale + self.random.usize(..scale), self.random.u32(..1 << 31));
        let source = if self.random.u8(..8) == 0 { &self.streamless } else { &self.host };
        let [mut input, device, result] =
            allocate_all([source, &self.device, &self.host], 4 * len)?;
        values(&mut input).iter_mut().zip(first..).for_each(|(value, n)| *value = n);
        let stream = self.host.stream();
        // SAFETY: each block is freed in this stream's order, or the device's, after this work.
        unsafe {
            self.rig.copy(stream, device.ptr(), input.ptr(), 4 * len);
            self.rig.increment(stream, device.ptr().cast(), len);
            self.rig.copy(stream, result.ptr(), device.ptr(), 4 * len);
        }
        source.free(input);
        let mut device = Some(device);
        self.device.free_all(device.take_if(|_| self.random.bool()));
        Some(Batch { result, first: first + 1, device })
    }

    fn check_queued(&mut self) {
        self.host.stream().synchronize().unwrap();
        for Batch { mut result, first, device } in self.queued.drain(..) {
            let wrong = values(&mut result).iter().zip(first..).filter(|&(&v, n)| v != n).count();
            self.totals.wrong_values.fetch_add(wrong, Relaxed);
            self.totals.batches.fetch_add(1, Relaxed);
            self.totals.bytes.fetch_add(result.size(), Relaxed);
            self.host.free(result);
            self.device.free_all(device);
        }
    }

    fn run(mut self, done: &AtomicBool) {
        while !done.load(Relaxed) {
            match self.submit() {
                Some(batch) if self.queued.len() + 1 < DEPTH => self.queued.push_back(batch),
                // At the limit, a thread makes room by finishing what it has.
                last => {
                    self.queued.extend(last);
                    self.check_queued();
                }
            }
        }
        self.check_queued();
    }
}

fn assert_only_refusals(subject: &Subject) {
    subject.take_errors().iter().for_each(|error| assert!(error.starts_with("out of"), "{error}"));
}

/// Stalls one stream after another, so that frees run ahead of the device. Once both limits have
/// been hit, samples reserved and bookkeeping bytes for `duration`.
fn disturb(
    rig: &Rig,
    subject: &Subject,
    streams: &[Stream],
    duration: Duration,
) -> Vec<[usize; 2]> {
    // A GPU rig has some tens of thousands of stalls to give.
    let pause = (duration / 40_000).max(Duration::from_millis(2));
    let (mut start, mut samples) = (Instant::now(), Vec::new());
    for stream in streams.iter().cycle() {
        let stall = rig.stall(stream);
        thread::sleep(pause);
        drop(stall);
        thread::sleep(pause);
        assert_only_refusals(subject);
        let stats = LIMITS.map(|(placement, _)| subject.stats(placement));
        if stats.iter().all(|stats| stats.failed_allocations > 0) {
            start = if samples.is_empty() { Instant::now() } else { start };
            let [a, b] = stats;
            samples
                .push([a.reserved_bytes + b.reserved_bytes, a.metadata_bytes + b.metadata_bytes]);
        }
        let enough = if samples.is_empty() { FOREVER / 2 } else { duration };
        if start.elapsed() > enough && !(1..4).contains(&samples.len()) {
            break;
        }
    }
    samples
}

fn soak(rig: &Rig, duration: Duration) {
    let builder = rig.builder().reclaim_timeout(Duration::from_millis(50));
    let subject = Subject::new(LIMITS.iter().fold(builder, |b, &(p, limit)| b.limit(p, limit)));
    let streams = [(); STREAMS].map(|()| subject.stream());
    let (totals, done) = (Totals::default(), AtomicBool::new(false));
    let samples = thread::scope(|scope| {
        for (seed, stream) in (0..).zip(streams.iter().cycle().take(THREADS)) {
            let worker = Worker {
                rig,
                host: subject.route(CpuPinned, Some(stream)),
                device: subject.route(Gpu, Some(stream)),
                streamless: subject.route(CpuPinned, None),
                random: fastrand::Rng::with_seed(seed),
                queued: VecDeque::new(),
                totals: &totals,
            };
            scope.spawn(|| worker.run(&done));
        }
        let samples = scope.spawn(|| disturb(rig, &subject, &streams, duration)).join();
        done.store(true, Relaxed);
        samples.unwrap()
    });

    let [batches, bytes, wrong] =
        [totals.batches, totals.bytes, totals.wrong_values].map(AtomicUsize::into_inner);
    println!(
        "{}, {duration:?}: {batches} batches, {} MiB checked, {wrong} wrong values",
        subject.backend(),
        bytes / MIB
    );
    for (placement, limit) in LIMITS {
        let stats = subject.stats(placement);
        println!(
            "{placement:?}: {} allocations, {} refused, {} still live, peak {} of {limit} bytes reserved",
            stats.total_allocations,
            stats.failed_allocations,
            stats.live_blocks,
            stats.peak_reserved_bytes,
        );
        assert!(stats.failed_allocations > 0, "the limit was never hit");
        assert!(stats.peak_reserved_bytes <= limit && stats.rejected_frees == 0);
    }
    assert!(batches > 0 && wrong == 0);

    let (early, late) = samples.split_at(samples.len() / 2);
    let highest =
        |half: &[[usize; 2]]| [0, 1].map(|i| half.iter().map(|sample| sample[i]).max().unwrap());
    let (early, late) = (highest(early), highest(late));
    println!("most reserved and bookkeeping bytes: first half {early:?}, second half {late:?}");
    assert!(late[0] <= early[0] + early[0] / 4 && late[1] <= 2 * early[1], "memory is not flat");

    assert_only_refusals(&subject);
    subject.assert_clean();
}

#[test]
fn a_short_soak_on_the_simulator() {
    Rig::simulator().run(|rig| soak(rig, Duration::from_secs(1)));
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_soak_on_a_gpu() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(120, |seconds| seconds.parse().unwrap());
    Rig::gpu().run(|rig| soak(rig, Duration::from_secs(seconds)));
}
