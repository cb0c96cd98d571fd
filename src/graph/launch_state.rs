//! What a graph knows of its buffers: the streams that its launches are ordered with, and whether
//! the CPU is using one.

use crate::stream::{Capture, Stream, Submission};
use crate::sync::Mutex;
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Default)]
pub struct LaunchState {
    /// Held during a launch, which blocks while the stream's queue is full.
    state: Mutex<State>,
    /// The sizes, by address, of live device ranges that the graph is the first to write.
    unwritten: Mutex<BTreeMap<usize, usize>>,
}

#[derive(Default)]
struct State {
    /// Each with the number of times that it was added and not removed. The capture's origin is first.
    streams: Vec<(Stream, usize)>,
    host_borrow_count: usize,
    /// The graph is dropped.
    is_retired: bool,
    /// A launch may be running that the streams do not follow.
    has_unordered_launch: bool,
}

/// The CPU has one of the graph's buffers until this is dropped.
pub struct HostBorrow<'a>(&'a LaunchState);

impl Drop for HostBorrow<'_> {
    fn drop(&mut self) {
        self.0.state.lock().host_borrow_count -= 1;
    }
}

impl LaunchState {
    /// None for another library's capture.
    pub fn of(capture: &Capture) -> Option<&Self> {
        capture.owner_state()
    }

    /// Orders later launches with `stream`.
    pub fn add_stream(&self, stream: &Stream) {
        let State { streams, is_retired, .. } = &mut *self.state.lock();
        match streams.iter_mut().find(|(known, _)| known == stream) {
            Some((_, count)) => *count += 1,
            None if *is_retired => {}
            None => streams.push((stream.clone(), 1)),
        }
    }

    /// Makes a locked stream that is recording the capture part of its announcement.
    pub fn add_fork(&self, stream: &Stream) {
        let origin = self.state.lock().streams.first().map(|(origin, _)| origin.clone());
        origin.inspect(|origin| stream.join_announcement(origin));
    }

    /// Undoes one `add_stream`.
    pub fn remove_stream(&self, stream: &Stream) {
        let mut state = self.state.lock();
        let Some(index) = state.streams.iter().position(|(known, _)| known == stream) else {
            return;
        };
        state.streams[index].1 -= 1;
        let _removed = (state.streams[index].1 == 0).then(|| state.streams.swap_remove(index));
        // The last handle of a stream must not be dropped under the lock.
        drop(state);
    }

    pub fn add_unwritten(&self, start: usize, size: usize) {
        let mut unwritten = self.unwritten.lock();
        let known_size = unwritten.entry(start).or_default();
        *known_size = size.max(*known_size);
    }

    /// Forgets the unwritten ranges in a block that is being freed.
    pub fn remove_unwritten(&self, block: Range<usize>) {
        self.unwritten.lock().extract_if(block, |_, _| true).for_each(drop);
    }

    pub(super) fn take_unwritten(&self) -> BTreeMap<usize, usize> {
        std::mem::take(&mut self.unwritten.lock())
    }

    /// Runs `launch` after the work now queued on the buffers' streams, and before their later work.
    pub(super) fn submit(
        &self,
        target: &Stream,
        launch: impl FnOnce(&mut Submission<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if state.host_borrow_count > 0 {
            return Err(Error::InvalidArgument {
                reason: "the CPU is using one of the graph's vectors",
            });
        }
        let (streams, mut is_queued) = (state.streams.iter().map(|(stream, _)| stream), false);
        let result = target.submit_with(streams.clone(), false, |submission, _| {
            // Another library may begin an announced capture at any moment.
            if streams.chain([target]).any(|stream| stream.state().is_announced()) {
                return Err(Error::Capturing { action: "launch a graph" });
            }
            launch(submission).inspect(|()| is_queued = true)
        });
        state.has_unordered_launch |= is_queued && result.is_err();
        result
    }

    /// Refuses launches until the result is dropped.
    pub fn borrow_for_host(&self) -> Result<HostBorrow<'_>> {
        let mut state = self.state.lock();
        if state.has_unordered_launch {
            return Err(Error::BadStream {
                reason: "the driver failed to order it after a launch",
            });
        }
        state.host_borrow_count += 1;
        Ok(HostBorrow(self))
    }

    /// Whether no launch can follow, and every buffer's stream follows the last one.
    pub fn is_settled(&self) -> bool {
        let state = self.state.lock();
        state.is_retired && !state.has_unordered_launch
    }

    /// Notes that the graph is dropped, and drops its streams.
    pub(super) fn retire(&self) {
        let mut state = self.state.lock();
        state.is_retired = true;
        let _streams = std::mem::take(&mut state.streams);
        drop(state);
    }
}
