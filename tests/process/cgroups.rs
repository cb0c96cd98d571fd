//! Default limits in a container, whose files are made up. These need `cc`.

use crate::child::in_child_with;
use crate::support::subject::{MIB, Subject};
use std::fs;
use std::process::Command;
use streamalloc::MemoryPlacement::{Cpu, CpuPinned};
use streamalloc::{Error, Exhausted, MemoryPool};

const HALF_GIB: &str = "536870912\n";

/// Runs `body` in a child that is in `groups`, with the `root` of a `kind` of hierarchy mounted.
fn with_cgroups(groups: &str, [root, kind]: [&str; 2], files: &[[&str; 2]], body: impl FnOnce()) {
    let prepare = |child: &mut Command| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let mounts = format!("garbled\n30 20 0:26 {root} {path}/tree rw - {kind}\n");
        let own =
            [["cgroup", groups], ["mountinfo", &mounts], ["fake.c", include_str!("fake_proc.c")]];
        for [name, text] in own.iter().chain(files) {
            let file = folder.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let mut cc = Command::new("cc");
        cc.current_dir(&folder).args(["-shared", "-fPIC", "fake.c", "-o", "fake.so"]);
        assert!(cc.arg(format!("-DFOLDER=\"{path}\"")).status().unwrap().success());
        child.env("LD_PRELOAD", folder.path().join("fake.so"));
        folder
    };
    in_child_with(prepare, body);
}

fn assert_half_a_gib_is_allowed() {
    let builder = || MemoryPool::builder().host_only();
    let subject = Subject::new(builder());
    assert_eq!([CpuPinned, Cpu].map(|p| subject.stats(p).limit_bytes), [384 * MIB, 512 * MIB]);
    let refused = subject.route(CpuPinned, None).try_allocate(400 * MIB, 1);
    assert!(matches!(refused, Err(Error::OutOfMemory { cause: Exhausted::Limit, .. })));
    assert!(builder().reserve(CpuPinned, 600 * MIB).build().unwrap_err().is_out_of_memory());
    // Only pageable memory can go to swap.
    let raised = Subject::new(builder().limit(CpuPinned, 600 * MIB).limit(Cpu, 600 * MIB));
    assert_eq!([CpuPinned, Cpu].map(|p| raised.stats(p).limit_bytes), [512 * MIB, 600 * MIB]);
}

#[test]
fn default_limits_follow_a_containers_cgroup() {
    with_cgroups("0::/\n", ["/", "cgroup2 cgroup2 rw"], &[["tree/memory.max", HALF_GIB]], || {
        assert_half_a_gib_is_allowed();
    });
}

#[test]
fn the_tightest_of_a_jobs_parents_binds() {
    let files = [
        ["tree/jobs/memory.max", "1073741824\n"],
        ["tree/jobs/7/memory.max", HALF_GIB],
        ["tree/jobs/7/step/memory.max", "max\n"],
        ["tree/jobs/8/memory.max", "4096\n"],
    ];
    with_cgroups("0::/jobs/7/step\n", ["/", "cgroup2 cgroup2 rw"], &files, || {
        assert_half_a_gib_is_allowed();
    });
}

#[test]
fn a_version_1_container_sees_only_its_part_of_the_tree() {
    let (groups, mount) =
        ("5:cpu:/\n4:memory:/box/1\n0::/\n", ["/box/1", "cgroup cgroup rw,memory"]);
    with_cgroups(groups, mount, &[["tree/memory.limit_in_bytes", HALF_GIB]], || {
        assert_half_a_gib_is_allowed();
    });
}

#[test]
fn without_a_limit_the_machines_memory_counts() {
    let files = [["tree/memory.limit_in_bytes", "9223372036854771712\n"]];
    with_cgroups("4:memory:/\n", ["/", "cgroup cgroup rw,memory"], &files, || {
        // SAFETY: `sysconf` has no preconditions.
        let ram =
            unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
        let pool = MemoryPool::builder().host_only().build().unwrap();
        assert_eq!(pool.stats(CpuPinned).limit_bytes, ram as usize / 4 * 3);
    });
}
