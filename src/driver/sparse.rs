//! An array of zeroes as long as the address space has pages, of which only the used parts exist.

use super::pages;
use crate::sync::Mutex;
use crate::sync::Ordering::{Acquire, Release};
use crate::sync::plain::{AtomicPtr, AtomicU64};
use std::ops::Range;

/// Entries in a window, and windows in the array: enough for 48-bit addresses.
const WINDOW: usize = 1 << 18;
const WINDOWS: usize = 1 << 18;

pub struct SparseArray {
    /// A pointer to each window, or null. Itself null until the first is prepared.
    root: AtomicPtr<AtomicPtr<AtomicU64>>,
    /// What the root and the windows lie in.
    mappings: Mutex<Vec<Zeroed>>,
}

struct Zeroed {
    start: usize,
    size: usize,
}

impl Zeroed {
    fn new(size: usize) -> Option<Self> {
        Some(Self { start: pages::allocate_zeroed(size)?, size })
    }

    fn start<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Zeroed {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and nothing borrows them.
        unsafe { pages::free_zeroed(self.start, self.size) };
    }
}

impl SparseArray {
    pub fn new() -> Self {
        Self { root: AtomicPtr::default(), mappings: Mutex::default() }
    }

    #[inline(always)]
    fn pointer(&self, window: usize) -> Option<&AtomicPtr<AtomicU64>> {
        let root = self.root.load(Acquire);
        // SAFETY: the root has this many pointers, for which zeroes are valid.
        (!root.is_null() && window < WINDOWS).then(|| unsafe { &*root.add(window) })
    }

    /// None unless the entry has been prepared.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&AtomicU64> {
        let window = self.pointer(index / WINDOW)?.load(Acquire);
        // SAFETY: a window has this many entries, and lives as long as the array.
        (!window.is_null()).then(|| unsafe { &*window.add(index % WINDOW) })
    }

    /// Makes entries exist. Returns false if the system has no addresses for them.
    pub fn prepare(&self, entries: Range<usize>) -> bool {
        let mut mappings = self.mappings.lock();
        if mappings.is_empty()
            && let Some(root) = Zeroed::new(WINDOWS * size_of::<usize>())
        {
            self.root.store(root.start(), Release);
            mappings.push(root);
        }
        let prepared = (entries.start / WINDOW..entries.end.div_ceil(WINDOW)).try_for_each(|at| {
            let pointer = self.pointer(at)?;
            if pointer.load(Acquire).is_null() {
                let window = Zeroed::new(WINDOW * size_of::<u64>())?;
                pointer.store(window.start(), Release);
                mappings.push(window);
            }
            Some(())
        });
        prepared.is_some()
    }

    /// Gives back the memory of these entries, which may then read as zero.
    pub fn discard(&self, mut entries: Range<usize>) {
        while !entries.is_empty() {
            let len = entries.len().min(WINDOW - entries.start % WINDOW);
            if let Some(first) = self.get(entries.start) {
                // SAFETY: the entries lie in one window. They are atomic, and any value is valid.
                unsafe { pages::discard(first.as_ptr().addr(), len * size_of::<u64>()) };
            }
            entries.start += len;
        }
    }
}
