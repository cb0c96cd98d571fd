//! Tables with either group width. hashbrown makes only one of them on any machine.

use super::*;
use crate::driver::kernels::hash_bytes;
use crate::{MemoryPool, PinnedVec, sim::Simulator};
use std::collections::BTreeMap;

const EMPTY: u8 = 0xff;
const DELETED: u8 = 0x80;

/// Lays out a full table by hashbrown's rules, and then deletes every third key.
fn build(width: usize, buckets: usize) -> (Vec<u8>, MapDescriptor, BTreeMap<u64, u64>) {
    let mut map = table::describe_entries::<u64, u64>(buckets as u64, width);
    (map.control, map.bucket_mask) = (16 * buckets, buckets - 1);
    let (mut bytes, mut expected) = (vec![EMPTY; 17 * buckets + width], BTreeMap::new());
    for key in 0..(buckets * 7 / 8) as u64 {
        let hash = hash_bytes(map.seed, &key.to_le_bytes());
        let mut probed = map.groups(hash).flat_map(|group| group..group + width);
        let bucket =
            probed.find(|at| bytes[map.control + at % buckets] == EMPTY).unwrap() % buckets;
        let tag = if key % 3 == 2 { DELETED } else { (hash >> 57) as u8 };
        let mirror = bucket.wrapping_sub(width) % buckets + width;
        [bucket, mirror].into_iter().for_each(|at| bytes[map.control + at] = tag);
        for (offset, field) in [(map.key_offset, key), (map.value_offset, !key)] {
            bytes[map.entry(bucket) + offset as usize..][..8].copy_from_slice(&field.to_le_bytes());
        }
        expected.extend((tag != DELETED).then_some((key, !key)));
    }
    (bytes, map, expected)
}

fn either_group_width_is_probed(pool: &MemoryPool) {
    let gpu = pool.bind(&pool.create_stream().unwrap());
    for (width, buckets) in [8, 16].into_iter().flat_map(|w| [4, 8, 16, 32, 4096].map(|b| (w, b))) {
        let (bytes, mut descriptor, expected) = build(width, buckets);
        let table = gpu.upload(PinnedVec::from_slice_in(&bytes, gpu.pinned())).unwrap();
        descriptor.control += table.device_address() as usize;
        let map = DeviceMap::<u64, u64> { descriptor, table, entries: PhantomData };
        let (keys, len) = (0..2 * buckets as u64, 2 * buckets);
        let asked = gpu.upload(PinnedVec::from_iter_in(keys.clone(), gpu.pinned())).unwrap();
        let (mut values, mut found) = (gpu.zeroed(len).unwrap(), gpu.zeroed(len).unwrap());
        map.get_many(&asked, &mut values, &mut found).unwrap();
        let values = gpu.download(&values).unwrap().wait().unwrap();
        let found = gpu.download(&found).unwrap().wait().unwrap();
        let answers =
            values.iter().zip(&found).map(|(value, &found)| (found == 1).then_some(value));
        assert!(answers.eq(keys.map(|key| expected.get(&key))), "{buckets} in groups of {width}");
    }
}

#[test]
fn either_group_width_is_probed_on_the_simulator() {
    either_group_width_is_probed(
        &MemoryPool::builder().simulator(&Simulator::new()).build().unwrap(),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn either_group_width_is_probed_on_a_gpu() {
    either_group_width_is_probed(&MemoryPool::builder().device(0).build().unwrap());
}
