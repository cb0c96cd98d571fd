//! Many copies between one host buffer and one device buffer, queued together.

use crate::buffer::allocation::{Allocation, Block};
use crate::buffer::host::Lendable;
use crate::buffer::operand::{Operand, submit};
use crate::buffer::span::Span;
use crate::buffer::{Transfer, TransferError};
use crate::driver::{CopyJob, Direction, Kernel};
use crate::stream::{SyncPoint, WorkKind};
use crate::{Error, MemoryPlacement::CpuPinned, Result};
use bytemuck::Pod;
use std::alloc::Layout;
use std::ptr::NonNull;

/// From this size on, the driver's copy engine is as fast as the kernel, and leaves the cores free.
const LARGE: usize = 4 << 20;
/// The same, where the driver takes them all in one call.
const LARGE_IF_BATCHED: usize = 1 << 20;
/// The same, for a copy that the kernel would make a byte at a time.
const LARGE_IF_SKEWED: usize = 64 << 10;
/// Fewer copies than this cost less than a launch does.
const LEAST_FOR_KERNEL: usize = 3;
/// The kernel's work is cut into about this many parts, one for a warp at a time.
const PARTS: usize = 2048;

/// One copy of a batch, counted in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyRange {
    /// Where it starts in the source.
    pub from: usize,
    /// Where it starts in the target.
    pub to: usize,
    /// Its length.
    pub len: usize,
}

/// Queues `ranges` between `host` and `device`, or nothing if any is bad.
///
/// # Safety
/// The side that is written may be.
pub unsafe fn start<T: Pod, B: Lendable<T>>(
    host: B,
    device: Operand<'_>,
    way: Direction,
    ranges: impl IntoIterator<Item = CopyRange>,
) -> Result<Transfer<T, B>, TransferError<B>> {
    let mut failure = None;
    let enqueue = |host: Operand<'_>| {
        let (to, from) = if way == Direction::Upload { (device, host) } else { (host, device) };
        let copies = resolve::<T>(to.span, from.span, ranges)?;
        let size = copies.iter().map(|copy| copy.size).sum();
        // SAFETY: the transfer owns the host side, the stream orders the other, and no two targets
        // overlap.
        Ok((unsafe { Batch::new(copies, device).enqueue(host, way, &mut failure) }?, size))
    };
    // SAFETY: a batch that has queued anything keeps its error for later.
    let mut transfer = unsafe { Transfer::start(host, device.stream, enqueue) }?;
    if let Some(error) = failure {
        error.report_to(&**device.pool.recorder());
        transfer.set_failure(error);
    }
    Ok(transfer)
}

fn resolve<T>(
    to: Span,
    from: Span,
    ranges: impl IntoIterator<Item = CopyRange>,
) -> Result<Vec<CopyJob>> {
    let ranges = ranges.into_iter();
    let mut copies = Vec::with_capacity(ranges.size_hint().0.min(1 << 20));
    for range in ranges {
        let address = |side: Span, start: usize| {
            side.slice::<T>(start..start.saturating_add(range.len)).map(|part| part.start)
        };
        let (to, from) = (address(to, range.to)?, address(from, range.from)?);
        copies.extend(
            Some(CopyJob { to, from, size: range.len * size_of::<T>() }).filter(|it| it.size > 0),
        );
    }
    if targets_overlap(&copies) {
        return Err(Error::InvalidArgument { reason: "two targets of a batch overlap" });
    }
    // Neighbours on both sides are one copy.
    copies.dedup_by(|next, run| {
        let is_next = (run.to + run.size, run.from + run.size) == (next.to, next.from);
        run.size += if is_next { next.size } else { 0 };
        is_next
    });
    Ok(copies)
}

fn targets_overlap(copies: &[CopyJob]) -> bool {
    // Sorting bare numbers is several times as fast as sorting the copies.
    let sorted = |key: fn(&CopyJob) -> usize| {
        let mut keys = Vec::from_iter(copies.iter().map(key));
        keys.sort_unstable();
        keys
    };
    blocks_repeat(copies).unwrap_or_else(|| {
        let (starts, ends) = (sorted(|copy| copy.to), sorted(|copy| copy.to + copy.size));
        ends.iter().zip(starts.iter().skip(1)).any(|(end, next)| end > next)
    })
}

/// Whether two targets are the same, where they are equal blocks on a grid, as a cache's are. None if
/// they are not, or lie so far apart that sorting is faster.
fn blocks_repeat(copies: &[CopyJob]) -> Option<bool> {
    let size = copies.first()?.size;
    let (low, high) =
        copies.iter().fold((!0, 0), |(low, high), it| (it.to.min(low), it.to.max(high)));
    let words = Some((high - low) / size / 64 + 1).filter(|&words| words <= 16 * copies.len())?;
    let mut seen = vec![0_u64; words];
    for copy in copies {
        let block = (copy.to - low) / size;
        if copy.size != size || low + block * size != copy.to {
            return None;
        }
        let (word, bit) = (&mut seen[block / 64], 1 << (block % 64));
        if *word & bit != 0 {
            return Some(true);
        }
        *word |= bit;
    }
    Some(false)
}

struct Batch<'a> {
    device: Operand<'a>,
    for_driver: Vec<CopyJob>,
    can_batch: bool,
    /// The kernel's copies, in pinned memory, and how many they are.
    table: Option<(NonNull<CopyJob>, usize)>,
    table_allocation: Allocation,
}

impl<'a> Batch<'a> {
    /// The driver makes all the copies if the kernel or its table is not to be had.
    fn new(mut copies: Vec<CopyJob>, device: Operand<'a>) -> Self {
        let stream = device.stream.state();
        let can_batch = stream.driver().can_batch_copies() && !stream.is_default();
        let large = if can_batch && !stream.is_announced() { LARGE_IF_BATCHED } else { LARGE };
        let is_small = |copy: &CopyJob| {
            copy.size
                < if (copy.to ^ copy.from).is_multiple_of(4) { large } else { LARGE_IF_SKEWED }
        };
        let small = || copies.iter().copied().filter(is_small);
        let is_worthwhile =
            small().nth(LEAST_FOR_KERNEL - 1).is_some() && stream.driver().load_kernels().is_ok();
        let table = is_worthwhile.then(|| tabulate(small(), device)).flatten();
        copies.retain(|copy| table.is_none() || !is_small(copy));
        Self {
            device,
            for_driver: copies,
            can_batch,
            table,
            table_allocation: Allocation::default(),
        }
    }

    /// An error after the first call goes to `failure`.
    ///
    /// # Safety
    /// Each copy's ranges are valid, and nothing else writes them until it has finished.
    unsafe fn enqueue(
        self,
        host: Operand<'_>,
        way: Direction,
        failure: &mut Option<Error>,
    ) -> Result<SyncPoint> {
        let (stream, driver) = (self.device.stream, self.device.stream.driver());
        let table = Operand { allocation: Some(&self.table_allocation), ..self.device };
        submit(stream, &[self.device, host, table], |submission, capture| {
            let handle = submission.get_handle(WorkKind::Internal);
            let kernel = self.table.iter().map(|&(table, count)| {
                let table = table.expose_provenance().get();
                // SAFETY: the caller's promise. The table is freed behind the stream.
                unsafe { driver.enqueue_kernel(handle, Kernel::CopyAll { table, count }) }
            });
            // The driver's batch cannot be captured.
            let per_call = if self.can_batch && capture.is_none() { usize::MAX } else { 1 };
            // SAFETY: the caller's promise.
            let copies = self.for_driver.chunks(per_call).map(|copies| unsafe {
                match *copies {
                    [copy] => driver.enqueue_copy(handle, way, copy),
                    _ => driver.enqueue_batch(handle, copies),
                }
            });
            let mut calls = kernel.chain(copies);
            calls.next().transpose()?;
            *failure = calls.find_map(Result::err);
            Ok(SyncPoint::after_work(submission, WorkKind::Internal))
        })
    }
}

/// Cuts the copies into parts, and writes those to a new pinned block.
fn tabulate(
    copies: impl Iterator<Item = CopyJob> + Clone,
    device: Operand<'_>,
) -> Option<(NonNull<CopyJob>, usize)> {
    let total: usize = copies.clone().map(|copy| copy.size).sum();
    let step = (total / PARTS).next_power_of_two().clamp(4 << 10, 256 << 10);
    let parts_of = |copy: CopyJob| (copy.size + step - 1) >> step.ilog2();
    let count = copies.clone().map(parts_of).sum();
    let layout = Layout::array::<CopyJob>(count).ok()?;
    let table = device.pool.pinned().allocate_if_possible(layout, device.stream)?.cast::<CopyJob>();
    let parts = copies.flat_map(|copy @ CopyJob { to, from, size }| {
        let part = move |at| CopyJob { to: to + at, from: from + at, size: step.min(size - at) };
        (0..parts_of(copy)).map(move |position| part(position * step))
    });
    // SAFETY: the block has room for every part.
    parts.enumerate().for_each(|(at, part)| unsafe { table.add(at).write(part) });
    Some((table, count))
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if let Some((table, count)) = self.table {
            let (start, size) = (table.addr().get(), count * size_of::<CopyJob>());
            let block = Block { placement: CpuPinned, start, size };
            block.free(
                self.device.pool,
                self.device.stream,
                std::mem::take(&mut self.table_allocation),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlaps_are_found_on_and_off_a_grid() {
        let (mut random, mut outcomes) =
            (fastrand::Rng::with_seed(1), std::collections::HashSet::new());
        for _ in 0..4000 {
            let (size, blocks, noise) =
                (random.usize(1..9), 4 << random.usize(..12), random.usize(..3));
            let copies = Vec::from_iter((0..random.usize(..8)).map(|_| CopyJob {
                to: 5 + random.usize(..blocks) * size + random.usize(..=noise / 2),
                from: 0,
                size: size + random.usize(..=noise % 2),
            }));
            let meet = |a: &CopyJob, b: &CopyJob| a.to < b.to + b.size && b.to < a.to + a.size;
            let expected =
                (0..copies.len()).any(|at| copies[..at].iter().any(|it| meet(it, &copies[at])));
            assert_eq!(targets_overlap(&copies), expected, "{copies:?}");
            outcomes.insert((expected, blocks_repeat(&copies).is_some()));
        }
        assert_eq!(outcomes.len(), 4);
    }
}
