//! A lane that allocates every buffer afresh for each batch, from the pool.

use super::{Batch, Checksum, Lane, Result};
use streamalloc::{DeviceAdaptor, DeviceBuffer, MemoryPool, PinnedAdaptor, PinnedVec, Transfer};

pub struct PooledLane {
    pinned: PinnedAdaptor,
    device: DeviceAdaptor,
}

impl PooledLane {
    pub fn new(pool: &MemoryPool) -> Result<Self> {
        let stream = pool.create_stream()?;
        let pinned = PinnedAdaptor::new(pool.pinned(), stream.clone());
        Ok(Self { pinned, device: DeviceAdaptor::new(pool.device(), stream) })
    }
}

impl Lane for PooledLane {
    type Ticket = Transfer<u64>;

    fn submit(&mut self, batch: &Batch<'_>, kernel: &Checksum) -> Result<Self::Ticket> {
        let mut host = PinnedVec::try_with_capacity_in(batch.len(), self.pinned.clone())?;
        batch.rows().for_each(|row| host.extend_from_slice(row));

        // All three buffers are dropped while still in use. The pool keeps them until they are not.
        let (values, _) = DeviceBuffer::from_pinned_in(host, self.device.clone())?;
        let total = DeviceBuffer::<u64>::zeroed_in(1, self.device.clone())?;
        let stream = self.device.stream().launch_handle();
        // SAFETY: both buffers are on this stream.
        unsafe {
            kernel.launch(stream, values.device_address(), values.len(), total.device_address())
        }?;
        Ok(total.to_pinned_in(self.pinned.clone())?)
    }

    fn collect(&mut self, download: Self::Ticket) -> Result<u64> {
        Ok(download.wait()?[0])
    }
}
