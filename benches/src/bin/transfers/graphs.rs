//! The cost of using a buffer, against the number of graphs that use it.

use crate::loader::Result;
use streamalloc::sim::Simulator;
use streamalloc::{Backend, DeviceBuffer, Graph, MemoryPool, PinnedVec};
use streamalloc_benches::table::{Table, Target::AtMost};
use streamalloc_benches::{median, time};

const BUFFER_BYTES: usize = 4096;
const GRAPH_COUNTS: [usize; 2] = [500, 50];
const SAMPLE_COUNT: usize = 101;
/// Calls in one sample: too few to fill the driver's launch queue.
const CALL_COUNT: usize = 64;

/// Returns the nanoseconds of one use of the buffer, and leaves its stream idle.
type Measure = fn(&MemoryPool, &mut DeviceBuffer<u8>) -> Result<f64>;

pub fn run(pool: &MemoryPool, table: &mut Table) -> Result<()> {
    let (pool, suffix) = match pool.backend() {
        Backend::Host => {
            (&MemoryPool::builder().simulator(&Simulator::new()).build()?, " (simulator)")
        }
        _ => (pool, ""),
    };
    let [many, few] = GRAPH_COUNTS.map(|graph_count| create_captured_buffer(pool, graph_count));
    let mut buffers = [many?, few?];
    let measures: [(&str, Measure); 3] =
        [("upload to", time_upload), ("zero", time_zero), ("capture a use of", time_captured_use)];
    for (name, measure) in measures {
        // The samples alternate, so that both buffers see the same noise.
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..SAMPLE_COUNT {
            for ((buffer, _), samples) in buffers.iter_mut().zip(&mut samples) {
                samples.push(measure(pool, buffer)?);
            }
        }
        let work = format!("{name} a buffer of {} graphs{suffix}", GRAPH_COUNTS[0]);
        let baseline = format!("{} graphs", GRAPH_COUNTS[1]);
        table.row(&work, &baseline, "ns", samples.map(median), Some(AtMost(3.0)));
    }
    Ok(())
}

/// A buffer on a new stream, and `graph_count` graphs that use it.
fn create_captured_buffer(
    pool: &MemoryPool,
    graph_count: usize,
) -> Result<(DeviceBuffer<u8>, Vec<Graph>)> {
    let stream = pool.create_stream()?;
    let mut buffer = pool.bind(&stream).zeroed(BUFFER_BYTES)?;
    let graphs = (0..graph_count).map(|_| stream.capture(|| buffer.zero(..)));
    let graphs = graphs.collect::<streamalloc::Result<_>>()?;
    Ok((buffer, graphs))
}

fn time_upload(pool: &MemoryPool, buffer: &mut DeviceBuffer<u8>) -> Result<f64> {
    let pinned = pool.bind(buffer.stream()).pinned();
    let hosts = [(); CALL_COUNT].map(|()| PinnedVec::zeroed_in(BUFFER_BYTES, pinned.clone()));
    let mut uploads = Vec::with_capacity(CALL_COUNT);
    let nanoseconds =
        time(|| uploads.extend(hosts.into_iter().map(|host| buffer.upload(.., host))));
    for upload in uploads {
        upload.map_err(|failure| failure.error)?.wait().map_err(|failure| failure.error)?;
    }
    Ok(nanoseconds / CALL_COUNT as f64)
}

fn time_zero(_: &MemoryPool, buffer: &mut DeviceBuffer<u8>) -> Result<f64> {
    let mut result = Ok(());
    let nanoseconds = time(|| result = (0..CALL_COUNT).try_for_each(|_| buffer.zero(..)));
    result.and(buffer.stream().synchronize())?;
    Ok(nanoseconds / CALL_COUNT as f64)
}

/// Times only the first use in a capture, since instantiating the graph would hide its cost.
fn time_captured_use(_: &MemoryPool, buffer: &mut DeviceBuffer<u8>) -> Result<f64> {
    let graph = buffer.stream().clone().capture(|| {
        let mut result = Ok(());
        let nanoseconds = time(|| result = buffer.zero(..));
        result.map(|()| nanoseconds)
    })?;
    Ok(*graph.kept())
}
