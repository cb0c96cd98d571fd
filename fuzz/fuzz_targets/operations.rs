//! Operation sequences on the simulator, checked against the tests' shadow model.
//!
//! ```text
//! cargo fuzz run -s none --no-trace-compares operations -- \
//!     -max_total_time=600 -timeout=30 -len_control=0
//! ```
//!
//! AddressSanitizer sees nothing inside a pool's own mappings, and the input holds no magic values
//! for traced comparisons to find, so both would only slow the run.

#![no_main]

#[path = "../../tests/model/mod.rs"]
mod model;
#[path = "../../tests/support/mod.rs"]
mod support;

use streamalloc::sim::Simulator;
use support::target::Target;

/// Zeroing a huge page for each byte that the model writes would take most of the run.
fn use_small_pages() {
    #[cfg(target_os = "linux")]
    // SAFETY: it changes only how this process's memory is backed.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize)
    };
}

libfuzzer_sys::fuzz_target!(init: use_small_pages(), |input: &[u8]| {
    let Some((device, operations)) = input.split_first() else { return };
    let simulator = Simulator::new();
    let simulator = if device % 2 == 0 { simulator } else { simulator.without_mapping() };
    Target::simulate(simulator, |target| match target.0.filter(|_| device & 2 != 0) {
        Some(rig) => _ = model::buffers::run(rig, operations),
        None => _ = model::run(target, operations),
    });
});
