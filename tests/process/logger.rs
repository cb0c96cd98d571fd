//! The process's logger, which is the default recorder.

use crate::child::in_child;
use crate::support::subject::{KIB, MIB};
use crate::support::target::Target;
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::sync::{Mutex, OnceLock};
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::allocator_api2::vec::Vec as VecIn;
use streamalloc::{MemoryPool, PinnedAllocator, StreamAllocatorAdaptor, sim};

struct Logger<F>(F);

impl<F: Fn(&Record) + Send + Sync> Log for Logger<F> {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if sim::holds_spin_lock() {
            eprintln!("logged under a spin lock: {}", record.args());
        }
        self.0(record);
    }

    fn flush(&self) {}
}

/// For a child process, where a line logged under a spin lock fails the test.
pub fn install(level: LevelFilter, logger: impl Fn(&Record) + Send + Sync + 'static) {
    log::set_logger(Box::leak(Box::new(Logger(logger)))).unwrap();
    log::set_max_level(level);
}

#[test]
fn a_logger_may_allocate_from_the_pool_and_panic() {
    static ADAPTOR: OnceLock<StreamAllocatorAdaptor<PinnedAllocator>> = OnceLock::new();
    static LINES: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());
    in_child(|| {
        install(LevelFilter::Trace, |record| {
            let mut line = VecIn::new_in(ADAPTOR.get().unwrap());
            line.extend_from_slice(record.args().to_string().as_bytes());
            assert!(line.try_reserve(2 * MIB).is_err());
            LINES.lock().unwrap().push((record.level(), String::from_utf8_lossy(&line).into()));
            std::panic::resume_unwind(Box::new(()));
        });
        let builder = Target(None).builder().limit(CpuPinned, MIB);
        let adapt = |pool: MemoryPool| {
            StreamAllocatorAdaptor::new(pool.pinned(), pool.create_stream().unwrap())
        };
        let adaptor = ADAPTOR.get_or_init(|| adapt(builder.clone().build().unwrap()));

        let mut values = VecIn::<u8, _>::with_capacity_in(MIB / 2, adaptor);
        assert!(values.try_reserve(2 * MIB).is_err());
        std::mem::forget(VecIn::<u8, _>::with_capacity_in(KIB, &adapt(builder.build().unwrap())));

        let lines = LINES.lock().unwrap();
        let expected = [
            (
                Level::Error,
                "out of CpuPinned memory (the pool is at its limit): 2097152 bytes requested",
            ),
            (Level::Error, "1 CpuPinned blocks (1024 bytes) were never freed"),
            (Level::Warn, "leaked:"),
        ];
        assert_eq!(lines.len(), expected.len(), "{lines:?}");
        for ((level, line), (expected, start)) in lines.iter().zip(expected) {
            assert!(*level == expected && line.starts_with(start), "{line}");
        }
    });
}
