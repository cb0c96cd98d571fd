//! Types that name a [`MemoryPlacement`] at compile time, for
//! [`PoolAllocator`](crate::PoolAllocator).

use crate::MemoryPlacement;
use std::fmt::Debug;

/// One of the four types in [`placement`](crate::placement). No other can implement it.
///
/// ```
/// use streamalloc::{MemoryPool, Placement, PoolAllocator};
///
/// fn live_bytes<P: Placement>(allocator: &PoolAllocator<P>) -> usize {
///     allocator.pool().stats(P::PLACEMENT).live_bytes
/// }
/// assert_eq!(live_bytes(&MemoryPool::new()?.pinned()), 0);
/// # Ok::<(), streamalloc::Error>(())
/// ```
pub trait Placement: sealed::Sealed + Copy + Debug + Send + Sync + 'static {
    /// The placement that the type names.
    const PLACEMENT: MemoryPlacement;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! placements {
    ($($(#[$doc:meta])* $name:ident = $placement:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {}

        impl sealed::Sealed for $name {}

        impl Placement for $name {
            const PLACEMENT: MemoryPlacement = MemoryPlacement::$placement;
        }
    )*};
}

placements! {
    /// Page-locked host memory that the GPU sees at the same address.
    Pinned = CpuPinned;
    /// Device memory, which the CPU cannot touch.
    Device = Gpu;
    /// Pageable host memory.
    Host = Cpu;
    /// Unified memory.
    Managed = Managed;
}
