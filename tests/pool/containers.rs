//! The adaptor as an `Allocator`, under containers and called directly.

use crate::support::subject::{KIB, MIB, Subject, is_all};
use crate::support::target::Target;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::RefCell;
use std::ptr::NonNull;
use streamalloc::MemoryPlacement::{CpuPinned, Managed};
use streamalloc::allocator_api2::{alloc::Allocator, boxed::Box, vec::Vec};
use streamalloc::hashbrown::HashMap;
use streamalloc::sim::Simulator;
use streamalloc::{Error, ErrorCode, HostWritable, MemoryPool, MemoryStats, Result, Stream};
use streamalloc::{StreamAllocatorAdaptor, StreamOrderedAllocator};

on_every_back_end!(
    a_vec_and_a_map_keep_their_contents,
    zeroed_blocks_are_zero_even_when_reused,
    resizing_keeps_bytes_across_sizes_and_alignments,
    resizing_is_in_place_where_there_is_room,
    a_failed_grow_leaves_the_block_intact,
    empty_containers_leak_and_record_nothing,
    adaptors_are_equal_by_allocator_alone,
    a_container_keeps_its_pool_and_stream_alive,
);

const LIMIT: usize = 16 * MIB;

/// Runs `case` on a fresh pool for each placement, and checks that it leaves nothing behind.
fn with_each_adaptor(target: Target, case: impl Fn(&dyn Allocator, &dyn Fn() -> MemoryStats)) {
    for placement in target.host_placements() {
        let subject = Subject::new(target.builder().limit(placement, LIMIT));
        case(&*subject.adaptor(placement, &subject.stream()), &|| subject.stats(placement));
        assert_eq!(subject.take_errors().len(), subject.stats(placement).failed_allocations);
        subject.assert_clean();
    }
}

fn bytes<'a>(block: NonNull<[u8]>) -> &'a mut [u8] {
    // SAFETY: every caller passes a live block, and is done with the slice before resizing it.
    unsafe { &mut *block.as_ptr() }
}

fn a_vec_and_a_map_keep_their_contents(target: Target) {
    with_each_adaptor(target, |adaptor, stats| {
        let (mut values, mut index) = (Vec::new_in(adaptor), HashMap::new_in(adaptor));
        for value in 0..30_000_u64 {
            values.push(value);
            index.insert(value, !value);
        }
        index.retain(|key, _| key % 7 == 0);
        index.shrink_to_fit();
        assert!(values.iter().copied().eq(0..30_000));
        assert!((0..30_000).step_by(7).all(|key| index[&key] == !key));
        assert_eq!(stats().live_blocks, 2);
    });
}

fn zeroed_blocks_are_zero_even_when_reused(target: Target) {
    with_each_adaptor(target, |adaptor, stats| {
        // Twice the limit in all, so dirty memory must come round again.
        for size in [100, 5000, 100 * KIB, MIB].repeat(16) {
            let [old, new] = [size, 2 * size].map(|size| Layout::array::<u8>(size).unwrap());
            let block = adaptor.allocate_zeroed(old).unwrap();
            assert!(is_all(bytes(block), 0));
            bytes(block).fill(0xFF);
            // SAFETY: the block is live, with that layout.
            let block = unsafe { adaptor.grow_zeroed(block.cast(), old, new) }.unwrap();
            let (kept, added) = bytes(block).split_at_mut(size);
            assert!(is_all(kept, 0xFF) && is_all(added, 0));
            added.fill(0xFF);
            // SAFETY: as above.
            unsafe { adaptor.deallocate(block.cast(), new) };
        }
        assert!(stats().total_allocated_bytes > 2 * LIMIT);
    });
}

fn resizing_keeps_bytes_across_sizes_and_alignments(target: Target) {
    let sizes = [0, 1, 256, 3000, 64 * KIB, 64 * KIB + 1, 200_000];
    let layouts = sizes.map(|size| [1, 8192].map(|align| Layout::from_size_align(size, align)));
    let layouts = || layouts.iter().flatten().flatten().copied();
    let pattern: Vec<u8> = (0..200_000).map(|offset| (offset % 251) as u8).collect();
    with_each_adaptor(target, |adaptor, stats| {
        for (old, new) in layouts().flat_map(|old| layouts().map(move |new| (old, new))) {
            let block = adaptor.allocate(old).unwrap();
            bytes(block)[..old.size()].copy_from_slice(&pattern[..old.size()]);
            // SAFETY: the block is live, with the layout `old`.
            let resized = unsafe {
                match new.size() >= old.size() {
                    true => adaptor.grow(block.cast(), old, new),
                    false => adaptor.shrink(block.cast(), old, new),
                }
            };
            let (block, kept) = (resized.unwrap(), old.size().min(new.size()));
            assert!(block.len() >= new.size() && block.addr().get() % new.align() == 0);
            assert!(bytes(block)[..kept] == pattern[..kept], "{old:?} to {new:?}");
            assert_eq!(stats().live_blocks, usize::from(new.size() > 0));
            // SAFETY: the block is live, with the layout `new`.
            unsafe { adaptor.deallocate(block.cast(), new) };
        }
    });
}

fn resizing_is_in_place_where_there_is_room(target: Target) {
    with_each_adaptor(target, |adaptor, stats| {
        let mut large = Vec::<u8, _>::with_capacity_in(256 * KIB, adaptor);
        let start = large.as_ptr();
        large.reserve_exact(MIB);
        assert_eq!((large.as_ptr(), stats().live_bytes), (start, MIB));
        large.shrink_to(128 * KIB);
        assert_eq!((large.as_ptr(), stats().live_bytes), (start, 128 * KIB));

        let mut small = Vec::<u8, _>::with_capacity_in(10, adaptor);
        let start = small.as_ptr();
        small.reserve_exact(16);
        assert_eq!(small.as_ptr(), start);
    });
}

fn a_failed_grow_leaves_the_block_intact(target: Target) {
    with_each_adaptor(target, |adaptor, stats| {
        for size in [100, MIB] {
            let mut values = Vec::with_capacity_in(size, adaptor);
            values.resize(size, 7_u8);
            let before = (values.as_ptr(), values.capacity(), stats().live_bytes);
            for more in [LIMIT, isize::MAX as usize - size, usize::MAX] {
                assert!(values.try_reserve_exact(more).is_err());
            }
            assert_eq!((values.as_ptr(), values.capacity(), stats().live_bytes), before);
            assert!(is_all(&values, 7));
        }
    });
}

fn empty_containers_leak_and_record_nothing(target: Target) {
    with_each_adaptor(target, |adaptor, stats| {
        drop(Box::new_in((), adaptor));
        drop(Vec::<u64, _>::new_in(adaptor).into_boxed_slice());
        drop(HashMap::<u8, u8, _, _>::new_in(adaptor));
        let mut units = Vec::new_in(adaptor);
        units.resize(1000, ());
        units.shrink_to_fit();
        assert_eq!(stats().total_allocations, 0);

        for capacity in [1, MIB] {
            let mut emptied = Vec::<u8, _>::with_capacity_in(capacity, adaptor);
            emptied.shrink_to_fit();
            assert_eq!(stats().live_blocks, 0);
            emptied.push(1);
            assert_eq!(stats().live_blocks, 1);
        }
        assert_eq!((stats().rejected_frees, stats().failed_allocations), (0, 0));
    });
}

fn adaptors_are_equal_by_allocator_alone(target: Target) {
    let (subject, other) = (target.subject(), target.subject());
    let (a, b) = (subject.stream(), subject.stream());
    let on_a = StreamAllocatorAdaptor::new(subject.pinned(), a.clone());
    let on_b = on_a.with_stream(b.clone()).tagged("b").unwrap();
    assert_eq!((on_a.stream(), on_b.stream()), (&a, &b));
    assert_eq!(on_b.underlying_allocator(), &subject.pinned());
    assert_eq!(on_a, on_b);
    assert_ne!(on_a, StreamAllocatorAdaptor::new(other.pinned(), a));

    let block = Box::into_raw(Box::new_in([7_u8; 300], &on_a));
    // SAFETY: the box came from an equal adaptor.
    assert_eq!(*unsafe { Box::from_raw_in(block, &on_b) }, [7; 300]);
    subject.assert_clean();
}

fn a_container_keeps_its_pool_and_stream_alive(target: Target) {
    let Subject { pool, log } = target.subject();
    let adaptor = StreamAllocatorAdaptor::new(pool.pinned(), pool.create_stream().unwrap());
    let mut values = Vec::new_in(adaptor);
    values.push(0_u32);
    drop(pool);
    values.extend(1..100_000);
    values.allocator().stream().synchronize().unwrap();
    assert!(values.into_iter().eq(0..100_000));
    assert!(log.is_empty());
}

#[test]
fn a_managed_vec_is_refused_without_concurrent_managed_access() {
    let simulator = Simulator::new().without_concurrent_managed_access();
    // A reservation and a warm pool must not open a fast path round the refusal.
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator).reserve(Managed, MIB));
    subject.route(Managed, None).churn(2000, 64);
    let adaptor = subject.adaptor(Managed, &subject.stream());
    assert!(Vec::<u8, _>::new_in(&*adaptor).try_reserve(64).is_err());
    assert_eq!(subject.take_errors(), [Error::NoConcurrentManagedAccess.to_string()]);
    assert_eq!(subject.stats(Managed).failed_allocations, 1);
    subject.assert_clean();
}

/// An application's own allocator: it waits for the stream on each free, and lists its calls.
#[derive(Default)]
struct Synchronous(RefCell<std::vec::Vec<(&'static str, usize, Stream)>>);

// SAFETY: blocks come from the system allocator, and go back only once their stream is idle.
unsafe impl StreamOrderedAllocator for Synchronous {
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<NonNull<u8>> {
        self.0.borrow_mut().push(("allocate", layout.size(), stream.clone()));
        if layout.align() > 64 {
            return Err(Error::Custom { reason: "too aligned", out_of_memory: false });
        }
        // SAFETY: the adaptor never asks for 0 bytes.
        let block = (layout.size() <= MIB).then(|| unsafe { System.alloc(layout) });
        block.and_then(NonNull::new).ok_or(Error::Custom { reason: "no room", out_of_memory: true })
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout, stream: &Stream) -> Result<()> {
        self.0.borrow_mut().push(("free", layout.size(), stream.clone()));
        // SAFETY: the block came from `allocate` with this layout.
        stream.synchronize().map(|()| unsafe { System.dealloc(block.as_ptr(), layout) })
    }
}

// SAFETY: it is ordinary heap memory.
unsafe impl HostWritable for Synchronous {}

#[test]
fn a_users_own_allocator_works_under_the_adaptor() {
    let stream = Target(None).subject().stream();
    let adaptor = StreamAllocatorAdaptor::new(Synchronous::default(), stream.clone());
    let mut values = Vec::with_capacity_in(3, &adaptor);
    values.extend([1_u8, 2, 3]);
    values.reserve_exact(7);
    assert_eq!(values[..], [1, 2, 3]);
    values.clear();
    values.shrink_to_fit();
    drop((values, Box::new_in((), &adaptor)));
    let expected = [("allocate", 3), ("allocate", 10), ("free", 3), ("free", 10)];
    let expected = expected.map(|(call, size)| (call, size, stream.clone()));
    assert_eq!(*adaptor.underlying_allocator().0.borrow(), expected);
}

#[test]
fn a_users_own_allocator_gives_errors_of_its_own() {
    let adaptor =
        StreamAllocatorAdaptor::new(Synchronous::default(), Target(None).subject().stream());
    let refusal = |size, align| {
        let error =
            adaptor.allocate_block(Layout::from_size_align(size, align).unwrap()).unwrap_err();
        (error.to_string(), error.is_out_of_memory(), error.code())
    };
    assert_eq!(refusal(2 * MIB, 1), ("no room".into(), true, ErrorCode::FailedAllocation));
    assert_eq!(refusal(1, 128), ("too aligned".into(), false, ErrorCode::UnspecifiedError));
}

#[test]
fn warm_containers_make_no_driver_call_per_allocation() {
    let simulator = Simulator::new();
    let subject = Subject::new(MemoryPool::builder().simulator(&simulator));
    // It has had work, so its frees are fenced, but nobody else could begin a capture on it.
    let stream = subject.create_stream().unwrap();
    stream.wait_for(&subject.stream()).unwrap();
    let adaptor = subject.adaptor(CpuPinned, &stream);
    let churn = || (0..50_000).for_each(|_| drop(Box::new_in([0_u8; 512], &*adaptor)));
    churn();
    let (calls, grown) = (simulator.total_calls(), subject.stats(CpuPinned).reserved_bytes);
    churn();
    assert!(simulator.total_calls() - calls < 50_000 / 50);
    assert_eq!(subject.stats(CpuPinned).reserved_bytes, grown);
}
