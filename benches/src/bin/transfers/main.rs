//! Times filling, transfers, awaiting and lookups, each beside its baseline and target.

mod bare;
mod batches;
mod bulk;
mod graphs;
#[path = "../../../../examples/loader/mod.rs"]
mod loader;
mod loading;
mod maps;
mod service;
mod small;
mod staging;
mod uploads;

use clap::{Parser, ValueEnum};
use loader::{Loader, Result};
use std::process::ExitCode;
use streamalloc::{Backend, MemoryPool};
use streamalloc_benches::table::Table;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Group {
    /// `PinnedVec`'s bulk operations against std's `Vec`.
    Bulk,
    /// Building a map for kernels against hashbrown's default.
    Hashing,
    /// Using a buffer that many graphs use (GPU, or else the simulator).
    Graphs,
    /// Pinned uploads against a bare copy (GPU).
    Uploads,
    /// Queueing and awaiting small uploads, and the cost of a long wait (GPU).
    Small,
    /// Pageable memory through a stager (GPU).
    Staging,
    /// Scattered blocks (GPU).
    Batches,
    /// A tokio service at its limit (GPU).
    Service,
    /// Lookups by a kernel, and growing a device buffer (GPU).
    Lookups,
    /// The data loader example (GPU).
    Loader,
}

/// Times filling, transfers, awaiting and lookups against their targets.
#[derive(Parser)]
struct Arguments {
    /// The groups to run. The default is all of them.
    groups: Vec<Group>,
    /// Exit with an error if a target is missed.
    #[arg(long)]
    check: bool,
}

impl Group {
    fn run(self, table: &mut Table, loader: Option<&Loader>) -> Result<()> {
        let pool = &MemoryPool::new()?;
        match (self, loader.map(|loader| (loader, &loader.context))) {
            (Self::Bulk, _) => bulk::run(table),
            (Self::Hashing, _) => maps::building(pool, table),
            (Self::Graphs, _) => graphs::run(pool, table),
            (_, None) => {
                println!("{self:?} was skipped: it needs a GPU");
                Ok(())
            }
            (Self::Uploads, Some((_, context))) => uploads::run(pool, context, table),
            (Self::Small, Some((_, context))) => small::run(pool, context, table),
            (Self::Staging, Some((_, context))) => staging::run(pool, context, table),
            (Self::Batches, Some((_, context))) => batches::run(pool, context, table),
            (Self::Service, Some((_, context))) => service::run(context, table),
            (Self::Lookups, Some((_, context))) => maps::lookups(pool, context, table),
            (Self::Loader, Some((loader, _))) => loading::run(pool, loader, table),
        }
    }
}

fn main() -> Result<ExitCode> {
    let Arguments { groups, check } = Arguments::parse();
    let backend = MemoryPool::new()?.backend();
    let loader =
        if let Backend::Cuda { device } = backend { Some(Loader::new(device)?) } else { None };
    let name = loader.as_ref().map(|loader| loader.context.name()).transpose()?;
    println!("back end: {backend} {}\n", name.unwrap_or_default());
    let mut table = Table::start();
    for group in if groups.is_empty() { Group::value_variants() } else { &groups } {
        group.run(&mut table, loader.as_ref())?;
    }
    println!("\ntargets missed: {}", table.missed());
    Ok(if check && table.missed() > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
