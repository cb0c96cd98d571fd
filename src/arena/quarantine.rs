//! Debug mode: guard bytes after live blocks, and a quarantine of poisoned freed ones. Every block
//! is then the central heap's.

#![allow(unsafe_code, reason = "it paints the pool's memory")]

use super::heaps::Heaps;
use crate::Error;
use crate::driver::Canary;
use crate::heap::{Address, NodeId, Span};
use crate::sync::Mutex;
use std::collections::{HashMap, VecDeque};

const GUARD_BYTES: usize = 256;
const QUARANTINE_BYTES: usize = 64 << 20;

pub struct Quarantine {
    /// Memory that the CPU cannot touch is held back, but not painted.
    paints: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By the address of the block they follow.
    guards: HashMap<Address, Canary>,
    inmates: VecDeque<(NodeId, Span, Option<Canary>)>,
    bytes: usize,
}

impl Quarantine {
    pub fn new(paints: bool) -> Self {
        Self { paints, state: Mutex::default() }
    }

    pub fn guard_bytes(&self) -> usize {
        if self.paints { GUARD_BYTES } else { 0 }
    }

    /// Guards a new block, which has `guard_bytes` more than `size`.
    pub fn post_guard(&self, block: Address, size: usize) {
        if self.paints {
            // SAFETY: the bytes are part of the block, and past what its caller asked for.
            let guard = unsafe { Canary::paint(block.0 + size, GUARD_BYTES) };
            self.state.lock().guards.insert(block, guard);
        }
    }

    /// Checks and poisons finished blocks. Any sooner, and queued work might still be using them.
    pub fn admit_suspects(&self, heaps: &Heaps) {
        let mut state = self.state.lock();
        while let Some((id, span)) = { heaps.central().next_suspect() } {
            let address = span.start.0;
            if let Some(guard) = state.guards.remove(&span.start)
                && let Some(damage) = guard.damage()
            {
                let (size, offset) = (guard.start() - address, damage - address);
                heaps.health().add_corruption(Error::Overrun { address, size, offset });
            }
            // SAFETY: the block is in no list or bin until `shrink` has dropped its poison.
            let poison = self.paints.then(|| unsafe { Canary::paint(address, span.size) });
            state.bytes += span.size;
            state.inmates.push_back((id, span, poison));
        }
        drop(state);
        self.shrink(heaps, QUARANTINE_BYTES);
    }

    /// Checks and frees the oldest blocks until at most `bytes` are held.
    pub fn shrink(&self, heaps: &Heaps, bytes: usize) {
        let mut state = self.state.lock();
        while state.bytes > bytes
            && let Some((id, span, poison)) = state.inmates.pop_front()
        {
            if let Some(damage) = poison.and_then(|poison| poison.damage()) {
                let (address, offset) = (span.start.0, damage - span.start.0);
                heaps.health().add_corruption(Error::WriteAfterFree { address, offset });
            }
            state.bytes -= span.size;
            heaps.central().acquit(id);
        }
    }
}
