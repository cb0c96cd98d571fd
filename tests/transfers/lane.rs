//! One stream with its two adaptors, and the steps that many tests share.

use crate::support::Rig;
pub use crate::support::subject::MIB;
use crate::support::subject::within;
use std::ptr::with_exposed_provenance_mut;
use std::time::Duration;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{DeviceAdaptor, DeviceBuffer, Error, Graph, Lent, MemoryPool, Stream};
use streamalloc::{PinnedAdaptor, PinnedVec, Transfer};

/// Elements in a typical buffer.
pub const LEN: usize = 4096;
/// What [`Lane::scribble`] writes.
pub const JUNK: u32 = 0xdead_beef;

pub struct Lane {
    pub stream: Stream,
    pub pinned: PinnedAdaptor,
    pub device: DeviceAdaptor,
}

impl Lane {
    pub fn new(pool: &MemoryPool) -> Self {
        Self::on(pool, pool.create_stream().unwrap())
    }

    pub fn on(pool: &MemoryPool, stream: Stream) -> Self {
        let pinned = PinnedAdaptor::new(pool.pinned(), stream.clone());
        Self { pinned, device: DeviceAdaptor::new(pool.device(), stream.clone()), stream }
    }

    pub fn pair(pool: &MemoryPool) -> (Self, Self) {
        (Self::new(pool), Self::new(pool))
    }

    pub fn host(&self, values: &[u32]) -> PinnedVec<u32> {
        PinnedVec::from_slice_in(values, self.pinned.clone())
    }

    pub fn filled(&self, value: u32) -> PinnedVec<u32> {
        self.host(&[value; LEN])
    }

    pub fn zeroed(&self, len: usize) -> DeviceBuffer<u32> {
        DeviceBuffer::zeroed_in(len, self.device.clone()).unwrap()
    }

    pub fn uploaded(&self, values: &[u32]) -> DeviceBuffer<u32> {
        DeviceBuffer::from_pinned_in(self.host(values), self.device.clone()).unwrap().0
    }

    pub fn read(&self, buffer: &DeviceBuffer<u32>) -> PinnedVec<u32> {
        buffer.to_pinned_in(self.pinned.clone()).unwrap().wait().unwrap()
    }

    /// Finishes once the work queued so far has.
    pub fn marker(&self) -> Transfer<u32> {
        self.host(&[]).lend(&self.stream).unwrap().finish()
    }

    /// Takes and overwrites every pinned block of the typical size that the pool will give back.
    pub fn scribble(&self) -> Vec<PinnedVec<u32>> {
        self.stream.flush().unwrap();
        (0..64).map(|_| self.filled(JUNK)).collect()
    }
}

pub fn capture<T>(stream: &Stream, work: impl FnOnce() -> T) -> Graph<T> {
    stream.capture(|| Ok::<_, Error>(work())).unwrap()
}

pub fn pointer(address: u64) -> *mut u32 {
    with_exposed_provenance_mut(address as usize)
}

pub fn increment_lent(rig: &Rig, lent: &Lent<u32>) {
    // SAFETY: the loan keeps the memory for its stream's work.
    unsafe { rig.increment(lent.stream(), pointer(lent.device_address()), lent.len()) };
}

pub fn increment(rig: &Rig, buffer: &mut DeviceBuffer<u32>) {
    // SAFETY: the buffer is freed behind its stream's work.
    unsafe { rig.increment(buffer.stream(), pointer(buffer.device_address()), buffer.len()) };
}

#[track_caller]
pub fn assert_all(values: &[u32], expected: u32) {
    assert_eq!(values.len(), LEN);
    assert_eq!(values.iter().find(|&&value| value != expected), None, "expected {expected}");
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    within(Duration::from_secs(10), condition);
}

#[track_caller]
pub fn assert_all_comes_back(pool: &MemoryPool) {
    for placement in [Gpu, CpuPinned] {
        eventually(|| pool.stats(placement).graph_held_bytes == 0);
        pool.trim().unwrap();
        assert_eq!(pool.stats(placement).reserved_bytes, 0);
    }
}

/// Long enough for work that is wrongly free to run to have done so.
pub fn pause() {
    std::thread::sleep(Duration::from_millis(50));
}
