//! The data loader on the pool, against the same loader staging its batches in other ways.

use crate::loader::{Batch, Checksum, Lane, Loader, MAX_BATCH_LEN, PooledLane, Result};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, PinnedHostSlice};
use std::sync::Arc;
use std::time::Duration;
use streamalloc::MemoryPool;
use streamalloc_benches::table::{Table, Target};

#[derive(Clone, Copy, PartialEq)]
enum Staging {
    Pageable,
    PinnedPerBatch,
    /// The ceiling: one buffer of the largest size for each lane, and no allocation at all.
    PinnedReused,
}

/// Only its host memory varies. It keeps its device buffers, which the pool's lane does not.
struct CudarcLane {
    staging: Staging,
    stream: Arc<CudaStream>,
    values: CudaSlice<u32>,
    total: CudaSlice<u64>,
    host_values: Option<PinnedHostSlice<u32>>,
    host_total: PinnedHostSlice<u64>,
}

impl CudarcLane {
    fn new(context: &Arc<CudaContext>, staging: Staging) -> Result<Self> {
        let stream = context.new_stream()?;
        let (values, total) = (stream.alloc_zeros(MAX_BATCH_LEN)?, stream.alloc_zeros(1)?);
        let reused = staging == Staging::PinnedReused;
        let host_values = reused.then(|| pinned(context, MAX_BATCH_LEN)).transpose()?;
        Ok(Self { staging, stream, values, total, host_values, host_total: pinned(context, 1)? })
    }
}

/// Cacheable, as the pool's is: cudarc's default is write-combined.
fn pinned<T: cudarc::driver::DeviceRepr>(
    context: &Arc<CudaContext>,
    len: usize,
) -> Result<PinnedHostSlice<T>> {
    // SAFETY: every element is written before it is read.
    Ok(unsafe { context.alloc_pinned_with_flags(len, 0) }?)
}

impl Lane for CudarcLane {
    type Ticket = ();

    fn submit(&mut self, batch: &Batch<'_>, kernel: &Checksum) -> Result<()> {
        let (stream, len) = (&self.stream, batch.len());
        if self.staging == Staging::PinnedPerBatch {
            self.host_values = Some(pinned(stream.context(), len)?);
        }
        if let Some(host) = &mut self.host_values {
            let host = &mut host.as_mut_slice()?[..len];
            batch.rows().fold(0, |start, row| {
                host[start..][..row.len()].copy_from_slice(row);
                start + row.len()
            });
            // Nothing touches the slice again until `collect` has waited.
            stream.memcpy_htod(host, &mut self.values)?;
        } else {
            let mut host = Vec::with_capacity(len);
            batch.rows().for_each(|row| host.extend_from_slice(row));
            stream.memcpy_htod(&host, &mut self.values)?;
        }
        stream.memset_zeros(&mut self.total)?;
        let (values, total) = (self.values.device_ptr(stream).0, self.total.device_ptr(stream).0);
        // SAFETY: both buffers belong to this lane, and so to this stream.
        unsafe { kernel.launch(stream.cu_stream().cast(), values, len, total) }?;
        Ok(stream.memcpy_dtoh(&self.total, self.host_total.as_mut_slice()?)?)
    }

    fn collect(&mut self, (): ()) -> Result<u64> {
        self.stream.synchronize()?;
        Ok(self.host_total.as_slice()?[0])
    }
}

/// GB/s, after a run to warm up.
fn speed<L: Lane + Send>(loader: &Loader, new_lane: impl Fn() -> Result<L>) -> Result<f64> {
    loader.run(Duration::from_millis(500), &new_lane)?;
    Ok(loader.run(Duration::from_secs(2), &new_lane)?.gigabytes_per_second())
}

pub fn run(pool: &MemoryPool, loader: &Loader, table: &mut Table) -> Result<()> {
    // SAFETY: each cudarc buffer is used on one stream only. The events would slow the baselines.
    unsafe { loader.context.disable_event_tracking() };
    let ours = speed(loader, || PooledLane::new(pool))?;
    for (staging, name, target) in [
        (Staging::Pageable, "pageable Vec per batch", Some(Target::AtLeast(2.0))),
        (Staging::PinnedPerBatch, "cudarc pinned per batch", Some(Target::AtLeast(2.0))),
        (Staging::PinnedReused, "reused pinned (ceiling)", None),
    ] {
        let theirs = speed(loader, || CudarcLane::new(&loader.context, staging))?;
        table.row("data loader", name, "GB/s", [ours, theirs], target);
    }
    Ok(())
}
