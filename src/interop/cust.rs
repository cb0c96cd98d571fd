//! cust's streams and `launch!`.

use crate::{DeviceArray, HostBuffer, Lent, MemoryPool, Result, Stream, storage::Storage};
use bytemuck::Pod;
use cust::memory::{DeviceCopy, DeviceMemory, DevicePointer};
use std::sync::Arc;

impl MemoryPool {
    /// Wraps a cust stream, and keeps it alive.
    ///
    /// # Errors
    /// [`Error::BadStream`](crate::Error::BadStream) for a stream outside the primary context of
    /// the pool's device.
    pub fn stream_from_cust(&self, stream: &Arc<cust::stream::Stream>) -> Result<Stream> {
        // SAFETY: the `Arc` keeps the stream alive.
        unsafe { self.stream_from_owner(stream.as_inner().cast(), stream.clone()) }
    }
}

macro_rules! kernel_argument {
    ($($buffer:ident<T, $other:ident: $bound:path>),*) => {$(
        impl<T: Pod + DeviceCopy, $other: $bound> $buffer<T, $other> {
            /// The first element, as an argument for cust's `launch!`. Launch on this buffer's
            /// [`stream`](Self::stream), or inside [`Stream::submit`].
            pub fn as_device_ptr(&self) -> DevicePointer<T> {
                DevicePointer::from_raw(self.device_address())
            }
        }

        impl<T: Pod, $other: $bound> DeviceMemory for $buffer<T, $other> {
            fn as_raw_ptr(&self) -> u64 {
                self.device_address()
            }

            fn size_in_bytes(&self) -> usize {
                self.len() * size_of::<T>()
            }
        }
    )*};
}

kernel_argument!(DeviceArray<T, S: Storage>, Lent<T, B: HostBuffer<T>>);
