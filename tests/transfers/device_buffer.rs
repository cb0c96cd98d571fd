//! What a device buffer holds after each kind of copy, and what it refuses.

use crate::lane::*;
use crate::support::Rig;
use std::ops::Bound::{Excluded, Unbounded};
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{DeviceBuffer, Error, Lent, MemoryPool, PinnedVec, Transfer, TransferError};

on_simulator_and_gpu!(
    a_zeroed_buffer_is_zero_even_in_reused_memory,
    a_new_buffer_is_usable_before_the_cpu_has_waited,
    copies_touch_only_their_ranges,
    copy_within_matches_the_slice_method,
    an_overlapping_copy_within_can_be_captured,
    random_copies_match_a_plain_vector,
    bad_ranges_are_refused_and_the_vector_comes_back,
    empty_buffers_and_zero_sized_elements_take_no_memory,
    buffers_of_another_back_end_are_refused,
);

fn a_zeroed_buffer_is_zero_even_in_reused_memory(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let address = a.uploaded(&[JUNK; LEN]).device_address();
    let buffer = a.zeroed(LEN);
    assert_eq!(buffer.device_address(), address);
    assert_all(&a.read(&buffer), 0);
}

fn a_new_buffer_is_usable_before_the_cpu_has_waited(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let stall = rig.stall(&a.stream);
    let (mut buffer, upload) = DeviceBuffer::from_pinned_in(a.filled(6), a.device.clone()).unwrap();
    increment(rig, &mut buffer);
    let download = buffer.to_pinned_in(a.pinned.clone()).unwrap();
    drop(buffer);
    assert_eq!(upload.is_finished(), Ok(false));
    drop(stall);
    assert_all(&download.wait().unwrap(), 7);
    assert_all(&upload.wait().unwrap(), 6);
}

fn copies_touch_only_their_ranges(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let mut buffer = a.uploaded(&[1, 2, 3, 4, 5, 6, 7, 8]);
    buffer.upload(1..=2, a.host(&[20, 30])).unwrap();
    buffer.zero((Excluded(6), Unbounded)).unwrap();
    buffer.copy_from(3..5, &a.uploaded(&[0, 0, 40, 50]), 2..).unwrap();
    buffer.copy_within(..1, 5).unwrap();
    assert_eq!(a.read(&buffer), [1, 20, 30, 40, 50, 1, 7, 0]);
    assert_eq!(buffer.download(2..4, a.host(&[0, 0])).unwrap().wait().unwrap(), [30, 40]);
}

fn copy_within_matches_the_slice_method(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    for source_range in (0..=6).flat_map(|start| (start..=6).map(move |end| start..end)) {
        for destination_index in 0..=6 - source_range.len() {
            let mut expected = [1, 2, 3, 4, 5, 6];
            let mut buffer = a.uploaded(&expected);
            expected.copy_within(source_range.clone(), destination_index);
            buffer.copy_within(source_range.clone(), destination_index).unwrap();
            assert_eq!(a.read(&buffer), expected, "{source_range:?} to {destination_index}");
        }
    }
}

fn an_overlapping_copy_within_can_be_captured(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let mut buffer = a.uploaded(&[1, 2, 3, 4]);
    let graph = capture(&a.stream, || buffer.copy_within(1.., 0).unwrap());
    for expected in [[2, 3, 4, 4], [3, 4, 4, 4]] {
        graph.launch(&a.stream).unwrap();
        assert_eq!(a.read(&buffer), expected);
    }
}

fn random_copies_match_a_plain_vector(rig: &Rig) {
    let pool = rig.pool();
    let lanes = [Lane::new(&pool), Lane::new(&pool), Lane::new(&pool)];
    let mut random = fastrand::Rng::with_seed(7);
    let mut buffers = [0, 1].map(|lane| (lanes[lane].zeroed(LEN), vec![0; LEN]));
    let mut downloads = Vec::new();
    for step in 0..2000 {
        buffers.swap(0, random.usize(..2));
        let [(buffer, model), (other, other_model)] = &mut buffers;
        let (lane, len) = (&lanes[random.usize(..3)], random.usize(..=LEN));
        let [to, from] = [(); 2].map(|()| random.usize(..=LEN - len)).map(|at| at..at + len);
        match random.u8(..5) {
            0 => {
                model[to.clone()].fill(step);
                buffer.upload(to.clone(), lane.host(&model[to])).unwrap();
            }
            1 => {
                model[to.clone()].copy_from_slice(&other_model[from.clone()]);
                buffer.copy_from(to, other, from).unwrap();
            }
            2 => {
                model[to.clone()].fill(0);
                buffer.zero(to).unwrap();
            }
            3 => buffer.move_to(&lane.stream).unwrap(),
            _ => {
                let download = buffer.download(from.clone(), lane.host(&[JUNK; LEN][..len]));
                downloads.push((download.unwrap(), model[from].to_vec()));
            }
        }
    }
    for (download, expected) in downloads {
        assert!(download.wait().unwrap() == expected);
    }
    drop(buffers);
    assert_eq!([CpuPinned, Gpu].map(|placement| pool.stats(placement).live_blocks), [0, 0]);
    pool.check_invariants();
}

#[allow(clippy::reversed_empty_ranges)]
fn bad_ranges_are_refused_and_the_vector_comes_back(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let (mut buffer, other) = (a.uploaded(&[1, 2, 3, 4]), a.zeroed(2));
    let outside = |start, end, len| Error::OutOfBounds { start, end, len };
    let mismatch = |from, to| Error::LengthMismatch { from, to };

    let TransferError { error, buffer: host } = buffer.upload(3..5, a.host(&[8, 9])).unwrap_err();
    assert_eq!(error, outside(3, 5, 4));
    let TransferError { error, buffer: host } = buffer.upload(.., host).unwrap_err();
    assert_eq!(error, mismatch(2, 4));
    let TransferError { error, buffer: host } = buffer.download(1.., host).unwrap_err();
    assert_eq!((error, &host[..]), (mismatch(3, 2), &[8, 9][..]));

    assert_eq!(buffer.zero(3..2), Err(outside(3, 2, 4)));
    assert_eq!(buffer.zero(..=usize::MAX), Err(outside(0, usize::MAX, 4)));
    assert_eq!(buffer.copy_from(..3, &other, ..3), Err(outside(0, 3, 2)));
    assert_eq!(buffer.copy_from(.., &other, ..), Err(mismatch(2, 4)));
    assert_eq!(buffer.copy_within(..2, 3), Err(outside(3, 5, 4)));
    assert_eq!(buffer.copy_within(3..5, 0), Err(outside(3, 5, 4)));
    assert_eq!(buffer.copy_within(..2, usize::MAX), Err(outside(usize::MAX, usize::MAX, 4)));
    assert_eq!(a.read(&buffer), [1, 2, 3, 4]);

    let too_large = DeviceBuffer::<u32>::zeroed_in(usize::MAX / 2, a.device.clone());
    assert!(matches!(too_large, Err(Error::TooLarge { .. })));
}

fn empty_buffers_and_zero_sized_elements_take_no_memory(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut empty = a.uploaded(&[]);
    empty.copy_from(.., &a.zeroed(0), ..).unwrap();
    assert!(empty.is_empty() && a.read(&empty).is_empty());

    let units = PinnedVec::from_slice_in(&[(); 5], a.pinned.clone());
    let (mut units, _) = DeviceBuffer::from_pinned_in(units, a.device.clone()).unwrap();
    units.copy_within(3.., 0).unwrap();
    assert_eq!(units.zero(..6), Err(Error::OutOfBounds { start: 0, end: 6, len: 5 }));
    assert_eq!(units.to_pinned_in(a.pinned.clone()).unwrap().wait().unwrap().len(), 5);
    drop((empty, units));
    for stats in [CpuPinned, Gpu].map(|placement| pool.stats(placement)) {
        assert_eq!((stats.total_allocations, stats.rejected_frees), (0, 0));
    }
}

fn buffers_of_another_back_end_are_refused(rig: &Rig) {
    let (a, foreign) = (Lane::new(&rig.pool()), Lane::new(&Rig::simulator().pool()));
    let mut buffer = a.zeroed(LEN);
    let errors = [
        buffer.upload(.., foreign.filled(1)).unwrap_err().error,
        foreign.filled(1).lend(&a.stream).unwrap_err().error,
        buffer.copy_from(.., &foreign.zeroed(LEN), ..).unwrap_err(),
        buffer.move_to(&foreign.stream).unwrap_err(),
        DeviceBuffer::<u8>::zeroed_in(0, a.device.with_stream(foreign.stream)).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| matches!(error, Error::BadStream { .. })), "{errors:?}");
    assert_all(&a.read(&buffer), 0);
}

#[test]
fn the_host_back_end_lends_but_has_no_device_buffers() {
    let a = Lane::new(&MemoryPool::builder().host_only().build().unwrap());
    for len in [0, 4] {
        let refusal = DeviceBuffer::from_pinned_in(a.host(&[9; 4][..len]), a.device.clone());
        let TransferError { error, buffer } = refusal.unwrap_err();
        assert!(matches!(error, Error::Unsupported { placement: Gpu, .. }), "{error}");
        let transfer = buffer.lend(&a.stream).unwrap().finish();
        assert_eq!(transfer.is_finished(), Ok(true));
        assert_eq!(transfer.wait().unwrap(), [9; 4][..len]);
    }
}

#[test]
fn buffers_and_errors_can_cross_threads() {
    fn shareable<T: Send + Sync + 'static>() {}
    fn error<T: std::error::Error + Send + Sync + 'static>() {}
    shareable::<(PinnedVec<u8>, DeviceBuffer<u8>, Lent<u8>, Transfer<u8>)>();
    error::<TransferError<Transfer<u8>>>();
}
