//! Registering memory whose earlier registration is still being released.

use crate::concurrency::{join_with_timeout, wait_until};
use crate::lane::*;
use crate::support::Rig;
use std::io::ErrorKind::TimedOut;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};
use streamalloc::Error;

on_simulator_and_gpu!(registration_times_out_behind_a_stalled_upload_and_succeeds_after_it);

fn registration_times_out_behind_a_stalled_upload_and_succeeds_after_it(rig: &Rig) {
    const RECLAIM_TIMEOUT: Duration = Duration::from_millis(100);
    let pool = rig.builder().reclaim_timeout(RECLAIM_TIMEOUT).build().unwrap();
    let (origin, owner) = (Lane::new(&pool), Arc::<[u32]>::from([9; LEN]));
    let register = || pool.register::<u32, _>(owner.clone());
    let (registered, mut target) = (register().unwrap(), origin.zeroed(LEN));
    thread::scope(|scope| {
        let _stall = rig.stall(&origin.stream);
        drop(target.upload(.., registered).unwrap());
        let start = Instant::now();
        let refusal = join_with_timeout(scope.spawn(register)).unwrap_err();
        assert!(matches!(refusal.error, Error::Io { kind: TimedOut, .. }), "{refusal}");
        assert!(start.elapsed() >= RECLAIM_TIMEOUT);
        assert!(Arc::ptr_eq(&refusal.buffer, &owner));
    });
    assert_all(&origin.read(&target), 9);

    // The release runs on another thread, which may itself take longer than `RECLAIM_TIMEOUT`.
    let mut result = register();
    wait_until(|| {
        let has_timed_out =
            result.as_ref().is_err_and(|it| matches!(it.error, Error::Io { kind: TimedOut, .. }));
        if has_timed_out {
            result = register();
        }
        !has_timed_out
    });
    target.zero(..).unwrap();
    drop(target.upload(.., result.unwrap()).unwrap());
    assert_all(&origin.read(&target), 9);
}
