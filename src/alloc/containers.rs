//! The three `Allocator` traits that containers ask for: allocator-api2's 0.2 and 0.4, and std's.

use super::{HostWritable, StreamAllocatorAdaptor};
use crate::Result;
use std::alloc::Layout;
use std::ptr::NonNull;

/// std's trait forbids unwinding, and an application's own allocator might.
#[inline(always)]
fn without_unwinding<T>(call: impl FnOnce() -> T) -> T {
    extern "C" fn abort_on_panic<T>(call: impl FnOnce() -> T) -> T {
        call()
    }
    abort_on_panic(call)
}

/// allocator-api2's own traits allow unwinding, but its `nightly` feature replaces 0.2's with std's.
#[inline(always)]
fn call_allocator_api2<T>(call: impl FnOnce() -> T) -> T {
    if std_api::IS_REEXPORTED { without_unwinding(call) } else { call() }
}

/// The length is exactly what was asked for, so a block is always freed with its own size.
#[inline(always)]
fn sized<E>(block: Result<NonNull<u8>>, layout: Layout, error: E) -> Result<NonNull<[u8]>, E> {
    block.map(|block| NonNull::slice_from_raw_parts(block, layout.size())).map_err(|_| error)
}

macro_rules! implement_allocator {
    ($api:ident, $call:ident $(where $($bound:tt)*)?) => {
        // SAFETY: `HostWritable` blocks are ordinary memory until freed. Clones share one allocator,
        // which stays in place behind the `Arc`.
        unsafe impl<A: HostWritable> $api::alloc::Allocator for StreamAllocatorAdaptor<A>
        $(where $($bound)*)?
        {
            #[inline(always)]
            fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, $api::alloc::AllocError> {
                sized($call(|| self.allocate_block(layout)), layout, $api::alloc::AllocError)
            }

            #[inline(always)]
            unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
                // SAFETY: the caller's promise is the same. The allocator reports a failure itself.
                _ = $call(|| unsafe { self.deallocate_block(block, layout) });
            }

            #[inline(always)]
            unsafe fn grow(
                &self,
                block: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Result<NonNull<[u8]>, $api::alloc::AllocError> {
                // SAFETY: the caller's promise is the same.
                let moved = $call(|| unsafe { self.reallocate(block, old, new) });
                sized(moved, new, $api::alloc::AllocError)
            }

            unsafe fn grow_zeroed(
                &self,
                block: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Result<NonNull<[u8]>, $api::alloc::AllocError> {
                // SAFETY: the caller's promise is the same, and the grown block has `new.size()` bytes.
                unsafe {
                    let grown = $api::alloc::Allocator::grow(self, block, old, new)?;
                    grown.cast::<u8>().add(old.size()).write_bytes(0, new.size() - old.size());
                    Ok(grown)
                }
            }

            #[inline(always)]
            unsafe fn shrink(
                &self,
                block: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Result<NonNull<[u8]>, $api::alloc::AllocError> {
                // SAFETY: the caller's promise is the same, and our `grow` goes either way.
                unsafe { $api::alloc::Allocator::grow(self, block, old, new) }
            }
        }
    };
}

implement_allocator!(allocator_api2, call_allocator_api2);
#[cfg(feature = "allocator-api2-04")]
implement_allocator!(allocator_api2_04, call_allocator_api2);
implement_allocator!(std, without_unwinding where Self: std_api::IsDistinct + allocator_api2::alloc::Allocator);

/// allocator-api2's feature `nightly`, which any crate may turn on, makes its items std's own. What is
/// written for both would then clash. So std's version is bounded by this trait, and by the other
/// version, without which the compiler finds two candidates while it checks the first.
pub mod std_api {
    use std::marker::PhantomData;

    /// Whether allocator-api2 0.2 re-exports std's items.
    pub const IS_REEXPORTED: bool = <Probe<allocator_api2::alloc::AllocError>>::IS_STDS;

    /// Holds for every adaptor, unless the two are one.
    pub trait IsDistinct<const SAME: bool = IS_REEXPORTED> {}

    impl<A> IsDistinct<false> for super::StreamAllocatorAdaptor<A> {}

    pub struct Probe<T>(PhantomData<T>);

    /// An inherent constant is chosen over a trait's.
    #[allow(dead_code, reason = "only one of the two is used in any build")]
    impl Probe<std::alloc::AllocError> {
        const IS_STDS: bool = true;
    }

    #[allow(dead_code, reason = "only one of the two is used in any build")]
    trait Otherwise {
        const IS_STDS: bool = false;
    }

    impl<T> Otherwise for Probe<T> {}
}
