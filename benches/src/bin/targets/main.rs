//! Measures the targets that the trace replays do not cover. Runs on the host back end too, less the
//! rows that need a GPU.

mod busy;
mod calls;
mod cuda;
mod latency;
mod longest;
mod memory;
mod pinning;
#[cfg(target_os = "linux")]
mod priority;

mod streams;
mod threads;
mod wait_queue;
mod waits;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;
use streamalloc::{Backend, MemoryPool};
use streamalloc_benches::table::Table;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Group {
    /// Short-lived containers against the global allocator.
    Containers,
    /// `SafeMemAllocator` calls.
    Safe,
    /// Blocks that cross threads, threads on one stream, and threads with large blocks.
    Threads,
    /// More threads than cores. Run it under `taskset -c 0,1` to have exactly two.
    Crowd,
    /// A million live blocks, and a million tiny ones.
    Scale,
    /// The longest call among four million blocks.
    Longest,
    /// The footprint of a growing `Vec`.
    Growth,
    /// Pinning 1 GiB (GPU).
    Pinning,
    /// Device memory on busy streams, against the driver's pool (GPU).
    Busy,
    /// Single calls for pinned memory on a busy stream (GPU).
    Latency,
    /// Allocating beside a full launch queue, and beside a blocked trim (GPU).
    Waits,
    /// The driver's own calls (GPU).
    Driver,
    /// A real-time thread that contends with a normal one.
    #[cfg(target_os = "linux")]
    Priority,
    /// Costs that must not grow with the number of streams.
    Streams,
    /// Tasks that await capacity, in queues of up to 50,000.
    WaitQueue,
}

impl Group {
    fn run(self, table: &mut Table, has_gpu: bool) -> Result<()> {
        match self {
            Self::Containers => calls::containers(table),
            Self::Safe => calls::safe_allocator(table, has_gpu),
            Self::Threads => threads::run(table, has_gpu),
            Self::Crowd => threads::oversubscribed(table),
            Self::Scale => memory::many_blocks(table).and_then(|()| memory::tiny_rows(table)),
            Self::Longest => longest::run(table, has_gpu),
            Self::Growth => memory::growth(table),
            #[cfg(target_os = "linux")]
            Self::Priority => priority::run(table),
            Self::Streams => streams::run(table, has_gpu),
            Self::WaitQueue => wait_queue::run(table),
            _ if !has_gpu => {
                println!("skipped: it needs a GPU");
                Ok(())
            }
            Self::Pinning => pinning::gibibyte(table),
            Self::Busy => busy::run(table),
            Self::Latency => latency::run(table),
            Self::Waits => waits::run(table),
            Self::Driver => pinning::driver_calls(table),
        }
    }
}

/// Prints each measurement beside its target.
#[derive(Parser)]
struct Arguments {
    /// The groups to run. All by default.
    groups: Vec<Group>,
}

fn main() -> Result<()> {
    let chosen = Arguments::parse().groups;
    let backend = MemoryPool::new()?.backend();
    println!("back end: {backend}\n");
    let (mut table, mut failed) = (Table::start(), Vec::new());
    for group in Group::value_variants().iter().filter(|g| chosen.is_empty() || chosen.contains(g))
    {
        let start = Instant::now();
        // One group's failure should not cost the rows of the rest.
        let run = || group.run(&mut table, backend != Backend::Host);
        let outcome = catch_unwind(AssertUnwindSafe(run));
        if !outcome.is_ok_and(|result| result.inspect_err(|error| eprintln!("{error:#}")).is_ok()) {
            failed.push(group);
        }
        println!("({group:?}: {:.1?})\n", start.elapsed());
    }
    println!("targets missed: {}", table.missed());
    ensure!(failed.is_empty(), "these groups failed: {failed:?}");
    Ok(())
}
