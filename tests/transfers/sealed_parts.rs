//! Shared blocks of a sealed pool, dropped while two other streams still use them.

use crate::lane::*;
use crate::support::{Rig, Stall};
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::{HostBuffer, MemoryPool, Seal};

on_simulator_and_gpu!(
    a_frozen_vector_is_kept_for_uploads_without_new_driver_objects,
    split_pinned_parts_are_kept_for_uploads_without_new_driver_objects,
    split_device_parts_are_kept_for_uploads_without_new_driver_objects,
);

struct SealedPool<'a> {
    rig: &'a Rig,
    pool: MemoryPool,
    origin: Lane,
    consumers: [Lane; 2],
}

/// Runs `case` on a sealed pool, once for each consumer index that may be the last to finish.
fn assert_no_driver_objects_are_created(rig: &Rig, case: fn(&SealedPool, usize)) {
    let count_creations = || match rig {
        Rig::Simulator(simulator) => {
            Some(["create_stream", "create_event"].map(|call| simulator.calls(call)))
        }
        Rig::Gpu(_) => None,
    };
    for last_index in 0..2 {
        let builder = rig.builder().reserve(CpuPinned, 16 * MIB).reserve(Gpu, 16 * MIB);
        let pool = builder.reserve_blocks(1000).build().unwrap();
        let (origin, consumers) = (Lane::new(&pool), [(); 2].map(|()| Lane::new(&pool)));
        pool.seal(Seal::Growth).unwrap();
        let (sealed, initial_counts) =
            (SealedPool { rig, pool, origin, consumers }, count_creations());
        case(&sealed, last_index);
        assert_eq!(count_creations(), initial_counts, "[create_stream, create_event] calls");
        assert_eq!([Gpu, CpuPinned].map(|it| sealed.pool.stats(it).live_blocks), [0; 2]);
    }
}

impl SealedPool<'_> {
    fn stall_consumers(&self) -> Vec<Stall> {
        self.consumers.iter().map(|consumer| self.rig.stall(&consumer.stream)).collect()
    }

    /// Lets every stream but consumer `last_index` finish. Returns that consumer's stall.
    fn finish_other_streams(&self, mut stalls: Vec<Stall>, last_index: usize) -> Stall {
        let last_stall = stalls.swap_remove(last_index);
        drop(stalls);
        self.consumers[1 - last_index].stream.synchronize().unwrap();
        self.origin.stream.synchronize().unwrap();
        last_stall
    }

    /// Uploads and drops one of `parts` on each consumer. Their block has `block_len` elements of 5.
    fn assert_uploads_keep_block(
        &self,
        parts: [impl HostBuffer<u32>; 2],
        block_len: usize,
        last_index: usize,
    ) {
        let mut targets = self.consumers.each_ref().map(|consumer| consumer.zeroed(LEN));
        let stalls = self.stall_consumers();
        for (target, part) in targets.iter_mut().zip(parts) {
            drop(target.upload(.., part).unwrap());
        }
        let last_stall = self.finish_other_streams(stalls, last_index);
        let _later_hosts = [&self.origin, &self.consumers[1 - last_index]]
            .map(|it| [(); 64].map(|()| it.host(&vec![JUNK; block_len])));
        drop(last_stall);
        targets.iter().for_each(|target| assert_all(&self.origin.read(target), 5));
    }
}

fn a_frozen_vector_is_kept_for_uploads_without_new_driver_objects(rig: &Rig) {
    assert_no_driver_objects_are_created(rig, |sealed, last_index| {
        let frozen = sealed.origin.filled(5).freeze();
        sealed.assert_uploads_keep_block([frozen.clone(), frozen], LEN, last_index);
    });
}

fn split_pinned_parts_are_kept_for_uploads_without_new_driver_objects(rig: &Rig) {
    assert_no_driver_objects_are_created(rig, |sealed, last_index| {
        let mut front = sealed.origin.host(&[5; 2 * LEN]).into_piece();
        let back = front.split_off(LEN).unwrap();
        sealed.assert_uploads_keep_block([front, back], 2 * LEN, last_index);
    });
}

fn split_device_parts_are_kept_for_uploads_without_new_driver_objects(rig: &Rig) {
    assert_no_driver_objects_are_created(rig, |sealed, last_index| {
        let SealedPool { origin, consumers, .. } = sealed;
        let mut front = origin.zeroed(2 * LEN);
        let back = front.split_off(LEN).unwrap();
        let stalls = sealed.stall_consumers();
        for (mut part, consumer) in [front, back].into_iter().zip(consumers) {
            part.move_to(&consumer.stream).unwrap();
            drop(part.upload(.., origin.filled(5)).unwrap());
        }
        let last_stall = sealed.finish_other_streams(stalls, last_index);
        let later_buffers = [origin, &consumers[1 - last_index]].map(|it| {
            let buffers = [(); 64].map(|()| it.zeroed(2 * LEN));
            it.stream.synchronize().unwrap();
            buffers
        });
        drop(last_stall);
        consumers[last_index].stream.synchronize().unwrap();
        for buffer in later_buffers.as_flattened() {
            assert!(origin.read(buffer) == [0; 2 * LEN], "a pending upload overwrote a new buffer");
        }
    });
}
