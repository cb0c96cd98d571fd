//! Which memory mappings `register` accepts.

#![cfg(target_os = "linux")]

use crate::support::Rig;
use memmap2::{MmapMut, MmapOptions};
use std::fs::File;
use std::io::Write;
use streamalloc::{Error, MemoryPool};

on_simulator_and_gpu!(
    private_read_only_mappings_are_rejected_before_any_driver_call,
    shared_and_writable_mappings_are_registered,
);

/// A multiple of every page size.
const SIZE: usize = 64 << 10;

fn create_file() -> File {
    // The name appears in `/proc/self/maps`, and is not UTF-8.
    let prefix: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(b"\xff r--p ");
    let mut file = tempfile::NamedTempFile::with_prefix(prefix).unwrap().into_file();
    file.write_all(&[7; SIZE]).unwrap();
    file
}

#[track_caller]
fn assert_rejected(rig: &Rig, owner: impl AsRef<[u8]> + Send + Sync + 'static) {
    let (pool, address) = (rig.pool(), owner.as_ref().as_ptr());
    let rejection = pool.register(owner).expect_err("the mapping was registered");
    let Error::InvalidArgument { reason } = rejection.error else { panic!("{}", rejection.error) };
    assert!(reason.contains("private read-only mapping"), "{reason}");
    assert_eq!(rejection.buffer.as_ref().as_ptr(), address);
    if let Rig::Simulator(simulator) = rig {
        assert_eq!(simulator.calls("register"), 0);
    }
}

fn private_read_only_mappings_are_rejected_before_any_driver_call(rig: &Rig) {
    // SAFETY: nothing else has the file open.
    assert_rejected(rig, unsafe { MmapOptions::new().map_copy_read_only(&create_file()) }.unwrap());
    assert_rejected(rig, MmapMut::map_anon(SIZE).unwrap().make_read_only().unwrap());
    assert_rejected(rig, b"a constant in the executable's read-only segment".as_slice());

    let mut mapping = MmapMut::map_anon(2 * SIZE).unwrap();
    let second_half = mapping[SIZE..].as_mut_ptr().cast();
    // SAFETY: the range is in `mapping`, which is only read from here on.
    assert_eq!(unsafe { libc::mprotect(second_half, SIZE, libc::PROT_READ) }, 0);
    let mapping = bytes::Bytes::from_owner(mapping);
    assert_rejected(rig, mapping.slice(..=SIZE));
    rig.pool().register(mapping.slice(..SIZE)).unwrap();
}

#[track_caller]
fn assert_uploads(rig: &Rig, owner: impl AsRef<[u8]> + Send + Sync + 'static) {
    let pool = rig.pool();
    let gpu = pool.bind(&pool.create_stream().unwrap());
    let buffer = gpu.upload(pool.register(owner).unwrap()).unwrap();
    assert!(gpu.download(&buffer).unwrap().wait().unwrap() == [7; SIZE]);
}

fn shared_and_writable_mappings_are_registered(rig: &Rig) {
    // SAFETY: nothing else has the file open.
    assert_uploads(rig, unsafe { MmapOptions::new().map(&create_file()) }.unwrap());
    // SAFETY: as above.
    assert_uploads(rig, unsafe { MmapOptions::new().map_copy(&create_file()) }.unwrap());
}

#[test]
fn the_host_back_end_accepts_private_read_only_mappings() {
    let pool = MemoryPool::builder().host_only().build().unwrap();
    assert_eq!(*pool.register(b"constant".as_slice()).unwrap(), *b"constant");
}
