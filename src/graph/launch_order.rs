//! Makes the launches of graphs that share memory run one after another.

use crate::stream::{SyncPoint, retry};
use crate::sync::{Arc, Mutex};
use crate::{Error, Result};
use std::ops::Range;

/// A graph outside any group has one to itself.
#[derive(Default)]
pub struct LaunchOrder(Mutex<State>);

#[derive(Default)]
struct State {
    last_launch: Option<Arc<SyncPoint>>,
    /// A block that outlived a failed capture lies in the shared memory.
    is_poisoned: bool,
}

impl LaunchOrder {
    /// Calls `action` with the last launch, which it may replace, while no other launch is queued.
    pub fn with_last_launch<T>(
        &self,
        action: impl FnOnce(&mut Option<Arc<SyncPoint>>) -> Result<T>,
    ) -> Result<T> {
        let reason = "device memory outlived a failed capture of this group, and its graphs would \
                      overwrite it; capture them again in a new group";
        let mut state = self.0.lock();
        if state.is_poisoned {
            Err(Error::InvalidArgument { reason })
        } else {
            action(&mut state.last_launch)
        }
    }

    /// Refuses all further launches, and waits for the last one.
    pub fn poison(&self) {
        let mut state = self.0.lock();
        state.is_poisoned = true;
        let last_launch = state.last_launch.take();
        drop(state);
        _ = last_launch.map(|point| retry(|| point.wait(Range::default())));
    }
}
