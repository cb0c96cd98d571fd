//! `PinnedVec` against std's `Vec`.

use crate::loader::Result;
use std::hint::black_box;
use std::io::Write;
use streamalloc::{MemoryPool, PinnedAdaptor, PinnedVec};
use streamalloc_benches::race;
use streamalloc_benches::replay::{self, Exposure};
use streamalloc_benches::table::{Table, Target, size_name};

const TARGET_SIZES: [usize; 3] = [4 << 10, 1 << 20, 64 << 20];
const OTHER_SIZES: [usize; 4] = [1 << 10, 20 << 10, 300 << 10, 6 << 20];
/// A copy's speed changes by half with where its buffers lie, so each figure is a mean over this
/// many sets of them.
const PLACEMENTS: usize = 32;
/// Buffers larger than this are far out of the L2 cache wherever they lie.
const LARGE: usize = 2 << 20;
const LARGE_PLACEMENTS: usize = 3;
const SAMPLES: usize = 5;

/// An operation's name, and its seconds for us and for std.
type Timing = (&'static str, [f64; 2]);
type Group = fn(&[u32], &PinnedAdaptor) -> Vec<Timing>;

/// Times one way of refilling both vectors. They have room already, so that neither allocator
/// hides the speed of the filling.
macro_rules! refill {
    ($ours:ident, $theirs:ident, |$vec:ident| $fill:expr) => {
        race(SAMPLES, refill!(@ $ours, $vec, $fill), refill!(@ $theirs, $vec, $fill))
    };
    (@ $owner:ident, $vec:ident, $fill:expr) => {
        || {
            let $vec = black_box(&mut $owner);
            $vec.clear();
            $fill;
        }
    };
}

pub fn run(table: &mut Table) -> Result<()> {
    for size in TARGET_SIZES.into_iter().chain(OTHER_SIZES) {
        let target = TARGET_SIZES.contains(&size).then_some(Target::AtMost(1.1));
        let groups: [(Group, _, _); 4] = [
            (refills, Exposure::Unused, target),
            (allocations, Exposure::Unused, target),
            // A freed block must then wait for a fence, so the next one is never in the L1 cache.
            (allocations, Exposure::Shared, None),
            (iterators, Exposure::Unused, None),
        ];
        for (group, exposure, target) in groups {
            let stream = if exposure == Exposure::Shared { ", fenced" } else { "" };
            for (name, seconds) in mean_over_placements(group, size, exposure)? {
                let work = format!("{name}{stream}, {}", size_name(size));
                table.row(&work, "std Vec", "us", seconds.map(|s| s * 1e6), target);
            }
        }
    }
    Ok(())
}

fn mean_over_placements(group: Group, size: usize, exposure: Exposure) -> Result<Vec<Timing>> {
    let pool = MemoryPool::new()?;
    let pinned = PinnedAdaptor::new(pool.pinned(), replay::stream(&pool, exposure)?);
    let (mut random, mut spacers) = (fastrand::Rng::with_seed(1), Vec::new());
    let mut measure = || {
        // These stay, and shift the buffers that come after them.
        let mut gap = || size.min(LARGE) + random.usize(..4096);
        let ours = PinnedVec::<u8>::with_capacity_in(gap(), pinned.clone());
        spacers.push(black_box((ours, Vec::<u8>::with_capacity(gap()))));
        let source = vec![1_u32; size / 4 + 1024];
        group(&source[4 * random.usize(..256)..][..size / 4], &pinned)
    };
    let placements = if size > LARGE { LARGE_PLACEMENTS } else { PLACEMENTS };
    let sets: Vec<_> = (0..placements).map(|_| measure()).collect();
    let mean = |row: usize, side: usize| {
        sets.iter().map(|set| set[row].1[side]).sum::<f64>() / placements as f64
    };
    let rows = sets[0].iter().enumerate();
    Ok(rows.map(|(row, &(name, _))| (name, [mean(row, 0), mean(row, 1)])).collect())
}

fn scaled(values: &[u32]) -> impl Iterator<Item = u32> {
    black_box(values).iter().map(|value| value.wrapping_mul(3))
}

fn refills(values: &[u32], pinned: &PinnedAdaptor) -> Vec<Timing> {
    let (mut ours, mut theirs) =
        (PinnedVec::from_slice_in(values, pinned.clone()), values.to_vec());
    let mut timings = vec![
        ("extend_from_slice", refill!(ours, theirs, |vec| vec.extend_from_slice(values))),
        ("extend(&slice)", refill!(ours, theirs, |vec| vec.extend(values))),
        ("extend(map)", refill!(ours, theirs, |vec| vec.extend(scaled(values)))),
        ("resize", refill!(ours, theirs, |vec| vec.resize(values.len(), black_box(7)))),
    ];
    let bytes: &[u8] = streamalloc::bytemuck::cast_slice(values);
    let (mut ours, mut theirs) = (PinnedVec::from_slice_in(bytes, pinned.clone()), bytes.to_vec());
    let write_all = refill!(ours, theirs, |vec| vec.write_all(bytes).expect("it has room"));
    timings.push(("write_all", write_all));
    timings
}

/// The operations that allocate and free as well.
fn allocations(values: &[u32], pinned: &PinnedAdaptor) -> Vec<Timing> {
    let (ours, theirs) = (PinnedVec::from_slice_in(values, pinned.clone()), values.to_vec());
    let clone = race(SAMPLES, || drop(black_box(ours.clone())), || drop(black_box(theirs.clone())));
    let ours = || drop(black_box(PinnedVec::from_iter_in(scaled(values), pinned.clone())));
    let collect = race(SAMPLES, ours, || drop(black_box(scaled(values).collect::<Vec<_>>())));
    vec![("clone", clone), ("collect", collect)]
}

/// Iterators whose length std trusts, and stable Rust cannot.
fn iterators(values: &[u32], pinned: &PinnedAdaptor) -> Vec<Timing> {
    let (mut ours, mut theirs) =
        (PinnedVec::from_slice_in(values, pinned.clone()), values.to_vec());
    let (len, (front, back)) = (values.len(), values.split_at(values.len() / 2));
    let chained = || black_box(front).iter().chain(black_box(back));
    let padded = || black_box(front).iter().copied().chain(std::iter::repeat(0)).take(len);
    let rows = || black_box(values).as_chunks::<16>().0.iter().flatten();
    let strided = || black_box(values).iter().step_by(2);
    vec![
        ("extend(1..=n)", refill!(ours, theirs, |vec| vec.extend(1..=black_box(len as u32)))),
        ("extend(chain)", refill!(ours, theirs, |vec| vec.extend(chained()))),
        ("extend(padded)", refill!(ours, theirs, |vec| vec.extend(padded()))),
        ("extend(flatten)", refill!(ours, theirs, |vec| vec.extend(rows()))),
        ("extend(step_by)", refill!(ours, theirs, |vec| vec.extend(strided()))),
    ]
}
