//! The expected contents of buffers, and the effects that operations have on them.
//!
//! One worker owns each buffer, and the crate orders all uses of a buffer. Applying effects in that
//! worker's program order therefore gives the expected values under any schedule.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

struct Block {
    values: Vec<u32>,
    was_captured: bool,
}

/// The values that a buffer holds once its queued work has run. Clones and slices alias, so a
/// graph's effects still reach a buffer that has since been split or dropped.
#[derive(Clone)]
pub struct Shadow {
    block: Arc<Mutex<Block>>,
    range: Range<usize>,
}

impl Shadow {
    pub fn new(values: Vec<u32>) -> Self {
        let range = 0..values.len();
        Self { block: Arc::new(Mutex::new(Block { values, was_captured: false })), range }
    }

    pub fn zeroed(len: usize) -> Self {
        Self::new(vec![0; len])
    }

    fn lock_block(&self) -> MutexGuard<'_, Block> {
        self.block.lock().unwrap()
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn to_vec(&self) -> Vec<u32> {
        self.with_values(|values| values.to_vec())
    }

    pub fn with_values<R>(&self, action: impl FnOnce(&mut [u32]) -> R) -> R {
        action(&mut self.lock_block().values[self.range.clone()])
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        let range = self.range.start + range.start..self.range.start + range.end;
        Self { block: self.block.clone(), range }
    }

    pub fn split_off(&mut self, index: usize) -> Self {
        let tail = self.slice(index..self.len());
        self.range.end = tail.range.start;
        tail
    }

    /// Appends zeroes up to `len`, after the buffer's length or capacity has grown. A part that
    /// does not end its block has been relocated, and gets a new block.
    pub fn grow_to(&mut self, len: usize) {
        if self.range.end < self.lock_block().values.len() {
            *self = Self::new(self.to_vec());
        }
        self.range.end = self.range.start + len;
        self.lock_block().values.resize(self.range.end, 0);
    }

    pub fn mark_captured(&self) {
        self.lock_block().was_captured = true;
    }

    /// Whether a graph may hold the block, which prevents its relocation.
    pub fn was_captured(&self) -> bool {
        self.lock_block().was_captured
    }

    #[track_caller]
    pub fn assert_matches(&self, actual: &[u32]) {
        let expected = self.to_vec();
        assert_eq!(actual.len(), expected.len(), "wrong length");
        if actual != expected {
            let index = actual.iter().zip(&expected).take_while(|(a, b)| a == b).count();
            let (len, actual, expected) = (actual.len(), actual[index], expected[index]);
            panic!("element {index} of {len} is {actual:#x}, expected {expected:#x}");
        }
    }
}

/// Applied once for queued work, and at each launch for captured work.
pub enum Effect {
    Copy { target: Shadow, source: Shadow },
    Zero(Shadow),
    Increment(Shadow),
}

impl Effect {
    pub fn apply(&self) {
        match self {
            Self::Copy { target, source } => {
                let source = source.to_vec();
                target.with_values(|values| values.copy_from_slice(&source));
            }
            Self::Zero(target) => target.with_values(|values| values.fill(0)),
            Self::Increment(target) => target.with_values(|values| {
                values.iter_mut().for_each(|value| *value = value.wrapping_add(1));
            }),
        }
    }
}
