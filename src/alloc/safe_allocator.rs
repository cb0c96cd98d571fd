//! TensorRT's allocator interface.

use crate::pool::AllocationArgs;
use crate::{MemoryPlacement, MemoryPool, MemoryUsage, Result, SafeRecorder};
use std::ptr::NonNull;

/// Allocates without a stream: TensorRT's `ISafeMemAllocator`. Applications may implement it.
///
/// ```
/// use streamalloc::{ErrorLog, MemoryPlacement::CpuPinned, MemoryPool, MemoryUsage, SafeMemAllocator};
///
/// let (pool, recorder) = (MemoryPool::new()?, ErrorLog::with_capacity(16));
/// let block = pool.allocate(4096, 256, CpuPinned, MemoryUsage::IoTensor, &recorder)?;
/// // SAFETY: the block is ours, and nothing uses it afterwards.
/// unsafe { pool.deallocate(block.as_ptr(), CpuPinned, &recorder) }?;
/// // SAFETY: the address has not been handed out again, so the pool can see the mistake.
/// assert!(unsafe { pool.deallocate(block.as_ptr(), CpuPinned, &recorder) }.is_err());
/// assert_eq!(recorder.len(), 1);
/// # Ok::<(), streamalloc::Error>(())
/// ```
///
/// # Safety
/// A block has the size, alignment and placement asked for, overlaps no other, is in use by no
/// queued work, and stays valid until it is freed or the allocator is dropped. Neither method
/// unwinds. A free of anything but a live block changes nothing.
pub unsafe trait SafeMemAllocator: Send + Sync {
    /// Allocates `size` bytes. `alignment` is a power of two, or 0 for any.
    ///
    /// # Errors
    /// Size 0 gives [`Error::ZeroSize`](crate::Error::ZeroSize) and records nothing. Every other
    /// error goes to `recorder` too.
    fn allocate(
        &self,
        size: usize,
        alignment: usize,
        placement: MemoryPlacement,
        usage: MemoryUsage,
        recorder: &dyn SafeRecorder,
    ) -> Result<NonNull<u8>>;

    /// Frees a block, which work already queued anywhere on the device may still use. Freeing null
    /// succeeds.
    ///
    /// # Errors
    /// A double, foreign, interior or wrong-placement free is rejected and recorded.
    ///
    /// # Safety
    /// If `block` is the address of a live block, the caller owns that block and does not use it
    /// again. Once an address is handed out anew, a stale free cannot be told from a good one.
    unsafe fn deallocate(
        &self,
        block: *mut u8,
        placement: MemoryPlacement,
        recorder: &dyn SafeRecorder,
    ) -> Result<()>;
}

// SAFETY: shards that serve no stream hold only finished memory, and every free is looked up.
unsafe impl SafeMemAllocator for MemoryPool {
    #[inline]
    fn allocate(
        &self,
        size: usize,
        align: usize,
        placement: MemoryPlacement,
        usage: MemoryUsage,
        recorder: &dyn SafeRecorder,
    ) -> Result<NonNull<u8>> {
        let core = self.core();
        let (args, caller) =
            (AllocationArgs::new(size, align, placement, usage), core.streamless());
        // The fast path does not ask the driver. The slow one reports a reset.
        if core.process().is_current() && core.driver().check_not_reset().is_ok() {
            core.serve(args, caller, recorder)
        } else {
            core.allocate(args, caller, recorder)
        }
    }

    #[inline]
    unsafe fn deallocate(
        &self,
        block: *mut u8,
        placement: MemoryPlacement,
        recorder: &dyn SafeRecorder,
    ) -> Result<()> {
        if block.is_null() {
            return Ok(());
        }
        let core = self.core();
        core.free(placement, (block.addr(), 0), core.streamless(), Some(recorder))
    }
}
