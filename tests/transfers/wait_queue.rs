//! Order and cancellation in a long queue of tasks that await capacity.

use crate::concurrency::TIMEOUT;
use crate::lane::MIB;
use crate::support::Rig;
use crate::support::subject::Subject;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll, Wake, Waker};
use streamalloc::MemoryPlacement::CpuPinned;

on_simulator_and_gpu!(
    queued_tasks_are_served_in_order,
    cancelling_tasks_at_any_index_keeps_the_rest_in_order,
);

const TASK_COUNT: usize = 10_000;
/// Each task requests all of it, so only one is served at a time.
const LIMIT: usize = 2 * MIB;

/// Sends its task's index when it is woken.
struct IndexWaker(usize, Sender<usize>);

impl Wake for IndexWaker {
    fn wake(self: Arc<Self>) {
        _ = self.1.send(self.0);
    }
}

/// Queues the tasks, cancels `cancelled_indices`, and serves the rest. After each one it cancels
/// the new head of the queue if `cancels_head` says so. Returns the number served.
fn serve_tasks(
    rig: &Rig,
    cancelled_indices: &[usize],
    mut cancels_head: impl FnMut() -> bool,
) -> usize {
    let subject = Subject::new(rig.builder().limit(CpuPinned, LIMIT));
    let gpu = subject.bind(&subject.create_stream().unwrap());
    let (live, (sender, woken_indices)) = (gpu.vec::<u8>(LIMIT).unwrap(), mpsc::channel());
    let mut tasks = BTreeMap::new();
    for index in 0..TASK_COUNT {
        let waker = Waker::from(Arc::new(IndexWaker(index, sender.clone())));
        let mut task = Box::pin(gpu.vec_when_room::<u8>(LIMIT));
        assert!(task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        tasks.insert(index, (task, waker));
    }
    cancelled_indices.iter().for_each(|index| drop(tasks.remove(index)));
    assert_eq!(subject.stats(CpuPinned).waiters, tasks.len());

    drop(live);
    let mut served_count = 0;
    while let Some(&head_index) = tasks.keys().next() {
        let index = woken_indices.recv_timeout(TIMEOUT).expect("no task was woken");
        let Some((task, waker)) = tasks.get_mut(&index) else { continue };
        if let Poll::Ready(result) = task.as_mut().poll(&mut Context::from_waker(waker)) {
            assert_eq!((index, result.unwrap().capacity()), (head_index, LIMIT));
            tasks.remove(&index);
            served_count += 1;
            // The free above may already have been assigned to that task.
            if cancels_head() {
                tasks.pop_first();
            }
        }
    }
    let stats = subject.stats(CpuPinned);
    assert_eq!((stats.waiters, stats.failed_allocations), (0, 0));
    // This waits for the block of a cancelled last task, if that is still being freed.
    drop(futures_lite::future::block_on(gpu.vec_when_room::<u8>(LIMIT)).unwrap());
    subject.assert_clean();
    served_count
}

fn queued_tasks_are_served_in_order(rig: &Rig) {
    assert_eq!(serve_tasks(rig, &[], || false), TASK_COUNT);
}

fn cancelling_tasks_at_any_index_keeps_the_rest_in_order(rig: &Rig) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut cancelled_indices = vec![0, TASK_COUNT - 1];
    cancelled_indices.extend((0..TASK_COUNT / 2).map(|_| random.usize(..TASK_COUNT)));
    let served_count = serve_tasks(rig, &cancelled_indices, || random.u8(..4) == 0);
    assert!((TASK_COUNT / 4..TASK_COUNT * 3 / 4).contains(&served_count), "{served_count}");
}
