//! Capturing a graph.

use super::executable::Graph;
use super::launch_order::LaunchOrder;
use super::launch_state::LaunchState;
use crate::driver::{CaptureStatus, RawGraph};
use crate::stream::{Announcement, Capture, Stream, Submission, WorkKind, retry};
use crate::sync::{Arc, Ordering::Relaxed, thread};
use crate::{Error, Result};

impl Stream {
    /// Records the work that `work` queues on this stream, without running it.
    ///
    /// Device memory that is freed during the capture serves later allocations in it, so the graph
    /// needs about as much as running the work directly does. Other streams join the capture with
    /// [`wait_for`](Self::wait_for), and are joined back at its end. After an error or a panic in
    /// `work`, the streams are usable again.
    ///
    /// The calling thread owns these streams until the capture ends. Work that another thread queues
    /// on them is refused with [`Error::Capturing`].
    ///
    /// # Errors
    /// That of `work`, or the driver's. [`Error::Capturing`] if the stream is already capturing, and
    /// [`Error::BadStream`] for the default stream and on the host back end.
    pub fn capture<T, E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<Graph<T>, E> {
        capture_graph(self, None, Arc::default(), work)
    }
}

/// A capture in progress. Dropping it abandons the graph, unless that has been instantiated.
struct Recording<'a> {
    stream: &'a Stream,
    announcement: Announcement,
    capture: Arc<Capture>,
    launch_state: Arc<LaunchState>,
    order: Arc<LaunchOrder>,
    is_instantiated: bool,
}

pub fn capture_graph<T, E: From<Error>>(
    stream: &Stream,
    group: Option<u64>,
    order: Arc<LaunchOrder>,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<Graph<T>, E> {
    if stream.state().is_default() {
        let reason = "neither the default stream nor the host back end can capture a graph";
        return Err(Error::BadStream { reason }.into());
    }
    let launch_state = Arc::new(LaunchState::default());
    launch_state.add_stream(stream);
    let begin = |submission: &mut Submission<'_>| {
        submission.begin_capture((thread::current_id(), launch_state.clone()))
    };
    let (announcement, capture) = stream.announce(group, begin)?;
    let mut recording =
        Recording { stream, announcement, capture, launch_state, order, is_instantiated: false };
    // After a failure it is dropped first, and so within the capture.
    let kept = work()?;
    stream.state().process().check()?;
    if recording.has_group_survivors() {
        let reason = "device memory from a group's capture outlives it, and would be overwritten by \
                      the group's other graphs; allocate inputs and outputs before the capture";
        return Err(Error::InvalidArgument { reason }.into());
    }
    let Recording { announcement, capture, launch_state, order, .. } = &recording;
    Stream::list_announced(announcement).for_each(|member| launch_state.add_stream(&member));
    // Instantiating takes milliseconds, so the streams are unlocked first.
    let executable = stream.driver().instantiate_graph(recording.end()?)?;
    let graph = Graph::new(executable, stream.clone(), capture.clone(), order.clone(), kept);
    recording.is_instantiated = true;
    Ok(graph)
}

impl Recording<'_> {
    /// Whether blocks that were allocated in the capture are live in its group's memory.
    fn has_group_survivors(&self) -> bool {
        self.capture.group().is_some() && self.capture.live_block_count().load(Relaxed) > 0
    }

    /// Joins the forks back and ends the capture, with all of its streams locked.
    fn end(&self) -> Result<RawGraph> {
        let result = self.announcement.end(|origin, forks| {
            let joined = forks.iter_mut().try_for_each(|fork| match fork.query_capture()? {
                CaptureStatus::Recording => origin.wait_for(fork, Some(&self.capture)),
                _ => Ok(()),
            });
            let graph = origin.end_capture();
            self.capture
                .mark_ended(graph.and_then(|it| origin.driver().list_copied_addresses(it)).ok());
            let zeroed = self.zero_unwritten(origin, forks);
            let graph = graph.map_err(|error| joined.err().unwrap_or(error))?;
            joined
                .and(zeroed)
                .map(|()| graph)
                .inspect_err(|_| origin.driver().destroy_raw_graph(graph))
        });
        result.unwrap_or(Err(Error::BadStream { reason: "its capture has ended" }))
    }

    /// Buffers that outlive the capture would otherwise expose stale bytes until the first launch.
    fn zero_unwritten(
        &self,
        origin: &mut Submission<'_>,
        forks: &mut [Submission<'_>],
    ) -> Result<()> {
        let ranges = self.launch_state.take_unwritten();
        if ranges.is_empty() {
            return Ok(());
        }
        forks.iter_mut().try_for_each(|fork| origin.follow(fork, None))?;
        let (driver, handle) = (origin.driver(), origin.get_handle(WorkKind::Internal));
        // SAFETY: each range is in a live block, whose stream is locked and is ordered with this one.
        let zero = |(&start, &size)| retry(|| unsafe { driver.enqueue_zero(handle, start, size) });
        let zeroed = ranges.iter().try_for_each(zero);
        forks.iter_mut().map(|fork| fork.follow(origin, None)).fold(zeroed, Result::and)
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        if self.is_instantiated || !self.stream.state().process().is_current() {
            return;
        }
        if self.has_group_survivors() {
            self.order.poison();
        }
        // Whatever the driver says, the capture is over and no graph will run.
        _ = self.end().map(|graph| self.stream.driver().destroy_raw_graph(graph));
        self.launch_state.retire();
        self.capture.release();
    }
}
