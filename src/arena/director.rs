//! The arena's operations. It takes the fast paths itself, and directs its parts for the rest.

use super::freeing::{self, Freeing, is_urgent, wait_of};
use super::growth::{Growth, release_idle_pieces};
use super::health::{Conditions, Health};
use super::heaps::Place;
use super::inspect::{self, Whereabouts};
use super::limit::{AtLimit, must_queue};
use super::parts::{Context, Parts, Tallies};
use super::pending::{Free, Freed, Holder, Wait};
use super::policy;
use super::reclaim::{Extent, Reclaimer};
use super::request::{AllocationArgs, Caller, STREAMLESS_SHARDS, Settings, WaitPolicy};
use super::search::Search;
use super::shared_heap::Taker;
use super::sweep::{Fencing, Sweep};
use super::wait_queue::{Ticket, WaitQueue};
use super::{binding, resizing, seams};
use crate::driver::{GRANULE, Process};
use crate::heap::{Address, Block, Class, GRAIN, LARGEST_SMALL, Label, PAGE};
use crate::stream::{Dependencies, Stream, StreamState};
use crate::sync::{Arc, Backoff, Deadline, Ordering};
use crate::{Error, MemoryPlacement, MemoryStats, Result, Seal};
use std::time::Duration;

pub struct Arena {
    process: Process,
    parts: Parts,
}

impl Arena {
    pub fn new(context: Context, settings: Settings) -> Self {
        Self { process: Process::current(), parts: Parts::new(context, settings) }
    }

    pub fn settings(&self) -> &Settings {
        &self.parts.settings
    }

    #[inline(always)]
    pub fn health(&self) -> &Health {
        self.parts.health()
    }

    pub fn tallies(&self) -> &Tallies {
        &self.parts.tallies
    }

    fn reclaimer(&self) -> Reclaimer<'_> {
        Reclaimer::new(&self.parts)
    }

    /// The fast path: one spin lock, and no call that can fail. The alignment is at most a page.
    #[inline(always)]
    pub fn try_allocate(&self, request: AllocationArgs, caller: Caller<'_>) -> Option<Address> {
        let AllocationArgs { placement, size, label, wait_policy, is_seamless, .. } = request;
        let (is_device, align) = (placement == MemoryPlacement::Gpu, request.block_align());
        let (heaps, stream) = (&self.parts.heaps, &**caller.stream);
        // A graph may be launched anywhere, so it cannot rely on this stream's order.
        if !self.process.is_current() || (is_device && !stream.is_surely_uncaptured()) {
            return None;
        }
        let slow = Conditions::SLOW_ALLOCATION;
        let slow = if is_seamless { slow.or(Conditions::SEAMS) } else { slow };
        let slow = if matches!(wait_policy, WaitPolicy::Frees(_)) {
            slow.or(Conditions::WAITERS)
        } else {
            slow
        };
        if let Some(class) = Class::of(size, align) {
            let mut cell = heaps.shard(caller.slot)?;
            let shard = cell.as_mut().filter(|shard| shard.is_owned_by(stream))?;
            if heaps.health().has_any(slow) {
                return None;
            }
            return shard.allocate(class, align, label, heaps.map());
        }
        let Some(order) = (is_device && stream.is_stream()).then_some(stream) else {
            return self.try_allocate_large::<false>(size, align, label, slow, stream);
        };
        self.try_allocate_large::<true>(size, align, label, slow, order)
    }

    #[inline(never)]
    fn try_allocate_large<const IN_ORDER: bool>(
        &self,
        size: usize,
        align: usize,
        label: Label,
        slow: Conditions,
        stream: &StreamState,
    ) -> Option<Address> {
        // A stream that has a tenant is known to be on this device.
        if size.cast_signed() <= 0 || !(IN_ORDER || self.is_on_device(stream)) {
            return None;
        }
        let (heaps, size) = (&self.parts.heaps, size.next_multiple_of(GRAIN));
        let keeps_apart = policy::keeps_apart(size, stream.contention().is_high());
        stream.contention().pass();
        if keeps_apart {
            let mut cell = heaps.shard(STREAMLESS_SHARDS + stream.position())?;
            let shard = cell
                .as_mut()
                .filter(|shard| shard.is_owned_by(stream) && !heaps.health().has_any(slow))?;
            return shard.allocate_large(size, align, label, heaps.map());
        }
        let mut central = heaps.central_for(stream);
        if self.health().has_any(slow)
            || (IN_ORDER && central.heap().tenant(stream.clock()).is_none())
        {
            return None;
        }
        central.allocate(size, align, label, IN_ORDER.then_some(stream.clock()))
    }

    /// The slow path, which can do everything that the fast one can.
    pub fn allocate(&self, request: AllocationArgs, caller: Caller<'_>) -> Result<Address> {
        self.process.check()?;
        if request.is_seamless && self.health().has_any(Conditions::SEAMS) {
            let any = AllocationArgs { is_seamless: false, ..request };
            return seams::avoid(&self.parts, request.size, caller, || self.allocate(any, caller));
        }
        let quarantine = self.parts.quarantine.as_ref();
        let size = self.add_guard_bytes(request.size);
        let found = self.find_room(AllocationArgs { size, ..request }, caller);
        let address = found.inspect_err(|&error| self.health().close_if_permanent(error))?;
        quarantine.inspect(|quarantine| quarantine.post_guard(address, request.size));
        Ok(address)
    }

    /// Takes what can be had without waiting, growing, or passing a waiter. After None, a call to
    /// `allocate` gives the reason.
    pub fn allocate_at_once(&self, request: AllocationArgs, caller: Caller<'_>) -> Option<Address> {
        let hindrances = Conditions::SLOW_ALLOCATION.or(Conditions::WAITERS);
        let is_open = self.process.is_current() && !self.health().has_any(hindrances);
        (is_open && request.size <= self.parts.space.limit()).then_some(())?;
        self.parts.context.device.driver().check_not_reset().ok()?;
        binding::bind(&self.parts, caller).ok()?;
        let request = AllocationArgs { wait_policy: WaitPolicy::Nothing, ..request };
        Search::new(&self.parts, caller, request).ok()?.without_growing().ok()?
    }

    fn add_guard_bytes(&self, size: usize) -> usize {
        size.saturating_add(self.parts.quarantine.as_ref().map_or(0, |it| it.guard_bytes()))
    }

    /// Whether no free could make `size` bytes fit.
    pub fn is_oversized(&self, size: usize) -> bool {
        self.add_guard_bytes(size) > self.parts.get_capacity()
    }

    /// A ticket for a later allocation with [`WaitPolicy::Queued`]. That fails with
    /// [`Error::CANCELLED`] if the ticket leaves the queue first.
    pub fn join_queue(&self, size: usize) -> Ticket {
        self.wait_queue()
            .join(self.health(), self.add_guard_bytes(size), true, || self.parts.get_capacity())
    }

    pub fn wait_queue(&self) -> &WaitQueue {
        &self.parts.wait_queue
    }

    /// Makes the free of the live block at `address` wait for `stream` too.
    pub fn record_stream(&self, address: Address, stream: &Stream) {
        if !self.health().has_any(Conditions::RECORDED_STREAMS) {
            self.health().set(Conditions::RECORDED_STREAMS, true);
        }
        self.count_metadata_allocation();
        self.parts.recorded_streams.insert(address, stream);
    }

    pub fn take_recorded_streams(&self, address: Address) -> Vec<Stream> {
        self.parts.recorded_streams.remove(address)
    }

    /// Counts a use of the process heap to track a block.
    pub fn count_metadata_allocation(&self) {
        self.parts.heaps.count_metadata_allocation();
    }

    /// The size of the live block that starts at `address`.
    pub fn size_of(&self, address: Address) -> Option<usize> {
        self.process.is_current().then(|| inspect::size_at(&self.parts.heaps, address))?
    }

    fn find_room(&self, request: AllocationArgs, caller: Caller<'_>) -> Result<Address> {
        let (parts, limit) = (&self.parts, self.parts.space.limit());
        self.health().check_open()?;
        parts.context.device.driver().check_not_reset()?;
        if request.size > limit || request.block_align() > limit.max(GRANULE) {
            parts.check_supported()?;
            return Err(parts.out_of_memory(request.size));
        }
        binding::bind(&self.parts, caller)?;
        let search = Search::new(parts, caller, request)?;
        if !must_queue(parts, request.wait_policy)
            && let Some(address) = search.below_limit()?
        {
            return Ok(address);
        }
        AtLimit::new(parts, &search).allocate()
    }

    /// Keeps every block within one piece. For an arena that has no memory yet.
    pub fn avoid_seams(&self) {
        seams::stop_mapping(&self.parts);
    }

    /// Lets the waiters know of a seal or a lost device.
    pub fn wake_if_closed(&self) {
        if self.health().has_any(Conditions::CLOSED) {
            self.parts.wait_queue.notify(self.health());
        }
    }

    /// Sets up a caller's shard ahead of its first allocation, if this arena has a reservation.
    pub fn prepare(&self, caller: Caller<'_>) -> Result<()> {
        if self.parts.settings.reservation == 0 {
            Ok(())
        } else {
            binding::bind(&self.parts, caller)
        }
    }

    /// The fast path: one spin lock. `size` is only a guess at where the block is.
    #[inline(always)]
    pub fn try_free(
        &self,
        address: Address,
        size: usize,
        caller: Caller<'_>,
        is_device: bool,
    ) -> Result<(), Freeing> {
        let (heaps, stream) = (&self.parts.heaps, &**caller.stream);
        if !self.process.is_current()
            || !stream.is_surely_uncaptured()
            || is_urgent(&self.parts, stream)
        {
            return Err(Freeing::NotStarted);
        }
        let free = Free { stream, key: stream.id().0, wait: wait_of(caller, is_device) };
        if (size <= LARGEST_SMALL || stream.contention().is_high())
            && let Some(slot) = heaps.map().get(address)
            && let Some(mut cell) = heaps.shard(slot.shard())
            && let Some(shard) = cell.as_mut()
            && !self.needs_slow_free(address)
            && (shard.is_owned_by(stream) || self.is_on_device(stream))
        {
            match shard.free(slot, address, free) {
                Freed::Done => return Ok(()),
                Freed::ChoreDue => return Err(Freeing::Chore(Place::Shard(slot.shard()))),
                Freed::NoQueue => return Err(Freeing::Uncaptured),
                Freed::NotLive => {}
            }
        }
        self.try_free_large(address, stream, free.wait)
    }

    #[inline(always)]
    fn needs_slow_free(&self, address: Address) -> bool {
        self.health().has_any(Conditions::SLOW_FREE.or(Conditions::RECORDED_STREAMS))
            && self.confirm_slow_free(address)
    }

    /// Out of line, so that the fast path stays small enough to be inlined into containers.
    #[cold]
    #[inline(never)]
    fn confirm_slow_free(&self, address: Address) -> bool {
        self.health().has_any(Conditions::SLOW_FREE)
            || self.parts.recorded_streams.may_contain(address)
    }

    #[inline(always)]
    fn is_on_device(&self, stream: &StreamState) -> bool {
        stream.shares_device_with(&self.parts.context.device)
    }

    #[inline(never)]
    fn try_free_large(
        &self,
        address: Address,
        stream: &StreamState,
        wait: Wait,
    ) -> Result<(), Freeing> {
        let free = Free { stream, key: stream.id().0, wait };
        let mut central = self.parts.heaps.central_for(stream);
        if self.needs_slow_free(address) || !self.is_on_device(stream) {
            return Err(Freeing::Uncaptured);
        }
        match central.free(address, free) {
            Freed::Done => Ok(()),
            Freed::ChoreDue => Err(Freeing::Chore(Place::Central)),
            Freed::NotLive | Freed::NoQueue => Err(Freeing::Uncaptured),
        }
    }

    /// As [`freeing::free`].
    pub fn free(
        &self,
        address: Address,
        caller: Caller<'_>,
        progress: Freeing,
        dependencies: Dependencies,
    ) -> Result<bool> {
        self.process.check()?;
        freeing::free(&self.parts, address, caller, progress, dependencies)
    }

    /// Changes a block's size where it lies, or returns None and changes nothing.
    #[inline(always)]
    pub fn resize(
        &self,
        address: Address,
        [old, new]: [usize; 2],
        align: usize,
        caller: Caller<'_>,
    ) -> Option<()> {
        // A small block moves whenever its class changes, which takes no lock to see. So does one
        // that becomes small, which gives its memory back.
        let class_of = |size| Class::of(size, align.min(PAGE));
        let (old_class, new_class) = (class_of(old), class_of(new));
        let is_possible = if new >= old { old_class == new_class } else { new_class.is_none() };
        (is_possible && self.process.is_current())
            .then(|| resizing::resize(&self.parts, address, old, new, caller))?
    }

    /// Takes in a stream's finished frees, and lets go of it if it has gone and is idle.
    pub fn flush(&self, stream: &Arc<StreamState>) {
        let (reclaimer, key, slot) = (self.reclaimer(), stream.id().0, Caller::stream(stream).slot);
        for place in [Place::Shard(slot), Place::Central] {
            reclaimer
                .backlog(place, key)
                .inspect(|backlog| reclaimer.collect(place, backlog, Extent::All));
        }
        reclaimer.tidy(slot, Extent::Bounded);
    }

    /// Takes the reservation from the driver.
    pub fn reserve(&self) -> Result<()> {
        let Settings { reservation, limit, .. } = self.parts.settings;
        self.parts.check_supported()?;
        let size = reservation.checked_next_multiple_of(GRAIN).unwrap_or(limit).min(limit);
        if reservation <= limit && Growth::new(&self.parts, None, Taker::Stream).reserve(size)? {
            Ok(())
        } else {
            Err(self.parts.out_of_memory(reservation))
        }
    }

    /// Says that blocks of `size` bytes in all are about to be asked for, so that the arena can grow
    /// for them at once. Their own allocations meet any failure.
    pub fn grow_ahead(&self, size: usize) {
        if self.process.is_current() && !self.health().has_any(Conditions::CLOSED) {
            self.health().tolerate(Growth::new(&self.parts, None, Taker::Stream).grow_ahead(size));
        }
    }

    /// Waits for pending frees, then gives back idle memory until `target` bytes are reserved.
    pub fn trim(&self, target: usize) -> Result<()> {
        self.process.check()?;
        self.parts.context.device.driver().check_not_reset()?;
        if self.health().is_sealed() {
            return Err(Error::Sealed { action: "give back memory that it could not take again" });
        }
        Backoff::new(Deadline::never())
            .wait_until(|| !self.parts.is_releasing.load(Ordering::Acquire));
        let is_over = self.parts.heaps.reserved() > target;
        if is_over || target == 0 {
            Sweep::new(&self.parts, Fencing::Direct, true).trim(target, 0, Duration::MAX)
        } else {
            Ok(())
        }
    }

    pub fn set_limit(&self, bytes: usize) -> Result<()> {
        self.process.check()?;
        if self.health().is_sealed() {
            return Err(Error::Sealed { action: "change its limit" });
        }
        self.parts.space.set_limit(bytes);
        self.parts.wait_queue.notify_capacity(self.health(), self.parts.get_capacity());
        self.trim(bytes)
    }

    /// The bytes that are reserved, if it may give back some beyond its reservation.
    fn spare_of(&self) -> Option<usize> {
        let reserved = self.parts.heaps.reserved();
        let is_open = !self.health().is_sealed() && self.health().lost().is_none();
        (is_open && reserved > self.parts.settings.reservation).then_some(reserved)
    }

    /// Gives back up to `bytes` of idle memory beyond the reservation, without waiting for the GPU.
    /// Returns whether more may follow, once fences have finished or the driver has taken a piece.
    pub fn make_room(&self, bytes: usize, may_block: bool) -> bool {
        let is_fencing = self.spare_of().is_some_and(|reserved| {
            let mut sweep = Sweep::new(&self.parts, Fencing::delegated(None, may_block), false);
            let floor = self.parts.settings.reservation;
            sweep.advance() | sweep.release(reserved.saturating_sub(bytes), floor, false)
        });
        // Last, since the sweep does not see a piece that another thread has just withdrawn.
        is_fencing || self.parts.heaps.central().ledger().is_giving_back()
    }

    /// Gives back idle regions, however long the GPU makes that take.
    pub fn release_regions(&self, target: usize, floor: usize) {
        self.health().tolerate(release_idle_pieces(&self.parts, |_| true, target, floor));
        self.parts.is_releasing.store(false, Ordering::Release);
    }

    /// Gives back the memory that has not been needed since the last call.
    pub fn release_unneeded(&self) {
        const TIMEOUT: Duration = Duration::from_millis(50);
        let stats = self.stats();
        let need = self.parts.heaps.central().take_recent_need(&stats);
        let (target, floor) = (policy::kept_for(need), self.parts.settings.reservation);
        if self.spare_of().is_some_and(|reserved| reserved > target) {
            // Failures are kept as faults.
            _ = Sweep::new(&self.parts, Fencing::Direct, true).trim(target, floor, TIMEOUT);
        }
    }

    pub fn seal(&self, seal: Seal) -> Result<()> {
        self.process.check()?;
        binding::seal(&self.parts, seal)
    }

    /// Treats every graph as released.
    pub fn release_graphs(&self) -> Result<()> {
        self.process.check()?;
        let heaps = &self.parts.heaps;
        self.parts.graphs.release_all();
        for place in heaps.slots().map(Place::Shard).chain([Place::Central]) {
            heaps.with(place, |holder: &mut dyn Holder| holder.pending().release_graphs());
        }
        Ok(())
    }

    pub fn check_supported(&self) -> Result<()> {
        self.parts.check_supported()
    }

    pub fn stats(&self) -> MemoryStats {
        self.parts.stats()
    }

    pub fn reset_peaks(&self) {
        let heaps = &self.parts.heaps;
        if self.process.is_current() {
            heaps
                .slots()
                .for_each(|slot| _ = heaps.with_shard(slot, |shard| shard.counts().reset_peak()));
            heaps.central().reset_peaks();
        }
    }

    pub fn live_blocks(&self) -> Vec<Block> {
        if self.process.is_current() { inspect::live_blocks(&self.parts.heaps) } else { Vec::new() }
    }

    pub fn locate(&self, address: Address) -> Whereabouts {
        if !self.process.is_current() || !self.parts.space.contains(address) {
            return Whereabouts::Outside;
        }
        let block = inspect::block_around(&self.parts.heaps, address);
        block.map_or(Whereabouts::Idle, |block| Whereabouts::InBlock(block.start))
    }

    pub fn check_invariants(&self) {
        inspect::check_invariants(&self.parts.heaps);
        assert!(self.parts.heaps.reserved() <= self.parts.settings.limit);
    }
}
