//! The crate's own kernels: their arguments, and what they do, for back ends with no GPU.
//!
//! Each argument has the layout of its namesake in kernels.cu.

mod lookup;

pub use lookup::{Lookup, MapDescriptor, hash_bytes, hash_word};

use bytemuck::{Pod, Zeroable};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

pub const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// `size` bytes from one address to another.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CopyJob {
    pub to: usize,
    pub from: usize,
    pub size: usize,
}

// SAFETY: it is three integers of one type.
unsafe impl Zeroable for CopyJob {}
// SAFETY: as above.
unsafe impl Pod for CopyJob {}

impl CopyJob {
    /// # Safety
    /// Both ranges are valid host memory, and disjoint.
    pub unsafe fn run(self) {
        let to = with_exposed_provenance_mut::<u8>(self.to);
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(with_exposed_provenance(self.from), self.size) };
    }
}

#[derive(Clone, Copy)]
pub enum Kernel {
    /// A table of `count` copies, each of under 4 GiB. One warp makes each.
    CopyAll {
        table: usize,
        count: usize,
    },
    LookUp(Lookup),
}

impl Kernel {
    /// # Safety
    /// Its addresses are valid host memory, and nothing else uses what it writes.
    pub unsafe fn run(self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::CopyAll { table, count } => {
                    let table = with_exposed_provenance::<CopyJob>(table);
                    (0..count).for_each(|at| table.add(at).read().run());
                }
                Self::LookUp(lookup) => lookup.run(),
            }
        }
    }
}
