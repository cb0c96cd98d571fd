//! Queued work that owns its host buffer until it has finished.

use super::host::{HostBufferMut, Lendable};
use super::operand::{AsOperand, Operand, submit};
use super::{Lent, PinnedVec, TransferError};
use crate::driver::{CopyJob, Direction};
use crate::graph::LaunchState;
use crate::stream::{SyncPoint, WorkKind};
use crate::sync::OnceLock;
use crate::{Error, Result, Stream};
use bytemuck::Pod;
use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// An upload, a download or a finished [loan](Lent), which owns its host buffer `B` until the GPU is
/// done with it.
///
/// [`wait`](Self::wait) for it, or `.await` it on any executor, to get the buffer back. To keep it
/// through a `select!` or a timeout, await `&mut transfer`.
///
/// Dropping it neither blocks nor cancels the work: the buffer is freed behind it. Forgetting it
/// leaks the buffer. Either way the CPU cannot reach the buffer early. It cannot be changed:
///
/// ```compile_fail,E0382
/// # use streamalloc::{DeviceBuffer, PinnedVec};
/// fn change(device: &mut DeviceBuffer<u32>, mut host: PinnedVec<u32>) {
///     let transfer = device.upload(.., host);
///     host[0] = 1;
/// }
/// ```
///
/// nor grown, even after forgetting the transfer:
///
/// ```compile_fail,E0382
/// # use streamalloc::{DeviceBuffer, PinnedVec};
/// fn grow(device: &mut DeviceBuffer<u32>, mut host: PinnedVec<u32>) {
///     std::mem::forget(device.upload(.., host));
///     host.push(1);
/// }
/// ```
///
/// nor read:
///
/// ```compile_fail,E0382
/// # use streamalloc::{DeviceBuffer, PinnedVec};
/// fn read(device: &DeviceBuffer<u32>, host: PinnedVec<u32>) -> u32 {
///     std::mem::forget(device.download(.., host));
///     host[0]
/// }
/// ```
///
/// # During a graph capture
/// A captured transfer runs at every launch of its graph, and so never finishes. Its buffer is freed
/// once the graph has gone. In a graph from [`Stream::capture`](crate::Stream::capture),
/// [`with_host`](Self::with_host)
/// reaches it between launches.
pub struct Transfer<T: Pod, B: Lendable<T> = PinnedVec<T>>(
    /// None once it has been awaited.
    Option<Pending<T, B>>,
);

struct Pending<T: Pod, B: Lendable<T>> {
    /// Empty while a graph may use the buffer, or if recording it failed. Each wait then tries again.
    sync_point: OnceLock<SyncPoint>,
    loan: Lent<T, B>,
    /// The bytes that it copies, which predict when it will finish.
    size: usize,
    /// A graph recorded the copy, so no wait can tell whether it has ever run.
    is_captured_copy: bool,
    /// Why only some of its copies were queued.
    failure: Option<Error>,
}

/// Nothing is ever pinned in it.
impl<T: Pod, B: Lendable<T>> Unpin for Transfer<T, B> {}

impl<T: Pod, B: Lendable<T>> Lent<T, B> {
    /// Ends the loan after the work queued so far, without waiting for it. If a graph is being captured
    /// or has captured a lookup on it, the memory comes back only once that graph is dropped.
    pub fn finish(self) -> Transfer<T, B> {
        // After a failure of either call, the wait fails or tries again.
        _ = self.as_operand().record_own_capture();
        let transfer = Transfer::new(self, None, 0, false);
        _ = transfer.get_sync_point();
        transfer
    }

    /// Blocks until the work queued so far has finished, and returns the memory.
    ///
    /// # Errors
    /// As [`Transfer::wait`].
    #[allow(clippy::result_large_err, reason = "the error hands the transfer back")]
    pub fn wait(self) -> Result<B, TransferError<Transfer<T, B>>> {
        self.finish().wait()
    }
}

impl<T: Pod, B: Lendable<T>> Transfer<T, B> {
    #[inline]
    fn new(
        loan: Lent<T, B>,
        sync_point: Option<SyncPoint>,
        size: usize,
        is_captured_copy: bool,
    ) -> Self {
        let sync_point = sync_point.map_or_else(OnceLock::new, OnceLock::from);
        Self(Some(Pending { sync_point, loan, size, is_captured_copy, failure: None }))
    }

    /// Copies all of `host` to or from all of `device`.
    ///
    /// # Safety
    /// The side that is written may be.
    #[inline]
    pub(super) unsafe fn copy(
        host: B,
        device: Result<Operand<'_>>,
        direction: Direction,
    ) -> Result<Self, TransferError<B>> {
        let device = match device {
            Ok(device) => device,
            Err(error) => return Err(TransferError { error, buffer: host }),
        };
        let size = device.span.len * size_of::<T>();
        let enqueue = |host: Operand<'_>| {
            let (to, from) =
                if direction == Direction::Upload { (device, host) } else { (host, device) };
            to.span.check_fits(from.span)?;
            let (copy, kind) = (
                CopyJob { to: to.span.start, from: from.span.start, size },
                WorkKind::Transfer(size),
            );
            submit(device.stream, &[device, host], |submission, _| {
                if size > 0 {
                    // SAFETY: the transfer owns the host side, and the stream orders the other.
                    unsafe {
                        submission.driver().enqueue_copy(
                            submission.get_handle(kind),
                            direction,
                            copy,
                        )
                    }?;
                }
                Ok((SyncPoint::after_work(submission, kind), size))
            })
        };
        // SAFETY: it makes one call, on one stream.
        unsafe { Self::start(host, device.stream, enqueue) }
    }

    /// Lends `host` to the work that `enqueue` submits on `stream`. That returns the end of the work,
    /// and the bytes that it copies.
    ///
    /// # Safety
    /// If `enqueue` fails, it has queued nothing.
    #[inline]
    pub(super) unsafe fn start(
        host: B,
        stream: &Stream,
        enqueue: impl FnOnce(Operand<'_>) -> Result<(SyncPoint, usize)>,
    ) -> Result<Self, TransferError<B>> {
        let loan = Lent::new(host, stream)?;
        match enqueue(loan.as_operand()) {
            Ok((_, size)) if loan.allocation().was_captured() => {
                Ok(Self::new(loan, None, size, true))
            }
            Ok((sync_point, size)) => Ok(Self::new(loan, Some(sync_point), size, false)),
            // SAFETY: the caller's promise.
            Err(error) => Err(TransferError { error, buffer: unsafe { loan.take_back() } }),
        }
    }

    /// Makes the first wait fail, since some of the work could not be queued.
    pub(super) fn set_failure(&mut self, error: Error) {
        self.0.iter_mut().for_each(|pending| pending.failure = Some(error));
    }

    /// Initializes a buffer that `with_host` could reach before its graph first writes it.
    ///
    /// # Safety
    /// The calling thread has just started the transfer.
    pub(super) unsafe fn zero_if_captured(&mut self) {
        let Some(Pending { loan, is_captured_copy: true, .. }) = &self.0 else { return };
        if loan
            .allocation()
            .list_captures()
            .iter()
            .all(|capture| LaunchState::of(capture).is_some())
        {
            let start = std::ptr::with_exposed_provenance_mut::<T>(loan.device_address() as usize);
            // SAFETY: this thread owns the capture, which has not ended, so no launch uses the buffer.
            unsafe { start.write_bytes(0, loan.len()) };
        }
    }

    /// Lends the CPU the buffer of a transfer that [`Stream::capture`](crate::Stream::capture)
    /// recorded, to change the graph's input or read its output. It first waits for the transfer's
    /// stream, and so for every launch so far. Meanwhile the graph refuses to launch.
    ///
    /// # Errors
    /// As [`Stream::synchronize`](crate::Stream::synchronize), or [`Error::InvalidArgument`] for any
    /// other transfer.
    pub fn with_host<R>(&mut self, action: impl FnOnce(&mut [T]) -> R) -> Result<R>
    where
        B: HostBufferMut<T>,
    {
        let not_recorded =
            Error::InvalidArgument { reason: "the transfer was not recorded by `Stream::capture`" };
        let loan = self.0.as_mut().map(|pending| &mut pending.loan);
        let loan =
            loan.filter(|loan| loan.allocation().is_only_in_own_graphs()).ok_or(not_recorded)?;
        loan.stream().state().process().check()?;
        let captures = loan.allocation().list_captures();
        let graphs = captures.iter().filter_map(|capture| LaunchState::of(capture));
        let _borrows = graphs.map(LaunchState::borrow_for_host).collect::<Result<Vec<_>>>()?;
        loan.stream().synchronize()?;
        // SAFETY: the stream follows every launch, and none can begin.
        Ok(action(unsafe { loan.elements() }))
    }

    fn get_sync_point(&self) -> Result<&SyncPoint> {
        let awaited = Error::InvalidArgument { reason: "the transfer has been awaited" };
        let Pending { sync_point, loan, is_captured_copy, .. } = self.0.as_ref().ok_or(awaited)?;
        if let Some(sync_point) = sync_point.get() {
            return Ok(sync_point);
        }
        loan.stream().state().process().check()?;
        let is_settled =
            |capture: &_| LaunchState::of(capture).is_some_and(LaunchState::is_settled);
        if *is_captured_copy || !loan.allocation().list_captures().iter().all(|it| is_settled(it)) {
            return Err(Error::Capturing { action: "finish a transfer that was begun" });
        }
        SyncPoint::record(loan.stream().state()).map(|new| sync_point.get_or_init(|| new))
    }

    /// Whether the work has finished, so that [`wait`](Self::wait) would not block.
    ///
    /// # Errors
    /// As [`wait`](Self::wait).
    pub fn is_finished(&self) -> Result<bool> {
        self.get_sync_point()?.query()
    }

    /// Blocks until the work has finished, and returns the buffer. It sleeps, after a short spin.
    /// Later work is not waited for, but for a few small copies that may share its fence.
    ///
    /// # Errors
    /// The driver's, [`Error::Forked`], or [`Error::Capturing`] for a captured transfer. The GPU
    /// may still be using the buffer, so the error holds the transfer, to wait on again or drop.
    #[allow(clippy::result_large_err, reason = "the error hands the transfer back")]
    pub fn wait(self) -> Result<B, TransferError<Self>> {
        let spin_window = predict_end(self.0.as_ref().map_or(0, |pending| pending.size));
        let result = self.get_sync_point().and_then(|point| point.wait(spin_window));
        // SAFETY: that is the result of waiting for its sync point.
        unsafe { self.end(result) }
    }

    /// # Safety
    /// Unless `result` is an error, the sync point has been reached.
    #[allow(clippy::result_large_err, reason = "the error hands the transfer back")]
    unsafe fn end(mut self, result: Result<()>) -> Result<B, TransferError<Self>> {
        match result.err().or_else(|| self.0.as_mut()?.failure.take()) {
            Some(error) => Err(TransferError { error, buffer: self }),
            // SAFETY: the caller's promise.
            None => Ok(unsafe { self.0.expect("it has a sync point").loan.take_back() }),
        }
    }
}

/// When a copy of `size` bytes may finish. A sleep would overshoot that by up to a fifth, so a wait
/// spins then.
fn predict_end(size: usize) -> Range<Duration> {
    // The link's bytes per microsecond, at best and at worst.
    let [earliest, latest] = [58_000, 35_000].map(|rate| size as u64 / rate);
    let start = earliest.saturating_sub(150);
    Duration::from_micros(start)..Duration::from_micros((latest + 20).min(start + 500))
}

/// Gives what [`wait`](Transfer::wait) gives.
impl<T: Pod, B: Lendable<T>> Future for Transfer<T, B> {
    type Output = Result<B, TransferError<Self>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut result = self.get_sync_point().map(drop);
        if let Some(point) = self.0.as_mut().and_then(|pending| pending.sync_point.get_mut()) {
            result = ready!(point.poll(context));
        }
        // SAFETY: a transfer that has a sync point has just polled it to its end.
        Poll::Ready(unsafe { Self(self.0.take()).end(result) })
    }
}

impl<T: Pod, B: Lendable<T>> fmt::Debug for Transfer<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(pending) => write!(f, "Transfer({:?})", pending.loan),
            None => f.write_str("Transfer(awaited)"),
        }
    }
}
