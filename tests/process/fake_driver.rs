//! The CUDA back end against driver libraries that are absent, broken or old. These need `cc`.

use crate::child::{in_child, in_child_with};
use crate::logger;
use crate::support::subject::{KIB, MIB, Subject};
use libloading::Library;
use std::process::Command;
use std::sync::Mutex;
use streamalloc::MemoryPlacement::{self, CpuPinned, Gpu};
use streamalloc::{Backend, DriverError, Error, MemoryPool};

const LIBRARY: &str = "libcuda.so.1";

/// Runs `body` in a child process whose driver is `fake_cuda.c`, compiled with `flags`.
pub fn with_driver(flags: &[&str], body: impl FnOnce()) {
    let compile = |child: &mut Command| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("fake.c"), include_str!("fake_cuda.c")).unwrap();
        std::fs::write(folder.path().join("fake_modern.c"), include_str!("fake_modern.c")).unwrap();
        let mut cc = Command::new("cc");
        cc.current_dir(&folder).args(["-shared", "-fPIC", "fake.c", "-o", LIBRARY]).args(flags);
        assert!(cc.status().unwrap().success());
        child.env("LD_LIBRARY_PATH", folder.path());
        folder
    };
    in_child_with(compile, body);
}

fn driver() -> Option<Library> {
    // SAFETY: a CUDA driver's initialisers are safe to run, and the fake has none.
    unsafe { Library::new(LIBRARY) }.ok()
}

/// Reads one of the fake's counters.
pub fn ask(function: &str) -> usize {
    call(function, [0, 0])
}

/// Calls a `fake_` function, which ignores the arguments that it has no use for.
pub fn call(function: &str, [first, second]: [usize; 2]) -> usize {
    // Unloading the fake would forget its switches.
    let driver = std::mem::ManuallyDrop::new(driver().unwrap());
    // SAFETY: each takes at most two words, in registers, and returns one.
    unsafe { driver.get::<extern "C" fn(usize, usize) -> usize>(function).unwrap()(first, second) }
}

fn assert_falls_back_to_the_host(reason: &'static str) {
    static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    logger::install(log::LevelFilter::Info, |line| {
        LINES.lock().unwrap().push(line.args().to_string())
    });
    assert_eq!(MemoryPool::new().unwrap().backend(), Backend::Host);
    assert_eq!(*LINES.lock().unwrap(), [format!("using the host back end: {reason}")]);
    let demanded = MemoryPool::builder().device(0).build();
    assert_eq!(demanded.unwrap_err(), Error::NoDevice { device: 0, reason });
    Subject::new(MemoryPool::builder()).on_new_stream(CpuPinned).churn(1, KIB);
}

#[test]
fn without_a_driver_the_pool_uses_the_host_and_says_so() {
    // An installed driver cannot be hidden from the loader.
    if driver().is_none() {
        in_child(|| assert_falls_back_to_the_host("no CUDA driver is installed"));
    }
}

#[test]
fn the_link_stub_counts_as_no_driver() {
    with_driver(&["-DINIT=34"], || {
        assert_falls_back_to_the_host("the CUDA library is a link stub")
    });
}

#[test]
fn a_driver_without_a_device_counts_as_none() {
    with_driver(&["-DINIT=100"], || assert_falls_back_to_the_host("the driver has no such device"));
}

#[test]
fn a_driver_that_cannot_start_is_an_error() {
    with_driver(&["-DINIT=803"], || {
        let broken = Error::Driver(DriverError { call: "cuInit", code: 803 });
        assert_eq!(MemoryPool::new().unwrap_err(), broken);
    });
}

#[test]
fn a_driver_that_cannot_be_loaded_is_an_error() {
    // An object file, where the loader expects a library.
    with_driver(&["-c"], || {
        let error = MemoryPool::new().unwrap_err();
        assert!(matches!(error, Error::UnloadableDriver { reason } if reason.contains(LIBRARY)));
    });
}

#[test]
fn a_driver_that_lacks_an_essential_function_is_an_error() {
    with_driver(&["-DBARE"], || {
        assert_eq!(MemoryPool::new().unwrap_err(), Error::MissingSymbol { symbol: "cuDeviceGet" });
    });
}

/// Allocates and frees every placement in every way, then drops the pool.
fn exercise(subject: Subject) {
    let default = subject.default_stream().unwrap();
    for placement in MemoryPlacement::ALL {
        let routes = [&subject.routes(placement)[..], &[subject.route(placement, Some(&default))]];
        for route in routes.concat() {
            route.free_all([100, 3 * MIB].map(|size| route.allocate(size).filled(7)));
        }
    }
    assert!(ask("fake_objects") > 0);
    subject.assert_clean();
    drop((subject, default));
    assert_eq!(ask("fake_objects"), 0);
}

#[test]
fn an_old_driver_gets_the_older_routes() {
    with_driver(&[], || {
        let subject = Subject::new(MemoryPool::builder().reserve(Gpu, MIB).reserve(CpuPinned, MIB));
        assert_eq!(subject.backend(), Backend::Cuda { device: 0 });
        exercise(subject);
        assert!(ask("fake_synchronizations") > 0, "frees without a stream wait for the context");
        assert_eq!(ask("fake_current_context"), 0);
    });
}

#[test]
fn a_thread_on_another_device_can_use_the_pool_and_keeps_its_context() {
    const DEVICE_0: usize = 100;
    with_driver(&[], || {
        let subject = Subject::new(MemoryPool::builder().device(1));
        let route = subject.on_new_stream(Gpu);
        let block = route.allocate(MIB);
        let elsewhere = move || {
            let driver = driver().unwrap();
            // SAFETY: this is the function's type.
            let push = unsafe { driver.get::<extern "C" fn(usize) -> i32>("cuCtxPushCurrent_v2") };
            push.unwrap()(DEVICE_0);
            route.free(block);
            drop(route);
            exercise(subject);
            assert_eq!(ask("fake_current_context"), DEVICE_0);
        };
        std::thread::spawn(elsewhere).join().unwrap();
        let missing = MemoryPool::builder().device(2).build();
        assert!(matches!(missing, Err(Error::NoDevice { device: 2, .. })));
    });
}

#[test]
fn host_pinned_memory_is_locked_where_allowed_and_reported_where_not() {
    in_child(|| {
        let locked_kib = || -> usize {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find_map(|line| line.strip_prefix("VmLck:"));
            line.map_or(0, |line| line.trim_end_matches("kB").trim().parse().unwrap())
        };
        let route = Subject::new(MemoryPool::builder().host_only()).route(CpuPinned, None);
        // The second is over the usual allowance of 8 MiB.
        for size in [2 * MIB, 32 * MIB] {
            route.churn(1, size);
            let stats = route.stats();
            assert_eq!(locked_kib() * KIB + stats.unlocked_bytes, stats.reserved_bytes);
        }
        route.subject.assert_clean();
        assert_eq!((locked_kib(), route.stats().unlocked_bytes), (0, 0));
    });
}
