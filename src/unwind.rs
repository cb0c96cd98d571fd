//! Keeps panics in user code from unwinding into the allocator, which std's `Allocator` forbids.

use std::mem::{ManuallyDrop, forget};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `action` and discards its panic, which the panic hook has already reported.
pub fn catch_panic(action: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(action)) {
        // The payload's `Drop` is user code too. A second payload is leaked, to end the recursion.
        _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(forget);
    }
}

/// A smart pointer to a user's value. A panic in the value's `Drop` is caught.
#[derive(Clone)]
pub struct NoUnwind<P>(ManuallyDrop<P>);

impl<P> NoUnwind<P> {
    pub fn new(pointer: P) -> Self {
        Self(ManuallyDrop::new(pointer))
    }

    pub fn as_pointer(&self) -> &P {
        &self.0
    }
}

impl<P: Deref> Deref for NoUnwind<P> {
    type Target = P::Target;

    #[inline(always)]
    fn deref(&self) -> &P::Target {
        &self.0
    }
}

impl<P> Drop for NoUnwind<P> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        catch_panic(|| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}
