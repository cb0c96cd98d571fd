//! Graphs that this crate captures and launches.

// Each imports only from those listed before it.
mod launch_state;

mod launch_order;

mod executable;

mod recording;

mod group;

pub use executable::Graph;
pub use group::GraphGroup;
pub use launch_state::LaunchState;
