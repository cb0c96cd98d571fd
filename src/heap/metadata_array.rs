//! A flat array of records with a free list. Its buffers come from a [`MetadataReserve`].
//!
//! A small array doubles on the process heap. One that reaches a huge page moves to a mapping that
//! it is unlikely to outgrow, and touches that as it fills, so growth seldom copies more than 1 MiB.

use super::metadata_reserve::{Buffer, Deficit, MetadataReserve};
use crate::driver::{GRANULE, MetadataHeap};

/// The records that a listing reads under one hold of a lock.
pub const PART: usize = 128;
/// The minimum capacity, and the records that are initialized or scanned at a time.
const BATCH: usize = 32;
/// The most address space that an array takes before it needs it.
const MAX_MAPPING_BYTES: usize = 256 << 20;

/// The default value is vacant.
pub trait Record: Clone + Default + 'static {
    /// The most records that their ids can name.
    const MAX_COUNT: usize;

    fn is_vacant(&self) -> bool;

    /// Where a vacant record keeps the id of the next.
    fn next_vacant(&mut self) -> &mut u32;
}

type Records<T> = allocator_api2::vec::Vec<T, MetadataHeap>;

impl<T: Record> Buffer for Records<T> {
    fn allocate(capacity: usize, limit: usize) -> Option<Self> {
        (capacity <= T::MAX_COUNT).then_some(())?;
        // No array needs more than a quarter of the bytes that it describes.
        let mapping_capacity = (limit / 4).min(MAX_MAPPING_BYTES) / size_of::<T>();
        let is_mapped = capacity * size_of::<T>() >= GRANULE;
        let mut records = Self::new_in(MetadataHeap);
        let has_mapping =
            is_mapped && records.try_reserve_exact(mapping_capacity.max(capacity)).is_ok();
        (has_mapping || records.try_reserve_exact(capacity).is_ok()).then_some(records)
    }
}

/// Record 0 is never handed out. It takes stray writes, which spares list updates a branch.
pub struct MetadataArray<T> {
    /// Its spare capacity is vacant, and has not been touched.
    records: Records<T>,
    first_vacant: u32,
    vacant_count: usize,
    /// Every vacant record below this index is on the free list.
    scan_index: usize,
}

impl<T: Record> MetadataArray<T> {
    pub fn new() -> Self {
        let records = Records::new_in(MetadataHeap);
        Self { records, first_vacant: 0, vacant_count: 0, scan_index: 0 }
    }

    #[inline(always)]
    pub fn vacant_count(&self) -> usize {
        self.vacant_count
    }

    /// The records in use.
    pub fn len(&self) -> usize {
        (self.records.capacity() - self.vacant_count).saturating_sub(1)
    }

    /// Its memory, without the untouched pages of a mapping.
    pub fn resident_bytes(&self) -> usize {
        let touched_bytes = (self.records.len() * size_of::<T>()).max(1).next_multiple_of(GRANULE);
        touched_bytes.min(self.records.capacity() * size_of::<T>())
    }

    /// Every record by id, vacant ones included. A stale id may lie past the end.
    #[inline(always)]
    pub fn records(&self) -> &[T] {
        &self.records
    }

    #[inline(always)]
    pub fn records_mut(&mut self) -> &mut [T] {
        &mut self.records
    }

    /// Takes a vacant record, for the caller to fill. There must be one.
    #[inline(always)]
    pub fn add(&mut self) -> u32 {
        self.vacant_count -= 1;
        while self.first_vacant == 0 {
            self.scan_batch();
        }
        let id = self.first_vacant;
        self.first_vacant = *self[id].next_vacant();
        id
    }

    /// Returns the record, for the caller to mark as vacant.
    #[inline(always)]
    pub fn remove(&mut self, id: u32) -> &mut T {
        self.vacant_count += 1;
        let record = &mut self.records[id as usize];
        *record.next_vacant() = std::mem::replace(&mut self.first_vacant, id);
        record
    }

    /// Lists the next batch's vacant records. The free list is empty, so none is listed twice.
    #[cold]
    fn scan_batch(&mut self) {
        let batch = self.scan_index.max(1)..(self.scan_index + BATCH).min(self.records.capacity());
        assert!(!batch.is_empty(), "no vacant record was reserved");
        self.scan_index = batch.end;
        self.records.resize(batch.end.max(self.records.len()), T::default());
        for id in batch.rev().map(|index| index as u32) {
            if self[id].is_vacant() {
                *self[id].next_vacant() = std::mem::replace(&mut self.first_vacant, id);
            }
        }
    }

    /// Ensures that `count` records are vacant.
    pub fn reserve(&mut self, count: usize, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        if self.vacant_count >= count {
            return Ok(());
        }
        self.reallocate((self.len() + count + 1).next_power_of_two().max(BATCH), reserve)
    }

    /// Releases all of an empty array, or the vacant end of a mapping that is mostly vacant.
    pub fn shrink(&mut self, reserve: &mut MetadataReserve) -> Result<(), Deficit> {
        let (resident_bytes, used_bytes) = (self.resident_bytes(), self.len() * size_of::<T>());
        let is_sparse = resident_bytes >= GRANULE && used_bytes <= resident_bytes / 4;
        if resident_bytes == 0 || !(used_bytes == 0 || is_sparse) {
            return Ok(());
        }
        // New records then take the lowest ids, so that the end empties.
        (self.first_vacant, self.scan_index) = (0, 0);
        let find_last = || self.records.iter().rposition(|record| !record.is_vacant());
        let last = (used_bytes > 0).then(find_last).flatten();
        let capacity = last.map_or(0, |index| (index + 1).next_power_of_two());
        if capacity * size_of::<T>() > resident_bytes / 4 {
            return Ok(());
        }
        self.reallocate(capacity, reserve)
    }

    /// Moves the first `capacity` records to a new buffer. No later one may be in use or listed.
    fn reallocate(
        &mut self,
        capacity: usize,
        reserve: &mut MetadataReserve,
    ) -> Result<(), Deficit> {
        let (buffer, len) = (reserve.take_buffer::<Records<T>>(capacity)?, self.len());
        buffer.extend_from_slice(&self.records[..capacity.min(self.records.len())]);
        std::mem::swap(&mut self.records, buffer);
        self.vacant_count = self.records.capacity().saturating_sub(len + 1);
        Ok(())
    }
}

impl<T, Id: Into<u32>> std::ops::Index<Id> for MetadataArray<T> {
    type Output = T;
    #[inline(always)]
    fn index(&self, id: Id) -> &T {
        &self.records[id.into() as usize]
    }
}

impl<T, Id: Into<u32>> std::ops::IndexMut<Id> for MetadataArray<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.records[id.into() as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A link, a value that is 0 while the record is vacant, and padding.
    type TestRecord = [u32; 32];

    impl Record for TestRecord {
        const MAX_COUNT: usize = 1 << 20;
        fn is_vacant(&self) -> bool {
            self[1] == 0
        }
        fn next_vacant(&mut self) -> &mut u32 {
            &mut self[0]
        }
    }

    fn retry(mut operation: impl FnMut(&mut MetadataReserve) -> Result<(), Deficit>) {
        if let Err(deficit) = operation(&mut MetadataReserve::default()) {
            assert!(operation(&mut MetadataReserve::allocate(deficit, 16 << 20).unwrap()).is_ok());
        }
    }

    #[test]
    fn records_keep_their_values_while_the_array_grows_and_shrinks() {
        let (mut array, mut ids) = (MetadataArray::<TestRecord>::new(), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for count in [20_000, 3000, 4000, 0, 70_000, 100, 200, 0] {
            while ids.len() < count {
                retry(|reserve| array.reserve(1, reserve));
                let id = array.add();
                array[id][1] = !id;
                ids.push(id);
            }
            // The oldest 100 records survive longest, so that the end of the array empties.
            while ids.len() > count {
                let first = if ids.len() > 100 { 100 } else { 0 };
                array.remove(ids.swap_remove(random.usize(first..ids.len())))[1] = 0;
            }
            retry(|reserve| array.shrink(reserve));
            assert!(ids.iter().all(|&id| id != 0 && array[id][1] == !id));
            assert_eq!(array.records().iter().filter(|it| !it.is_vacant()).count(), count);
            assert_eq!(array.len(), count);
            assert!(count > 200 || array.resident_bytes() <= 2 * count * size_of::<TestRecord>());
        }
    }
}
