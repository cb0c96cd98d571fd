//! The FIFO queue of the threads and tasks that wait at the limit. Joining and leaving are O(1).

use super::health::{Conditions, Health};
use crate::MemoryStats;
use crate::sync::{Condvar, Deadline, Mutex};
use dlv_list::{Index, VecList};
use std::task::Waker;
use std::time::Duration;

/// A sealed pool takes nothing from the heap for this many waiters.
const RESERVED_COUNT: usize = 64;

pub struct WaitQueue {
    state: Mutex<State>,
    /// A waiter has left.
    turn_changed: Condvar,
    /// There may be more capacity.
    capacity_changed: Condvar,
}

struct State {
    /// Those that wait only for fences, and those that wait for frees too. The former pass the
    /// latter, since one of them may be the thread that is going to free.
    lists: [VecList<Waiter>; 2],
    last_sequence: u64,
    notification_count: u64,
    total_waits: usize,
    total_wait_time: Duration,
}

struct Waiter {
    sequence: u64,
    size: usize,
    /// No free could make it fit, so it fails without waiting for its turn.
    is_oversized: bool,
    /// Starts a task's allocation. Taken when the task reaches the front.
    waker: Option<Waker>,
    start: Deadline,
}

/// A position in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    awaits_frees: bool,
    index: Index<Waiter>,
}

/// A thread's hold on a ticket. Dropping it leaves the queue.
pub struct Wait<'a> {
    queue: &'a WaitQueue,
    health: &'a Health,
    ticket: Ticket,
    deadline: Deadline,
    /// The queue's `notification_count` at its last turn.
    seen_count: u64,
}

impl State {
    fn get_list(&mut self, ticket: Ticket) -> &mut VecList<Waiter> {
        &mut self.lists[usize::from(ticket.awaits_frees)]
    }

    /// None once the ticket has left the queue.
    fn has_turn(&mut self, ticket: Ticket) -> Option<bool> {
        let Waiter { sequence, is_oversized, .. } = *self.get_list(ticket).get(ticket.index)?;
        let mut fronts =
            self.lists[..=usize::from(ticket.awaits_frees)].iter().filter_map(VecList::front);
        Some(is_oversized || fronts.all(|front| front.sequence >= sequence))
    }
}

impl WaitQueue {
    pub fn new() -> Self {
        let state = State {
            lists: [(); 2].map(|()| VecList::with_capacity(RESERVED_COUNT)),
            last_sequence: 0,
            notification_count: 0,
            total_waits: 0,
            total_wait_time: Duration::ZERO,
        };
        Self {
            state: Mutex::new(state),
            turn_changed: Condvar::default(),
            capacity_changed: Condvar::default(),
        }
    }

    /// Joins at the back. `get_capacity` gives the most that any request could get.
    pub fn join(
        &self,
        health: &Health,
        size: usize,
        awaits_frees: bool,
        get_capacity: impl FnOnce() -> usize,
    ) -> Ticket {
        let mut state = self.state.lock();
        state.last_sequence += 1;
        let (sequence, is_oversized) = (state.last_sequence, size > get_capacity());
        let waiter = Waiter { sequence, size, is_oversized, waker: None, start: Deadline::never() };
        health.set(Conditions::WAITERS, true);
        Ticket { awaits_frees, index: state.lists[usize::from(awaits_frees)].push_back(waiter) }
    }

    /// Wakes `waker` once no other waiter for frees is ahead of `ticket`.
    pub fn set_waker(&self, ticket: Ticket, waker: Waker) {
        let mut state = self.state.lock();
        let list = state.get_list(ticket);
        let is_front = list.front_index() == Some(ticket.index);
        match list.get_mut(ticket.index).filter(|waiter| !is_front && !waiter.is_oversized) {
            Some(waiter) => waiter.waker = Some(waker),
            None => _ = (drop(state), waker.wake()),
        }
    }

    pub fn begin_wait<'a>(
        &'a self,
        health: &'a Health,
        ticket: Ticket,
        deadline: Deadline,
    ) -> Wait<'a> {
        Wait { queue: self, health, ticket, deadline, seen_count: u64::MAX }
    }

    /// Removes `ticket`, if it is still queued. A thread that waits on it wakes.
    pub fn leave(&self, health: &Health, ticket: Ticket) {
        let mut state = self.state.lock();
        let list = state.get_list(ticket);
        // `remove` panics on an index from before the list was replaced.
        let is_queued = list.get(ticket.index).is_some();
        let Some(waiter) = is_queued.then(|| list.remove(ticket.index)).flatten() else { return };
        let next_waker = list.front_mut().and_then(|front| front.waker.take());
        if list.is_empty() && list.capacity() > RESERVED_COUNT {
            *list = VecList::with_capacity(RESERVED_COUNT);
        }
        state.total_waits += 1;
        state.total_wait_time = state.total_wait_time.saturating_add(waiter.start.elapsed());
        health.set(Conditions::WAITERS, state.lists.iter().any(|list| !list.is_empty()));
        drop(state);
        // A task that has not been started has no thread, and is not ahead of any that has its turn.
        if waiter.waker.is_none() {
            self.turn_changed.notify_all();
            self.capacity_changed.notify_all();
        }
        next_waker.into_iter().for_each(Waker::wake);
    }

    /// Call after anything that may have added capacity, or closed the arena.
    pub fn notify(&self, health: &Health) {
        if health.has_any(Conditions::WAITERS) {
            self.state.lock().notification_count += 1;
            self.capacity_changed.notify_all();
        }
    }

    /// Call after the most that a request could get has changed to `capacity`.
    pub fn notify_capacity(&self, health: &Health, capacity: usize) {
        let mut wakers = Vec::new();
        for waiter in self.state.lock().lists.iter_mut().flatten().filter(|it| it.size > capacity) {
            waiter.is_oversized = true;
            wakers.extend(waiter.waker.take());
        }
        wakers.into_iter().for_each(Waker::wake);
        self.turn_changed.notify_all();
        self.notify(health);
    }

    pub fn add_to(&self, stats: &mut MemoryStats) {
        let state = self.state.lock();
        stats.waiters = state.lists.iter().map(VecList::len).sum();
        (stats.total_waits, stats.total_wait_time) = (state.total_waits, state.total_wait_time);
    }
}

impl Wait<'_> {
    /// Sleeps until those ahead have left. Returns whether there may be more capacity than at its
    /// last turn, or None at the deadline and once it has been cancelled.
    pub fn wait_for_turn(&mut self) -> Option<bool> {
        let mut state = self.queue.state.lock();
        while !state.has_turn(self.ticket)? {
            state = self.queue.turn_changed.wait(state, self.deadline.remaining()?);
        }
        let count = state.notification_count;
        Some(std::mem::replace(&mut self.seen_count, count) != count)
    }

    /// Sleeps until there may be more capacity than at its last turn, or for `timeout`. Returns
    /// false, at once, if the deadline has expired.
    pub fn sleep(&mut self, timeout: Duration) -> bool {
        let Some(remaining) = self.deadline.remaining() else { return false };
        let mut state = self.queue.state.lock();
        if state.notification_count == self.seen_count && state.has_turn(self.ticket).is_some() {
            drop(self.queue.capacity_changed.wait(state, remaining.min(timeout)));
        }
        true
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.queue.leave(self.health, self.ticket);
    }
}
