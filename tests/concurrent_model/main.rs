//! Threads capture, launch, transfer, grow and drop at once on one pool, against a shadow model.
//!
//! `MODEL_SEEDS` sets the number of simulator runs, and `SOAK_SECONDS` the length of the GPU run.

mod buffers;
mod context;
mod graphs;
mod probe;
mod shadow;
#[path = "../support/mod.rs"]
mod support;
mod totals;
mod transfers;
mod worker;

use context::{Config, Context, RunLength};
use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;
use streamalloc::MemoryPlacement;
use streamalloc::sim::Simulator;
use support::Rig;
use support::subject::{FOREVER, Subject, eventually as wait_until};
use support::target::Target;
use totals::{Counter, Totals};
use worker::Worker;

fn read_env_number(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name}={text}: not a u64"));
    std::env::var(name).map_or(default, parse)
}

/// Runs `body`, and aborts the process after `timeout`: deadlocked threads cannot be joined.
fn run_with_timeout<T>(timeout: Duration, body: impl FnOnce() -> T) -> T {
    let (_sender, receiver) = mpsc::channel::<()>();
    thread::spawn(move || {
        if receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            // The test harness would capture `eprintln!`, and lose it in the abort.
            _ = writeln!(std::io::stderr(), "deadlock: the model still runs after {timeout:?}");
            std::process::abort();
        }
    });
    body()
}

/// Runs the workers, verifies all that they still own, and checks that the memory is returned.
fn run_model(rig: &Rig, config: Config, seed: u64) -> Totals {
    let subject = Subject::new(rig.builder());
    let context = Context::new(rig, &subject, config);
    let mut rng = fastrand::Rng::with_seed(seed);
    let workers: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..config.thread_count)
            .map(|_| Worker::new(&context, rng.fork()))
            .map(|worker| scope.spawn(|| worker.run()))
            .collect();
        threads.into_iter().map(|thread| thread.join().expect("a worker panicked")).collect()
    });
    let totals = workers.into_iter().map(Worker::finish).sum();
    drop(context);
    // The driver reports the destruction of a graph asynchronously.
    wait_until(|| {
        let stats = MemoryPlacement::ALL.map(|placement| subject.stats(placement));
        stats.iter().all(|stats| stats.live_blocks == 0 && stats.graph_held_bytes == 0)
    });
    subject.assert_clean();
    totals
}

fn run_on_simulator(thread_count: usize, common_stream_count: usize) -> Totals {
    let config = Config { thread_count, common_stream_count, length: RunLength::Steps(1000) };
    let mut totals = Totals::default();
    for seed in 0..read_env_number("MODEL_SEEDS", 8) {
        println!("seed {seed}");
        let simulator = Simulator::new().with_fence_latency(Duration::from_micros(seed % 2 * 50));
        run_with_timeout(2 * FOREVER, || {
            Target::simulate(simulator, |target| {
                totals.merge(run_model(target.0.unwrap(), config, seed));
            });
        });
    }
    println!("{totals:?}");
    totals.assert_coverage(config);
    totals
}

#[test]
fn one_thread_matches_the_shadow() {
    assert_eq!(run_on_simulator(1, 0).get(Counter::Refusals), 0);
}

#[test]
fn threads_on_private_streams_match_the_shadow_without_refusals() {
    assert_eq!(run_on_simulator(4, 0).get(Counter::Refusals), 0);
}

#[test]
fn threads_on_common_streams_match_the_shadow() {
    assert!(run_on_simulator(4, 3).get(Counter::Refusals) > 0);
}

#[test]
#[ignore = "needs a GPU"]
fn eight_threads_match_the_shadow_on_a_gpu() {
    let duration = Duration::from_secs(read_env_number("SOAK_SECONDS", 120));
    let length = RunLength::Time(duration);
    let config = Config { thread_count: 8, common_stream_count: 3, length };
    Rig::gpu().run(|rig| {
        let totals = run_with_timeout(duration + 2 * FOREVER, || run_model(rig, config, 0));
        println!("{duration:?}: {totals:?}");
        totals.assert_coverage(config);
    });
}
