//! Finds nodes by their start address.

use super::node::{NIL, Node, NodeId, Nodes};
use super::span::Address;

/// A hash table that never grows. Each bucket is a digital search tree, threaded through the nodes
/// and steered by the hash's remaining bits, so a crowded one costs only its logarithm.
pub struct AddressIndex<const BUCKETS: usize> {
    roots: [NodeId; BUCKETS],
}

/// Where a node's id is kept.
#[derive(Clone, Copy)]
enum Link {
    Root(usize),
    Child(NodeId, usize),
}

impl<const BUCKETS: usize> AddressIndex<BUCKETS> {
    pub fn new() -> Self {
        Self { roots: [NIL; BUCKETS] }
    }

    /// The first link on the address's path that is empty or holds a match, and what it holds.
    #[inline(always)]
    fn search(&self, nodes: &Nodes, start: Address, is: impl Fn(&Node) -> bool) -> (Link, NodeId) {
        let hash = (start.0 as u64 >> 8).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mut path = hash.rotate_left(BUCKETS.ilog2());
        let root = path as usize % BUCKETS;
        let (mut link, mut id) = (Link::Root(root), self.roots[root]);
        while id != NIL && !(nodes[id].start == start && is(&nodes[id])) {
            path = path.rotate_left(1);
            let side = path as usize % 2;
            (link, id) = (Link::Child(id, side), nodes[id].links[side]);
        }
        (link, id)
    }

    #[inline(always)]
    fn set(&mut self, nodes: &mut Nodes, link: Link, id: NodeId) {
        match link {
            Link::Root(root) => self.roots[root] = id,
            Link::Child(parent, side) => nodes[parent].links[side] = id,
        }
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut Nodes, id: NodeId) {
        nodes[id].links = [NIL; 2];
        let (link, _) = self.search(nodes, nodes[id].start, |_| false);
        self.set(nodes, link, id);
    }

    #[inline(always)]
    pub fn find(
        &self,
        nodes: &Nodes,
        start: Address,
        is: impl Fn(&Node) -> bool,
    ) -> Option<NodeId> {
        Some(self.search(nodes, start, is).1).filter(|&id| id != NIL)
    }

    #[inline(always)]
    pub fn remove(
        &mut self,
        nodes: &mut Nodes,
        start: Address,
        is: impl Fn(&Node) -> bool,
    ) -> Option<NodeId> {
        let (link, id) = self.search(nodes, start, is);
        if id == NIL {
            return None;
        }
        let heir = if nodes[id].links == [NIL; 2] { NIL } else { promote_leaf(nodes, id) };
        self.set(nodes, link, heir);
        Some(id)
    }
}

/// Any leaf below a node shares its path, and so can take its place.
#[inline(never)]
fn promote_leaf(nodes: &mut Nodes, id: NodeId) -> NodeId {
    let mut parent = id;
    loop {
        let side = usize::from(nodes[parent].links[0] == NIL);
        let child = nodes[parent].links[side];
        if nodes[child].links == [NIL; 2] {
            nodes[parent].links[side] = NIL;
            nodes[child].links = nodes[id].links;
            return child;
        }
        parent = child;
    }
}
