//! Every pool in the process, so that one whose device is full can ask the others for room.

use crate::MemoryPlacement;
use crate::driver::PerProcess;
use crate::stream::StreamState;
use crate::sync::{Weak, global};

pub trait Neighbour: Send + Sync {
    /// Gives back idle memory, without waiting, if this pool is on the asker's device and is not
    /// the asker. Returns whether more could follow soon.
    fn make_room(
        &self,
        asker: &StreamState,
        placement: MemoryPlacement,
        bytes: usize,
        may_block: bool,
    ) -> bool;

    /// Gives back idle regions until `target` bytes are left, and never leaves fewer than `floor`.
    fn release_regions(&self, placement: MemoryPlacement, target: usize, floor: usize);
}

global! {
    static POOLS: PerProcess<Vec<Weak<dyn Neighbour>>> = PerProcess::new();
}

pub fn join_neighbours(pool: Weak<dyn Neighbour>) {
    let mut pools = POOLS.lock();
    pools.retain(|known| known.strong_count() > 0);
    pools.push(pool);
}

/// Asks each pool, with no lock held. Returns whether more could follow.
pub fn ask_neighbours(
    asker: &StreamState,
    placement: MemoryPlacement,
    bytes: usize,
    may_block: bool,
) -> bool {
    let pools = POOLS.lock().clone();
    let answers = pools.iter().filter_map(Weak::upgrade);
    answers.fold(false, |more, pool| pool.make_room(asker, placement, bytes, may_block) | more)
}
