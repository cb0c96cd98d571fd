//! Frees and drops in a stream callback, where the driver refuses most calls.

use crate::child::in_child;
use crate::fake_driver::{ask, call, with_driver};
use crate::modern_driver::MODERN;
use crate::support::Rig;
use crate::support::subject::{KIB, MIB, Subject, eventually};
use cudarc::driver::sys;
use std::ffi::c_void;
use std::sync::Arc;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::{DeviceAdaptor, DeviceBuffer, MemoryPool, PinnedAdaptor, PinnedVec};

type Callback = Box<dyn FnOnce() + Send>;

fn free_in(in_callback: impl Fn(Callback)) {
    // With a limit, a free without a stream wants a fence at once.
    for builder in [MemoryPool::builder(), MemoryPool::builder().limit(CpuPinned, 64 * MIB)] {
        let subject = Subject::new(builder.device(0));
        let default = subject.default_stream().unwrap();
        for placement in MemoryPlacement::ALL {
            let on_default = subject.route(placement, Some(&default));
            for route in subject.routes(placement).into_iter().chain([on_default]) {
                let (blocks, freer) =
                    ([KIB, 4 * MIB].map(|size| route.allocate(size)), route.clone());
                in_callback(Box::new(move || freer.free_all(blocks)));
                assert_eq!((route.stats().live_blocks, route.stats().graph_held_bytes), (0, 0));
            }
        }
        subject.assert_clean();
    }

    // The vector has the last handle to its stream, and to its pool. Either thread may be the last to
    // let go of what they share, so it takes many tries.
    for _ in 0..30 {
        let Subject { pool, log } = Subject::new(MemoryPool::builder().device(0));
        let stream = pool.create_stream().inspect(|stream| _ = stream.as_raw()).unwrap();
        let vec = PinnedVec::<u8>::zeroed_in(4 * MIB, PinnedAdaptor::new(pool.pinned(), stream));
        drop(pool);
        in_callback(Box::new(move || drop(vec)));
        eventually(|| Arc::strong_count(&log) == 1);
        assert_eq!(log.get(0).map(|error| error.text().to_owned()), None);
    }
}

#[test]
fn what_a_callback_drops_is_freed_with_no_error() {
    with_driver(MODERN, || {
        free_in(|callback| {
            call("fake_set_in_callback", [1, 0]);
            assert!(MemoryPool::new().is_err(), "the driver refuses calls");
            callback();
            call("fake_set_in_callback", [0, 0]);
        });
        eventually(|| ask("fake_objects") == 0);
        assert_eq!(ask("fake_mapped_bytes"), 0);
    });
}

unsafe extern "C" fn run(callback: *mut c_void) {
    // SAFETY: the call only writes through the pointer.
    assert_eq!(unsafe { sys::cuDeviceGet(&mut 0, 0) }, sys::CUresult::CUDA_ERROR_NOT_PERMITTED);
    // SAFETY: it was boxed for this one call.
    let callback = unsafe { Box::from_raw(callback.cast::<Callback>()) };
    callback();
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_gpus_callback_drops_is_freed_with_no_error() {
    in_child(|| {
        let rig = Rig::gpu();
        let subject = Subject::new(rig.builder());
        let stream = subject.stream();
        let in_callback = |callback: Callback| {
            let (raw, callback) = (stream.as_raw().cast(), Box::into_raw(Box::new(callback)));
            // SAFETY: the stream is alive, and `run` takes the box.
            unsafe { sys::cuLaunchHostFunc(raw, Some(run), callback.cast()) }.result().unwrap();
            stream.synchronize().unwrap();
        };
        free_in(in_callback);

        let adaptor = DeviceAdaptor::new(subject.device(), stream.clone());
        let mut buffer = DeviceBuffer::<u8>::zeroed_in(4 * MIB, adaptor).unwrap();
        let graph = stream.capture(|| buffer.zero(..)).unwrap();
        in_callback(Box::new(move || drop((buffer, graph))));
        eventually(|| subject.trim().is_ok() && subject.stats(Gpu).reserved_bytes == 0);
        subject.assert_clean();
    });
}
