//! Every way an operation can fail. Errors are `Copy`, so reporting one never allocates.

use crate::{Backend, MemoryPlacement};
use std::{fmt, io};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// A [`SafeMemAllocator`](crate::SafeMemAllocator) was asked for no bytes. Never recorded.
    #[error("cannot allocate 0 bytes")]
    ZeroSize,
    /// The alignment is not a power of two.
    #[error("alignment {alignment} is not a power of two")]
    BadAlignment { alignment: usize },
    /// No address space could hold the request.
    #[error("{size} bytes aligned to {alignment} overflow the address space")]
    TooLarge { size: usize, alignment: usize },
    /// The limit or the system has no room, even after reclaiming every stream's idle memory.
    #[error(
        "out of {placement:?} memory ({cause}): {requested} bytes requested, limit {limit}, reserved \
         {reserved} (live {live}, pending {pending}, cached {cached}, graph-held {graph_held}, \
         free {free})"
    )]
    #[non_exhaustive]
    OutOfMemory {
        placement: MemoryPlacement,
        cause: Exhausted,
        requested: usize,
        limit: usize,
        reserved: usize,
        live: usize,
        pending: usize,
        cached: usize,
        graph_held: usize,
        free: usize,
    },
    /// The process heap has no room for the pool's bookkeeping.
    #[error("the process heap has no room for the pool's bookkeeping")]
    OutOfMetadata,
    /// The pool is sealed against this operation.
    #[error("the pool is sealed: cannot {action}")]
    Sealed { action: &'static str },
    /// The address is in the pool's memory, but in no live block.
    #[error("double free of {address:#x}")]
    DoubleFree { address: usize },
    /// The address is not in this pool's memory.
    #[error("{address:#x} was not allocated by this pool")]
    ForeignPointer { address: usize },
    /// The address is inside a live block, past its start.
    #[error("{address:#x} points inside the block at {block:#x}")]
    InteriorPointer { address: usize, block: usize },
    /// The block is live, but in another placement.
    #[error("{address:#x} is {actual:?} memory, but was freed as {given:?}")]
    WrongPlacement { address: usize, given: MemoryPlacement, actual: MemoryPlacement },
    /// Debug mode found a write past the end of a block.
    #[error("the {size}-byte block at {address:#x} was overrun at offset {offset}")]
    Overrun { address: usize, size: usize, offset: usize },
    /// Debug mode found a write to a freed block.
    #[error("the block at {address:#x} was written at offset {offset} after it was freed")]
    WriteAfterFree { address: usize, offset: usize },
    /// More errors occurred between two reports than the pool can queue. Only ever recorded.
    #[error("{count} more errors occurred, and did not fit in the report queue")]
    Unreported { count: usize },
    /// Blocks were still live when the pool was dropped.
    #[error("{blocks} {placement:?} blocks ({bytes} bytes) were never freed")]
    Leak { placement: MemoryPlacement, blocks: usize, bytes: usize },
    /// The back end has no such memory.
    #[error("{placement:?} memory is not available on this back end: {backend}")]
    Unsupported { placement: MemoryPlacement, backend: Backend },
    /// The CPU would fault on managed memory while any kernel runs.
    #[error("this device lacks concurrent managed access, which managed containers need")]
    NoConcurrentManagedAccess,
    /// The GPU that was asked for does not exist.
    #[error("CUDA device {device} is not available: {reason}")]
    NoDevice { device: u32, reason: &'static str },
    /// The hardware gives one GPU no path to another's memory.
    #[error("CUDA device {peer} cannot reach the memory of device {device}")]
    NoPeerAccess { device: u32, peer: u32 },
    /// The CUDA driver is installed, but the system cannot load it.
    #[error("the CUDA driver cannot be loaded: {reason}")]
    UnloadableDriver { reason: &'static str },
    /// The CUDA driver is installed but lacks a function that is needed.
    #[error("the CUDA driver lacks {symbol}")]
    MissingSymbol { symbol: &'static str },
    /// The stream cannot be used here.
    #[error("unusable stream: {reason}")]
    BadStream { reason: &'static str },
    /// The operation cannot be done on a stream that is capturing a graph.
    #[error("cannot {action} while the stream is capturing a graph")]
    Capturing { action: &'static str },
    /// A range does not lie within its buffer.
    #[error("range {start}..{end} is outside a buffer of {len} elements")]
    OutOfBounds { start: usize, end: usize, len: usize },
    /// The bytes of a view do not make whole, aligned elements of the type asked for.
    #[error("cannot view {size} bytes at {address:#x} as elements of {element_size} bytes")]
    BadCast { address: usize, size: usize, element_size: usize },
    /// The two sides of a copy differ in length.
    #[error("cannot copy {from} elements into {to}")]
    LengthMismatch { from: usize, to: usize },
    /// An argument or a setting makes no sense.
    #[error("invalid argument: {reason}")]
    InvalidArgument { reason: &'static str },
    /// The pool or stream belongs to the parent of this forked process.
    #[error("a pool or stream cannot be used in a forked child")]
    Forked,
    /// A call to the driver failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// A call to the operating system failed.
    #[error("cannot {action}: {kind}")]
    Io { action: &'static str, kind: io::ErrorKind },
    /// An allocation log cannot be used. The kind is `ResourceBusy` if another log has its file.
    #[error("the allocation log `{path}` {problem}: {kind}")]
    Log { path: &'static str, problem: &'static str, kind: io::ErrorKind },
    /// An application's own [`StreamOrderedAllocator`](crate::StreamOrderedAllocator) failed. This
    /// crate never returns it otherwise. [`is_out_of_memory`](Self::is_out_of_memory) gives the flag.
    #[error("{reason}")]
    Custom { reason: &'static str, out_of_memory: bool },
}

impl Error {
    /// Ends the allocation of a task that has stopped waiting. No caller sees it.
    pub(crate) const CANCELLED: Self = Self::InvalidArgument { reason: "the wait was cancelled" };

    /// The TensorRT code that a [`SafeRecorder`](crate::SafeRecorder) gets for this error.
    #[must_use]
    pub fn code(&self) -> ErrorCode {
        use Error::*;
        match self {
            _ if self.is_out_of_memory() => ErrorCode::FailedAllocation,
            Sealed { .. } | Leak { .. } | Capturing { .. } | Forked => ErrorCode::InvalidState,
            Overrun { .. } | WriteAfterFree { .. } | Unreported { .. } => ErrorCode::InvalidState,
            Unsupported { .. } | NoConcurrentManagedAccess | NoPeerAccess { .. } => {
                ErrorCode::UnsupportedState
            }
            NoDevice { .. } | UnloadableDriver { .. } | MissingSymbol { .. } => {
                ErrorCode::FailedInitialization
            }
            Driver(_) | Io { .. } | Log { .. } => ErrorCode::FailedExecution,
            Custom { .. } => ErrorCode::UnspecifiedError,
            _ => ErrorCode::InvalidArgument,
        }
    }

    /// Whether freeing memory could make the same call succeed.
    #[must_use]
    pub fn is_out_of_memory(&self) -> bool {
        matches!(
            self,
            Self::OutOfMemory { .. }
                | Self::OutOfMetadata
                | Self::Custom { out_of_memory: true, .. }
                | Self::Driver(DriverError { code: DriverError::OUT_OF_MEMORY, .. })
                | Self::Io { kind: io::ErrorKind::OutOfMemory, .. }
        )
    }

    /// Whether the device is lost for good.
    pub(crate) fn is_permanent(&self) -> bool {
        matches!(self, Self::Driver(error) if error.is_permanent())
    }

    /// Whether a stream callback made the call, which a later caller can make instead.
    pub(crate) fn is_put_off(&self) -> bool {
        matches!(self, Self::Driver(DriverError { code: DriverError::NOT_PERMITTED, .. }))
    }

    pub(crate) fn io(action: &'static str, error: &io::Error) -> Self {
        Self::Io { action, kind: error.kind() }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = if error.is_out_of_memory() {
            io::ErrorKind::OutOfMemory
        } else {
            io::ErrorKind::Other
        };
        Self::new(kind, error)
    }
}

/// What had no room for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Exhausted {
    /// The pool's own limit.
    #[error("the pool is at its limit")]
    Limit,
    /// The device, or the host for its memory. Other pools, libraries or processes have the rest.
    #[error("the device is full: other pools, libraries or processes have the rest")]
    Device,
}

/// A failed call to the CUDA driver or the simulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverError {
    /// The function that failed.
    pub call: &'static str,
    /// Its `CUresult`.
    pub code: i32,
}

impl DriverError {
    pub(crate) const OUT_OF_MEMORY: i32 = 2;
    pub(crate) const SHUTTING_DOWN: i32 = 4;
    pub(crate) const CONTEXT_DESTROYED: i32 = 709;
    pub(crate) const ALREADY_REGISTERED: i32 = 712;
    /// CUDA's answer in a stream callback.
    pub(crate) const NOT_PERMITTED: i32 = 800;

    /// Whether the context is lost for good, as after an illegal address in a kernel.
    #[must_use]
    pub fn is_permanent(&self) -> bool {
        // 214 and 220 are uncorrectable memory and NVLink errors. After any in the second list,
        // cuda.h asks for a new context or process.
        matches!(self.code, Self::SHUTTING_DOWN | Self::CONTEXT_DESTROYED | 214 | 220)
            || matches!(self.code, 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.code {
            Self::OUT_OF_MEMORY => " (out of memory)",
            Self::SHUTTING_DOWN => " (the driver is shutting down)",
            Self::CONTEXT_DESTROYED => " (the device was reset, or its context destroyed)",
            Self::ALREADY_REGISTERED => " (some of that memory is registered already)",
            Self::NOT_PERMITTED => " (not permitted, as in a stream callback)",
            803 => " (the driver library does not match the kernel module)",
            900..=908 => " (not allowed during graph capture)",
            _ if self.is_permanent() => " (the device context is lost)",
            _ => "",
        };
        write!(f, "{} failed with CUDA error {}{meaning}", self.call, self.code)
    }
}

impl std::error::Error for DriverError {}

/// The class of a recorded error. The names and values are those of TensorRT's `ErrorCode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the whole meaning")]
pub enum ErrorCode {
    Success = 0,
    UnspecifiedError = 1,
    InternalError = 2,
    InvalidArgument = 3,
    InvalidConfig = 4,
    FailedAllocation = 5,
    FailedInitialization = 6,
    FailedExecution = 7,
    FailedComputation = 8,
    InvalidState = 9,
    UnsupportedState = 10,
}
