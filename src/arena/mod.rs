//! All of a pool's memory of one placement: who may have which, and when.
//!
//! ```text
//!   small blocks ▲ │                      large blocks ▲ │
//!                │ ▼                                   │ ▼
//!   Shard, one per stream ◄──── loans ────►  Central: the heap that all streams share
//!   slabs, PendingFrees                      idle memory, streams' holes, PendingFrees
//!                                                      ▲ │
//!                                                 grow │ ▼ release
//!                                            AddressSpace: pieces from the driver
//! ```
//!
//! Locks nest in this order: growth, the roster, the quarantine, shards by slot, central. The
//! address space's, a stream's and the wait queue's are taken with no spin lock held.

#![deny(unsafe_code)]

// From the lowest part up. Each imports only from the groups before its own.
mod counts;
mod freers;
mod health;
mod neighbours;
mod pending;
mod policy;
mod recorded_streams;
mod shared_heap;

mod shard;
mod space;
mod wait_queue;

mod ledger;
mod request;

mod central;

mod heaps;

mod graph_memory;
mod inspect;
mod quarantine;

mod parts;

mod growth;
mod reclaim;

mod binding;
mod freeing;
mod seams;
mod search;
mod sweep;

mod limit;
mod resizing;

mod director;

pub use director::Arena;
pub use freeing::Freeing;
pub use inspect::Whereabouts;
pub use neighbours::{Neighbour, join_neighbours};
pub use parts::Context;
pub use request::{AllocationArgs, Caller, Settings, WaitPolicy};
pub use wait_queue::Ticket;
