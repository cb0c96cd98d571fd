//! Filling a pinned vector from readers and writers.

use super::PinnedVec;
use bytemuck::Pod;
use std::io::{self, ErrorKind, Read, Write};

/// A reader must be given initialised bytes. Zeroing this many at a time keeps them in the cache.
const CHUNK: usize = 64 << 10;

impl<T: Pod> PinnedVec<T> {
    /// Appends exactly `count` elements, read straight into pinned memory in native byte order.
    ///
    /// # Errors
    /// The reader's, [`ErrorKind::UnexpectedEof`] if it ends early, or one that wraps the pool's
    /// [`Error`](crate::Error). Nothing is appended.
    pub fn read_exact_from(&mut self, mut reader: impl Read, count: usize) -> io::Result<()> {
        let len = self.len();
        self.try_reserve(count)?;
        self.extend_zeroed(count);
        if size_of::<T>() == 0 {
            return Ok(());
        }
        let bytes = bytemuck::cast_slice_mut(&mut self[len..]);
        reader.read_exact(bytes).inspect_err(|_| self.truncate(len))
    }
}

impl PinnedVec<u8> {
    /// Appends all that `reader` has, and returns how many bytes that was.
    ///
    /// # Errors
    /// The reader's, or one that wraps the pool's [`Error`](crate::Error). What was read stays.
    pub fn read_to_end_from(&mut self, mut reader: impl Read) -> io::Result<usize> {
        let start = self.len();
        let mut filled = start;
        let result = loop {
            match self.read_some(&mut reader, filled) {
                Ok(0) => break Ok(filled - start),
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => break Err(error),
            }
        };
        self.truncate(filled);
        result
    }

    /// Reads to the position `filled`. The elements from there on are scratch space.
    fn read_some(&mut self, reader: &mut impl Read, filled: usize) -> io::Result<usize> {
        if filled == self.capacity() {
            // A vector that was sized exactly must not double just to find the end.
            let mut probe = [0; 32];
            let count = reader.read(&mut probe)?;
            return self.write(&probe[..count]);
        }
        if filled == self.len() {
            self.extend_zeroed(CHUNK.min(self.capacity() - filled));
        }
        reader.read(&mut self[filled..])
    }
}

/// Appends. A failure to grow is an error that wraps the pool's [`Error`](crate::Error).
impl Write for PinnedVec<u8> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        Ok(self.try_extend_from_slice(bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
