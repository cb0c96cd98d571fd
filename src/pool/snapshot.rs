//! Who holds a pool's memory.

use super::Core;
use crate::heap::Block;
use crate::sync::Arc;
use crate::{MemoryPlacement, MemoryStats, MemoryUsage};
use std::collections::BTreeMap;
use std::fmt;

/// One block in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveBlock {
    /// Where it starts.
    pub address: usize,
    /// Its size after rounding.
    pub size: usize,
    /// Where it lives.
    pub placement: MemoryPlacement,
    /// What it is for.
    pub usage: MemoryUsage,
    /// The tag of the allocator that made it.
    pub tag: Option<Arc<str>>,
}

/// A pool's counters and live blocks. It prints as a table.
#[derive(Clone, Debug)]
pub struct Snapshot {
    stats: [MemoryStats; 4],
    blocks: Vec<LiveBlock>,
}

impl LiveBlock {
    pub(super) fn new(core: &Core, placement: MemoryPlacement, block: &Block) -> Self {
        let tag =
            block.label.tag.checked_sub(1).map(|tag| core.tags.lock()[usize::from(tag)].clone());
        let usage = MemoryUsage::ALL[usize::from(block.label.usage)];
        Self { address: block.start.0, size: block.size, placement, usage, tag }
    }
}

impl Snapshot {
    pub(super) fn take(core: &Core) -> Self {
        let mut blocks = Vec::new();
        for placement in MemoryPlacement::ALL {
            let live = core.arena(placement).live_blocks();
            blocks.extend(live.iter().map(|block| LiveBlock::new(core, placement, block)));
        }
        blocks.sort_by_key(|block| (std::cmp::Reverse(block.size), block.address));
        Self { stats: core.arenas.each_ref().map(|arena| arena.stats()), blocks }
    }

    /// One placement's counters.
    pub fn stats(&self, placement: MemoryPlacement) -> MemoryStats {
        self.stats[placement.index()]
    }

    /// Every live block, largest first.
    pub fn blocks(&self) -> &[LiveBlock] {
        &self.blocks
    }

    /// Live bytes of one placement, by tag. Untagged blocks are left out.
    pub fn bytes_by_tag(&self, placement: MemoryPlacement) -> BTreeMap<&str, usize> {
        let mut totals = BTreeMap::new();
        for block in self.blocks.iter().filter(|block| block.placement == placement) {
            if let Some(tag) = &block.tag {
                *totals.entry(&**tag).or_default() += block.size;
            }
        }
        totals
    }
}

struct Bytes(usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
        let (value, decimals) =
            (self.0 as f64 / 1024_f64.powi(power as i32), usize::from(power > 0));
        f.pad(&format!("{value:.decimals$} {unit}"))
    }
}

impl fmt::Display for LiveBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (placement, usage) = (format!("{:?}", self.placement), format!("{:?}", self.usage));
        let (size, tag) = (Bytes(self.size), self.tag.as_deref().unwrap_or("-"));
        write!(f, "{placement:<10} {size:>10}  {:#014x}  {usage:<9}  {tag}", self.address)
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LISTED: usize = 20;
        write!(f, "{:<10}", "placement")?;
        let columns = ["reserved", "live", "pending", "cached", "graph-held", "free", "limit"];
        columns.iter().try_for_each(|column| write!(f, " {column:>10}"))?;
        for (placement, s) in MemoryPlacement::ALL.iter().zip(&self.stats) {
            if s.peak_reserved_bytes > 0 {
                write!(f, "\n{:<10}", format!("{placement:?}"))?;
                let live = [s.reserved_bytes, s.live_bytes, s.pending_bytes, s.cached_bytes];
                let row = live.into_iter().chain([s.graph_held_bytes, s.free_bytes, s.limit_bytes]);
                row.map(Bytes).try_for_each(|bytes| write!(f, " {bytes:>10}"))?;
            }
        }
        if self.blocks.iter().any(|block| block.tag.is_some()) {
            write!(f, "\n\n{:<10} {:>10}  tag", "placement", "live")?;
        }
        for placement in MemoryPlacement::ALL {
            for (tag, bytes) in self.bytes_by_tag(placement) {
                write!(f, "\n{:<10} {:>10}  {tag}", format!("{placement:?}"), Bytes(bytes))?;
            }
        }
        if !self.blocks.is_empty() {
            write!(
                f,
                "\n\n{:<10} {:>10}  {:<14}  {:<9}  tag",
                "placement", "block", "address", "usage"
            )?;
        }
        self.blocks.iter().take(LISTED).try_for_each(|block| write!(f, "\n{block}"))?;
        if self.blocks.len() > LISTED {
            write!(f, "\n... and {} more, none larger", self.blocks.len() - LISTED)?;
        }
        Ok(())
    }
}
