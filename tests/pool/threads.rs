//! Many threads, and threads and streams that come and go.

use crate::support::subject::{FOREVER, KIB, MIB, Route, Subject};
use crate::support::target::Target;
use std::sync::mpsc;
use std::thread;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{MemoryPool, sim::Simulator};

on_every_back_end!(
    sixty_four_threads_all_finish_with_their_bytes,
    threads_at_the_limit_never_fail_while_there_is_room,
);

fn sixty_four_threads_all_finish_with_their_bytes(target: Target) {
    let subject = target.subject();
    let shared = subject.routes(CpuPinned);
    let work = |thread: u8| {
        let route = match usize::from(thread % 4) {
            kind @ (0 | 1) => shared[kind].clone(),
            _ => subject.on_new_stream(CpuPinned),
        };
        for round in 0..250 {
            let blocks = [64, 300, 700, 1 + 8 * round].map(|n| route.allocate(n).filled(thread));
            for mut block in blocks {
                assert!(block.holds(thread));
                route.free(block);
            }
        }
    };
    thread::scope(|scope| (0..64).for_each(|thread| _ = scope.spawn(move || work(thread))));
    assert_eq!(subject.stats(CpuPinned).total_frees, 64 * 1000);
    subject.assert_clean();
}

fn threads_at_the_limit_never_fail_while_there_is_room(target: Target) {
    for &placement in target.placements() {
        let builder = target.builder().limit(placement, 4 * MIB).reclaim_timeout(FOREVER);
        let subject = Subject::new(builder);
        // Three live blocks of this size always leave a hole for a fourth.
        let work = |route: Route| route.churn(300, 256 * KIB);
        let routes = [subject.routes(placement), subject.routes(placement)].concat();
        thread::scope(|scope| routes.into_iter().for_each(|r| _ = scope.spawn(move || work(r))));
        assert!(subject.stats(placement).peak_reserved_bytes <= 4 * MIB);
        subject.assert_clean();
    }
}

#[test]
fn cached_allocations_go_on_while_a_thread_is_in_the_driver() {
    for call in ["map", "record", "query"] {
        let simulator = Simulator::new();
        let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
        let held = subject.on_new_stream(CpuPinned);
        let [streamless, other] = subject.routes(CpuPinned);
        let routes = [other, streamless, held.clone(), subject.route(Gpu, Some(held.stream()))];
        thread::scope(|scope| {
            let ((warmed, is_warm), (start, started)) = (mpsc::channel(), mpsc::channel());
            let (finish, finished) = mpsc::channel();
            scope.spawn(move || {
                // A first block gives each route a run of memory to carve more from.
                let first = routes.each_ref().map(|route| route.allocate(256));
                warmed.send(()).unwrap();
                started.recv().unwrap();
                routes.iter().for_each(|route| route.churn(100, 256));
                _ = finish.send(());
                routes.iter().zip(first).for_each(|(route, block)| _ = route.free(block));
            });
            is_warm.recv().unwrap();
            let trap = simulator.trap(call);
            scope.spawn(|| {
                held.churn(1, 4 * MIB);
                held.stream().flush().unwrap();
            });
            trap.wait_for_catch();
            start.send(()).unwrap();
            assert_eq!(finished.recv_timeout(FOREVER), Ok(()), "stuck behind {call}");
        });
        subject.assert_clean();
    }
}
