//! Creating, inspecting and destroying pools.

use super::boundary::{Recorder, destroy, guard, known_placement, required, saturate, with_handle};
use crate::{Backend, Error, MemoryPlacement, MemoryPool, MemoryStats, MemoryUsage, PoolBuilder};
use crate::{LiveBlock, Result, Seal};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

pub const BACKEND_AUTO: u32 = 0;
pub const BACKEND_CUDA: u32 = 1;
pub const BACKEND_HOST: u32 = 2;

/// `streamalloc_budget`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Budget {
    pub limit: u64,
    pub reserve: u64,
}

/// `streamalloc_config`. Zero means the default.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Config {
    pub backend: u32,
    pub device: u32,
    pub managed: Budget,
    pub gpu: Budget,
    pub cpu: Budget,
    pub cpu_pinned: Budget,
    pub reserve_blocks: u64,
    pub reclaim_timeout_ms: u64,
    pub recorder: Recorder,
    pub debug: bool,
}

impl Config {
    fn builder(&self) -> Result<PoolBuilder> {
        let invalid = |reason| Err(Error::InvalidArgument { reason });
        let mut builder = MemoryPool::builder().recorder(Arc::new(self.recorder)).debug(self.debug);
        builder = match (self.backend, self.device) {
            (BACKEND_AUTO, 0) => builder,
            (BACKEND_HOST, 0) => builder.host_only(),
            (BACKEND_CUDA, device) => builder.device(device),
            (BACKEND_AUTO | BACKEND_HOST, _) => return invalid("a device needs the CUDA back end"),
            _ => return invalid("unknown back end"),
        };
        let budgets = [self.managed, self.gpu, self.cpu, self.cpu_pinned];
        for (placement, budget) in MemoryPlacement::ALL.into_iter().zip(budgets) {
            builder = builder.reserve(placement, saturate(budget.reserve));
            if budget.limit > 0 {
                builder = builder.limit(placement, saturate(budget.limit));
            }
        }
        if self.reserve_blocks > 0 {
            builder = builder.reserve_blocks(saturate(self.reserve_blocks));
        }
        if self.reclaim_timeout_ms > 0 {
            builder = builder.reclaim_timeout(Duration::from_millis(self.reclaim_timeout_ms));
        }
        Ok(builder)
    }
}

macro_rules! stats {
    ($($counter:ident)*; $($share:ident: $usage:ident)*) => {
        /// `streamalloc_stats`.
        #[repr(C)]
        pub struct Stats {
            $(pub $counter: u64,)*
            $(pub $share: u64,)*
        }

        impl Stats {
            #[cfg(test)]
            pub const FIELDS: &[(&str, usize)] = &[
                $((stringify!($counter), std::mem::offset_of!(Self, $counter)),)*
                $((stringify!($share), std::mem::offset_of!(Self, $share)),)*
            ];

            fn new(stats: MemoryStats) -> Self {
                Self {
                    $($counter: stats.$counter as u64,)*
                    $($share: stats.live_bytes_for(MemoryUsage::$usage) as u64,)*
                }
            }
        }
    };
}

stats! {
    live_blocks live_bytes pending_bytes cached_bytes graph_held_bytes free_bytes reserved_bytes
    limit_bytes unlocked_bytes largest_free_block peak_reserved_bytes peak_live_bytes
    total_allocations total_frees total_allocated_bytes failed_allocations rejected_frees
    driver_allocations metadata_allocations metadata_bytes;
    generic_bytes: Generic immutable_bytes: Immutable scratch_bytes: Scratch io_tensor_bytes: IoTensor
}

/// Fills one of C's output arguments.
fn answer<T>(
    pool: Option<&MemoryPool>,
    output: Option<&mut MaybeUninit<T>>,
    ask: impl FnOnce(&MemoryPool) -> Result<T>,
) -> bool {
    with_handle(pool, None, |pool, _| {
        required(output, "the output is null")?.write(ask(pool)?);
        Ok(Ok(()))
    })
    .is_some()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_pool_create(
    config: Option<&Config>,
) -> Option<Box<MemoryPool>> {
    let config = config.copied().unwrap_or_default();
    guard(&config.recorder, || Ok(config.builder()?.build()))?.ok().map(Box::new)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_pool_destroy(pool: Option<Box<MemoryPool>>) -> bool {
    destroy(pool)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_pool_backend(
    pool: Option<&MemoryPool>,
    backend: Option<&mut MaybeUninit<u32>>,
) -> bool {
    answer(pool, backend, |pool| {
        Ok(if pool.backend() == Backend::Host { BACKEND_HOST } else { BACKEND_CUDA })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_pool_stats(
    pool: Option<&MemoryPool>,
    placement: u32,
    stats: Option<&mut MaybeUninit<Stats>>,
) -> bool {
    answer(pool, stats, |pool| Ok(Stats::new(pool.stats(known_placement(placement)?))))
}

/// `streamalloc_block_visitor`.
type Visitor = unsafe extern "C" fn(*mut c_void, *mut c_void, u64, u32, u32);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_pool_visit_blocks(
    pool: Option<&MemoryPool>,
    visitor: Option<Visitor>,
    context: *mut c_void,
) -> bool {
    with_handle(pool, None, |pool, _| {
        let visit = required(visitor, "the visitor is null")?;
        for &LiveBlock { address, size, placement, usage, .. } in pool.snapshot().blocks() {
            let block = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: C vouches for the callback and its context.
            unsafe { visit(context, block, size as u64, placement as u32, usage as u32) };
        }
        Ok(Ok(()))
    })
    .is_some()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_pool_seal(pool: Option<&MemoryPool>, seal: u32) -> bool {
    let seal = [Seal::Growth, Seal::Allocation].into_iter().find(|&known| known as u32 == seal);
    with_handle(pool, None, |pool, _| Ok(pool.seal(required(seal, "unknown seal")?))).is_some()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn streamalloc_pool_trim(pool: Option<&MemoryPool>, keep_bytes: u64) -> bool {
    with_handle(pool, None, |pool, _| Ok(pool.trim_to(saturate(keep_bytes)))).is_some()
}
