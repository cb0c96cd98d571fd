//! Where errors and messages go.

use crate::sync::Mutex;
use crate::unwind::catch_panic;
use crate::{Error, ErrorCode};
use std::cell::Cell;
use std::fmt::{self, Write};

/// How much a message matters. The names and values are those of TensorRT's `Severity`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
#[allow(missing_docs, reason = "the names are the whole meaning")]
pub enum Severity {
    InternalError = 0,
    Error = 1,
    Warning = 2,
    Info = 3,
    Verbose = 4,
    Debug = 5,
}

/// Receives a pool's errors and messages: TensorRT's `ISafeRecorder`.
///
/// It is called with no lock held, and may use the pool. A panic in it or in its `Drop` is caught.
/// The errors of its own calls to a pool are returned but not reported, so that it cannot recurse.
pub trait SafeRecorder: Send + Sync {
    /// Takes an error. Errors are never filtered.
    fn report_error(&self, code: ErrorCode, text: fmt::Arguments<'_>);

    /// Takes a lesser message that passed [`severity`](Self::severity).
    fn report_message(&self, _severity: Severity, _text: fmt::Arguments<'_>) {}

    /// The least important level that this recorder wants.
    fn severity(&self) -> Severity {
        Severity::Info
    }
}

thread_local!(static REPORTING: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is inside a recorder, where further reports are discarded.
pub fn is_reporting() -> bool {
    REPORTING.get()
}

/// Runs a user's callback so that it can neither unwind into the allocator nor recurse.
fn shield(callback: impl FnOnce()) {
    if !REPORTING.replace(true) {
        catch_panic(callback);
        REPORTING.set(false);
    }
}

impl Error {
    /// Reports it as a pool would: a recorder that panics or reports again does no harm.
    pub fn report_to(self, recorder: &dyn SafeRecorder) {
        shield(|| recorder.report_error(self.code(), format_args!("{self}")));
    }
}

pub fn report_message(recorder: &dyn SafeRecorder, severity: Severity, text: fmt::Arguments<'_>) {
    shield(|| {
        if severity <= recorder.severity() {
            recorder.report_message(severity, text);
        }
    });
}

/// Forwards to the `log` crate. By default it serves the calls that take no recorder.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogRecorder;

impl SafeRecorder for LogRecorder {
    fn report_error(&self, _: ErrorCode, text: fmt::Arguments<'_>) {
        self.report_message(Severity::Error, text);
    }

    fn report_message(&self, severity: Severity, text: fmt::Arguments<'_>) {
        let level = match severity {
            Severity::InternalError | Severity::Error => log::Level::Error,
            Severity::Warning => log::Level::Warn,
            Severity::Info => log::Level::Info,
            Severity::Verbose => log::Level::Debug,
            Severity::Debug => log::Level::Trace,
        };
        log::log!(target: "streamalloc", level, "{text}");
    }

    fn severity(&self) -> Severity {
        Severity::Debug
    }
}

/// One error in an [`ErrorLog`].
#[derive(Clone, Copy)]
pub struct RecordedError {
    code: ErrorCode,
    text: Text,
}

impl RecordedError {
    /// The error's class.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// Its message, cut to 255 bytes.
    pub fn text(&self) -> &str {
        self.text.as_str()
    }
}

impl fmt::Debug for RecordedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.code, self.text())
    }
}

/// A message formatted without the heap.
#[derive(Clone, Copy)]
struct Text {
    bytes: [u8; 255],
    len: usize,
}

impl Text {
    fn new(arguments: fmt::Arguments<'_>) -> Self {
        let mut text = Self { bytes: [0; 255], len: 0 };
        // An error only says that the text was cut.
        _ = text.write_fmt(arguments);
        text
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len]).unwrap_or_default()
    }
}

impl Write for Text {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        let kept = part.floor_char_boundary(self.bytes.len() - self.len);
        self.bytes[self.len..][..kept].copy_from_slice(&part.as_bytes()[..kept]);
        self.len += kept;
        if kept == part.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Keeps a fixed number of errors and drops later ones. It allocates nothing once built.
///
/// ```
/// use streamalloc::{ErrorCode, ErrorLog, MemoryPlacement, MemoryPool, MemoryUsage, SafeMemAllocator};
///
/// let (pool, log) = (MemoryPool::new()?, ErrorLog::with_capacity(8));
/// assert!(pool.allocate(64, 3, MemoryPlacement::Cpu, MemoryUsage::Generic, &log).is_err());
/// assert_eq!(log.get(0).unwrap().code(), ErrorCode::InvalidArgument);
/// # Ok::<(), streamalloc::Error>(())
/// ```
#[derive(Debug)]
pub struct ErrorLog {
    capacity: usize,
    entries: Mutex<Entries>,
}

#[derive(Debug)]
struct Entries {
    errors: Vec<RecordedError>,
    overflowed: bool,
}

impl ErrorLog {
    /// A log that keeps the first `capacity` errors.
    pub fn with_capacity(capacity: usize) -> Self {
        let entries = Entries { errors: Vec::with_capacity(capacity), overflowed: false };
        Self { capacity, entries: Mutex::new(entries) }
    }

    /// How many errors it holds.
    pub fn len(&self) -> usize {
        self.entries.lock().errors.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The error at `index`, counting from the oldest.
    pub fn get(&self, index: usize) -> Option<RecordedError> {
        self.entries.lock().errors.get(index).copied()
    }

    /// Whether an error has been dropped since the last [`clear`](Self::clear).
    pub fn has_overflowed(&self) -> bool {
        self.entries.lock().overflowed
    }

    /// Forgets every error, and any overflow.
    pub fn clear(&self) {
        let mut entries = self.entries.lock();
        entries.errors.clear();
        entries.overflowed = false;
    }
}

impl SafeRecorder for ErrorLog {
    fn report_error(&self, code: ErrorCode, text: fmt::Arguments<'_>) {
        let error = RecordedError { code, text: Text::new(text) };
        let mut entries = self.entries.lock();
        if entries.errors.len() < self.capacity {
            entries.errors.push(error);
        } else {
            entries.overflowed = true;
        }
    }
}
