//! Reads choices out of arbitrary bytes.

pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// 0 once the bytes run out.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// A position in a list, unless it is empty.
    pub fn position<T>(&mut self, list: &[T]) -> Option<usize> {
        (!list.is_empty()).then(|| self.below(list.len()))
    }

    /// From 1 byte to 4 MiB, often on or beside a boundary.
    pub fn size(&mut self) -> usize {
        let unit = 1 << self.pick(&[0, 4, 8, 8, 10, 12, 14, 16]);
        ((1 + self.below(64)) * unit + self.pick(&[1, 1, 0, 2]) - 1).max(1)
    }

    pub fn alignment(&mut self) -> usize {
        if self.one_in(6) { 1 << self.below(23) } else { 1 }
    }
}
