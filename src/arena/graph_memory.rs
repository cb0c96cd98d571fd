//! The device memory that captures reuse, and that their graphs then hold.
//!
//! Each stream of a capture has a lane in the central heap: holes like a stream's own, but that
//! become idle only when every graph of the lane's group is gone. A graph alone is a group of one.
//! Only a block that was allocated in the capture becomes a hole. Any other may hold what the next
//! launch reads. What a group's earlier graphs used is its stock, which lanes draw on as they need.

use super::central::Central;
use super::heaps::Heaps;
use crate::MemoryStats;
use crate::heap::Address;
use crate::stream::{Capture, Clock, Dependencies, Epoch, StreamId, StreamState, Submission};
use crate::sync::{Arc, Mutex, Ordering::Relaxed};

/// What the lanes of a group share.
pub struct Stock {
    /// The owner of the holes that earlier graphs left.
    pub clock: Clock,
    /// Where the group last grew to. It is locked after the growth lock.
    pub run_end: Mutex<Address>,
}

pub struct Lane {
    clock: Clock,
    stream: StreamId,
    capture: Arc<Capture>,
    stock: Arc<Stock>,
}

impl Lane {
    pub fn stock(&self) -> &Stock {
        &self.stock
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn capture(&self) -> &Capture {
        &self.capture
    }
}

struct Group {
    id: Option<u64>,
    captures: Vec<Arc<Capture>>,
    lanes: Vec<Arc<Lane>>,
    stock: Arc<Stock>,
}

impl Group {
    fn clocks(&self) -> impl Iterator<Item = &Clock> {
        self.lanes.iter().map(|lane| &lane.clock).chain([&self.stock.clock])
    }

    fn is_released(&self) -> bool {
        self.captures.iter().all(|capture| capture.is_released())
    }

    fn capture(&self, id: u64) -> Option<&Arc<Capture>> {
        self.captures.iter().find(|capture| capture.id() == id)
    }
}

#[derive(Default)]
pub struct GraphMemory(Mutex<Vec<Group>>);

/// Moves the holes of `from` that were stamped before `before` to `to`, or makes them idle.
fn move_holes(heaps: &Heaps, from: &Clock, before: Epoch, to: Option<&Clock>) {
    while heaps.central().heap_mut().move_holes(from, before, to) {}
}

fn close(heaps: &Heaps, clock: &Clock, heir: Option<&Clock>) {
    move_holes(heaps, clock, Epoch::LAST, heir);
    let _tenant = heaps.central().heap_mut().dismiss(clock);
}

impl GraphMemory {
    /// The lane of a capturing stream. The lanes of the group's earlier captures close.
    pub fn lane(&self, heaps: &Heaps, stream: &StreamState, capture: &Arc<Capture>) -> Arc<Lane> {
        let mut groups = self.0.lock();
        let is_ours = |group: &Group| {
            group.capture(capture.id()).is_some()
                || (group.id.is_some() && group.id == capture.group())
        };
        let position = groups.iter().rposition(is_ours).unwrap_or_else(|| {
            let stock = Stock { clock: Clock::new(), run_end: Mutex::new(Address(0)) };
            let (id, stock) = (capture.group(), Arc::new(stock));
            groups.push(Group { id, captures: Vec::new(), lanes: Vec::new(), stock });
            groups.len() - 1
        });
        let Group { captures, lanes, stock, .. } = &mut groups[position];
        if !captures.iter().any(|known| known.id() == capture.id()) {
            captures.retain(|old| !old.is_released() || old.live_block_count().load(Relaxed) > 0);
            captures.push(capture.clone());
        }
        let is_current = |lane: &Lane| lane.capture.id() == capture.id();
        let found =
            lanes.iter().find(|lane| is_current(lane) && lane.stream == stream.id()).cloned();
        let lane = found.unwrap_or_else(|| {
            let lane = Arc::new(Lane {
                clock: Clock::new(),
                stream: stream.id(),
                capture: capture.clone(),
                stock: stock.clone(),
            });
            heaps.admit(&lane.clock);
            for old in lanes.extract_if(.., |old| !is_current(old)) {
                heaps.admit(&stock.clock);
                close(heaps, &old.clock, Some(&stock.clock));
            }
            lanes.push(lane.clone());
            lane
        });
        // Its holes are stamped on the stream's clock, which is what other streams follow.
        lane.clock.epochs().catch_up(stream.epochs());
        lane
    }

    /// Gives a lane the holes of the others in its capture that its stream has waited for.
    pub fn take_over_joined(&self, heaps: &Heaps, lane: &Lane, stream: &Arc<StreamState>) {
        let predecessors = Submission::lock(stream).get_predecessors();
        let groups = self.0.lock();
        let group = groups.iter().rev().find(|group| group.capture(lane.capture.id()).is_some());
        for other in
            group.iter().flat_map(|group| &group.lanes).filter(|it| it.stream != lane.stream)
        {
            if let Some(&(_, end)) = predecessors.iter().find(|(id, _)| *id == other.stream) {
                move_holes(heaps, &other.clock, end, Some(&lane.clock));
            }
        }
    }

    /// Ends the life of a block from the capture `id`, outside that capture. Adds the graphs that
    /// may still write to it to `dependencies`.
    pub fn end_survivor(&self, id: u64, dependencies: &mut Dependencies) {
        let groups = self.0.lock();
        if let Some((group, capture)) = groups.iter().find_map(|it| Some((it, it.capture(id)?))) {
            capture.live_block_count().fetch_sub(1, Relaxed);
            group.captures.iter().for_each(|capture| dependencies.add_capture(capture.clone()));
        }
    }

    /// Makes the memory of groups whose graphs have all gone idle.
    pub fn collect(&self, heaps: &Heaps) {
        for group in self.0.lock().extract_if(.., |group| group.is_released()) {
            group.clocks().for_each(|clock| close(heaps, clock, None));
        }
    }

    pub fn release_all(&self) {
        let groups = self.0.lock();
        groups.iter().flat_map(|group| &group.captures).for_each(|capture| capture.release());
    }

    /// Runs `read`, which must call its argument with the central heap to add the held bytes.
    pub fn with_stats(&self, read: impl FnOnce(&dyn Fn(&Central, &mut MemoryStats))) {
        let groups = self.0.lock();
        read(&|central, stats| {
            let clocks = groups.iter().filter(|group| !group.is_released()).flat_map(Group::clocks);
            let tenants = clocks.filter_map(|clock| central.heap().tenant(clock));
            stats.graph_held_bytes += tenants.map(|tenant| tenant.bytes()).sum::<usize>();
        });
    }
}
