//! The pool's promises, on every back end. Tests that need a GPU run with `--ignored`.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

#[path = "../model/mod.rs"]
mod model;

mod accounting;
mod bad_frees;
mod containers;
mod contention;
mod contract;
mod debug_mode;
mod driver_faults;
mod fences;
mod footprint;
mod giving_back;
mod gpu_memory;
mod heap_model;
mod lifetime;
mod limits;
mod not_waiting;
mod order;
mod outside_world;
mod random;
mod reclaiming;
mod recorder;
mod seal;
mod sharing;
mod simulator;
mod sweeping;
mod threads;
mod unwinding;
mod waiting;
