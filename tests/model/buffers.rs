//! Buffers, their parts and their transfers, against plain vectors that change at once.
//!
//! Streams are stalled at random, and every new buffer is written. So memory that is handed out early,
//! or work that runs out of order, shows as a wrong value.

use super::input::Input;
use crate::support::subject::{Subject, eventually};
use crate::support::{Rig, Stall};
use futures_lite::future::{block_on, poll_once};
use std::ops::Range;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{
    BoundPool, CopyRange, DeviceBuffer, PinnedPiece, PinnedSlice, PinnedVec, Stager, Transfer,
};

/// With the values that it has, or will have once its work has run.
type Known<B> = (B, Vec<u32>);

/// Stalls come first: after a panic they must go before the pool, whose drop waits for them.
struct Model<'a> {
    stalls: Vec<Stall>,
    devices: Vec<Known<DeviceBuffer<u32>>>,
    pieces: Vec<Known<PinnedPiece<u32>>>,
    slices: Vec<Known<PinnedSlice<u32>>>,
    transfers: Vec<Known<Transfer<u32, PinnedPiece<u32>>>>,
    lanes: Vec<BoundPool>,
    stager: Stager,
    subject: Subject,
    rig: &'a Rig,
    input: Input<'a>,
    last_value: u32,
    checked: usize,
}

/// Returns how many values were checked.
pub fn run(rig: &Rig, input: &[u8]) -> usize {
    let subject = Subject::new(rig.builder());
    let mut model = Model {
        stalls: Vec::new(),
        devices: Vec::new(),
        pieces: Vec::new(),
        slices: Vec::new(),
        transfers: Vec::new(),
        lanes: (0..3).map(|_| subject.bind(&subject.create_stream().unwrap())).collect(),
        stager: subject.stager().unwrap().with_threads(1).with_budget(16 << 10),
        subject,
        rig,
        input: Input(input),
        last_value: 0,
        checked: 0,
    };
    // Loading the kernels would wait for a stall.
    model.look_up();
    while !model.input.0.is_empty() {
        model.step();
    }
    model.finish()
}

fn take<T>(input: &mut Input<'_>, list: &mut Vec<T>) -> Option<T> {
    input.position(list).map(|at| list.swap_remove(at))
}

impl Model<'_> {
    fn step(&mut self) {
        let gpu = self.lanes[self.input.below(3)].clone();
        match self.input.below(24) {
            0 | 1 => self.add_device(&gpu),
            2 | 3 => self.add_piece(&gpu),
            4 => self.add_slice(),
            5 | 6 => self.reshape_device(&gpu),
            7 => self.split_piece(),
            8 | 9 => self.move_piece(),
            10 | 11 => self.upload_slice(),
            12 | 13 => self.copy_on_device(),
            14 => self.end_transfer(),
            15 => drop(take(&mut self.input, &mut self.transfers)),
            16 => drop(take(&mut self.input, &mut self.devices)),
            17 => drop(take(&mut self.input, &mut self.pieces)),
            18 => drop(take(&mut self.input, &mut self.slices)),
            19 if self.stalls.len() < 3 => self.stalls.push(self.rig.stall(gpu.stream())),
            19 | 20 => drop(take(&mut self.input, &mut self.stalls)),
            21 if self.input.one_in(4) => self.stage(),
            22 if self.input.one_in(8) => self.look_up(),
            23 if self.input.one_in(8) => {
                self.lanes[0] = self.subject.bind(&self.subject.create_stream().unwrap())
            }
            _ => gpu.stream().flush().unwrap(),
        }
    }

    /// Few sizes, so that a freed block is soon taken again.
    fn new_values(&mut self) -> Vec<u32> {
        let len = self.input.pick(&[0, 7, 256, 256, 1024, 20_000]);
        self.last_value += len;
        (self.last_value - len..self.last_value).collect()
    }

    fn range(&mut self, len: usize) -> Range<usize> {
        let [a, b] =
            [(); 2].map(|()| self.input.pick(&[0, 1, 5, len / 3, len / 2, len, len]).min(len));
        a.min(b)..a.max(b)
    }

    /// One range, or many with targets that do not overlap.
    fn ranges(&mut self, to: usize, from: usize) -> Vec<CopyRange> {
        let count = self.input.pick(&[1, 1, 2, 9]);
        let len = (to / count).min(from).min(self.input.pick(&[1, 3, 64, usize::MAX]));
        let range = |at| CopyRange { from: self.range(from - len).end, to: at * (to / count), len };
        (0..count).rev().map(range).collect()
    }

    fn assert_equal(&mut self, values: &[u32], expected: &[u32]) {
        assert!(values == expected, "{:?} is not {:?}", values.first(), expected.first());
        self.checked += values.len();
    }

    fn add_device(&mut self, gpu: &BoundPool) {
        let values = self.new_values();
        let host = PinnedVec::from_slice_in(&values, gpu.pinned());
        let mut buffer = block_on(gpu.zeroed_when_room(0)).unwrap();
        buffer.extend_from_pinned(host).unwrap();
        self.devices.push((buffer, values));
    }

    fn add_piece(&mut self, gpu: &BoundPool) {
        let values = self.new_values();
        if self.input.one_in(4) {
            // Whether or not it has been served, giving up loses nothing.
            drop(block_on(poll_once(gpu.vec_when_room::<u32>(4 * values.len()))));
        }
        let mut host = block_on(gpu.vec_when_room(values.len())).unwrap();
        host.extend_from_slice(&values);
        self.pieces.push((host.into_piece(), values));
    }

    fn add_slice(&mut self) {
        // On a GPU, unregistering behind a stall would hold up every fence.
        let slice = if self.input.one_in(3) && matches!(self.rig, Rig::Simulator(_)) {
            let values = self.new_values();
            Some((self.subject.register(values.clone()).unwrap(), values))
        } else if let Some(at) = self.input.position(&self.slices).filter(|_| self.input.one_in(2))
        {
            let range = self.range(self.slices[at].1.len());
            Some((
                self.slices[at].0.slice(range.clone()).unwrap(),
                self.slices[at].1[range].to_vec(),
            ))
        } else {
            take(&mut self.input, &mut self.pieces).map(|(piece, values)| (piece.freeze(), values))
        };
        self.slices.extend(slice);
    }

    fn split_piece(&mut self) {
        let Some((mut piece, mut values)) = take(&mut self.input, &mut self.pieces) else { return };
        self.assert_equal(&piece, &values);
        let at = self.range(values.len()).end;
        self.pieces.push((piece.split_off(at).unwrap(), values.split_off(at)));
        self.pieces.push((piece, values));
    }

    fn reshape_device(&mut self, gpu: &BoundPool) {
        let Some((mut buffer, mut values)) = take(&mut self.input, &mut self.devices) else {
            return;
        };
        let range = self.range(values.len());
        match self.input.below(6) {
            0 | 1 => self
                .devices
                .push((buffer.split_off(range.end).unwrap(), values.split_off(range.end))),
            2 => (buffer.truncate(range.end), values.truncate(range.end)).0,
            3 => {
                (
                    buffer.extend_zeroed(range.len()).unwrap(),
                    values.resize(values.len() + range.len(), 0),
                )
                    .0
            }
            4 => self.devices.push((
                buffer.slice(range.clone()).unwrap().try_clone().unwrap(),
                values[range].to_vec(),
            )),
            _ => {}
        }
        buffer.move_to(gpu.stream()).unwrap();
        self.devices.push((buffer, values));
    }

    fn move_piece(&mut self) {
        let Some(at) = self.input.position(&self.devices) else { return };
        let Some((piece, mut host)) = take(&mut self.input, &mut self.pieces) else { return };
        let (is_upload, len) = (self.input.one_in(2), self.devices[at].1.len());
        let ranges =
            if is_upload { self.ranges(len, host.len()) } else { self.ranges(host.len(), len) };
        let (buffer, values) = &mut self.devices[at];
        let transfer = match (is_upload, host.len() <= len && self.input.one_in(2)) {
            (true, true) => {
                (values[..host.len()].copy_from_slice(&host), buffer.upload(..host.len(), piece)).1
            }
            (false, true) => {
                (host = values[..host.len()].to_vec(), buffer.download(..host.len(), piece)).1
            }
            (true, false) => (copy(values, &host, &ranges), buffer.upload_ranges(ranges, piece)).1,
            (false, false) => {
                (copy(&mut host, values, &ranges), buffer.download_ranges(ranges, piece)).1
            }
        };
        self.transfers.push((transfer.unwrap(), host));
    }

    fn upload_slice(&mut self) {
        let Some((at, from)) =
            self.input.position(&self.devices).zip(self.input.position(&self.slices))
        else {
            return;
        };
        let (slice, host) = self.slices[from].clone();
        let ranges = self.ranges(self.devices[at].1.len(), host.len());
        let (buffer, values) = &mut self.devices[at];
        copy(values, &host, &ranges);
        let stream = buffer.stream().clone();
        let upload =
            || buffer.upload_ranges(ranges, slice).map(drop).map_err(streamalloc::Error::from);
        // CUDA may wait for running kernels when it builds or destroys a graph.
        if self.input.one_in(4) && (self.stalls.is_empty() || matches!(self.rig, Rig::Simulator(_)))
        {
            stream.capture(upload).unwrap().launch(&stream).unwrap();
            // Until the graph is known to be gone, the buffer could not move to grow.
            self.devices[at].0 = self.devices[at].0.clone();
        } else {
            upload().unwrap();
        }
    }

    fn copy_on_device(&mut self) {
        let Some((mut buffer, mut values)) = take(&mut self.input, &mut self.devices) else {
            return;
        };
        if let Some(at) = self.input.position(&self.devices) {
            let range = self.ranges(values.len(), self.devices[at].1.len())[0];
            let (source, known) = &self.devices[at];
            let mut back = buffer.split_at_mut(range.to).unwrap().1;
            back.copy_from(..range.len, &source.slice(range.from..).unwrap(), ..range.len).unwrap();
            copy(&mut values, known, &[range]);
        }
        self.devices.push((buffer, values));
    }

    fn end_transfer(&mut self) {
        let Some((mut transfer, values)) = take(&mut self.input, &mut self.transfers) else {
            return;
        };
        let piece = match block_on(poll_once(&mut transfer)) {
            Some(finished) => finished.unwrap(),
            None if self.stalls.is_empty() => block_on(transfer).unwrap(),
            None => return self.transfers.push((transfer, values)),
        };
        self.assert_equal(&piece, &values);
        self.pieces.push((piece, values));
    }

    fn stage(&mut self) {
        let Some((mut buffer, values)) = take(&mut self.input, &mut self.devices) else { return };
        self.stalls.clear();
        let mut read = vec![0; values.len()];
        self.stager.download(&buffer, &mut read).unwrap();
        self.assert_equal(&read, &values);
        read.reverse();
        self.stager.upload(&mut buffer, &read).unwrap();
        self.devices.push((buffer, read));
    }

    /// The map, its keys and the answers may each be on another stream.
    fn look_up(&mut self) {
        let [a, b, c] = [(); 3].map(|()| self.lanes[self.input.below(3)].clone());
        let new = || (a.zeroed(1).unwrap(), vec![0]);
        let (keys, known) = take(&mut self.input, &mut self.devices).unwrap_or_else(new);
        let mut map = a.map();
        map.extend(known.iter().step_by(2).take(100).map(|&key| (key, !key)));
        let expected = known.iter().map(|key| map.get(key).copied().unwrap_or(0)).collect();
        let (mut values, mut found) =
            (b.zeroed(known.len()).unwrap(), c.zeroed(known.len()).unwrap());
        if self.input.one_in(2) {
            a.upload_map(map).unwrap().0.get_many(&keys, &mut values, &mut found).unwrap();
        } else {
            a.lend_map(map).unwrap().get_many(&keys, &mut values, &mut found).unwrap();
        }
        self.devices.push((values, expected));
    }

    fn finish(mut self) -> usize {
        self.stalls.clear();
        while !self.transfers.is_empty() {
            self.end_transfer();
        }
        while let Some((buffer, values)) = self.devices.pop() {
            self.assert_equal(&self.lanes[0].download(&buffer).unwrap().wait().unwrap(), &values);
        }
        self.slices.extend(self.pieces.drain(..).map(|(piece, values)| (piece.freeze(), values)));
        while let Some((slice, values)) = self.slices.pop() {
            self.assert_equal(&slice, &values);
        }
        drop(self.stager);
        let is_in_use = |placement| {
            let stats = self.subject.stats(placement);
            stats.live_blocks + stats.graph_held_bytes + stats.waiters > 0
        };
        // A request that was given up may still be on its thread. This one comes after it.
        drop(block_on(self.lanes[0].vec_when_room::<u8>(32 << 20)).unwrap());
        eventually(|| ![Gpu, CpuPinned].into_iter().any(is_in_use));
        self.subject.assert_clean();
        self.checked
    }
}

fn copy(to: &mut [u32], from: &[u32], ranges: &[CopyRange]) {
    for range in ranges {
        to[range.to..][..range.len].copy_from_slice(&from[range.from..][..range.len]);
    }
}
