//! The public handle to a pool.

use super::idle_timer::IdleTimer;
use super::shutdown::shut_down;
use super::{Core, PoolBuilder, Snapshot};
use crate::arena::Caller;
use crate::driver::RawStream;
use crate::heap::Address;
use crate::sync::Arc;
use crate::{Backend, MemoryPlacement, MemoryStats, Result, SafeRecorder, Seal, Stream};
use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;

/// A stream-ordered memory pool for one device. Clones are one pool.
///
/// Allocators, adaptors and buffers each hold a handle. Dropping the last one waits for the work
/// behind pending frees, reports blocks that were never freed, and gives the memory back.
///
/// ```
/// use streamalloc::{MemoryPlacement::CpuPinned, MemoryPool, StreamAllocatorAdaptor};
/// use streamalloc::allocator_api2::vec::Vec;
///
/// let pool = MemoryPool::new()?;
/// let mut batch = Vec::new_in(StreamAllocatorAdaptor::new(pool.pinned(), pool.create_stream()?));
/// batch.push(1.0_f32);
/// assert_eq!(pool.stats(CpuPinned).live_blocks, 1);
/// drop(batch);
/// pool.trim()?;
/// assert_eq!(pool.stats(CpuPinned).reserved_bytes, 0);
/// # Ok::<(), streamalloc::Error>(())
/// ```
#[derive(Clone)]
pub struct MemoryPool(Arc<Handle>);

/// Streams reach the core too, but only users' handles decide when the pool shuts down.
struct Handle {
    core: Arc<Core>,
    idle_timer: Option<IdleTimer>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (core, idle_timer) = (self.core.clone(), self.idle_timer.take());
        if !core.process().is_current() {
            // The memory and the locks are the parent's.
            return std::mem::forget(core);
        }
        self.core.device_context().run_outside_callbacks(move || {
            idle_timer.into_iter().for_each(|timer| timer.stop());
            shut_down(core);
        });
    }
}

impl MemoryPool {
    /// A pool with default settings, on GPU 0 if there is one, else on the host back end.
    ///
    /// # Errors
    /// If a CUDA driver is installed but broken.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts configuring a pool.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::new()
    }

    pub(super) fn from_core(core: Arc<Core>, idle_timer: Option<IdleTimer>) -> Self {
        Self(Arc::new(Handle { core, idle_timer }))
    }

    #[inline(always)]
    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.core
    }

    /// What supplies this pool's memory.
    pub fn backend(&self) -> Backend {
        self.core().driver().backend()
    }

    /// Checks that another library's `CUcontext` is the one that this pool works in.
    ///
    /// # Errors
    /// [`Error::BadStream`](crate::Error::BadStream) if it is not.
    pub fn check_context(&self, context: *mut c_void) -> Result<()> {
        let reason = "it is not in the primary context of the pool's device";
        let is_ours = !context.is_null() && self.core().driver().cuda_context() == context.addr();
        if is_ours { Ok(()) } else { Err(crate::Error::BadStream { reason }) }
    }

    /// Where it reports, from calls that take no recorder.
    pub fn recorder(&self) -> &Arc<dyn SafeRecorder> {
        self.core().recorder.as_pointer()
    }

    /// Whether this process is a forked child of the one that built it. Every call then fails.
    #[inline]
    pub fn is_forked(&self) -> bool {
        !self.core().process().is_current()
    }

    /// Creates a stream that does not synchronise with the default stream.
    ///
    /// Until it gives a handle to launch kernels with, or waits for a stream that has, containers'
    /// frees on it need no fence, and are reused at once.
    ///
    /// # Errors
    /// The driver's.
    pub fn create_stream(&self) -> Result<Stream> {
        self.core().process().check()?;
        self.prepare(Stream::create(self.core().device_context())?)
    }

    /// The device's legacy default stream.
    ///
    /// # Errors
    /// The driver's.
    pub fn default_stream(&self) -> Result<Stream> {
        self.adopt_stream(RawStream::DEFAULT, ())
    }

    /// `raw` must stay valid for as long as `owner` lives.
    pub(crate) fn adopt_stream(
        &self,
        raw: RawStream,
        owner: impl Any + Send + Sync,
    ) -> Result<Stream> {
        self.core().process().check()?;
        self.prepare(Stream::wrap(self.core().device_context(), raw, Box::new(owner))?)
    }

    fn prepare(&self, stream: Stream) -> Result<Stream> {
        self.core().for_each_arena(|arena| arena.prepare(Caller::stream(stream.state())))?;
        Ok(stream)
    }

    /// Says that work on `stream` uses the live block that starts at `block`. When the block is freed,
    /// on whichever stream, it also waits for the work that is then queued on this one. This is
    /// PyTorch's `record_stream`. It keeps `stream` alive until that free.
    ///
    /// ```
    /// use streamalloc::{MemoryPlacement::CpuPinned, MemoryPool};
    /// use std::ptr::NonNull;
    ///
    /// let pool = MemoryPool::new()?;
    /// let (gpu, side_stream) = (pool.bind(&pool.create_stream()?), pool.create_stream()?);
    /// let mut values = gpu.vec::<u8>(64)?;
    /// pool.record_stream(NonNull::new(values.as_mut_ptr()).unwrap(), CpuPinned, &side_stream)?;
    /// // Launch kernels that read `values` on `side_stream.launch_handle()` here.
    /// drop(values);
    /// # Ok::<(), streamalloc::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if no block of `placement` is live
    /// there, or [`Error::BadStream`](crate::Error::BadStream) for a stream of another device.
    pub fn record_stream(
        &self,
        block: NonNull<u8>,
        placement: MemoryPlacement,
        stream: &Stream,
    ) -> Result<()> {
        let (core, address) = (self.core(), block.addr().get());
        stream.state().check_device(core.device())?;
        core.check_live(placement, address)?;
        core.arena(placement).record_stream(Address(address), stream);
        Ok(())
    }

    /// Lets kernels and copies on another GPU use this pool's device and pinned memory: what it has
    /// now, and what it takes later. Granting it twice, or to the pool's own device, does nothing.
    ///
    /// Frees do not wait for the peer's work. Make the freeing stream wait for it first.
    ///
    /// ```no_run
    /// let pool = streamalloc::MemoryPool::builder().device(0).build()?;
    /// pool.grant_peer_access(1)?;
    /// # Ok::<(), streamalloc::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NoDevice`](crate::Error::NoDevice) if this back end has no such GPU,
    /// [`Error::NoPeerAccess`](crate::Error::NoPeerAccess) if it cannot reach the pool's, or the
    /// driver's. The call may then be repeated.
    pub fn grant_peer_access(&self, device: u32) -> Result<()> {
        self.core().process().check()?;
        self.core().driver().grant_peer_access(device)
    }

    /// One placement's counters, all read at one instant.
    #[must_use]
    pub fn stats(&self, placement: MemoryPlacement) -> MemoryStats {
        self.core().arena(placement).stats()
    }

    /// Lowers every peak to the present value.
    pub fn reset_peaks(&self) {
        self.core().arenas.iter().for_each(|arena| arena.reset_peaks());
    }

    /// Lists the live blocks, with their usages and tags.
    #[must_use]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::take(self.core())
    }

    /// Waits for the work behind pending frees, then gives all idle memory back to the system,
    /// reservations included.
    ///
    /// # Errors
    /// [`Error::Sealed`](crate::Error::Sealed) on a sealed pool, or the driver's. Nothing is lost.
    pub fn trim(&self) -> Result<()> {
        self.trim_to(0)
    }

    /// As [`trim`](Self::trim), but stops once each placement has at most `bytes` reserved. Memory
    /// goes back in the pieces it came in, so less than `bytes` may be left.
    ///
    /// # Errors
    /// As [`trim`](Self::trim).
    pub fn trim_to(&self, bytes: usize) -> Result<()> {
        self.core().process().check()?;
        self.core().deferred_releases.flush();
        self.core().for_each_arena(|arena| arena.trim(bytes))
    }

    /// Changes a placement's limit, up to the one that the pool was built with, and trims to it.
    /// Memory that live blocks hold above it stays reserved, and may be used again.
    ///
    /// # Errors
    /// As [`trim`](Self::trim).
    pub fn set_limit(&self, placement: MemoryPlacement, bytes: usize) -> Result<()> {
        let (core, arena) = (self.core(), self.core().arena(placement));
        core.conclude(arena, arena.set_limit(bytes), &*core.recorder)
    }

    /// Ends start-up, for good. From now on the pool takes nothing from the driver or the process
    /// heap, and with [`Seal::Allocation`] it hands out nothing either. Frees still work.
    ///
    /// Create streams, adaptors and tags first. [`MemoryStats`] has the counters that prove it.
    ///
    /// ```
    /// use streamalloc::{LogRecorder, MemoryPlacement::Cpu, MemoryPool, MemoryUsage::Scratch};
    /// use streamalloc::{SafeMemAllocator, Seal};
    ///
    /// let pool = MemoryPool::builder().reserve(Cpu, 2 << 20).build()?;
    /// pool.seal(Seal::Growth)?;
    /// assert!(pool.allocate(4 << 20, 0, Cpu, Scratch, &LogRecorder).is_err());
    /// # Ok::<(), streamalloc::Error>(())
    /// ```
    ///
    /// # Errors
    /// If bookkeeping could not be set aside. The pool is sealed all the same.
    pub fn seal(&self, seal: Seal) -> Result<()> {
        let core = self.core();
        core.process().check()?;
        let prepared = core.borrowed_streams.preallocate().and(core.get_idle_stream().map(drop));
        let prepared = prepared.and(core.device_context().events().seal(&**core.driver()));
        core.for_each_arena(|arena| arena.seal(seal)).and(prepared)
    }

    /// Recounts the pool's bookkeeping from scratch. It is slow, and meant for tests, while no other
    /// thread uses the pool.
    ///
    /// # Panics
    /// If the bookkeeping is inconsistent, which is a bug in this crate.
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        self.core().arenas.iter().for_each(|arena| arena.check_invariants());
    }
}

/// No call leaves a pool half changed, and its recorder's panics are caught.
impl RefUnwindSafe for MemoryPool {}
impl UnwindSafe for MemoryPool {}

impl PartialEq for MemoryPool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for MemoryPool {}

impl fmt::Debug for MemoryPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MemoryPool({})", self.backend())
    }
}

#[cfg(test)]
#[test]
fn a_panic_in_a_stream_owners_drop_does_not_unwind() {
    struct PanicOnDrop(Arc<()>);
    impl Drop for PanicOnDrop {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let pool = MemoryPool::builder().simulator(&crate::sim::Simulator::new()).build().unwrap();
    let owner = PanicOnDrop(Arc::default());
    let weak = Arc::downgrade(&owner.0);
    drop(pool.adopt_stream(RawStream::DEFAULT, owner).unwrap());
    assert_eq!(weak.strong_count(), 0);
}
