//! Pinned and device buffers, and the transfers between them.

// From the lowest part up. Each imports only from the groups before its own.
mod allocation;
mod pinned;
mod span;
mod transfer_error;

mod operand;
mod registration;

mod shared_block;

mod host;

mod lent;

mod pinned_parts;
mod transfer;

mod device;

mod map;
mod stager;

mod bound;

pub use bound::BoundPool;
pub use device::{
    CopyRange, DeviceAdaptor, DeviceArray, DeviceBuffer, DeviceView, DeviceViewMut, storage,
};
pub use host::{HostBuffer, HostBufferMut};
pub use lent::Lent;
pub use map::{
    DeviceMap, GpuHashBuilder, GpuHashMap, GpuHashSet, GpuHasher, HASH_MAP_HEADER, KernelMap,
    LentMap, MapKey, PinnedTable,
};
pub use operand::{AsOperand, KernelInput, KernelOutput, Operand};
pub use pinned::{PinnedAdaptor, PinnedHashMap, PinnedVec};
pub use pinned_parts::{PinnedPiece, PinnedSlice};
pub use stager::{Stager, StagingSource, StagingTarget};
pub use transfer::Transfer;
pub use transfer_error::TransferError;
