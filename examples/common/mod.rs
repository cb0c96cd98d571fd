//! What the examples that need device memory, and no kernel of their own, share.

use streamalloc::{Backend, MemoryPool, sim::Simulator};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A pool on the first GPU, or else on the simulator.
pub fn pool() -> Result<MemoryPool> {
    let pool = MemoryPool::new()?;
    if pool.backend() != Backend::Host {
        return Ok(pool);
    }
    println!("there is no GPU, so this runs on the simulator");
    Ok(MemoryPool::builder().simulator(&Simulator::new()).build()?)
}
