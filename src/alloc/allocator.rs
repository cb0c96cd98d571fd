//! The pool's stream-ordered allocators, one type per placement.

use super::placement::{Device, Host, Managed, Pinned, Placement};
use super::{HostWritable, StreamOrderedAllocator};
use crate::arena::{Caller, WaitPolicy};
use crate::heap::{GRAIN, Label, SMALLEST_BLOCK};
use crate::pool::{AllocationArgs, allocate_async};
use crate::{
    Error, ErrorCode, MemoryPlacement, MemoryPool, MemoryUsage, Result, SafeRecorder, Stream,
};
use std::alloc::Layout;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::time::Duration;

/// Allocates one placement of a [`MemoryPool`] in stream order. It has an alias for each
/// [`Placement`].
///
/// Failures go to the pool's recorder too. A request for 0 bytes gives a dangling pointer.
#[derive(Clone, Debug)]
pub struct PoolAllocator<P: Placement> {
    pool: MemoryPool,
    label: Label,
    wait_policy: WaitPolicy,
    /// The CPU could not use this placement as [`HostWritable`] promises.
    refused: bool,
    placement: PhantomData<P>,
}

/// Allocates page-locked host memory that the GPU sees at the same address.
pub type PinnedAllocator = PoolAllocator<Pinned>;
/// Allocates unified memory.
pub type ManagedAllocator = PoolAllocator<Managed>;
/// Allocates pageable host memory.
pub type HostAllocator = PoolAllocator<Host>;
/// Allocates device memory, which the CPU cannot touch.
pub type DeviceAllocator = PoolAllocator<Device>;

impl MemoryPool {
    /// The allocator for page-locked, device-mapped host memory.
    #[must_use]
    pub fn pinned(&self) -> PinnedAllocator {
        PoolAllocator::new(self)
    }

    /// The allocator for unified memory. Its allocations fail on the host back end, and on devices
    /// without concurrent managed access.
    #[must_use]
    pub fn managed(&self) -> ManagedAllocator {
        let driver = self.core().driver();
        let refused = driver.capacity(Managed::PLACEMENT).is_some()
            && !driver.has_concurrent_managed_access();
        PoolAllocator { refused, ..PoolAllocator::new(self) }
    }

    /// The allocator for pageable host memory.
    #[must_use]
    pub fn host(&self) -> HostAllocator {
        PoolAllocator::new(self)
    }

    /// The allocator for device memory. Its allocations fail on the host back end.
    #[must_use]
    pub fn device(&self) -> DeviceAllocator {
        PoolAllocator::new(self)
    }
}

impl<P: Placement> PoolAllocator<P> {
    /// Where its blocks live.
    pub const PLACEMENT: MemoryPlacement = P::PLACEMENT;

    fn new(pool: &MemoryPool) -> Self {
        Self {
            pool: pool.clone(),
            label: Label::default(),
            wait_policy: WaitPolicy::Fences,
            refused: false,
            placement: PhantomData,
        }
    }

    /// The pool it draws on.
    pub fn pool(&self) -> &MemoryPool {
        &self.pool
    }

    /// Names the blocks it allocates, for [`MemoryPool::snapshot`] and leak reports.
    ///
    /// # Errors
    /// If the pool already has 65,535 other tags.
    pub fn tagged(mut self, tag: &str) -> Result<Self> {
        self.label.tag = self.pool.core().tag(tag)?;
        Ok(self)
    }

    /// Counts the blocks it allocates under `usage`.
    #[must_use]
    pub fn with_usage(mut self, usage: MemoryUsage) -> Self {
        self.label.usage = usage.index() as u8;
        self
    }

    /// Makes an allocation at the limit wait up to `timeout` for other threads to free enough. This
    /// is backpressure: a producer slows to its consumer's pace. Waiters are served in order, and
    /// only an allocation that will not wait passes one.
    #[must_use]
    pub fn waiting(self, timeout: Duration) -> Self {
        Self { wait_policy: WaitPolicy::Frees(timeout), ..self }
    }

    /// Makes an allocation at the limit fail at once, rather than wait for the GPU or for other
    /// threads. It still has pending frees fenced, so that a later try may succeed. Below the limit
    /// it may take memory from the driver, as any allocation does.
    #[must_use]
    pub fn never_blocking(self) -> Self {
        Self { wait_policy: WaitPolicy::Nothing, ..self }
    }

    const LEAST_ALIGN: usize =
        if matches!(P::PLACEMENT, MemoryPlacement::Gpu) { GRAIN } else { SMALLEST_BLOCK };

    #[inline(always)]
    fn args(&self, layout: Layout) -> AllocationArgs {
        let (size, align, Self { label, wait_policy, .. }) = (layout.size(), layout.align(), self);
        AllocationArgs {
            placement: P::PLACEMENT,
            size,
            align,
            least_align: Self::LEAST_ALIGN,
            label: *label,
            wait_policy: *wait_policy,
            is_seamless: false,
        }
    }

    /// The address of a block, for a task. At the limit it waits in turn, for as long as that takes.
    pub(crate) async fn allocate_in_turn(&self, layout: Layout, stream: &Stream) -> Result<usize> {
        if layout.size() == 0 {
            return Ok(layout.align());
        }
        allocate_async(self.pool.core(), self.args(layout), stream).await
    }

    /// As `allocate`, without blocking, for a caller that can do without. Its failure is not recorded.
    pub(crate) fn allocate_if_possible(
        &self,
        layout: Layout,
        stream: &Stream,
    ) -> Option<NonNull<u8>> {
        struct Lenient<'a>(&'a dyn SafeRecorder);

        impl SafeRecorder for Lenient<'_> {
            fn report_error(&self, code: ErrorCode, text: fmt::Arguments<'_>) {
                if code != ErrorCode::FailedAllocation {
                    self.0.report_error(code, text);
                }
            }
        }

        let (core, caller) = (self.pool.core(), Caller::stream(stream.state()));
        let args = AllocationArgs { wait_policy: WaitPolicy::Nothing, ..self.args(layout) };
        core.serve(args, caller, &Lenient(&*core.recorder)).ok()
    }

    #[cold]
    fn allocate_slowly(&self, layout: Layout, stream: &Stream) -> Result<NonNull<u8>> {
        let core = self.pool.core();
        if layout.size() == 0 {
            return Ok(layout.dangling_ptr());
        }
        if self.refused {
            return Err(core.refuse(Self::PLACEMENT, Error::NoConcurrentManagedAccess));
        }
        core.allocate(self.args(layout), Caller::stream(stream.state()), &*core.recorder)
    }
}

// SAFETY: blocks come from the pool, which this handle keeps alive and which holds freed bytes
// back as the trait demands.
unsafe impl<P: Placement> StreamOrderedAllocator for PoolAllocator<P> {
    #[inline]
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<NonNull<u8>> {
        let (core, caller) = (self.pool.core(), Caller::stream(stream.state()));
        let is_refused = P::PLACEMENT == MemoryPlacement::Managed && self.refused;
        match if is_refused { None } else { core.try_allocate(self.args(layout), caller) } {
            Some(block) => Ok(block),
            None => self.allocate_slowly(layout, stream),
        }
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout, stream: &Stream) -> Result<()> {
        if layout.size() == 0 && block == layout.dangling_ptr() {
            return Ok(());
        }
        let caller = Caller::stream(stream.state());
        self.pool.core().free(Self::PLACEMENT, (block.addr().get(), layout.size()), caller, None)
    }

    #[inline]
    unsafe fn resize_in_place(
        &self,
        block: NonNull<u8>,
        layout: Layout,
        size: usize,
        stream: &Stream,
    ) -> bool {
        let caller = Caller::stream(stream.state());
        let (sizes, align) = ([layout.size(), size], layout.align().max(Self::LEAST_ALIGN));
        self.pool.core().resize(Self::PLACEMENT, block.addr().get(), sizes, align, caller)
    }
}

// SAFETY: pinned memory is host memory, and is reused only after a finished fence.
unsafe impl HostWritable for PinnedAllocator {}
// SAFETY: as for pinned memory.
unsafe impl HostWritable for HostAllocator {}
// SAFETY: as for pinned memory; devices where the CPU could fault on it are refused.
unsafe impl HostWritable for ManagedAllocator {}

/// Equal when either can free the other's blocks, whatever their tags.
impl<P: Placement> PartialEq for PoolAllocator<P> {
    fn eq(&self, other: &Self) -> bool {
        self.pool == other.pool
    }
}

impl<P: Placement> Eq for PoolAllocator<P> {}
