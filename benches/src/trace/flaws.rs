//! What a damaged log lacks, and what the replay does about it.

use std::collections::BTreeMap;

/// How many lines a note lists.
const LISTED: usize = 5;

/// Something wrong with a row that need not stop a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    /// It is cut short, or has run into the next row.
    Torn,
    /// It is a total, a remark or a second header.
    NoOperation,
    /// It looks like an operation, but stands above the header.
    AboveHeader,
    /// It frees a block that is not live.
    NoAllocation,
    /// It allocates a block that is live.
    NoFree,
    /// It frees a block under another size than it was allocated with.
    OtherSize,
    /// It is the last, and has no line end.
    Unended,
}

impl Flaw {
    fn outcome(self) -> &'static str {
        match self {
            Self::Torn => "skipped: cut short, or with more cells than the header",
            Self::NoOperation => "skipped: not an operation",
            Self::AboveHeader => "skipped: above the header",
            Self::NoAllocation => "skipped: a free whose allocation is not in the log",
            Self::NoFree => "the address is still live, so its lost free is replayed first",
            Self::OtherSize => "freed with another size than was allocated, so rows may be lost",
            Self::Unended => "replayed as it stands, but with no line end it may be cut short",
        }
    }
}

/// The lines of a log that have each flaw.
#[derive(Debug, Default)]
pub struct Flaws(BTreeMap<Flaw, Vec<usize>>);

impl Flaws {
    pub(super) fn add(&mut self, flaw: Flaw, line: usize) {
        self.0.entry(flaw).or_default().push(line);
    }

    /// Each flaw that was found, with its lines, counted from 1.
    pub fn lines(&self) -> impl Iterator<Item = (Flaw, &[usize])> {
        self.0.iter().map(|(&flaw, lines)| (flaw, &lines[..]))
    }

    /// A sentence for each flaw that was found.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.lines().map(|(flaw, lines)| {
            let listed: Vec<_> = lines.iter().take(LISTED).map(usize::to_string).collect();
            let (listed, outcome) = (listed.join(", "), flaw.outcome());
            match lines.len() {
                1 => format!("line {listed}: {outcome}"),
                ..=LISTED => format!("lines {listed}: {outcome}"),
                all => format!("lines {listed} and {} more: {outcome}", all - LISTED),
            }
        })
    }
}
