//! Allocation traces, read from RMM's log format.

mod cells;
mod flaws;
mod read;

pub use flaws::{Flaw, Flaws};

use anyhow::{Context, Result, anyhow, ensure};
use std::alloc::Layout;
use std::collections::HashMap;

/// The alignment that every peer is asked for.
pub const ALIGN: usize = 256;

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";

/// One allocation or free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    /// False for a free.
    pub allocates: bool,
    /// Where the block's address is kept while it is live.
    pub slot: u32,
    /// Counted from 0.
    pub stream: u32,
    /// The block's size and alignment.
    pub layout: Layout,
}

/// A sequence of operations that leaves nothing live.
#[derive(Debug, Default)]
pub struct Trace {
    /// For the result's row.
    pub name: String,
    /// In order.
    pub ops: Vec<Op>,
    /// The most blocks live at once.
    pub slots: usize,
    /// How many streams it uses.
    pub streams: usize,
    /// The most requested bytes live at once.
    pub peak: usize,
    /// Where it departs from the log that it was read from.
    pub flaws: Flaws,
}

/// Builds a [`Trace`] from blocks and streams that are named by any numbers.
#[derive(Default)]
pub struct Recorder {
    trace: Trace,
    live: HashMap<u64, Op>,
    streams: HashMap<u64, u32>,
    spare_slots: Vec<u32>,
    bytes: usize,
}

impl Recorder {
    fn stream(&mut self, name: u64) -> u32 {
        let next = self.streams.len() as u32;
        *self.streams.entry(name).or_insert(next)
    }

    /// Adds a free of a live block on the stream that allocated it.
    fn free_in_place(&mut self, block: u64) {
        if let Some(op) = self.live.remove(&block) {
            self.push_free(op);
        }
    }

    fn push_free(&mut self, op: Op) {
        self.spare_slots.push(op.slot);
        self.bytes -= op.layout.size();
        self.trace.ops.push(Op { allocates: false, ..op });
    }

    fn size_of(&self, block: u64) -> Option<usize> {
        self.live.get(&block).map(|op| op.layout.size())
    }

    /// Adds an allocation.
    pub fn allocate(&mut self, block: u64, size: usize, stream: u64) -> Result<()> {
        let layout = Layout::from_size_align(size, ALIGN)
            .map_err(|_| anyhow!("size {size} is too large"))?;
        let slot = self.spare_slots.pop().unwrap_or(self.live.len() as u32);
        let op = Op { allocates: true, slot, stream: self.stream(stream), layout };
        ensure!(self.live.insert(block, op).is_none(), "{block:#x} is allocated while it is live");
        self.bytes = self.bytes.checked_add(size).context("the live bytes overflow")?;
        self.trace.peak = self.trace.peak.max(self.bytes);
        self.trace.slots = self.trace.slots.max(self.live.len());
        self.trace.ops.push(op);
        Ok(())
    }

    /// Adds a free.
    pub fn free(&mut self, block: u64, stream: u64) -> Result<()> {
        let op = self
            .live
            .remove(&block)
            .with_context(|| format!("{block:#x} is freed but not live"))?;
        let stream = self.stream(stream);
        self.push_free(Op { stream, ..op });
        Ok(())
    }

    /// Frees what is still live.
    pub fn finish(mut self, name: &str) -> Trace {
        let mut live: Vec<_> = self.live.into_iter().collect();
        live.sort_by_key(|&(block, _)| block);
        self.trace.ops.extend(live.into_iter().map(|(_, op)| Op { allocates: false, ..op }));
        Trace { name: name.into(), streams: self.streams.len(), ..self.trace }
    }
}

impl Trace {
    /// The trace in RMM's columns.
    pub fn to_csv(&self) -> String {
        let row = |op: &Op| {
            let action = if op.allocates { "allocate" } else { "free" };
            let (block, size) = ((op.slot as usize + 1) * ALIGN, op.layout.size());
            format!("1,00:00:00.000000,{action},{block:#x},{size},{:#x}\n", op.stream)
        };
        let header = format!("{HEADER}\n");
        std::iter::once(header).chain(self.ops.iter().map(row)).collect()
    }
}
