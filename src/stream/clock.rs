//! What the central heap knows of anyone whose holes it keeps: a number, and the time.

use super::epochs::Epochs;
use super::registry;
use crate::driver::Process;

pub struct Clock {
    position: usize,
    epochs: Epochs,
    /// None if it has no position to give back.
    process: Option<Process>,
}

impl Clock {
    pub fn new() -> Self {
        let process = Some(Process::current());
        Self { position: registry::allocate_position(), epochs: Epochs::new(), process }
    }

    /// The whole device's, which has no holes.
    pub(super) fn without_position() -> Self {
        Self { position: usize::MAX, epochs: Epochs::new(), process: None }
    }

    /// Unique among the clocks that exist, and small.
    #[inline(always)]
    pub fn position(&self) -> usize {
        self.position
    }

    #[inline(always)]
    pub fn epochs(&self) -> &Epochs {
        &self.epochs
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        if self.process.is_some_and(Process::is_current) {
            registry::release_position(self.position);
        }
    }
}
