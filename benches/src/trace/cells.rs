//! The values in a log's cells, as RMM, the pool and spreadsheets spell them.

use anyhow::{Context, Result, bail};

/// What a row records.
#[derive(Clone, Copy)]
pub enum Action {
    Allocate,
    Free,
    Failure,
}

pub fn action(text: &str) -> Result<Action> {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    Ok(match words.to_lowercase().as_str() {
        "allocate" => Action::Allocate,
        "free" => Action::Free,
        "allocate failure" => Action::Failure,
        _ => bail!("unknown Action `{text}`; expected `allocate`, `free` or `allocate failure`"),
    })
}

/// RMM prints pointers and streams in hexadecimal, and null in the C library's way.
pub fn handle(column: &str, text: &str) -> Result<u64> {
    let lower = text.to_lowercase();
    let digits = if lower == "(nil)" { "0" } else { lower.strip_prefix("0x").unwrap_or(&lower) };
    let handle = u64::from_str_radix(without_zero_fraction(digits), 16);
    handle.ok().with_context(|| format!("{column} `{text}` is not hexadecimal"))
}

/// Exponents are refused, since a spreadsheet has often rounded what it shows with one.
pub fn size(text: &str) -> Result<usize> {
    without_zero_fraction(text).parse().ok().with_context(|| {
        format!(
            "Size `{text}` is not a byte count; write it in plain digits, with no unit, exponent \
             or thousands separator"
        )
    })
}

/// Makes `4096` of `4096.0` or `4096,00`. `4.000` is left, as it may be four thousand.
fn without_zero_fraction(text: &str) -> &str {
    match text.split_once(['.', ',']) {
        Some((whole, fraction)) if whole.len() <= 3 && whole != "0" && fraction.len() == 3 => text,
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => text,
    }
}
