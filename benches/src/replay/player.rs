//! Plays a trace's operations on an allocator.

use crate::trace::{Op, Trace};
use std::ptr::NonNull;
use streamalloc::{Result, Stream, StreamOrderedAllocator};

/// One thread's copy of a trace.
pub struct Player<'a, A> {
    allocator: &'a A,
    trace: &'a Trace,
    streams: &'a [Stream],
    blocks: Vec<NonNull<u8>>,
}

impl<'a, A: StreamOrderedAllocator> Player<'a, A> {
    /// `streams` are those that the trace's operations name.
    pub fn new(allocator: &'a A, trace: &'a Trace, streams: &'a [Stream]) -> Self {
        Self { allocator, trace, streams, blocks: vec![NonNull::dangling(); trace.slots] }
    }

    /// Does the trace's next operation.
    #[inline(always)]
    pub fn step(&mut self, op: &Op) -> Result<()> {
        let (stream, block) =
            (&self.streams[op.stream as usize], &mut self.blocks[op.slot as usize]);
        if op.allocates {
            *block = self.allocator.allocate(op.layout, stream)?;
            return Ok(());
        }
        // SAFETY: a trace frees each block once, and no work ever uses the blocks.
        unsafe { self.allocator.deallocate(*block, op.layout, stream) }
    }

    /// Does the trace's next operations.
    pub fn steps(&mut self, ops: &[Op]) -> Result<()> {
        ops.iter().try_for_each(|op| self.step(op))
    }

    /// Does the whole trace.
    pub fn play(&mut self) -> Result<()> {
        self.steps(&self.trace.ops)
    }
}
