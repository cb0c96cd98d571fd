//! The model's operations on blocks. `via` is a lane, or None for the calls without a stream.

use super::Model;
use super::shadow::{Id, Live};
use crate::support::subject::Route;
use std::alloc::Layout;
use std::ops::Range;
use streamalloc::MemoryPlacement::{self, Gpu};
use streamalloc::{Error, MemoryUsage, Seal};

impl Model<'_> {
    fn route(&self, placement: MemoryPlacement, via: Option<usize>) -> Route {
        self.subject.route(placement, via.map(|lane| &self.lanes[lane].stream))
    }

    /// The stream or group whose order alone makes reuse safe, if there is one.
    fn order(&self, placement: MemoryPlacement, via: Option<usize>) -> Option<Id> {
        let lane = via.filter(|_| placement == Gpu)?;
        Some(self.capture_on(lane).map_or(self.lanes[lane].id, |capture| capture.group))
    }

    fn retire(&mut self, range: &Range<usize>, live: &Live, via: Option<usize>) {
        let now = via.and_then(|lane| self.capture_on(lane));
        if let Some(origin) = live.capture {
            let is_scratch = now == Some(origin);
            self.shadow.retire(
                range,
                &[origin.graph],
                is_scratch.then_some(origin.group).as_slice(),
            );
            if is_scratch {
                return;
            }
        }
        let until: Vec<_> = match via {
            Some(lane) => {
                self.lanes[lane].behind.iter().copied().chain(now.map(|now| now.graph)).collect()
            }
            None => self.stalls.iter().map(|&(id, _)| id).collect(),
        };
        self.shadow.retire(
            range,
            &until,
            self.order(live.placement, via).filter(|_| now.is_none()).as_slice(),
        );
    }

    pub(super) fn allocate(&mut self, via: Option<usize>) {
        let placement = self.input.pick(&self.placements);
        let (size, align) = (self.input.size(), self.input.alignment());
        let usage = self.input.pick(&MemoryUsage::ALL);
        self.allocate_block(Route { usage, ..self.route(placement, via) }, via, size, align);
    }

    fn allocate_block(&mut self, route: Route, via: Option<usize>, size: usize, align: usize) {
        let Route { placement, usage, .. } = route;
        let Some(block) = self.attempt(|_| route.try_allocate(size, align)) else {
            self.shadow.totals(placement).failed += 1;
            return;
        };
        assert!(!matches!(self.seal, Some((Seal::Allocation, _))), "allocated when sealed");
        assert_eq!(block.address % align, 0);
        self.shadow.claim(&block.range(), self.order(placement, via));
        let totals = self.shadow.totals(placement);
        totals.allocations += 1;
        let seed = self.target.can_touch(placement).then_some(totals.allocations as u8);
        let origin = via.map(|lane| self.lanes[lane].id);
        let capture = via.and_then(|lane| self.capture_on(lane));
        let capture = capture.filter(|_| placement == Gpu && !self.debug);
        let mut live = Live { block, placement, usage, origin, capture, seed };
        live.mark();
        self.shadow.live.push(live);
    }

    /// Many blocks of one small size, most of them freed again: enough to fill caches and batches.
    pub(super) fn burst(&mut self, via: Option<usize>) {
        let (placement, size) = (self.input.pick(&self.placements), 1 + self.input.size() % 70_000);
        let kept = self.shadow.live.len() + self.input.below(4);
        for _ in 0..self.input.below(48) {
            self.allocate_block(self.route(placement, via), via, size, 1);
        }
        while self.shadow.live.len() > kept {
            self.free_block(kept, via);
        }
    }

    pub(super) fn free(&mut self, via: Option<usize>) {
        if let Some(position) = self.input.position(&self.shadow.live)
            && via.is_none_or(|lane| self.follow_origin(position, lane))
        {
            self.free_block(position, via);
        }
    }

    /// A device block may be freed only on a stream that has waited for the one that allocated it.
    /// Arranges that, or returns false.
    fn follow_origin(&mut self, position: usize, lane: usize) -> bool {
        let Live { placement, origin, .. } = self.shadow.live[position];
        if placement != Gpu || origin.is_none_or(|id| id == self.lanes[lane].id) {
            return true;
        }
        let Some(origin) = self.lanes.iter().position(|lane| Some(lane.id) == origin) else {
            return self.stalls.is_empty();
        };
        if self.capture_on(lane).or(self.capture_on(origin)).is_some() {
            return false;
        }
        self.lanes[lane].stream.wait_for(&self.lanes[origin].stream).unwrap();
        self.shadow.follow(self.lanes[lane].id, self.lanes[origin].id);
        let mut behind = [&self.lanes[lane].behind[..], &self.lanes[origin].behind].concat();
        behind.sort_unstable();
        behind.dedup();
        self.lanes[lane].behind = behind;
        true
    }

    pub(super) fn free_block(&mut self, position: usize, via: Option<usize>) {
        let mut live = self.shadow.live.swap_remove(position);
        live.check_marks();
        let route = self.route(live.placement, via);
        self.retire(&live.block.range(), &live, via);
        self.attempt(|_| Ok(route.free(live.block)));
        self.shadow.totals(live.placement).frees += 1;
    }

    pub(super) fn resize(&mut self, lane: usize) {
        let Some(position) = self.input.position(&self.shadow.live) else { return };
        if !self.follow_origin(position, lane) {
            return;
        }
        let mut live = self.shadow.live.swap_remove(position);
        let (route, old) = (self.route(live.placement, Some(lane)), live.block.range());
        let size = [self.input.size(), old.len() + self.input.size(), old.len().div_ceil(2)];
        let size = self.input.pick(&size);
        live.check_marks();
        self.attempt(|_| Ok(route.resize_in_place(&mut live.block, size)));
        let new = live.block.range();
        if new.end > old.end {
            self.shadow.claim(&(old.end..new.end), self.order(live.placement, Some(lane)));
            // The added bytes are good only in this stream's order.
            live.origin = Some(self.lanes[lane].id);
        } else if new.end < old.end {
            self.retire(&(new.end..old.end), &live, Some(lane));
        }
        live.mark();
        self.shadow.live.push(live);
    }

    pub(super) fn free_badly(&mut self, via: Option<usize>) {
        let Some(position) = self.input.position(&self.shadow.live) else { return };
        let (block, actual) =
            (&self.shadow.live[position].block, self.shadow.live[position].placement);
        let (given, offset) = (self.input.pick(&self.placements), self.input.size() % block.size());
        let address = block.address + if self.input.one_in(2) { offset } else { 0 };
        let expected = match () {
            () if address != block.address => {
                Error::InteriorPointer { address, block: block.address }
            }
            () if given != actual => Error::WrongPlacement { address, given, actual },
            () => return,
        };
        // SAFETY: no block of that placement starts there.
        let rejected = unsafe { self.route(given, via).free_at(address, Layout::new::<u8>()) };
        assert_eq!(rejected, Err(expected));
        assert_eq!(self.subject.take_errors().last(), Some(&expected.to_string()));
        self.shadow.totals(given).rejected += 1;
    }
}
