//! Rejects host address ranges that the driver may hang on while it pins them.

use crate::{Backend, Error, Result};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

/// Fails if `range` overlaps a private read-only mapping. Programs have hung on registering one. The
/// likely cause is that its pages are copy-on-write, yet cannot be written to make the copy to pin.
pub fn check_registrable(backend: Backend, range: Range<usize>) -> Result<()> {
    // The host back end has no driver to call.
    if !cfg!(target_os = "linux") || backend == Backend::Host || range.is_empty() {
        return Ok(());
    }
    let reason = "cannot register a private read-only mapping: map the file as shared or writable, \
                  or upload it with a `Stager`";
    match overlaps_private_read_only(range) {
        Ok(false) => Ok(()),
        Ok(true) => Err(Error::InvalidArgument { reason }),
        Err(error) => Err(Error::io("read /proc/self/maps", &error)),
    }
}

fn overlaps_private_read_only(range: Range<usize>) -> io::Result<bool> {
    // Split as bytes, since a path need not be UTF-8. The lines are sorted by address.
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let (mapping, is_private_read_only) =
            parse_mapping(&String::from_utf8_lossy(&line?)).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.start >= range.end {
            break;
        }
        if is_private_read_only && mapping.end > range.start {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Parses `7f00-7f80 r--p ...` into the address range and whether it is private and read-only.
fn parse_mapping(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.split(['-', ' ']);
    let mut parse_address = || usize::from_str_radix(fields.next()?, 16).ok();
    let permissions = line.split(' ').nth(1)?.as_bytes();
    Some((parse_address()?..parse_address()?, matches!(permissions, [_, b'-', _, b'p'])))
}
