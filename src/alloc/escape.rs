//! Calls where the user knows something that the pool cannot check.

use crate::arena::Arena;
use crate::driver::RawStream;
use crate::{Announcement, GraphGroup, MemoryPool, Result, Stream};
use std::any::Any;
use std::ffi::c_void;

impl Stream {
    /// Stops asking the driver about captures, as a wrapped stream otherwise does on every free and
    /// device allocation. That makes them faster. [`as_raw`](Self::as_raw) starts it again.
    ///
    /// # Safety
    /// The stream is not capturing. From now on it becomes part of a capture only through
    /// [`capture`](Self::capture), after [`announce_capture`](Self::announce_capture), or by
    /// [waiting for](Self::wait_for) a stream that is.
    pub unsafe fn assume_announced_captures(&self) {
        self.set_shared(false);
    }
}

impl GraphGroup {
    /// As [`Stream::announce_capture`]. The stream's next capture shares this group's memory.
    ///
    /// # Errors
    /// As [`Stream::announce_capture`].
    ///
    /// # Safety
    /// No two graphs of the group are captured at once, or run at once. Any of them may overwrite
    /// device memory that was allocated in the capture of a later one.
    pub unsafe fn announce_capture(&self, stream: &Stream) -> Result<Announcement> {
        self.announce(stream)
    }
}

impl MemoryPool {
    /// Wraps a `CUstream` or `cudaStream_t` that something else owns. Null is the default stream.
    ///
    /// # Errors
    /// [`Error::BadStream`](crate::Error::BadStream) for the per-thread stream handle, and for a
    /// stream outside the primary and green contexts of the pool's device.
    ///
    /// # Safety
    /// The stream stays alive until every clone of the result is dropped, including those inside
    /// adaptors, buffers, transfers and stagers. It is never touched after that.
    pub unsafe fn stream_from_raw(&self, stream: *mut c_void) -> Result<Stream> {
        self.adopt_stream(RawStream(stream.expose_provenance()), ())
    }

    /// As [`stream_from_raw`](Self::stream_from_raw), and keeps `owner` until every clone of the
    /// result is dropped. This is how to wrap another library's stream type.
    ///
    /// # Errors
    /// As `stream_from_raw`.
    ///
    /// # Safety
    /// The stream stays alive for as long as `owner` does.
    pub unsafe fn stream_from_owner(
        &self,
        stream: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> Result<Stream> {
        self.adopt_stream(RawStream(stream.expose_provenance()), owner)
    }

    /// Releases every freed block that is held for a graph, without waiting for that graph to be
    /// destroyed. That release is otherwise automatic.
    ///
    /// # Errors
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    ///
    /// # Safety
    /// No capture is under way, and no graph that uses those blocks is running or will run again.
    pub unsafe fn release_graph_memory(&self) -> Result<()> {
        self.core().for_each_arena(Arena::release_graphs)
    }
}
