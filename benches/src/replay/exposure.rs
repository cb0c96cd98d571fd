//! Streams in each of the states that the pool tells apart.

use streamalloc::{Backend, DeviceAdaptor, DeviceBuffer, MemoryPool, PinnedAdaptor, PinnedVec};
use streamalloc::{Result, Stream};

/// What the pool knows about a stream, which decides what its frees cost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exposure {
    /// Anyone may capture it: fences and capture checks.
    Shared,
    /// It gets kernels, and its captures go through the crate: fences alone.
    Own,
    /// It gets this crate's copies, and no other work.
    Copies,
    /// It has never had work.
    Unused,
}

/// A new stream, brought to that state.
pub fn stream(pool: &MemoryPool, exposure: Exposure) -> Result<Stream> {
    let stream = pool.create_stream()?;
    match exposure {
        Exposure::Shared => _ = stream.as_raw(),
        Exposure::Own => _ = stream.launch_handle(),
        // There is no device memory to copy to, and a wait is work too.
        Exposure::Copies if pool.backend() == Backend::Host => {
            stream.wait_for(&pool.create_stream()?)?;
        }
        Exposure::Copies => upload(pool, &stream)?,
        Exposure::Unused => {}
    }
    Ok(stream)
}

/// Several of them, for a pool that is yet to be measured: what their copies took is given back.
pub fn streams(pool: &MemoryPool, count: usize, exposure: Exposure) -> Result<Vec<Stream>> {
    let streams = (0..count).map(|_| stream(pool, exposure)).collect::<Result<_>>()?;
    if exposure == Exposure::Copies {
        pool.trim()?;
        pool.reset_peaks();
    }
    Ok(streams)
}

fn upload(pool: &MemoryPool, stream: &Stream) -> Result<()> {
    let pinned = PinnedAdaptor::new(pool.pinned(), stream.clone());
    let device = DeviceAdaptor::new(pool.device(), stream.clone());
    let host = PinnedVec::<u8>::try_zeroed_in(256, pinned)?;
    let (_buffer, transfer) = DeviceBuffer::from_pinned_in(host, device)?;
    transfer.wait()?;
    Ok(())
}
