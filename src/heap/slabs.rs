//! Small blocks, one class to a slab.
//!
//! Each block has a four-byte cell. A live block's holds its label, and a freed one's links it into
//! a list: that of its pending frees, its class's cache, or its slab. Blocks are freed into the
//! cache and served from it; only a flush sorts them back into their slabs.

use super::class::{CLASSES, Class, SLOTS, WIDE_SLOTS};
use super::list::Links;
use super::metadata_array::{MetadataArray, PART, Record};
use super::metadata_reserve::{Deficit, MetadataReserve};
use super::node::NodeId;
use super::span::{Address, Block, Label, PAGE, Span};

/// The most live blocks that one part of the records can hold, of slabs or of nodes.
pub const BLOCKS_PER_PART: usize = PART * WIDE_SLOTS;

const LIVE: u32 = 1 << 31;
/// The cache's blocks are counted above this bit and its bytes below, so that one sum keeps both.
const COUNT_SHIFT: u32 = 40;

/// What the page map has for one page: from the top, the shard, the slab, its class, and the page's
/// place in it. With that, finding a slot need not wait for the shard's lock. It may be stale.
#[derive(Clone, Copy)]
pub struct Slot(pub(super) u64);

impl Slot {
    #[inline(always)]
    pub fn shard(self) -> usize {
        (self.0 >> 32) as usize
    }

    #[inline(always)]
    fn slab(self) -> usize {
        (self.0 as u32 >> 8) as usize
    }

    #[inline(always)]
    fn class(self) -> Class {
        Class(self.0 as u8 >> 2)
    }

    #[inline(always)]
    fn position(self, address: Address) -> usize {
        self.class().slot_at(self.0 as usize % 4 * PAGE + address.0 % PAGE)
    }

    #[inline(always)]
    pub fn is_large(self) -> bool {
        self.class() == Class::LARGE
    }
}

/// A slab and a slot in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockId(pub u32);

impl BlockId {
    #[inline(always)]
    fn new(slab: u32, slot: usize) -> Self {
        Self(slab * WIDE_SLOTS as u32 + slot as u32)
    }

    #[inline(always)]
    fn parts(self) -> (u32, usize) {
        (self.0 / WIDE_SLOTS as u32, self.0 as usize % WIDE_SLOTS)
    }
}

#[derive(Clone, Default)]
#[repr(C, align(64))]
pub struct Slab {
    /// The blocks that have come back to this slab.
    returned: u32,
    /// The neighbours among its class's slabs that have such blocks.
    previous: u32,
    next: u32,
    node: NodeId,
    start: Address,
    /// Where the cells of a tiny class are, or 0.
    wide: u32,
    /// 0 while the record is vacant.
    slots: u16,
    returned_count: u8,
    class: Class,
    /// Of each block.
    size: u32,
    cells: [u32; SLOTS],
}

impl Record for Slab {
    const MAX_COUNT: usize = LIVE as usize / WIDE_SLOTS;

    fn is_vacant(&self) -> bool {
        self.slots == 0
    }

    fn next_vacant(&mut self) -> &mut u32 {
        &mut self.next
    }
}

#[derive(Clone)]
pub struct WideCells([u32; WIDE_SLOTS]);

/// In cell 1 of vacant [`WideCells`]. No link is as high, and no label sets these bits.
const VACANT_CELL: u32 = u32::MAX;

impl Default for WideCells {
    fn default() -> Self {
        Self(std::array::from_fn(|index| if index == 1 { VACANT_CELL } else { 0 }))
    }
}

impl Record for WideCells {
    const MAX_COUNT: usize = Slab::MAX_COUNT;

    fn is_vacant(&self) -> bool {
        self.0[1] == VACANT_CELL
    }

    fn next_vacant(&mut self) -> &mut u32 {
        &mut self.0[0]
    }
}

#[inline(always)]
fn weight(size: u32) -> u64 {
    1 << COUNT_SHIFT | u64::from(size)
}

#[inline(always)]
fn label_in(cell: u32) -> Option<Label> {
    (cell & LIVE != 0).then_some(Label { tag: cell as u16, usage: (cell >> 16) as u8 })
}

/// A block's slab, as its start, class and block size, and the block's cell.
#[inline(always)]
fn cell_in<'a>(
    slabs: &'a mut MetadataArray<Slab>,
    wide: &'a mut MetadataArray<WideCells>,
    block: BlockId,
) -> (Address, Class, u32, &'a mut u32) {
    let (slab, slot) = block.parts();
    let slab = &mut slabs[slab];
    let cell = match slab.wide {
        0 => &mut slab.cells[slot % SLOTS],
        id => &mut wide[id].0[slot],
    };
    (slab.start, slab.class, slab.size, cell)
}

/// A live block that has been found, and the two ways to free it.
pub struct LiveCell<'a> {
    block: BlockId,
    size: u32,
    cell: &'a mut u32,
    cache: &'a mut u32,
    cache_weight: &'a mut u64,
}

impl<'a> LiveCell<'a> {
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.size as usize
    }

    #[inline(always)]
    pub fn cache(self) {
        *self.cell = std::mem::replace(self.cache, self.block.0);
        *self.cache_weight += weight(self.size);
    }

    /// What a list needs of the block: its id, its size and its link.
    #[inline(always)]
    pub fn into_entry(self) -> (u32, usize, &'a mut u32) {
        (self.block.0, self.size as usize, self.cell)
    }
}

pub struct Slabs {
    cache_weight: u64,
    slabs: MetadataArray<Slab>,
    wide: MetadataArray<WideCells>,
    /// By class, the first cached block.
    cache: [u32; CLASSES],
    /// By class, the first slab with returned blocks.
    partial: [u32; CLASSES],
}

impl Slabs {
    pub fn new() -> Self {
        let (cache, partial) = ([0; CLASSES], [0; CLASSES]);
        Self {
            cache_weight: 0,
            slabs: MetadataArray::new(),
            wide: MetadataArray::new(),
            cache,
            partial,
        }
    }

    #[inline(always)]
    pub fn cached_blocks(&self) -> usize {
        (self.cache_weight >> COUNT_SHIFT) as usize
    }

    pub fn cached_bytes(&self) -> usize {
        (self.cache_weight % (1 << COUNT_SHIFT)) as usize
    }

    #[inline(always)]
    fn cell(&mut self, block: BlockId) -> (Address, Class, u32, &mut u32) {
        cell_in(&mut self.slabs, &mut self.wide, block)
    }

    fn cells<'a>(&'a self, slab: &'a Slab) -> &'a [u32] {
        let cells = if slab.wide == 0 { &slab.cells[..] } else { &self.wide[slab.wide].0 };
        &cells[..slab.slots.into()]
    }

    /// Makes a cached block live, if the next one has the alignment. Returns its size too.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        class: Class,
        align: usize,
        label: Label,
    ) -> Option<(Address, usize)> {
        let block = BlockId(self.cache[class.index()]);
        if block.0 == 0 {
            return None;
        }
        let (start, _, size, cell) = self.cell(block);
        let address = start + block.parts().1 * size as usize;
        if !address.is_aligned(align) {
            return None;
        }
        let live = LIVE | u32::from(label.usage) << 16 | u32::from(label.tag);
        self.cache[class.index()] = std::mem::replace(cell, live);
        self.cache_weight -= weight(size);
        Some((address, size as usize))
    }

    /// The cell and label of the live block at `address`, if that is what the slot holds. No cell
    /// of a vacant slab, or past a slab's last slot, is live.
    #[inline(always)]
    pub fn find(&mut self, slot: Slot, address: Address) -> Option<(LiveCell<'_>, Label)> {
        let (slab, position) =
            (self.slabs.records_mut().get_mut(slot.slab())?, slot.position(address));
        if slab.class != slot.class() || slab.start + position * slab.size as usize != address {
            return None;
        }
        let size = slab.size;
        let cell = match slab.wide {
            0 => slab.cells.get_mut(position)?,
            wide => &mut self.wide[wide].0[position],
        };
        let (label, cache) = (label_in(*cell)?, &mut self.cache[slot.class().index()]);
        let block = BlockId::new(slot.slab() as u32, position);
        Some((LiveCell { block, size, cell, cache, cache_weight: &mut self.cache_weight }, label))
    }

    /// Makes a pending or new block available.
    #[inline(always)]
    pub fn cache(&mut self, block: BlockId) {
        let (_, class, size, cell) = cell_in(&mut self.slabs, &mut self.wide, block);
        *cell = std::mem::replace(&mut self.cache[class.index()], block.0);
        self.cache_weight += weight(size);
    }

    /// Fills a class's empty cache from one slab's returned blocks, if any has some.
    pub fn reuse_slab(&mut self, class: Class) -> bool {
        let id = self.partial[class.index()];
        if id == 0 {
            return false;
        }
        self.unlink(id);
        let slab = &mut self.slabs[id];
        self.cache[class.index()] = std::mem::take(&mut slab.returned);
        self.cache_weight +=
            u64::from(std::mem::take(&mut slab.returned_count)) * weight(slab.size);
        true
    }

    pub fn has_room(&self, class: Class) -> bool {
        self.slabs.vacant_count() > 0 && (!class.is_tiny() || self.wide.vacant_count() > 0)
    }

    /// Reserves records for one more slab of `class`.
    pub fn reserve(&mut self, class: Class, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        self.slabs.reserve(1, reserve)?;
        self.wide.reserve(class.is_tiny().into(), reserve)
    }

    /// Reserves records for `block_count` blocks of any class in all, in at most `slab_count` slabs.
    pub fn reserve_total(
        &mut self,
        block_count: usize,
        slab_count: usize,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit> {
        let wide_count = (block_count / 32 + CLASSES / 4).min(slab_count);
        self.slabs.reserve(slab_count.saturating_sub(self.slabs.len()), reserve)?;
        self.wide.reserve(wide_count.saturating_sub(self.wide.len()), reserve)
    }

    pub fn shrink(&mut self, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        self.slabs.shrink(reserve)?;
        self.wide.shrink(reserve)
    }

    /// Makes a slab of a range, and caches its blocks. Returns its page map entries.
    pub fn add_slab(
        &mut self,
        shard: usize,
        class: Class,
        node: NodeId,
        span: Span,
    ) -> impl Iterator<Item = Slot> + use<> {
        let size = if class == Class::LARGE { span.size } else { class.size() };
        let slots = if size > PAGE { 1 } else { class.slot_at(span.size) };
        let wide = if class.is_tiny() { self.wide.add() } else { 0 };
        let id = self.slabs.add();
        let slab = &mut self.slabs[id];
        (slab.node, slab.start, slab.class) = (node, span.start, class);
        (slab.wide, slab.slots) = (wide, slots as u16);
        slab.size = size as u32;
        (slab.returned, slab.returned_count) = (0, 0);
        (0..slots).rev().for_each(|slot| self.cache(BlockId::new(id, slot)));
        let first = (shard as u64) << 32 | u64::from(id) << 8 | u64::from(class.0) << 2;
        (first..).take(if slots == 1 { 1 } else { span.size / PAGE }).map(Slot)
    }

    /// Returns up to `most` cached blocks to their slabs, and hands over those that empty.
    pub fn flush(&mut self, most: usize, mut release: impl FnMut(NodeId)) {
        let least = self.cached_blocks().saturating_sub(most);
        for index in (0..CLASSES).rev() {
            while self.cache[index] != 0 && self.cached_blocks() > least {
                self.return_to_slab(index).into_iter().for_each(&mut release);
            }
        }
    }

    /// The range of a large block that has been cached, which is not to stay so.
    #[inline(always)]
    pub fn next_large(&mut self) -> Option<NodeId> {
        let index = Class::LARGE.index();
        if self.cache[index] == 0 { None } else { self.return_to_slab(index) }
    }

    /// Returns a class's first cached block, and the slab's range if that empties it.
    fn return_to_slab(&mut self, index: usize) -> Option<NodeId> {
        let block = BlockId(self.cache[index]);
        let (_, _, size, &mut next) = self.cell(block);
        self.cache[index] = next;
        self.cache_weight -= weight(size);
        let (id, _) = block.parts();
        let slab = &mut self.slabs[id];
        let Slab { returned, class, wide, node, .. } = *slab;
        if u16::from(slab.returned_count) + 1 == slab.slots {
            if returned != 0 {
                self.unlink(id);
            }
            if wide != 0 {
                self.wide.remove(wide).0[1] = VACANT_CELL;
            }
            let slab = self.slabs.remove(id);
            (slab.slots, slab.wide) = (0, 0);
            return Some(node);
        }
        (slab.returned, slab.returned_count) = (block.0, slab.returned_count + 1);
        if returned == 0 {
            let next = std::mem::replace(&mut self.partial[class.index()], id);
            (slab.previous, slab.next) = (0, next);
            self.slabs[next].previous = id;
        }
        *self.cell(block).3 = returned;
        None
    }

    fn unlink(&mut self, id: u32) {
        let Slab { previous, next, class, .. } = self.slabs[id];
        self.slabs[next].previous = previous;
        match previous {
            0 => self.partial[class.index()] = next,
            _ => self.slabs[previous].next = next,
        }
    }

    fn live_in<'a>(&'a self, slab: &'a Slab) -> impl Iterator<Item = Block> {
        let size = slab.size as usize;
        self.cells(slab).iter().enumerate().filter_map(move |(slot, &cell)| {
            Some(Block { start: slab.start + slot * size, size, label: label_in(cell)? })
        })
    }

    /// The live blocks of a slot's slab.
    pub fn live_in_slab(&self, slot: Slot) -> impl Iterator<Item = Block> {
        self.slabs.records().get(slot.slab()).into_iter().flat_map(|slab| self.live_in(slab))
    }

    /// The live blocks in one part of the slabs. None past the last.
    pub fn live_in_part(&self, part: usize) -> Option<impl Iterator<Item = Block>> {
        Some(
            self.slabs.records().chunks(PART).nth(part)?.iter().flat_map(|slab| self.live_in(slab)),
        )
    }

    pub fn resident_bytes(&self) -> usize {
        self.slabs.resident_bytes() + self.wide.resident_bytes()
    }

    /// Panics if an invariant is broken. Returns the bytes of all slots, and of the available ones.
    pub fn check(&mut self) -> (usize, usize) {
        let (mut idle, mut cache_weight) = (0, 0);
        for mut block in self.cache {
            while block != 0 {
                let (_, _, size, &mut next) = self.cell(BlockId(block));
                (idle, cache_weight) = (idle + size as usize, cache_weight + weight(size));
                block = next;
            }
        }
        assert_eq!(cache_weight, self.cache_weight);
        for mut id in self.partial {
            while id != 0 {
                let slab = &self.slabs[id];
                idle += usize::from(slab.returned_count) * slab.size as usize;
                id = slab.next;
            }
        }
        (
            self.slabs
                .records()
                .iter()
                .map(|slab| usize::from(slab.slots) * slab.size as usize)
                .sum(),
            idle,
        )
    }
}

impl Links for Slabs {
    #[inline(always)]
    fn follow(&mut self, id: u32) -> (u32, usize) {
        let (_, _, size, cell) = self.cell(BlockId(id));
        (*cell, size as usize)
    }
}
