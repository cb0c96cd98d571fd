//! Every stream in the process. A stream's position selects its shard in every pool, and is not
//! reused until every pool has dropped its state.

use crate::driver::{Driver, PerProcess, RawStream};
use crate::sync::{Backoff, Deadline, global};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

#[derive(Default)]
struct Registry {
    position_count: usize,
    /// Has capacity for every position, so that releasing one never allocates.
    free_positions: BinaryHeap<Reverse<usize>>,
    capturable: BTreeMap<usize, Capturable>,
    /// Calls of `exclude_captures` that are running.
    device_call_count: usize,
}

/// A stream that may be capturing.
pub struct Capturable {
    pub driver_identity: u64,
    pub handle: RawStream,
    pub is_announced: bool,
}

impl Registry {
    fn is_any_capturing(&self, driver: &dyn Driver) -> bool {
        let streams =
            || self.capturable.values().filter(|it| it.driver_identity == driver.identity());
        streams().any(|it| it.is_announced)
            || streams().any(|it| !driver.is_surely_uncaptured(it.handle))
    }
}

global! {
    static REGISTRY: PerProcess<Registry> = PerProcess::new();
}

/// The lowest free position.
pub fn allocate_position() -> usize {
    let mut registry = REGISTRY.lock();
    registry.free_positions.pop().map(|Reverse(position)| position).unwrap_or_else(|| {
        let position_count = registry.position_count + 1;
        registry.free_positions.reserve(position_count);
        std::mem::replace(&mut registry.position_count, position_count)
    })
}

pub fn release_position(position: usize) {
    REGISTRY.lock().free_positions.push(Reverse(position));
}

/// Sets or removes a stream's entry. After its removal, the registry does not touch the handle.
pub fn update_capturable(position: usize, get_entry: impl FnOnce() -> Option<Capturable>) {
    let mut registry = REGISTRY.lock();
    match get_entry() {
        Some(entry) => registry.capturable.insert(position, entry),
        None => registry.capturable.remove(&position),
    };
}

pub fn is_any_capturing(driver: &dyn Driver) -> bool {
    REGISTRY.lock().is_any_capturing(driver)
}

/// Runs a call that would invalidate any capture. Returns None, without running it, during one.
pub fn exclude_captures<T>(driver: &dyn Driver, call: impl FnOnce() -> T) -> Option<T> {
    {
        let mut registry = REGISTRY.lock();
        (!registry.is_any_capturing(driver)).then(|| registry.device_call_count += 1)?;
    }
    let result = call();
    REGISTRY.lock().device_call_count -= 1;
    Some(result)
}

/// Waits for the calls of `exclude_captures` that began before an announcement.
pub fn wait_for_device_calls() {
    Backoff::new(Deadline::never()).wait_until(|| REGISTRY.lock().device_call_count == 0);
}
