//! What a deferred free waits for.

use super::capture::Capture;
use super::fencing::{Effort, advance, find_capture};
use super::state::{StreamId, StreamState};
use super::sync_point::SyncPoint;
use crate::sync::Arc;

/// Graphs that must be destroyed, and work that must finish. It takes no heap while it is empty.
#[derive(Default)]
pub struct Dependencies {
    captures: Vec<Arc<Capture>>,
    /// At most one for each stream.
    sync_points: Vec<SyncPoint>,
}

impl Dependencies {
    pub fn add_capture(&mut self, capture: Arc<Capture>) {
        // Pruning only before the vector grows keeps this O(log n), amortized.
        if self.captures.len() == self.captures.capacity() {
            self.prune_captures();
            self.captures.reserve(self.captures.len());
        }
        self.captures.push(capture);
    }

    fn prune_captures(&mut self) {
        self.captures.retain(|capture| !capture.is_released());
        self.captures.sort_unstable_by_key(|capture| capture.id());
        self.captures.dedup_by_key(|capture| capture.id());
    }

    /// Adds the work now queued on the live `stream`, and the graph that it is capturing.
    pub fn add_stream(&mut self, stream: &Arc<StreamState>) {
        let point = SyncPoint::deferred(stream);
        // It does not wait for the submission lock: a stream callback that did could deadlock.
        _ = advance(stream, Effort::Fence, false);
        let capture = find_capture(stream)
            .unwrap_or_else(|error| (!error.is_permanent()).then(Capture::unidentified));
        capture.into_iter().for_each(|capture| self.add_capture(capture));
        if self.sync_points.len() == self.sync_points.capacity() {
            self.sync_points
                .iter()
                .for_each(|known| _ = advance(known.stream(), Effort::Poll, false));
        }
        self.remove_covered(stream.id());
        self.sync_points.push(point);
    }

    /// Removes what is satisfied, and the sync point that a later one on `stream` covers.
    pub fn remove_covered(&mut self, stream: StreamId) {
        self.sync_points.retain(|point| point.stream().id() != stream && !point.is_reached());
    }

    /// The captures whose graphs exist, each once.
    pub fn get_live_captures(&mut self) -> &[Arc<Capture>] {
        self.prune_captures();
        &self.captures
    }

    pub fn captures(&self) -> &[Arc<Capture>] {
        &self.captures
    }

    pub fn sync_points(&self) -> &[SyncPoint] {
        &self.sync_points
    }

    pub fn is_held_by_graph(&self) -> bool {
        self.captures.iter().any(|capture| !capture.is_released())
    }

    /// A sync point that is not known to be reached.
    pub fn find_pending(&self) -> Option<&SyncPoint> {
        self.sync_points.iter().find(|point| !point.is_reached())
    }

    /// It makes no driver call, and takes no lock.
    pub fn is_satisfied(&self) -> bool {
        !self.is_held_by_graph() && self.find_pending().is_none()
    }
}
