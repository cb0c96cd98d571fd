//! Scattered blocks in one batch, against the better of the driver's two routes.

use crate::bare::{Bare, direction};
use crate::loader::Result;
use cudarc::driver::{CudaContext, sys};
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use streamalloc::{BoundPool, CopyRange, DeviceBuffer, MemoryPool, PinnedVec, Transfer};
use streamalloc_benches::race;
use streamalloc_benches::table::{Table, Target::AtLeast};

const TOTAL: usize = 512 << 20;

/// `cuMemcpyBatchAsync` as CUDA 13 declares it.
type BatchCopy = unsafe extern "C" fn(
    *const u64,
    *const u64,
    *const usize,
    usize,
    *const [c_int; 6],
    *const usize,
    usize,
    *mut c_void,
) -> c_int;

fn driver_batch(bare: &Bare, is_upload: bool, ranges: &[CopyRange]) -> Result<impl Fn()> {
    /// The source may be read in stream order.
    const ATTRIBUTES: [c_int; 6] = [1, 0, 0, 0, 0, 0];
    // SAFETY: that is the function's type.
    let call = *unsafe { sys::culib().get::<BatchCopy>(b"cuMemcpyBatchAsync_v2") }?;
    let (to, from) =
        if is_upload { (bare.device, bare.host as u64) } else { (bare.host as u64, bare.device) };
    let targets = Vec::from_iter(ranges.iter().map(|range| to + range.to as u64));
    let sources = Vec::from_iter(ranges.iter().map(|range| from + range.from as u64));
    let sizes = Vec::from_iter(ranges.iter().map(|range| range.len));
    Ok(move || {
        let (stream, count) = (bare.stream.cu_stream().cast(), sizes.len());
        // SAFETY: each range lies in the buffers, which outlive the wait.
        let status = unsafe {
            call(
                targets.as_ptr(),
                sources.as_ptr(),
                sizes.as_ptr(),
                count,
                &ATTRIBUTES,
                &0,
                1,
                stream,
            )
        };
        assert_eq!(status, 0, "the driver's batch is queued");
        bare.wait();
    })
}

/// Blocks from and to random places.
fn scatter(size: usize) -> Vec<CopyRange> {
    let mut random = fastrand::Rng::with_seed(size as u64);
    let [from, to] = [(); 2].map(|()| {
        let mut places = Vec::from_iter(0..TOTAL / size);
        random.shuffle(&mut places);
        places
    });
    let range = |(from, to)| CopyRange { from: from * size, to: to * size, len: size };
    from.into_iter().zip(to).take(4096).map(range).collect()
}

/// A host buffer and a device one, on a stream of their own.
struct Side(Option<PinnedVec<u8>>, DeviceBuffer<u8>);

impl Side {
    fn new(gpu: &BoundPool) -> Result<Self> {
        Ok(Self(Some(PinnedVec::try_zeroed_in(TOTAL, gpu.pinned())?), gpu.zeroed(TOTAL)?))
    }

    fn start(&mut self, is_upload: bool, ranges: &[CopyRange]) -> Transfer<u8> {
        let (host, ranges) = (self.0.take().expect("it is idle"), ranges.iter().copied());
        let started = if is_upload {
            self.1.upload_ranges(ranges, host)
        } else {
            self.1.download_ranges(ranges, host)
        };
        started.expect("the batch starts")
    }

    fn finish(&mut self, transfer: Transfer<u8>) {
        self.0 = Some(transfer.wait().expect("the batch finishes"));
    }

    fn copy(&mut self, is_upload: bool, ranges: &[CopyRange]) {
        let transfer = self.start(is_upload, ranges);
        self.finish(transfer);
    }
}

pub fn run(pool: &MemoryPool, context: &Arc<CudaContext>, table: &mut Table) -> Result<()> {
    let new_side = || Side::new(&pool.bind(&pool.create_stream()?));
    let (mut side, bare) = (new_side()?, Bare::new(context, TOTAL)?);
    for size in [512, 1000, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 3 << 20, 8 << 20] {
        for is_upload in [true, false] {
            let ranges = scatter(size);
            let one_each = || {
                ranges.iter().for_each(|range| bare.copy(is_upload, [range.to, range.from], size));
                bare.wait();
            };
            let [ours, each] = race(7, || side.copy(is_upload, &ranges), one_each);
            let [again, batch] =
                race(7, || side.copy(is_upload, &ranges), driver_batch(&bare, is_upload, &ranges)?);
            let (baseline, times) = if each < batch {
                ("one copy each", [ours, each])
            } else {
                ("cuMemcpyBatchAsync", [again, batch])
            };
            let least = match size >> 10 {
                4 => 8.0,
                16 => 2.5,
                _ => 0.95,
            };
            let work = format!("{} blocks of {size} B, {}", ranges.len(), direction(is_upload));
            let speeds = times.map(|seconds| (ranges.len() * size) as f64 / seconds / 1e9);
            table.row(&work, baseline, "GB/s", speeds, Some(AtLeast(least)));
        }
    }
    both_ways(side, [new_side()?, new_side()?], [bare, Bare::new(context, TOTAL)?], table);
    Ok(())
}

/// Not every machine carries both directions at full speed, so two bare copies show what this one can.
fn both_ways(mut side: Side, [mut down, mut alone]: [Side; 2], bare: [Bare; 2], table: &mut Table) {
    let bare_both = || {
        bare.iter().zip([true, false]).for_each(|(it, way)| it.copy(way, [0, 0], TOTAL));
        bare.iter().for_each(Bare::wait);
    };
    let [both, one] = race(9, bare_both, || bare[0].copy_and_wait(true, TOTAL));
    let speeds = [2.0 / both, 1.0 / one].map(|rate| rate * TOTAL as f64 / 1e9);
    table.row("bare pinned copies, both ways", "up alone", "GB/s", speeds, None);
    for size in [16 << 10, 64 << 10, 1 << 20, 8 << 20] {
        let ranges = scatter(size);
        let both = || {
            let transfers = (side.start(true, &ranges), down.start(false, &ranges));
            side.finish(transfers.0);
            down.finish(transfers.1);
        };
        let [both, one] = race(9, both, || alone.copy(true, &ranges));
        let speeds = [2.0 / both, 1.0 / one].map(|rate| rate * (ranges.len() * size) as f64 / 1e9);
        table.row(
            &format!("blocks of {size} B, both ways"),
            "up alone",
            "GB/s",
            speeds,
            Some(AtLeast(1.6)),
        );
    }
}
