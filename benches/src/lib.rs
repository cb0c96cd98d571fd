//! The trace replayer and what the benchmarks share.

pub mod chart;
pub mod containers;
pub mod replay;
pub mod synthetic;
pub mod table;
mod timing;
pub mod trace;

pub use timing::{median, race, time, time_each, time_making};
