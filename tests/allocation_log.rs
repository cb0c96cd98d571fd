//! The allocation log's file: who may write it, and what a failure leaves of it.
#![cfg(unix)]

#[path = "process/child.rs"]
mod child;

use std::io::ErrorKind;
use std::path::Path;
use streamalloc::MemoryPlacement::{Cpu, Gpu};
use streamalloc::{Error, ErrorLog, MemoryPool, MemoryUsage, PoolBuilder};
use streamalloc::{SafeMemAllocator, sim::Simulator};

fn logging_to(path: &Path) -> PoolBuilder {
    MemoryPool::builder().simulator(&Simulator::new()).log_allocations(Cpu, path)
}

/// Makes two rows, and returns what was reported.
fn churn(pool: &MemoryPool) -> ErrorLog {
    let errors = ErrorLog::with_capacity(4);
    let block = pool.allocate(100, 256, Cpu, MemoryUsage::Generic, &errors).unwrap();
    // SAFETY: the block is live, and nothing uses it.
    unsafe { pool.deallocate(block.as_ptr(), Cpu, &errors) }.unwrap();
    errors
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// Why the build fails, which must name `path`.
fn refusal(builder: PoolBuilder, path: &Path) -> ErrorKind {
    let error = builder.build().unwrap_err();
    assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
    let Error::Log { kind, .. } = error else { panic!("{error}") };
    kind
}

#[test]
fn two_placements_cannot_log_to_one_file_under_any_names() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    std::fs::write(at("one.csv"), "earlier").unwrap();
    std::fs::create_dir(at("below")).unwrap();
    std::fs::hard_link(at("one.csv"), at("hard.csv")).unwrap();
    std::os::unix::fs::symlink(at("one.csv"), at("soft.csv")).unwrap();
    for name in ["below/../one.csv", "hard.csv", "soft.csv"] {
        let both = logging_to(&at("one.csv")).log_allocations(Gpu, at(name));
        assert_eq!(refusal(both, folder.path()), ErrorKind::ResourceBusy, "{name}");
        assert_eq!(read(&at("one.csv")), "earlier");
    }
}

#[test]
fn a_relative_name_is_the_same_file_with_a_dot_before_it() {
    let in_a_folder = |command: &mut std::process::Command| {
        let folder = tempfile::tempdir().unwrap();
        command.current_dir(&folder);
        folder
    };
    child::in_child_with(in_a_folder, || {
        let one = Path::new("one.csv");
        let both = logging_to(one).log_allocations(Gpu, "./one.csv");
        assert_eq!(refusal(both, one), ErrorKind::ResourceBusy);
    });
}

#[test]
fn a_second_pool_is_refused_the_log_until_the_first_has_gone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("one.csv");
    let first = logging_to(&path).build().unwrap();
    churn(&first);
    assert_eq!(refusal(logging_to(&path), &path), ErrorKind::ResourceBusy);
    churn(&first);
    assert_eq!(read(&path).lines().count(), 5);
    drop(first);
    let _second = logging_to(&path).build().unwrap();
    assert_eq!(read(&path), "Thread,Time,Action,Pointer,Size,Stream\n");
}

#[test]
fn a_bad_path_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let missing = folder.path().join("missing/log.csv");
    assert_eq!(refusal(logging_to(&missing), &missing), ErrorKind::NotFound);
    assert_eq!(refusal(logging_to(folder.path()), folder.path()), ErrorKind::IsADirectory);
}

#[test]
fn a_pool_that_cannot_be_built_leaves_an_earlier_log_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (path, missing) = (folder.path().join("one.csv"), folder.path().join("missing/log.csv"));
    std::fs::write(&path, "earlier").unwrap();
    for builder in [
        logging_to(&path).log_allocations(Gpu, &missing),
        logging_to(&missing).log_allocations(Gpu, &path),
        logging_to(&path).reserve(Gpu, 1 << 60),
    ] {
        builder.build().unwrap_err();
        assert_eq!(read(&path), "earlier");
    }
}

#[test]
fn any_number_of_pools_may_log_to_a_device() {
    let pools = [(); 2].map(|()| logging_to(Path::new("/dev/null")).build().unwrap());
    assert!(pools.iter().all(|pool| churn(pool).is_empty()));
}

/// Stands in for a full disk. Returns the earlier limit.
fn limit_file_size(bytes: libc::rlim_t) -> libc::rlim_t {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are to live values, and ignoring a signal runs no code.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        assert_eq!(libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit), 0);
        let lower = libc::rlimit { rlim_cur: bytes, ..limit };
        assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &lower), 0);
    }
    limit.rlim_cur
}

#[test]
fn a_full_disk_loses_whole_rows_and_each_loss_is_reported() {
    child::in_child(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log.csv");
        let pool = logging_to(&path).build().unwrap();
        churn(&pool);
        let before = read(&path);

        let room = limit_file_size(before.len() as libc::rlim_t + 20);
        let errors = churn(&pool);
        assert_eq!((errors.len(), read(&path)), (2, before));
        assert!(errors.get(0).unwrap().text().contains("log.csv` cannot be written"), "{errors:?}");

        limit_file_size(room);
        assert!(churn(&pool).is_empty());
        let cells: Vec<_> = read(&path).lines().map(|row| row.split(',').count()).collect();
        assert_eq!(cells, [6; 5]);
    });
}
