//! Several threads build batches of varying size and upload them while kernels run. Every batch's
//! checksum is computed on the GPU and checked. `loader/pooled.rs` has the part that uses the pool.

mod loader;

use loader::{Loader, PooledLane, Result, THREADS};
use std::time::Duration;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{Backend, MemoryPool};

fn main() -> Result<()> {
    let pool = MemoryPool::new()?;
    let Backend::Cuda { device } = pool.backend() else {
        println!("This example needs an NVIDIA GPU, and none was found. Nothing was run.");
        return Ok(());
    };
    println!("back end: {}, {THREADS} threads", pool.backend());
    let loader = Loader::new(device)?;
    println!("{}", loader.run(Duration::from_secs(2), || PooledLane::new(&pool))?);
    for placement in [CpuPinned, Gpu] {
        let stats = pool.stats(placement);
        println!(
            "{placement:?}: {} allocations from at most {} MiB",
            stats.total_allocations,
            stats.peak_reserved_bytes >> 20
        );
    }
    Ok(())
}
