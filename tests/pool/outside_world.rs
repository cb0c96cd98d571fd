//! What other libraries and the driver may do with a pool's blocks and streams.

use crate::support::Rig;
use crate::support::subject::{KIB, MIB, Subject, overlap};
use cudarc::driver::sys;
use std::ptr::{from_mut, null_mut};
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::sim::Simulator;
use streamalloc::{DriverError, Error, MemoryPool};

#[test]
fn only_the_errors_that_end_a_context_close_the_pool() {
    let permanent =
        [214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
    for code in permanent.into_iter().chain([1, 701, 720, 801, 811, 999]) {
        let simulator = Simulator::new();
        let route = Subject::new(MemoryPool::builder().simulator(&simulator)).on_new_stream(Gpu);
        let failure = simulator.fail_next("map", code);
        let error = route.try_allocate(MIB, 1).unwrap_err();
        assert!(failure.happened());
        assert_eq!(error, Error::Driver(DriverError { call: "map", code }));
        let again = route.try_allocate(MIB, 1).map(|block| route.free(block));
        assert_eq!(again.err(), permanent.contains(&code).then_some(error));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_memset_takes_any_pinned_block_that_has_no_stream() {
    let rig = Rig::gpu();
    for size in [40 * KIB, 700 * KIB, 40 * MIB] {
        let subject = Subject::new(rig.builder());
        let [whole, any] = subject.routes(CpuPinned);
        // Containers have left mappings, both idle and in use.
        let survivor = any.allocate(3 * MIB);
        any.free_all([any.allocate(48 * MIB), any.allocate(900 * KIB)]);
        any.stream().synchronize().unwrap();
        let mut blocks = whole.allocate_many((8 * MIB).div_ceil(size), size);
        for block in &mut blocks {
            // SAFETY: the block is ours, and is left alone until the context is idle.
            unsafe {
                sys::cuMemsetD8_v2(block.address as u64, 7, size).result().unwrap();
                sys::cuCtxSynchronize().result().unwrap();
            }
            assert!(block.holds(7));
        }
        whole.free_all(blocks);
        any.free(survivor);
        subject.assert_clean();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_device_block_is_as_rdma_capable_as_the_drivers_own() {
    let rig = Rig::gpu();
    let is_capable = |address| {
        let which = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
        let mut value = 0_u64;
        // SAFETY: `value` has room.
        let asked =
            unsafe { sys::cuPointerGetAttribute(from_mut(&mut value).cast(), which, address) };
        asked.result().map(|()| value != 0).unwrap()
    };
    let (route, mut own) = (Subject::new(rig.builder()).on_new_stream(Gpu), 0);
    // SAFETY: the call only writes through the pointer.
    unsafe { sys::cuMemAlloc_v2(&mut own, MIB) }.result().unwrap();
    for block in [KIB, 40 * MIB].map(|size| route.allocate(size)) {
        assert_eq!(is_capable(block.address as u64), is_capable(own));
        route.free(block);
    }
    // SAFETY: nothing uses it.
    unsafe { sys::cuMemFree_v2(own) }.result().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_grant_to_the_pools_own_gpu_does_nothing_and_one_to_no_gpu_fails() {
    let pool = Rig::gpu().pool();
    assert_eq!(pool.grant_peer_access(0), Ok(()));
    assert!(matches!(pool.grant_peer_access(999), Err(Error::NoDevice { device: 999, .. })));
}

#[test]
#[ignore = "needs a GPU"]
fn frees_wait_for_the_work_on_a_green_contexts_stream() {
    let rig = Rig::gpu();
    let (mut description, mut green, mut raw) = (null_mut(), null_mut(), null_mut());
    // SAFETY: each call only writes through its pointer, and a resource is plain data.
    unsafe {
        let (mut all, kind) = (std::mem::zeroed(), sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM);
        sys::cuDeviceGetDevResource(0, &mut all, kind).result().unwrap();
        sys::cuDevResourceGenerateDesc(&mut description, &mut all, 1).result().unwrap();
        sys::cuGreenCtxCreate(&mut green, description, 0, 1).result().unwrap();
        sys::cuGreenCtxStreamCreate(&mut raw, green, 1, 0).result().unwrap();
    }
    let subject = Subject::new(rig.builder());
    // SAFETY: the stream is destroyed last.
    let stream = unsafe { subject.stream_from_raw(raw.cast()) }.unwrap();
    for (placement, on) in [(Gpu, Some(&stream)), (CpuPinned, Some(&stream)), (Gpu, None)] {
        let (route, other) = (subject.route(placement, on), subject.on_new_stream(placement));
        let (block, stall) = (route.allocate(8 * MIB), rig.stall(&stream));
        let freed = route.free(block);
        stream.flush().unwrap();
        assert!(!overlap(&freed, &other.free(other.allocate(8 * MIB))));
        drop(stall);
        subject.assert_clean();
    }
    drop(stream);
    // SAFETY: nothing uses either any more.
    unsafe {
        sys::cuStreamDestroy_v2(raw).result().unwrap();
        sys::cuGreenCtxDestroy(green).result().unwrap();
    }
}
