//! Runs of elements, by address.

use crate::{Error, Result};
use std::ops::{Bound, RangeBounds};

/// An address, and a number of elements.
#[derive(Clone, Copy)]
pub struct Span {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) fn of<T>(elements: &[T]) -> Self {
        Self { start: elements.as_ptr().expose_provenance(), len: elements.len() }
    }

    /// The part at `range`, counted in elements of `T`.
    #[inline]
    pub(crate) fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => {
                Ok(Self { start: self.start + start * size_of::<T>(), len: end - start })
            }
            _ => {
                let [start, end] = [start, end].map(|bound| bound.unwrap_or(usize::MAX));
                Err(Error::OutOfBounds { start, end, len: self.len })
            }
        }
    }

    pub(crate) fn split_at<T>(self, at: usize) -> Result<(Self, Self)> {
        Ok((self.slice::<T>(..at)?, self.slice::<T>(at..)?))
    }

    /// The same bytes, as elements of `U`.
    pub(crate) fn cast<T, U>(self) -> Result<Self> {
        let (size, element_size) = (self.len * size_of::<T>(), size_of::<U>());
        let start = if size == 0 { align_of::<U>() } else { self.start };
        let fits = start.is_multiple_of(align_of::<U>()) && size.is_multiple_of(element_size);
        let len = size.checked_div(element_size).filter(|_| fits);
        Ok(Self { start, len: len.ok_or(Error::BadCast { address: start, size, element_size })? })
    }

    pub(crate) fn check_fits(self, from: Self) -> Result<()> {
        let mismatch = Error::LengthMismatch { from: from.len, to: self.len };
        if self.len == from.len { Ok(()) } else { Err(mismatch) }
    }
}
