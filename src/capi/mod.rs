//! The C interface, which `include/streamalloc.h` declares and documents.
//! It stands on the crate's public API alone.
//!
//! Every exported function is `unsafe` on the header's terms: a pointer is null or valid, a stream
//! is alive during the call, and a freed block is the caller's. Pointers that C lends arrive as
//! `Option<&T>`, and handles that it gives up as `Option<Box<T>>`.

mod blocks;
mod boundary;
mod pool;
#[cfg(test)]
mod tests;
mod torch;
