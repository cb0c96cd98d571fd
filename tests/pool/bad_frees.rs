//! Bad frees are rejected, always, and good ones never are.

use crate::support::subject::{KIB, Route};
use crate::support::target::Target;
use std::alloc::Layout;
use std::sync::{Barrier, Mutex};
use std::thread;
use streamalloc::Error::{self, DoubleFree, ForeignPointer, InteriorPointer, WrongPlacement};
use streamalloc::MemoryPlacement::{self, Cpu, CpuPinned};

on_every_back_end!(
    each_bad_free_is_rejected_with_its_own_cause,
    one_of_eight_frees_of_a_pointer_succeeds,
    no_good_free_is_called_a_double_free,
);

#[track_caller]
fn assert_rejected(route: &Route, address: usize, expected: Error) {
    let all_stats = || MemoryPlacement::ALL.map(|placement| route.subject.stats(placement));
    let mut before = all_stats();
    // SAFETY: no block of this placement starts there.
    assert_eq!(unsafe { route.free_at(address, Layout::new::<u8>()) }, Err(expected));
    assert_eq!(route.subject.take_errors(), [expected.to_string()]);
    let position = MemoryPlacement::ALL.iter().position(|&p| p == route.placement).unwrap();
    before[position].rejected_frees += 1;
    assert_eq!(all_stats(), before);
}

fn each_bad_free_is_rejected_with_its_own_cause(target: Target) {
    let (subject, other_pool) = (target.subject(), target.subject());
    let routes = target.placements().iter().flat_map(|&placement| subject.routes(placement));
    for (route, size) in routes.flat_map(|route| [(route.clone(), KIB), (route, 100 * KIB)]) {
        let (block, actual) = (route.allocate(size), route.placement);
        let start = block.address;
        for address in [start + 1, start + 256, start + size - 1] {
            assert_rejected(&route, address, InteriorPointer { address, block: start });
        }
        let given = if actual == Cpu { CpuPinned } else { Cpu };
        let misplaced = Route { placement: given, ..route.clone() };
        assert_rejected(&misplaced, start, WrongPlacement { address: start, given, actual });

        let elsewhere = other_pool.route(actual, None);
        let theirs = elsewhere.allocate(size);
        for address in [theirs.address, (&raw const size).addr(), 1, usize::MAX] {
            assert_rejected(&route, address, ForeignPointer { address });
        }
        elsewhere.free(theirs);

        route.free(block);
        for again in subject.routes(actual).iter().chain([&route]) {
            assert_rejected(again, start, DoubleFree { address: start });
        }
    }
    subject.assert_clean();
}

/// Threads on one stream, on streams of their own, and on none.
fn eight_routes(first: Route) -> [Route; 8] {
    let (subject, placement) = (&first.subject, first.placement);
    std::array::from_fn(|thread| match thread % 3 {
        0 => first.clone(),
        1 => subject.on_new_stream(placement),
        _ => subject.route(placement, None),
    })
}

fn one_of_eight_frees_of_a_pointer_succeeds(target: Target) {
    let subject = target.subject();
    for &placement in target.placements() {
        let routes = eight_routes(subject.on_new_stream(placement));
        let blocks = (0..48).map(|round| routes[round % 3].allocate([KIB, 70 * KIB][round % 2]));
        let (blocks, barrier) = (blocks.collect::<Vec<_>>(), Barrier::new(routes.len()));
        let free_each = |route: &Route| -> Vec<_> {
            let frees = blocks.iter().map(|block| {
                barrier.wait();
                // SAFETY: nothing is allocated meanwhile, so no address is handed out again.
                unsafe { route.free_at(block.address, block.layout) }
            });
            frees.collect()
        };
        let outcomes = thread::scope(|scope| {
            routes
                .each_ref()
                .map(|route| scope.spawn(|| free_each(route)))
                .map(|t| t.join().unwrap())
        });
        for (round, block) in blocks.iter().enumerate() {
            let errors = outcomes.iter().filter_map(|outcome| outcome[round].err());
            assert!(errors.eq([DoubleFree { address: block.address }; 7]));
        }
        assert_eq!(subject.stats(placement).rejected_frees, 7 * blocks.len());
    }
    subject.log.clear();
    subject.assert_clean();
}

fn no_good_free_is_called_a_double_free(target: Target) {
    let subject = target.subject();
    for &placement in target.placements() {
        let routes = eight_routes(subject.on_new_stream(placement));
        let mailbox = Mutex::new(routes[0].allocate(KIB));
        let churn = |route: &Route| {
            for round in 0..5000 {
                let mut block = route.allocate(KIB);
                if round % 2 == 0 {
                    std::mem::swap(&mut block, &mut mailbox.lock().unwrap());
                }
                route.free(block);
            }
        };
        thread::scope(|scope| routes.iter().for_each(|route| _ = scope.spawn(|| churn(route))));
        routes[0].free(mailbox.into_inner().unwrap());
        let stats = subject.stats(placement);
        assert_eq!((stats.total_frees, stats.rejected_frees), (8 * 5000 + 1, 0));
    }
    subject.assert_clean();
}
