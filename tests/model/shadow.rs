//! What must be true of a pool's addresses and counters, worked out the slow and obvious way.

use crate::support::subject::{Block, overlap};
use std::ops::Range;
use streamalloc::{MemoryPlacement, MemoryPool, MemoryUsage};

/// Names a stream, a stall, a graph or a group.
pub type Id = u32;

#[derive(Clone, Copy, PartialEq)]
pub struct Capture {
    pub lane: usize,
    pub graph: Id,
    /// The graph itself, unless it shares memory.
    pub group: Id,
}

pub struct Live {
    pub block: Block,
    pub placement: MemoryPlacement,
    pub usage: MemoryUsage,
    /// The stream that allocated it.
    pub origin: Option<Id>,
    /// The capture that it was allocated in, if that may reuse it.
    pub capture: Option<Capture>,
    /// What its marks are made from. None where the CPU cannot touch it.
    pub seed: Option<u8>,
}

impl Live {
    /// Both ends, and a sample between them.
    fn marks(&self) -> impl Iterator<Item = (usize, u8)> + use<> {
        let (size, seed) = (self.block.size(), self.seed);
        let offsets =
            (0..usize::BITS).map(|power| (1 << power) - 1).take_while(move |&at| at < size);
        offsets.chain([size - 1]).filter_map(move |at| Some((at, seed? ^ (at % 251) as u8)))
    }

    pub fn mark(&mut self) {
        self.marks().for_each(|(at, byte)| self.block.bytes()[at] = byte);
    }

    pub fn check_marks(&mut self) {
        self.marks().for_each(|(at, byte)| assert_eq!(self.block.bytes()[at], byte, "overwritten"));
    }
}

/// Freed bytes that work may still use.
struct Busy {
    range: Range<usize>,
    /// The stall or graph that holds that work.
    until: Id,
    /// The streams, or group of graphs, that may have the bytes all the same.
    except: Vec<Id>,
}

/// One placement's counters that only rise.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub allocations: usize,
    pub frees: usize,
    pub failed: usize,
    pub rejected: usize,
}

#[derive(Default)]
pub struct Shadow {
    pub live: Vec<Live>,
    busy: Vec<Busy>,
    totals: std::collections::HashMap<MemoryPlacement, Totals>,
}

impl Shadow {
    pub fn totals(&mut self, placement: MemoryPlacement) -> &mut Totals {
        self.totals.entry(placement).or_default()
    }

    /// Checks bytes just handed out. `in_order_of` is the stream, if its order protects them.
    pub fn claim(&self, range: &Range<usize>, in_order_of: Option<Id>) {
        assert!(!self.live.iter().any(|live| overlap(&live.block.range(), range)), "overlap");
        let is_early = |busy: &Busy| {
            overlap(&busy.range, range) && in_order_of.is_none_or(|id| !busy.except.contains(&id))
        };
        assert!(!self.busy.iter().any(is_early), "{range:x?} was reused early");
    }

    pub fn retire(&mut self, range: &Range<usize>, until: &[Id], except: &[Id]) {
        let busy = |&until| Busy { range: range.clone(), until, except: except.to_vec() };
        self.busy.extend(until.iter().map(busy));
    }

    /// A stream that has waited for another may have what that one could.
    pub fn follow(&mut self, waiter: Id, other: Id) {
        let is_news =
            |busy: &&mut Busy| busy.except.contains(&other) && !busy.except.contains(&waiter);
        self.busy.iter_mut().filter(is_news).for_each(|busy| busy.except.push(waiter));
    }

    /// Ends a stall or a graph. What waited for it waits for `heirs` instead.
    pub fn finish(&mut self, id: Id, heirs: &[Id]) {
        let ended: Vec<_> = self.busy.extract_if(.., |busy| busy.until == id).collect();
        ended.iter().for_each(|busy| self.retire(&busy.range, heirs, &busy.except));
        for live in &mut self.live {
            live.capture.take_if(|capture| capture.graph == id);
        }
    }

    pub fn check(&mut self, pool: &MemoryPool) {
        pool.check_invariants();
        let snapshot = pool.snapshot();
        let mut listed: Vec<_> = snapshot.blocks().iter().collect();
        listed.sort_by_key(|block| block.address);
        self.live.sort_by_key(|live| live.block.address);
        assert_eq!(listed.len(), self.live.len());
        for (listed, live) in listed.iter().zip(&self.live) {
            let expected = (live.block.address, live.placement, live.usage);
            assert_eq!((listed.address, listed.placement, listed.usage), expected);
            assert!(listed.size >= live.block.size());
        }
        for placement in MemoryPlacement::ALL {
            let s = snapshot.stats(placement);
            let blocks = || listed.iter().filter(|block| block.placement == placement);
            assert_eq!(s.live_blocks, blocks().count());
            assert_eq!(s.live_bytes, blocks().map(|block| block.size).sum::<usize>());
            for usage in MemoryUsage::ALL {
                let bytes = blocks().filter(|block| block.usage == usage).map(|block| block.size);
                assert_eq!(s.live_bytes_for(usage), bytes.sum::<usize>());
            }
            let idle = s.cached_bytes + s.free_bytes;
            assert_eq!(
                s.live_bytes + s.pending_bytes + s.graph_held_bytes + idle,
                s.reserved_bytes
            );
            assert!(s.largest_free_block <= idle && s.live_bytes <= s.peak_live_bytes);
            assert!((s.reserved_bytes..=s.limit_bytes).contains(&s.peak_reserved_bytes));
            let counted = Totals {
                allocations: s.total_allocations,
                frees: s.total_frees,
                failed: s.failed_allocations,
                rejected: s.rejected_frees,
            };
            assert_eq!(counted, *self.totals(placement));
        }
    }
}
