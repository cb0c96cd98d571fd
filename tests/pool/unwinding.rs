//! A panic in user code neither unwinds out of an allocator's `Drop` nor stops a helper thread.

use crate::support::subject::{FOREVER, Listener};
use crate::support::{Rig, target::Target};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Wake, Waker};
use streamalloc::{PinnedAdaptor, StreamAllocatorAdaptor};

on_every_back_end!(
    a_panic_in_the_recorders_drop_does_not_unwind,
    a_panic_in_a_custom_allocators_drop_does_not_unwind,
);
on_simulator_and_gpu!(
    a_panic_in_a_registered_owners_drop_does_not_block_later_releases,
    a_panic_in_a_waker_does_not_block_later_wakeups,
);

/// Sends a message when dropped, then panics with a payload whose own `Drop` panics.
struct PanicOnDrop(Sender<()>);

impl Drop for PanicOnDrop {
    fn drop(&mut self) {
        _ = self.0.send(());
        resume_unwind(Box::new(PanickingPayload));
    }
}

impl AsRef<[u8]> for PanicOnDrop {
    fn as_ref(&self) -> &[u8] {
        &[]
    }
}

/// Each drop panics with another one.
struct PanickingPayload;

impl Drop for PanickingPayload {
    fn drop(&mut self) {
        resume_unwind(Box::new(Self));
    }
}

/// Sends a message when woken, then panics.
struct PanicOnWake(Sender<()>);

impl Wake for PanicOnWake {
    fn wake(self: Arc<Self>) {
        drop(PanicOnDrop(self.0.clone()));
    }
}

#[track_caller]
fn assert_drop_does_not_unwind<T>(value: T) {
    // Dropping the payload would hang the test harness.
    assert!(catch_unwind(AssertUnwindSafe(|| drop(value))).map_err(std::mem::forget).is_ok());
}

fn a_panic_in_the_recorders_drop_does_not_unwind(target: Target) {
    let (sender, drops) = channel();
    let state = PanicOnDrop(sender);
    let recorder = Arc::new(Listener(move |_| _ = std::hint::black_box(&state)));
    let pool = target.builder().recorder(recorder).build().unwrap();
    let value = Box::new_in(7, PinnedAdaptor::new(pool.pinned(), pool.create_stream().unwrap()));
    drop(pool);
    assert!(drops.try_recv().is_err());
    assert_drop_does_not_unwind(value);
    drops.recv_timeout(FOREVER).unwrap();
}

fn a_panic_in_a_custom_allocators_drop_does_not_unwind(target: Target) {
    let (sender, drops) = channel();
    let stream = target.subject().stream();
    assert_drop_does_not_unwind(StreamAllocatorAdaptor::new(PanicOnDrop(sender), stream));
    drops.try_recv().unwrap();
}

fn a_panic_in_a_registered_owners_drop_does_not_block_later_releases(rig: &Rig) {
    // Leaked on failure: its drop would wait for the dead helper thread.
    let pool = ManuallyDrop::new(rig.pool());
    let (sender, drops) = channel();
    for _ in 0..2 {
        drop(pool.register(PanicOnDrop(sender.clone())).ok().unwrap());
        drops.recv_timeout(FOREVER).unwrap();
    }
    ManuallyDrop::into_inner(pool).trim().unwrap();
}

fn a_panic_in_a_waker_does_not_block_later_wakeups(rig: &Rig) {
    let pool = rig.pool();
    let (stream, (sender, wakeups)) = (pool.create_stream().unwrap(), channel());
    let waker = Waker::from(Arc::new(PanicOnWake(sender)));
    for _ in 0..2 {
        let (stall, mut finished) = (rig.stall(&stream), stream.finished());
        assert!(Pin::new(&mut finished).poll(&mut Context::from_waker(&waker)).is_pending());
        drop(stall);
        wakeups.recv_timeout(FOREVER).unwrap();
    }
}
