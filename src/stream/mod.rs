//! Streams: the only access to raw handles, and how to learn that queued work has finished.

#![forbid(unsafe_code)]

// From the lowest part up. Each imports only from the groups before its own.
mod capture;
mod contention;
mod epochs;
mod events;
mod registry;

mod clock;
mod context;
mod flags;

mod timeline;

mod state;

mod submission;

mod fencing;

mod borrowed;
mod sync_point;
mod wrapper;

mod announcement;
mod dependencies;
mod finished;

mod handle;

pub use announcement::Announcement;
pub use borrowed::BorrowedStreams;
pub use capture::{Capture, retry};
pub use clock::Clock;
pub use context::DeviceContext;
pub use dependencies::Dependencies;
pub use epochs::Epoch;
pub use fencing::{Effort, advance, close, fence_in_background, find_capture, query_capture};
pub use finished::Finished;
pub use flags::Exposure;
pub use handle::Stream;
pub use state::{StreamClient, StreamId, StreamState};
pub use submission::{Submission, WorkKind};
pub use sync_point::SyncPoint;
