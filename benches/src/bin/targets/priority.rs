//! A real-time thread on the CPU of a normal one. If it only spun or yielded on a contended lock,
//! the holder would never run.

use anyhow::{Result, ensure};
use libc::{SCHED_FIFO, SCHED_OTHER, c_int, pid_t};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::{Duration, Instant};
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::{MemoryPool, PinnedAdaptor, PinnedVec};
use streamalloc_benches::replay::{self, Exposure};
use streamalloc_benches::table::{Table, Target::AtMost};
use streamalloc_benches::time;

const RUN: Duration = Duration::from_secs(1);

pub fn run(table: &mut Table) -> Result<()> {
    let pool = MemoryPool::new()?;
    // An unused stream keeps the driver's own locks out of it.
    let pinned = PinnedAdaptor::new(pool.pinned(), replay::stream(&pool, Exposure::Unused)?);
    let life = || drop(PinnedVec::<u8>::with_capacity_in(256, pinned.clone()));
    life();
    // SAFETY: it has no preconditions.
    let cpu = usize::try_from(unsafe { libc::sched_getcpu() })?;
    let done = AtomicBool::new(false);
    let longest = thread::scope(|scope| {
        let normal = scope.spawn(|| {
            stay_on(cpu)?;
            while !done.load(Relaxed) {
                std::hint::black_box(pool.stats(CpuPinned));
            }
            anyhow::Ok(())
        });
        let (running, runs) = mpsc::channel();
        let urgent = scope.spawn(move || {
            stay_on(cpu)?;
            // SAFETY: it has no preconditions.
            let id = unsafe { libc::gettid() };
            running.send(id)?;
            anyhow::Ok(set_policy(id, SCHED_FIFO, 1).map(|()| longest(life)))
        });
        // A thread that spins for good would keep its CPU for good.
        if let Ok(id) = runs.recv()
            && runs.recv_timeout(2 * RUN) == Err(Timeout)
        {
            _ = set_policy(id, SCHED_OTHER, 0);
        }
        let longest = urgent.join();
        done.store(true, Relaxed);
        normal.join().expect("reading stats panicked")?;
        longest.expect("allocating panicked")
    })?;
    let work = "longest life of a block under SCHED_FIFO";
    match longest {
        Ok(ns) => table.figure(work, "ms", ns / 1e6, Some(AtMost(10.0))),
        Err(error) => println!("{work}: skipped, since the policy was refused: {error}"),
    }
    Ok(())
}

/// Each wake-up preempts the other thread, often inside a lock.
fn longest(work: impl Fn()) -> f64 {
    let (start, mut longest) = (Instant::now(), 0.0_f64);
    while start.elapsed() < RUN {
        thread::sleep(Duration::from_micros(200));
        longest = longest.max(time(&work));
    }
    longest
}

fn stay_on(cpu: usize) -> Result<()> {
    // SAFETY: zeroes are an empty set, and the call only reads it.
    let status = unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    };
    ensure!(status == 0, "cannot stay on one CPU: {}", io::Error::last_os_error());
    Ok(())
}

fn set_policy(thread: pid_t, policy: c_int, sched_priority: c_int) -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority };
    // SAFETY: the call only reads the parameters.
    let status = unsafe { libc::sched_setscheduler(thread, policy, &parameters) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
