//! One staged copy. The link wants large chunks and the CPU's cache wants few, so several threads
//! work on each chunk, a slice at a time.

use super::ring::{Chunk, Ring};
use super::streaming;
use crate::buffer::operand::{Operand, submit};
use crate::driver::{CopyJob, Direction};
use crate::stream::WorkKind;
use crate::sync::{Arc, CopyPool, Mutex, Ordering::Relaxed, plain::AtomicUsize};
use crate::{Error, Result, Stream};
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::time::Duration;

/// What a thread takes at a time.
const SLICE: usize = 256 << 10;
/// Waking a thread for less than this costs more than it saves.
const BYTES_PER_THREAD: usize = 2 * SLICE;
/// Opening a chunk holds up the other threads for about as long as the link takes over one. If they
/// slept through that, they would wake one by one, and most would miss the chunk.
const LOCK_SPIN: Duration = Duration::from_micros(250);
/// The link idles until the first chunk is full, so a copy is cut into about this many.
const LEAST_CHUNKS: usize = 4;
/// The driver copies an upload of up to this size into its own queue, even from pinned memory. A chunk
/// would only add a copy.
const LARGEST_DIRECT: usize = 24 << 10;
/// Uploads of these sizes write past the cores' own caches, from which the GPU reads slowly. A larger
/// one would be held up by the memory bus.
const STREAMED_UPLOADS: Range<usize> = LARGEST_DIRECT + 1..64 << 20;
/// A target this large would not stay in the CPU's cache, so its writes go past it.
const STREAMED_DOWNLOAD: usize = 8 << 20;

pub struct Job<'a> {
    pub ring: &'a Ring,
    pub threads: &'a mut CopyPool,
    pub wrapped_stream: &'a mut Option<Stream>,
    pub progress: Option<&'a (dyn Fn(usize) + Send + Sync)>,
}

/// How a copy is cut up. The chunks and slices are powers of two.
#[derive(Clone, Copy)]
struct Plan {
    size: usize,
    chunk: usize,
    slice: usize,
}

/// A chunk that threads are working on. The last of them closes it.
struct OpenChunk<'a> {
    chunk: Chunk<'a>,
    address: usize,
    /// Where it lies in the copy.
    offset: usize,
    /// Bytes that are not done. Only the last thread reads it, after all have let go.
    left: AtomicUsize,
}

impl<'a> Job<'a> {
    fn plan(&mut self, device: Operand<'_>, size: usize, chunks: usize) -> Result<Plan> {
        if device.stream.is_capturing()? {
            return Err(Error::Capturing { action: "stage a copy" });
        }
        if device.allocation.is_none() {
            *self.wrapped_stream = Some(device.stream.clone());
        }
        let chunk = self.ring.chunk_size(size / chunks);
        Ok(Plan { size, chunk, slice: chunk.min(SLICE) })
    }

    pub fn upload(&mut self, device: Operand<'_>, source: &[u8]) -> Result<()> {
        let plan = self.plan(device, source.len(), LEAST_CHUNKS)?;
        if (1..=LARGEST_DIRECT).contains(&plan.size) && upload_directly(device, source)? {
            self.progress.inspect(|progress| progress(plan.size));
            return Ok(());
        }
        let copy = copier(STREAMED_UPLOADS.contains(&plan.size));
        self.fill_and_upload(device, plan, |offset, slice| {
            copy(slice, &source[offset..][..slice.len()]);
            Ok(())
        })
    }

    /// `read` is given each slice, and its offset. The ranges of a file come one after another, so the
    /// link is busy already, and the chunks are as large as they can be.
    pub fn upload_file(
        &mut self,
        device: Operand<'_>,
        size: usize,
        read: impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let plan = self.plan(device, size, 1)?;
        self.fill_and_upload(device, plan, read)
    }

    fn fill_and_upload<E: From<Error> + Send>(
        &mut self,
        device: Operand<'_>,
        plan: Plan,
        fill: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let (ring, size) = (self.ring, plan.size);
        let open = |offset: usize| ring.take(plan.chunk.min(size - offset));
        let close = |chunk: Chunk<'a>, offset| {
            // SAFETY: the target is mutable and has `size` bytes, and every slice has been filled.
            unsafe { chunk.start(device, offset, Direction::Upload) }.map(|it| it.put_back())
        };
        self.spread(plan, (0..size).step_by(plan.slice), open, fill, close)
    }

    pub fn download(&mut self, device: Operand<'_>, target: &mut [u8]) -> Result<()> {
        let (ring, size) = (self.ring, target.len());
        let (plan, mut flights) = (self.plan(device, size, LEAST_CHUNKS)?, VecDeque::new());
        let open = |offset: usize| {
            for next in (offset + flights.len() * plan.chunk..size).step_by(plan.chunk) {
                let len = plan.chunk.min(size - next);
                let chunk =
                    if next == offset { Some(ring.take(len)) } else { ring.take_spare(len) };
                let Some(chunk) = chunk else { break };
                // SAFETY: the source has as many bytes as the target.
                flights.push_back(unsafe { chunk?.start(device, next, Direction::Download) }?);
            }
            flights.pop_front().expect("this chunk has been started").wait()
        };
        let copy = copier(size >= STREAMED_DOWNLOAD);
        let empty = |part: &mut [u8], slice: &mut [u8]| {
            copy(part, slice);
            Ok(())
        };
        let close = |chunk: Chunk<'a>, _| {
            chunk.put_back();
            Ok(())
        };
        self.spread(plan, target.chunks_mut(plan.slice), open, empty, close)
    }

    /// Has the threads `work` on each of `parts` with its slice, until one fails. Chunks are opened
    /// in order, and closed once all their slices are done. Both are given the chunk's offset.
    fn spread<P: Send, E: From<Error> + Send>(
        &mut self,
        plan: Plan,
        parts: impl Iterator<Item = P> + Send,
        mut open: impl FnMut(usize) -> Result<Chunk<'a>> + Send,
        work: impl Fn(P, &mut [u8]) -> Result<(), E> + Sync,
        close: impl Fn(Chunk<'a>, usize) -> Result<()> + Sync,
    ) -> Result<(), E> {
        let mut current = None;
        let deal = move |(offset, part): (usize, P)| -> Result<_> {
            let shared = match current.take() {
                Some(shared) => shared,
                None => Arc::new(OpenChunk::new(open(offset)?, offset)),
            };
            let start = offset - shared.offset;
            let end = shared.chunk.len().min(start + plan.slice);
            current = (end < shared.chunk.len()).then(|| shared.clone());
            Ok((shared, start..end, part))
        };
        let slices = Mutex::new(Ok((0..plan.size).step_by(plan.slice).zip(parts).map(deal)));
        let next = || {
            let mut slices = slices.lock_spinning(LOCK_SPIN);
            let dealt = slices.as_mut().ok()?.next()?;
            dealt.map_err(|error| *slices = Err(E::from(error))).ok()
        };
        let progress = self.progress;
        let take_turns = || -> Result<(), E> {
            while let Some((shared, range, part)) = next() {
                // SAFETY: each slice is dealt once.
                unsafe { shared.with_slice(range, |slice| work(part, slice)) }?;
                if let Some((chunk, offset)) = Arc::into_inner(shared).and_then(OpenChunk::finish) {
                    let len = chunk.len();
                    close(chunk, offset)?;
                    progress.inspect(|progress| progress(len));
                }
            }
            Ok(())
        };
        self.threads.run(plan.size / BYTES_PER_THREAD, || {
            if let Err(error) = take_turns()
                && let slices @ Ok(_) = &mut *slices.lock()
            {
                *slices = Err(error);
            }
        })?;
        slices.into_inner().map(drop)
    }
}

fn copier(is_streamed: bool) -> fn(&mut [u8], &[u8]) {
    if is_streamed { streaming::copy } else { <[u8]>::copy_from_slice }
}

/// Returns whether the driver took it.
fn upload_directly(device: Operand<'_>, source: &[u8]) -> Result<bool> {
    let (from, size) = (source.as_ptr().expose_provenance(), source.len());
    let copy = CopyJob { to: device.span.start, from, size };
    submit(device.stream, &[device.uncapturable()], |submission, _| {
        let handle = submission.get_handle(WorkKind::Transfer(size));
        // SAFETY: the target is mutable and as long as the source, and its stream is not capturing.
        unsafe { submission.driver().upload_pageable(handle, copy) }
    })
}

impl<'a> OpenChunk<'a> {
    fn new(mut chunk: Chunk<'a>, offset: usize) -> Self {
        Self { address: chunk.address(), left: chunk.len().into(), chunk, offset }
    }

    /// # Safety
    /// The range lies in the chunk, and overlaps no other that is given.
    unsafe fn with_slice<E>(
        &self,
        range: Range<usize>,
        work: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = with_exposed_provenance_mut::<u8>(self.address + range.start);
        // SAFETY: the caller's promise. A chunk that is not fresh is initialised.
        work(unsafe {
            if self.chunk.is_fresh() {
                start.write_bytes(0, range.len());
            }
            std::slice::from_raw_parts_mut(start, range.len())
        })?;
        self.left.fetch_sub(range.len(), Relaxed);
        Ok(())
    }

    /// The chunk and its offset, unless a slice has failed or was never dealt.
    fn finish(self) -> Option<(Chunk<'a>, usize)> {
        (self.left.into_inner() == 0).then_some((self.chunk, self.offset))
    }
}
