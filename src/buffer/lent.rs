//! Pinned memory that a stream's work may use, and the CPU may not.

use super::allocation::Allocation;
use super::host::{HostBuffer, HostBufferMut, Lendable};
use super::operand::{AsOperand, Elements, KernelInput, KernelOutput, Operand, Writable};
use super::span::Span;
use super::{PinnedVec, TransferError};
use crate::{Result, Stream};
use bytemuck::Pod;
use std::fmt;
use std::marker::PhantomData;

/// A [`PinnedVec`], or other pinned memory `B`, on loan to the kernels of one stream, which use it in
/// place.
///
/// Launch them on [`stream`](Self::stream), then [`wait`](Self::wait) to get the vector back.
/// Dropping it instead does not block: the memory is freed behind that stream's work.
///
/// ```
/// use streamalloc::{MemoryPool, PinnedAdaptor, PinnedVec};
///
/// let pool = MemoryPool::new()?;
/// let stream = pool.create_stream()?;
/// let values = PinnedVec::from_iter_in(0..4_u32, PinnedAdaptor::new(pool.pinned(), stream.clone()));
/// let lent = values.lend(&stream)?;
/// // Launch kernels on `stream.launch_handle()` with `lent.device_address()` and `lent.len()`.
/// assert_eq!(lent.wait()?, [0, 1, 2, 3]);
/// # Ok::<(), streamalloc::Error>(())
/// ```
///
/// Until then the elements are out of reach:
///
/// ```compile_fail,E0608
/// fn peek(lent: &streamalloc::Lent<u32>) -> u32 {
///     lent[0]
/// }
/// ```
#[must_use = "dropping it frees the vector"]
pub struct Lent<T: Pod, B: Lendable<T> = PinnedVec<T>> {
    /// None only while it is being taken apart.
    host: Option<B>,
    span: Span,
    stream: Stream,
    allocation: Allocation,
    elements: PhantomData<T>,
}

impl<T: Pod> PinnedVec<T> {
    /// Lends the vector to the work that will be queued on `stream`, which need not be its own.
    ///
    /// # Errors
    /// [`Error::BadStream`](crate::Error::BadStream) if the stream is on another device or back
    /// end, or [`Error::Forked`](crate::Error::Forked). The error holds the vector.
    pub fn lend(self, stream: &Stream) -> Result<Lent<T>, TransferError<Self>> {
        Lent::new(self, stream)
    }
}

impl<T: Pod, B: Lendable<T>> Lent<T, B> {
    #[inline]
    pub(super) fn new(host: B, stream: &Stream) -> Result<Self, TransferError<B>> {
        let device = host.pool().core().device();
        match stream.state().check_device(device).and_then(|()| host.span()) {
            Ok(span) => {
                let (stream, allocation) = (stream.clone(), Allocation::default());
                Ok(Self { host: Some(host), span, stream, allocation, elements: PhantomData })
            }
            Err(error) => Err(TransferError { error, buffer: host }),
        }
    }

    /// The `CUdeviceptr` of the first element, for work on [`stream`](Self::stream).
    pub fn device_address(&self) -> u64 {
        self.span.start as u64
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The stream whose work may use it.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub(super) fn allocation(&self) -> &Allocation {
        &self.allocation
    }

    /// # Safety
    /// No unfinished work uses the memory.
    pub(super) unsafe fn take_back(mut self) -> B {
        self.host.take().expect("a loan holds its memory until it ends")
    }

    /// # Safety
    /// No work uses the memory while the result lives.
    pub(super) unsafe fn elements(&mut self) -> &mut [T]
    where
        B: AsMut<[T]>,
    {
        self.host.as_mut().map_or(&mut [], B::as_mut)
    }
}

impl<T: Pod, B: Lendable<T>> AsOperand for Lent<T, B> {
    fn as_operand(&self) -> Operand<'_> {
        let pool = self.host.as_ref().expect("a loan holds its memory until it ends").pool();
        Operand::new(self.span, pool, &self.stream, &self.allocation)
    }
}

impl<T: Pod, B: HostBuffer<T>> Elements<T> for Lent<T, B> {}
impl<T: Pod, B: HostBuffer<T>> KernelInput<T> for Lent<T, B> {}
impl<T: Pod, B: HostBufferMut<T>> Writable for Lent<T, B> {}
impl<T: Pod, B: HostBufferMut<T>> KernelOutput<T> for Lent<T, B> {}

impl<T: Pod, B: Lendable<T>> Drop for Lent<T, B> {
    fn drop(&mut self) {
        if let Some(host) = self.host.take() {
            // SAFETY: the span is the one that it gave.
            unsafe {
                host.free_behind(self.span, &self.stream, std::mem::take(&mut self.allocation))
            };
        }
    }
}

impl<T: Pod, B: Lendable<T>> fmt::Debug for Lent<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lent({} at {:#x}, {:?})", self.len(), self.span.start, self.stream)
    }
}
