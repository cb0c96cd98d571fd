//! Allocating for a task, which must not block.
//!
//! A request that cannot be served at once joins the wait queue. When it reaches the front, the
//! blocking pool makes the allocation, so neither waiting nor growing delays the executor.

use super::{AllocationArgs, Core};
use crate::arena::{Caller, Ticket, WaitPolicy};
use crate::stream::StreamState;
use crate::sync::{Arc, Mutex};
use crate::{Result, Stream};
use std::task::{Poll, Wake, Waker};

enum Outcome {
    Pending(Option<Waker>),
    Ready(Result<usize>),
    /// It has been taken, or the future has been dropped.
    Closed,
}

struct Request {
    core: Arc<Core>,
    args: AllocationArgs,
    ticket: Ticket,
    /// What the block is allocated on. The task's own stream may be destroyed once it is cancelled.
    stream: Arc<StreamState>,
    outcome: Mutex<Outcome>,
}

/// Cancels a request when its future is dropped.
struct RequestGuard(Arc<Request>);

/// The address of a block for `stream`. `args` is valid, and its size is not 0.
pub async fn allocate_async(
    core: &Arc<Core>,
    args: AllocationArgs,
    stream: &Stream,
) -> Result<usize> {
    let (arena, caller) = (core.arena(args.placement), Caller::stream(stream.state()));
    if let Some(address) = core.allocate_at_once(args, caller) {
        return Ok(address);
    }
    let started = stream
        .state()
        .check_device(core.device())
        .and_then(|()| core.device_context().blocking_pool().start());
    let idle_stream = started.and_then(|()| core.get_idle_stream());
    let stream = idle_stream.map_err(|error| core.refuse(args.placement, error))?.clone();
    if arena.is_oversized(args.size) {
        let args = AllocationArgs { wait_policy: WaitPolicy::Nothing, ..args };
        return core
            .allocate(args, caller, &*core.recorder)
            .map(|block| block.expose_provenance().get());
    }
    let (ticket, outcome) = (arena.join_queue(args.size), Mutex::new(Outcome::Pending(None)));
    let guard =
        RequestGuard(Arc::new(Request { core: core.clone(), args, ticket, stream, outcome }));
    arena.wait_queue().set_waker(ticket, guard.0.clone().into());
    std::future::poll_fn(|context| {
        core.process().check()?;
        guard.0.poll(context.waker())
    })
    .await
}

impl Wake for Request {
    fn wake(self: Arc<Self>) {
        self.core.device_context().blocking_pool().clone().spawn_or_run(move || self.allocate());
    }
}

impl Request {
    fn allocate(&self) {
        let (core, caller) = (&self.core, Caller::stream(&self.stream));
        let args = AllocationArgs { wait_policy: WaitPolicy::Queued(self.ticket), ..self.args };
        let result = core.allocate(args, caller, &*core.recorder);
        let ready = Outcome::Ready(result.map(|block| block.expose_provenance().get()));
        self.leave_queue();
        let mut outcome = self.outcome.lock();
        let Outcome::Pending(waker) = &mut *outcome else {
            drop(outcome);
            return self.free(ready);
        };
        let waker = waker.take();
        *outcome = ready;
        drop(outcome);
        waker.into_iter().for_each(Waker::wake);
    }

    fn poll(&self, waker: &Waker) -> Poll<Result<usize>> {
        let mut outcome = self.outcome.lock();
        if let Outcome::Ready(result) = *outcome {
            *outcome = Outcome::Closed;
            return Poll::Ready(result);
        }
        let _replaced = std::mem::replace(&mut *outcome, Outcome::Pending(Some(waker.clone())));
        drop(outcome);
        Poll::Pending
    }

    fn leave_queue(&self) {
        let arena = self.core.arena(self.args.placement);
        arena.wait_queue().leave(arena.health(), self.ticket);
    }

    fn free(&self, outcome: Outcome) {
        if let Outcome::Ready(Ok(address)) = outcome {
            let AllocationArgs { placement, size, .. } = self.args;
            // The core reports a failure itself.
            _ = self.core.free(placement, (address, size), Caller::stream(&self.stream), None);
        }
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        if self.0.core.process().is_current() {
            let outcome = std::mem::replace(&mut *self.0.outcome.lock(), Outcome::Closed);
            self.0.leave_queue();
            self.0.free(outcome);
        }
    }
}
