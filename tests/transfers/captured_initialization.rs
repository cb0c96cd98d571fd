//! Memory whose only write was captured reads as zeroes until the first launch.

use crate::lane::*;
use crate::support::Rig;
use std::ops::Range;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{DeviceBuffer, Error};

on_simulator_and_gpu!(
    a_captured_download_is_zeroed_before_the_first_launch,
    captured_device_elements_are_zeroed_before_the_first_launch,
    captured_device_elements_are_zeroed_after_a_failed_capture,
    truncated_elements_keep_their_values_until_the_first_launch,
);

const POOL_BYTES: usize = 8 * MIB;
const SOURCE_VALUE: u32 = 7;

/// A pool whose pinned and device memory was all filled with `JUNK`, and then freed.
struct DirtyPool {
    origin: Lane,
    pinned_range: Range<u64>,
    device_range: Range<u64>,
}

impl DirtyPool {
    fn new(rig: &Rig) -> Self {
        let pool = rig.builder().limit(Gpu, POOL_BYTES).limit(CpuPinned, POOL_BYTES).build();
        let origin = Lane::new(&pool.unwrap());
        let host = origin.host(&vec![JUNK; POOL_BYTES / 4]);
        let pinned_start = host.device_address();
        let (buffer, upload) = DeviceBuffer::from_pinned_in(host, origin.device.clone()).unwrap();
        let [pinned_range, device_range] =
            [pinned_start, buffer.device_address()].map(|start| start..start + POOL_BYTES as u64);
        drop((upload.wait().unwrap(), buffer));
        origin.stream.synchronize().unwrap();
        Self { origin, pinned_range, device_range }
    }
}

fn a_captured_download_is_zeroed_before_the_first_launch(rig: &Rig) {
    let DirtyPool { origin, pinned_range, .. } = DirtyPool::new(rig);
    let gpu = origin.device.underlying_allocator().pool().bind(&origin.stream);
    let mut buffer = origin.zeroed(LEN);
    increment(rig, &mut buffer);
    let mut graph = capture(&origin.stream, || gpu.download(&buffer).unwrap());
    let assert_zeroed = |output: &mut [u32]| {
        assert!(pinned_range.contains(&(output.as_ptr().addr() as u64)), "no memory was reused");
        assert_all(output, 0);
    };
    graph.kept_mut().with_host(assert_zeroed).unwrap();
    graph.launch(&origin.stream).unwrap();
    graph.kept_mut().with_host(|output| assert_all(output, 1)).unwrap();
}

/// Replaces or extends a buffer, so that it ends in `LEN` new elements. The last argument is a source.
type Writer = fn(&Lane, &mut DeviceBuffer<u32>, &DeviceBuffer<u32>);

/// Each writer, with its name and the value that a launch gives the new elements.
const WRITERS: [(&str, Writer, u32); 6] = [
    ("zeroed_in", |origin, buffer, _| *buffer = origin.zeroed(LEN), 0),
    ("from_pinned_in", |origin, buffer, _| *buffer = origin.uploaded(&[5; LEN]), 5),
    ("clone", |_, buffer, source| *buffer = source.clone(), SOURCE_VALUE),
    ("extend_zeroed", |_, buffer, _| buffer.extend_zeroed(LEN).unwrap(), 0),
    ("extend_from", |_, buffer, source| buffer.extend_from(source).unwrap(), SOURCE_VALUE),
    (
        "extend_from_pinned",
        |origin, buffer, _| drop(buffer.extend_from_pinned(origin.filled(5)).unwrap()),
        5,
    ),
];

fn assert_new_elements_are_zeroed(rig: &Rig, capture_result: Result<(), Error>) {
    let mut nonzero_cases = Vec::new();
    // An empty buffer gets its block in the capture. The other grows into reserved capacity.
    for prefix in [&[][..], &[1, 2, 3]] {
        for (name, write, launched_value) in WRITERS {
            let DirtyPool { origin, device_range, .. } = DirtyPool::new(rig);
            let (source, mut buffer) =
                (origin.uploaded(&[SOURCE_VALUE; LEN]), origin.uploaded(prefix));
            buffer.reserve(if prefix.is_empty() { 0 } else { LEN }).unwrap();
            let graph = origin.stream.capture(|| {
                write(&origin, &mut buffer, &source);
                capture_result
            });
            assert_eq!(graph.as_ref().err(), capture_result.as_ref().err());
            assert!(device_range.contains(&buffer.device_address()), "no memory was reused");

            let (values, start_index) = (origin.read(&buffer), buffer.len() - LEN);
            assert_eq!(values[..start_index], prefix[..start_index]);
            if values[start_index..] != [0; LEN] {
                nonzero_cases.push((name, prefix.len()));
            }
            if let Ok(graph) = graph {
                graph.launch(&origin.stream).unwrap();
                assert_all(&origin.read(&buffer)[start_index..], launched_value);
            }
        }
    }
    assert_eq!(nonzero_cases, [], "(writer, prefix length) pairs that exposed freed bytes");
}

fn captured_device_elements_are_zeroed_before_the_first_launch(rig: &Rig) {
    assert_new_elements_are_zeroed(rig, Ok(()));
}

fn captured_device_elements_are_zeroed_after_a_failed_capture(rig: &Rig) {
    assert_new_elements_are_zeroed(rig, Err(Error::InvalidArgument { reason: "injected failure" }));
}

fn truncated_elements_keep_their_values_until_the_first_launch(rig: &Rig) {
    let origin = Lane::new(&rig.pool());
    let (mut buffer, mut copy) = (origin.uploaded(&[SOURCE_VALUE; LEN]), origin.zeroed(LEN));
    let graph = capture(&origin.stream, || {
        copy.copy_from(.., &buffer, ..).unwrap();
        buffer.truncate(0);
        buffer.extend_zeroed(LEN).unwrap();
    });
    graph.launch(&origin.stream).unwrap();
    assert_all(&origin.read(&copy), SOURCE_VALUE);
    assert_all(&origin.read(&buffer), 0);
}
