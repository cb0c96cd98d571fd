//! Free nodes by size, in a two-level segregated fit: 32 bins per doubling, found by bitmap.

use super::node::{NEXT, NIL, NodeId, Nodes, Owner, PREVIOUS};
use super::span::{Address, GRAIN};

const STEPS_LOG2: u32 = 5;
const BINS: usize = 1024;
/// Holds the free node at the growing end of the heap. Being last, it is used last.
pub(super) const TAIL_BIN: usize = BINS - 1;
/// Nodes tried in one bin before the search moves on.
const PROBES: usize = 4;
/// From this bin on, the lowest addresses come first, as far as this depth. That keeps blocks packed
/// together, which is worth the time only for large ones.
const FIRST_SORTED: usize = bin_of(16 << 20);
const SORT_DEPTH: usize = 16;

/// Every size in a bin is smaller than every size in the next.
#[inline(always)]
pub(super) const fn bin_of(size: usize) -> usize {
    let grains = size / GRAIN;
    let shift = (grains | 1 << STEPS_LOG2).ilog2() - STEPS_LOG2;
    let bin = ((shift as usize) << STEPS_LOG2) + (grains >> shift);
    if bin < TAIL_BIN { bin } else { TAIL_BIN }
}

pub struct Bins {
    owner: Owner,
    /// [`Ranges`](super::Ranges) keeps this, since a node can change size without changing bin.
    pub(super) bytes: usize,
    /// Bit `w` is set when `words[w]` is not 0.
    summary: u64,
    /// Bit `b % 64` of word `b / 64` is set when bin `b` has a node.
    words: [u64; BINS / 64],
    heads: [NodeId; BINS],
}

impl Bins {
    pub fn new(owner: Owner) -> Self {
        Self { owner, bytes: 0, summary: 0, words: [0; BINS / 64], heads: [NIL; BINS] }
    }

    #[inline(always)]
    pub fn owner(&self) -> Owner {
        self.owner
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The first bin at or above `bin` that has a node.
    #[inline(always)]
    fn first_from(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        let here = self.words.get(word)? & (u64::MAX << (bin % 64));
        if here != 0 {
            return Some(word * 64 + here.trailing_zeros() as usize);
        }
        let word = (self.summary & (!1 << word)).trailing_zeros() as usize;
        Some(word * 64 + self.words.get(word)?.trailing_zeros() as usize)
    }

    #[inline(always)]
    fn probe(&self, nodes: &Nodes, bin: usize, size: usize, max_count: usize) -> Option<NodeId> {
        let mut id = self.heads[bin % BINS];
        for _ in 0..max_count {
            if id == NIL {
                break;
            }
            if nodes[id].size >= size {
                return Some(id);
            }
            id = nodes[id].links[NEXT];
        }
        None
    }

    /// A node of at least `size` bytes. It may miss one that barely fits.
    #[inline(always)]
    pub fn find(&self, nodes: &Nodes, size: usize) -> Option<NodeId> {
        let bin = bin_of(size);
        if let Some(id) = self.probe(nodes, bin, size, PROBES) {
            return Some(id);
        }
        match self.first_from(bin + 1)? {
            // Former tails of any size precede the current one, and must not hide it.
            TAIL_BIN => self.probe(nodes, TAIL_BIN, size, usize::MAX),
            larger => Some(self.heads[larger % BINS]),
        }
    }

    /// As `find`, with where an aligned block would start in the node.
    pub fn find_aligned(
        &self,
        nodes: &Nodes,
        size: usize,
        align: usize,
    ) -> Option<(NodeId, Address)> {
        let padded = size.saturating_add(align.saturating_sub(GRAIN));
        for least in [size, padded] {
            let id = self.find(nodes, least)?;
            if let Some(start) = nodes[id].span().fit(size, align) {
                return Some((id, start));
            }
        }
        None
    }

    /// Whether `find` would take node `a` before node `b`, were they in one set of bins.
    #[inline(always)]
    pub fn prefers(nodes: &Nodes, a: NodeId, b: NodeId) -> bool {
        nodes[a].bin <= nodes[b].bin
    }

    /// The last bin below `bin` that has a node.
    #[inline(always)]
    fn last_below(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        let here = self.words.get(word).map_or(0, |bits| bits & !(u64::MAX << (bin % 64)));
        if here != 0 {
            return Some(word * 64 + here.ilog2() as usize);
        }
        let word = (self.summary & !(u64::MAX << word)).checked_ilog2()? as usize;
        Some(word * 64 + self.words[word].ilog2() as usize)
    }

    /// The nodes from `first` on. At the end of a bin, `next_bin` chooses the next.
    #[inline(always)]
    fn iter_with(
        &self,
        nodes: &Nodes,
        first: Option<NodeId>,
        next_bin: impl Fn(usize) -> Option<usize>,
    ) -> impl Iterator<Item = NodeId> {
        std::iter::successors(first, move |&id| match nodes[id].links[NEXT] {
            NIL => next_bin(nodes[id].bin.into()).map(|bin| self.heads[bin % BINS]),
            next => Some(next),
        })
    }

    /// Every node that may have `size` bytes, from the smallest bin up.
    pub fn iter_from(&self, nodes: &Nodes, size: usize) -> impl Iterator<Item = NodeId> {
        let first = self.first_from(bin_of(size)).map(|bin| self.heads[bin]);
        self.iter_with(nodes, first, |bin| self.first_from(bin + 1))
    }

    /// Every node from the largest bin down, starting at `first` if that is given.
    #[inline(always)]
    pub fn iter_down(&self, nodes: &Nodes, first: Option<NodeId>) -> impl Iterator<Item = NodeId> {
        let first = first.or_else(|| self.last_below(BINS).map(|bin| self.heads[bin]));
        self.iter_with(nodes, first, |bin| self.last_below(bin))
    }

    /// The size of the largest node, to within a bin if that is crowded.
    pub fn largest(&self, nodes: &Nodes) -> usize {
        self.iter_down(nodes, None).take(4 * PROBES).map(|id| nodes[id].size).max().unwrap_or(0)
    }

    #[inline(always)]
    pub(super) fn link(&mut self, nodes: &mut Nodes, id: NodeId, bin: usize) {
        let bin = bin % BINS;
        let (mut previous, mut next) = (NIL, self.heads[bin]);
        if bin >= FIRST_SORTED {
            for _ in 0..SORT_DEPTH {
                if next == NIL || nodes[next].start > nodes[id].start {
                    break;
                }
                (previous, next) = (next, nodes[next].links[NEXT]);
            }
        }
        if previous == NIL {
            self.heads[bin] = id;
        } else {
            nodes[previous].links[NEXT] = id;
        }
        let node = &mut nodes[id];
        (node.links, node.bin) = ([previous, next], bin as u16);
        nodes[next].links[PREVIOUS] = id;
        self.words[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    /// Written without branches: whether a node is alone in its bin cannot be predicted.
    #[inline(always)]
    pub(super) fn unlink(&mut self, nodes: &mut Nodes, id: NodeId) {
        let node = &nodes[id];
        let ([previous, next], bin) = (node.links, usize::from(node.bin) % BINS);
        nodes[next].links[PREVIOUS] = previous;
        nodes[previous].links[NEXT] = next;
        let head = std::hint::select_unpredictable(previous == NIL, next, self.heads[bin]);
        self.heads[bin] = head;
        let word = &mut self.words[bin / 64];
        *word &= !(u64::from(head == NIL) << (bin % 64));
        self.summary &= !(u64::from(*word == 0) << (bin / 64));
    }
}
