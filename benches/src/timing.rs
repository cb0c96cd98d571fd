//! Timers.

use std::time::{Duration, Instant};

/// The middle value.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Nanoseconds that `work` takes.
pub fn time(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e9
}

/// Nanoseconds that `make` takes, without the dropping of what it made.
pub fn time_making<T>(make: impl FnOnce() -> T) -> f64 {
    let mut made = None;
    time(|| made = Some(make()))
}

/// Nanoseconds per call of `step`: the median of seven passes of about 20 ms, after a warm-up.
pub fn time_each(mut step: impl FnMut()) -> f64 {
    let mut pass = |calls: usize| time(|| (0..calls).for_each(|_| step()));
    let mut calls = 1;
    while pass(calls) < 15e6 || pass(calls) < 15e6 {
        calls *= 2;
    }
    median((0..7).map(|_| pass(calls) / calls as f64))
}

/// The median seconds per call of each. Their samples alternate, so that both meet the same noise.
pub fn race(samples: usize, mut ours: impl FnMut(), mut theirs: impl FnMut()) -> [f64; 2] {
    const SAMPLE_TIME: Duration = Duration::from_micros(500);
    // Finding the number of calls also warms both up.
    let mut calls = 1;
    while repeat(calls, &mut ours).min(repeat(calls, &mut theirs)) < SAMPLE_TIME {
        calls *= 2;
    }
    let pairs: Vec<_> =
        (0..samples).map(|_| [repeat(calls, &mut ours), repeat(calls, &mut theirs)]).collect();
    [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side].as_secs_f64())) / f64::from(calls))
}

#[inline(never)]
fn repeat(calls: u32, work: &mut impl FnMut()) -> Duration {
    let start = Instant::now();
    (0..calls).for_each(|_| work());
    start.elapsed()
}
