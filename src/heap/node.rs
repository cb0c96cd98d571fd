//! The records that describe address ranges. They live outside the memory they describe: the CPU
//! cannot touch device memory, and a late DMA must not be able to corrupt the allocator.

use super::list::Links;
use super::metadata_array::{MetadataArray, Record};
use super::span::{Address, Block, Label, RegionId, Span, Zone};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeId(pub u32);

impl From<NodeId> for u32 {
    #[inline(always)]
    fn from(id: NodeId) -> Self {
        id.0
    }
}

pub const NIL: NodeId = NodeId(0);

/// Whose bins a free node is in. Only free nodes of one owner merge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner(pub u32);

impl Owner {
    /// The node is not free.
    pub const NONE: Self = Self(0);
    /// Anyone may have the node.
    pub const ANY: Self = Self(1);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Describes nothing.
    #[default]
    Vacant,
    /// The empty marker before a run of touching nodes.
    Head,
    /// The empty marker after one.
    Foot,
    /// Free if it has an owner, and otherwise pending or a slab.
    Range,
    /// A block that a caller owns.
    Live,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
pub struct Node {
    pub start: Address,
    pub size: usize,
    /// For the heap's user to say when a free node was freed, or where a live one was
    /// allocated. Splitting keeps it.
    pub freed_at: u64,
    /// The neighbours by address.
    pub(super) before: NodeId,
    pub(super) after: NodeId,
    /// The neighbours in a bin or a list, or the children in an index.
    pub(super) links: [NodeId; 2],
    pub(super) region: RegionId,
    pub(super) owner: Owner,
    pub label: Label,
    pub(super) bin: u16,
    pub state: State,
    pub zone: Zone,
}

pub const PREVIOUS: usize = 0;
pub const NEXT: usize = 1;

impl Node {
    pub fn span(&self) -> Span {
        Span { start: self.start, size: self.size, region: self.region }
    }

    pub fn owner(&self) -> Owner {
        self.owner
    }

    pub fn neighbours(&self) -> [NodeId; 2] {
        [self.before, self.after]
    }

    /// The link to set when the node joins a list.
    #[inline(always)]
    pub fn link(&mut self) -> &mut u32 {
        &mut self.links[NEXT].0
    }

    pub fn as_live(&self) -> Option<Block> {
        let Self { start, size, label, .. } = *self;
        (self.state == State::Live).then_some(Block { start, size, label })
    }
}

impl Record for Node {
    const MAX_COUNT: usize = 1 << 31;

    fn is_vacant(&self) -> bool {
        self.state == State::Vacant
    }

    #[inline(always)]
    fn next_vacant(&mut self) -> &mut u32 {
        &mut self.links[NEXT].0
    }
}

pub type Nodes = MetadataArray<Node>;

impl Links for Nodes {
    #[inline(always)]
    fn follow(&mut self, id: u32) -> (u32, usize) {
        let node = &self[id];
        (node.links[NEXT].0, node.size)
    }
}
