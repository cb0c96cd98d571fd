//! The block behind a `PoolSlice`, and the graphs that may have captured it.

use crate::{AsOperand, DeviceBuffer};
use cudarc::driver::CudaStream;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

/// Safe code can swap a slice out, and cudarc then asks the driver to free it. The driver refuses an
/// address that is not the start of an allocation, so a slice starts this far into its block.
pub const OFFSET: usize = 256;

pub struct SliceBlock {
    buffer: DeviceBuffer<u8>,
    /// When its `CudaSlice` was first borrowed. cudarc does not report the uses of that or of its views.
    first_borrow: OnceLock<Instant>,
    is_swappable: AtomicBool,
}

/// By slice address, the blocks whose slices have been borrowed mutably, and so may have moved.
fn lock_swappable_blocks() -> MutexGuard<'static, BTreeMap<u64, Arc<SliceBlock>>> {
    static BLOCKS: Mutex<BTreeMap<u64, Arc<SliceBlock>>> = Mutex::new(BTreeMap::new());
    BLOCKS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SliceBlock {
    pub fn new(buffer: DeviceBuffer<u8>) -> Arc<Self> {
        Arc::new(Self { buffer, first_borrow: OnceLock::new(), is_swappable: false.into() })
    }

    pub fn buffer(&self) -> &DeviceBuffer<u8> {
        &self.buffer
    }

    pub fn slice_address(&self) -> u64 {
        self.buffer.as_operand().device_address() + OFFSET as u64
    }

    pub fn is_forked(&self) -> bool {
        self.buffer.as_operand().pool().is_forked()
    }

    /// Holds the block for a graph that `stream` is capturing. After a failure the caller must keep
    /// the slice, as with any `CudaSlice`.
    pub fn record_capture(&self, stream: &CudaStream) {
        // SAFETY: the stream is borrowed.
        _ = unsafe { self.buffer.as_operand().record_capture(stream.cu_stream().cast()) };
    }

    /// Call before lending the `CudaSlice`, which is on `stream`.
    pub fn record_borrow(&self, stream: &CudaStream) {
        self.first_borrow.get_or_init(Instant::now);
        self.record_capture(stream);
    }

    /// Keeps the block until a `PoolSlice` that holds its `CudaSlice` is dropped.
    pub fn mark_swappable(self: &Arc<Self>) {
        if !self.is_swappable.load(Relaxed) && !self.is_forked() {
            lock_swappable_blocks().insert(self.slice_address(), self.clone());
            self.is_swappable.store(true, Relaxed);
        }
    }

    /// Ends the `CudaSlice` at `address`, which this block's `PoolSlice` held last. Returns whether
    /// it was in a pool's block.
    pub fn release_slice(&self, address: u64) -> bool {
        if !self.is_swappable.load(Relaxed) {
            return true;
        }
        let block = lock_swappable_blocks().remove(&address);
        block.is_some()
    }
}

impl Drop for SliceBlock {
    fn drop(&mut self) {
        self.first_borrow.get().inspect(|&&start| {
            self.buffer.as_operand().record_captured_copies(self.buffer.len(), start)
        });
    }
}
