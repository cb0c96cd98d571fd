//! Growth that would relocate a device buffer during a capture.

use crate::lane::*;
use crate::support::Rig;
use streamalloc::{DeviceBuffer, Error, Result};

on_simulator_and_gpu!(
    relocation_is_refused_in_a_capture,
    relocation_is_refused_in_a_capture_that_fails,
    relocation_is_refused_in_another_librarys_capture,
);

/// A small buffer, which must move to hold `LEN` more elements.
struct Fixture {
    origin: Lane,
    buffer: DeviceBuffer<u32>,
    source: DeviceBuffer<u32>,
    address: u64,
    capacity: usize,
}

impl Fixture {
    fn new(rig: &Rig) -> Self {
        let origin = Lane::new(&rig.pool());
        let (buffer, source) = (origin.uploaded(&[1, 2, 3]), origin.zeroed(LEN));
        let (address, capacity) = (buffer.device_address(), buffer.capacity());
        Self { origin, buffer, source, address, capacity }
    }

    /// Calls each method that grows the buffer, and queues an increment of `source`.
    fn try_growth(&mut self, rig: &Rig) -> [Result<()>; 4] {
        increment(rig, &mut self.source);
        let upload = self.buffer.extend_from_pinned(self.origin.filled(7));
        [
            upload.map(drop).inspect_err(|error| assert_all(&error.buffer, 7)).map_err(Error::from),
            self.buffer.reserve(LEN),
            self.buffer.extend_zeroed(LEN),
            self.buffer.extend_from(&self.source),
        ]
    }

    fn assert_refused(&self, results: &[Result<()>]) {
        assert!(results.iter().all(|it| matches!(it, Err(Error::Capturing { .. }))), "{results:?}");
        assert_eq!(self.buffer.device_address(), self.address);
        assert_eq!(self.buffer.capacity(), self.capacity);
        assert_eq!(self.origin.read(&self.buffer), [1, 2, 3]);
    }

    fn assert_launches_keep_elements(&mut self, launch: impl Fn()) {
        for (launch_count, values) in [(1, [4, 5, 6]), (2, [7, 8, 9])] {
            drop(self.buffer.upload(.., self.origin.host(&values)).unwrap());
            launch();
            assert_eq!(self.origin.read(&self.buffer), values);
            assert_all(&self.origin.read(&self.source), launch_count);
        }
    }
}

fn relocation_is_refused_in_a_capture(rig: &Rig) {
    let mut fixture = Fixture::new(rig);
    let stream = fixture.origin.stream.clone();
    let graph = capture(&stream, || fixture.try_growth(rig));
    fixture.assert_refused(graph.kept());
    fixture.assert_launches_keep_elements(|| graph.launch(&stream).unwrap());
}

fn relocation_is_refused_in_a_capture_that_fails(rig: &Rig) {
    let (mut fixture, mut results) = (Fixture::new(rig), None);
    let injected_error = Error::InvalidArgument { reason: "injected failure" };
    let failure = fixture.origin.stream.clone().capture(|| {
        results = Some(fixture.try_growth(rig));
        Err::<(), _>(injected_error)
    });
    assert_eq!(failure.unwrap_err(), injected_error);
    fixture.assert_refused(&results.unwrap());

    fixture.buffer.reserve(LEN).unwrap();
    assert_ne!(fixture.buffer.device_address(), fixture.address);
    assert_eq!(fixture.origin.read(&fixture.buffer), [1, 2, 3]);
}

fn relocation_is_refused_in_another_librarys_capture(rig: &Rig) {
    let mut fixture = Fixture::new(rig);
    let stream = fixture.origin.stream.clone();
    rig.begin_capture(&stream);
    let results = fixture.try_growth(rig);
    let graph = rig.end_capture(&stream);
    fixture.assert_refused(&results);
    fixture.assert_launches_keep_elements(|| graph.launch(&stream));
}
