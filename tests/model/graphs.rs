//! The model's captures and launches.

use super::Model;
use super::shadow::{Capture, Id};
use crate::support;
use streamalloc::{Announcement, Error, Graph, GraphGroup};

/// Any other id is below these.
const GROUPS: [Id; 2] = [Id::MAX, Id::MAX - 1];

#[derive(Default)]
pub struct Graphs {
    built: Vec<Built>,
    /// Each with the stalls that its last launch waits for.
    groups: [(GraphGroup, Vec<Id>); 2],
    announcement: Option<Announcement>,
    /// Within `Stream::capture`.
    is_in_closure: bool,
}

struct Built {
    capture: Capture,
    graph: Kind,
    /// The stalls that its launches wait for.
    behind: Vec<Id>,
}

enum Kind {
    Foreign(support::Graph),
    Own(Graph),
}

impl Graphs {
    pub fn is_empty(&self) -> bool {
        self.built.is_empty()
    }

    fn add(&mut self, capture: Capture, graph: Kind) {
        self.built.push(Built { capture, graph, behind: Vec::new() });
    }
}

impl Model<'_> {
    /// CUDA may wait for running kernels when it builds or destroys a graph.
    fn prepare_for_graph_call(&mut self) {
        if self.target.is_gpu() {
            self.lift_all_stalls();
        }
    }

    /// Begins or ends a capture as another library would, announced or not.
    pub(super) fn toggle_capture(&mut self, lane: usize) {
        let Some(rig) = self.target.0.filter(|_| !self.graphs.is_in_closure) else { return };
        if let Some(capture) = self.capture.take() {
            self.prepare_for_graph_call();
            let graph = rig.end_capture(&self.lanes[capture.lane].stream);
            self.graphs.announcement = None;
            return self.graphs.add(capture, Kind::Foreign(graph));
        }
        let (graph, stream) = (self.new_id(), &self.lanes[lane].stream);
        if self.input.one_in(2) {
            self.graphs.announcement = Some(stream.announce_capture().unwrap());
            rig.begin_announced_capture(stream);
        } else {
            rig.begin_capture(stream);
        }
        self.capture = Some(Capture { lane, graph, group: graph });
    }

    /// Takes some steps within the crate's own capture, alone or in a group.
    pub(super) fn capture_steps(&mut self, lane: usize) {
        if self.target.0.is_none() || self.capture.is_some() {
            return;
        }
        let (graph, stream) = (self.new_id(), self.lanes[lane].stream.clone());
        let shared = self.input.pick(&[None, Some(0), Some(0), Some(1)]);
        let capture = Capture { lane, graph, group: shared.map_or(graph, |at| GROUPS[at]) };
        let (group, gives_up) =
            (shared.map(|at| self.graphs.groups[at].0.clone()), self.input.one_in(8));
        let work = || {
            (self.capture, self.graphs.is_in_closure) = (Some(capture), true);
            (0..self.input.below(24)).for_each(|_| self.step());
            while shared.is_some()
                && let Some(at) =
                    self.shadow.live.iter().position(|live| live.capture == Some(capture))
            {
                self.free_block(at, Some(lane));
            }
            self.prepare_for_graph_call();
            (self.capture, self.graphs.is_in_closure) = (None, false);
            if gives_up { Err(Error::InvalidArgument { reason: "given up" }) } else { Ok(()) }
        };
        let outcome = match group {
            Some(group) => group.capture(&stream, work),
            None => stream.capture(work),
        };
        assert_eq!(outcome.is_err(), gives_up, "{outcome:?}");
        match outcome {
            Ok(built) => self.graphs.add(capture, Kind::Own(built)),
            Err(_) => self.shadow.finish(graph, &[]),
        }
    }

    pub(super) fn launch(&mut self, lane: usize) {
        let (Some(at), None) = (self.input.position(&self.graphs.built), self.capture) else {
            return;
        };
        self.prepare_for_graph_call();
        let launched = self.attempt(|model| match &model.graphs.built[at].graph {
            Kind::Foreign(graph) => {
                graph.launch(&model.lanes[lane].stream);
                Ok(())
            }
            Kind::Own(graph) => graph.launch(&model.lanes[lane].stream),
        });
        if launched.is_none() {
            return;
        }
        let (Graphs { built, groups, .. }, behind) =
            (&mut self.graphs, &mut self.lanes[lane].behind);
        if let Some(group) = GROUPS.iter().position(|&id| id == built[at].capture.group) {
            let is_new =
                |id: &Id| !behind.contains(id) && self.stalls.iter().any(|stall| stall.0 == *id);
            let inherited: Vec<_> = groups[group].1.iter().copied().filter(is_new).collect();
            behind.extend(inherited);
            groups[group].1.clone_from(behind);
        }
        built[at].behind.extend(&*behind);
    }

    pub(super) fn drop_graph(&mut self) {
        if let (Some(at), None) = (self.input.position(&self.graphs.built), self.capture) {
            self.prepare_for_graph_call();
            let Built { capture, behind, .. } = self.graphs.built.swap_remove(at);
            let stalls = self.stalls.iter().map(|&(id, _)| id).filter(|id| behind.contains(id));
            self.shadow.finish(capture.graph, &stalls.collect::<Vec<_>>());
        }
    }
}
