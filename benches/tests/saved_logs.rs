//! Logs as they reach the replayer: old, damaged, or saved by a spreadsheet.

use std::path::Path;
use std::process::Command;
use streamalloc_benches::trace::{Flaw, Op, Trace};

/// Written by the pool at commit 1de3b43.
const LOG: &str = include_str!("data/version-1.csv");

fn load(bytes: impl AsRef<[u8]>) -> anyhow::Result<Trace> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Trace::load(file.path())
}

fn clean() -> Vec<Op> {
    load(LOG).unwrap().ops
}

fn flaws(trace: &Trace) -> Vec<(Flaw, Vec<usize>)> {
    trace.flaws.lines().map(|(flaw, lines)| (flaw, lines.to_vec())).collect()
}

/// The log with each line, counted from 1, replaced.
fn edited(edit: impl Fn(usize, &str) -> String) -> String {
    LOG.lines().zip(1..).map(|(row, line)| edit(line, row)).collect()
}

fn without(lost: &[usize]) -> String {
    edited(|line, row| if lost.contains(&line) { String::new() } else { format!("{row}\n") })
}

/// Whether the program succeeded, its output and its errors.
fn replay(folder: &Path, arguments: &str) -> (bool, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_replay"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.success(), out, errors)
}

#[test]
fn a_version_1_log_opens_whole() {
    let trace = load(LOG).unwrap();
    let step = |op: &Op| (if op.allocates { 1 } else { -1 } * op.layout.size() as i64, op.stream);
    let steps: Vec<_> = trace.ops.iter().map(step).collect();
    assert_eq!(steps[..5], [(4096, 0), (1000, 1), (-4096, 0), (4096, 0), (3 << 20, 2)]);
    assert_eq!(steps[5..], [(-1000, 0), (-3 << 20, 2), (70_000, 1), (-4096, 1), (-70_000, 1)]);
    assert_eq!(flaws(&trace), []);
}

#[test]
fn a_log_cut_at_any_byte_replays_its_whole_rows_and_names_the_cut_one() {
    let first_row_end = LOG.match_indices('\n').nth(1).unwrap().0;
    for end in first_row_end..LOG.len() {
        let (text, whole) = (&LOG[..end], LOG[..end].matches('\n').count());
        let (trace, cut) = (load(text).unwrap(), whole + 1);
        match &flaws(&trace)[..] {
            [] => assert!(text.ends_with('\n'), "{text}"),
            [(Flaw::Torn, lines)] if *lines == [cut] => {
                assert_eq!(trace.ops, load(&text[..=text.rfind('\n').unwrap()]).unwrap().ops);
            }
            // Only the Stream cell can be cut and still read.
            [(Flaw::Unended, lines)] if *lines == [cut] => {
                assert_eq!(text.lines().last().unwrap().split(',').count(), 6);
            }
            other => panic!("{other:?} in {text}"),
        }
    }
}

#[test]
fn torn_rows_within_a_log_are_skipped() {
    let (short, run_on) = ("1,10:00:00.0,alloc", "1,10:00:00.0,free,0x1,10:00:00.1,free,0x8,8,0x0");
    for torn in [short, run_on, "\0\0\0\0"] {
        let text =
            edited(|n, row| if n == 3 { format!("{row}\n{torn}\n") } else { format!("{row}\n") });
        let trace = load(text).unwrap();
        assert_eq!((flaws(&trace), trace.ops), (vec![(Flaw::Torn, vec![4])], clean()));
    }
}

#[test]
fn a_free_from_before_the_log_began_is_skipped() {
    let trace = load(without(&[2])).unwrap();
    assert_eq!(flaws(&trace), [(Flaw::NoAllocation, vec![3])]);
    assert_eq!(trace.ops, load(without(&[2, 4])).unwrap().ops);
}

#[test]
fn a_lost_free_is_replayed_when_its_address_comes_again() {
    let trace = load(without(&[4])).unwrap();
    assert_eq!((flaws(&trace), trace.ops), (vec![(Flaw::NoFree, vec![4])], clean()));
}

#[test]
fn a_free_of_another_size_gives_lost_rows_away() {
    let trace = load("Action,Pointer,Size,Stream\nallocate,0x100,8,0\nfree,0x100,64,0\n").unwrap();
    assert_eq!((flaws(&trace), trace.ops.len()), (vec![(Flaw::OtherSize, vec![3])], 2));
}

#[test]
fn whichever_rows_are_lost_the_rest_free_each_block_once() {
    for mask in 0..1 << 9 {
        let lost: Vec<_> = (3..=11).filter(|line| mask >> (line - 3) & 1 == 1).collect();
        let trace = Trace::parse("", &without(&lost)).unwrap();
        let mut live = vec![false; trace.slots];
        for op in &trace.ops {
            assert_ne!(std::mem::replace(&mut live[op.slot as usize], op.allocates), op.allocates);
        }
        assert!(!live.contains(&true), "without {lost:?}");
    }
}

#[test]
fn a_version_1_log_with_a_failure_and_blocks_without_a_stream_replays_whole() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    let trace = Trace::load(&data.join("version-1-with-a-failure.csv")).unwrap();
    assert_eq!((trace.ops.len(), flaws(&trace)), (16, vec![]));
    let (passed, out, errors) = replay(&data, "time --simulator version-1-with-a-failure.csv");
    assert!(
        passed && errors.is_empty() && out.starts_with("streamalloc-simulated"),
        "{out}{errors}"
    );
}

#[test]
fn the_replayer_runs_a_damaged_log_and_says_what_it_skipped() {
    let folder = tempfile::tempdir().unwrap();
    let text = format!("{LOG}{}1,10:00", "1,0,free,0x8,8,0x0\n".repeat(7));
    std::fs::write(folder.path().join("cut.csv"), text).unwrap();
    let (passed, out, errors) = replay(folder.path(), "time --simulator cut.csv");
    assert!(passed && out.starts_with("streamalloc-simulated\tcut\t"), "{out}{errors}");
    assert_eq!(
        errors,
        "warning: cut.csv: line 19: skipped: cut short, or with more cells than the header\n\
         warning: cut.csv: lines 12, 13, 14, 15, 16 and 2 more: skipped: a free whose allocation \
         is not in the log\n"
    );
}

#[test]
fn the_replayer_names_a_bad_path_and_never_draws_over_a_log() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log.csv");
    std::fs::write(&log, LOG).unwrap();
    let huge = format!("Action,Pointer,Size,Stream\nallocate,0x100,{},0\n", 1_u64 << 62);
    std::fs::write(folder.path().join("huge.csv"), huge).unwrap();
    for (arguments, cause) in [
        ("time --simulator absent.csv", "absent.csv"),
        ("time --simulator huge.csv", "huge.csv"),
        ("capture --simulator huge.csv", "huge.csv"),
        ("plot --simulator log.csv absent/plot.svg", "absent/plot.svg"),
        ("plot --simulator log.csv ./log.csv", "must end in .svg"),
        ("chart absent.tsv chart.svg", "absent.tsv"),
        ("generate log.csv/traces", "log.csv/traces"),
    ] {
        let (passed, _, errors) = replay(folder.path(), arguments);
        assert!(!passed && errors.contains(cause), "{arguments}: {errors}");
    }
    assert_eq!(std::fs::read_to_string(log).unwrap(), LOG);
}

#[test]
fn a_log_saved_by_a_spreadsheet_reads_the_same() {
    for separator in [",", ";", "\t", ", ", "; "] {
        let each_row = |edit: &dyn Fn(Vec<&str>) -> Vec<&str>| {
            edited(|_, row| edit(row.split(',').collect()).join(separator) + "\n")
        };
        let log = LOG.replace(',', separator);
        let empty_row = separator.repeat(5);
        let quoted = edited(|_, row| format!("\"{}\"\n", row.replace(',', "\"|\"")));
        for text in [
            log.clone(),
            log.to_uppercase(),
            log.to_lowercase(),
            format!("Pool report, by size and stream{empty_row}\n{empty_row}\n{log}"),
            format!("sep={separator}\n# Action, pointer and size by stream\n{log}"),
            format!("\u{feff}{log}{empty_row}\n\n").replace('\n', "\r\n"),
            log.replace('\n', "\r"),
            log.replace("4096", "4096.0").replace("70000", "70000.000"),
            quoted.replace('|', separator.trim_end_matches(' ')).replace("4096", "4096,00"),
            each_row(&|cells| [&[""], &cells[..]].concat()),
            each_row(&|cells| [&cells[..3], &[""], &cells[3..]].concat()),
            each_row(&|cells| [&cells[..], &["", ""]].concat()),
            each_row(&|cells| cells.into_iter().rev().collect()),
            log.replacen('\n', &format!("{separator}Remarks\n"), 1),
        ] {
            let utf16 = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
            let utf16: Vec<_> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for bytes in [text.as_bytes(), &utf16] {
                let trace = load(bytes).unwrap_or_else(|error| panic!("{error:#} in\n{text}"));
                assert_eq!((flaws(&trace), trace.ops), (vec![], clean()), "{text}");
            }
        }
    }
    let latin1 = [b"Speicher f\xfcr das Modell\n", LOG.as_bytes()].concat();
    assert_eq!(load(latin1).unwrap().ops, clean());
}

#[test]
fn rows_that_are_no_operations_are_named() {
    let header = LOG.lines().next().unwrap();
    let trace = load(format!("1,0,free,0x8,8,0x0\n{LOG}Total,,,,123,\n{header}\n")).unwrap();
    assert_eq!(flaws(&trace), [(Flaw::NoOperation, vec![13, 14]), (Flaw::AboveHeader, vec![1])]);
    assert_eq!(trace.ops, clean());
}

#[test]
fn a_size_that_may_have_changed_is_refused_with_its_line() {
    for size in ["4.000", "4,000", "4.096", "4096.5", "4.1E+03", "4 KB", "-4096", ""] {
        let text = format!("Title\n\n{}", LOG.replace(',', ";").replace("4096", size));
        let error = format!("{:#}", load(text).unwrap_err());
        assert!(error.contains(&format!("line 4: Size `{size}`")), "{error}");
    }
}

#[test]
fn a_file_that_is_no_log_is_refused_with_the_cause() {
    for (text, cause) in [
        (String::new(), "the file is empty"),
        (without(&[1]), "no header like `Thread,"),
        (format!("Title\n{}", LOG.replace("Size", "Bytes")), "line 2: no Size column"),
        (LOG.replace("Time", "size"), "line 1: two Size columns"),
        (without(&[2, 3, 5, 7, 10]), "no allocations; lines 2, 4, 5, 6: skipped"),
    ] {
        let error = format!("{:#}", load(text).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}
