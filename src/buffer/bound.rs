//! One value that makes every kind of buffer.

use super::device::storage::Storage;
use super::map::{self, GpuHashBuilder, GpuHashMap, GpuHashSet, LentMap, PinnedTable, Uploaded};
use super::{DeviceAdaptor, DeviceArray, DeviceBuffer, HostBuffer};
use super::{PinnedAdaptor, PinnedVec, Transfer, TransferError};
use crate::{DeviceAllocator, MemoryPool, PinnedAllocator, Result, Stream};
use bytemuck::Pod;

/// A pool bound to a stream. It makes pinned and device buffers there, and is cheap to clone.
///
/// ```
/// use streamalloc::MemoryPool;
///
/// # let simulator = streamalloc::sim::Simulator::new();
/// # let pool = MemoryPool::builder().simulator(&simulator).build()?;
/// let gpu = pool.bind(&pool.create_stream()?);
/// let mut batch = gpu.vec(3)?;
/// batch.extend([1, 2, 3_u32]);
/// let on_device = gpu.upload(batch)?;
/// assert_eq!(gpu.download(&on_device)?.wait()?, [1, 2, 3]);
/// # Ok::<(), streamalloc::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BoundPool {
    pinned: PinnedAdaptor,
    device: DeviceAdaptor,
}

impl MemoryPool {
    /// Binds the pool's pinned and device allocators to `stream`.
    #[must_use]
    pub fn bind(&self, stream: &Stream) -> BoundPool {
        BoundPool::new(self.pinned(), self.device(), stream)
    }
}

impl BoundPool {
    /// As [`MemoryPool::bind`], with allocators that have a tag or wait at the limit.
    #[must_use]
    pub fn new(pinned: PinnedAllocator, device: DeviceAllocator, stream: &Stream) -> Self {
        let pinned = PinnedAdaptor::new(pinned, stream.clone());
        Self { pinned, device: DeviceAdaptor::new(device, stream.clone()) }
    }

    /// Its stream.
    pub fn stream(&self) -> &Stream {
        self.device.stream()
    }

    /// The allocator for a `new_in` of any container.
    #[must_use]
    pub fn pinned(&self) -> PinnedAdaptor {
        self.pinned.clone()
    }

    /// The allocator for the `_in` constructors of [`DeviceBuffer`].
    #[must_use]
    pub fn device(&self) -> DeviceAdaptor {
        self.device.clone()
    }

    /// An empty pinned vector with room for `capacity` elements.
    ///
    /// # Errors
    /// As [`PinnedVec::try_reserve`].
    pub fn vec<T>(&self, capacity: usize) -> Result<PinnedVec<T>> {
        PinnedVec::try_with_capacity_in(capacity, self.pinned())
    }

    /// A device buffer of `len` elements whose bytes are all zero.
    ///
    /// # Errors
    /// As [`DeviceBuffer::zeroed_in`].
    pub fn zeroed<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::zeroed_in(len, self.device())
    }

    /// As [`vec`](Self::vec), for a task. At the limit it waits for room, in turn with every other
    /// waiter, for as long as that takes. It never blocks the executor, even to grow the pool.
    ///
    /// Dropping the future gives up its place, and loses nothing.
    ///
    /// # Errors
    /// As `vec`. It is out of memory only if no free could ever make room.
    pub async fn vec_when_room<T>(&self, capacity: usize) -> Result<PinnedVec<T>> {
        PinnedVec::with_capacity_in_turn(capacity, self.pinned()).await
    }

    /// As [`zeroed`](Self::zeroed), and waits as [`vec_when_room`](Self::vec_when_room) does.
    ///
    /// # Errors
    /// As those two.
    pub async fn zeroed_when_room<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::zeroed_in_turn(len, self.device()).await
    }

    /// A device copy of `host`, usable on the stream at once. `host` is freed behind the copy.
    ///
    /// # Errors
    /// As [`DeviceBuffer::from_pinned_in`]. The error holds `host`.
    pub fn upload<T: Pod, B: HostBuffer<T>>(
        &self,
        host: B,
    ) -> Result<DeviceBuffer<T>, TransferError<B>> {
        DeviceBuffer::from_pinned_in(host, self.device()).map(|(buffer, _)| buffer)
    }

    /// Downloads all of `source` into a new vector, on the source's stream.
    ///
    /// # Errors
    /// As [`DeviceArray::to_pinned_in`].
    pub fn download<T: Pod>(&self, source: &DeviceArray<T, impl Storage>) -> Result<Transfer<T>> {
        source.to_pinned_in(self.pinned())
    }

    /// An empty hashbrown map that kernels can use, with a random seed.
    #[must_use]
    pub fn map<K, V>(&self) -> GpuHashMap<K, V> {
        GpuHashMap::with_hasher_in(GpuHashBuilder::default(), self.pinned())
    }

    /// As [`map`](Self::map), for a set.
    #[must_use]
    pub fn set<K>(&self) -> GpuHashSet<K> {
        GpuHashSet::with_hasher_in(GpuHashBuilder::default(), self.pinned())
    }

    /// Copies a map or a set to the device as it is, in one copy. Drop the transfer, or wait on it to
    /// get the map back.
    ///
    /// # Errors
    /// As [`lend_map`](Self::lend_map) and [`upload`](Self::upload). The error holds the map.
    pub fn upload_map<M: PinnedTable>(&self, map: M) -> Result<Uploaded<M>, TransferError<M>> {
        map::upload(map, self.device())
    }

    /// Lends a map or a set to the stream's kernels, which read it where it lies.
    ///
    /// # Errors
    /// As [`PinnedVec::lend`], or [`Error::InvalidArgument`](crate::Error::InvalidArgument) if its keys
    /// do not hash as [`MapKey`](crate::MapKey) demands or its layout is unknown. The error holds the map.
    pub fn lend_map<M: PinnedTable>(&self, map: M) -> Result<LentMap<M>, TransferError<M>> {
        map::lend(map, self.stream())
    }
}
