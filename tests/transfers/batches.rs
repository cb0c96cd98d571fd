//! Many ranges in one transfer.

use crate::lane::*;
use crate::support::Rig;
use crate::support::subject::Subject;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::sim::Simulator;
use streamalloc::{CopyRange, Error, MemoryPool, PinnedVec};

on_simulator_and_gpu!(
    ranges_of_any_size_and_alignment_arrive,
    a_bad_range_is_refused_before_anything_is_queued,
    a_captured_batch_runs_at_each_launch,
    a_full_pinned_pool_still_copies_a_batch,
);

/// Every other element of the source, to the target in reverse.
fn scattered(count: usize) -> impl Iterator<Item = CopyRange> + Clone {
    (0..count).map(move |at| CopyRange { from: 2 * at, to: count - 1 - at, len: 1 })
}

fn ranges_of_any_size_and_alignment_arrive(rig: &Rig) {
    const SIZE: usize = 24 * MIB;
    let (pool, mut random) = (rig.pool(), fastrand::Rng::with_seed(1));
    let gpu = pool.bind(&pool.create_stream().unwrap());
    let mut source = PinnedVec::zeroed_in(SIZE, gpu.pinned());
    random.fill(&mut source);
    let (source, mut target) = (source.freeze(), gpu.zeroed::<u8>(SIZE).unwrap());
    let whole = gpu.upload(source.clone()).unwrap();
    for unit in [1, 4, 16, 4096] {
        let (mut ranges, mut expected, mut to) = (Vec::new(), vec![0; SIZE], 0);
        while let most = 2 << random.usize(..23)
            && let len = random.usize(..most) / unit * unit
            && to + len <= SIZE
        {
            let from = random.usize(..=SIZE - len) / unit * unit;
            expected[to..][..len].copy_from_slice(&source[from..][..len]);
            ranges.push(CopyRange { from, to, len });
            to += len + random.usize(..3) * unit;
        }
        assert!(ranges.len() > 10);
        random.shuffle(&mut ranges);
        target.zero(..).unwrap();
        target.upload_ranges(ranges.iter().copied(), source.clone()).unwrap();
        assert!(gpu.download(&target).unwrap().wait().unwrap() == expected);
        let host = PinnedVec::zeroed_in(SIZE, gpu.pinned());
        assert!(whole.download_ranges(ranges, host).unwrap().wait().unwrap() == expected);
    }
}

fn a_bad_range_is_refused_before_anything_is_queued(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let (mut buffer, mut host) = (a.zeroed(LEN), a.filled(1));
    for (from, to, len) in
        [(0, 7, 2), (LEN, 100, 1), (0, LEN - 1, 2), (usize::MAX, 100, 2), (1, 100, usize::MAX)]
    {
        let ranges = || scattered(8).chain([CopyRange { from, to, len }]);
        let up = buffer.upload_ranges(ranges(), host).unwrap_err();
        let down = buffer.download_ranges(ranges(), up.buffer).unwrap_err();
        assert_eq!(up.error, down.error);
        assert_eq!(matches!(up.error, Error::OutOfBounds { .. }), to != 7, "{}", up.error);
        host = down.buffer;
    }
    assert_all(&a.read(&buffer), 0);
    assert_all(&buffer.upload_ranges([], host).unwrap().wait().unwrap(), 1);
}

fn a_captured_batch_runs_at_each_launch(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut buffer = a.zeroed(8);
    let mut graph =
        capture(&a.stream, || buffer.upload_ranges(scattered(8), a.host(&[0; 16])).unwrap());
    for round in [10, 20] {
        let junk: Vec<_> = (0..64).map(|_| a.host(&[JUNK; 48])).collect();
        graph
            .kept_mut()
            .with_host(|host| host.iter_mut().zip(round..).for_each(|(it, n)| *it = n))
            .unwrap();
        graph.launch(&a.stream).unwrap();
        assert!(a.read(&buffer).into_iter().eq((round..round + 16).step_by(2).rev()));
        drop(junk);
    }
    drop((graph, buffer));
    assert_all_comes_back(&pool);
}

fn a_full_pinned_pool_still_copies_a_batch(rig: &Rig) {
    let subject = Subject::new(rig.builder().limit(CpuPinned, 2 * MIB));
    let a = Lane::new(&subject);
    let (mut buffer, host) =
        (a.zeroed(8), PinnedVec::from_iter_in(0..MIB as u32 / 2, a.pinned.clone()));
    drop(buffer.upload_ranges(scattered(8), host).unwrap().wait().unwrap());
    assert_eq!(a.read(&buffer), [14, 12, 10, 8, 6, 4, 2, 0]);
    assert_eq!(subject.take_errors(), [""; 0]);
}

#[test]
fn a_batch_is_one_kernel_and_one_fence_and_a_failure_midway_is_not_hidden() {
    let simulator = Simulator::new();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
    let a = Lane::new(&subject);
    let (mut buffer, host) = (a.zeroed(LEN), a.filled(1));
    let calls = || ["kernel", "record", "copy"].map(|call| simulator.calls(call));
    let before = calls();
    let host = buffer.upload_ranges(scattered(1000), host).unwrap().wait().unwrap();
    assert_eq!(calls(), [before[0] + 1, before[1] + 1, before[2]]);

    // The kernel does not load, and the driver's second copy fails.
    let (no_kernel, trap) = (simulator.fail_next("load_kernels", 222), simulator.trap("copy"));
    let transfer = std::thread::scope(|scope| {
        let upload = scope.spawn(|| buffer.upload_ranges(scattered(8), host).unwrap());
        trap.wait_for_catch();
        simulator.fail_call(1, 999);
        drop(trap);
        upload.join().unwrap()
    });
    assert!(no_kernel.happened() && subject.take_errors().len() == 1);
    let failure = transfer.wait().unwrap_err();
    assert!(matches!(failure.error, Error::Driver(error) if error.code == 999));
    assert_all(&failure.buffer.wait().unwrap(), 1);
}
