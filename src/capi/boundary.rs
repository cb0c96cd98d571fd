//! What crosses between C and Rust on every call: arguments in, errors out, and never a panic.

use crate::{Error, ErrorCode, MemoryPlacement, MemoryPool, Result, SafeRecorder, Severity};
use std::ffi::{c_char, c_void};
use std::fmt;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// `streamalloc_recorder`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Recorder {
    pub report: Option<unsafe extern "C" fn(*mut c_void, u32, i32, *const c_char)>,
    pub context: *mut c_void,
    pub severity: u32,
}

// SAFETY: the header says that the callback is called from any thread.
unsafe impl Send for Recorder {}
// SAFETY: as above.
unsafe impl Sync for Recorder {}

impl Recorder {
    fn call(&self, severity: Severity, code: ErrorCode, text: fmt::Arguments<'_>) {
        if let Some(report) = self.report {
            // SAFETY: C vouches for the callback and its context. The text outlives the call.
            unsafe { report(self.context, severity as u32, code as i32, c_text(text).as_ptr()) };
        }
    }
}

impl SafeRecorder for Recorder {
    fn report_error(&self, code: ErrorCode, text: fmt::Arguments<'_>) {
        let is_internal = code == ErrorCode::InternalError;
        self.call(if is_internal { Severity::InternalError } else { Severity::Error }, code, text);
    }

    fn report_message(&self, severity: Severity, text: fmt::Arguments<'_>) {
        if severity as u32 <= self.severity {
            self.call(severity, ErrorCode::Success, text);
        }
    }

    fn severity(&self) -> Severity {
        Severity::Debug
    }
}

/// A C string, made without the heap.
pub fn c_text(text: fmt::Arguments<'_>) -> [c_char; 256] {
    let mut bytes = [0; 255];
    // What does not fit is cut off, at the end of a character.
    _ = (&mut bytes[..]).write_fmt(text);
    let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    std::array::from_fn(|at| text.as_bytes().get(at).map_or(0, |&byte| byte as c_char))
}

/// Runs `call`, and reports its error or its panic. The pool reports its own errors, so `call`
/// returns the pool's result inside `Ok`.
#[inline(always)]
pub fn guard<T>(recorder: &dyn SafeRecorder, call: impl FnOnce() -> Result<T>) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.inspect_err(|error| error.report_to(recorder)).ok(),
        Err(payload) => {
            // Dropping it could panic again.
            std::mem::forget(payload);
            recorder.report_error(ErrorCode::InternalError, format_args!("streamalloc panicked"));
            None
        }
    }
}

/// As [`guard`], for a call on a handle. It reports to `recorder`, else to the pool's.
#[inline(always)]
pub fn with_handle<H: AsPool, T>(
    handle: Option<&H>,
    recorder: Option<&Recorder>,
    call: impl FnOnce(&H, &dyn SafeRecorder) -> Result<Result<T>>,
) -> Option<T> {
    let recorder: &dyn SafeRecorder = match recorder {
        Some(given) => given,
        None => &**handle?.pool().recorder(),
    };
    guard(recorder, || call(required(handle, "the handle is null")?, recorder))?.ok()
}

/// A panic is caught and reported, and leaves nothing under these locks half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Drops a handle that C has given up.
pub fn destroy<H: AsPool>(handle: Option<Box<H>>) -> bool {
    handle.is_some_and(|handle| {
        let recorder = handle.pool().recorder().clone();
        guard(&*recorder, || {
            drop(handle);
            Ok(())
        })
        .is_some()
    })
}

/// What a handle points to.
pub trait AsPool {
    fn pool(&self) -> &MemoryPool;
}

impl AsPool for MemoryPool {
    fn pool(&self) -> &MemoryPool {
        self
    }
}

#[inline(always)]
pub fn required<T>(value: Option<T>, reason: &'static str) -> Result<T> {
    value.ok_or(Error::InvalidArgument { reason })
}

#[inline(always)]
pub fn known_placement(value: u32) -> Result<MemoryPlacement> {
    required(MemoryPlacement::from_value(value), "unknown memory placement")
}

/// A count that does not fit is still too large afterwards.
#[inline(always)]
pub fn saturate(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}
