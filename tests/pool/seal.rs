//! Start-up-only allocation. The `process` tests show that a sealed pool leaves the heap alone.

use crate::support::subject::{KIB, MIB, Subject};
use crate::support::target::Target;
use streamalloc::{Error, MemoryPlacement, Seal};

on_every_back_end!(
    a_growth_seal_serves_the_reservation_and_no_more,
    an_allocation_seal_serves_nothing_but_takes_frees,
    a_sealed_pool_tracks_its_reserved_blocks_and_says_when_they_run_out,
    each_stream_has_its_reserved_blocks_of_any_size,
);

fn reserved(target: Target, placement: MemoryPlacement) -> Subject {
    Subject::new(target.builder().reserve(placement, 4 * MIB).reserve_blocks(1000))
}

fn is_sealed<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Sealed { .. }))
}

fn a_growth_seal_serves_the_reservation_and_no_more(target: Target) {
    for &placement in target.placements() {
        let subject = reserved(target, placement);
        let routes = subject.routes(placement);
        subject.seal(Seal::Growth).unwrap();
        let before = subject.stats(placement);
        for route in &routes {
            route.churn(3000, 4 * KIB);
            route.churn(3, 4 * MIB);
            assert!(is_sealed(route.try_allocate(4 * MIB + 1, 1)));
        }
        assert!(is_sealed(subject.trim()));
        let after = subject.stats(placement);
        assert_eq!((after.reserved_bytes, after.peak_reserved_bytes), (4 * MIB, 4 * MIB));
        assert_eq!(after.driver_allocations, before.driver_allocations);
        assert_eq!(after.metadata_allocations, before.metadata_allocations);
    }
}

fn an_allocation_seal_serves_nothing_but_takes_frees(target: Target) {
    for &placement in target.placements() {
        let subject = reserved(target, placement);
        let routes = subject.routes(placement);
        // Warm caches must not serve either.
        routes.iter().for_each(|route| route.churn(600, 256));
        let mut blocks = routes.each_ref().map(|route| route.allocate(128 * KIB));
        subject.seal(Seal::Allocation).unwrap();
        // A weaker seal does not loosen it.
        subject.seal(Seal::Growth).unwrap();
        assert!(!routes[1].resize_in_place(&mut blocks[1], 129 * KIB));
        for (route, block) in routes.iter().zip(blocks) {
            route.free(block);
            assert!(is_sealed(route.try_allocate(256, 1)));
        }
        assert!(is_sealed(subject.on_new_stream(placement).try_allocate(256, 1)));
        let stats = subject.stats(placement);
        assert_eq!((stats.total_allocations, stats.total_frees), (1202, 1202));
        assert_eq!((stats.failed_allocations, subject.take_errors().len()), (3, 3));
    }
}

fn a_sealed_pool_tracks_its_reserved_blocks_and_says_when_they_run_out(target: Target) {
    for &placement in target.placements() {
        let subject = reserved(target, placement);
        let routes = subject.routes(placement);
        subject.seal(Seal::Growth).unwrap();
        for route in routes.iter().cycle().take(4) {
            let blocks: Vec<_> = std::iter::from_fn(|| route.try_allocate(256, 1).ok()).collect();
            assert!(blocks.len() >= 1000, "only {} blocks", blocks.len());
            assert!(subject.take_errors()[0].contains("reserve_blocks"));
            route.free_all(blocks);
            // Pending and cached blocks give up their bookkeeping when it is needed.
            route.churn(1, 4 * MIB);
        }
        subject.check_invariants();
    }
}

fn each_stream_has_its_reserved_blocks_of_any_size(target: Target) {
    let placement = MemoryPlacement::Cpu;
    let subject = Subject::new(target.builder().reserve(placement, 128 * MIB).reserve_blocks(100));
    let routes = [(); 8].map(|()| subject.on_new_stream(placement));
    subject.seal(Seal::Growth).unwrap();
    let blocks = routes.each_ref().map(|route| route.allocate_many(100, 128 * KIB));
    assert_eq!(subject.stats(placement).live_blocks, 800);
    routes.iter().zip(blocks).for_each(|(route, blocks)| route.free_all(blocks));
}
