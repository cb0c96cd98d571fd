//! Promises about the whole process: its heap, its logger, its libraries, forking and exiting.

#![cfg(target_os = "linux")]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

#[cfg(debug_assertions)]
#[allow(dead_code, reason = "it uses one of the two models")]
#[path = "../model/mod.rs"]
mod model;

mod addresses;
mod callbacks;
mod cgroups;
mod child;
mod exit;
mod fake_driver;
mod fork;
mod heap;
mod leftovers;
mod logger;
mod modern_driver;
mod reset;
