//! Ending a process or a thread while pools are in use, and ending a context.

use crate::child::in_child;
use crate::logger;
use crate::support::subject::{KIB, MIB, Subject};
use crate::support::{Rig, target::Target};
use std::cell::RefCell;
use std::sync::{Mutex, OnceLock};
use std::thread;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::allocator_api2::vec::Vec as VecIn;
use streamalloc::{Error, MemoryPool, PinnedAllocator, PoolBuilder, StreamAllocatorAdaptor};

type Batch = VecIn<u8, StreamAllocatorAdaptor<PinnedAllocator>>;

static NEVER_DROPPED: OnceLock<Batch> = OnceLock::new();
static DROPPED_AT_EXIT: Mutex<Option<Batch>> = Mutex::new(None);
thread_local!(static DROPPED_WITH_THREAD: RefCell<Vec<Batch>> = const { RefCell::new(Vec::new()) });

extern "C" fn drop_last() {
    if DROPPED_AT_EXIT.lock().unwrap().take().is_none() {
        eprintln!("the exit handler had nothing to drop");
    }
}

fn batch_in(pool: &MemoryPool) -> Batch {
    // With its handle out, the stream's last free calls the driver.
    let stream = pool.create_stream().inspect(|stream| _ = stream.as_raw()).unwrap();
    let adaptor = StreamAllocatorAdaptor::new(pool.pinned(), stream);
    VecIn::with_capacity_in(MIB, adaptor)
}

/// Any warning, error or panic on the way out fails the test.
fn exit_with_pools_everywhere(builder: impl FnOnce() -> PoolBuilder) -> ! {
    logger::install(log::LevelFilter::Warn, |record| eprintln!("{}", record.args()));
    // SAFETY: the handler does not unwind. Registered first, it runs after the driver's own.
    unsafe { libc::atexit(drop_last) };
    let builder = builder();
    let new_pool = || builder.clone().build().unwrap();
    let shared = new_pool();
    NEVER_DROPPED.get_or_init(|| batch_in(&shared));
    *DROPPED_AT_EXIT.lock().unwrap() = Some(batch_in(&new_pool()));
    // The thread-local comes first, so it is destroyed after any that the pool or std sets up.
    let stash = || {
        DROPPED_WITH_THREAD.with_borrow_mut(|all| all.extend([&shared, &new_pool()].map(batch_in)));
    };
    thread::scope(|scope| scope.spawn(stash).join().unwrap());
    assert_eq!(shared.stats(CpuPinned).live_blocks, 1);
    stash();
    std::process::exit(0)
}

#[test]
fn exit_is_clean_on_the_host() {
    in_child(|| exit_with_pools_everywhere(|| Target(None).builder()));
}

#[test]
fn exit_is_clean_on_the_simulator() {
    in_child(|| exit_with_pools_everywhere(|| Rig::simulator().builder()));
}

#[test]
#[ignore = "needs a GPU"]
fn exit_is_clean_on_a_gpu() {
    in_child(|| exit_with_pools_everywhere(|| MemoryPool::builder().device(0)));
}

#[test]
#[ignore = "needs a GPU"]
fn after_a_kernel_faults_drops_are_recorded_and_nothing_is_reused() {
    in_child(|| {
        let rig = Rig::gpu();
        let subject = Subject::new(rig.builder());
        let host = subject.on_new_stream(CpuPinned);
        let routes = [subject.route(Gpu, Some(host.stream())), host.clone()];
        let blocks = routes.each_ref().map(|route| route.allocate_many(2, 2 * MIB));
        // SAFETY: nothing is mapped at null, so the kernel faults without writing anywhere.
        unsafe { rig.increment(host.stream(), std::ptr::null_mut(), 1) };
        let lost = host.stream().synchronize();
        assert!(matches!(lost, Err(Error::Driver(error)) if error.is_permanent()), "{lost:?}");

        for (route, blocks) in routes.iter().zip(blocks) {
            route.free_all(blocks);
            assert!(!subject.take_errors().is_empty(), "{:?}", route.placement);
            assert!(matches!(route.try_allocate(KIB, 1), Err(Error::Driver(_))));
            subject.log.clear();
        }
    });
}
