//! The standard traits of a vector.

use super::{PinnedAdaptor, PinnedVec};
use allocator_api2::vec::Vec;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

impl<T> Deref for PinnedVec<T> {
    type Target = Vec<T, PinnedAdaptor>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for PinnedVec<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T> AsRef<[T]> for PinnedVec<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for PinnedVec<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> From<Vec<T, PinnedAdaptor>> for PinnedVec<T> {
    fn from(vec: Vec<T, PinnedAdaptor>) -> Self {
        Self(vec)
    }
}

impl<T> From<PinnedVec<T>> for Vec<T, PinnedAdaptor> {
    fn from(vec: PinnedVec<T>) -> Self {
        vec.0
    }
}

impl<T> From<std::vec::Vec<T, PinnedAdaptor>> for PinnedVec<T>
where
    crate::StreamAllocatorAdaptor<T>: crate::alloc::IsDistinct,
    Self: From<Vec<T, PinnedAdaptor>>,
{
    fn from(vec: std::vec::Vec<T, PinnedAdaptor>) -> Self {
        let (start, len, capacity, adaptor) = vec.into_raw_parts_with_allocator();
        // SAFETY: both vectors allocate an array of their capacity.
        Self(unsafe { Vec::from_raw_parts_in(start, len, capacity, adaptor) })
    }
}

impl<T> From<Box<[T], PinnedAdaptor>> for PinnedVec<T> {
    fn from(elements: Box<[T], PinnedAdaptor>) -> Self {
        std::vec::Vec::from(elements).into()
    }
}

impl<T: Clone> Clone for PinnedVec<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self::from_slice_in(self, self.allocator().clone())
    }

    fn clone_from(&mut self, source: &Self) {
        self.clear();
        self.extend_from_slice(source);
    }
}

impl<T> IntoIterator for PinnedVec<T> {
    type Item = T;
    // allocator-api2's `nightly` feature re-exports std's `IntoIter<T, A>`, whose `A` is unstable.
    type IntoIter = <Vec<T, PinnedAdaptor> as IntoIterator>::IntoIter;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, T> IntoIterator for &'a PinnedVec<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T> IntoIterator for &'a mut PinnedVec<T> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

/// Compares with any slice, array or vector.
impl<T: PartialEq, Other: AsRef<[T]> + ?Sized> PartialEq<Other> for PinnedVec<T> {
    fn eq(&self, other: &Other) -> bool {
        self.as_slice() == other.as_ref()
    }
}

impl<T: Eq> Eq for PinnedVec<T> {}

impl<T: Hash> Hash for PinnedVec<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<T: fmt::Debug> fmt::Debug for PinnedVec<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
