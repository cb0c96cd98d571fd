//! An arena's parts, which its procedures borrow together.

use super::graph_memory::GraphMemory;
use super::health::{Conditions, Health};
use super::heaps::Heaps;
use super::inspect;
use super::neighbours::Neighbour;
use super::quarantine::Quarantine;
use super::recorded_streams::RecordedStreams;
use super::request::Settings;
use super::space::AddressSpace;
use super::wait_queue::WaitQueue;
use crate::stream::{StreamClient, StreamState};
use crate::sync::{Arc, Ordering::Relaxed, Weak, plain};
use crate::{Error, Exhausted, MemoryPlacement, MemoryStats, Result};

/// What the arenas of one pool share.
#[derive(Clone)]
pub struct Context {
    /// Orders the calls that have no stream.
    pub device: Arc<StreamState>,
    /// The pool, for streams to flush.
    pub client: Weak<dyn StreamClient>,
    /// The pool, for a blocking task to keep alive.
    pub pool: Weak<dyn Neighbour>,
}

/// Slow-path counters. They order nothing, so models need not see them.
#[derive(Default)]
pub struct Tallies {
    pub failed_allocations: plain::AtomicUsize,
    pub rejected_frees: plain::AtomicUsize,
    pub driver_allocations: plain::AtomicUsize,
}

pub struct Parts {
    pub settings: Settings,
    pub context: Context,
    pub heaps: Heaps,
    pub space: AddressSpace,
    pub graphs: GraphMemory,
    pub wait_queue: WaitQueue,
    pub recorded_streams: RecordedStreams,
    /// Whether the blocking pool is releasing regions.
    pub is_releasing: plain::AtomicBool,
    pub quarantine: Option<Quarantine>,
    pub tallies: Tallies,
}

impl Parts {
    pub fn new(context: Context, settings: Settings) -> Self {
        let driver = context.device.driver();
        let cpu_can_touch = match settings.placement {
            MemoryPlacement::Gpu => false,
            MemoryPlacement::Managed => driver.has_concurrent_managed_access(),
            MemoryPlacement::Cpu | MemoryPlacement::CpuPinned => true,
        };
        let health = Health::new(settings.observed);
        health.set(Conditions::SEAMS, driver.has_seams(settings.placement));
        Self {
            heaps: Heaps::new(health, &settings),
            space: AddressSpace::new(
                context.device.context().clone(),
                settings.placement,
                settings.limit,
            ),
            graphs: GraphMemory::default(),
            wait_queue: WaitQueue::new(),
            recorded_streams: RecordedStreams::new(),
            is_releasing: false.into(),
            quarantine: settings.debug.then(|| Quarantine::new(cpu_can_touch)),
            tallies: Tallies::default(),
            settings,
            context,
        }
    }

    #[inline(always)]
    pub fn health(&self) -> &Health {
        self.heaps.health()
    }

    pub fn is_device(&self) -> bool {
        self.settings.placement == MemoryPlacement::Gpu
    }

    /// Whether this stream's frees can serve its own later requests at once.
    pub fn reuses_in_order(&self, stream: &StreamState) -> bool {
        self.is_device() && stream.is_stream() && !self.settings.debug
    }

    /// The most that any request could get.
    pub fn get_capacity(&self) -> usize {
        if self.health().is_sealed() { self.heaps.reserved() } else { self.space.limit() }
    }

    pub fn check_supported(&self) -> Result<()> {
        let (placement, driver) = (self.settings.placement, self.context.device.driver());
        let unsupported = Error::Unsupported { placement, backend: driver.backend() };
        driver.capacity(placement).map(drop).ok_or(unsupported)
    }

    /// In a forked child, where the locks cannot be trusted, every counter reads 0.
    pub fn stats(&self) -> MemoryStats {
        let mut stats = MemoryStats { limit_bytes: self.space.limit(), ..MemoryStats::default() };
        if self.context.device.process().is_current() {
            self.graphs.with_stats(|held| inspect::add_stats(&self.heaps, &mut stats, held));
            self.wait_queue.add_to(&mut stats);
            stats.failed_allocations = self.tallies.failed_allocations.load(Relaxed);
            stats.rejected_frees = self.tallies.rejected_frees.load(Relaxed);
            stats.driver_allocations = self.tallies.driver_allocations.load(Relaxed);
        }
        stats
    }

    pub fn out_of_memory(&self, requested: usize) -> Error {
        let (stats, limit) = (self.stats(), self.space.limit());
        let is_allowed =
            requested <= limit.saturating_sub(stats.live_bytes + stats.graph_held_bytes);
        Error::OutOfMemory {
            placement: self.settings.placement,
            cause: if is_allowed && self.space.device_is_full(requested) {
                Exhausted::Device
            } else {
                Exhausted::Limit
            },
            requested,
            limit,
            reserved: stats.reserved_bytes,
            live: stats.live_bytes,
            pending: stats.pending_bytes,
            cached: stats.cached_bytes,
            graph_held: stats.graph_held_bytes,
            free: stats.free_bytes,
        }
    }
}
