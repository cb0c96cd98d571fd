//! Awaiting transfers, streams and room, and what small transfers cost.

use crate::concurrency::wait_until;
use crate::lane::*;
use crate::support::Rig;
use crate::support::subject::Subject;
use futures_lite::future::{block_on, poll_once};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::sim::Simulator;
use streamalloc::{BoundPool, Error, MemoryPool, PinnedAdaptor, PinnedVec, Seal};

on_simulator_and_gpu!(
    a_task_is_woken_once_its_transfer_has_finished,
    a_cancelled_wait_keeps_the_transfer,
    awaiting_a_stream_covers_only_earlier_work,
    tasks_and_threads_get_room_in_the_order_that_they_asked,
    a_task_that_gives_up_leaves_the_line_and_loses_nothing,
    a_request_that_no_free_could_serve_fails,
    a_small_transfer_does_not_wait_for_later_work,
    a_sealed_pool_runs_more_transfers_than_it_has_events,
);

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Wakes {
    fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Polls a future that must not be ready.
#[track_caller]
fn park<F: Future + Unpin>(future: &mut F) -> Arc<Wakes> {
    let wakes = Arc::new(Wakes::default());
    assert!(
        Pin::new(future).poll(&mut Context::from_waker(&Waker::from(wakes.clone()))).is_pending()
    );
    wakes
}

fn a_task_is_woken_once_its_transfer_has_finished(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let (slow, other) = (a.uploaded(&[1; LEN]), b.uploaded(&[2; LEN]));
    let stalls = [rig.stall(&a.stream), rig.stall(&b.stream)];
    let mut transfers = [&slow, &other].map(|it| it.download(.., a.filled(0)).unwrap());
    let replaced = park(&mut transfers[1]);
    let wakes = transfers.each_mut().map(park);
    pause();
    let [first, second] = stalls;
    drop(second);
    eventually(|| wakes[1].count() == 1);
    assert_eq!((wakes[0].count(), replaced.count()), (0, 0));
    drop(first);
    eventually(|| wakes[0].count() == 1);
    transfers
        .into_iter()
        .zip(1..)
        .for_each(|(it, value)| assert_all(&block_on(it).unwrap(), value));
}

fn a_cancelled_wait_keeps_the_transfer(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let (buffer, runtime) = (a.uploaded(&[1; LEN]), tokio::runtime::Runtime::new().unwrap());
    let stall = rig.stall(&a.stream);
    let mut transfer = buffer.download(.., a.filled(0)).unwrap();
    let task = runtime.spawn(async move {
        assert!(tokio::time::timeout(Duration::from_millis(5), &mut transfer).await.is_err());
        drop(stall);
        let host = (&mut transfer).await.unwrap();
        assert!(matches!(transfer.await.unwrap_err().error, Error::InvalidArgument { .. }));
        host
    });
    assert_all(&runtime.block_on(task).unwrap(), 1);
}

fn awaiting_a_stream_covers_only_earlier_work(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let stall = rig.stall(&a.stream);
    drop(a.filled(1));
    let mut finished = a.stream.finished();
    let (later, wakes) = (rig.stall(&a.stream), park(&mut finished));
    drop(stall);
    eventually(|| wakes.count() == 1);
    assert_eq!((block_on(finished), pool.stats(CpuPinned).pending_bytes), (Ok(()), 0));
    drop(later);
    let graph = capture(&a.stream, || block_on(a.stream.finished()));
    assert!(matches!(graph.kept(), Err(Error::Capturing { .. })));
}

fn limited(rig: &Rig) -> (Subject, BoundPool) {
    let subject = Subject::new(rig.builder().limit(CpuPinned, 4 * MIB).limit(Gpu, 4 * MIB));
    let gpu = subject.bind(&subject.stream());
    (subject, gpu)
}

fn tasks_and_threads_get_room_in_the_order_that_they_asked(rig: &Rig) {
    let (subject, gpu) = limited(rig);
    let waiters = || subject.stats(CpuPinned).waiters;
    let held = gpu.vec::<u8>(3 * MIB).unwrap();
    let mut first = pin!(gpu.vec_when_room::<u8>(4 * MIB));
    let wakes = park(&mut first);
    let waiting =
        PinnedAdaptor::new(subject.pinned().waiting(Duration::from_secs(60)), gpu.stream().clone());
    let second = std::thread::spawn(|| PinnedVec::<u8>::with_capacity_in(4 * MIB, waiting));
    eventually(|| waiters() == 2);
    // There is room for this one, but it is not its turn.
    let mut third = pin!(gpu.vec_when_room::<u8>(1024));
    let third_wakes = park(&mut third);
    pause();
    assert_eq!((wakes.count(), waiters()), (0, 3));

    drop(held);
    eventually(|| wakes.count() == 1);
    assert!(!second.is_finished());
    assert_eq!(block_on(first).unwrap().capacity(), 4 * MIB);
    let second = second.join().unwrap();
    assert_eq!(third_wakes.count(), 0);
    drop(second);
    drop(block_on(third).unwrap());
    subject.assert_clean();
}

fn a_task_that_gives_up_leaves_the_line_and_loses_nothing(rig: &Rig) {
    let (subject, gpu) = limited(rig);
    let held = gpu.zeroed::<u8>(3 * MIB).unwrap();
    let mut large = Box::pin(gpu.zeroed_when_room::<u8>(2 * MIB));
    let mut small = Box::pin(gpu.zeroed_when_room::<u8>(MIB / 2));
    let [_, wakes] = [park(&mut large), park(&mut small)];
    drop(large);
    // This one gives up after it has been served.
    eventually(|| wakes.count() == 1);
    assert_eq!(subject.stats(Gpu).live_blocks, 2);
    drop((small, held));
    assert_eq!(subject.stats(Gpu).failed_allocations, 0);
    subject.assert_clean();
}

fn a_request_that_no_free_could_serve_fails(rig: &Rig) {
    let (subject, gpu) = limited(rig);
    assert!(block_on(gpu.vec_when_room::<u8>(5 * MIB)).unwrap_err().is_out_of_memory());
    let _held = gpu.vec::<u8>(MIB).unwrap();
    let mut waiting = pin!(gpu.vec_when_room::<u8>(4 * MIB));
    park(&mut waiting);
    subject.set_limit(CpuPinned, 2 * MIB).unwrap();
    assert!(block_on(waiting).unwrap_err().is_out_of_memory());
    assert_eq!(subject.take_errors().len(), 2);
}

fn a_small_transfer_does_not_wait_for_later_work(rig: &Rig) {
    for by_waiting in [false, true] {
        let (a, b) = Lane::pair(&rig.pool());
        let mut buffer = a.zeroed(LEN);
        let uploads: Vec<_> = (0..500).map(|n| buffer.upload(.., a.filled(n)).unwrap()).collect();
        let _stall = rig.stall(if by_waiting { &b.stream } else { &a.stream });
        a.stream.wait_for(&b.stream).unwrap();
        (0..20).for_each(|_| a.stream.flush().unwrap());
        eventually(|| uploads.iter().all(|upload| upload.is_finished().unwrap()));
    }
}

fn a_sealed_pool_runs_more_transfers_than_it_has_events(rig: &Rig) {
    let pool = rig.builder().reserve(CpuPinned, 2 * MIB).reserve(Gpu, 2 * MIB).build().unwrap();
    let (a, b) = Lane::pair(&pool);
    let (buffer, _) = (a.uploaded(&[7]), a.stream.launch_handle());
    pool.seal(Seal::Growth).unwrap();
    let created =
        || if let Rig::Simulator(device) = rig { device.calls("create_event") } else { 0 };
    let before = created();
    let download = || buffer.download(.., a.host(&[0])).unwrap();
    // The events of finished transfers would be recycled.
    let stall = rig.stall(&a.stream);
    let (earlier, last) =
        (Vec::from_iter((0..540).map(|_| buffer.download(..0, a.host(&[])).unwrap())), download());
    b.stream.wait_for(&a.stream).unwrap();
    assert_eq!((last.is_finished(), earlier[0].is_finished().is_ok()), (Ok(false), true));
    assert!(matches!(pool.create_stream(), Err(Error::Sealed { .. })));
    drop(stall);
    earlier.into_iter().for_each(|it| assert!(it.wait().unwrap().is_empty()));
    let later = Vec::from_iter((0..600).map(|_| download()));
    later.into_iter().chain([last]).for_each(|it| assert_eq!(it.wait().unwrap(), [7]));
    assert_eq!(created(), before);
}

#[test]
fn small_transfers_share_a_fence_and_a_finished_one_says_so_at_once() {
    let simulator = Simulator::new();
    let a = Lane::new(&MemoryPool::builder().simulator(&simulator).build().unwrap());
    let (mut buffer, hosts) = (a.zeroed(LEN), Vec::from_iter((0..100).map(|n| a.filled(n))));
    let before = ["record", "create_event"].map(|call| simulator.calls(call));
    let uploads: Vec<_> = hosts.into_iter().map(|host| buffer.upload(.., host).unwrap()).collect();
    assert_eq!(
        ["record", "create_event"].map(|call| simulator.calls(call)),
        [before[0] + 3, before[1]]
    );
    assert!(uploads.iter().rev().all(|upload| upload.is_finished() == Ok(true)));
}

#[test]
fn a_lost_device_wakes_every_waiter_with_the_error() {
    let simulator = Simulator::new();
    let pool =
        MemoryPool::builder().simulator(&simulator).limit(CpuPinned, 2 * MIB).build().unwrap();
    let (a, gpu) = (Lane::new(&pool), pool.bind(&pool.create_stream().unwrap()));
    let (buffer, _stall) = (a.zeroed(LEN), simulator.stall(&a.stream).unwrap());
    let (mut transfer, mut finished) =
        (buffer.download(.., a.filled(0)).unwrap(), a.stream.finished());
    let mut room = pin!(gpu.vec_when_room::<u8>(2 * MIB));
    let wakes = [park(&mut transfer), park(&mut finished), park(&mut room)];
    pause();
    simulator.lose_device(700);
    eventually(|| wakes.iter().all(|wakes| wakes.count() == 1));
    let errors = [
        block_on(transfer).unwrap_err().error,
        block_on(finished).unwrap_err(),
        block_on(room).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| matches!(error, Error::Driver(lost) if lost.code == 700)));
}

#[test]
fn a_lost_device_wakes_every_transfer_that_shares_a_fence() {
    let simulator = Simulator::new();
    let origin = Lane::new(&MemoryPool::builder().simulator(&simulator).build().unwrap());
    let (mut buffer, _stall) = (origin.zeroed(LEN), simulator.stall(&origin.stream).unwrap());
    let mut uploads = [(); 3].map(|()| buffer.upload(..1, origin.host(&[1])).unwrap());
    let wakes = uploads.each_mut().map(park);
    simulator.lose_device(700);
    wait_until(|| wakes.iter().all(|wakes| wakes.count() > 0));
    for upload in uploads {
        let error = block_on(upload).unwrap_err().error;
        assert!(matches!(error, Error::Driver(lost) if lost.code == 700), "{error}");
    }
}

#[test]
fn growing_for_a_task_does_not_hold_up_its_thread() {
    let simulator = Simulator::new();
    let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
    let (gpu, trap) = (pool.bind(&pool.create_stream().unwrap()), simulator.trap("map"));
    let mut room = pin!(gpu.vec_when_room::<u8>(MIB));
    assert!(block_on(poll_once(&mut room)).is_none());
    trap.wait_for_catch();
    drop(trap);
    assert_eq!(block_on(room).unwrap().capacity(), MIB);
}

#[test]
fn a_stream_can_be_awaited_after_its_pool_has_gone() {
    let simulator = Simulator::new();
    let stream =
        MemoryPool::builder().simulator(&simulator).build().unwrap().create_stream().unwrap();
    let (stall, mut finished) = (simulator.stall(&stream).unwrap(), stream.finished());
    let wakes = park(&mut finished);
    drop(stall);
    eventually(|| wakes.count() == 1);
    assert_eq!(block_on(finished), Ok(()));
}
