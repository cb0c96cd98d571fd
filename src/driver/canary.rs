//! Painted bytes that nobody should write, for debug mode.

use std::ptr;

const PAINT: u8 = 0xDB;

pub struct Canary {
    start: usize,
    size: usize,
}

impl Canary {
    /// # Safety
    /// The range is CPU-visible pool memory that no caller owns, for as long as the canary exists.
    pub unsafe fn paint(start: usize, size: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(start).write_bytes(PAINT, size) };
        Self { start, size }
    }

    /// The address of the first byte that was overwritten.
    pub fn damage(&self) -> Option<usize> {
        // SAFETY: the range is still the pool's, and `paint` initialised it.
        let bytes = unsafe {
            std::slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(self.start), self.size)
        };
        // Comparing the range with itself, shifted by one, runs at the speed of `memcmp`.
        if bytes.first() == Some(&PAINT) && bytes[1..] == bytes[..self.size - 1] {
            return None;
        }
        bytes.iter().position(|&byte| byte != PAINT).map(|offset| self.start + offset)
    }

    pub fn start(&self) -> usize {
        self.start
    }
}
