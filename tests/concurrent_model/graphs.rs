//! Captures, forks, launches, and host access to captured transfers.

use crate::shadow::Effect;
use crate::totals::Counter;
use crate::transfers::ModelTransfer;
use crate::worker::{Worker, push_bounded, take_random};
use std::mem::take;
use streamalloc::{Error, Graph, HostBufferMut, PinnedPiece, PinnedVec, Stream};

/// Small, since each graph holds the blocks that any worker freed on its streams in its capture.
const MAX_GRAPH_COUNT: usize = 4;
const INJECTED_ERROR: Error = Error::InvalidArgument { reason: "injected by the capture closure" };

/// The capture that a worker is inside.
pub struct Recording {
    /// The capturing stream, followed by its forks.
    pub streams: Vec<Stream>,
    pub effects: Vec<Effect>,
}

/// What a capture's closure returns.
pub struct Captured {
    effects: Vec<Effect>,
    pub vectors: Vec<ModelTransfer<PinnedVec<u32>>>,
    pieces: Vec<ModelTransfer<PinnedPiece<u32>>>,
}

pub type ModelGraph = Graph<Captured>;

impl Worker<'_> {
    /// Makes `stream` join the current capture, if there is one. Returns `None` if it is refused.
    pub fn fork_capture_to(&mut self, stream: &Stream) -> Option<()> {
        let Some(Recording { streams, .. }) = &mut self.recording else { return Some(()) };
        if streams.contains(stream) {
            return Some(());
        }
        let result = stream.wait_for(self.rng.choice(&*streams)?);
        streams.extend(result.is_ok().then(|| stream.clone()));
        self.check_refusable_result(result, !self.private_streams.contains(stream))?;
        self.count(Counter::Forks);
        Some(())
    }

    pub fn capture_graph(&mut self) -> Option<()> {
        let stream = self.choose_stream()?;
        let (is_grouped, should_fail) = (self.rng.u32(..3) == 0, self.rng.u32(..8) == 0);
        // A group's scratch buffers must not outlive the closure, and a failed capture's are unused.
        let keeps_scratch = !is_grouped && !should_fail && self.rng.bool();
        let common_group = (is_grouped && self.rng.bool()).then_some(&self.context.common_group);
        let common_group = common_group.and_then(|group| group.try_lock().ok());
        let group = common_group.as_deref().unwrap_or(&self.private_group).clone();

        let mut has_begun = false;
        let record = || {
            has_begun = true;
            let captured = self.record_operations(&stream, keeps_scratch);
            if should_fail { Err(INJECTED_ERROR) } else { Ok(captured) }
        };
        let result =
            if is_grouped { group.capture(&stream, record) } else { stream.capture(record) };
        drop(common_group);
        if has_begun && should_fail {
            assert_eq!(result.err(), Some(INJECTED_ERROR));
            self.count(Counter::FailedCaptures);
            return None;
        }
        let is_refusable = !has_begun && !self.private_streams.contains(&stream);
        let graph = self.check_refusable_result(result, is_refusable)?;
        push_bounded(&mut self.rng, &mut self.graphs, MAX_GRAPH_COUNT, graph);
        self.count(Counter::Captures);
        self.totals.add(Counter::GroupCaptures, usize::from(is_grouped));
        Some(())
    }

    /// The body of a capture's closure.
    fn record_operations(&mut self, stream: &Stream, keeps_scratch: bool) -> Captured {
        self.recording = Some(Recording { streams: vec![stream.clone()], effects: Vec::new() });
        let (operation_count, probe_index) = (self.rng.usize(1..=8), self.rng.usize(..64));
        for index in 0..operation_count {
            self.run_capturable_operation();
            if index == probe_index {
                self.wait_for_probe();
            }
        }
        self.buffers.retain_mut(|buffer| !take(&mut buffer.is_scratch) || keeps_scratch);
        self.host.slices.captured.clear();
        Captured {
            effects: self.recording.take().unwrap().effects,
            vectors: take(&mut self.host.vectors.captured),
            pieces: take(&mut self.host.pieces.captured),
        }
    }

    pub fn launch_graph(&mut self) -> Option<()> {
        let (stream, index) = (self.choose_stream()?, self.rng.choice(0..self.graphs.len())?);
        self.check_result(self.graphs[index].launch(&stream))?;
        self.graphs[index].kept().effects.iter().for_each(Effect::apply);
        self.count(Counter::Launches);
        Some(())
    }

    /// Drops a graph, or one of its transfers, whose vector later launches still use.
    pub fn drop_graph_or_transfer(&mut self) -> Option<()> {
        let mut graph = take_random(&mut self.rng, &mut self.graphs)?;
        if self.rng.bool() {
            take_random(&mut self.rng, &mut graph.kept_mut().vectors);
            self.graphs.push(graph);
        }
        Some(())
    }

    pub fn access_captured_transfers(&mut self) -> Option<()> {
        let mut graph = take_random(&mut self.rng, &mut self.graphs)?;
        self.access_transfers_of(&mut graph);
        self.graphs.push(graph);
        Some(())
    }

    pub fn verify_graphs(&mut self) {
        while let Some(mut graph) = self.graphs.pop() {
            self.access_transfers_of(&mut graph);
        }
    }

    fn access_transfers_of(&mut self, graph: &mut ModelGraph) {
        let Captured { vectors, pieces, .. } = graph.kept_mut();
        vectors.iter_mut().for_each(|entry| self.verify_and_overwrite(entry));
        pieces.iter_mut().for_each(|entry| self.verify_and_overwrite(entry));
    }

    /// Verifies a captured transfer's host buffer, and writes new values for the next launch.
    fn verify_and_overwrite<B: HostBufferMut<u32>>(&mut self, entry: &mut ModelTransfer<B>) {
        self.stalls.clear();
        let result = entry.transfer.with_host(|host| {
            self.verify_values(host, &entry.shadow);
            host.copy_from_slice(&self.generate_values(host.len()));
            entry.shadow.with_values(|values| values.copy_from_slice(host));
            self.count(Counter::HostAccesses);
        });
        self.check_result(result);
    }
}
