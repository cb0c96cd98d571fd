//! What happens to a pool's memory when its last handle goes.

use super::deferred_release::MAX_RELEASE_POLL_INTERVAL;
use super::recorder::{Severity, report_message};
use super::{Core, LiveBlock};
use crate::Error;
use crate::arena::{Arena, Freeing};
use crate::stream::close;
use crate::sync::{Arc, scale_interval};
use std::time::Duration;

/// Reports leaks, waits for queued work and releases the memory.
pub fn shut_down(core: Arc<Core>) {
    core.deferred_releases.flush();
    core.device_context().stop_threads();
    core.idle_stream.get().into_iter().for_each(|stream| close(stream, || ()));
    core.journals.iter().flatten().for_each(|journal| journal.lock().release());
    for arena in &core.arenas {
        arena.health().unseal();
        free_leaks(&core, arena);
    }
    release_memory(core, Duration::ZERO);
}

fn free_leaks(core: &Core, arena: &Arena) {
    const LISTED: usize = 10;
    let leaks = arena.live_blocks();
    if leaks.is_empty() {
        return;
    }
    let (placement, bytes) = (arena.settings().placement, leaks.iter().map(|leak| leak.size).sum());
    Error::Leak { placement, blocks: leaks.len(), bytes }.report_to(&*core.recorder);
    for leak in leaks.iter().take(LISTED) {
        let leak = LiveBlock::new(core, placement, leak);
        report_message(&*core.recorder, Severity::Warning, format_args!("leaked: {leak}"));
    }
    for leak in leaks {
        // A free without a stream waits for every stream.
        drop(arena.take_recorded_streams(leak.start));
        let freed =
            arena.free(leak.start, core.streamless(), Freeing::NotStarted, Default::default());
        _ = core.conclude(arena, freed, &*core.recorder);
    }
}

/// Releases what it can now, and the rest in the background as the graphs and captures that need it
/// end. After other failures, which are reported, it tries again in `retry_delay`.
fn release_memory(core: Arc<Core>, retry_delay: Duration) {
    // After a reset there is no work to wait for, and the memory goes with the core.
    let is_reset = |core: &Core| core.driver().check_not_reset().is_err();
    let is_done =
        |arena: &Arena| arena.health().lost().is_some() || arena.stats().reserved_bytes == 0;
    // A second round gets past a transient failure.
    let trim = |_| {
        _ = core.for_each_arena(|arena| if is_done(arena) { Ok(()) } else { arena.trim(0) });
        core.arenas.iter().all(|arena| is_done(arena))
    };
    if is_reset(&core) || (0..2).any(trim) {
        return;
    }
    let get_held_bytes =
        |core: &Core| core.arenas.iter().map(|it| it.stats().graph_held_bytes).sum::<usize>();
    let (held_bytes, polled, context) =
        (get_held_bytes(&core), core.clone(), core.device_context().clone());
    let poll = move |age| {
        let is_due =
            if held_bytes > 0 { get_held_bytes(&polled) < held_bytes } else { age >= retry_delay };
        let is_ready =
            is_reset(&polled) || (is_due && polled.device_context().is_capturing() != Ok(true));
        (!is_ready).then(|| scale_interval(age, MAX_RELEASE_POLL_INTERVAL))
    };
    let next_delay =
        if held_bytes > 0 { retry_delay } else { 2 * retry_delay + MAX_RELEASE_POLL_INTERVAL };
    let recorder = core.recorder.clone();
    let scheduled = context.spawn_when(&mut None, poll, move || release_memory(core, next_delay));
    scheduled.unwrap_or_else(|error| error.report_to(&*recorder));
}
