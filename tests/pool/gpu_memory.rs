//! What only the real driver can confirm.

use crate::support::Rig;
use crate::support::subject::{KIB, MIB, Subject};
use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute::*};
use std::ptr::{from_mut, null_mut};
use streamalloc::MemoryPlacement::{self, Cpu, CpuPinned, Gpu, Managed};
use streamalloc::allocator_api2::vec::Vec;
use streamalloc::hashbrown::HashMap;
use streamalloc::{Backend, Error, MemoryPool};

on_simulator_and_gpu!(a_kernel_reads_and_writes_a_mapped_vec_in_place);

/// A pool that grows and one with a reservation: their memory comes from different driver calls.
fn grown_and_reserved(rig: &Rig, placement: MemoryPlacement) -> [Subject; 2] {
    [rig.builder(), rig.builder().reserve(placement, 16 * MIB)].map(Subject::new)
}

fn a_kernel_reads_and_writes_a_mapped_vec_in_place(rig: &Rig) {
    for placement in [CpuPinned, Managed] {
        for subject in grown_and_reserved(rig, placement) {
            let stream = subject.stream();
            let adaptor = subject.adaptor(placement, &stream);
            let mut values = Vec::new_in(&*adaptor);
            // The larger spans several mappings.
            for len in [100, 1_300_000] {
                values.clear();
                values.extend(0..len);
                // SAFETY: the `Vec` is left alone until the stream is idle.
                unsafe { rig.increment(&stream, values.as_mut_ptr(), values.len()) };
                stream.synchronize().unwrap();
                assert!(values.iter().copied().eq(1..=len));
            }
        }
    }
}

/// None if the driver does not know the address. No attribute asked for is wider than 8 bytes.
fn attribute(address: usize, which: sys::CUpointer_attribute) -> Option<usize> {
    let mut value = 0_usize;
    // SAFETY: `value` has room, and any address may be asked about.
    let asked =
        unsafe { sys::cuPointerGetAttribute(from_mut(&mut value).cast(), which, address as u64) };
    asked.result().ok().map(|()| value)
}

fn memory_type(address: usize) -> Option<usize> {
    attribute(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
}

#[test]
#[ignore = "needs a GPU"]
fn the_driver_confirms_that_containers_are_pinned_and_mapped_at_the_same_address() {
    let rig = Rig::gpu();
    for (subject, source) in grown_and_reserved(&rig, CpuPinned).iter().zip(["grown", "reserved"]) {
        let adaptor = subject.adaptor(CpuPinned, &subject.stream());
        let (mut values, mut index) = (Vec::new_in(&*adaptor), HashMap::new_in(&*adaptor));
        values.resize(5 * MIB, 0_u8);
        index.insert(7_u32, 8_u32);
        let [first, last] =
            [&values[0], &values[5 * MIB - 1]].map(|v| std::ptr::from_ref(v).addr());
        for address in [first, last, std::ptr::from_ref(&index[&7]).addr()] {
            let host = CUmemorytype::CU_MEMORYTYPE_HOST as usize;
            let device_address = attribute(address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
            assert_eq!(
                (memory_type(address), device_address),
                (Some(host), Some(address)),
                "{source}"
            );
        }
        assert_eq!(subject.stats(CpuPinned).unlocked_bytes, 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_driver_confirms_every_other_placement() {
    let _turn = Rig::gpu();
    let subject = Subject::new(MemoryPool::builder());
    assert_eq!(subject.backend(), Backend::Cuda { device: 0 });
    let routes = [Gpu, Managed, Cpu].map(|placement| subject.route(placement, None));
    let blocks = routes.each_ref().map(|route| route.allocate(KIB));
    let [device, managed, pageable] = blocks.each_ref().map(|block| block.address);
    assert_eq!(memory_type(device), Some(CUmemorytype::CU_MEMORYTYPE_DEVICE as usize));
    assert_eq!(attribute(device, CU_POINTER_ATTRIBUTE_IS_MANAGED), Some(0));
    assert_eq!(attribute(managed, CU_POINTER_ATTRIBUTE_IS_MANAGED), Some(1));
    assert_eq!(memory_type(pageable), None);
    routes.iter().zip(blocks).for_each(|(route, block)| _ = route.free(block));
    subject.assert_clean();
    assert!(matches!(MemoryPool::builder().device(999).build(), Err(Error::NoDevice { .. })));
}

fn current_context() -> usize {
    let mut context = null_mut();
    // SAFETY: the call only writes through the pointer.
    unsafe { sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
    context.addr()
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_in_another_context_can_free_and_stays_in_it() {
    let rig = Rig::gpu();
    for has_context in [false, true] {
        let subject = Subject::new(rig.builder());
        let default = subject.default_stream().unwrap();
        let routes = MemoryPlacement::ALL.into_iter().flat_map(|placement| {
            subject.routes(placement).into_iter().chain([subject.route(placement, Some(&default))])
        });
        let blocks: Vec<_> = routes.map(|route| (route.allocate(2 * MIB), route)).collect();
        let elsewhere = move || {
            let (mut context, mut stream) = (null_mut(), null_mut());
            if has_context {
                // SAFETY: both calls only write through the pointers. The stream outlives the try.
                let adopted = unsafe {
                    sys::cuCtxCreate_v2(&mut context, 0, 0).result().unwrap();
                    sys::cuStreamCreate(&mut stream, 1).result().unwrap();
                    subject.stream_from_raw(stream.cast())
                };
                assert!(matches!(adopted, Err(Error::BadStream { .. })));
            }
            for (block, route) in blocks {
                route.free(block);
                route.churn(2, KIB);
                assert_eq!(current_context(), context.addr());
            }
            subject.assert_clean();
            drop((subject, default));
            assert_eq!(current_context(), context.addr());
            if has_context {
                // SAFETY: nothing uses the context or its stream any more.
                unsafe { sys::cuCtxDestroy_v2(context) }.result().unwrap();
            }
        };
        std::thread::spawn(elsewhere).join().unwrap();
    }
}
