//! How many streams have freed into the central heap lately. They share the bytes that may wait
//! unfenced, and one that is alone has no use for fences at all.

/// Frees after which the count starts over.
const WINDOW: u32 = 512;

#[derive(Default)]
pub struct Freers {
    /// Frees left in this window.
    left: u32,
    count: usize,
    /// A bit for each stream's position, wrapping.
    seen: [u64; 4],
    /// The position of the stream that grew the pool first.
    first_to_grow: Option<usize>,
}

impl Freers {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether the stream at `position`, which is growing the pool, seems to be its only user.
    pub fn grows_alone(&mut self, position: usize) -> bool {
        match self.count {
            0 => *self.first_to_grow.get_or_insert(position) == position,
            count => count == 1 && self.has_seen(position),
        }
    }

    #[inline(always)]
    fn has_seen(&self, position: usize) -> bool {
        self.seen[position / 64 % 4] >> (position % 64) & 1 != 0
    }

    /// Notes a free by the stream at `position`. Returns whether the count may have changed.
    #[inline(always)]
    pub fn note(&mut self, position: usize) -> bool {
        self.left = self.left.saturating_sub(1);
        let is_news = !self.has_seen(position) || self.left == 0;
        if is_news {
            self.recount(position);
        }
        is_news
    }

    #[cold]
    fn recount(&mut self, position: usize) {
        let count = |seen: &[u64; 4]| seen.iter().map(|word| word.count_ones() as usize).sum();
        if self.left == 0 {
            (self.count, self.left) = (count(&std::mem::take(&mut self.seen)), WINDOW);
        }
        self.seen[position / 64 % 4] |= 1 << (position % 64);
        self.count = self.count.max(count(&self.seen));
    }
}
