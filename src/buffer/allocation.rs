//! The record of the graphs that use a block, and the free that waits for them.

use crate::arena::Caller;
use crate::graph::LaunchState;
use crate::stream::{Capture, Dependencies};
use crate::sync::{Arc, Mutex, OnceLock};
use crate::{MemoryPlacement, MemoryPool, Stream};

/// Shared by a buffer and its views. It takes no heap and no lock until they are first captured.
/// A part that is split off has its own, which it merges into the block's when it is dropped.
#[derive(Default)]
pub struct Allocation(OnceLock<Box<Mutex<Vec<GraphUse>>>>);

#[derive(Clone)]
struct GraphUse {
    capture: Arc<Capture>,
    /// Whether the buffer's stream has been added to the graph's launches.
    is_ordered: bool,
}

impl Allocation {
    /// Holds the block for the graph of `capture`, and orders its launches with `stream`, if given.
    pub fn add_capture(&self, capture: &Arc<Capture>, stream: Option<&Stream>) {
        let mut uses = self.0.get_or_init(Box::default).lock();
        if uses.last().is_some_and(|last| {
            last.capture.id() == capture.id() && last.is_ordered >= stream.is_some()
        }) {
            return;
        }
        // Pruning only before the vector grows keeps this O(1), amortized.
        if uses.len() == uses.capacity() {
            uses.retain(|known| !known.capture.is_released());
            let len = uses.len();
            uses.reserve(len);
        }
        uses.push(GraphUse { capture: capture.clone(), is_ordered: stream.is_some() });
        drop(uses);
        LaunchState::of(capture).zip(stream).inspect(|(graph, stream)| graph.add_stream(stream));
    }

    #[inline]
    pub fn was_captured(&self) -> bool {
        self.0.get().is_some()
    }

    /// Whether it was captured, and only in graphs that this crate launches.
    pub fn is_only_in_own_graphs(&self) -> bool {
        self.0
            .get()
            .is_some_and(|uses| uses.lock().iter().all(|it| LaunchState::of(&it.capture).is_some()))
    }

    fn list_uses(&self) -> Vec<GraphUse> {
        let uses = self.0.get().map(|uses| uses.lock());
        uses.iter()
            .flat_map(|uses| uses.iter())
            .filter(|it| !it.capture.is_released())
            .cloned()
            .collect()
    }

    /// The captures whose graphs exist.
    pub fn list_captures(&self) -> Vec<Arc<Capture>> {
        self.list_uses().into_iter().map(|it| it.capture).collect()
    }

    /// Calls `action` on each graph whose launches are ordered with the buffer's stream.
    pub fn for_each_ordered_graph(&self, action: impl Fn(&LaunchState)) {
        let uses = self.list_uses();
        uses.iter()
            .filter(|it| it.is_ordered)
            .filter_map(|it| LaunchState::of(&it.capture))
            .for_each(action);
    }

    /// The same uses, for another part on `stream`.
    pub fn duplicate(&self, stream: &Stream) -> Self {
        let copy = Self::default();
        self.list_uses()
            .iter()
            .for_each(|it| copy.add_capture(&it.capture, it.is_ordered.then_some(stream)));
        copy
    }

    pub fn add_to(self, dependencies: &mut Dependencies) {
        let uses = self.0.into_inner().map(|uses| uses.into_inner());
        uses.into_iter().flatten().for_each(|it| dependencies.add_capture(it.capture));
    }
}

/// A live block of a pool.
#[derive(Clone, Copy)]
pub struct Block {
    pub placement: MemoryPlacement,
    pub start: usize,
    /// 0 if there is no block.
    pub size: usize,
}

impl Block {
    /// Frees it behind the work on `stream`, and behind the graphs of `allocation`.
    #[inline]
    pub fn free(self, pool: &MemoryPool, stream: &Stream, allocation: Allocation) {
        let Self { placement, start, size } = self;
        if allocation.was_captured() {
            let mut dependencies = Dependencies::default();
            allocation.add_to(&mut dependencies);
            self.free_deferred(pool, stream, dependencies);
        } else if size > 0 {
            // The core reports a failure itself.
            _ = pool.core().free(
                placement,
                (start, size),
                Caller::after_copies(stream.state()),
                None,
            );
        }
    }

    /// Frees it behind the work on `stream`, and behind `dependencies`.
    #[cold]
    pub fn free_deferred(self, pool: &MemoryPool, stream: &Stream, dependencies: Dependencies) {
        let Self { placement, start, size } = self;
        if size > 0 && !pool.is_forked() {
            let graphs =
                dependencies.captures().iter().filter_map(|capture| LaunchState::of(capture));
            graphs.for_each(|graph| graph.remove_unwritten(start..start + size));
            _ = pool.core().free_deferred(
                placement,
                start,
                Caller::after_copies(stream.state()),
                dependencies,
            );
        }
    }
}
