//! std's own containers, and those of allocator-api2 0.4, in pinned memory.

use std::{alloc::Layout, ptr::NonNull};
use streamalloc::{BoundPool, MemoryPlacement::CpuPinned, MemoryPool, PinnedVec};
use streamalloc::{HostWritable, Result, Stream, StreamAllocatorAdaptor, StreamOrderedAllocator};

fn bound() -> (MemoryPool, BoundPool) {
    let pool = MemoryPool::new().unwrap();
    let gpu = pool.bind(&pool.create_stream().unwrap());
    (pool, gpu)
}

#[test]
fn stds_vec_and_box_become_pinned_vectors_without_a_copy() {
    let (pool, gpu) = bound();
    let (mut values, flag) = (Vec::new_in(gpu.pinned()), Box::new_in(7_u8, gpu.pinned()));
    (0..100_000_u32).for_each(|value| values.push(value));
    let (boxed, start) = (values.clone().into_boxed_slice(), values.as_ptr());
    let boxed_start = boxed.as_ptr();
    let (values, boxed) = (PinnedVec::from(values), PinnedVec::from(boxed));
    assert_eq!((values.as_ptr(), boxed.as_ptr(), *flag), (start, boxed_start, 7));
    assert!(values.iter().copied().eq(0..100_000) && values == boxed);
    assert_eq!(pool.stats(CpuPinned).live_blocks, 3);
    drop((values, boxed, flag));
    assert_eq!(pool.stats(CpuPinned).live_blocks, 0);
}

#[test]
#[cfg(feature = "allocator-api2-04")]
fn a_vec_of_the_newer_trait_grows_shrinks_and_frees() {
    let (pool, gpu) = bound();
    let mut values = allocator_api2_04::vec::Vec::new_in(gpu.pinned());
    values.extend(0..100_000_u32);
    values.truncate(3);
    values.shrink_to_fit();
    assert_eq!((&values[..], pool.stats(CpuPinned).live_bytes), (&[0, 1, 2][..], 16));
    drop(values);
    assert_eq!(pool.stats(CpuPinned).live_blocks, 0);
}

struct PanickingAllocator;

// SAFETY: it never returns a block.
unsafe impl StreamOrderedAllocator for PanickingAllocator {
    fn allocate(&self, _: Layout, _: &Stream) -> Result<NonNull<u8>> {
        panic!("injected panic in `allocate`")
    }

    unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout, _: &Stream) -> Result<()> {
        Ok(())
    }
}

// SAFETY: it never returns a block.
unsafe impl HostWritable for PanickingAllocator {}

#[test]
#[cfg(unix)]
fn allocator_panic_under_std_trait_aborts() {
    use std::{env, os::unix::process::ExitStatusExt, process::Command};

    const CHILD_VARIABLE: &str = "STREAMALLOC_TEST_ALLOCATOR_PANIC";
    if env::var_os(CHILD_VARIABLE).is_some() {
        let stream = MemoryPool::new().unwrap().create_stream().unwrap();
        drop(Box::new_in(0_u8, StreamAllocatorAdaptor::new(PanickingAllocator, stream)));
        return;
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "allocator_panic_under_std_trait_aborts", "--no-capture"])
        .env(CHILD_VARIABLE, "1")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("injected panic"), "{output:?}");
    assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{output:?}");
}
