//! Spare events. Creating one waits for every thread that is blocked in the driver, so a stream
//! takes those that its frees need when it is created.

use super::epochs::Epoch;
use crate::driver::{Driver, Event};
use crate::sync::{Mutex, tiny_in_models};
use crate::{Error, Result};
use std::collections::LinkedList;

/// Spare events that `take_surplus` leaves.
const RETAINED_COUNT: usize = 32;
/// Spare events that a sealed pool starts with.
const SEALED_COUNT: usize = tiny_in_models(512, 4);

pub struct Fence {
    pub event: Event,
    /// The end of the epoch that it covers, once it is recorded.
    pub end: Epoch,
    /// Someone waits for this position in the stream, so a later fence should not replace it.
    pub is_exact: bool,
}

/// Nodes move between lists without allocating, which a sealed pool needs.
pub type FenceList = LinkedList<Fence>;

/// Removes up to `count` nodes from the back.
pub fn split_back(list: &mut FenceList, count: usize) -> FenceList {
    list.split_off(list.len().saturating_sub(count))
}

#[derive(Default)]
pub struct EventPool(Mutex<State>);

#[derive(Default)]
struct State {
    spare: FenceList,
    is_sealed: bool,
}

impl EventPool {
    /// Takes `count` events, and creates those that are missing.
    pub fn take(&self, driver: &dyn Driver, count: usize) -> Result<FenceList> {
        let mut state = self.0.lock();
        if state.is_sealed && state.spare.len() < count {
            return Err(Error::Sealed { action: "create events" });
        }
        let mut taken = split_back(&mut state.spare, count);
        drop(state);
        while taken.len() < count {
            let event = driver.create_event().inspect_err(|_| self.release(&mut taken))?;
            taken.push_back(Fence { event, end: Epoch::default(), is_exact: false });
        }
        Ok(taken)
    }

    /// Takes back events. They may be unfinished, but were not recorded in a capture.
    pub fn release(&self, events: &mut FenceList) {
        self.0.lock().spare.append(events);
    }

    /// Creates the last events that it ever will.
    pub fn seal(&self, driver: &dyn Driver) -> Result<()> {
        if !self.0.lock().is_sealed {
            self.release(&mut self.take(driver, SEALED_COUNT)?);
            self.0.lock().is_sealed = true;
        }
        Ok(())
    }

    /// Removes the events that a burst of streams or transfers left.
    pub fn take_surplus(&self) -> FenceList {
        let State { spare, is_sealed } = &mut *self.0.lock();
        split_back(spare, if *is_sealed { 0 } else { spare.len().saturating_sub(RETAINED_COUNT) })
    }

    pub fn take_all(&self) -> FenceList {
        std::mem::take(&mut self.0.lock().spare)
    }
}

pub fn destroy_events(driver: &dyn Driver, events: FenceList) {
    // It fails only once the context is lost, and the event with it.
    events.into_iter().for_each(|fence| _ = driver.destroy_event(fence.event));
}
