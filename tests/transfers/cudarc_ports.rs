//! cudarc programs on the pool: ordered launches, slices, staging, cuBLAS and kernels that probe maps.

use crate::cudarc_setup::Setup;
use crate::lane::*;
use crate::maps::{assert_answers, for_random_maps};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};
use cudarc::driver::{CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use half::f16;
use std::fmt::Debug;
use std::sync::Arc;
use streamalloc::MemoryPlacement::Gpu;
use streamalloc::bytemuck::Pod;
use streamalloc::{BoundPool, MapKey, OrderedLaunch, PinnedVec};

const SHAPE: LaunchConfig = LaunchConfig {
    grid_dim: (LEN as u32 / 256, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};
const COUNT: u32 = LEN as u32;

/// Code that knows only cudarc.
fn triple(setup: &Setup, on: usize, values: &mut CudaSlice<u32>) {
    let mut launch = setup.streams[on].launch_builder(&setup.multiply);
    // SAFETY: these are the kernel's arguments.
    unsafe { launch.arg(values).arg(&COUNT).arg(&3_u32).launch(SHAPE) }.unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_on_another_stream_is_ordered_both_ways() {
    let Setup { streams, lanes, rig, multiply, .. } = &Setup::new();
    for stalled in lanes {
        let mut buffer = lanes[0].uploaded(&[1; LEN]);
        let stall = rig.stall(&stalled.stream);
        increment(rig, &mut buffer);
        let mut view = buffer.slice_mut(..).unwrap();
        // SAFETY: these are the kernel's arguments.
        unsafe {
            streams[1].ordered_launch(multiply).arg(&mut view).arg(&COUNT).arg(&5_u32).launch(SHAPE)
        }
        .unwrap();
        increment(rig, &mut buffer);
        pause();
        drop(stall);
        assert_all(&lanes[0].read(&buffer), 11);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_lent_as_a_cudarc_view_is_ordered_with_any_stream() {
    let Setup { streams, lanes, rig, multiply, pool } = &Setup::new();
    let home = Lane::new(pool);
    for stalled in lanes.iter().chain([&home]) {
        let mut buffer = home.uploaded(&[1; LEN]);
        let stall = rig.stall(&stalled.stream);
        increment(rig, &mut buffer);
        let launched = buffer.with_cudarc_view_mut(&streams[0], |view| {
            // SAFETY: these are the kernel's arguments.
            unsafe {
                streams[1].launch_builder(multiply).arg(view).arg(&COUNT).arg(&5_u32).launch(SHAPE)
            }
        });
        launched.unwrap().unwrap();
        increment(rig, &mut buffer);
        pause();
        drop(stall);
        let read = buffer.with_cudarc_slice(&streams[1], |slice| streams[1].clone_dtoh(slice));
        assert_all(&read.unwrap().unwrap(), 11);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_pool_slice_is_freed_behind_its_use_on_another_stream() {
    let setup @ Setup { streams, lanes, rig, pool, .. } = &Setup::new();
    let allocator = pool.cudarc_allocator(&streams[0]).unwrap();
    let (mut slice, mut host) = (allocator.alloc_zeros::<u32>(LEN).unwrap(), lanes[0].filled(2));
    let stall = rig.stall(&lanes[1].stream);
    triple(setup, 1, &mut slice);
    drop(slice);
    let lifter = std::thread::spawn(|| (pause(), drop(stall)));
    // A slice of pinned memory, which cudarc's own copy would not wait for.
    let mut next = allocator.clone_htod(&host[..]).unwrap();
    host.fill(JUNK);
    lifter.join().unwrap();
    triple(setup, 1, &mut next);
    assert_all(&streams[0].clone_dtoh(&next.clone()).unwrap(), 6);
    drop((next, host));
    assert_all_comes_back(pool);
}

#[test]
#[ignore = "needs a GPU"]
fn a_slice_that_is_swapped_out_stays_valid() {
    let Setup { streams: [stream, _], pool, .. } = &Setup::new();
    let allocator = pool.cudarc_allocator(stream).unwrap();
    let mut slice = allocator.clone_htod(&[1_u32; LEN]).unwrap();
    let swapped = std::mem::replace(&mut *slice, stream.alloc_zeros(LEN).unwrap());
    drop(slice);
    let other = allocator.clone_htod(&[2_u32; LEN]).unwrap();
    assert_all(&stream.clone_dtoh(&swapped).unwrap(), 1);
    drop(swapped);
    assert!(stream.context().check_err().is_err(), "the driver refuses to free it");
    assert_all(&stream.clone_dtoh(&other).unwrap(), 2);
    assert_eq!(pool.stats(Gpu).live_blocks, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn a_stager_fills_and_reads_cudarcs_own_slices() {
    let setup @ Setup { streams, pool, .. } = &Setup::new();
    let (mut stager, values) = (pool.stager().unwrap(), Vec::from_iter(0..5 * MIB as u32));
    for stream in [&streams[0], &streams[0].context().default_stream()] {
        let (mut slice, mut back) =
            (stream.alloc_zeros::<u32>(values.len()).unwrap(), vec![0; values.len() - 1]);
        stager.upload(&mut slice, &values).unwrap();
        triple(setup, 1, &mut slice);
        stager.download(&slice.slice(1..), &mut back).unwrap();
        assert!(back.into_iter().eq(values[1..].iter().map(|&n| if n < COUNT {
            3 * n
        } else {
            n
        })));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cublas_multiplies_views_of_one_buffer() {
    let Setup { streams: [stream, _], lanes, pool, .. } = &Setup::new();
    let gpu = pool.bind(&lanes[0].stream);
    let numbers = (1..=12).flat_map(|n| f16::from_f32(n as f32).to_le_bytes());
    let mut bytes = gpu.upload(PinnedVec::from_iter_in(numbers, gpu.pinned())).unwrap();
    let mut all = bytes.slice_mut(..).unwrap().cast::<f16>().unwrap();
    let (inputs, mut product) = all.split_at_mut(8).unwrap();
    let (transa, transb, alpha, beta) = (CUBLAS_OP_N, CUBLAS_OP_N, f16::ONE, f16::ZERO);
    let config =
        GemmConfig { transa, transb, m: 2, n: 2, k: 2, alpha, lda: 2, ldb: 2, beta, ldc: 2 };
    let (left, right) = (inputs.slice(..4).unwrap(), inputs.slice(4..).unwrap());
    let blas = CudaBlas::new(stream.clone()).unwrap();
    // SAFETY: each matrix has four elements.
    unsafe { blas.gemm(config, &left, &right, &mut product) }.unwrap();
    assert_eq!(
        gpu.download(&product).unwrap().wait().unwrap(),
        [23.0, 34.0, 31.0, 46.0].map(f16::from_f32)
    );
}

fn compare_through_header<K: MapKey, V: Pod + PartialEq + Debug>(
    stream: &Arc<CudaStream>,
    gpu: &BoundPool,
    [key, value]: [&str; 2],
) {
    let source = format!(
        "{}
        struct Wide {{ unsigned long long low, high; }};
        extern \"C\" __global__ void probe(streamalloc::Map map, const {key}* keys, {value}* values,
                                           unsigned char* found, unsigned count) {{
            const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i >= count) return;
            if (const {value}* value = streamalloc::find<{value}>(map, keys[i])) values[i] = *value;
            found[i] = streamalloc::contains(map, keys[i]);
        }}",
        streamalloc::HASH_MAP_HEADER
    );
    let ptx = compile_ptx_with_opts(source, CompileOptions::default()).unwrap();
    let probe = stream.context().load_module(ptx).unwrap().load_function("probe").unwrap();
    let mut turns = [false, true, true].into_iter().cycle();
    for_random_maps::<K, V>(gpu, |map, keys| {
        let asked = gpu.upload(PinnedVec::from_slice_in(keys, gpu.pinned())).unwrap();
        let (mut values, mut found) =
            (gpu.zeroed::<V>(keys.len()).unwrap(), gpu.zeroed::<u8>(keys.len()).unwrap());
        let count = keys.len() as u32;
        macro_rules! launch {
            ($map:expr) => {{
                let mut launch = stream.ordered_launch(&probe);
                launch.arg($map).arg(&asked).arg(&mut values).arg(&mut found).arg(&count);
                // SAFETY: these are the kernel's arguments.
                unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }.unwrap();
            }};
        }
        let is_lent = turns.next() == Some(true);
        let transfer = if is_lent {
            let lent = gpu.lend_map(map).unwrap();
            launch!(&lent);
            lent.finish()
        } else {
            let (uploaded, transfer) = gpu.upload_map(map).unwrap();
            launch!(&uploaded);
            transfer
        };
        let (values, found) = (gpu.download(&values).unwrap(), gpu.download(&found).unwrap());
        let map = transfer.wait().unwrap();
        assert_answers(&map, keys, (&values.wait().unwrap(), &found.wait().unwrap()));
        map
    });
}

#[test]
#[ignore = "needs a GPU"]
fn lookups_through_the_header_agree_with_hashbrown() {
    let Setup { streams: [stream, _], lanes, pool, .. } = &Setup::new();
    let gpu = pool.bind(&lanes[0].stream);
    compare_through_header::<u16, u8>(stream, &gpu, ["unsigned short", "unsigned char"]);
    compare_through_header::<u32, u64>(stream, &gpu, ["unsigned", "unsigned long long"]);
    compare_through_header::<u64, u32>(stream, &gpu, ["unsigned long long", "unsigned"]);
    compare_through_header::<u128, u128>(stream, &gpu, ["Wide", "Wide"]);
    compare_through_header::<[u32; 4], u16>(stream, &gpu, ["uint4", "unsigned short"]);
}
