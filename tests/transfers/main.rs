//! Pinned vectors, device buffers, transfers, graph capture and other libraries.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod awaiting;
mod batches;
mod capture;
mod capture_ownership;
mod capture_races;
mod captured_growth;
mod captured_initialization;
mod captured_maps;
mod concurrency;
mod concurrent_captures;
#[cfg(feature = "cudarc")]
mod cudarc_captures;
#[cfg(feature = "cudarc")]
mod cudarc_ports;
#[cfg(feature = "cudarc")]
mod cudarc_setup;
#[cfg(feature = "cudarc")]
mod cudarc_swaps;
mod device_buffer;
mod dropped_pools;
mod failures;
mod graph_lifetime;
mod graph_memory;
mod graphs;
mod joined_streams;
mod lane;
mod maps;
mod order;
mod oversized_requests;
mod parts;
mod pinned_vec;
mod record_stream;
mod registration;
mod reregistration;
mod sealed_parts;
mod staging;
mod submit;
mod unused_stream;
mod wait_queue;
#[cfg(feature = "cudarc")]
mod with_cudarc;
#[cfg(feature = "cust")]
mod with_cust;
