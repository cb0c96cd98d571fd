//! Kernels that go through `Stream::submit` are ordered with their operands and with captures.

use crate::lane::*;
use crate::support::Rig;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use streamalloc::{AsOperand, DeviceBuffer, Error, Result, Stream};

on_simulator_and_gpu!(
    a_kernel_is_ordered_with_its_operands_stream,
    a_captured_kernel_holds_its_operand,
    a_kernel_is_refused_in_another_threads_capture,
    a_kernel_queued_before_a_panic_is_ordered_with_its_operands_stream,
    a_captured_kernel_holds_a_buffer_whose_address_it_takes,
);

fn submit_increment(rig: &Rig, stream: &Stream, buffer: &DeviceBuffer<u32>) -> Result<()> {
    stream.submit(&[buffer.as_operand()], |handle| {
        assert!(stream.has_handle(handle));
        // SAFETY: the buffer is an operand.
        unsafe { rig.increment(stream, pointer(buffer.device_address()), buffer.len()) };
        Ok(())
    })
}

fn a_kernel_is_ordered_with_its_operands_stream(rig: &Rig) {
    let (owner, compute) = Lane::pair(&rig.pool());
    for stalled in [&owner, &compute] {
        let (mut buffer, input, output) = (owner.zeroed(LEN), owner.filled(5), owner.filled(0));
        let stall = rig.stall(&stalled.stream);
        drop(buffer.upload(.., input).unwrap());
        submit_increment(rig, &compute.stream, &buffer).unwrap();
        let download = buffer.download(.., output).unwrap();
        assert_eq!(download.is_finished(), Ok(false));
        drop(stall);
        assert_all(&download.wait().unwrap(), 6);
    }
}

fn a_captured_kernel_holds_its_operand(rig: &Rig) {
    let pool = rig.pool();
    let owner = Lane::new(&pool);
    let buffer = owner.zeroed(LEN);
    let graph = owner.stream.capture(|| submit_increment(rig, &owner.stream, &buffer)).unwrap();
    drop(buffer);
    assert_eq!(pool.stats(streamalloc::MemoryPlacement::Gpu).graph_held_bytes, 4 * LEN);
    drop(graph);
    assert_all_comes_back(&pool);
}

fn a_kernel_is_refused_in_another_threads_capture(rig: &Rig) {
    let owner = Lane::new(&rig.pool());
    let buffer = owner.zeroed(LEN);
    let submit = || submit_increment(rig, &owner.stream, &buffer);
    let graph =
        capture(&owner.stream, || thread::scope(|scope| scope.spawn(submit).join().unwrap()));
    assert!(matches!(graph.kept(), Err(Error::Capturing { .. })));
    graph.launch(&owner.stream).unwrap();
    assert_all(&owner.read(&buffer), 0);
}

fn a_kernel_queued_before_a_panic_is_ordered_with_its_operands_stream(rig: &Rig) {
    let (owner, compute) = Lane::pair(&rig.pool());
    let (buffer, output) = (owner.zeroed(LEN), owner.filled(0));
    let stall = rig.stall(&compute.stream);
    let result = catch_unwind(AssertUnwindSafe(|| {
        compute.stream.submit::<()>(&[buffer.as_operand()], |_| {
            // SAFETY: the buffer is an operand.
            unsafe { rig.increment(&compute.stream, pointer(buffer.device_address()), LEN) };
            panic!("injected panic")
        })
    }));
    assert!(result.is_err());
    let download = buffer.download(.., output).unwrap();
    assert_eq!(download.is_finished(), Ok(false));
    drop(stall);
    assert_all(&download.wait().unwrap(), 1);
}

fn a_captured_kernel_holds_a_buffer_whose_address_it_takes(rig: &Rig) {
    let pool = rig.pool();
    let owner = Lane::new(&pool);
    let mut buffer = owner.zeroed(LEN);
    let submit = || {
        owner.stream.submit(&[], |_| {
            increment(rig, &mut buffer);
            Ok(())
        })
    };
    let graph = owner.stream.capture(submit).unwrap();
    drop(buffer);
    assert_eq!(pool.stats(streamalloc::MemoryPlacement::Gpu).graph_held_bytes, 4 * LEN);
    drop(graph);
    assert_all_comes_back(&pool);
}

#[test]
fn dropping_a_buffer_does_not_wait_for_a_submission() {
    let (owner, compute) = Lane::pair(&Rig::simulator().pool());
    let mut buffer = owner.zeroed(LEN);
    let mut part = buffer.split_off(LEN / 2).unwrap();
    part.move_to(&compute.stream).unwrap();
    let drop_buffers = |_| {
        thread::spawn(|| drop((buffer, part))).join().unwrap();
        Ok(())
    };
    owner.stream.submit(&[], drop_buffers).unwrap();
    owner.stream.synchronize().unwrap();
    compute.stream.synchronize().unwrap();
    assert_all_comes_back(owner.device.underlying_allocator().pool());
}
