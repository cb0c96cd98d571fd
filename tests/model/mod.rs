//! Turns arbitrary bytes into a pool's settings and a legal sequence of operations on it, and
//! checks each against a shadow model. The seeded tests and the fuzz target both run this.

mod blocks;
pub mod buffers;
mod graphs;
mod input;
mod shadow;

use crate::support::Stall;
use crate::support::subject::{MIB, Subject, within};
use crate::support::target::Target;
use graphs::Graphs;
use input::Input;
use shadow::{Capture, Id, Shadow};
use std::time::Duration;
use streamalloc::{Error, MemoryPlacement, Result, Seal, Stream};

const LIMITS: [usize; 6] = [64 * MIB, 64 * MIB, 16 * MIB, 6 * MIB, 5 * MIB + 777, 300_001];

struct Lane {
    id: Id,
    stream: Stream,
    /// The stalls that work queued now would wait for.
    behind: Vec<Id>,
}

impl Lane {
    /// Every other stream starts unused, and so fences nothing until its first stall or wait.
    fn new(id: Id, subject: &Subject) -> Self {
        let is_unused = id % 2 == 1;
        let stream = if is_unused { subject.create_stream().unwrap() } else { subject.stream() };
        Self { id, stream, behind: Vec::new() }
    }
}

/// Stalls come first: after a panic they must go before the pool, whose drop waits for them.
struct Model<'a> {
    stalls: Vec<(Id, Stall)>,
    graphs: Graphs,
    capture: Option<Capture>,
    lanes: Vec<Lane>,
    subject: Subject,
    target: Target<'a>,
    input: Input<'a>,
    shadow: Shadow,
    placements: [MemoryPlacement; 2],
    last_id: Id,
    debug: bool,
    /// Whether driver calls are made to fail.
    faulty: bool,
    /// The seal, and the bytes reserved when it was set.
    seal: Option<(Seal, [usize; 2])>,
}

/// Returns how many allocations succeeded.
pub fn run(target: Target, input: &[u8]) -> usize {
    let mut model = Model::new(target, Input(input));
    while !model.input.0.is_empty() {
        model.step();
    }
    model.finish()
}

#[cfg(test)]
pub fn seeded_input(seed: u64) -> [u8; 2000] {
    println!("seed {seed}");
    let mut input = [0; 2000];
    fastrand::Rng::with_seed(seed).fill(&mut input);
    input
}

impl<'a> Model<'a> {
    fn new(target: Target<'a>, mut input: Input<'a>) -> Self {
        let placements = [(); 2].map(|()| input.pick(target.placements()));
        let (limit, debug) = (input.pick(&LIMITS), input.one_in(8));
        let reserve = input.pick(&[0, 0, MIB, 6 * MIB]).min(limit);
        let builder = target.builder().reclaim_timeout(Duration::ZERO).debug(debug);
        let builder = builder.reserve_blocks(input.pick(&[8, 256]));
        let builder =
            placements.iter().fold(builder, |b, &p| b.limit(p, limit).reserve(p, reserve));
        let subject = Subject::new(builder);
        let lanes = (0..3).map(|id| Lane::new(id, &subject));
        Self {
            stalls: Vec::new(),
            graphs: Graphs::default(),
            capture: None,
            lanes: lanes.collect(),
            faulty: input.one_in(4) && target.simulator().is_some(),
            subject,
            target,
            input,
            shadow: Shadow::default(),
            placements,
            last_id: 3,
            debug,
            seal: None,
        }
    }

    fn step(&mut self) {
        let lane = self.input.below(self.lanes.len());
        // Captures are short, and have little to reuse unless most steps are theirs.
        let lane =
            self.capture.filter(|_| self.input.one_in(2)).map_or(lane, |capture| capture.lane);
        // The calls without a stream are not for use during a capture.
        let via = (self.capture.is_some() || !self.input.one_in(5)).then_some(lane);
        match self.input.below(32) {
            0..=9 => self.allocate(via),
            10..=17 => self.free(via),
            18 | 19 => self.resize(lane),
            20 => self.burst(via),
            21 => self.free_badly(via),
            22 => self.stall(lane),
            23 | 24 => self.lift_stall(),
            25 if self.input.one_in(2) => self.toggle_capture(lane),
            25 => self.capture_steps(lane),
            26 if self.input.one_in(2) => self.drop_graph(),
            26 => self.launch(lane),
            27 => self.replace_stream(lane),
            28 => _ = self.attempt(|model| model.lanes[lane].stream.flush()),
            29 => self.trim(),
            30 if self.input.one_in(16) => self.seal(),
            _ => self.check(),
        }
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Runs a pool operation, perhaps with a failing driver call, and checks the kind of its error.
    fn attempt<T>(&mut self, operation: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let simulator = self.target.simulator().filter(|_| self.faulty && self.input.one_in(3));
        simulator.inspect(|s| s.fail_call(1 + self.input.below(8), self.input.pick(&[2, 999])));
        let result = operation(self);
        // No call is the 0th from now.
        simulator.inspect(|simulator| simulator.fail_call(0, 0));
        let recorded = self.subject.take_errors();
        match &result {
            Ok(_) => assert!(self.faulty || recorded.is_empty(), "{recorded:?}"),
            Err(Error::OutOfMemory { .. }) => {}
            Err(Error::Sealed { .. }) if self.seal.is_some() => {}
            Err(Error::Driver(_)) if self.faulty => {}
            Err(error) => panic!("{error}"),
        }
        result.ok()
    }

    fn capture_on(&self, lane: usize) -> Option<Capture> {
        self.capture.filter(|capture| capture.lane == lane)
    }

    fn stall(&mut self, lane: usize) {
        if let (Some(rig), None) = (self.target.0, self.capture_on(lane)) {
            let id = self.new_id();
            self.stalls.push((id, rig.stall(&self.lanes[lane].stream)));
            self.lanes[lane].behind.push(id);
        }
    }

    fn lift_stall(&mut self) {
        if let Some(position) = self.input.position(&self.stalls) {
            let (id, _) = self.stalls.swap_remove(position);
            self.lanes.iter_mut().for_each(|lane| lane.behind.retain(|&stall| stall != id));
            self.shadow.finish(id, &[]);
        }
    }

    fn lift_all_stalls(&mut self) {
        while !self.stalls.is_empty() {
            self.lift_stall();
        }
    }

    fn replace_stream(&mut self, lane: usize) {
        // A sealed pool has events for only so many streams.
        let has_events = self.seal.is_none() || self.subject.create_stream().is_ok();
        if self.capture.is_none() && has_events {
            // The old one goes first, so that the new one takes its handle and its caches.
            self.attempt(|model| Ok(model.lanes.remove(lane).id));
            let id = self.new_id();
            self.lanes.insert(lane, Lane::new(id, &self.subject));
        }
    }

    fn trim(&mut self) {
        if self.capture.is_none() {
            self.lift_all_stalls();
            let bytes = self.input.pick(&[0, 2 * MIB]);
            self.attempt(|model| model.subject.trim_to(bytes));
        }
    }

    fn reserved(&self) -> [usize; 2] {
        self.placements.map(|placement| self.subject.stats(placement).reserved_bytes)
    }

    fn seal(&mut self) {
        let seal = if self.input.one_in(8) { Seal::Allocation } else { Seal::Growth };
        self.attempt(|model| model.subject.seal(seal));
        self.seal = self.seal.max(Some((seal, self.reserved())));
    }

    fn check(&mut self) {
        self.shadow.check(&self.subject);
        assert!(self.seal.is_none_or(|(_, reserved)| reserved == self.reserved()));
    }

    /// Frees everything, after which the whole limit must be there to take, and to give back.
    fn finish(mut self) -> usize {
        if self.capture.is_some() {
            self.toggle_capture(0);
        }
        self.check();
        self.lift_all_stalls();
        while !self.graphs.is_empty() {
            self.drop_graph();
        }
        while !self.shadow.live.is_empty() {
            self.free(None);
        }
        self.check();
        let held = |placement| self.subject.stats(placement).graph_held_bytes;
        // CUDA says late that a graph has gone.
        within(Duration::from_secs(5), || self.placements.map(held) == [0, 0]);
        if self.seal.is_none() {
            for placement in self.placements {
                let route = self.subject.route(placement, Some(&self.lanes[0].stream));
                let guard = if self.debug { 256 } else { 0 };
                route.waiting(Duration::from_secs(10)).churn(1, route.stats().limit_bytes - guard);
            }
            self.subject.assert_clean();
        }
        MemoryPlacement::ALL.iter().map(|&p| self.shadow.totals(p).allocations).sum()
    }
}
