//! Blocks that must lie within one piece: `cudaMemset` refuses pinned memory that spans two mappings.
//!
//! The first such request stops the arena mapping, so that it grows by regions. Until its last mapped
//! piece has gone, those requests come here, and pass over the blocks that span a seam.

use super::freeing::{self, Freeing};
use super::growth::release_idle_pieces;
use super::health::Conditions;
use super::parts::Parts;
use super::request::Caller;
use super::space::MAPPED;
use crate::Result;
use crate::heap::{Address, LARGEST_SMALL};

pub fn stop_mapping(parts: &Parts) {
    if parts.health().has_any(Conditions::SEAMS) && parts.space.stop_mapping() {
        parts.health().set(Conditions::SEAMS, false);
    }
}

/// Calls `allocate` until its block of `size` bytes has no seam.
pub fn avoid(
    parts: &Parts,
    size: usize,
    caller: Caller<'_>,
    allocate: impl Fn() -> Result<Address>,
) -> Result<Address> {
    stop_mapping(parts);
    let first = allocate()?;
    if !parts.space.has_seam(first, size) {
        return Ok(first);
    }
    let put_back = |block| {
        parts.health().tolerate(freeing::free(
            parts,
            block,
            caller,
            Freeing::Unused,
            Default::default(),
        ));
    };
    put_back(first);
    if size > LARGEST_SMALL {
        // A region takes the place of idle mappings, rather than adding to them.
        let floor = parts.settings.reservation;
        parts.health().tolerate(release_idle_pieces(
            parts,
            |it| it.span.region == MAPPED,
            0,
            floor,
        ));
    }
    let mut passed = Vec::new();
    let found = loop {
        match allocate() {
            Ok(block) if parts.space.has_seam(block, size) => passed.push(block),
            found => break found,
        }
    };
    passed.into_iter().for_each(put_back);
    found
}
