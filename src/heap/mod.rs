//! Address ranges and the blocks in them: no locks, no driver calls, and no allocation outside
//! [`MetadataReserve::allocate`].

#![forbid(unsafe_code)]

mod bins;
mod class;
mod index;
mod list;
mod metadata_array;
mod metadata_reserve;
mod node;
mod page_map;
mod ranges;
mod slabs;
mod span;

pub use bins::Bins;
pub use class::{Class, LARGEST_SMALL, SMALLEST_BLOCK};
pub use index::AddressIndex;
pub use list::{Links, List};
pub use metadata_array::PART;
pub use metadata_reserve::{Deficit, MetadataReserve};
pub use node::{NodeId, Nodes, Owner, State};
pub use page_map::PageMap;
pub use ranges::Ranges;
pub use slabs::{BLOCKS_PER_PART, BlockId, Slabs, Slot};
pub use span::{Address, Block, GRAIN, Label, PAGE, RegionId, Span, Zone};
