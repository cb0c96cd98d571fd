//! Address ranges that split and merge.
//!
//! ```text
//!  Head ─ live ─ free ─ live ─ free ─ Foot      Head ─ free ─ Foot      runs, by address
//!                 │             │                       │
//!  bins:       [12 KiB]       [tail]                 [3 MiB]            free nodes, by size
//! ```
//!
//! A run is a stretch of touching nodes of one region and zone. Its two markers are indexed by
//! address, so that a span adopted later joins the runs it touches. Each free node is in the
//! [`Bins`] of its owner and zone, which the caller passes. No two nodes of one owner touch.

use super::bins::{Bins, TAIL_BIN, bin_of};
use super::index::AddressIndex;
use super::metadata_reserve::{Deficit, MetadataReserve};
use super::node::{NIL, Node, NodeId, Nodes, Owner, State};
use super::span::{Address, RegionId, Span, Zone};

/// The most nodes that one step under a lock adds.
const STEP: usize = 8;

pub struct Ranges {
    nodes: Nodes,
    /// The highest `Foot` of the large zone that it has grown at, or `NIL`.
    tail: NodeId,
    markers: AddressIndex<16>,
}

impl Ranges {
    pub fn new() -> Self {
        Self { nodes: Nodes::new(), tail: NIL, markers: AddressIndex::new() }
    }

    #[inline(always)]
    pub fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    #[inline(always)]
    pub fn nodes_mut(&mut self) -> &mut Nodes {
        &mut self.nodes
    }

    /// Whether there is bookkeeping for one step.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.nodes.vacant_count() >= STEP
    }

    /// Reserves nodes for one step and `block_count` more blocks, each of which a free node may follow.
    pub fn reserve(
        &mut self,
        block_count: usize,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit> {
        self.nodes.reserve(2 * block_count + STEP, reserve)
    }

    /// Takes the first `size` bytes of a free node.
    #[inline(always)]
    pub fn take_front(&mut self, bins: &mut Bins, id: NodeId, size: usize) -> NodeId {
        if self.nodes[id].size == size {
            self.take(bins, id);
            return id;
        }
        // The old node stays the free one, and often keeps its bin.
        let front = self.split_front(id, size);
        bins.bytes -= size;
        self.rebin(bins, id);
        front
    }

    /// Takes `size` bytes at `start` out of a free node.
    pub fn take_at(&mut self, bins: &mut Bins, id: NodeId, start: Address, size: usize) -> NodeId {
        let skipped = start - self.nodes[id].start;
        let gap = (skipped > 0).then(|| self.take_front(bins, id, skipped));
        let taken = self.take_front(bins, id, size);
        if let Some(gap) = gap {
            self.release(bins, gap);
        }
        taken
    }

    /// Takes the whole of a free node.
    #[inline(always)]
    pub fn take(&mut self, bins: &mut Bins, id: NodeId) {
        bins.unlink(&mut self.nodes, id);
        let node = &mut self.nodes[id];
        node.owner = Owner::NONE;
        bins.bytes -= node.size;
    }

    /// Frees a taken node and merges it with its neighbours in `bins`. Returns the merged node.
    #[inline(always)]
    pub fn release(&mut self, bins: &mut Bins, id: NodeId) -> NodeId {
        let Node { before, after, size, .. } = self.nodes[id];
        bins.bytes += size;
        let after_is_free = self.nodes[after].owner == bins.owner();
        if self.nodes[before].owner == bins.owner() {
            bins.unlink(&mut self.nodes, before);
            self.join_into_next(before);
        }
        if after_is_free {
            self.join_into_next(id);
            self.rebin(bins, after);
            return after;
        }
        let node = &mut self.nodes[id];
        (node.state, node.owner) = (State::Range, bins.owner());
        let bin = self.bin_for(id);
        bins.link(&mut self.nodes, id, bin);
        id
    }

    /// Lengthens a node by `extra` bytes of the free node after it.
    pub fn lengthen(&mut self, bins: &mut Bins, id: NodeId, extra: usize) {
        let gained = self.take_front(bins, self.nodes[id].after, extra);
        self.nodes[id].size += extra;
        self.connect(id, self.nodes[gained].after);
        self.remove(gained);
    }

    /// Cuts a node that is not free down to `size` bytes. Returns the rest, taken.
    pub fn shorten(&mut self, id: NodeId, size: usize) -> NodeId {
        let node = self.nodes[id];
        let (start, state) = (node.start + size, State::Range);
        let rest = self.add(Node { start, size: node.size - size, state, ..node });
        self.nodes[id].size = size;
        self.connect(id, rest);
        self.connect(rest, node.after);
        rest
    }

    /// Adds a span, joined to the runs it touches. Returns its node, taken.
    pub fn adopt(&mut self, span: Span, zone: Zone) -> NodeId {
        let id = self.adopt_aside(span, zone);
        // Keeping the tail empty lets the next growth extend it rather than start afresh.
        let after = self.nodes[id].after;
        let is_highest = self.tail == NIL || self.nodes[self.tail].start < span.end();
        if zone == Zone::Large && self.nodes[after].state == State::Foot && is_highest {
            self.tail = after;
        }
        id
    }

    /// As `adopt`, for a span that is not to become the tail.
    pub fn adopt_aside(&mut self, span: Span, zone: Zone) -> NodeId {
        let Span { start, size, region } = span;
        let node = Node { start, size, region, zone, state: State::Range, ..Node::default() };
        let id = self.add(node);
        let before = match self.marker(State::Foot, start, region, zone) {
            Some(foot) => self.remove_marker(foot).before,
            None => self.add_marker(State::Head, start, node),
        };
        let after = match self.marker(State::Head, span.end(), region, zone) {
            Some(head) => self.remove_marker(head).after,
            None => self.add_marker(State::Foot, span.end(), node),
        };
        self.connect(before, id);
        self.connect(id, after);
        id
    }

    /// Removes a taken node's span.
    pub fn evict(&mut self, id: NodeId) -> Span {
        let node = self.nodes[id];
        self.remove(id);
        if self.nodes[node.before].state == State::Head {
            self.remove_marker(node.before);
        } else {
            let foot = self.add_marker(State::Foot, node.start, node);
            self.connect(node.before, foot);
        }
        if self.nodes[node.after].state == State::Foot {
            self.remove_marker(node.after);
        } else {
            let head = self.add_marker(State::Head, node.span().end(), node);
            self.connect(head, node.after);
        }
        node.span()
    }

    /// The last node of the run that ends at `address`.
    pub fn run_until(&self, address: Address, region: RegionId, zone: Zone) -> Option<NodeId> {
        self.marker(State::Foot, address, region, zone).map(|foot| self.nodes[foot].before)
    }

    /// The first node of the run that starts at `address`.
    pub fn run_from(&self, address: Address, region: RegionId, zone: Zone) -> Option<NodeId> {
        self.marker(State::Head, address, region, zone).map(|head| self.nodes[head].after)
    }

    #[inline(always)]
    fn add(&mut self, node: Node) -> NodeId {
        let id = NodeId(self.nodes.add());
        self.nodes[id] = node;
        id
    }

    #[inline(always)]
    fn remove(&mut self, id: NodeId) {
        let node = self.nodes.remove(id.0);
        (node.state, node.owner) = (State::Vacant, Owner::NONE);
    }

    #[inline(always)]
    fn split_front(&mut self, id: NodeId, size: usize) -> NodeId {
        let whole = self.nodes[id];
        let front = self.add(Node { size, after: id, owner: Owner::NONE, ..whole });
        self.nodes[whole.before].after = front;
        let rest = &mut self.nodes[id];
        (rest.start, rest.size, rest.before) = (whole.start + size, whole.size - size, front);
        front
    }

    #[inline(always)]
    fn join_into_next(&mut self, id: NodeId) {
        let Node { start, size, before, after, .. } = self.nodes[id];
        self.remove(id);
        self.nodes[before].after = after;
        let next = &mut self.nodes[after];
        (next.start, next.size, next.before) = (start, next.size + size, before);
    }

    fn connect(&mut self, left: NodeId, right: NodeId) {
        self.nodes[left].after = right;
        self.nodes[right].before = left;
    }

    /// A node that the tail has moved away from stays in the tail's bin until it next changes.
    #[inline(always)]
    fn bin_for(&self, id: NodeId) -> usize {
        let node = &self.nodes[id];
        if node.after == self.tail { TAIL_BIN } else { bin_of(node.size) }
    }

    #[inline(always)]
    fn rebin(&mut self, bins: &mut Bins, id: NodeId) {
        let bin = self.bin_for(id);
        if bin != self.nodes[id].bin.into() {
            bins.unlink(&mut self.nodes, id);
            bins.link(&mut self.nodes, id, bin);
        }
    }

    fn marker(&self, state: State, at: Address, region: RegionId, zone: Zone) -> Option<NodeId> {
        self.markers.find(&self.nodes, at, |n| (n.state, n.region, n.zone) == (state, region, zone))
    }

    fn add_marker(&mut self, state: State, start: Address, beside: Node) -> NodeId {
        let id = self.add(Node { start, size: 0, state, ..beside });
        self.markers.insert(&mut self.nodes, id);
        id
    }

    fn remove_marker(&mut self, id: NodeId) -> Node {
        if id == self.tail {
            self.tail = NIL;
        }
        let marker = self.nodes[id];
        let kind = |node: &Node| (node.state, node.region, node.zone);
        self.markers.remove(&mut self.nodes, marker.start, |node| kind(node) == kind(&marker));
        self.remove(id);
        marker
    }

    /// Panics if an invariant is broken, given all of its bins. Returns the bytes in all nodes.
    pub fn check<'a>(&self, all_bins: impl Iterator<Item = &'a Bins>) -> usize {
        let (nodes, mut bytes, mut free) = (&self.nodes, 0, 0);
        for node in
            nodes.records().iter().filter(|node| !matches!(node.state, State::Vacant | State::Foot))
        {
            let after = &nodes[node.after];
            assert_eq!(node.start + node.size, after.start, "neighbours touch");
            assert!(std::ptr::eq(&nodes[after.before], node), "neighbours agree");
            assert_eq!((node.region, node.zone), (after.region, after.zone));
            assert!(node.owner == Owner::NONE || node.owner != after.owner, "free nodes merge");
            bytes += node.size;
            free += if node.owner == Owner::NONE { 0 } else { node.size };
        }
        for bins in all_bins {
            let binned = bins.iter_from(nodes, 0).map(|id| &nodes[id]).inspect(|node| {
                assert_eq!(node.owner, bins.owner());
                assert!([bin_of(node.size), TAIL_BIN].contains(&node.bin.into()));
            });
            assert_eq!(binned.map(|node| node.size).sum::<usize>(), bins.bytes);
            free -= bins.bytes;
        }
        assert_eq!(free, 0, "every free node is in a bin");
        bytes
    }
}

#[test]
fn former_tails_do_not_hide_the_current_tail() {
    const MIB: usize = 1 << 20;
    let (mut ranges, mut bins) = (Ranges::new(), Bins::new(Owner::ANY));
    let Err(deficit) = ranges.reserve(64, &mut MetadataReserve::default()) else { panic!() };
    assert!(ranges.reserve(64, &mut MetadataReserve::allocate(deficit, 1 << 30).unwrap()).is_ok());
    // Each span starts a new run above the others, and so becomes the tail.
    for (index, size) in [MIB; 16].into_iter().chain([8 * MIB]).enumerate() {
        let span = Span { start: Address((index + 1) * 16 * MIB), size, region: RegionId(0) };
        let id = ranges.adopt(span, Zone::Large);
        ranges.release(&mut bins, id);
    }
    let found = bins.find(ranges.nodes(), 4 * MIB);
    assert_eq!(found.map(|id| ranges.nodes()[id].size), Some(8 * MIB));
}
