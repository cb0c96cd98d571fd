//! The pinned chunks that copies pass through, oldest first.

use crate::buffer::operand::Operand;
use crate::buffer::span::Span;
use crate::buffer::{PinnedAdaptor, PinnedVec, Transfer};
use crate::driver::Direction;
use crate::heap::PAGE;
use crate::sync::Mutex;
use crate::{MemoryPlacement::CpuPinned, Result};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

/// Copies of this size reach the link's speed. Those of an eighth of it get seven eighths.
const LARGEST_CHUNK: usize = 8 << 20;
/// No chunk is made smaller than this, if the budget allows.
const SMALLEST_CHUNK: usize = 256 << 10;
/// Two for the threads to work on, and enough to keep the link busy between one copy and the next.
const CHUNKS: usize = 6;

/// More would not stay in the CPU's cache, and each byte would then cross the memory bus three times.
const MOST_BUDGET: usize = CHUNKS * LARGEST_CHUNK;
const LEAST_BUDGET: usize = 2 * PAGE;

/// Its bytes are initialised up to its capacity, or will be once its transfer ends.
enum Slot {
    Unmade,
    Idle(PinnedVec<u8>),
    Busy(Transfer<u8>),
}

pub struct Ring {
    pinned: PinnedAdaptor,
    count: usize,
    largest: usize,
    oldest: Mutex<Receiver<Slot>>,
    newest: SyncSender<Slot>,
}

/// A place in the ring. Dropping it gives that back.
struct Place<'a> {
    ring: &'a Ring,
    slot: Slot,
}

/// A chunk that is out of the ring, and that no work uses. Dropping it frees its memory.
pub struct Chunk<'a> {
    bytes: PinnedVec<u8>,
    /// It is initialised only beyond its length.
    is_fresh: bool,
    place: Place<'a>,
}

/// A chunk on its way to or from the device.
pub struct Flight<'a> {
    transfer: Transfer<u8>,
    place: Place<'a>,
}

impl Ring {
    pub fn new(pinned: PinnedAdaptor, budget: usize) -> Self {
        let budget = budget.clamp(LEAST_BUDGET, MOST_BUDGET);
        let count = CHUNKS.min(budget / PAGE);
        let largest = 1 << (budget / count).ilog2();
        let (newest, oldest) = sync_channel(count);
        (0..count).for_each(|_| _ = newest.send(Slot::Unmade));
        Self { pinned, count, largest, oldest: Mutex::new(oldest), newest }
    }

    pub fn with_budget(self, budget: usize) -> Self {
        Self::new(self.pinned, budget)
    }

    pub fn capacity(&self) -> usize {
        self.count * self.largest
    }

    /// The size of the chunks that hold `len` bytes, or else of the largest. It is a power of two.
    pub fn chunk_size(&self, len: usize) -> usize {
        len.max(SMALLEST_CHUNK).min(self.largest).next_power_of_two()
    }

    /// Waits for the oldest chunk, and gives it `len` bytes.
    pub fn take(&self, len: usize) -> Result<Chunk<'_>> {
        let slot = self.oldest.lock().recv().unwrap_or(Slot::Unmade);
        self.prepare(slot, len)
    }

    /// As `take`, or None if every chunk is out.
    pub fn take_spare(&self, len: usize) -> Option<Result<Chunk<'_>>> {
        let slot = self.oldest.lock().try_recv().ok()?;
        Some(self.prepare(slot, len))
    }

    fn prepare(&self, slot: Slot, len: usize) -> Result<Chunk<'_>> {
        let place = Place { ring: self, slot: Slot::Unmade };
        let used = match slot {
            Slot::Busy(transfer) => Some(transfer.wait()?),
            Slot::Idle(bytes) => Some(bytes),
            Slot::Unmade => None,
        };
        let used = used.filter(|bytes| bytes.capacity() >= len);
        let is_fresh = used.is_none();
        let mut bytes = used.map_or_else(|| self.allocate(len), Ok)?;
        // SAFETY: it has the capacity, and nobody reads a fresh chunk before it has been written.
        unsafe { bytes.set_len(len) };
        if is_fresh {
            bytes.spare_capacity_mut().fill(std::mem::MaybeUninit::new(0));
        }
        Ok(Chunk { bytes, is_fresh, place })
    }

    fn allocate(&self, len: usize) -> Result<PinnedVec<u8>> {
        let size = self.chunk_size(len);
        if size == LARGEST_CHUNK {
            let pool = self.pinned.underlying_allocator().pool();
            pool.core().arena(CpuPinned).grow_ahead(self.capacity());
        }
        PinnedVec::try_with_capacity_in(size, self.pinned.clone())
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        _ = self.ring.newest.send(std::mem::replace(&mut self.slot, Slot::Unmade));
    }
}

impl<'a> Chunk<'a> {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_fresh(&self) -> bool {
        self.is_fresh
    }

    pub fn address(&mut self) -> usize {
        self.bytes.as_mut_ptr().expose_provenance()
    }

    /// Starts copying it to or from the bytes of `device` at `offset`.
    ///
    /// # Safety
    /// They lie in `device`. For an upload they may be written, and the chunk has been.
    pub unsafe fn start(
        self,
        device: Operand<'_>,
        offset: usize,
        way: Direction,
    ) -> Result<Flight<'a>> {
        let span = Span { start: device.span.start + offset, len: self.len() };
        // SAFETY: the caller's promise.
        let transfer = unsafe {
            Transfer::copy(self.bytes, Ok(Operand { span, ..device.uncapturable() }), way)
        }?;
        Ok(Flight { transfer, place: self.place })
    }

    /// A fresh one is freed instead.
    pub fn put_back(mut self) {
        if !self.is_fresh {
            self.place.slot = Slot::Idle(self.bytes);
        }
    }
}

impl<'a> Flight<'a> {
    pub fn wait(self) -> Result<Chunk<'a>> {
        Ok(Chunk { bytes: self.transfer.wait()?, is_fresh: false, place: self.place })
    }

    pub fn put_back(mut self) {
        self.place.slot = Slot::Busy(self.transfer);
    }
}
