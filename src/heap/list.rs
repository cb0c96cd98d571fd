//! Freed blocks, linked through their own records, so that a free never needs memory.

/// Records that a [`List`] can link. No record is number 0.
pub trait Links {
    /// A record's link, and the size of its block.
    fn follow(&mut self, id: u32) -> (u32, usize);
}

#[derive(Debug, Default)]
pub struct List {
    first: u32,
    bytes: usize,
}

impl List {
    pub fn is_empty(&self) -> bool {
        self.first == 0
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn push(&mut self, id: u32, size: usize, link: &mut u32) {
        self.bytes += size;
        *link = std::mem::replace(&mut self.first, id);
    }

    #[inline(always)]
    pub fn pop(&mut self, links: &mut impl Links) -> Option<u32> {
        let id = self.first;
        if id == 0 {
            return None;
        }
        let (next, size) = links.follow(id);
        (self.first, self.bytes) = (next, self.bytes - size);
        Some(id)
    }

    /// Recounts the bytes from the records.
    pub fn check(&self, links: &mut impl Links) {
        let (mut id, mut bytes) = (self.first, 0);
        while id != 0 {
            let (next, size) = links.follow(id);
            (id, bytes) = (next, bytes + size);
        }
        assert_eq!(bytes, self.bytes, "a list knows its bytes");
    }
}
