//! Routes that a system closes, and hardware that the test machines lack, on a fake driver.

use crate::fake_driver::{ask, call, with_driver};
use crate::support::subject::{Block, KIB, MIB, Subject};
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{Error, MemoryPool};

pub const MODERN: &[&str] = &["-DMODERN"];

/// In the order of `fake_modern.c`.
#[derive(Clone, Copy)]
enum Feature {
    HostMapping,
    DeviceMapping,
    Rdma,
    Registering,
    Peers,
}

/// Runs `body` while the features fail with `code`, and asserts that it met a refusal.
#[track_caller]
fn refusing(features: &[Feature], code: usize, body: impl FnOnce()) {
    let set = |code| features.iter().for_each(|&f| _ = call("fake_refuse", [f as usize, code]));
    let before = ask("fake_refusals");
    set(code);
    body();
    set(0);
    assert!(ask("fake_refusals") >= before + features.len());
}

fn about(function: &str, block: &Block) -> usize {
    call(function, [block.address, block.size()])
}

fn has_seam(block: &Block) -> bool {
    about("fake_spans_mappings", block) != 0
}

#[test]
fn pinned_memory_comes_by_an_older_route_where_a_newer_is_closed() {
    with_driver(MODERN, || {
        let closed = [Feature::HostMapping, Feature::Registering];
        for (code, routes) in [1, 2, 304, 800, 801].into_iter().flat_map(|c| [(c, 1), (c, 2)]) {
            refusing(&closed[..routes], code, || {
                let subject = Subject::new(MemoryPool::builder().limit(CpuPinned, 16 * MIB));
                let route = subject.on_new_stream(CpuPinned);
                route.free_all([100, 3 * MIB].map(|size| route.allocate(size).filled(7)));
                route.churn(1, 16 * MIB);
                subject.assert_clean();
            });
        }
    });
}

#[test]
fn a_pinned_reservation_is_had_where_registering_is_closed() {
    with_driver(MODERN, || {
        refusing(&[Feature::Registering], 801, || {
            let subject = Subject::new(MemoryPool::builder().reserve(CpuPinned, 4 * MIB));
            assert_eq!(subject.stats(CpuPinned).reserved_bytes, 4 * MIB);
            subject.assert_clean();
        });
    });
}

#[test]
fn a_pool_grows_past_a_full_numa_node_and_maps_again_once_it_has_room() {
    with_driver(MODERN, || {
        let subject = Subject::new(MemoryPool::builder());
        let route = subject.on_new_stream(CpuPinned);
        let mut blocks = vec![route.allocate(4 * MIB)];
        refusing(&[Feature::HostMapping], 2, || {
            assert!(!route.resize_in_place(&mut blocks[0], 8 * MIB));
            blocks.push(route.allocate(8 * MIB).filled(7));
        });
        assert_eq!(ask("fake_mapped_bytes"), 4 * MIB);
        blocks.push(route.allocate(8 * MIB));
        assert_eq!(ask("fake_mapped_bytes"), 12 * MIB);
        route.free_all(blocks);
        subject.assert_clean();
    });
}

#[test]
fn device_memory_is_allocated_where_mapping_is_closed_but_not_where_it_is_full() {
    with_driver(MODERN, || {
        let subject = Subject::new(MemoryPool::builder());
        let route = subject.on_new_stream(Gpu);
        refusing(&[Feature::DeviceMapping], 801, || route.churn(2, 3 * MIB));
        subject.assert_clean();
        refusing(&[Feature::DeviceMapping], 2, || {
            assert!(route.try_allocate(MIB, 1).unwrap_err().is_out_of_memory());
        });
    });
}

#[test]
fn blocks_without_a_stream_pass_over_the_seams_that_containers_left() {
    with_driver(MODERN, || {
        for size in [40 * KIB, 700 * KIB, 3 * MIB] {
            let subject = Subject::new(MemoryPool::builder().limit(CpuPinned, 64 * MIB));
            let [whole, any] = subject.routes(CpuPinned);
            let mut blocks = any.allocate_many(24 * MIB / size, size);
            assert!(blocks.iter().any(has_seam), "{size}");
            // The survivors keep some mappings from going back.
            let survivors: Vec<_> = blocks.extract_if(.., |b| b.address / size % 7 == 0).collect();
            any.free_all(blocks);
            any.stream().synchronize().unwrap();
            for _ in 0..2 {
                let blocks = whole.allocate_many(24 * MIB / size, size);
                assert!(!blocks.iter().any(has_seam), "{size}");
                whole.free_all(blocks);
            }
            any.free_all(survivors);
            subject.assert_clean();
        }
    });
}

#[test]
fn a_block_without_a_stream_can_have_the_whole_limit_after_containers_did() {
    with_driver(MODERN, || {
        let subject = Subject::new(MemoryPool::builder().limit(CpuPinned, 16 * MIB));
        let [whole, any] = subject.routes(CpuPinned);
        let block = any.allocate(16 * MIB);
        assert!(has_seam(&block));
        any.free(block);
        whole.churn(1, 16 * MIB);
        assert_eq!(ask("fake_mapped_bytes"), 0);
        subject.assert_clean();
    });
}

#[test]
fn a_seamless_pool_maps_no_pinned_memory() {
    with_driver(MODERN, || {
        let subject = Subject::new(MemoryPool::builder().seamless_pinned(true));
        subject.on_new_stream(CpuPinned).churn(1, 20 * MIB);
        assert_eq!(ask("fake_mapped_bytes"), 0);
        subject.assert_clean();
    });
}

#[test]
fn device_memory_is_rdma_capable_unless_the_driver_refuses_that() {
    with_driver(MODERN, || {
        let route = Subject::new(MemoryPool::builder()).on_new_stream(Gpu);
        let capable = route.allocate(2 * MIB);
        assert_eq!(about("fake_is_rdma_capable", &capable), 1);
        refusing(&[Feature::Rdma], 101, || {
            let plain = route.allocate(2 * MIB);
            assert_eq!(about("fake_is_rdma_capable", &plain), 0);
            route.free(plain);
        });
        route.free(capable);
        route.subject.assert_clean();
    });
}

#[test]
fn a_peer_gets_the_memory_of_before_and_after_its_grant() {
    with_driver(MODERN, || {
        // The second pool finds the peer's context enabled already.
        for _ in 0..2 {
            let subject = Subject::new(MemoryPool::builder());
            let routes = [Gpu, CpuPinned].map(|placement| subject.on_new_stream(placement));
            let devices = |block: &Block| {
                let ends = [block.address, block.range().end - 1];
                ends.map(|address| call("fake_devices_with_access", [address, 0]))
            };
            routes[0].churn(1, KIB);
            subject.trim().unwrap();
            let before = routes.each_ref().map(|route| route.allocate(20 * MIB));
            subject.grant_peer_access(0).unwrap();
            assert_eq!(before.each_ref().map(devices), [[0b01; 2]; 2]);
            subject.grant_peer_access(1).unwrap();
            subject.grant_peer_access(1).unwrap();
            assert_eq!(ask("fake_enabled_peers"), 0b10, "for separate allocations");
            assert_eq!(ask("fake_current_context"), 0);
            for (route, before) in routes.iter().zip(before) {
                let blocks = [before, route.allocate(20 * MIB)];
                assert_eq!(blocks.each_ref().map(devices), [[0b11; 2]; 2]);
                route.free_all(blocks);
            }
            subject.assert_clean();
        }
    });
}

#[test]
fn a_peer_that_is_absent_or_out_of_reach_is_an_error() {
    with_driver(MODERN, || {
        let pool = MemoryPool::new().unwrap();
        assert!(matches!(pool.grant_peer_access(2), Err(Error::NoDevice { device: 2, .. })));
        refusing(&[Feature::Peers], 1, || {
            assert_eq!(pool.grant_peer_access(1), Err(Error::NoPeerAccess { device: 0, peer: 1 }));
        });
        let host = MemoryPool::builder().host_only().build().unwrap();
        assert!(matches!(host.grant_peer_access(0), Err(Error::NoDevice { .. })));
    });
}

#[test]
fn of_other_contexts_only_the_green_ones_on_the_pools_device_are_taken() {
    const GREEN_ON_0: usize = 1100;
    const GREEN_ON_1: usize = 1101;
    const CREATED_ON_0: usize = 200;
    with_driver(MODERN, || {
        let subject = Subject::new(MemoryPool::builder());
        let adopt = |context| {
            let raw = std::ptr::with_exposed_provenance_mut(call("fake_stream_in", [context, 0]));
            // SAFETY: the stream is never destroyed.
            unsafe { subject.stream_from_raw(raw) }
        };
        subject.route(Gpu, Some(&adopt(GREEN_ON_0).unwrap())).churn(2, MIB);
        for context in [GREEN_ON_1, CREATED_ON_0] {
            assert!(matches!(adopt(context), Err(Error::BadStream { .. })));
        }
        assert_eq!(ask("fake_current_context"), 0);
        subject.assert_clean();
    });
}
