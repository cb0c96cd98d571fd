//! The replayer reads our logs and RMM's, and says where a bad one is wrong.

use streamalloc::MemoryPlacement::Gpu;
use streamalloc::{MemoryPool, sim::Simulator};
use streamalloc_benches::replay::{self, Exposure, Player, Setup};
use streamalloc_benches::{chart, synthetic, trace::Trace};

const RMM_LOG: &str = "\
Thread,Time,Action,Pointer,Size,Stream
4242,10:02:03.000001,allocate,0x7f00c0000000,1000,0x0
4242,10:02:03.000002,allocate,(nil),0,0x0
4242,10:02:03.000003,allocate failure,(nil),99999999999999,0x0
4243,10:02:03.000004,allocate,0x7f00c0000400,3000,0x55d0c0de
4242,10:02:03.000005,free,0x7f00c0000000,1000,0
";

fn simulated() -> streamalloc::PoolBuilder {
    MemoryPool::builder().simulator(&Simulator::new())
}

#[test]
fn an_rmm_log_is_read_and_what_it_leaves_live_is_freed() {
    let trace = Trace::parse("rmm", RMM_LOG).unwrap();
    let ops: Vec<_> =
        trace.ops.iter().map(|op| (op.allocates, op.layout.size(), op.stream)).collect();
    assert_eq!(ops, [(true, 1000, 0), (true, 3000, 1), (false, 1000, 0), (false, 3000, 1)]);
    assert_eq!((trace.peak, trace.slots, trace.streams), (4000, 2, 2));
}

#[test]
fn a_malformed_row_is_reported_with_its_line() {
    let cases = [
        ("1,0,allocate,0x100,many,0x0", "Size `many`"),
        ("1,0,allocate,here,8,0x0", "Pointer `here`"),
        ("1,0,free,\"0x100,8,0x0\n1,0,free,0x200,8,0x0", "a quote is not closed"),
        ("1,0,borrow,0x100,8,0x0", "unknown Action `borrow`"),
        ("1,0,allocate,0x100,18446744073709551615,0x0", "too large"),
    ];
    for ((row, cause), ending) in cases.iter().flat_map(|case| [(case, "\n"), (case, "\r\n")]) {
        let text = format!("{RMM_LOG}\n{row}\n").replace('\n', ending);
        let error = format!("{:#}", Trace::parse("", &text).unwrap_err());
        assert!(error.starts_with("line 8: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn the_pools_own_log_replays_as_the_same_operations() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log.csv");
    let trace = synthetic::churn("log", 3, 50, 300, [16, 1 << 20], 3);
    let pool = simulated().log_allocations(Gpu, &log).build().unwrap();
    let streams = replay::streams(&pool, trace.streams, Exposure::Shared).unwrap();
    Player::new(&pool.device(), &trace, &streams).play().unwrap();
    assert_eq!(Trace::load(&log).unwrap().ops, trace.ops);
}

#[test]
fn a_measurement_is_eight_single_passes_on_each_thread() {
    let trace = synthetic::churn("", 3, 10, 40, [16, 1 << 20], 2);
    for share_streams in [false, true] {
        let pool = simulated().build().unwrap();
        let setup = Setup { threads: 3, share_streams, ..Setup::default() };
        let outcome = replay::measure(&pool, Gpu, &trace, setup).unwrap();
        assert_eq!(pool.stats(Gpu).total_allocations, 8 * 3 * 50);
        assert!(outcome.wall_ns_per_op >= outcome.ns_per_op);
    }
}

#[test]
fn a_stream_for_copies_has_had_one_and_leaves_the_pool_empty() {
    let simulator = Simulator::new();
    let pool = MemoryPool::builder().simulator(&simulator).build().unwrap();
    let _streams = replay::streams(&pool, 2, Exposure::Copies).unwrap();
    assert_eq!((simulator.calls("copy"), simulator.calls("capture")), (2, 0));
    assert_eq!(pool.stats(Gpu).peak_reserved_bytes, 0);
}

#[test]
fn the_plot_has_a_line_for_live_and_for_reserved_bytes() {
    let trace = Trace::parse("rmm", RMM_LOG).unwrap();
    let history = replay::history(&simulated().build().unwrap(), Gpu, &trace).unwrap();
    assert_eq!(history.iter().map(|[live, _]| *live).collect::<Vec<_>>(), [1000, 4000, 3000, 0]);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plot.svg");
    chart::memory_over_time(&path, "rmm", &history).unwrap();
    let svg = std::fs::read_to_string(path).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("live") && svg.contains("reserved"));
}

#[test]
fn a_plot_of_many_streams_takes_a_fixed_number_of_readings_and_misses_no_peak() {
    // Every block is live at once and makes the pool grow, so each reading is a new level.
    let rows = (1..=1000).map(|n| format!("allocate,{n:#x},{},{n:#x}\n", 2 << 20));
    let text = format!("Action,Pointer,Size,Stream\n{}", rows.collect::<String>());
    let trace = Trace::parse("", &text).unwrap();
    let pool = simulated().build().unwrap();
    let history = replay::history(&pool, Gpu, &trace).unwrap();
    assert_eq!((trace.streams, history.len()), (1000, 2000));
    let changes = || (1..history.len()).filter(|&at| history[at][1] != history[at - 1][1]);
    assert!(changes().count() > 10 && changes().all(|at| at % 2000_usize.div_ceil(256) == 0));
    assert_eq!(history.iter().map(|[live, _]| *live).max(), Some(trace.peak));
    assert!(history.iter().all(|[live, reserved]| live <= reserved));
}
