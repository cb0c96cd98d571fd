//! `mem::swap` on the `CudaSlice` inside a `PoolSlice`.

use crate::cudarc_setup::Setup;
use crate::lane::*;
use cudarc::driver::CudaSlice;
use std::mem::swap;
use streamalloc::MemoryPlacement::Gpu;

fn assert_freed_without_error(Setup { streams, pool, .. }: &Setup) {
    assert_eq!(streams[0].context().check_err(), Ok(()));
    assert_eq!(pool.stats(Gpu).live_blocks, 0);
    assert_all_comes_back(pool);
}

#[test]
#[ignore = "needs a GPU"]
fn swapped_pool_slices_are_both_freed_in_either_order() {
    let setup @ Setup { streams: [stream, _], pool, .. } = &Setup::new();
    let allocator = pool.cudarc_allocator(stream).unwrap();
    for is_first_dropped_first in [true, false] {
        let [mut first, mut second] =
            [1_u32, 2].map(|value| allocator.clone_htod(&[value; LEN]).unwrap());
        swap::<CudaSlice<u32>>(&mut first, &mut second);
        let (dropped, remaining, expected) =
            if is_first_dropped_first { (first, second, 1) } else { (second, first, 2) };
        drop(dropped);
        assert_eq!(stream.context().check_err(), Ok(()));

        // The block that `remaining` now points to must not be reused.
        stream.synchronize().unwrap();
        let later_slices = [(); 64].map(|()| allocator.clone_htod(&[JUNK; LEN]).unwrap());
        assert_all(&stream.clone_dtoh(&remaining).unwrap(), expected);
        drop((remaining, later_slices));
        assert_freed_without_error(setup);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_pool_slice_swapped_with_an_ordinary_slice_and_back_is_freed() {
    let setup @ Setup { streams: [stream, _], pool, .. } = &Setup::new();
    let mut pooled = pool.cudarc_allocator(stream).unwrap().clone_htod(&[1_u32; LEN]).unwrap();
    let mut ordinary = stream.clone_htod(&[2_u32; LEN]).unwrap();
    for (pooled_value, ordinary_value) in [(2, 1), (1, 2)] {
        swap(&mut *pooled, &mut ordinary);
        assert_all(&stream.clone_dtoh(&pooled).unwrap(), pooled_value);
        assert_all(&stream.clone_dtoh(&ordinary).unwrap(), ordinary_value);
    }
    drop((pooled, ordinary));
    assert_freed_without_error(setup);
}
