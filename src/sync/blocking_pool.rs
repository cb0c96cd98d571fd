//! An elastic thread pool for calls that may block. No task waits for another to finish.

use super::thread::{self, JoinHandle};
use super::{Arc, Condvar, Deadline, Mutex};
use crate::unwind::catch_panic;
use crate::{Error, Result};
use std::collections::VecDeque;
use std::time::Duration;

/// Every thread but the last exits after being idle for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Clones are one pool. It starts its first thread on first use.
#[derive(Clone)]
pub struct BlockingPool(Arc<Shared>);

struct Shared {
    thread_name: &'static str,
    state: Mutex<State>,
    has_tasks: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: Vec<JoinHandle<()>>,
    thread_count: usize,
    idle_count: usize,
    /// A thread is starting or waking. It wakes the next if it leaves tasks in the queue, so a burst
    /// of short tasks takes few threads.
    is_waking: bool,
    /// Threads exit as soon as they are idle.
    is_retired: bool,
}

impl BlockingPool {
    pub fn new(thread_name: &'static str) -> Self {
        let (state, has_tasks) = Default::default();
        Self(Arc::new(Shared { thread_name, state, has_tasks }))
    }

    /// Makes sure that the pool has a thread. Until it is retired, `spawn` then cannot fail.
    pub fn start(&self) -> Result<()> {
        let mut state = self.0.state.lock();
        if state.thread_count == 0 { self.wake_thread(&mut state) } else { Ok(()) }
    }

    /// Queues `task`, or returns it if the pool has no thread and cannot start one.
    pub fn spawn<F: FnOnce() + Send + 'static>(&self, task: F) -> Result<(), (Error, F)> {
        let mut state = self.0.state.lock();
        match self.wake_thread(&mut state) {
            Err(error) if state.thread_count == 0 => return Err((error, task)),
            _ => state.tasks.push_back(Box::new(task)),
        }
        Ok(())
    }

    /// As `spawn`, but runs `task` on this thread if no other can start.
    pub fn spawn_or_run(&self, task: impl FnOnce() + Send + 'static) {
        self.spawn(task).unwrap_or_else(|(_, task)| task());
    }

    /// Makes threads exit as soon as they are idle, without waiting for that.
    pub fn retire(&self) {
        self.0.state.lock().is_retired = true;
        self.0.has_tasks.notify_all();
    }

    /// Retires the pool and joins its threads, except for the calling one.
    pub fn stop(&self) {
        self.retire();
        while let Some(thread) = { self.0.state.lock().threads.pop() } {
            if thread.thread().id() != thread::current_id() {
                _ = thread.join();
            }
        }
    }

    fn wake_thread(&self, state: &mut State) -> Result<()> {
        if state.is_waking {
            return Ok(());
        }
        if state.idle_count > 0 {
            self.0.has_tasks.notify_one();
        } else {
            let pool = self.clone();
            let thread = thread::spawn(self.0.thread_name, move || pool.run_tasks());
            state.threads.push(thread.map_err(|error| Error::io("start a thread", &error))?);
            state.thread_count += 1;
        }
        state.is_waking = true;
        Ok(())
    }

    fn run_tasks(&self) {
        let mut state = self.0.state.lock();
        let mut idle_deadline = Deadline::after(IDLE_TIMEOUT);
        loop {
            state.is_waking = false;
            while let Some(task) = state.tasks.pop_front() {
                if !state.tasks.is_empty() {
                    _ = self.wake_thread(&mut state);
                }
                drop(state);
                catch_panic(task);
                (idle_deadline, state) = (Deadline::after(IDLE_TIMEOUT), self.0.state.lock());
            }
            let timeout = idle_deadline.remaining();
            let timeout = if state.thread_count > 1 { timeout } else { Some(Duration::MAX) };
            let Some(timeout) = timeout.filter(|_| !state.is_retired) else { break };
            state.idle_count += 1;
            state = self.0.has_tasks.wait(state, timeout);
            state.idle_count -= 1;
        }
        state.thread_count -= 1;
        state.threads.retain(|thread| thread.thread().id() != thread::current_id());
    }
}

#[cfg(test)]
#[test]
fn a_task_runs_while_earlier_ones_block() {
    let (pool, barrier) = (BlockingPool::new("test"), Arc::new(std::sync::Barrier::new(4)));
    for barrier in std::iter::repeat_n(barrier.clone(), 3) {
        assert!(pool.spawn(move || _ = barrier.wait()).is_ok());
    }
    barrier.wait();
    pool.stop();
    assert_eq!((pool.0.state.lock().thread_count, Arc::strong_count(&barrier)), (0, 1));
}
