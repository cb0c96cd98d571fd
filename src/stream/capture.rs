//! The record of one graph capture, whichever library began it, and of the graph that results.

use crate::driver::{Driver, GraphWatch, PerProcess, RawStream};
use crate::sync::thread::{self, ThreadId};
use crate::sync::{Arc, OnceLock, Ordering::Relaxed, global, plain};
use crate::{Error, Result};
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

/// Attempts at a driver call whose failure would leak memory or block the CPU.
const ATTEMPT_COUNT: usize = 3;

pub fn retry<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    (1..ATTEMPT_COUNT).fold(call(), |result, _| result.or_else(|_| call()))
}

/// The thread in `Stream::capture`, and the graph layer's state for that graph.
pub type Owner = (ThreadId, Arc<dyn Any + Send + Sync>);

pub struct Capture {
    /// Unique in the process, and never 0.
    id: u64,
    /// The group whose graphs it shares memory with.
    group: Option<u64>,
    /// None for another library's capture, which any thread may add to.
    owner: Option<Owner>,
    watch: GraphWatch,
    /// Live device blocks that were allocated in it.
    live_block_count: plain::AtomicUsize,
    /// Where its graph's copies and fills start, whichever library queued them.
    copied_addresses: OnceLock<BTreeSet<usize>>,
}

/// The captures whose graphs may exist, by driver identity and the driver's capture id.
#[derive(Default)]
struct Captures {
    entries: BTreeMap<(u64, u64), Arc<Capture>>,
    /// The entry count at which released entries are next removed.
    prune_threshold: usize,
    /// Owned captures that have not ended, and when the last of the others did.
    active_count: usize,
    last_end: Option<Instant>,
}

global! {
    static CAPTURES: PerProcess<Captures> = PerProcess::new();
}

impl Capture {
    fn new(group: Option<u64>, owner: Option<Owner>) -> Arc<Self> {
        static NEXT_ID: plain::AtomicU64 = plain::AtomicU64::new(1);
        let (id, watch) = (NEXT_ID.fetch_add(1, Relaxed), GraphWatch::default());
        Arc::new(Self {
            id,
            group,
            owner,
            watch,
            live_block_count: 0.into(),
            copied_addresses: OnceLock::new(),
        })
    }

    /// Stands for a capture that the driver failed to identify. Only its holder can release it.
    pub fn unidentified() -> Arc<Self> {
        Self::new(None, None)
    }

    /// The capture that the live `stream` is recording, if any. `group` and `owner` apply to a new
    /// record. An `owner` has just begun the capture, and must call [`Self::mark_ended`].
    pub fn find(
        driver: &dyn Driver,
        stream: RawStream,
        group: Option<u64>,
        owner: Option<Owner>,
    ) -> Result<Option<Arc<Self>>> {
        let Some(driver_id) = retry(|| driver.capture_id(stream))? else { return Ok(None) };
        let key = (driver.identity(), driver_id);
        let known = CAPTURES.lock().entries.get(&key).cloned();
        if let Some(known) = known.filter(|known| owner.is_none() && !known.is_released()) {
            return Ok(Some(known));
        }
        let capture = Self::new(group, owner);
        retry(|| driver.watch_graph(stream, &capture.watch))?;
        let mut captures = CAPTURES.lock();
        if captures.entries.len() >= captures.prune_threshold {
            captures.entries.retain(|_, known| !known.is_released());
            captures.prune_threshold = 2 * captures.entries.len();
        }
        captures.active_count += usize::from(capture.owner.is_some());
        // Another thread may have met the capture first. It must not replace the owner's record.
        if capture.owner.is_some() || captures.entries.get(&key).is_none_or(|it| it.is_released()) {
            captures.entries.insert(key, capture.clone());
        }
        Ok(Some(capture))
    }

    /// The owned captures that were recording at or after `since`, and may copy or fill `addresses`.
    pub fn find_copies(
        driver: &dyn Driver,
        addresses: Range<usize>,
        since: Instant,
    ) -> Vec<Arc<Self>> {
        let (captures, identity) = (CAPTURES.lock(), driver.identity());
        if captures.active_count == 0 && captures.last_end < Some(since) {
            return Vec::new();
        }
        let may_copy = |capture: &&Arc<Self>| {
            let is_used =
                |copied: &BTreeSet<usize>| copied.range(addresses.clone()).next().is_some();
            capture.owner.is_some() && capture.copied_addresses.get().is_none_or(is_used)
        };
        let on_device = captures.entries.range((identity, 0)..=(identity, u64::MAX));
        on_device.map(|(_, capture)| capture).filter(may_copy).cloned().collect()
    }

    /// Without `copied_addresses`, its graph is taken to copy any memory.
    pub fn mark_ended(&self, copied_addresses: Option<BTreeSet<usize>>) {
        _ = copied_addresses.map(|addresses| self.copied_addresses.set(addresses));
        let mut captures = CAPTURES.lock();
        (captures.active_count, captures.last_end) =
            (captures.active_count - 1, Some(Instant::now()));
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn group(&self) -> Option<u64> {
        self.group
    }

    /// Whether the calling thread may add work to it.
    pub fn accepts_current_thread(&self) -> bool {
        self.owner.as_ref().is_none_or(|(owner, _)| *owner == thread::current_id())
    }

    pub fn check_thread(self: Arc<Self>) -> Result<Arc<Self>> {
        let action = "queue work from another thread";
        if self.accepts_current_thread() { Ok(self) } else { Err(Error::Capturing { action }) }
    }

    /// The graph layer's state, unless another library began the capture.
    pub fn owner_state<T: Any>(&self) -> Option<&T> {
        self.owner.as_ref()?.1.downcast_ref()
    }

    pub fn live_block_count(&self) -> &plain::AtomicUsize {
        &self.live_block_count
    }

    /// Whether its graph is destroyed, and every launch has finished.
    pub fn is_released(&self) -> bool {
        self.watch.is_released()
    }

    pub fn release(&self) {
        self.watch.release();
    }
}
