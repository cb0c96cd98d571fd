//! A table that only grows, and that is read without locks or writes.

use crate::sync::{OnceLock, tiny_in_models};

/// Entries that are there from the start. Each later block is as long as all before it.
const FIRST: usize = tiny_in_models(32, 4);

pub struct Table<T> {
    first: [T; FIRST],
    blocks: [OnceLock<Box<[T]>>; 32],
}

fn locate(slot: usize) -> (usize, usize) {
    let power = slot.ilog2();
    ((power - FIRST.ilog2()) as usize % 32, slot - (1 << power))
}

impl<T: Default> Table<T> {
    pub fn new() -> Self {
        Self {
            first: std::array::from_fn(|_| T::default()),
            blocks: [const { OnceLock::new() }; 32],
        }
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&T> {
        if slot < FIRST {
            return Some(&self.first[slot]);
        }
        let (block, offset) = locate(slot);
        self.blocks[block].get()?.get(offset)
    }

    pub fn get_or_default(&self, slot: usize) -> &T {
        self.first.get(slot).unwrap_or_else(|| {
            let (block, offset) = locate(slot);
            let entries = || (0..FIRST << block).map(|_| T::default()).collect();
            &self.blocks[block].get_or_init(entries)[offset]
        })
    }
}
