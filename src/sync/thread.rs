//! std's threads, or loom's.

#[cfg(loom)]
use loom::thread as threads;
#[cfg(not(loom))]
use std::thread as threads;

pub use threads::{JoinHandle, ThreadId, yield_now};

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    let builder = threads::Builder::new().name(name.into());
    // loom's default stack is a few pages.
    if cfg!(loom) { builder.stack_size(1 << 19) } else { builder }.spawn(body)
}

pub fn current_id() -> ThreadId {
    threads::current().id()
}
