//! Graphs that share memory.

use super::executable::Graph;
use super::launch_order::LaunchOrder;
use super::recording::capture_graph;
use crate::stream::{Announcement, Stream};
use crate::sync::{Arc, Mutex, unique_id};
use crate::{Error, Result};
use std::fmt;

/// Graphs that share their scratch memory, and so together need about what the largest does. Their
/// launches run one after another, whichever streams they are on. Clones are one group.
///
/// ```
/// use streamalloc::{DeviceAdaptor, DeviceBuffer, GraphGroup, MemoryPlacement::Gpu, MemoryPool};
///
/// # let simulator = streamalloc::sim::Simulator::new();
/// # let pool = MemoryPool::builder().simulator(&simulator).build()?;
/// let (stream, group) = (pool.create_stream()?, GraphGroup::new());
/// let device = DeviceAdaptor::new(pool.device(), stream.clone());
/// let step = |len| DeviceBuffer::<u8>::zeroed_in(len, device.clone()).map(drop);
/// let small = group.capture(&stream, || step(4 << 20))?;
/// let large = group.capture(&stream, || step(8 << 20))?;
/// assert_eq!(pool.stats(Gpu).graph_held_bytes, 8 << 20);
/// # Ok::<(), streamalloc::Error>(())
/// ```
#[derive(Clone)]
pub struct GraphGroup {
    id: u64,
    capture_lock: Arc<Mutex<()>>,
    order: Arc<LaunchOrder>,
}

impl Default for GraphGroup {
    fn default() -> Self {
        Self::new()
    }
}

impl GraphGroup {
    /// A group with no graphs yet. It holds no memory of its own.
    #[must_use]
    pub fn new() -> Self {
        Self { id: unique_id(), capture_lock: Arc::default(), order: Arc::default() }
    }

    pub(crate) fn announce(&self, stream: &Stream) -> Result<Announcement> {
        stream.announce(Some(self.id), |_| Ok(())).map(|(announcement, ())| announcement)
    }

    /// As [`Stream::capture`], for a graph of this group.
    ///
    /// Make the graph's device inputs and outputs before the capture. One that is made in it would
    /// lie in the shared memory, where the next launch of another graph would overwrite it.
    ///
    /// # Errors
    /// As [`Stream::capture`]. [`Error::InvalidArgument`] if device memory that was allocated in the
    /// capture is still live at its end, or if the group is already capturing. If such memory
    /// outlives the failed call too, the group refuses all further captures and launches.
    pub fn capture<T, E: From<Error>>(
        &self,
        stream: &Stream,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<Graph<T>, E> {
        stream.state().process().check()?;
        let busy = Error::InvalidArgument { reason: "the group is already capturing a graph" };
        let _capture_lock = self.capture_lock.try_lock().ok_or(busy)?;
        self.order.with_last_launch(|_| Ok(()))?;
        capture_graph(stream, Some(self.id), self.order.clone(), work)
    }
}

impl fmt::Debug for GraphGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphGroup({})", self.id)
    }
}
