//! The cost of each task that awaits capacity, against the length of the wait queue.

use crate::MIB;
use anyhow::{Result, ensure};
use std::task::{Context, Waker};
use std::time::Instant;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::MemoryPool;
use streamalloc_benches::median;
use streamalloc_benches::table::{Table, Target::AtMost};

/// Each task requests all of it, so only one is served at a time.
const LIMIT: usize = 2 * MIB;
const SAMPLE_COUNT: usize = 3;

#[derive(Clone, Copy)]
enum Outcome {
    Served,
    Cancelled,
}

pub fn run(table: &mut Table) -> Result<()> {
    for (outcome, name) in [(Outcome::Served, "served"), (Outcome::Cancelled, "cancelled")] {
        let measure = |task_count| {
            let samples = (0..SAMPLE_COUNT).map(|_| time_tasks(task_count, outcome));
            samples.collect::<Result<Vec<_>>>().map(median)
        };
        let baseline = measure(1_000)?;
        for (task_count, target) in [(10_000, None), (50_000, Some(AtMost(2.0)))] {
            let work = format!("each of {task_count} queued tasks, {name}");
            table.row(&work, "1000 tasks", "us", [measure(task_count)?, baseline], target);
        }
    }
    Ok(())
}

/// Microseconds per task to queue `task_count` tasks, and then to serve or cancel them all.
fn time_tasks(task_count: usize, outcome: Outcome) -> Result<f64> {
    let pool = MemoryPool::builder().limit(CpuPinned, LIMIT).build()?;
    let gpu = pool.bind(&pool.create_stream()?);
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let live = gpu.vec::<u8>(LIMIT)?;
    let mut tasks: Vec<_> =
        (0..task_count).map(|_| Some(Box::pin(gpu.vec_when_room::<u8>(LIMIT)))).collect();
    let mut cancellation_order = Vec::from_iter(0..task_count);
    fastrand::Rng::with_seed(1).shuffle(&mut cancellation_order);

    let start = Instant::now();
    for task in tasks.iter_mut().flatten() {
        let poll = task.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        ensure!(poll.is_pending(), "a task completed while the pool was at its limit");
    }
    match outcome {
        Outcome::Served => {
            drop(live);
            tasks.into_iter().flatten().try_for_each(|task| runtime.block_on(task).map(drop))?;
        }
        Outcome::Cancelled => cancellation_order.into_iter().for_each(|index| tasks[index] = None),
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / task_count as f64)
}
