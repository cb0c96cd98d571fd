//! What `SafeMemAllocator` and `StreamOrderedAllocator` promise, for every placement.

use crate::support::subject::{Block, KIB, MIB, Subject, overlap};
use crate::support::target::Target;
use std::alloc::Layout;
use std::ptr::null_mut;
use streamalloc::MemoryPlacement::{self, Cpu, CpuPinned, Gpu, Managed};
use streamalloc::MemoryUsage::{self, Generic};
use streamalloc::sim::Simulator;
use streamalloc::{Backend, Error, ErrorCode, MemoryPool, SafeMemAllocator};
use streamalloc::{Severity, StreamOrderedAllocator};

on_every_back_end!(
    blocks_are_aligned_disjoint_and_keep_their_bytes,
    size_zero_and_null_record_nothing,
    alignment_zero_means_any,
    impossible_requests_are_typed_and_recorded,
    a_block_may_be_freed_through_any_interface,
    the_default_stream_allocates_and_frees,
);

fn blocks_are_aligned_disjoint_and_keep_their_bytes(target: Target) {
    let sizes = [1, 255, 256, 257, 4097, 64 * KIB, 64 * KIB + 1, 300_000].map(|size| (size, 1));
    let aligned = (0..=22).map(|power| (1000, 1 << power));
    let requests: Vec<_> = aligned.chain(sizes).chain([(2 * MIB + 1, 4096)]).collect();
    let subject = target.subject();
    for route in target.placements().iter().flat_map(|&placement| subject.routes(placement)) {
        let mut blocks = Vec::<Block>::new();
        for &(size, align) in &requests {
            let block = route.try_allocate(size, align).unwrap();
            assert_eq!(block.address % align.max(256), 0, "{block:?}");
            assert!(!blocks.iter().any(|other| overlap(&other.range(), &block.range())));
            blocks.push(block);
        }
        if target.can_touch(route.placement) {
            blocks.iter_mut().zip(1..).for_each(|(block, byte)| block.bytes().fill(byte));
            assert!(blocks.iter_mut().zip(1..).all(|(block, byte)| block.holds(byte)));
        }
        assert_eq!(route.stats().live_blocks, requests.len());
        route.free_all(blocks);
    }
    subject.assert_clean();
}

fn size_zero_and_null_record_nothing(target: Target) {
    let subject = target.subject();
    for &placement in target.placements() {
        let [streamless, ordered] = subject.routes(placement);
        assert_eq!(streamless.try_allocate(0, 1).unwrap_err(), Error::ZeroSize);
        // SAFETY: null is no block.
        assert_eq!(unsafe { subject.deallocate(null_mut(), placement, &*subject.log) }, Ok(()));
        let empty = ordered.try_allocate(0, 4096).unwrap();
        assert_eq!(empty.address % 4096, 0);
        ordered.free(empty);
        let stats = ordered.stats();
        assert_eq!((stats.total_allocations, stats.failed_allocations), (0, 0));
        assert_eq!((stats.rejected_frees, stats.reserved_bytes), (0, 0));
    }
    subject.assert_clean();
}

fn alignment_zero_means_any(target: Target) {
    let subject = target.subject();
    let allocator: &dyn SafeMemAllocator = &subject.pool;
    for &placement in target.placements() {
        // The first takes the slow path, and the rest the fast one.
        for usage in MemoryUsage::ALL {
            let block = allocator.allocate(100, 0, placement, usage, &*subject.log).unwrap();
            assert_eq!(subject.stats(placement).live_bytes_for(usage), 256);
            // SAFETY: the block is ours.
            unsafe { allocator.deallocate(block.as_ptr(), placement, &*subject.log) }.unwrap();
        }
    }
    subject.assert_clean();
}

fn impossible_requests_are_typed_and_recorded(target: Target) {
    const LARGEST: usize = isize::MAX as usize;
    let subject = target.subject();
    for &placement in target.placements() {
        let [streamless, ordered] = subject.routes(placement);
        // Warm, so that the fast paths see these requests too.
        streamless.churn(1, 64);
        ordered.churn(1, 64);
        let refuse = |size, alignment, code| {
            let refused = subject.allocate(size, alignment, placement, Generic, &*subject.log);
            assert_eq!(subject.log.get(0).unwrap().code(), code);
            assert_eq!(subject.take_errors(), [refused.unwrap_err().to_string()]);
            refused.unwrap_err()
        };
        for alignment in [3, 24, 257, usize::MAX] {
            let error = refuse(64, alignment, ErrorCode::InvalidArgument);
            assert_eq!(error, Error::BadAlignment { alignment });
        }
        for (size, alignment) in [(usize::MAX, 0), (LARGEST + 1, 1), (LARGEST, 256), (1, 1 << 63)] {
            let error = refuse(size, alignment, ErrorCode::InvalidArgument);
            assert_eq!(error, Error::TooLarge { size, alignment });
        }
        for (size, alignment) in [(LARGEST, 1), (1 << 60, 256), (1, 1 << 62)] {
            let error = refuse(size, alignment, ErrorCode::FailedAllocation);
            assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == size));
            assert!(ordered.try_allocate(size, alignment).unwrap_err().is_out_of_memory());
            assert_eq!(subject.take_errors().len(), 1);
        }
        assert_eq!(ordered.stats().failed_allocations, 14);
    }
    subject.assert_clean();
}

fn a_block_may_be_freed_through_any_interface(target: Target) {
    let subject = target.subject();
    for &placement in target.placements() {
        let routes = [subject.routes(placement), subject.routes(placement)].concat();
        for (from, to) in routes.iter().flat_map(|from| routes.iter().map(move |to| (from, to))) {
            to.free_all([from.allocate(100), from.allocate(100 * KIB)]);
            assert_eq!(to.stats().live_bytes, 0);
        }
    }
    subject.assert_clean();
}

fn the_default_stream_allocates_and_frees(target: Target) {
    let subject = target.subject();
    let stream = subject.default_stream().unwrap();
    for &placement in target.placements() {
        let route = subject.route(placement, Some(&stream));
        route.churn(2000, KIB);
        assert_eq!(route.stats().total_frees, 2000);
    }
    stream.synchronize().unwrap();
    subject.assert_clean();
}

#[test]
fn the_host_back_end_refuses_to_imitate_a_gpu() {
    let subject = Target(None).subject();
    assert_eq!(subject.backend(), Backend::Host);
    for placement in [Gpu, Managed] {
        let unsupported = Error::Unsupported { placement, backend: Backend::Host };
        for route in subject.routes(placement) {
            assert_eq!(route.try_allocate(1, 1).unwrap_err(), unsupported);
            assert_eq!(subject.take_errors(), [unsupported.to_string()]);
        }
        let reserving = MemoryPool::builder().host_only().reserve(placement, MIB);
        assert_eq!(reserving.build().unwrap_err(), unsupported);
    }
}

#[test]
fn a_stream_of_another_device_is_refused() {
    let [ours, theirs] =
        [(); 2].map(|()| Subject::new(MemoryPool::builder().simulator(&Simulator::new())));
    let (stream, foreign) = (ours.stream(), theirs.stream());
    let refused = ours.pinned().allocate(Layout::new::<u64>(), &foreign);
    assert!(matches!(refused, Err(Error::BadStream { .. })));
    assert!(matches!(stream.wait_for(&foreign), Err(Error::BadStream { .. })));
}

#[test]
fn numeric_values_are_tensorrts() {
    assert_eq!([Managed, Gpu, Cpu, CpuPinned].map(|placement| placement as u32), [1, 2, 4, 0x80]);
    assert_eq!(MemoryUsage::ALL.map(|usage| usage as u32), [0, 3, 5, 6]);
    assert_eq!((0..256).filter_map(MemoryPlacement::from_value).count(), 4);
    assert!((0..256).filter_map(MemoryUsage::from_value).eq(MemoryUsage::ALL));
    assert_eq!((Severity::Error as u32, Severity::Debug as u32), (1, 5));
    assert_eq!((ErrorCode::FailedAllocation as i32, ErrorCode::UnsupportedState as i32), (5, 10));
}
