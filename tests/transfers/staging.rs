//! Ordinary slices and files, through a stager.

use crate::lane::*;
use crate::support::Rig;
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::sim::Simulator;
use streamalloc::{Error, MemoryPool};

on_simulator_and_gpu!(
    slices_of_any_size_make_the_round_trip_within_the_budget,
    an_upload_keeps_its_streams_order_and_does_not_keep_its_source,
    ranges_of_a_file_arrive_and_a_bad_file_is_named,
    a_capture_and_a_wrong_length_are_refused,
);

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn slices_of_any_size_make_the_round_trip_within_the_budget(rig: &Rig) {
    for (budget, threads) in [(8 << 10, 4), (3 * MIB, 4), (usize::MAX, 12), (MIB, 1)] {
        let (pool, copied) = (rig.pool(), Arc::new(AtomicUsize::new(0)));
        let (gpu, counter) = (pool.bind(&pool.create_stream().unwrap()), copied.clone());
        let stager = pool.stager().unwrap().with_budget(budget).with_threads(threads);
        let mut stager = stager.with_progress(move |bytes| _ = counter.fetch_add(bytes, Relaxed));
        for len in [0, 1, 4097, 256 << 10, MIB + 1, 13 * MIB + 5, 100] {
            let (bytes, mut back) = (random_bytes(len), vec![0; len + 2]);
            let mut buffer = gpu.zeroed(len + 2).unwrap();
            stager.upload(&mut buffer.slice_mut(1..=len).unwrap(), &bytes).unwrap();
            stager.download(&buffer, &mut back).unwrap();
            assert!(back == [&[0], &bytes[..], &[0]].concat());
            assert_eq!(copied.swap(0, Relaxed), 2 * len + 2);
            assert!(pool.stats(CpuPinned).live_bytes <= budget.min(48 * MIB));
        }
    }
}

fn an_upload_keeps_its_streams_order_and_does_not_keep_its_source(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    for len in [1, LEN, 4 * LEN] {
        // A pinned source is what would race if the driver were given it.
        for source in [&mut a.host(&vec![1; len])[..], &mut vec![1; len]] {
            let (mut buffer, mut stager) = (a.zeroed(len), pool.stager().unwrap());
            let stall = rig.stall(&a.stream);
            increment(rig, &mut buffer);
            stager.upload(&mut buffer, source).unwrap();
            source.fill(JUNK);
            increment(rig, &mut buffer);
            drop(stager);
            let _junk = a.scribble();
            drop(stall);
            assert_eq!(a.read(&buffer), vec![2; len]);
        }
    }
}

fn ranges_of_a_file_arrive_and_a_bad_file_is_named(rig: &Rig) {
    let (pool, folder) = (rig.pool(), tempfile::tempdir().unwrap());
    let (gpu, mut stager) = (pool.bind(&pool.create_stream().unwrap()), pool.stager().unwrap());
    let (path, bytes) = (folder.path().join("model weights.bin"), random_bytes(5 * MIB + 3));
    std::fs::write(&path, &bytes).unwrap();
    let mut buffer = gpu.zeroed::<u8>(5 * MIB).unwrap();
    let missing = folder.path().join("missing.bin");
    for (path, offset, kind) in [
        (&*path, 4, ErrorKind::UnexpectedEof),
        (&*path, u64::MAX, ErrorKind::UnexpectedEof),
        (&*missing, 0, ErrorKind::NotFound),
        (folder.path(), 0, ErrorKind::IsADirectory),
    ] {
        let error = stager.upload_file(&mut buffer, path, offset).unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(path.to_str().unwrap()),
            "{error}"
        );
    }
    assert!(gpu.download(&buffer).unwrap().wait().unwrap().iter().all(|&byte| byte == 0));
    stager.upload_file(&mut buffer, &path, 3).unwrap();
    assert!(gpu.download(&buffer).unwrap().wait().unwrap() == bytes[3..]);

    // The file shrinks in mid-copy.
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    let mut stager = stager
        .with_threads(1)
        .with_budget(MIB)
        .with_progress(move |_| file.set_len(MIB as u64).unwrap());
    let error = stager.upload_file(&mut buffer, &path, 0).unwrap_err();
    assert!(
        error.kind() == ErrorKind::UnexpectedEof && error.to_string().contains("model weights")
    );
}

fn a_capture_and_a_wrong_length_are_refused(rig: &Rig) {
    let pool = rig.pool();
    let (a, mut stager) = (Lane::new(&pool), pool.stager().unwrap());
    let mut buffer = a.zeroed(2);
    assert_eq!(stager.upload(&mut buffer, &[1]), Err(Error::LengthMismatch { from: 1, to: 2 }));
    assert_eq!(stager.download(&buffer, &mut [1]), Err(Error::LengthMismatch { from: 2, to: 1 }));
    let graph = capture(&a.stream, || stager.upload(&mut buffer, &[1, 2]));
    assert!(matches!(graph.kept(), Err(Error::Capturing { .. })));
}

#[test]
fn a_failed_copy_is_an_error_and_the_stager_goes_on() {
    let simulator = Simulator::new();
    let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
    let (gpu, bytes) = (pool.bind(&pool.create_stream().unwrap()), random_bytes(9 * MIB));
    let (mut buffer, mut back) = (gpu.zeroed(bytes.len()).unwrap(), vec![0; bytes.len()]);
    let mut stager = pool.stager().unwrap().with_threads(3);
    for call in ["map", "copy", "query"] {
        let failure = simulator.fail_next(call, 999);
        let outcome = stager.upload(&mut buffer, &bytes).and(stager.download(&buffer, &mut back));
        assert!(failure.happened() && (outcome.is_err() || back == bytes), "{call}");
    }
    stager.upload(&mut buffer, &bytes).and(stager.download(&buffer, &mut back)).unwrap();
    assert!(back == bytes);
    drop((stager, buffer));
    assert_all_comes_back(&pool);
}

#[test]
fn threads_that_fail_upload_only_what_they_read_and_lose_no_chunk() {
    const SIZE: usize = 40 * MIB;
    let (simulator, file) = (Simulator::new(), tempfile::NamedTempFile::new().unwrap());
    let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
    let gpu = pool.bind(&pool.create_stream().unwrap());
    let (mut buffer, mut back) = (gpu.zeroed::<u8>(SIZE).unwrap(), vec![0; SIZE]);
    let shrinking = file.reopen().unwrap();
    let shrink = move |_| shrinking.set_len(20 * MIB as u64 + 5).unwrap();
    let stager = pool.stager().unwrap().with_threads(8).with_budget(6 * MIB);
    let mut stager = stager.with_progress(shrink);
    // More failures than the stager has chunks.
    for _ in 0..8 {
        stager.upload(&mut buffer, &vec![9; SIZE]).unwrap();
        buffer.zero(..).unwrap();
        std::fs::write(&file, vec![1; SIZE]).unwrap();
        let error = stager.upload_file(&mut buffer, &file, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
        stager.download(&buffer, &mut back).unwrap();
        assert!(back.contains(&0) && back.contains(&1) && !back.contains(&9));
    }
}

#[test]
fn a_panic_in_the_progress_callback_reaches_the_caller_and_the_stager_goes_on() {
    let pool = MemoryPool::builder().simulator(&Simulator::new()).build().unwrap();
    let (gpu, bytes) = (pool.bind(&pool.create_stream().unwrap()), random_bytes(20 * MIB));
    let (mut buffer, mut back) = (gpu.zeroed(bytes.len()).unwrap(), vec![0; bytes.len()]);
    let stager = pool.stager().unwrap().with_threads(4).with_budget(6 * MIB);
    let mut stager = stager.with_progress(|_| resume_unwind(Box::new(())));
    for _ in 0..4 {
        assert!(catch_unwind(AssertUnwindSafe(|| stager.upload(&mut buffer, &bytes))).is_err());
        assert!(catch_unwind(AssertUnwindSafe(|| stager.download(&buffer, &mut back))).is_err());
    }
    let mut stager = stager.with_progress(drop);
    stager.upload(&mut buffer, &bytes).and(stager.download(&buffer, &mut back)).unwrap();
    assert!(back == bytes);
}

#[test]
fn large_chunks_are_pinned_in_one_step_and_serve_later_stagers() {
    let builder = MemoryPool::builder().limit(CpuPinned, 4096 * MIB);
    let pool = builder.simulator(&Simulator::new()).build().unwrap();
    let (gpu, bytes) = (pool.bind(&pool.create_stream().unwrap()), vec![1_u8; 64 * MIB]);
    let mut buffer = gpu.zeroed(bytes.len()).unwrap();
    for _ in 0..3 {
        pool.stager().unwrap().upload(&mut buffer, &bytes).unwrap();
        gpu.stream().synchronize().unwrap();
        let stats = pool.stats(CpuPinned);
        assert_eq!((stats.driver_allocations, stats.reserved_bytes), (1, 48 * MIB));
    }
}
