//! Pages from the operating system.
//!
//! Each unsafe function needs its range to be the caller's own, and unused.

pub use os::*;

#[cfg(unix)]
mod os {
    use crate::driver::GRANULE;
    use crate::{Error, Result};
    use libc::{MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, c_void};
    use std::{io, ptr};

    fn at(address: usize) -> *mut c_void {
        ptr::with_exposed_provenance_mut(address)
    }

    fn check(succeeded: bool, action: &'static str) -> Result<()> {
        if succeeded { Ok(()) } else { Err(Error::io(action, &io::Error::last_os_error())) }
    }

    pub fn physical_memory() -> usize {
        // SAFETY: `sysconf` has no preconditions.
        let (pages, size) =
            unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
        (pages as usize).saturating_mul(size as usize)
    }

    /// Addresses aligned for huge pages. `size` is a multiple of [`GRANULE`].
    pub fn reserve(size: usize) -> Result<usize> {
        let padded = size.saturating_add(GRANULE);
        let flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), padded, PROT_NONE, flags, -1, 0) };
        check(mapping != MAP_FAILED, "reserve addresses")?;
        let first = mapping.expose_provenance();
        let start = first.next_multiple_of(GRANULE);
        // SAFETY: both ends are padding of the new mapping.
        unsafe {
            release(first, start - first);
            release(start + size, first + padded - (start + size));
        }
        Ok(start)
    }

    pub unsafe fn release(start: usize, size: usize) {
        if size > 0 {
            // SAFETY: the range is ours and no longer used.
            unsafe { libc::munmap(at(start), size) };
        }
    }

    pub unsafe fn commit(start: usize, size: usize) -> Result<()> {
        // SAFETY: the range is reserved by us and holds nothing yet.
        let status = unsafe { libc::mprotect(at(start), size, libc::PROT_READ | libc::PROT_WRITE) };
        check(status == 0, "commit memory")?;
        prefer_huge(start, size);
        Ok(())
    }

    fn prefer_huge(start: usize, size: usize) {
        #[cfg(target_os = "linux")]
        // SAFETY: advice on our own range; it changes no contents, and may be ignored.
        unsafe {
            libc::madvise(at(start), size, libc::MADV_HUGEPAGE)
        };
    }

    /// Returns the pages, unlocked, and keeps the addresses.
    pub unsafe fn decommit(start: usize, size: usize) -> Result<()> {
        let flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE | MAP_FIXED;
        // SAFETY: the range is ours and no longer used, so it may be replaced.
        let mapping = unsafe { libc::mmap(at(start), size, PROT_NONE, flags, -1, 0) };
        check(mapping != MAP_FAILED, "return memory")
    }

    pub fn allocate(size: usize) -> Result<usize> {
        let start = reserve(size.next_multiple_of(GRANULE))?;
        // SAFETY: the range was just reserved.
        unsafe { commit(start, size).inspect_err(|_| free(start, size)) }?;
        Ok(start)
    }

    /// Zeroes, aligned to a page, that take memory only where they are written.
    pub fn allocate_zeroed(size: usize) -> Option<usize> {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE);
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), size, access, flags, -1, 0) };
        check(mapping != MAP_FAILED, "map a table").ok()?;
        #[cfg(target_os = "linux")]
        // SAFETY: advice on our own range. One write would otherwise take a huge page.
        unsafe {
            libc::madvise(mapping, size, libc::MADV_NOHUGEPAGE)
        };
        Some(mapping.expose_provenance())
    }

    pub use release as free_zeroed;

    pub unsafe fn free(start: usize, size: usize) {
        // SAFETY: the caller's promise; `allocate` reserved this much.
        unsafe { release(start, size.next_multiple_of(GRANULE)) };
    }

    /// Whether the system let us lock the pages.
    pub fn lock(start: usize, size: usize) -> bool {
        // SAFETY: locking our own pages changes no contents.
        unsafe { libc::mlock(at(start), size) == 0 }
    }

    /// After a fork, copy-on-write could move the parent off the pages that the GPU knows.
    pub fn keep_from_children(start: usize, size: usize) {
        #[cfg(target_os = "linux")]
        // SAFETY: advice on our own range; it changes nothing in this process.
        unsafe {
            libc::madvise(at(start), size, libc::MADV_DONTFORK)
        };
    }

    /// Gives back the whole pages of a range from [`allocate_zeroed`], which may then read as zero.
    pub unsafe fn discard(start: usize, size: usize) {
        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (first, end) = (start.next_multiple_of(page), start + size);
        if first + page <= end {
            // SAFETY: the caller's promise.
            unsafe { libc::madvise(at(first), (end - first) / page * page, libc::MADV_DONTNEED) };
        }
    }
}

/// Without `mmap` there are no address ranges, so pools grow by separate allocations.
#[cfg(not(unix))]
mod os {
    use crate::{Error, Result};
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::io::ErrorKind;

    const NO_RANGES: Error = Error::Io { action: "map memory", kind: ErrorKind::Unsupported };
    const NO_MEMORY: Error = Error::Io { action: "allocate", kind: ErrorKind::OutOfMemory };
    const PAGE: usize = 4096;

    pub fn physical_memory() -> usize {
        isize::MAX as usize
    }

    pub fn reserve(_size: usize) -> Result<usize> {
        Err(NO_RANGES)
    }

    pub unsafe fn release(_start: usize, _size: usize) {}

    pub unsafe fn commit(_start: usize, _size: usize) -> Result<()> {
        Err(NO_RANGES)
    }

    pub unsafe fn decommit(_start: usize, _size: usize) -> Result<()> {
        Err(NO_RANGES)
    }

    pub fn allocate(size: usize) -> Result<usize> {
        let layout = Layout::from_size_align(size, PAGE).map_err(|_| NO_MEMORY)?;
        // SAFETY: pools never ask for 0 bytes.
        let start = unsafe { System.alloc(layout) };
        if start.is_null() { Err(NO_MEMORY) } else { Ok(start.expose_provenance()) }
    }

    pub unsafe fn free(start: usize, size: usize) {
        let start = std::ptr::with_exposed_provenance_mut(start);
        // SAFETY: `allocate` returned this range with this layout.
        unsafe { System.dealloc(start, Layout::from_size_align_unchecked(size, PAGE)) };
    }

    pub fn lock(_start: usize, _size: usize) -> bool {
        false
    }

    pub fn keep_from_children(_start: usize, _size: usize) {}

    /// Zeroes, which the system's allocator makes lazily where it can.
    pub fn allocate_zeroed(size: usize) -> Option<usize> {
        // SAFETY: no table is empty.
        let start = unsafe { System.alloc_zeroed(Layout::from_size_align(size, PAGE).ok()?) };
        (!start.is_null()).then(|| start.expose_provenance())
    }

    pub use free as free_zeroed;

    pub unsafe fn discard(_start: usize, _size: usize) {}
}

/// Faults in fresh pages on several threads, which is most of the cost of pinning them.
pub unsafe fn touch_in_parallel(start: usize, size: usize) {
    use crate::sync::{CopyPool, Ordering, plain};
    const PAGE: usize = 4096;
    const SHARE: usize = 4 * super::GRANULE;
    let taken = plain::AtomicUsize::new(0);
    let touch = || {
        while let first = taken.fetch_add(SHARE, Ordering::Relaxed)
            && first < size
        {
            for offset in (first..size.min(first + SHARE)).step_by(PAGE) {
                let byte = std::ptr::with_exposed_provenance_mut::<u8>(start + offset);
                // SAFETY: the range is committed and unused, and each share has one thread.
                unsafe { byte.write_volatile(0) };
            }
        }
    };
    // If no thread can start, this one touches every page.
    let mut pool = CopyPool::for_cores(size / SHARE);
    pool.run(usize::MAX, touch).unwrap_or_else(|_| touch());
}
