//! Reads a log. Rows that are lost or torn are noted, and a value that makes no sense is an error.

use super::cells::{self, Action};
use super::{Flaw, Flaws, HEADER, Recorder, Trace};
use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;
use std::path::Path;

const COLUMNS: [&str; 4] = ["Action", "Pointer", "Size", "Stream"];

impl Trace {
    /// Reads a CSV file with the columns `Action`, `Pointer`, `Size` and `Stream`.
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        // A byte order mark overrides the encoding.
        let read = || Self::parse(&name, &encoding_rs::UTF_8.decode(&std::fs::read(path)?).0);
        read().with_context(|| path.display().to_string())
    }

    /// As [`load`](Self::load), from text.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        // The CSV reader counts only line feeds as lines.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let (header, mut flaws) = (Header::find(&text)?, Flaws::default());
        for (above, line) in text.lines().zip(1..header.line) {
            if above.contains("0x") && (above.contains("allocate") || above.contains("free")) {
                flaws.add(Flaw::AboveHeader, line);
            }
        }

        let body = text.splitn(header.line + 1, '\n').nth(header.line).unwrap_or_default();
        let (mut reader, mut record) = (reader(body, header.delimiter), StringRecord::new());
        let mut recorder = Recorder::default();
        while reader.read_record(&mut record)? {
            let start = record.position().expect("the reader sets it");
            // The position stands before any blank lines that the reader then skips.
            let blank = body.bytes().skip(start.byte() as usize).take_while(|&b| b == b'\n');
            let line = header.line + start.line() as usize + blank.count();
            let is_unended = reader.position().byte() == body.len() as u64 && !body.ends_with('\n');
            match add_row(&mut recorder, &header, &record) {
                Ok(flaw) => {
                    let flaw = flaw.or(is_unended.then_some(Flaw::Unended));
                    flaw.into_iter().for_each(|flaw| flaws.add(flaw, line));
                }
                Err(_) if is_unended && header.ends_in_a_bad_cell(&record) => {
                    flaws.add(Flaw::Torn, line);
                }
                Err(error) => return Err(error.context(format!("line {line}"))),
            }
        }
        let trace = Trace { flaws, ..recorder.finish(name) };
        let notes: String = trace.flaws.notes().map(|note| format!("; {note}")).collect();
        ensure!(!trace.ops.is_empty(), "no allocations{notes}");
        Ok(trace)
    }
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    builder.from_reader(text.as_bytes())
}

/// The row that names the columns.
struct Header {
    /// Counted from 1.
    line: usize,
    delimiter: u8,
    /// How many cells it has.
    width: usize,
    /// Where each of [`COLUMNS`] is.
    places: [usize; 4],
}

impl Header {
    /// Looks past titles and remarks. The error is about the line that came nearest.
    fn find(text: &str) -> Result<Self> {
        let (mut most, mut nearest) = (1, None);
        for (row, line) in text.lines().zip(1..) {
            let lower = row.to_lowercase();
            let named = COLUMNS.iter().filter(|name| lower.contains(&name.to_lowercase())).count();
            if named > most || named == COLUMNS.len() {
                match Self::parse(row, line) {
                    Ok(header) => return Ok(header),
                    Err(error) => (most, nearest) = (named, Some((error, line))),
                }
            }
        }
        match nearest {
            Some((error, line)) => Err(error.context(format!("line {line}"))),
            None if text.trim().is_empty() => bail!("the file is empty"),
            None => bail!(
                "no header like `{HEADER}`; a log is CSV text, so unpack a compressed one, and \
                 save a workbook as CSV"
            ),
        }
    }

    fn parse(row: &str, line: usize) -> Result<Self> {
        let delimiter = csv_nose::Sniffer::new().sniff_bytes(row.as_bytes())?.dialect.delimiter;
        let names = reader(row, delimiter).into_records().next().transpose()?.unwrap_or_default();
        let mut places = [0; 4];
        for (place, column) in places.iter_mut().zip(COLUMNS) {
            let mut found = (0..names.len()).filter(|&at| names[at].eq_ignore_ascii_case(column));
            *place = found.next().with_context(|| {
                format!("no {column} column in `{row:.200}`; expected a header like `{HEADER}`")
            })?;
            ensure!(found.next().is_none(), "two {column} columns");
        }
        Ok(Self { line, delimiter, width: names.len(), places })
    }

    /// The cells under [`COLUMNS`], unless one is missing or the row runs past the header.
    fn cells<'a>(&self, record: &'a StringRecord) -> Option<[&'a str; 4]> {
        let [action, pointer, size, stream] = self.places.map(|place| record.get(place));
        let fits = record.iter().skip(self.width).all(str::is_empty);
        fits.then_some([action?, pointer?, size?, stream?])
    }

    /// Whether a cut in the row's last cell would explain why it cannot be read.
    fn ends_in_a_bad_cell(&self, record: &StringRecord) -> bool {
        let Some([action, pointer, size, stream]) = self.cells(record) else { return false };
        let is_bad = [
            cells::action(action).is_err(),
            cells::handle("Pointer", pointer).is_err(),
            cells::size(size).is_err(),
            cells::handle("Stream", stream).is_err(),
        ];
        self.places.iter().zip(is_bad).any(|(place, is_bad)| is_bad && place + 1 == record.len())
    }
}

fn add_row(recorder: &mut Recorder, header: &Header, row: &StringRecord) -> Result<Option<Flaw>> {
    if row.iter().all(str::is_empty) {
        return Ok(None);
    }
    // Only a remark may span lines. An open quote would swallow the rows after it.
    let swallows = |cell: &str| cell.contains('\n') && cell.contains("0x");
    ensure!(!row.iter().any(swallows), "a quote is not closed");
    let Some([action, pointer, size, stream]) = header.cells(row) else {
        return Ok(Some(Flaw::Torn));
    };
    if action.is_empty() && pointer.is_empty() || action.eq_ignore_ascii_case(COLUMNS[0]) {
        return Ok(Some(Flaw::NoOperation));
    }
    let (action, stream) = (cells::action(action)?, cells::handle("Stream", stream)?);
    // A request that failed is often so large that a spreadsheet has rounded it.
    if matches!(action, Action::Failure) {
        return Ok(None);
    }
    let (block, size) = (cells::handle("Pointer", pointer)?, cells::size(size)?);
    Ok(match (action, recorder.size_of(block)) {
        // RMM logs empty buffers, which all share the null pointer.
        (Action::Allocate, _) | (_, None) if size == 0 => None,
        (Action::Allocate, live) => {
            recorder.free_in_place(block);
            recorder.allocate(block, size, stream)?;
            live.map(|_| Flaw::NoFree)
        }
        (_, None) => Some(Flaw::NoAllocation),
        (_, Some(allocated)) => {
            recorder.free(block, stream)?;
            (size != allocated).then_some(Flaw::OtherSize)
        }
    })
}
