//! Times, plots and generates allocation traces.

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::{MemoryPool, sim::Simulator};
use streamalloc_benches::replay::{self, Exposure, GraphFootprints, Outcome, Setup};
use streamalloc_benches::table::{Table, Target};
use streamalloc_benches::{chart, synthetic, trace::Trace};

/// Works with allocation logs in RMM's CSV columns.
#[derive(Parser)]
enum Command {
    /// Prints a row for each trace: peer, trace, threads, ns per operation, reserved / requested.
    /// A second row, PEER-first, has the warming pass.
    Time {
        #[command(flatten)]
        memory: Memory,
        /// Threads, each with its own copy of the trace and its own streams.
        #[arg(long, default_value = "1")]
        threads: NonZero<usize>,
        /// Uses streams whose captures go through the crate, which spares the check for them.
        #[arg(long)]
        own: bool,
        #[arg(required = true)]
        traces: Vec<PathBuf>,
    },
    /// Holds the device memory that each trace takes as a graph against its targets.
    Capture {
        #[command(flatten)]
        memory: Memory,
        #[arg(required = true)]
        traces: Vec<PathBuf>,
    },
    /// Draws requested and reserved bytes over one replay.
    Plot {
        #[command(flatten)]
        memory: Memory,
        trace: PathBuf,
        #[arg(value_parser = svg_path)]
        svg: PathBuf,
    },
    /// Writes seeded traces of several shapes into a folder.
    Generate {
        #[arg(long, default_value_t = 1)]
        seed: u64,
        folder: PathBuf,
    },
    /// Draws the device rows of a results file against the fastest peer's.
    Chart {
        results: PathBuf,
        #[arg(value_parser = svg_path)]
        svg: PathBuf,
    },
}

#[derive(Args)]
struct Memory {
    /// Allocates pinned memory instead of device memory.
    #[arg(long)]
    pinned: bool,
    /// Runs on the simulator, without a GPU. Its times say nothing about a real driver.
    #[arg(long)]
    simulator: bool,
}

impl Memory {
    fn placement(&self) -> MemoryPlacement {
        if self.pinned { CpuPinned } else { Gpu }
    }

    fn pool(&self) -> Result<MemoryPool> {
        let builder = MemoryPool::builder();
        let builder =
            if self.simulator { builder.simulator(&Simulator::new()) } else { builder.device(0) };
        builder.build().context("no usable GPU; --simulator needs none")
    }
}

/// Keeps `plot *.csv`, or a slip in the order, from drawing over a log.
fn svg_path(text: &str) -> Result<PathBuf> {
    ensure!(text.to_lowercase().ends_with(".svg"), "the picture's name must end in .svg");
    Ok(text.into())
}

fn named(path: &Path) -> impl FnOnce() -> String {
    || path.display().to_string()
}

/// Reads a log, and says where the replay departs from it.
fn load(path: &Path) -> Result<Trace> {
    let trace = Trace::load(path)?;
    trace.flaws.notes().for_each(|note| eprintln!("warning: {}: {note}", path.display()));
    Ok(trace)
}

fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    // One line, where returning it would bury a bad cell under a backtrace.
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Time { memory, threads, own, traces } => {
            let exposure = if own { Exposure::Own } else { Exposure::Shared };
            let suffixes =
                [(memory.pinned, "-pinned"), (own, "-own"), (memory.simulator, "-simulated")];
            let suffix: String =
                suffixes.iter().filter_map(|&(on, suffix)| on.then_some(suffix)).collect();
            let setup = Setup { threads: threads.get(), exposure, ..Setup::default() };
            for path in traces {
                let trace = load(&path)?;
                let Outcome { ns_per_op, first_ns_per_op, footprint, .. } =
                    replay::measure(&memory.pool()?, memory.placement(), &trace, setup)
                        .with_context(named(&path))?;
                let name = &trace.name;
                println!("streamalloc{suffix}\t{name}\t{threads}\t{ns_per_op:.1}\t{footprint:.3}");
                println!("streamalloc{suffix}-first\t{name}\t{threads}\t{first_ns_per_op:.1}\t-");
            }
            Ok(())
        }
        Command::Capture { memory, traces } => {
            ensure!(!memory.pinned, "a capture reuses only device memory");
            let mut table = Table::start();
            for path in traces {
                let trace = load(&path)?;
                let GraphFootprints { direct, captured, grouped: [up, down] } =
                    replay::graph_footprints(|| memory.pool(), &trace)
                        .with_context(named(&path))?;
                for (case, baseline, bytes) in [
                    ("one graph", "run directly", [captured, direct]),
                    ("a group, smallest first", "its largest graph", [up, captured]),
                    ("a group, largest first", "its largest graph", [down, captured]),
                ] {
                    let (work, mib) =
                        (format!("{}: {case}", trace.name), bytes.map(|n| (n >> 20) as f64));
                    table.row(&work, baseline, "MiB", mib, Some(Target::AtMost(1.1)));
                }
            }
            println!("targets missed: {}", table.missed());
            Ok(())
        }
        Command::Plot { memory, trace: path, svg } => {
            let trace = load(&path)?;
            let history = replay::history(&memory.pool()?, memory.placement(), &trace)
                .with_context(named(&path))?;
            chart::memory_over_time(&svg, &trace.name, &history).with_context(named(&svg))
        }
        Command::Generate { seed, folder } => {
            std::fs::create_dir_all(&folder).with_context(named(&folder))?;
            synthetic::all(seed).iter().try_for_each(|trace| {
                let path = folder.join(format!("{}.csv", trace.name));
                std::fs::write(&path, trace.to_csv()).with_context(named(&path))
            })
        }
        Command::Chart { results, svg } => {
            let mut reader = csv::ReaderBuilder::new()
                .delimiter(b'\t')
                .from_path(&results)
                .with_context(named(&results))?;
            let rows: Vec<(String, String, usize, f64, String)> =
                reader.deserialize().collect::<Result<_, _>>().with_context(named(&results))?;
            let is_drawn = |peer: &str| !peer.contains("pinned") && !peer.ends_with("-first");
            let rows = || rows.iter().filter(|row| row.2 == 1 && is_drawn(&row.0));
            let bars = rows().filter(|ours| ours.0 == "streamalloc").map(|(_, trace, _, ns, _)| {
                let peers =
                    rows().filter(|row| row.1 == *trace && !row.0.starts_with("streamalloc"));
                let fastest = peers.map(|row| row.3).reduce(f64::min);
                Ok((trace.clone(), [*ns, fastest.with_context(|| format!("no peer ran {trace}"))?]))
            });
            chart::against_peers(&svg, &bars.collect::<Result<Vec<_>>>()?).with_context(named(&svg))
        }
    }
}
