//! Lookups by kernels, against hashbrown's own.

use crate::lane::*;
use crate::support::Rig;
use crate::support::target::Target;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::bytemuck::{self, Pod, Zeroable};
use streamalloc::{BoundPool, Error, GpuHashBuilder, GpuHashMap, MapKey, PinnedVec};

on_every_back_end!(lookups_agree_with_hashbrown, a_set_says_which_keys_it_has);
on_simulator_and_gpu!(
    a_dropped_map_outlasts_its_lookups,
    a_graph_keeps_the_map_and_the_loans_that_it_looks_up,
    keys_that_hash_in_another_way_and_wrong_lengths_are_refused,
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
struct Voxel {
    level: u16,
    flags: [u8; 2],
    position: [i32; 2],
}

// SAFETY: it is integers, with no padding.
unsafe impl Zeroable for Voxel {}
// SAFETY: as above.
unsafe impl Pod for Voxel {}
// SAFETY: its fields are keys, and it derives `Eq` and `Hash`.
unsafe impl MapKey for Voxel {}

/// Spreads a number over some of a value's bytes, so that keys share prefixes and suffixes.
fn from_number<T: Pod>(number: u32, shift: usize) -> T {
    let mut values = [T::zeroed()];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
    let len = bytes.len();
    (0..len.min(4)).for_each(|at| bytes[(at + shift) % len] = number.to_le_bytes()[at]);
    values[0]
}

/// Calls `check` with a map and with keys to look up, as the map grows, loses entries and empties.
pub fn for_random_maps<K: MapKey, V: Pod>(
    gpu: &BoundPool,
    mut check: impl FnMut(GpuHashMap<K, V>, &[K]) -> GpuHashMap<K, V>,
) {
    for seed in 0..3 {
        let (mut random, shift) = (fastrand::Rng::with_seed(seed), 3 * seed as usize);
        let mut map = GpuHashMap::with_hasher_in(GpuHashBuilder::with_seed(seed), gpu.pinned());
        // Some of these sizes fill their tables, where a removal leaves a tombstone.
        for len in [0, 1, 3, 7, 14, 56, 200, 3584] {
            let keys: Vec<K> = (0..2 * len + 8).map(|number| from_number(number, shift)).collect();
            map.extend(
                keys[..len as usize].iter().map(|&key| (key, from_number::<V>(random.u32(..), 1))),
            );
            map = check(map, &keys);
            map.retain(|_, _| random.u8(..3) > 0);
            map = check(map, &keys);
        }
        map.clear();
        check(map, &[K::zeroed()]);
    }
}

pub fn assert_answers<K: MapKey, V: Pod + PartialEq + Debug>(
    map: &GpuHashMap<K, V>,
    keys: &[K],
    (values, found): (&[V], &[u8]),
) {
    assert_eq!((values.len(), found.len()), (keys.len(), keys.len()));
    for ((key, &value), &found) in keys.iter().zip(values).zip(found) {
        assert_eq!((value, found), map.get(key).map_or((V::zeroed(), 0), |&value| (value, 1)));
    }
}

fn compare<K: MapKey, V: Pod + PartialEq + Debug>(target: Target, gpu: &BoundPool) {
    for_random_maps::<K, V>(gpu, |map, keys| {
        let (stream, len) = (gpu.stream(), keys.len());
        let asked = PinnedVec::from_slice_in(keys, gpu.pinned()).freeze();
        let mut values = PinnedVec::from_iter_in(vec![from_number(!0, 0); len], gpu.pinned())
            .lend(stream)
            .unwrap();
        let mut found = PinnedVec::from_iter_in(vec![7; len], gpu.pinned()).lend(stream).unwrap();
        let lent = gpu.lend_map(map).unwrap();
        lent.get_many(&asked.clone().lend(stream).unwrap(), &mut values, &mut found).unwrap();
        let map = lent.wait().unwrap();
        assert_answers(&map, keys, (&values.wait().unwrap(), &found.wait().unwrap()));
        if target.0.is_none() {
            return map;
        }
        let (uploaded, transfer) = gpu.upload_map(map).unwrap();
        let (mut values, mut found) = (gpu.zeroed(len).unwrap(), gpu.zeroed(len).unwrap());
        uploaded.get_many(&gpu.upload(asked).unwrap(), &mut values, &mut found).unwrap();
        let (values, found) = (gpu.download(&values).unwrap(), gpu.download(&found).unwrap());
        let map = transfer.wait().unwrap();
        assert_answers(&map, keys, (&values.wait().unwrap(), &found.wait().unwrap()));
        map
    });
}

fn lookups_agree_with_hashbrown(target: Target) {
    let subject = target.subject();
    let gpu = subject.bind(&subject.create_stream().unwrap());
    compare::<u8, u8>(target, &gpu);
    compare::<u16, [u8; 3]>(target, &gpu);
    compare::<u32, u64>(target, &gpu);
    compare::<i32, u32>(target, &gpu);
    compare::<u64, u64>(target, &gpu);
    compare::<usize, u16>(target, &gpu);
    compare::<u128, u8>(target, &gpu);
    compare::<[u8; 16], [u32; 25]>(target, &gpu);
    compare::<[u32; 4], u128>(target, &gpu);
    compare::<[u64; 3], u32>(target, &gpu);
    compare::<Voxel, Voxel>(target, &gpu);
    subject.assert_clean();
}

fn a_set_says_which_keys_it_has(target: Target) {
    let subject = target.subject();
    let gpu = subject.bind(&subject.create_stream().unwrap());
    let mut set = gpu.set();
    // Its one table is large, and almost empty.
    set.reserve(1 << 20);
    set.extend([3_u64, 5]);
    let keys = PinnedVec::from_iter_in(2..7, gpu.pinned()).lend(gpu.stream()).unwrap();
    let mut found = PinnedVec::zeroed_in(5, gpu.pinned()).lend(gpu.stream()).unwrap();
    gpu.lend_map(set).unwrap().contains_many(&keys, &mut found).unwrap();
    assert_eq!(found.wait().unwrap(), [0, 1, 0, 1, 0]);
}

fn doubles(gpu: &BoundPool, factor: u32) -> GpuHashMap<u32, u32> {
    let mut map =
        GpuHashMap::with_capacity_and_hasher_in(LEN, GpuHashBuilder::with_seed(1), gpu.pinned());
    map.extend((0..LEN as u32).map(|key| (key, factor * key)));
    map
}

fn a_dropped_map_outlasts_its_lookups(rig: &Rig) {
    let pool = rig.pool();
    let (a, gpu) = (Lane::new(&pool), pool.bind(&pool.create_stream().unwrap()));
    let (keys, mut values) = (a.uploaded(&[21; LEN]), a.zeroed(LEN));
    let mut found = pool.bind(&a.stream).zeroed(LEN).unwrap();
    let lent = gpu.lend_map(doubles(&gpu, 2)).unwrap();
    // Loading the kernel would wait for the stall.
    lent.contains_many(&keys, &mut found).unwrap();
    let stall = rig.stall(&a.stream);
    lent.get_many(&keys, &mut values, &mut found).unwrap();
    drop(lent);
    assert_eq!(pool.stats(CpuPinned).live_blocks, 0);
    gpu.stream().flush().unwrap();
    let _others = [(); 4].map(|()| doubles(&gpu, 3));
    drop(stall);
    assert_all(&a.read(&values), 42);
}

fn a_graph_keeps_the_map_and_the_loans_that_it_looks_up(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let gpu = pool.bind(&a.stream);
    let (map, keys) =
        (gpu.lend_map(doubles(&gpu, 2)).unwrap(), a.filled(0).lend(&a.stream).unwrap());
    let (mut values, mut found) = (a.zeroed(LEN), gpu.zeroed(LEN).unwrap());
    let graph = capture(&a.stream, || map.get_many(&keys, &mut values, &mut found).unwrap());
    assert!(matches!(map.wait().unwrap_err().error, Error::Capturing { .. }));
    let (mut keys, others) = (keys.finish(), [(); 4].map(|()| doubles(&gpu, 3)));
    keys.with_host(|keys| keys.fill(4)).unwrap();
    graph.launch(&a.stream).unwrap();
    assert_all(&a.read(&values), 8);
    drop((graph, keys, others, values, found));
    assert_all_comes_back(&pool);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
struct Swapped(u32);

impl Hash for Swapped {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.swap_bytes().hash(state);
    }
}

// SAFETY: it is an integer.
unsafe impl Zeroable for Swapped {}
// SAFETY: as above.
unsafe impl Pod for Swapped {}
// SAFETY: `Hash` breaks the contract on purpose. The map is rejected before any kernel reads it.
unsafe impl MapKey for Swapped {}

fn keys_that_hash_in_another_way_and_wrong_lengths_are_refused(rig: &Rig) {
    let pool = rig.pool();
    let gpu = pool.bind(&pool.create_stream().unwrap());
    let mut set = gpu.set();
    set.extend([Swapped(0), Swapped(1)]);
    let refusal = gpu.upload_map(gpu.lend_map(set).unwrap_err().buffer).unwrap_err();
    assert!(refusal.to_string().contains("`Hash`") && refusal.buffer.len() == 2);

    let (map, keys) = (gpu.lend_map(doubles(&gpu, 2)).unwrap(), gpu.zeroed(3).unwrap());
    for (values, found) in [(2, 3), (3, 2)] {
        let outcome =
            map.get_many(&keys, &mut gpu.zeroed(values).unwrap(), &mut gpu.zeroed(found).unwrap());
        assert_eq!(outcome, Err(Error::LengthMismatch { from: 3, to: 2 }));
    }
}
