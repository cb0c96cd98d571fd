//! What streams and pools leave behind in the process: no heap, no deep stack, no thread.

use crate::addresses::status;
use crate::child::in_child;
use crate::support::subject::{FOREVER, KIB, MIB, Subject, eventually};
use futures_lite::future::{block_on, poll_once};
use std::thread;
use std::time::Duration;
use streamalloc::MemoryPlacement::{Cpu, CpuPinned};
use streamalloc::{MemoryPool, sim::Simulator};

/// All of the heap in use, or 0 where the C library does not say.
fn heap_bytes() -> usize {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: it has no preconditions.
        let heap = unsafe { libc::mallinfo2() };
        heap.uordblks + heap.hblkhd
    }
    #[cfg(not(target_env = "gnu"))]
    0
}

/// The pool's bookkeeping and the whole heap, once `crowd` streams have come and gone.
fn serve_requests_after(crowd: usize) -> [usize; 2] {
    // The simulator is slow with this many streams, and the host back end orders them alike.
    let subject = Subject::new(MemoryPool::builder().host_only());
    let routes: Vec<_> = (0..crowd).map(|_| subject.on_new_stream(Cpu)).collect();
    let blocks: Vec<_> = routes.iter().map(|route| route.allocate(KIB)).collect();
    routes.into_iter().zip(blocks).for_each(|(route, block)| _ = route.free(block));
    (0..2000).for_each(|_| subject.on_new_stream(Cpu).churn(1, KIB));
    subject.assert_clean();
    [subject.stats(Cpu).metadata_bytes, heap_bytes()]
}

#[test]
fn thousands_of_past_streams_cost_neither_heap_nor_stack() {
    in_child(|| {
        const CROWD: usize = 8000;
        // One frame for each stream would overflow it.
        let small_stack = thread::Builder::new().stack_size(192 * KIB);
        let serving = small_stack.spawn(|| [100, CROWD].map(serve_requests_after));
        let [few, many] = serving.unwrap().join().unwrap();
        // A table that is read without locks cannot shrink, and keeps one lock for each.
        let is_flat = few.iter().zip(many).all(|(few, many)| many <= few + 160 * CROWD);
        assert!(is_flat, "{few:?} grew to {many:?}");
    });
}

#[test]
fn the_thread_that_releases_idle_memory_ends_with_its_pool() {
    in_child(|| {
        // A sanitizer starts a thread of its own along with the first.
        thread::spawn(|| ()).join().unwrap();
        let before = status("Threads:");
        // It must not sleep out its interval first.
        let builder = MemoryPool::builder().host_only().release_idle_after(100 * FOREVER);
        let pools = [(); 4].map(|()| Subject::new(builder.clone()));
        pools.iter().for_each(|subject| subject.on_new_stream(CpuPinned).churn(1, MIB));
        assert!(status("Threads:") > before);
        // A stream that outlives the pool does not keep the thread.
        let _stream = pools[0].stream();
        drop(pools);
        eventually(|| status("Threads:") <= before);
    });
}

#[test]
fn the_threads_that_wake_serve_and_stage_sleep_and_end_with_their_pool() {
    in_child(|| {
        thread::spawn(|| ()).join().unwrap();
        let (before, simulator) = (status("Threads:"), Simulator::new());
        let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
        let (gpu, mut stager) =
            (pool.bind(&pool.create_stream().unwrap()), pool.stager().unwrap().with_threads(3));
        assert_eq!(status("Threads:"), before);

        let mut buffer = block_on(gpu.zeroed_when_room::<u8>(4 * MIB)).unwrap();
        stager.upload(&mut buffer, &vec![1; 4 * MIB]).unwrap();
        drop(pool.register::<u8, _>(vec![0; 8]).unwrap());
        let (stall, mut finished) =
            (simulator.stall(gpu.stream()).unwrap(), gpu.stream().finished());
        assert!(block_on(poll_once(&mut finished)).is_none());
        drop(stall);
        block_on(finished).unwrap();
        // Two copy threads, the poller, and at least one thread of the blocking pool.
        assert!((before + 4..=before + 5).contains(&status("Threads:")));
        // Only this thread's own sleep is a switch.
        eventually(|| {
            let earlier = context_switches();
            thread::sleep(Duration::from_millis(50));
            context_switches() <= earlier + 1
        });
        drop((buffer, stager, gpu, pool));
        eventually(|| status("Threads:") <= before);
    });
}

fn context_switches() -> libc::c_long {
    // SAFETY: zeroes are a valid `rusage`, which the call overwrites.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_nvcsw
    }
}
