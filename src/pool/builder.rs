//! A pool's settings, and the choice of its back end.

use super::deferred_release::DeferredReleases;
use super::idle_timer::IdleTimer;
use super::journal::Journal;
use super::recorder::{LogRecorder, SafeRecorder, Severity, report_message};
use super::{Core, MemoryPool};
use crate::arena::{Arena, Context, Settings, join_neighbours};
use crate::driver::{Driver, HostDriver, open_cuda};
use crate::stream::{BorrowedStreams, DeviceContext, Exposure, StreamState};
use crate::sync::{Arc, Mutex, OnceLock, Weak};
use crate::unwind::NoUnwind;
use crate::{Error, MemoryPlacement, Result};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

const DEFAULT_RESERVED_BLOCKS: usize = 1 << 16;

#[derive(Clone)]
enum Device {
    FirstGpuOrHost,
    Gpu(u32),
    Given(Arc<dyn Driver>),
}

#[derive(Clone, Debug, Default)]
struct PlacementOptions {
    limit: Option<usize>,
    reserve: usize,
    log: Option<PathBuf>,
}

/// Configures a [`MemoryPool`].
///
/// ```
/// use streamalloc::{MemoryPlacement::CpuPinned, MemoryPool};
///
/// let pool = MemoryPool::builder().limit(CpuPinned, 1 << 30).reserve(CpuPinned, 4 << 20).build()?;
/// assert_eq!(pool.stats(CpuPinned).reserved_bytes, 4 << 20);
/// # Ok::<(), streamalloc::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct PoolBuilder {
    device: Device,
    placements: [PlacementOptions; 4],
    reserved_blocks: Option<usize>,
    reclaim_timeout: Duration,
    idle_time: Option<Duration>,
    recorder: NoUnwind<Arc<dyn SafeRecorder>>,
    debug: bool,
    seamless_pinned: bool,
}

impl PoolBuilder {
    pub(super) fn new() -> Self {
        Self {
            device: Device::FirstGpuOrHost,
            placements: Default::default(),
            reserved_blocks: None,
            reclaim_timeout: Duration::from_secs(2),
            idle_time: None,
            recorder: NoUnwind::new(Arc::new(LogRecorder)),
            debug: false,
            seamless_pinned: false,
        }
    }

    /// Demands this GPU. Without it, the pool takes GPU 0 if there is one, else the host back end.
    pub fn device(self, ordinal: u32) -> Self {
        Self { device: Device::Gpu(ordinal), ..self }
    }

    /// Uses the host back end even if there is a GPU.
    pub fn host_only(self) -> Self {
        self.driver(Arc::new(HostDriver))
    }

    pub(crate) fn driver(self, driver: Arc<dyn Driver>) -> Self {
        Self { device: Device::Given(driver), ..self }
    }

    /// The most bytes of a placement that the pool may reserve. The default is all that the machine
    /// has, or that the process's cgroup allows, but three quarters of it for `CpuPinned`, which the
    /// system cannot page out.
    pub fn limit(mut self, placement: MemoryPlacement, bytes: usize) -> Self {
        self.placements[placement.index()].limit = Some(bytes);
        self
    }

    /// Takes `bytes` of a placement when the pool is built. They go back only in a
    /// [`trim`](MemoryPool::trim), or to make room for a request of this pool.
    pub fn reserve(mut self, placement: MemoryPlacement, bytes: usize) -> Self {
        self.placements[placement.index()].reserve = bytes;
        self
    }

    /// How many blocks a [sealed](MemoryPool::seal) pool can track for each stream, counting live, pending
    /// and cached ones. The default is as many as fit in it, up to 65,536.
    pub fn reserve_blocks(self, blocks: usize) -> Self {
        Self { reserved_blocks: Some(blocks), ..self }
    }

    /// How long an allocation at the limit waits for the work behind pending frees. The default is
    /// two seconds. It fails at once if no pending free could help.
    pub fn reclaim_timeout(self, timeout: Duration) -> Self {
        Self { reclaim_timeout: timeout, ..self }
    }

    /// Gives back memory that the pool has not needed for this long, down to its reservation. By
    /// default it keeps all of it. It looks once in each such period, until the pool is dropped.
    pub fn release_idle_after(self, time: Duration) -> Self {
        Self { idle_time: Some(time), ..self }
    }

    /// Keeps every pinned block within one allocation of the driver's, which `cudaMemset` demands.
    /// Without it, only blocks from [`SafeMemAllocator`](crate::SafeMemAllocator) are. Separate
    /// allocations never merge, so the pool may take more memory.
    pub fn seamless_pinned(self, seamless: bool) -> Self {
        Self { seamless_pinned: seamless, ..self }
    }

    /// Where the calls that take no recorder report. The default is [`LogRecorder`].
    pub fn recorder(self, recorder: Arc<dyn SafeRecorder>) -> Self {
        Self { recorder: NoUnwind::new(recorder), ..self }
    }

    /// Turns on guard bytes, poisoning and a quarantine, which find the overruns, writes after free
    /// and late double frees that a pool hides from sanitizers. Findings go to the recorder.
    pub fn debug(self, debug: bool) -> Self {
        Self { debug, ..self }
    }

    /// Writes every allocation and free of a placement to a CSV file in RMM's columns, replacing the
    /// file. [`build`](Self::build) refuses a file that another placement or pool is writing.
    pub fn log_allocations(mut self, placement: MemoryPlacement, path: impl Into<PathBuf>) -> Self {
        self.placements[placement.index()].log = Some(path.into());
        self
    }

    /// Builds the pool.
    ///
    /// # Errors
    /// If the driver is present but broken, a demanded GPU is absent, a reservation is over its
    /// limit or cannot be had, or a log cannot be created.
    pub fn build(self) -> Result<MemoryPool> {
        self.try_build().inspect_err(|&error| error.report_to(&*self.recorder))
    }

    fn try_build(&self) -> Result<MemoryPool> {
        let options = &self.placements;
        if options.iter().any(|o| o.limit.is_some_and(|limit| o.reserve > limit)) {
            return Err(Error::InvalidArgument {
                reason: "a reservation is larger than its limit",
            });
        }
        let logs = || options.iter().filter_map(|o| o.log.as_ref());
        if logs().any(|log| logs().filter(|&other| other == log).count() > 1) {
            return Err(Error::InvalidArgument { reason: "two placements log to one file" });
        }
        if self.idle_time.is_some_and(|time| time < Duration::from_millis(1)) {
            return Err(Error::InvalidArgument { reason: "the idle time is under a millisecond" });
        }
        let driver = self.open()?;
        let mut journals = [const { None }; 4];
        for (journal, options) in journals.iter_mut().zip(options) {
            let opened = options.log.as_deref().map(Journal::open).transpose()?;
            *journal = opened.map(Mutex::new);
        }
        let device_context = DeviceContext::new(driver.clone());
        let device = StreamState::new(&device_context, None, Exposure::DEVICE)?;
        let core = Arc::new_cyclic(|core: &Weak<Core>| {
            let context = Context { device, client: core.clone(), pool: core.clone() };
            let arena = |placement| {
                Box::new(Arena::new(context.clone(), self.settings(&*driver, placement)))
            };
            let (arenas, recorder) = (MemoryPlacement::ALL.map(arena), self.recorder.clone());
            Core {
                arenas,
                borrowed_streams: BorrowedStreams::new(device_context.clone(), core.clone()),
                idle_stream: OnceLock::new(),
                deferred_releases: DeferredReleases::new(device_context),
                context,
                recorder,
                tags: Mutex::default(),
                journals,
            }
        });
        join_neighbours(Arc::<Core>::downgrade(&core));
        let idle_timer = self.idle_time.map(|period| IdleTimer::start(core.clone(), period));
        let pool = MemoryPool::from_core(core, idle_timer.transpose()?);
        if self.seamless_pinned {
            pool.core().arena(MemoryPlacement::CpuPinned).avoid_seams();
        }
        for (arena, options) in pool.core().arenas.iter().zip(options) {
            if options.reserve > 0 {
                arena.reserve()?;
            }
        }
        // Last, so that a pool which cannot be built leaves earlier logs as they were.
        pool.core().journals.iter().flatten().try_for_each(|journal| journal.lock().begin())?;
        Ok(pool)
    }

    fn open(&self) -> Result<Arc<dyn Driver>> {
        match &self.device {
            Device::Given(driver) => Ok(driver.clone()),
            Device::Gpu(ordinal) => open_cuda(*ordinal),
            Device::FirstGpuOrHost => match open_cuda(0) {
                Err(Error::NoDevice { reason, .. }) => {
                    let text = format_args!("using the host back end: {reason}");
                    report_message(&*self.recorder, Severity::Info, text);
                    Ok(Arc::new(HostDriver))
                }
                opened => opened,
            },
        }
    }

    fn settings(&self, driver: &dyn Driver, placement: MemoryPlacement) -> Settings {
        let options = &self.placements[placement.index()];
        let capacity = driver.capacity(placement).unwrap_or(0).min(isize::MAX as usize / 4);
        let resident = driver.resident_capacity(placement).unwrap_or(0).min(capacity);
        let default =
            if placement == MemoryPlacement::CpuPinned { resident / 4 * 3 } else { resident };
        Settings {
            placement,
            limit: options.limit.unwrap_or(default.max(options.reserve)).min(capacity),
            reserved_blocks: self.reserved_blocks.unwrap_or(DEFAULT_RESERVED_BLOCKS),
            is_tight: options.limit.is_some(),
            reservation: options.reserve,
            reclaim_timeout: self.reclaim_timeout,
            debug: self.debug,
            observed: self.debug || options.log.is_some(),
        }
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder").field("placements", &self.placements).finish_non_exhaustive()
    }
}
