//! Operations on pinned vectors, their parts and their transfers.

use crate::shadow::{Effect, Shadow};
use crate::totals::Counter;
use crate::worker::{Worker, push_bounded, take_random};
use futures_lite::future::{block_on, poll_once};
use streamalloc::{CopyRange, HostBuffer, HostBufferMut, Stream};
use streamalloc::{PinnedPiece, PinnedSlice, PinnedVec, Transfer, TransferError};

/// The limit on each of the lists `idle` and `pending`.
const MAX_LIST_LEN: usize = 6;

pub struct ModelTransfer<B: HostBuffer<u32>> {
    pub transfer: Transfer<u32, B>,
    /// The shadow of the host buffer.
    pub shadow: Shadow,
    pub stream: Stream,
}

/// The host buffers of one type.
pub struct HostSet<B: HostBuffer<u32>> {
    idle: Vec<(B, Shadow)>,
    pending: Vec<ModelTransfer<B>>,
    /// The transfers of the current capture.
    pub captured: Vec<ModelTransfer<B>>,
}

impl<B: HostBuffer<u32>> Default for HostSet<B> {
    fn default() -> Self {
        Self { idle: Vec::new(), pending: Vec::new(), captured: Vec::new() }
    }
}

#[derive(Default)]
pub struct HostBuffers {
    pub vectors: HostSet<PinnedVec<u32>>,
    pub pieces: HostSet<PinnedPiece<u32>>,
    pub slices: HostSet<PinnedSlice<u32>>,
}

type Selector<B> = fn(&mut HostBuffers) -> &mut HostSet<B>;
const VECTORS: Selector<PinnedVec<u32>> = |host| &mut host.vectors;
const PIECES: Selector<PinnedPiece<u32>> = |host| &mut host.pieces;
const SLICES: Selector<PinnedSlice<u32>> = |host| &mut host.slices;

type TransferResult<B> = Result<Transfer<u32, B>, TransferError<B>>;

impl Worker<'_> {
    /// Consecutive values from a random start, so that stale or misplaced data does not match.
    pub fn generate_values(&mut self, len: usize) -> Vec<u32> {
        (self.rng.u32(..1 << 31)..).take(len).collect()
    }

    pub fn create_vector(&mut self) -> Option<(PinnedVec<u32>, Shadow)> {
        let (stream, len) = (self.choose_stream()?, self.choose_len());
        let mut vector = self.check_result(self.context.pool.bind(&stream).vec(len))?;
        let values = self.generate_values(len);
        vector.extend_from_slice(&values);
        Some((vector, Shadow::new(values)))
    }

    fn add_idle<B: HostBuffer<u32>>(&mut self, select: Selector<B>, host: B, shadow: Shadow) {
        self.verify_values(host.as_ref(), &shadow);
        push_bounded(&mut self.rng, &mut select(&mut self.host).idle, MAX_LIST_LEN, (host, shadow));
    }

    fn take_idle<B: HostBuffer<u32>>(&mut self, select: Selector<B>) -> Option<(B, Shadow)> {
        let (host, shadow) = take_random(&mut self.rng, &mut select(&mut self.host).idle)?;
        self.verify_values(host.as_ref(), &shadow);
        Some((host, shadow))
    }

    /// Creates, grows, splits, freezes or slices a host buffer.
    pub fn change_host_buffers(&mut self) -> Option<()> {
        match self.rng.u32(..6) {
            0 | 1 => {
                let (vector, shadow) = self.create_vector()?;
                self.add_idle(VECTORS, vector, shadow);
            }
            2 => {
                let ((mut vector, shadow), count) = (self.take_idle(VECTORS)?, self.choose_len());
                self.check_result(vector.try_reserve(count))?;
                let values = self.generate_values(count);
                vector.extend_from_slice(&values);
                self.add_idle(VECTORS, vector, Shadow::new([shadow.to_vec(), values].concat()));
            }
            3 => {
                let (vector, mut shadow) = self.create_vector()?;
                let (mut piece, index) = (vector.into_piece(), self.rng.choice(1..shadow.len())?);
                self.add_idle(PIECES, piece.split_off(index).unwrap(), shadow.split_off(index));
                self.add_idle(PIECES, piece, shadow);
            }
            4 => {
                let (piece, shadow) = self.take_idle(PIECES)?;
                self.add_idle(SLICES, piece.freeze(), shadow);
            }
            _ => {
                let (vector, shadow) = self.take_idle(VECTORS)?;
                let (slice, range) = (vector.freeze(), self.choose_range(shadow.len()));
                self.add_idle(SLICES, slice.slice(range.clone()).unwrap(), shadow.slice(range));
                self.add_idle(SLICES, slice, shadow);
            }
        }
        Some(())
    }

    pub fn start_transfer(&mut self) -> Option<()> {
        match self.rng.u32(..5) {
            0 => self.start_upload(VECTORS),
            1 => self.start_upload(PIECES),
            2 => self.start_upload(SLICES),
            3 => self.start_download(VECTORS),
            _ => self.start_download(PIECES),
        }
    }

    /// Returns ranges whose targets are disjoint. A single range covers the shorter side.
    fn choose_copy_ranges(&mut self, target_len: usize, source_len: usize) -> Vec<CopyRange> {
        let count = self.rng.choice([1, 1, 2, 9]).unwrap().min(target_len);
        let stride = target_len / count;
        let max_len = stride.min(source_len);
        let len = if count == 1 { max_len } else { self.rng.usize(1..=max_len) };
        let choose_range = |index| CopyRange {
            from: self.rng.usize(..=source_len - len),
            to: index * stride + self.rng.usize(..=stride - len),
            len,
        };
        (0..count).map(choose_range).collect()
    }

    fn submit_copies(&mut self, target: &Shadow, source: &Shadow, ranges: &[CopyRange]) {
        for &CopyRange { from, to, len } in ranges {
            let (target, source) = (target.slice(to..to + len), source.slice(from..from + len));
            self.submit_effect(Effect::Copy { target, source });
        }
    }

    fn start_upload<B: HostBuffer<u32>>(&mut self, select: Selector<B>) -> Option<()> {
        let (index, (host, source)) = (self.choose_buffer()?, self.take_idle(select)?);
        let target = self.buffers[index].shadow.clone();
        let ranges = self.choose_copy_ranges(target.len(), source.len());
        let device = &mut self.buffers[index].device;
        let result = match ranges[..] {
            [CopyRange { to, len, .. }] if len == source.len() => device.upload(to..to + len, host),
            _ => device.upload_ranges(ranges.clone(), host),
        };
        self.track_transfer(select, index, result, &source)?;
        self.submit_copies(&target, &source, &ranges);
        Some(())
    }

    fn start_download<B: HostBufferMut<u32>>(&mut self, select: Selector<B>) -> Option<()> {
        let (index, (host, target)) = (self.choose_buffer()?, self.take_idle(select)?);
        let source = self.buffers[index].shadow.clone();
        let ranges = self.choose_copy_ranges(target.len(), source.len());
        let device = &self.buffers[index].device;
        let result = match ranges[..] {
            [CopyRange { from, len, .. }] if len == target.len() => {
                device.download(from..from + len, host)
            }
            _ => device.download_ranges(ranges.clone(), host),
        };
        self.track_transfer(select, index, result, &target)?;
        self.submit_copies(&target, &source, &ranges);
        Some(())
    }

    /// Downloads a whole buffer into a new vector, which in a capture starts as zeroes.
    pub fn download_buffer(&mut self) -> Option<()> {
        let (stream, index) = (self.choose_stream()?, self.choose_buffer()?);
        let source = self.buffers[index].shadow.clone();
        let result = self.context.pool.bind(&stream).download(&self.buffers[index].device);
        let (transfer, target) = (self.check_result(result)?, Shadow::zeroed(source.len()));
        self.track_transfer(VECTORS, index, Ok(transfer), &target)?;
        self.submit_effect(Effect::Copy { target, source });
        Some(())
    }

    /// Stores an accepted transfer. A refused one must return its host buffer unchanged.
    #[track_caller]
    fn track_transfer<B: HostBuffer<u32>>(
        &mut self,
        select: Selector<B>,
        buffer_index: usize,
        result: TransferResult<B>,
        shadow: &Shadow,
    ) -> Option<()> {
        let result = result.map_err(|TransferError { error, buffer }| {
            self.add_idle(select, buffer, shadow.clone());
            error
        });
        let stream = self.buffers[buffer_index].device.stream().clone();
        let transfer = self.check_result(result)?;
        let entry = ModelTransfer { transfer, shadow: shadow.clone(), stream };
        let set = select(&mut self.host);
        match self.recording {
            Some(_) => set.captured.push(entry),
            None => push_bounded(&mut self.rng, &mut set.pending, MAX_LIST_LEN, entry),
        }
        self.count(Counter::Transfers);
        Some(())
    }

    pub fn finish_transfer(&mut self) -> Option<()> {
        match self.rng.u32(..5) {
            0 => self.finish_transfer_of(SLICES),
            1 => self.finish_transfer_of(PIECES),
            _ => self.finish_transfer_of(VECTORS),
        }
    }

    /// Drops, polls, awaits or waits for a transfer. An accepted transfer must never fail.
    fn finish_transfer_of<B: HostBuffer<u32>>(&mut self, select: Selector<B>) -> Option<()> {
        let pending = &mut select(&mut self.host).pending;
        let mut entry = take_random(&mut self.rng, pending)?;
        let result = match self.rng.u32(..8) {
            0 => return None,
            1..4 => match block_on(poll_once(&mut entry.transfer)) {
                Some(result) => result,
                None => {
                    pending.push(entry);
                    return None;
                }
            },
            choice => {
                self.stalls.clear();
                if choice < 6 { block_on(entry.transfer) } else { entry.transfer.wait() }
            }
        };
        self.add_idle(select, result.expect("an accepted transfer failed"), entry.shadow);
        Some(())
    }

    pub fn verify_host_buffers(&mut self) {
        self.verify_host_set(VECTORS);
        self.verify_host_set(PIECES);
        self.verify_host_set(SLICES);
    }

    fn verify_host_set<B: HostBuffer<u32>>(&mut self, select: Selector<B>) {
        while let Some(entry) = select(&mut self.host).pending.pop() {
            self.verify_values(entry.transfer.wait().unwrap().as_ref(), &entry.shadow);
        }
        while self.take_idle(select).is_some() {}
    }
}
