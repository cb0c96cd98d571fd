//! A data loader, apart from how it gets a batch to the GPU. The `transfers` benchmark runs it too.

mod pooled;

pub use pooled::PooledLane;

use cudarc::driver::{CudaContext, CudaFunction, result};
use cudarc::nvrtc::Ptx;
use std::ffi::c_void;
use std::ptr::from_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const THREADS: u64 = 4;
/// Rows are 16 KiB, the data set is 32 MiB, and a batch is 256 KiB to 8 MiB.
const ROW_LEN: usize = 4096;
const ROWS: usize = 2048;
const MIN_BATCH_ROWS: usize = 16;
pub const MAX_BATCH_LEN: usize = 512 * ROW_LEN;

/// One stream, with at most one batch in flight. Each thread takes turns between two lanes, so that
/// it fills and uploads one batch while the other's kernel runs.
pub trait Lane {
    type Ticket;

    /// Gathers the batch, and queues its upload and its checksum.
    fn submit(&mut self, batch: &Batch<'_>, kernel: &Checksum) -> Result<Self::Ticket>;

    /// Waits for the checksum.
    fn collect(&mut self, ticket: Self::Ticket) -> Result<u64>;
}

struct Row {
    values: Vec<u32>,
    /// With these two, checking a batch does not read it again.
    sum: u64,
    checksum: u64,
}

impl Row {
    fn random(random: &mut fastrand::Rng) -> Self {
        let values: Vec<_> = (0..ROW_LEN).map(|_| random.u32(..)).collect();
        let wide = || values.iter().map(|&value| u64::from(value));
        let (sum, checksum) = (wide().sum(), wide().zip(1..).map(|(value, n)| value * n).sum());
        Self { values, sum, checksum }
    }
}

/// Rows picked at random, to be laid end to end.
pub struct Batch<'a>(Vec<&'a Row>);

impl Batch<'_> {
    pub fn len(&self) -> usize {
        self.0.len() * ROW_LEN
    }

    pub fn rows(&self) -> impl Iterator<Item = &[u32]> {
        self.0.iter().map(|row| &row.values[..])
    }

    fn checksum(&self) -> u64 {
        self.0.iter().zip((0..).step_by(ROW_LEN)).fold(0, |total, (row, offset)| {
            total.wrapping_add(row.checksum).wrapping_add(row.sum.wrapping_mul(offset))
        })
    }
}

/// The kernel. Each value is weighted by its position, so misplaced rows show too.
pub struct Checksum(CudaFunction);

impl Checksum {
    /// # Safety
    /// `values` is the device address of `len` `u32`s, and `total` that of a `u64`. Both stay valid
    /// for the work now queued on `stream`, which is alive.
    pub unsafe fn launch(
        &self,
        stream: *mut c_void,
        mut values: u64,
        len: usize,
        mut total: u64,
    ) -> Result<()> {
        let mut len = u32::try_from(len)?;
        let mut arguments =
            [from_mut(&mut values).cast(), from_mut(&mut len).cast(), from_mut(&mut total).cast()];
        let (function, grid, block) = (self.0.cu_function(), (64, 1, 1), (256, 1, 1));
        // SAFETY: the caller's promise.
        Ok(unsafe {
            result::launch_kernel(function, grid, block, 0, stream.cast(), &mut arguments)
        }?)
    }
}

pub struct Loader {
    pub context: Arc<CudaContext>,
    kernel: Checksum,
    rows: Vec<Row>,
}

impl Loader {
    pub fn new(device: u32) -> Result<Self> {
        let context = CudaContext::new(device as usize)?;
        let module = context.load_module(Ptx::from_src(include_str!("../kernels.ptx")))?;
        let mut random = fastrand::Rng::with_seed(0);
        let rows = (0..ROWS).map(|_| Row::random(&mut random)).collect();
        Ok(Self { context, kernel: Checksum(module.load_function("checksum")?), rows })
    }

    /// Loads batches for about `duration`. Fails if any checksum is wrong.
    pub fn run<L: Lane + Send>(
        &self,
        duration: Duration,
        new_lane: impl Fn() -> Result<L>,
    ) -> Result<Throughput> {
        let lanes = (0..THREADS).map(|_| Ok([new_lane()?, new_lane()?]));
        let mut lanes = lanes.collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        let sizes = thread::scope(|scope| {
            let spawn =
                |(lanes, seed)| scope.spawn(move || self.work(lanes, seed, start + duration));
            let workers: Vec<_> = lanes.iter_mut().zip(1..).map(spawn).collect();
            let join =
                |worker: thread::ScopedJoinHandle<'_, _>| worker.join().expect("a worker panicked");
            workers.into_iter().map(join).collect::<Result<Vec<_>>>()
        })?;
        let (seconds, sizes) = (start.elapsed().as_secs_f64(), sizes.concat());
        Ok(Throughput { batches: sizes.len(), bytes: sizes.iter().sum(), seconds })
    }

    /// Returns the size in bytes of each batch that it loaded and checked.
    fn work<L: Lane>(&self, lanes: &mut [L; 2], seed: u64, end: Instant) -> Result<Vec<usize>> {
        self.context.bind_to_thread()?;
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut in_flight, mut sizes) = ([None, None], Vec::new());
        loop {
            for (lane, slot) in lanes.iter_mut().zip(&mut in_flight) {
                if let Some((ticket, expected)) = slot.take() {
                    let found = lane.collect(ticket)?;
                    if found != expected {
                        return Err(format!("a checksum is {found:#x}, not {expected:#x}").into());
                    }
                }
                if Instant::now() < end {
                    let batch = self.pick(&mut random);
                    *slot = Some((lane.submit(&batch, &self.kernel)?, batch.checksum()));
                    sizes.push(batch.len() * size_of::<u32>());
                }
            }
            if in_flight.iter().all(Option::is_none) {
                return Ok(sizes);
            }
        }
    }

    fn pick(&self, random: &mut fastrand::Rng) -> Batch<'_> {
        let count = random.usize(MIN_BATCH_ROWS..=MAX_BATCH_LEN / ROW_LEN);
        Batch((0..count).map(|_| &self.rows[random.usize(..ROWS)]).collect())
    }
}

pub struct Throughput {
    batches: usize,
    bytes: usize,
    seconds: f64,
}

impl Throughput {
    pub fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.seconds / 1e9
    }
}

impl fmt::Display for Throughput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { batches, seconds, .. }, speed) = (self, self.gigabytes_per_second());
        write!(f, "{batches} batches in {seconds:.2} s, all checksums right: {speed:.1} GB/s")
    }
}
