//! Queueing work on buffers, in order with their other uses, their graphs and their frees.

use super::allocation::Allocation;
use super::span::Span;
use crate::driver::{CaptureStatus, RawStream};
use crate::graph::LaunchState;
use crate::stream::{Capture, Submission, WorkKind};
use crate::sync::Arc;
use crate::{MemoryPool, Result, Stream};
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Instant;

thread_local! {
    /// This thread is in the closure of [`Stream::submit`], and so holds submission locks.
    static IS_SUBMITTING: Cell<bool> = const { Cell::new(false) };
}

/// Memory that queued work may use, with the stream that orders its uses and its free.
/// [`Stream::submit`] takes it.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub(super) span: Span,
    pub(super) stream: &'a Stream,
    pub(super) pool: &'a MemoryPool,
    /// None if a graph that captures the work cannot hold the memory.
    pub(super) allocation: Option<&'a Allocation>,
    /// False if work on it is refused during a capture.
    pub(super) is_capturable: bool,
}

/// A device buffer, a view, a loan or a map, as an argument of [`Stream::submit`].
pub trait AsOperand {
    /// All of its memory.
    fn as_operand(&self) -> Operand<'_>;
}

/// The operand has elements of `T`. This seals the two traits below.
pub trait Elements<T>: AsOperand {}

/// Elements that the crate's kernels can read: a device buffer, a view of one, or pinned memory that
/// is [lent](crate::Lent).
pub trait KernelInput<T>: Elements<T> {}

/// Elements that the crate's kernels can write too.
pub trait KernelOutput<T>: KernelInput<T> + Writable {}

pub trait Writable {}

impl<'a> Operand<'a> {
    pub(super) fn new(
        span: Span,
        pool: &'a MemoryPool,
        stream: &'a Stream,
        allocation: &'a Allocation,
    ) -> Self {
        Self { span, stream, pool, allocation: Some(allocation), is_capturable: true }
    }

    /// `len` elements at the `CUdeviceptr` `address`, which something else owns. No graph holds them.
    pub fn from_raw(address: u64, len: usize, pool: &'a MemoryPool, stream: &'a Stream) -> Self {
        Self {
            span: Span { start: address as usize, len },
            stream,
            pool,
            allocation: None,
            is_capturable: true,
        }
    }

    /// The `CUdeviceptr` of the first element. Unlike a buffer's own method, it ignores captures.
    pub fn device_address(&self) -> u64 {
        self.span.start as u64
    }

    /// The stream that orders its uses and its free.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The pool that its memory is from, or that it was made with.
    pub fn pool(&self) -> &'a MemoryPool {
        self.pool
    }

    /// The same memory, for work that a graph must not record.
    pub(super) fn uncapturable(self) -> Self {
        Self { is_capturable: false, ..self }
    }

    fn hold(&self, capture: &Arc<Capture>) {
        self.allocation.inspect(|allocation| allocation.add_capture(capture, Some(self.stream)));
    }

    /// Holds the memory for the graph that its own stream is capturing, and returns whether there is one.
    #[inline]
    pub(super) fn record_own_capture(&self) -> Result<bool> {
        self.stream.state().process().check()?;
        if self.stream.state().is_surely_uncaptured() {
            return Ok(false);
        } else if IS_SUBMITTING.get() {
            return self.record_capture_without_lock(RawStream(self.stream.launch_handle().addr()));
        }
        submit(self.stream, &[*self], |_, capture| Ok(capture.is_some()))
    }

    /// Holds the memory for the graph that the `CUstream` `stream` is capturing, and returns whether
    /// there is one. It is for calls that cannot go through [`Stream::submit`].
    ///
    /// # Errors
    /// The driver's, or [`Error::Capturing`](crate::Error::Capturing) if another thread owns that capture.
    ///
    /// # Safety
    /// `stream` is alive during the call.
    pub unsafe fn record_capture(&self, stream: *mut c_void) -> Result<bool> {
        let handle = RawStream(stream.expose_provenance());
        // A default stream cannot be captured, and may be that of another context.
        if handle.is_default() {
            return Ok(false);
        } else if self.stream.has_handle(stream) {
            return self.record_own_capture();
        }
        self.stream.state().process().check()?;
        self.record_capture_without_lock(handle)
    }

    fn record_capture_without_lock(&self, handle: RawStream) -> Result<bool> {
        let capture = Capture::find(&**self.stream.driver(), handle, None, None)?;
        Ok(capture.map(Capture::check_thread).transpose()?.inspect(|it| self.hold(it)).is_some())
    }

    /// Holds the memory for each graph that [`Stream::capture`] has recorded since `start`, and that
    /// copies or fills any of its `size` bytes. It is for an address that was given to a library which
    /// does not report its uses.
    pub fn record_captured_copies(&self, size: usize, start: Instant) {
        if let Some(allocation) = self.allocation.filter(|_| !self.pool.is_forked()) {
            let addresses = self.span.start..self.span.start.saturating_add(size);
            let captures = Capture::find_copies(&**self.stream.driver(), addresses, start);
            captures.iter().for_each(|capture| allocation.add_capture(capture, None));
        }
    }
}

impl Stream {
    /// Calls `work` with this stream's `CUstream`, for it to queue a kernel or a library call. That
    /// work follows what is now queued on each operand's stream, and their later work follows it. A
    /// graph that captures it holds the operands. The CPU does not wait.
    ///
    /// No other thread can begin or end a capture on these streams meanwhile, because they are locked.
    /// So `work` may ask for addresses and lengths, but any other use of this crate may deadlock.
    ///
    /// ```
    /// use streamalloc::{AsOperand, MemoryPool};
    ///
    /// # let simulator = streamalloc::sim::Simulator::new();
    /// # let pool = MemoryPool::builder().simulator(&simulator).build()?;
    /// # let launch = |_, _| Ok(());
    /// let values = pool.bind(&pool.create_stream()?).zeroed::<f32>(1024)?;
    /// let compute = pool.create_stream()?;
    /// compute.submit(&[values.as_operand()], |handle| launch(handle, values.device_address()))?;
    /// # Ok::<(), streamalloc::Error>(())
    /// ```
    ///
    /// # Errors
    /// That of `work`, or as [`wait_for`](Self::wait_for).
    pub fn submit<T>(
        &self,
        operands: &[Operand<'_>],
        work: impl FnOnce(*mut c_void) -> Result<T>,
    ) -> Result<T> {
        let result = submit(self, operands, |submission, _| {
            let handle = submission.get_handle(WorkKind::Arbitrary).as_pointer();
            let was_submitting = IS_SUBMITTING.replace(true);
            // The other streams must follow the work that was queued before a panic.
            let result = catch_unwind(AssertUnwindSafe(|| work(handle)));
            IS_SUBMITTING.set(was_submitting);
            Ok(result)
        });
        result?.unwrap_or_else(|payload| resume_unwind(payload))
    }
}

/// As [`Stream::submit`], for this crate's own work. That also gets the capture that it is part of.
#[inline]
pub fn submit<'a, T>(
    target: &'a Stream,
    operands: &[Operand<'a>],
    work: impl FnOnce(&mut Submission<'a>, Option<&Arc<Capture>>) -> Result<T>,
) -> Result<T> {
    let streams = operands.iter().map(|operand| operand.stream);
    let is_capturable = operands.iter().all(|operand| operand.is_capturable);
    target.submit_with(streams.clone(), is_capturable, |submission, capture| {
        if let Some(capture) = capture {
            // A stream may have joined through another library's events.
            LaunchState::of(capture)
                .inspect(|graph| streams.chain([target]).for_each(|it| graph.add_fork(it)));
            operands.iter().for_each(|operand| operand.hold(capture));
            return work(submission, Some(capture));
        }
        let result = work(submission, None)?;
        // Another library begins its captures outside the lock, so one may have recorded the work.
        if submission.query_capture() != Ok(CaptureStatus::Idle)
            && let Ok(Some(capture)) = submission.find_capture()
        {
            operands.iter().for_each(|operand| operand.hold(&capture));
        }
        Ok(result)
    })
}
