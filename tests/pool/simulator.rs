//! The simulator's own controls, which other tests lean on.

use std::alloc::Layout;
use std::sync::{Arc, Mutex};
use streamalloc::sim::{Outstanding, Simulator};
use streamalloc::{DriverError, Error, MemoryPool, Stream, StreamOrderedAllocator};

fn setup() -> (Simulator, MemoryPool, Stream) {
    let simulator = Simulator::new();
    let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
    let stream = pool.create_stream().unwrap();
    (simulator, pool, stream)
}

fn failed(call: &'static str, code: i32) -> Result<(), Error> {
    Err(DriverError { call, code }.into())
}

#[test]
fn a_named_failure_skips_other_calls_and_fires_once() {
    let (simulator, pool, stream) = setup();
    let failure = simulator.fail_next("record", 999);
    pool.create_stream().unwrap();
    assert!(!failure.happened());
    assert_eq!(stream.synchronize(), failed("record", 999));
    assert!(failure.happened());
    assert_eq!(stream.synchronize(), Ok(()));
}

#[test]
fn named_failures_fire_in_turn_unless_dropped() {
    let (simulator, _pool, stream) = setup();
    let [_first, second, _third] = [1, 2, 3].map(|code| simulator.fail_next("record", code));
    drop(second);
    let results = [(); 3].map(|()| stream.synchronize());
    assert_eq!(results, [failed("record", 1), failed("record", 3), Ok(())]);
}

#[test]
fn an_unknown_call_name_panics() {
    let uses: [fn(&Simulator); 3] = [
        |simulator| drop(simulator.fail_next("recrod", 999)),
        |simulator| drop(simulator.trap("recrod")),
        |simulator| _ = simulator.calls("recrod"),
    ];
    for misspell in uses {
        let panic = std::panic::catch_unwind(|| misspell(&Simulator::new())).unwrap_err();
        let message = panic.downcast_ref::<String>().unwrap();
        assert!(message.contains("no call named \"recrod\"") && message.contains("record_device"));
    }
}

#[test]
fn reserved_addresses_are_outstanding_until_released() {
    let (simulator, pool, stream) = setup();
    let layout = Layout::new::<u64>();
    let block = pool.device().allocate(layout, &stream).unwrap();
    let Outstanding { addresses, bytes, .. } = simulator.outstanding();
    assert!(addresses >= bytes && bytes > 0);
    // SAFETY: it was just allocated, and is not used.
    unsafe { pool.device().deallocate(block, layout, &stream) }.unwrap();
    drop((pool, stream));
    assert_eq!(simulator.outstanding(), Outstanding::default());
}

#[test]
fn a_reused_handle_does_not_inherit_the_old_streams_work() {
    let (simulator, pool, old) = setup();
    let ran = Arc::new(Mutex::new(Vec::new()));
    let launch = |stream: &Stream, name| {
        let ran = ran.clone();
        simulator.launch(stream, move || ran.lock().unwrap().push(name)).unwrap();
    };
    let (stall, handle) = (simulator.stall(&old).unwrap(), old.as_raw());
    launch(&old, "old");
    drop(old);
    let new = pool.create_stream().unwrap();
    assert_eq!(new.as_raw(), handle);
    launch(&new, "new");
    drop(stall);
    assert_eq!(*ran.lock().unwrap(), ["new", "old"]);
}
