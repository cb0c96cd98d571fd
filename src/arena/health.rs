//! What takes an arena off its fast paths, and the faults that wait to be reported.

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicBool, AtomicU32, Mutex, OnceLock};
use crate::{DriverError, Error, Result, Seal};
use std::collections::VecDeque;

/// The fault queue's preallocated capacity.
const FAULT_CAPACITY: usize = 16;

/// A set of conditions. Whoever raises one then takes each spin lock in turn, and operations read
/// them under their lock: so each operation either comes before that visit, or sees the condition.
#[derive(Clone, Copy)]
pub struct Conditions(u32);

impl Conditions {
    const GROWTH_SEALED: Self = Self(1);
    const ALLOCATION_SEALED: Self = Self(2);
    const LOST: Self = Self(4);
    const OBSERVED: Self = Self(8);
    pub const WAITERS: Self = Self(16);
    /// A block may span two mappings, which some requests cannot have.
    pub const SEAMS: Self = Self(32);

    /// `record_stream` has been called, so a free must look for its block's streams.
    pub const RECORDED_STREAMS: Self = Self(64);

    pub const NONE: Self = Self(0);
    /// Nothing may be allocated.
    pub const CLOSED: Self = Self::ALLOCATION_SEALED.or(Self::LOST);
    pub const SLOW_ALLOCATION: Self = Self::CLOSED.or(Self::OBSERVED);
    pub const SLOW_FREE: Self = Self::LOST.or(Self::OBSERVED).or(Self::WAITERS);

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

pub struct Health {
    conditions: AtomicU32,
    lost: OnceLock<DriverError>,
    has_faults: AtomicBool,
    faults: Mutex<Faults>,
}

struct Faults {
    queue: VecDeque<Error>,
    /// Faults that did not fit in `queue`.
    overflow_count: usize,
}

impl Health {
    pub fn new(observed: bool) -> Self {
        Self {
            conditions: AtomicU32::new(if observed { Conditions::OBSERVED.0 } else { 0 }),
            lost: OnceLock::new(),
            has_faults: AtomicBool::new(false),
            faults: Mutex::new(Faults {
                queue: VecDeque::with_capacity(FAULT_CAPACITY),
                overflow_count: 0,
            }),
        }
    }

    #[inline(always)]
    pub fn has_any(&self, conditions: Conditions) -> bool {
        self.conditions.load(Relaxed) & conditions.0 != 0
    }

    pub fn set(&self, conditions: Conditions, on: bool) {
        if on {
            self.conditions.fetch_or(conditions.0, Relaxed);
        } else {
            self.conditions.fetch_and(!conditions.0, Relaxed);
        }
    }

    pub fn seal(&self, seal: Seal) {
        let more =
            if seal == Seal::Allocation { Conditions::ALLOCATION_SEALED } else { Conditions::NONE };
        self.set(Conditions::GROWTH_SEALED.or(more), true);
    }

    pub fn unseal(&self) {
        self.set(Conditions::GROWTH_SEALED.or(Conditions::ALLOCATION_SEALED), false);
    }

    pub fn is_sealed(&self) -> bool {
        self.has_any(Conditions::GROWTH_SEALED)
    }

    /// Whether allocation is allowed.
    pub fn check_open(&self) -> Result<()> {
        match self.lost() {
            Some(error) => Err(error.into()),
            None if self.has_any(Conditions::CLOSED) => Err(Error::Sealed { action: "allocate" }),
            None => Ok(()),
        }
    }

    pub fn lost(&self) -> Option<DriverError> {
        self.lost.get().copied()
    }

    /// After a permanent error no fence can finish, so nothing is handed out again.
    pub fn close_if_permanent(&self, error: Error) {
        if let Error::Driver(error) = error
            && error.is_permanent()
            && self.lost.set(error).is_ok()
        {
            self.set(Conditions::LOST, true);
        }
    }

    /// Queues an error that does not fail the caller's operation, for reporting outside all locks.
    /// It never allocates: when the queue is full, the error is only counted.
    pub fn add_fault(&self, error: Error) {
        self.close_if_permanent(error);
        let mut faults = self.faults.lock();
        if error.is_put_off() || faults.queue.contains(&error) {
            return;
        }
        if faults.queue.len() < faults.queue.capacity() {
            faults.queue.push_back(error);
        } else {
            faults.overflow_count += 1;
        }
        self.has_faults.store(true, Release);
    }

    /// Queues corruption that debug mode detected. The queue grows, so that every block is reported.
    pub fn add_corruption(&self, error: Error) {
        let mut faults = self.faults.lock();
        faults.queue.push_back(error);
        self.has_faults.store(true, Release);
    }

    /// The value, or None with the error kept as a fault.
    pub fn tolerate<T>(&self, result: Result<T>) -> Option<T> {
        result.inspect_err(|&error| self.add_fault(error)).ok()
    }

    #[inline]
    pub fn has_faults(&self) -> bool {
        self.has_faults.load(Acquire)
    }

    /// Removes the faults queued so far, then the overflow count. Later faults wait for the next
    /// call, since a recorder that uses a failing pool adds more.
    pub fn drain_faults(&self) -> impl Iterator<Item = Error> {
        let report_count = if self.has_faults() { self.faults.lock().queue.len() + 1 } else { 0 };
        (1..=report_count).filter_map(move |position| {
            let Faults { queue, overflow_count } = &mut *self.faults.lock();
            let fault = if position < report_count {
                queue.pop_front()
            } else {
                let count = std::mem::take(overflow_count);
                (count > 0).then_some(Error::Unreported { count })
            };
            self.has_faults.store(!queue.is_empty() || *overflow_count > 0, Release);
            fault
        })
    }
}

#[cfg(test)]
#[test]
fn faults_that_overflow_the_queue_are_counted() {
    let health = Health::new(false);
    (0..100).for_each(|address| health.add_fault(Error::DoubleFree { address }));
    let faults: Vec<_> = health.drain_faults().collect();
    assert_eq!(faults[FAULT_CAPACITY..], [Error::Unreported { count: 100 - FAULT_CAPACITY }]);
    assert!(!health.has_faults());
}
