//! Elements in device memory, owned or borrowed.

use super::batch::{self, CopyRange};
use super::storage::sealed::View;
use super::storage::{Borrowed, BorrowedMut, DeviceAdaptor, Owned, Storage, StorageMut};
use crate::buffer::host::{HostBuffer, HostBufferMut, Lendable};
use crate::buffer::operand::{
    AsOperand, Elements, KernelInput, KernelOutput, Operand, Writable, submit,
};
use crate::buffer::pinned::array;
use crate::buffer::span::Span;
use crate::buffer::{PinnedAdaptor, PinnedVec, Transfer, TransferError};
use crate::driver::{CopyJob, Direction, RawStream};
use crate::graph::LaunchState;
use crate::stream::WorkKind;
use crate::{Error, Result, Stream};
use bytemuck::Pod;
use std::alloc::Layout;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

/// Elements in device memory, bound to one stream. It is a [`DeviceBuffer`], which owns them, or a
/// [`DeviceView`] or [`DeviceViewMut`] of one.
///
/// Every method queues its work on that stream and returns without waiting for it. Launch kernels
/// that use the buffer on the same stream: dropping it lets later work there have the memory.
/// If a graph captured one of these methods, the memory also waits until that graph is gone.
///
/// ```
/// use streamalloc::{MemoryPool, PinnedVec};
///
/// # let simulator = streamalloc::sim::Simulator::new();
/// # let pool = MemoryPool::builder().simulator(&simulator).build()?;
/// let gpu = pool.bind(&pool.create_stream()?);
/// let mut buffer = gpu.zeroed::<u16>(4)?;
/// buffer.upload(1..3, PinnedVec::from_slice_in(&[7, 8], gpu.pinned()))?;
/// assert_eq!(gpu.download(&buffer)?.wait()?, [0, 7, 8, 0]);
/// assert_eq!(gpu.download(&buffer.slice(2..)?.cast::<u32>()?)?.wait()?, [8]);
/// # Ok::<(), streamalloc::Error>(())
/// ```
///
/// # Errors
/// Any method that queues work can fail with the driver's error, with [`Error::Forked`], or with
/// [`Error::Capturing`] while another thread owns a capture on the stream.
pub struct DeviceArray<T, S> {
    span: Span,
    storage: S,
    elements: PhantomData<T>,
}

/// Device memory that is owned, and can grow. [`DeviceArray`] has its methods.
pub type DeviceBuffer<T> = DeviceArray<T, Owned>;
/// Part of a [`DeviceBuffer`], to read.
pub type DeviceView<'a, T> = DeviceArray<T, Borrowed<'a>>;
/// Part of a [`DeviceBuffer`], to read and write.
pub type DeviceViewMut<'a, T> = DeviceArray<T, BorrowedMut<'a>>;

fn array_of<T, S>(span: Span, storage: S) -> DeviceArray<T, S> {
    DeviceArray { span, storage, elements: PhantomData }
}

/// Making, growing and splitting a buffer.
impl<T: Pod> DeviceBuffer<T> {
    /// `len` elements that have not been written, for a kernel to overwrite.
    ///
    /// # Errors
    /// As [`zeroed_in`](Self::zeroed_in).
    ///
    /// # Safety
    /// Each element is written before it is read.
    pub unsafe fn uninit_in(len: usize, adaptor: DeviceAdaptor) -> Result<Self> {
        Self::unwritten(len, adaptor)
    }

    /// The caller queues work that writes every element.
    fn unwritten(len: usize, adaptor: DeviceAdaptor) -> Result<Self> {
        let layout = Self::layout(len, &adaptor)?;
        let start = adaptor.allocate_block(layout)?.expose_provenance().get();
        let buffer = Self::in_block(start, layout, len, adaptor);
        buffer.mark_unwritten().map(|()| buffer)
    }

    fn layout(len: usize, adaptor: &DeviceAdaptor) -> Result<Layout> {
        array::<T>(len).and_then(|layout| Owned::check(adaptor, layout).map(|()| layout))
    }

    /// Takes over a block that was allocated with `layout`.
    fn in_block(start: usize, layout: Layout, len: usize, adaptor: DeviceAdaptor) -> Self {
        array_of(Span { start, len }, Owned::new(adaptor, start, layout.size()))
    }

    /// `len` elements whose bytes are all zero.
    ///
    /// # Errors
    /// The pool's, such as [`Error::OutOfMemory`], or [`Error::Unsupported`] on the host back end.
    pub fn zeroed_in(len: usize, adaptor: DeviceAdaptor) -> Result<Self> {
        let mut buffer = Self::unwritten(len, adaptor)?;
        buffer.zero(..).map(|()| buffer)
    }

    pub(crate) async fn zeroed_in_turn(len: usize, adaptor: DeviceAdaptor) -> Result<Self> {
        let layout = Self::layout(len, &adaptor)?;
        let start =
            adaptor.underlying_allocator().allocate_in_turn(layout, adaptor.stream()).await?;
        let mut buffer = Self::in_block(start, layout, len, adaptor);
        buffer.mark_unwritten().and_then(|()| buffer.zero(..)).map(|()| buffer)
    }

    /// A copy of `host`, usable on its stream at once. Drop the transfer, or wait on it to get
    /// `host` back.
    ///
    /// # Errors
    /// As [`zeroed_in`](Self::zeroed_in) and [`upload`](Self::upload). The error holds `host`.
    pub fn from_pinned_in<B: HostBuffer<T>>(
        host: B,
        adaptor: DeviceAdaptor,
    ) -> Result<(Self, Transfer<T, B>), TransferError<B>> {
        Self::copy_of(host.as_ref().len(), host, adaptor)
    }

    pub(crate) fn copy_of<B: Lendable<T>>(
        len: usize,
        host: B,
        adaptor: DeviceAdaptor,
    ) -> Result<(Self, Transfer<T, B>), TransferError<B>> {
        match Self::unwritten(len, adaptor) {
            Ok(buffer) => {
                // SAFETY: the buffer is new.
                let upload =
                    unsafe { Transfer::copy(host, Ok(buffer.as_operand()), Direction::Upload) };
                upload.map(|transfer| (buffer, transfer))
            }
            Err(error) => Err(TransferError { error, buffer: host }),
        }
    }

    /// The elements that it can hold without growing.
    pub fn capacity(&self) -> usize {
        let bytes = self.storage.capacity().unwrap_or(self.len() * size_of::<T>());
        bytes.checked_div(size_of::<T>()).unwrap_or(usize::MAX)
    }

    /// Makes room for `additional` more elements. It grows where it lies if it can. Otherwise it is
    /// copied to a block half as large again, and its address changes.
    ///
    /// # Errors
    /// The pool's. If it would have to move, [`Error::Capturing`] during a capture, and
    /// [`Error::InvalidArgument`] while a graph uses it. The buffer is unchanged.
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        let (len, needed) = (self.len(), self.len().checked_add(additional));
        let needed =
            needed.ok_or(Error::TooLarge { size: usize::MAX, alignment: align_of::<T>() })?;
        if needed <= self.capacity() || self.storage.grow_in_place(array::<T>(needed)?) {
            return Ok(());
        }
        if len > 0 && self.stream().is_capturing()? {
            return Err(Error::Capturing { action: "move a buffer to a larger block" });
        }
        if !self.storage.allocation().list_captures().is_empty() {
            let reason = "the buffer must move to grow, and a graph uses it where it is";
            return Err(Error::InvalidArgument { reason });
        }
        let adaptor = self.allocator();
        let roomy = |layout: Layout| {
            let block =
                adaptor.underlying_allocator().allocate_if_possible(layout, self.stream())?;
            Some(Self::in_block(block.expose_provenance().get(), layout, len, adaptor.clone()))
        };
        let ample = Some(self.capacity() / 2 * 3).filter(|&ample| ample > needed);
        let mut moved = match ample.and_then(|ample| roomy(array::<T>(ample).ok()?)) {
            Some(moved) => moved,
            None => Self::unwritten(needed, adaptor.clone())?,
        };
        moved.span.len = len;
        if len > 0 {
            // A graph would repeat the copy at each launch, and lose the elements until the first.
            self.copy(moved.as_operand().uncapturable(), self.as_operand())?;
        }
        *self = moved;
        Ok(())
    }

    /// Has `write` fill `count` new elements, which are kept only if it succeeds.
    fn append<R, E>(
        &mut self,
        count: usize,
        write: impl FnOnce(Result<DeviceViewMut<'_, T>>) -> Result<R, E>,
    ) -> Result<R, E> {
        let spare = self.reserve(count).and_then(|()| {
            let start = self.span.start + self.len() * size_of::<T>();
            let spare = array_of(Span { start, len: count }, BorrowedMut(&self.storage));
            spare.mark_unwritten().map(|()| spare)
        });
        write(spare).inspect(|_| self.span.len += count)
    }

    /// Appends `count` elements whose bytes are all zero.
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve).
    pub fn extend_zeroed(&mut self, count: usize) -> Result<()> {
        self.append(count, |spare| spare?.zero(..))
    }

    /// Appends a copy of other device memory, as [`copy_from`](Self::copy_from) makes one.
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve) and `copy_from`.
    pub fn extend_from(&mut self, source: &DeviceArray<T, impl Storage>) -> Result<()> {
        self.append(source.len(), |spare| spare?.copy_from(.., source, ..))
    }

    /// Appends a copy of `host`, as [`upload`](Self::upload) makes one.
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve) and `upload`. The error holds `host`.
    pub fn extend_from_pinned<B: HostBuffer<T>>(
        &mut self,
        host: B,
    ) -> Result<Transfer<T, B>, TransferError<B>> {
        self.append(host.as_ref().len(), |spare| match spare {
            Ok(mut spare) => spare.upload(.., host),
            Err(error) => Err(TransferError { error, buffer: host }),
        })
    }

    /// Keeps at most the first `len` elements, and all of its memory.
    pub fn truncate(&mut self, len: usize) {
        let end = self.span.start + self.len() * size_of::<T>();
        self.storage.truncated_end = self.storage.truncated_end.max(end);
        self.span.len = self.len().min(len);
    }

    /// Keeps the elements before `at`, and returns the rest, without a copy. Each part can then
    /// [move](Self::move_to) to its own stream and thread. The memory goes back when all are gone.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let rest;
        self.stream().state().process().check()?;
        (self.span, rest) = self.span.split_at::<T>(at)?;
        Ok(array_of(rest, self.storage.share()))
    }

    /// Binds the buffer to `stream`, whose later work waits for what is now queued on the old one.
    /// Nothing is copied, and the CPU does not wait.
    ///
    /// # Errors
    /// As [`Stream::wait_for`], and [`Error::Capturing`] if either stream is capturing. The buffer
    /// stays on its old stream.
    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        self.storage.move_to(stream)
    }
}

/// Reading a buffer or a view.
impl<T: Pod, S: Storage> DeviceArray<T, S> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The stream that orders its copies and its free.
    pub fn stream(&self) -> &Stream {
        self.allocator().stream()
    }

    /// Its allocator and stream.
    pub fn allocator(&self) -> &DeviceAdaptor {
        self.storage.owner().adaptor()
    }

    /// The `CUdeviceptr` of the first element, for work on [`stream`](Self::stream). Only growing the
    /// buffer can change it. Asking during a capture keeps the buffer allocated for that graph.
    pub fn device_address(&self) -> u64 {
        // After a failure, it is the kernel's caller who must keep the buffer.
        _ = self.as_operand().record_own_capture();
        self.span.start as u64
    }

    /// A view of `range`.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<'_, T>> {
        Ok(array_of(self.span.slice::<T>(range)?, Borrowed(self.storage.owner())))
    }

    fn part(&self, range: impl RangeBounds<usize>) -> Result<Operand<'_>> {
        Ok(Operand { span: self.span.slice::<T>(range)?, ..self.as_operand() })
    }

    /// Has the capture that is about to write these elements zero them when it ends.
    #[inline]
    fn mark_unwritten(&self) -> Result<()> {
        let start = self.span.start.max(self.storage.owner().truncated_end);
        let size = (self.span.start + self.len() * size_of::<T>()).saturating_sub(start);
        if size == 0 || self.stream().state().is_surely_uncaptured() {
            return Ok(());
        }
        submit(self.stream(), &[self.as_operand()], |_, capture| {
            let graph = capture.and_then(|capture| LaunchState::of(capture));
            graph.inspect(|graph| graph.add_unwritten(start, size));
            Ok(())
        })
    }

    /// A new buffer with the same elements, on the same stream.
    ///
    /// # Errors
    /// As [`zeroed_in`](DeviceBuffer::zeroed_in).
    pub fn try_clone(&self) -> Result<DeviceBuffer<T>> {
        let mut copy = DeviceBuffer::unwritten(self.len(), self.allocator().clone())?;
        copy.copy_from(.., self, ..).map(|()| copy)
    }

    /// Overwrites all of `host` with `range`.
    ///
    /// # Errors
    /// As [`upload`](Self::upload).
    pub fn download<B: HostBufferMut<T>>(
        &self,
        range: impl RangeBounds<usize>,
        host: B,
    ) -> Result<Transfer<T, B>, TransferError<B>> {
        // SAFETY: the host side is mutable.
        unsafe { Transfer::copy(host, self.part(range), Direction::Download) }
    }

    /// Copies many ranges into `host`, as [`upload_ranges`](Self::upload_ranges) does the other way.
    ///
    /// # Errors
    /// As `upload_ranges`.
    pub fn download_ranges<B: HostBufferMut<T>>(
        &self,
        ranges: impl IntoIterator<Item = CopyRange>,
        host: B,
    ) -> Result<Transfer<T, B>, TransferError<B>> {
        // SAFETY: the host side is mutable.
        unsafe { batch::start(host, self.as_operand(), Direction::Download, ranges) }
    }

    /// Downloads every element into a new vector.
    ///
    /// # Errors
    /// As [`PinnedVec::try_reserve`] and [`download`](Self::download).
    pub fn to_pinned_in(&self, adaptor: PinnedAdaptor) -> Result<Transfer<T>> {
        let mut host = PinnedVec::try_with_capacity_in(self.len(), adaptor)?;
        // SAFETY: the capacity is there. Nobody reads the elements before the copy has written
        // them or they are zeroed. After a failure the vector is dropped, which does not touch them.
        unsafe { host.set_len(self.len()) };
        let mut transfer = self.download(.., host)?;
        // SAFETY: this thread has just started the transfer.
        unsafe { transfer.zero_if_captured() };
        Ok(transfer)
    }
}

/// Writing a buffer or a mutable view.
impl<T: Pod, S: StorageMut> DeviceArray<T, S> {
    /// A mutable view of `range`.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T>> {
        Ok(array_of(self.span.slice::<T>(range)?, BorrowedMut(self.storage.owner())))
    }

    /// Mutable views of the elements before `at`, and of the rest.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn split_at_mut(
        &mut self,
        at: usize,
    ) -> Result<(DeviceViewMut<'_, T>, DeviceViewMut<'_, T>)> {
        let ((front, back), owner) = (self.span.split_at::<T>(at)?, self.storage.owner());
        Ok((array_of(front, BorrowedMut(owner)), array_of(back, BorrowedMut(owner))))
    }

    /// Copies all of `host` into `range`. The stream of `host` plays no part, and may be any other.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::LengthMismatch`], or [`Error::BadStream`] if `host` is
    /// from another device or back end. Nothing is queued, and the error holds `host`.
    pub fn upload<B: HostBuffer<T>>(
        &mut self,
        range: impl RangeBounds<usize>,
        host: B,
    ) -> Result<Transfer<T, B>, TransferError<B>> {
        // SAFETY: this side is mutable.
        unsafe { Transfer::copy(host, self.part(range), Direction::Upload) }
    }

    /// Copies many ranges of `host` in one transfer. One kernel makes the small copies, many times as
    /// fast as the driver would. Loading it, once in a process, waits for running kernels.
    ///
    /// ```
    /// use streamalloc::{CopyRange, MemoryPool, PinnedVec};
    ///
    /// # let simulator = streamalloc::sim::Simulator::new();
    /// # let pool = MemoryPool::builder().simulator(&simulator).build()?;
    /// let gpu = pool.bind(&pool.create_stream()?);
    /// let (mut cache, blocks) = (gpu.zeroed::<u8>(8)?, PinnedVec::from_slice_in(b"aabb", gpu.pinned()));
    /// let ranges = [CopyRange { from: 0, to: 6, len: 2 }, CopyRange { from: 2, to: 0, len: 2 }];
    /// cache.upload_ranges(ranges, blocks)?;
    /// assert_eq!(gpu.download(&cache)?.wait()?, b"bb\0\0\0\0aa");
    /// # Ok::<(), streamalloc::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`upload`](Self::upload), or [`Error::InvalidArgument`] if two targets overlap. Nothing is
    /// then queued. If the driver fails midway, the pool records that and the transfer's wait fails.
    pub fn upload_ranges<B: HostBuffer<T>>(
        &mut self,
        ranges: impl IntoIterator<Item = CopyRange>,
        host: B,
    ) -> Result<Transfer<T, B>, TransferError<B>> {
        // SAFETY: this side is mutable.
        unsafe { batch::start(host, self.as_operand(), Direction::Upload, ranges) }
    }

    /// Sets the bytes of `range` to zero.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn zero(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let (to, driver) = (self.part(range)?, self.stream().driver());
        // SAFETY: the range is in this buffer, whose uses and free the stream orders.
        self.write(&[to], |handle, size| unsafe {
            driver.enqueue_zero(handle, to.span.start, size)
        })
    }

    /// Copies `source_range` of `source` into `range`.
    ///
    /// If `source` is on another stream, the copy follows the work queued there, and later work
    /// there follows the copy. Only if the driver keeps refusing the latter does the CPU wait.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::LengthMismatch`], or as [`Stream::wait_for`].
    pub fn copy_from(
        &mut self,
        range: impl RangeBounds<usize>,
        source: &DeviceArray<T, impl Storage>,
        source_range: impl RangeBounds<usize>,
    ) -> Result<()> {
        self.copy(self.part(range)?, source.part(source_range)?)
    }

    /// Copies `source_range` to `destination_index`, as [`slice::copy_within`] does. Ranges that
    /// overlap are copied through a temporary buffer.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], or the pool's if it cannot allocate that buffer.
    pub fn copy_within(
        &mut self,
        source_range: impl RangeBounds<usize>,
        destination_index: usize,
    ) -> Result<()> {
        let source = self.slice(source_range)?;
        let to = self.part(destination_index..destination_index.saturating_add(source.len()))?;
        if to.span.start.abs_diff(source.span.start) < source.len() * size_of::<T>() {
            return self.copy(to, source.try_clone()?.as_operand());
        }
        self.copy(to, source.as_operand())
    }

    /// `to` and `from` must not overlap.
    fn copy(&self, to: Operand<'_>, from: Operand<'_>) -> Result<()> {
        to.span.check_fits(from.span)?;
        self.write(&[to, from], |handle, size| {
            let copy = CopyJob { to: to.span.start, from: from.span.start, size };
            // SAFETY: the ranges are disjoint, and the copy is ordered with both of their streams.
            unsafe { self.stream().driver().enqueue_copy(handle, Direction::OnDevice, copy) }
        })
    }

    /// Queues `work` on the bytes of the first operand, unless it has none.
    fn write(
        &self,
        operands: &[Operand<'_>],
        work: impl FnOnce(RawStream, usize) -> Result<()>,
    ) -> Result<()> {
        match operands[0].span.len * size_of::<T>() {
            0 => submit(self.stream(), &[], |_, _| Ok(())),
            size => submit(self.stream(), operands, |it, _| {
                work(it.get_handle(WorkKind::Internal), size)
            }),
        }
    }
}

impl<T: Pod, S: View> DeviceArray<T, S> {
    /// The same view, with elements of another type, such as `half::f16`.
    ///
    /// # Errors
    /// [`Error::BadCast`] unless its address and size suit that type.
    pub fn cast<U: Pod>(self) -> Result<DeviceArray<U, S>> {
        Ok(array_of(self.span.cast::<T, U>()?, self.storage))
    }
}

impl<T, S: Storage> AsOperand for DeviceArray<T, S> {
    #[inline]
    fn as_operand(&self) -> Operand<'_> {
        let owner = self.storage.owner();
        Operand::new(self.span, owner.pool(), owner.adaptor().stream(), owner.allocation())
    }
}

impl<T: Pod, S: Storage> Elements<T> for DeviceArray<T, S> {}
impl<T: Pod, S: Storage> KernelInput<T> for DeviceArray<T, S> {}
impl<T, S: StorageMut> Writable for DeviceArray<T, S> {}
impl<T: Pod, S: StorageMut> KernelOutput<T> for DeviceArray<T, S> {}

impl<T: Pod> Clone for DeviceBuffer<T> {
    /// # Panics
    /// Where [`try_clone`](DeviceArray::try_clone) fails.
    fn clone(&self) -> Self {
        self.try_clone().unwrap_or_else(|error| panic!("cannot clone a device buffer: {error}"))
    }
}

impl<T> Clone for DeviceView<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DeviceView<'_, T> {}

impl<T, S: Storage> fmt::Debug for DeviceArray<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Operand { span, stream, .. } = self.as_operand();
        write!(f, "DeviceArray({} at {:#x}, {stream:?})", span.len, span.start)
    }
}
