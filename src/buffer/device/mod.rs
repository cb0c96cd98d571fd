//! Device memory: owned buffers, views of them, and the copies to, from and within them.

mod array;
mod batch;
pub mod storage;

pub use array::{DeviceArray, DeviceBuffer, DeviceView, DeviceViewMut};
pub use batch::CopyRange;
pub use storage::DeviceAdaptor;
