//! Hash maps that kernels look keys up in.

mod hasher;
mod table;

pub use hasher::{GpuHashBuilder, GpuHasher, MapKey};
pub use table::{GpuHashMap, GpuHashSet, PinnedTable};

use super::operand::{AsOperand, KernelInput, KernelOutput, Operand, submit};
use super::{DeviceAdaptor, DeviceBuffer, Lent, Transfer, TransferError};
use crate::driver::kernels::{Kernel, Lookup, MapDescriptor};
use crate::stream::WorkKind;
use crate::{Result, Stream};
use bytemuck::Pod;
use std::fmt;
use std::marker::PhantomData;

/// The text of `streamalloc/hash_map.cuh`, to put in front of a kernel's source for NVRTC.
pub const HASH_MAP_HEADER: &str = include_str!("../../../include/streamalloc/hash_map.cuh");

/// A hash map that kernels can read, and nothing can change. It is a [`DeviceMap`] or a [`LentMap`].
///
/// ```
/// use streamalloc::{MemoryPool, PinnedVec};
///
/// # let simulator = streamalloc::sim::Simulator::new();
/// # let pool = MemoryPool::builder().simulator(&simulator).build()?;
/// let gpu = pool.bind(&pool.create_stream()?);
/// let mut prices = gpu.map::<u64, f32>();
/// prices.extend([(7, 0.5), (9, 2.0)]);
/// let (prices, _) = gpu.upload_map(prices)?;
///
/// let ids = gpu.upload(PinnedVec::from_slice_in(&[9, 8], gpu.pinned()))?;
/// let (mut values, mut found) = (gpu.zeroed(2)?, gpu.zeroed(2)?);
/// prices.get_many(&ids, &mut values, &mut found)?;
/// assert_eq!(gpu.download(&values)?.wait()?, [2.0, 0.0]);
/// assert_eq!(gpu.download(&found)?.wait()?, [1, 0]);
/// # Ok::<(), streamalloc::Error>(())
/// ```
pub struct KernelMap<K, V, S> {
    descriptor: MapDescriptor,
    table: S,
    entries: PhantomData<(K, V)>,
}

/// A copy of a map in device memory, from [`BoundPool::upload_map`](crate::BoundPool::upload_map).
/// [`KernelMap`] has its methods.
pub type DeviceMap<K, V> = KernelMap<K, V, DeviceBuffer<u8>>;

/// A map that kernels read where it lies, from [`BoundPool::lend_map`](crate::BoundPool::lend_map).
/// [`KernelMap`] has its methods.
pub type LentMap<M> = KernelMap<<M as PinnedTable>::Key, <M as PinnedTable>::Value, Lent<u8, M>>;

/// A map's copy, and the transfer that gives the map back.
pub(super) type Uploaded<M> =
    (DeviceMap<<M as PinnedTable>::Key, <M as PinnedTable>::Value>, Transfer<u8, M>);

pub(super) fn lend<M: PinnedTable>(
    map: M,
    stream: &Stream,
) -> Result<LentMap<M>, TransferError<M>> {
    match table::locate(&map) {
        Ok((_, descriptor)) => Lent::new(map, stream).map(|table| KernelMap {
            descriptor,
            table,
            entries: PhantomData,
        }),
        Err(error) => Err(TransferError { error, buffer: map }),
    }
}

pub(super) fn upload<M: PinnedTable>(
    map: M,
    adaptor: DeviceAdaptor,
) -> Result<Uploaded<M>, TransferError<M>> {
    let (span, mut descriptor) = match table::locate(&map) {
        Ok(located) => located,
        Err(error) => return Err(TransferError { error, buffer: map }),
    };
    let (table, transfer) = DeviceBuffer::copy_of(span.len, map, adaptor)?;
    if span.len > 0 {
        descriptor.control = descriptor.control - span.start + table.as_operand().span.start;
    }
    Ok((KernelMap { descriptor, table, entries: PhantomData }, transfer))
}

impl<K: MapKey, V: Pod, S: AsOperand> KernelMap<K, V, S> {
    /// The stream that orders its uses and its free.
    pub fn stream(&self) -> &Stream {
        self.table.as_operand().stream
    }

    /// The argument for a kernel of your own on [`stream`](Self::stream), which calls `find` from
    /// `streamalloc/hash_map.cuh`. Asking during a capture keeps the map for that graph.
    pub fn descriptor(&self) -> MapDescriptor {
        // After a failure, it is the kernel's caller who must keep the map.
        _ = self.table.as_operand().record_own_capture();
        self.descriptor
    }

    /// Looks up each key. `found` gets 1 or 0, and `values` gets the value or zeroes.
    ///
    /// The lookups are queued on the stream of `found`, in order with the streams of the other three.
    /// Loading the kernel, once in a process, waits for running kernels.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`](crate::Error::LengthMismatch), or as
    /// [`DeviceArray::copy_from`](crate::DeviceArray::copy_from).
    pub fn get_many(
        &self,
        keys: &impl KernelInput<K>,
        values: &mut impl KernelOutput<V>,
        found: &mut impl KernelOutput<u8>,
    ) -> Result<()> {
        self.look_up(keys.as_operand(), Some(values.as_operand()), found.as_operand())
    }

    /// As [`get_many`](Self::get_many), without the values.
    ///
    /// # Errors
    /// As `get_many`.
    pub fn contains_many(
        &self,
        keys: &impl KernelInput<K>,
        found: &mut impl KernelOutput<u8>,
    ) -> Result<()> {
        self.look_up(keys.as_operand(), None, found.as_operand())
    }

    fn look_up(
        &self,
        keys: Operand<'_>,
        values: Option<Operand<'_>>,
        found: Operand<'_>,
    ) -> Result<()> {
        let (stream, driver) = (found.stream, found.stream.driver());
        values.iter().chain([&found]).try_for_each(|answers| answers.span.check_fits(keys.span))?;
        if keys.span.len == 0 {
            return submit(stream, &[], |_, _| Ok(()));
        }
        stream.state().process().check()?;
        driver.load_kernels()?;
        let lookup = Lookup {
            map: self.descriptor,
            keys: keys.span.start,
            values: values.map_or(0, |values| values.span.start),
            found: found.span.start,
            count: keys.span.len,
        };
        let operands = [self.table.as_operand(), keys, values.unwrap_or(found), found];
        submit(stream, &operands, |submission, _| {
            let handle = submission.get_handle(WorkKind::Internal);
            // SAFETY: each array has an element for each key, and the launch is ordered with all four.
            unsafe { driver.enqueue_kernel(handle, Kernel::LookUp(lookup)) }
        })
    }
}

impl<K, V, S: AsOperand> AsOperand for KernelMap<K, V, S> {
    fn as_operand(&self) -> Operand<'_> {
        self.table.as_operand()
    }
}

impl<K, V> DeviceMap<K, V> {
    /// As [`DeviceArray::move_to`](crate::DeviceArray::move_to).
    ///
    /// # Errors
    /// The same.
    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        self.table.move_to(stream)
    }
}

impl<K, V, M: PinnedTable> KernelMap<K, V, Lent<u8, M>> {
    /// Ends the loan after the work queued so far. The transfer gives the map back.
    pub fn finish(self) -> Transfer<u8, M> {
        self.table.finish()
    }

    /// Blocks until the work queued so far has finished, and returns the map.
    ///
    /// # Errors
    /// As [`Transfer::wait`].
    #[allow(clippy::result_large_err, reason = "the error hands the transfer back")]
    pub fn wait(self) -> Result<M, TransferError<Transfer<u8, M>>> {
        self.table.wait()
    }
}

impl<K, V, S: fmt::Debug> fmt::Debug for KernelMap<K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KernelMap").field(&self.table).finish()
    }
}

#[cfg(test)]
mod tests;
