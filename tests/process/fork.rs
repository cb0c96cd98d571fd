//! Forking while other threads allocate.

use crate::child::in_child;
use crate::support::subject::{KIB, MIB, Subject};
use crate::support::{Rig, target::Target};
use futures_lite::future::{block_on, poll_once};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use streamalloc::Error::Forked;
use streamalloc::MemoryPlacement::{Cpu, CpuPinned};
use streamalloc::{MemoryPool, sim::Simulator};

/// Runs `body` in a forked child, which alone gets `inherited`. Returns the wait status.
fn fork<T>(inherited: &mut Option<T>, body: impl FnOnce(T)) -> i32 {
    // SAFETY: the child starts no thread and never returns, and the C library's heap survives a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            // A hang ends in a signal.
            libc::alarm(15);
            let failed =
                catch_unwind(AssertUnwindSafe(|| body(inherited.take().unwrap()))).is_err();
            libc::_exit(failed.into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status
    }
}

/// Runs `action` while threads keep every lock of `subject`, and of the process, busy.
fn while_busy<T>(subject: &Subject, action: impl FnOnce() -> T) -> T {
    let done = AtomicBool::new(false);
    let work = || {
        while !done.load(Relaxed) {
            subject.routes(Cpu).iter().for_each(|route| route.churn(2, MIB));
            subject.trim_to(64 * MIB).unwrap();
        }
    };
    thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(work));
        let result = catch_unwind(AssertUnwindSafe(action));
        done.store(true, Relaxed);
        result.unwrap()
    })
}

fn children_are_refused_and_the_parent_is_intact(target: Target, forks: usize) {
    let subject = Subject::new(target.builder().reserve(CpuPinned, 2 * MIB));
    let route = subject.on_new_stream(CpuPinned);
    let mut block = route.allocate(KIB).filled(7);
    // The last handles to a pool and a stream, for the child to drop.
    let mut only_handles = Some(target.subject().on_new_stream(CpuPinned));
    only_handles.as_ref().unwrap().churn(1, KIB);
    let in_fork = |handles| {
        for route in [&route, &subject.route(CpuPinned, None), &subject.route(Cpu, None)] {
            assert_eq!(route.try_allocate(KIB, 1).unwrap_err(), Forked);
            // SAFETY: the free is refused, and the child never uses the block.
            assert_eq!(unsafe { route.free_at(block.address, block.layout) }, Err(Forked));
        }
        assert_eq!(subject.take_errors()[0], Forked.to_string());
        assert_eq!(
            [subject.trim(), route.stream().synchronize(), route.stream().flush()],
            [Err(Forked); 3]
        );
        assert_eq!(subject.create_stream().unwrap_err(), Forked);
        assert!(subject.snapshot().blocks().is_empty());
        drop(handles);
    };
    while_busy(&subject, || {
        (0..forks).for_each(|_| assert_eq!(fork(&mut only_handles, in_fork), 0));
        assert!(Command::new("true").status().unwrap().success());
    });

    if let Some(rig) = target.0 {
        // The device must still see the pages that the parent writes.
        block.bytes().fill(0);
        // SAFETY: the block is left alone until the stream is idle.
        unsafe { rig.increment(route.stream(), block.ptr().cast(), 1) };
        route.stream().synchronize().unwrap();
        assert_eq!(block.bytes()[..4], 1_u32.to_ne_bytes());
    } else {
        assert!(block.holds(7));
    }
    route.free(block);
    subject.assert_clean();
}

#[test]
fn a_forked_child_is_refused_and_the_parent_is_intact() {
    in_child(|| {
        children_are_refused_and_the_parent_is_intact(Target(None), 30);
        Target::simulate(Default::default(), |t| {
            children_are_refused_and_the_parent_is_intact(t, 30)
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_is_refused_and_the_parent_is_intact_on_a_gpu() {
    in_child(|| children_are_refused_and_the_parent_is_intact(Target(Some(&Rig::gpu())), 3));
}

#[test]
fn a_forked_child_can_build_a_host_pool_of_its_own() {
    in_child(|| {
        let in_fork = |()| {
            let own = Target(None).subject();
            own.routes(Cpu).iter().for_each(|route| route.churn(2, MIB));
            own.assert_clean();
        };
        let forks = || (0..200).for_each(|_| assert_eq!(fork(&mut Some(()), in_fork), 0));
        while_busy(&Target(None).subject(), forks);
    });
}

#[test]
fn tasks_that_wait_across_a_fork_fail_in_the_child_and_are_woken_in_the_parent() {
    in_child(|| {
        let simulator = Simulator::new();
        let pool =
            MemoryPool::builder().simulator(&simulator).limit(CpuPinned, 2 * MIB).build().unwrap();
        let gpu = pool.bind(&pool.create_stream().unwrap());
        let (held, stall) =
            (gpu.vec::<u8>(MIB).unwrap().freeze(), simulator.stall(gpu.stream()).unwrap());
        let (mut finished, mut room) =
            (gpu.stream().finished(), Box::pin(gpu.vec_when_room::<u8>(2 * MIB)));
        assert!(
            block_on(poll_once(&mut finished)).is_none()
                && block_on(poll_once(&mut room)).is_none()
        );
        let mut waits = Some((finished, room, held));
        let status = fork(&mut waits, |(finished, room, _)| {
            assert_eq!((block_on(finished), block_on(room).err()), (Err(Forked), Some(Forked)));
        });
        let (finished, room, _) = waits.take().unwrap();
        drop(stall);
        assert_eq!((status, block_on(finished), block_on(room).err()), (0, Ok(()), None));
    });
}
