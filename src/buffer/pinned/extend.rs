//! Filling a pinned vector from an iterator.

use super::{PinnedAdaptor, PinnedVec};
use crate::Result;
use allocator_api2::vec::Vec;
use std::convert::Infallible;
use std::slice;

impl<T> PinnedVec<T> {
    /// Appends an iterator's elements.
    ///
    /// # Errors
    /// As [`try_reserve`](Self::try_reserve), but the elements already appended stay.
    pub fn try_extend(&mut self, values: impl IntoIterator<Item = T>) -> Result<()> {
        self.extend_with(values.into_iter(), Self::try_reserve)
    }

    #[inline]
    fn extend_with<E>(
        &mut self,
        mut values: impl Iterator<Item = T>,
        reserve: impl Fn(&mut Self, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let promised = values.size_hint().0;
        reserve(self, promised)?;
        // Given the iterator's own count, the compiler can often drop the loop's check.
        // SAFETY: that much was just reserved.
        let mut extra = unsafe { self.fill_to(self.len() + promised, &mut values) };
        while let Some(value) = extra {
            reserve(self, values.size_hint().0.saturating_add(1))?;
            self.0.push(value);
            // SAFETY: the limit is the capacity.
            extra = unsafe { self.fill_to(self.capacity(), &mut values) };
        }
        Ok(())
    }

    /// Appends until the length is `limit`, and returns the next element.
    ///
    /// The iterator drives the loop, so that each part of a chain is a plain loop that vectorises.
    /// Equivalent forms, such as `take` or a countdown, leave some iterators ten times slower: time
    /// any change with the `transfers` benchmark.
    ///
    /// # Safety
    /// `limit` is at most the capacity.
    #[inline(always)]
    unsafe fn fill_to(&mut self, limit: usize, values: &mut impl Iterator<Item = T>) -> Option<T> {
        /// Keeps what was written, even if the iterator panics.
        struct Filled<'a, T>(&'a mut Vec<T, PinnedAdaptor>, usize);

        impl<T> Drop for Filled<'_, T> {
            #[inline]
            fn drop(&mut self) {
                // SAFETY: that many elements are initialised.
                unsafe { self.0.set_len(self.1) };
            }
        }

        let (start, len) = (self.0.as_mut_ptr(), self.len());
        let mut filled = Filled(&mut self.0, len);
        values.find_map(|value| {
            if filled.1 >= limit {
                return Some(value);
            }
            // SAFETY: the index is in the spare capacity.
            unsafe { start.add(filled.1).write(value) };
            filled.1 += 1;
            None
        })
    }
}

impl<T> Extend<T> for PinnedVec<T> {
    #[inline]
    fn extend<I: IntoIterator<Item = T>>(&mut self, values: I) {
        let Ok(()) = self.extend_with::<Infallible>(values.into_iter(), |vec, additional| {
            vec.reserve_or_abort(additional);
            Ok(())
        });
    }
}

impl<'a, T: Copy> Extend<&'a T> for PinnedVec<T> {
    #[inline]
    fn extend<I: IntoIterator<Item = &'a T>>(&mut self, values: I) {
        let values = values.into_iter();
        // Copying a slice whole is twice as fast as the vectorised loop.
        if typeid::of::<I::IntoIter>() == typeid::of::<slice::Iter<'a, T>>() {
            // SAFETY: the types are one but for lifetimes, and the item type fixes those.
            let values = unsafe { &*(&raw const values).cast::<slice::Iter<'a, T>>() };
            return self.extend_from_slice(values.as_slice());
        }
        self.extend(values.copied());
    }
}
