//! What another thread can do on the streams of an open `Stream::capture`.

use crate::concurrency::run_during_capture;
use crate::lane::*;
use crate::support::Rig;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{CopyRange, DeviceBuffer, DeviceMap, Error, Graph, MemoryPool, PinnedVec};
use streamalloc::{Result, Stager, Stream, Transfer, TransferError};

on_simulator_and_gpu!(
    another_threads_work_is_refused_on_the_capturing_stream,
    another_threads_work_is_refused_on_a_fork,
    another_threads_work_is_refused_through_a_second_wrapper,
    wrappers_of_one_handle_are_equal,
    another_threads_earlier_transfers_finish_during_a_capture,
    another_thread_allocates_pinned_memory_and_its_frees_are_held,
);

const DEVICE_VALUE: u32 = 1;
const SOURCE_VALUE: u32 = 2;
const HOST_VALUE: u32 = 3;
const RANGES: [CopyRange; 2] =
    [CopyRange { from: 0, to: 8, len: 4 }, CopyRange { from: 8, to: 0, len: 4 }];

/// The arguments of [`OPERATIONS`]. Those named `external_*` are on a stream outside the capture.
struct Operands {
    stream: Stream,
    buffer: DeviceBuffer<u32>,
    source: DeviceBuffer<u32>,
    found: DeviceBuffer<u8>,
    map: DeviceMap<u32, u32>,
    graph: Graph,
    external_stream: Stream,
    external_buffer: DeviceBuffer<u32>,
    external_graph: Graph,
    host: Option<PinnedVec<u32>>,
    stager: Stager,
}

type Operation = fn(&mut Operands) -> Result<()>;

const OPERATIONS: [(&str, Operation); 17] = [
    ("upload", |it| it.start_transfer(|buffer, host| buffer.upload(.., host))),
    ("download", |it| it.start_transfer(|buffer, host| buffer.download(.., host))),
    ("upload_ranges", |it| it.start_transfer(|buffer, host| buffer.upload_ranges(RANGES, host))),
    ("download_ranges", |it| {
        it.start_transfer(|buffer, host| buffer.download_ranges(RANGES, host))
    }),
    ("zero", |it| it.buffer.zero(..)),
    ("copy_from", |it| it.buffer.copy_from(.., &it.source, ..)),
    ("copy_from into the capture", |it| it.buffer.copy_from(.., &it.external_buffer, ..)),
    ("copy_from out of the capture", |it| it.external_buffer.copy_from(.., &it.buffer, ..)),
    ("get_many", |it| it.map.get_many(&it.source, &mut it.buffer, &mut it.found)),
    ("contains_many", |it| it.map.contains_many(&it.source, &mut it.found)),
    ("Stager::upload", |it| it.stager.upload(&mut it.buffer, &[HOST_VALUE; LEN])),
    ("Stager::download", |it| it.stager.download(&it.buffer, it.host.as_mut().unwrap())),
    ("wait_for an external stream", |it| it.stream.wait_for(&it.external_stream)),
    ("wait_for on an external stream", |it| it.external_stream.wait_for(&it.stream)),
    ("synchronize", |it| it.stream.synchronize()),
    ("launch", |it| it.external_graph.launch(&it.stream)),
    ("launch on an external stream", |it| it.graph.launch(&it.external_stream)),
];

impl Operands {
    fn new(pool: &MemoryPool, stream: Stream) -> Self {
        let (gpu, internal, external) =
            (pool.bind(&stream), Lane::on(pool, stream.clone()), Lane::new(pool));
        let mut buffer = internal.uploaded(&[DEVICE_VALUE; LEN]);
        let mut external_buffer = external.uploaded(&[SOURCE_VALUE; LEN]);
        let mut map = gpu.map();
        map.insert(SOURCE_VALUE, JUNK);
        Self {
            graph: capture(&stream, || buffer.zero(..).unwrap()),
            external_graph: capture(&external.stream, || external_buffer.zero(..).unwrap()),
            source: internal.uploaded(&[SOURCE_VALUE; LEN]),
            found: gpu.zeroed(LEN).unwrap(),
            map: gpu.upload_map(map).unwrap().0,
            host: Some(external.filled(HOST_VALUE)),
            stager: pool.stager().unwrap(),
            external_stream: external.stream,
            stream,
            buffer,
            external_buffer,
        }
    }

    /// Passes `self.host` to `start`, and restores it from the error.
    fn start_transfer(
        &mut self,
        start: impl FnOnce(
            &mut DeviceBuffer<u32>,
            PinnedVec<u32>,
        ) -> Result<Transfer<u32>, TransferError<PinnedVec<u32>>>,
    ) -> Result<()> {
        let Err(refusal) = start(&mut self.buffer, self.host.take().unwrap()) else {
            return Ok(());
        };
        self.host = Some(refusal.buffer);
        Err(refusal.error)
    }

    fn assert_unchanged(&self, pool: &MemoryPool) {
        let gpu = pool.bind(&self.external_stream);
        assert_all(&gpu.download(&self.buffer).unwrap().wait().unwrap(), DEVICE_VALUE);
        assert_all(&gpu.download(&self.external_buffer).unwrap().wait().unwrap(), SOURCE_VALUE);
        assert_eq!(gpu.download(&self.found).unwrap().wait().unwrap(), [0; LEN]);
        assert_all(self.host.as_ref().unwrap(), HOST_VALUE);
    }
}

/// A second `Stream` for the handle of `stream`.
///
/// # Safety
/// `stream` outlives the result and everything that is bound to the result.
pub unsafe fn wrap_handle(pool: &MemoryPool, stream: &Stream) -> Stream {
    // SAFETY: the caller keeps the handle alive.
    unsafe { pool.stream_from_raw(stream.launch_handle()) }.unwrap()
}

/// Runs each operation on `target` from another thread, during a capture on `origin` and `fork`.
fn assert_operations_are_refused(
    rig: &Rig,
    pool: &MemoryPool,
    (origin, fork): &(Lane, Lane),
    target: &Stream,
) {
    let mut unexpected_results = Vec::new();
    for (name, operation) in OPERATIONS {
        let (mut operands, mut counter) = (Operands::new(pool, target.clone()), fork.zeroed(LEN));
        let record = || {
            fork.stream.wait_for(&origin.stream).unwrap();
            increment(rig, &mut counter);
        };
        let (graph, (result, has_joined)) = run_during_capture(&origin.stream, record, || {
            (operation(&mut operands), operands.external_stream.is_capturing().unwrap())
        });
        if !matches!(result, Err(Error::Capturing { .. })) {
            unexpected_results.push((name, result));
            continue;
        }
        assert!(!has_joined, "`{name}` joined the external stream to the capture");
        graph.launch(&origin.stream).unwrap();
        assert_all(&fork.read(&counter), 1);
        operands.assert_unchanged(pool);
    }
    assert_eq!(unexpected_results, [], "expected `Error::Capturing`");
}

fn another_threads_work_is_refused_on_the_capturing_stream(rig: &Rig) {
    let pool = rig.pool();
    let streams = Lane::pair(&pool);
    assert_operations_are_refused(rig, &pool, &streams, &streams.0.stream);
}

fn another_threads_work_is_refused_on_a_fork(rig: &Rig) {
    let pool = rig.pool();
    let streams = Lane::pair(&pool);
    assert_operations_are_refused(rig, &pool, &streams, &streams.1.stream);
}

fn another_threads_work_is_refused_through_a_second_wrapper(rig: &Rig) {
    let pool = rig.pool();
    let streams = Lane::pair(&pool);
    for stream in [&streams.0.stream, &streams.1.stream] {
        // SAFETY: `streams` outlives this iteration.
        let wrapper = unsafe { wrap_handle(&pool, stream) };
        assert_operations_are_refused(rig, &pool, &streams, &wrapper);
    }
}

fn wrappers_of_one_handle_are_equal(rig: &Rig) {
    let pool = rig.pool();
    let [stream, other_stream] = [(); 2].map(|()| pool.create_stream().unwrap());
    // SAFETY: `stream` is declared first, so it is dropped last.
    let wrapper = unsafe { wrap_handle(&pool, &stream) };
    assert_eq!(wrapper, stream);
    assert_ne!(wrapper, other_stream);
}

fn another_threads_earlier_transfers_finish_during_a_capture(rig: &Rig) {
    // Small transfers share a fence that is recorded later; large ones each record their own.
    for (len, is_stalled) in [(LEN, false), (LEN, true), (MIB, false), (MIB, true)] {
        let (origin, fork) = Lane::pair(&rig.pool());
        let values = vec![DEVICE_VALUE; len];
        let buffers = [&origin, &fork].map(|it| (it.uploaded(&values), it.host(&vec![JUNK; len])));
        let stalls = is_stalled.then(|| [&origin, &fork].map(|it| rig.stall(&it.stream)));
        let downloads = buffers.map(|(buffer, host)| buffer.download(.., host).unwrap());
        let record = || fork.stream.wait_for(&origin.stream).unwrap();
        let (_graph, hosts) = run_during_capture(&origin.stream, record, || {
            drop(stalls);
            downloads.map(|download| download.wait().unwrap())
        });
        assert!(hosts.iter().all(|host| *host == values), "len {len}, is_stalled {is_stalled}");
    }
}

fn another_thread_allocates_pinned_memory_and_its_frees_are_held(rig: &Rig) {
    let pool = rig.pool();
    let origin = Lane::new(&pool);
    let (buffer, host) = (origin.zeroed(LEN), origin.filled(0));
    let addresses = [buffer.device_address(), host.device_address()];
    let record = || {
        for address in addresses {
            // SAFETY: the block is freed during the capture, so the graph holds it.
            unsafe { rig.increment(&origin.stream, pointer(address), LEN) };
        }
    };
    let (graph, allocated) = run_during_capture(&origin.stream, record, || {
        drop((buffer, host));
        origin.filled(HOST_VALUE)
    });
    assert_eq!([Gpu, CpuPinned].map(|it| pool.stats(it).graph_held_bytes), [4 * LEN; 2]);

    let later_hosts = origin.scribble();
    let later_buffers: Vec<_> = (0..64).map(|_| origin.uploaded(&[JUNK; LEN])).collect();
    graph.launch(&origin.stream).unwrap();
    later_buffers.into_iter().for_each(|buffer| assert_all(&origin.read(&buffer), JUNK));
    later_hosts.into_iter().for_each(|host| assert_all(&host, JUNK));
    assert_all(&allocated, HOST_VALUE);
    drop((graph, allocated));
    assert_all_comes_back(&pool);
}
