//! How much host memory this process may use before the kernel kills it.

use super::pages;
use crate::sync::{Ordering::Relaxed, plain};

/// The machine's memory, or the tightest limit among the process's cgroups. It is read once, since
/// a sealed pool asks too and may not use the heap.
pub fn allowed_memory() -> usize {
    // No lock, which a fork could leave taken. Threads that race find the same answer.
    static ALLOWED: plain::AtomicUsize = plain::AtomicUsize::new(0);
    if ALLOWED.load(Relaxed) == 0 {
        ALLOWED.store(pages::physical_memory().min(limit().unwrap_or(usize::MAX)), Relaxed);
    }
    ALLOWED.load(Relaxed)
}

#[cfg(not(target_os = "linux"))]
fn limit() -> Option<usize> {
    None
}

#[cfg(target_os = "linux")]
fn limit() -> Option<usize> {
    use procfs_core::{FromRead, ProcessCGroups, process::MountInfo};
    use std::{fs, path::Path};

    let groups = ProcessCGroups::from_file("/proc/self/cgroup").ok()?.0;
    let limit_under = |mount: MountInfo| {
        let (controller, file) = match &*mount.fs_type {
            "cgroup2" => (None, "memory.max"),
            "cgroup" if mount.super_options.contains_key("memory") => {
                (Some("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let group = groups.iter().find(|group| match controller {
            Some(name) => group.controllers.iter().any(|known| known == name),
            None => group.hierarchy == 0,
        })?;
        // A container's mount shows only its own part of the tree.
        let path = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        // A parent's limit binds its children. No limit reads "max", or has no file.
        let read = |level| fs::read_to_string(mount.mount_point.join(level).join(file)).ok();
        path.ancestors().filter_map(|level| read(level)?.trim().parse::<usize>().ok()).min()
    };
    // Line by line, so that one oddly named mount does not hide the rest.
    let mounts = fs::read("/proc/self/mountinfo").ok()?;
    let mounts = String::from_utf8_lossy(&mounts);
    mounts.lines().filter_map(|line| limit_under(MountInfo::from_line(line).ok()?)).min()
}
