//! What every interface goes through: validation, then an arena, then reporting.

use super::deferred_release::DeferredReleases;
use super::journal::Journal;
use super::recorder::{SafeRecorder, Severity, is_reporting, report_message};
use crate::arena::{
    AllocationArgs, Arena, Caller, Context, Freeing, Neighbour, WaitPolicy, Whereabouts,
};
use crate::driver::{Driver, Process};
use crate::heap::{Address, PAGE};
use crate::stream::{
    BorrowedStreams, Dependencies, DeviceContext, Exposure, StreamClient, StreamState,
};
use crate::sync::{Arc, Mutex, MutexGuard, OnceLock, Ordering::Relaxed};
use crate::unwind::NoUnwind;
use crate::{DriverError, Error, MemoryPlacement, Result};
use std::num::NonZero;
use std::ptr::NonNull;
use std::time::Duration;

pub struct Core {
    pub arenas: [Box<Arena>; 4],
    pub context: Context,
    /// For calls that take no recorder.
    pub recorder: NoUnwind<Arc<dyn SafeRecorder>>,
    pub borrowed_streams: BorrowedStreams,
    /// It never has work, so its blocks are usable on any stream.
    pub idle_stream: OnceLock<Arc<StreamState>>,
    pub deferred_releases: Arc<DeferredReleases>,
    pub tags: Mutex<Vec<Arc<str>>>,
    pub journals: [Option<Mutex<Journal>>; 4],
}

#[inline(always)]
fn pointer(address: Address) -> Option<NonNull<u8>> {
    NonZero::new(address.0).map(NonNull::with_exposed_provenance)
}

impl Core {
    #[inline(always)]
    pub fn arena(&self, placement: MemoryPlacement) -> &Arena {
        &self.arenas[placement.index()]
    }

    /// Orders the calls that have no stream.
    #[inline(always)]
    pub fn device(&self) -> &Arc<StreamState> {
        &self.context.device
    }

    #[inline(always)]
    pub fn streamless(&self) -> Caller<'_> {
        Caller::streamless(self.device())
    }

    pub fn driver(&self) -> &Arc<dyn Driver> {
        self.device().driver()
    }

    pub fn device_context(&self) -> &Arc<DeviceContext> {
        self.device().context()
    }

    pub fn get_idle_stream(&self) -> Result<&Arc<StreamState>> {
        if let Some(stream) = self.idle_stream.get() {
            return Ok(stream);
        }
        let stream = StreamState::new(self.device_context(), None, Exposure::UNUSED)?;
        Ok(self.idle_stream.get_or_init(|| stream))
    }

    pub fn process(&self) -> Process {
        self.device().process()
    }

    /// The fast path, for an alignment that is 0 or a power of two. After None, call [`Self::allocate`].
    #[inline(always)]
    pub fn try_allocate(&self, args: AllocationArgs, caller: Caller<'_>) -> Option<NonNull<u8>> {
        if args.align > PAGE {
            return None;
        }
        pointer(self.arena(args.placement).try_allocate(args, caller)?)
    }

    /// The fast path, then the slow one, for a front end with nothing to do in between.
    #[inline(always)]
    pub fn serve(
        &self,
        args: AllocationArgs,
        caller: Caller<'_>,
        recorder: &dyn SafeRecorder,
    ) -> Result<NonNull<u8>> {
        let is_valid = args.align & args.align.wrapping_sub(1) == 0;
        match if is_valid { self.try_allocate(args, caller) } else { None } {
            Some(block) => Ok(block),
            None => self.allocate(args, caller, recorder),
        }
    }

    #[cold]
    #[inline(never)]
    pub fn allocate(
        &self,
        args: AllocationArgs,
        caller: Caller<'_>,
        recorder: &dyn SafeRecorder,
    ) -> Result<NonNull<u8>> {
        let AllocationArgs { placement, size, align: alignment, .. } = args;
        let (arena, too_large) = (self.arena(placement), Error::TooLarge { size, alignment });
        let align = alignment.max(1);
        let allocated = match size {
            0 => return Err(Error::ZeroSize),
            _ if !align.is_power_of_two() => Err(Error::BadAlignment { alignment }),
            _ if std::alloc::Layout::from_size_align(size, align).is_err() => Err(too_large),
            _ => arena.allocate(args, caller),
        };
        if allocated == Err(Error::CANCELLED) {
            return Err(Error::CANCELLED);
        }
        let log = |mut journal: MutexGuard<'_, Journal>| {
            journal.allocated(allocated.ok().map(|address| address.0), size, caller.stream)
        };
        if let Some(Err(error)) = self.journal(placement).map(log) {
            error.report_to(recorder);
        }
        if allocated.is_err() {
            arena.tallies().failed_allocations.fetch_add(1, Relaxed);
        }
        self.conclude(arena, allocated, recorder)
            .and_then(|address| pointer(address).ok_or(too_large))
    }

    /// Takes what can be had without waiting, growing, or passing a waiter. `args` is valid, and
    /// need not be seamless. It reports no failure.
    pub fn allocate_at_once(&self, args: AllocationArgs, caller: Caller<'_>) -> Option<usize> {
        let in_turn = AllocationArgs { wait_policy: WaitPolicy::Frees(Duration::MAX), ..args };
        let at_hand =
            self.try_allocate(in_turn, caller).map(|block| block.expose_provenance().get());
        at_hand.or_else(|| {
            let arena = self.arena(args.placement);
            let found = arena.allocate_at_once(args, caller);
            self.conclude(arena, Ok(found), &*self.recorder).ok()?.map(|address| address.0)
        })
    }

    /// Fails an allocation that a front end will not pass on.
    pub fn refuse(&self, placement: MemoryPlacement, error: Error) -> Error {
        self.arena(placement).tallies().failed_allocations.fetch_add(1, Relaxed);
        error.report_to(&*self.recorder);
        error
    }

    /// `size` is only a guess at where the block is. Any will do.
    #[inline(always)]
    pub fn free(
        &self,
        placement: MemoryPlacement,
        (address, size): (usize, usize),
        caller: Caller<'_>,
        recorder: Option<&dyn SafeRecorder>,
    ) -> Result<()> {
        let is_device = placement == MemoryPlacement::Gpu;
        match self.arena(placement).try_free(Address(address), size, caller, is_device) {
            Ok(()) => Ok(()),
            Err(progress) => {
                std::hint::cold_path();
                // A copy, so that only this branch puts the caller in memory.
                self.finish_free(placement, address, Caller { ..caller }, progress, None, recorder)
            }
        }
    }

    /// Frees a block that also waits for `dependencies`.
    pub fn free_deferred(
        &self,
        placement: MemoryPlacement,
        address: usize,
        caller: Caller<'_>,
        dependencies: Dependencies,
    ) -> Result<()> {
        self.finish_free(placement, address, caller, Freeing::NotStarted, Some(dependencies), None)
    }

    #[cold]
    #[inline(never)]
    fn finish_free(
        &self,
        placement: MemoryPlacement,
        address: usize,
        caller: Caller<'_>,
        progress: Freeing,
        dependencies: Option<Dependencies>,
        recorder: Option<&dyn SafeRecorder>,
    ) -> Result<()> {
        let (arena, recorder) = (self.arena(placement), recorder.unwrap_or(&*self.recorder));
        let mut dependencies = dependencies.unwrap_or_default();
        if !matches!(progress, Freeing::Chore(_))
            && caller.stream.check_device(self.device()).is_ok()
        {
            let recorded = arena.take_recorded_streams(Address(address));
            let others = recorded.iter().filter(|other| other.state().id() != caller.stream.id());
            others.for_each(|other| dependencies.add_stream(other.state()));
        }
        // Held across the free, so that the address's next allocation is logged after it.
        let journal = self.journal(placement);
        let freed = arena.free(Address(address), caller, progress, dependencies);
        let journal = journal.filter(|_| freed == Ok(true));
        if let Some(Err(error)) = journal.map(|mut journal| journal.freed(address, caller.stream)) {
            error.report_to(recorder);
        }
        let freed = freed
            .and_then(|found| if found { Ok(()) } else { Err(self.explain(placement, address)) });
        if freed.is_err() {
            arena.tallies().rejected_frees.fetch_add(1, Relaxed);
        }
        self.conclude(arena, freed, recorder)
    }

    /// Fails, without reporting that, unless a block of `placement` is live at `address`.
    pub fn check_live(&self, placement: MemoryPlacement, address: usize) -> Result<()> {
        let reason = "no live block of that placement starts at that address";
        self.arena(placement)
            .size_of(Address(address))
            .map(drop)
            .ok_or(Error::InvalidArgument { reason })
    }

    /// Resizes a block where it lies, or returns false and changes nothing.
    #[inline(always)]
    pub fn resize(
        &self,
        placement: MemoryPlacement,
        address: usize,
        sizes: [usize; 2],
        align: usize,
        caller: Caller<'_>,
    ) -> bool {
        let arena = self.arena(placement);
        let resized = arena.resize(Address(address), sizes, align, caller);
        if arena.health().has_faults() {
            _ = self.conclude(arena, Ok(()), &*self.recorder);
        }
        resized.is_some()
    }

    fn journal(&self, placement: MemoryPlacement) -> Option<MutexGuard<'_, Journal>> {
        let journal = self.journals[placement.index()].as_ref()?;
        self.process().is_current().then(|| journal.lock())
    }

    /// Why `address` is not a live block of `given`.
    fn explain(&self, given: MemoryPlacement, address: usize) -> Error {
        let explain_in = |actual| match self.arena(actual).locate(Address(address)) {
            Whereabouts::Outside => None,
            Whereabouts::InBlock(Address(block)) if block != address => {
                Some(Error::InteriorPointer { address, block })
            }
            Whereabouts::InBlock(_) if actual != given => {
                Some(Error::WrongPlacement { address, given, actual })
            }
            // A block that is live here now was handed out again after the free looked.
            Whereabouts::InBlock(_) | Whereabouts::Idle => Some(Error::DoubleFree { address }),
        };
        MemoryPlacement::ALL
            .into_iter()
            .find_map(explain_in)
            .unwrap_or(Error::ForeignPointer { address })
    }

    /// Reports an operation's error, and any faults found along the way.
    pub fn conclude<T>(
        &self,
        arena: &Arena,
        result: Result<T>,
        recorder: &dyn SafeRecorder,
    ) -> Result<T> {
        let failure = result.as_ref().err().copied();
        let is_ours = self.process().is_current();
        if is_ours {
            arena.wake_if_closed();
        }
        // Inside a recorder, faults stay queued: their reports would be discarded.
        let faults = (is_ours && !is_reporting()).then(|| arena.health().drain_faults());
        for error in
            faults.into_iter().flatten().filter(|&fault| Some(fault) != failure).chain(failure)
        {
            match error {
                // Statics are dropped after the driver has begun to unload, which harms nothing.
                Error::Driver(DriverError { code: DriverError::SHUTTING_DOWN, .. }) => {
                    report_message(recorder, Severity::Debug, format_args!("{error}"));
                }
                // The other placements' caches hold memory that may be gone.
                Error::Driver(DriverError { code: DriverError::CONTEXT_DESTROYED, .. }) => {
                    self.lose_device(error);
                    error.report_to(recorder);
                }
                _ => error.report_to(recorder),
            }
        }
        result
    }

    /// Runs `action` on every arena, reports what goes wrong, and returns the first error.
    pub fn for_each_arena(&self, action: impl Fn(&Arena) -> Result<()>) -> Result<()> {
        let results =
            self.arenas.iter().map(|arena| self.conclude(arena, action(arena), &*self.recorder));
        results.fold(Ok(()), Result::and)
    }

    pub fn report_faults(&self) {
        _ = self.for_each_arena(|_| Ok(()));
    }

    pub fn tag(&self, name: &str) -> Result<u16> {
        self.process().check()?;
        let mut tags = self.tags.lock();
        let position = tags.iter().position(|tag| **tag == *name).unwrap_or(tags.len());
        let too_many = Error::InvalidArgument { reason: "a pool has at most 65,535 tags" };
        let tag = u16::try_from(position + 1).map_err(|_| too_many)?;
        if position == tags.len() {
            tags.push(name.into());
        }
        Ok(tag)
    }
}

impl StreamClient for Core {
    fn flush(&self, stream: &Arc<StreamState>, fenced: Result<()>) {
        _ = fenced.inspect_err(|&error| self.lose_device(error));
        for arena in &self.arenas {
            arena.flush(stream);
        }
        if !fenced.is_err_and(|error| error.is_put_off()) {
            _ = self.conclude(&self.arenas[0], fenced, &*self.recorder);
        }
        self.report_faults();
    }

    fn lose_device(&self, error: Error) {
        for arena in &self.arenas {
            arena.health().close_if_permanent(error);
            arena.wake_if_closed();
        }
    }
}

impl Neighbour for Core {
    fn make_room(
        &self,
        asker: &StreamState,
        placement: MemoryPlacement,
        bytes: usize,
        may_block: bool,
    ) -> bool {
        let is_neighbour =
            asker.shares_device_with(self.device()) && asker.id() != self.device().id();
        // Its faults wait for this pool's next call, since a recorder may not run under the asker's.
        is_neighbour && self.arena(placement).make_room(bytes, may_block)
    }

    fn release_regions(&self, placement: MemoryPlacement, target: usize, floor: usize) {
        self.arena(placement).release_regions(target, floor);
    }
}
