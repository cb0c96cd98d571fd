//! Maps for kernels against hashbrown on the CPU, and a device buffer that grows.

use crate::bare::Bare;
use crate::loader::Result;
use cudarc::driver::CudaContext;
use std::hash::BuildHasher;
use std::hint::black_box;
use std::sync::Arc;
use streamalloc::allocator_api2::alloc::Allocator;
use streamalloc::hashbrown::HashMap;
use streamalloc::{MemoryPlacement::Gpu, MemoryPool, PinnedVec};
use streamalloc_benches::table::{Table, Target};
use streamalloc_benches::{median, race, time};

/// Keys in one bulk lookup.
const ASKED: usize = 1 << 25;

fn scramble(number: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(..)
}

#[inline(never)]
fn fill(mut map: HashMap<u64, u64, impl BuildHasher, impl Allocator>, keys: &[u64]) {
    keys.iter().for_each(|&key| _ = map.insert(key, key));
    black_box(&map);
}

type Named<T> = (&'static str, fn(T) -> T);

pub fn building(pool: &MemoryPool, table: &mut Table) -> Result<()> {
    let gpu = pool.bind(&pool.create_stream()?);
    let patterns: [Named<u64>; 5] = [
        ("sequential", |n| n),
        ("stride 4,096", |n| n << 12),
        ("stride 1,000", |n| n * 1000),
        ("stride 2^40", |n| n << 40),
        ("random", scramble),
    ];
    for len in [1000, 50_000, 1_000_000] {
        for (name, key) in patterns {
            let keys = Vec::from_iter((0..len).map(key));
            let times = race(9, || fill(gpu.map(), &keys), || fill(HashMap::new(), &keys));
            let (work, times) = (
                format!("build a map of {len}, {name}"),
                times.map(|seconds| seconds * 1e9 / len as f64),
            );
            table.row(&work, "hashbrown's default", "ns", times, Some(Target::AtMost(1.1)));
        }
    }
    Ok(())
}

/// Million lookups a second on every core, and how many keys were found.
fn on_cpu(
    map: &HashMap<u64, u64, impl BuildHasher + Sync, impl Allocator + Sync>,
    keys: &[u64],
) -> Result<(f64, usize)> {
    let share = keys.len().div_ceil(std::thread::available_parallelism()?.get());
    let (mut values, mut found) = (vec![1; keys.len()], vec![1_u8; keys.len()]);
    let look_up = |((keys, values), found): ((&[u64], &mut [u64]), &mut [u8])| {
        for ((key, value), found) in keys.iter().zip(values).zip(found) {
            (*value, *found) = map.get(key).map_or((0, 0), |&value| (value, 1));
        }
    };
    let pass = |_| {
        let shares = keys.chunks(share).zip(values.chunks_mut(share)).zip(found.chunks_mut(share));
        time(|| {
            std::thread::scope(|scope| {
                shares.for_each(|share| _ = scope.spawn(move || look_up(share)))
            })
        })
    };
    let rate = keys.len() as f64 / median((0..3).map(pass)) * 1e3;
    Ok((rate, found.into_iter().map(usize::from).sum()))
}

pub fn lookups(pool: &MemoryPool, context: &Arc<CudaContext>, table: &mut Table) -> Result<()> {
    let gpu = pool.bind(&pool.create_stream()?);
    for len in [1_000_000, 50_000_000] {
        let (mut map, mut random) = (gpu.map(), fastrand::Rng::with_seed(1));
        map.reserve(len as usize);
        map.extend((0..len).map(|n| (scramble(n), n)));
        // Four in five are there.
        let keys = PinnedVec::from_iter_in(
            (0..ASKED).map(|_| scramble(random.u64(..len + len / 4))),
            gpu.pinned(),
        );
        let on_heap = HashMap::<_, _>::from_iter(map.iter().map(|(&key, &value)| (key, value)));
        let (cpu, hits) = on_cpu(&on_heap, &keys)?;
        drop(on_heap);

        let (size, mut map) = (map.allocation_size(), Some(map));
        let bare = Bare::new(context, size)?;
        let upload = || {
            map = map
                .take()
                .map(|map| gpu.upload_map(map).expect("it starts").1.wait().expect("it finishes"))
        };
        let speeds = race(15, upload, || bare.copy_and_wait(true, size))
            .map(|seconds| size as f64 / seconds / 1e9);
        table.row(
            &format!("upload a map of {len}"),
            "bare pinned copy",
            "GB/s",
            speeds,
            Some(Target::AtLeast(0.95)),
        );

        let (keys, mut values, mut found) =
            (gpu.upload(keys)?, gpu.zeroed(ASKED)?, gpu.zeroed(ASKED)?);
        let (uploaded, transfer) = gpu.upload_map(map.expect("it came back"))?;
        let lent = gpu.lend_map(transfer.wait().map_err(streamalloc::Error::from)?)?;
        for (place, target) in [("uploaded", Some(Target::AtLeast(50.0))), ("lent", None)] {
            let mut pass = || match target {
                Some(_) => uploaded.get_many(&keys, &mut values, &mut found),
                None => lent.get_many(&keys, &mut values, &mut found),
            };
            let nanoseconds = median((0..5).map(|_| {
                time(|| pass().and_then(|()| gpu.stream().synchronize()).expect("it runs"))
            }));
            assert_eq!(
                gpu.download(&found)?.wait()?.into_iter().map(usize::from).sum::<usize>(),
                hits
            );
            let rates = [ASKED as f64 / nanoseconds * 1e3, cpu];
            table.row(
                &format!("look up in a map of {len}, {place}"),
                "hashbrown, every core",
                "M/s",
                rates,
                target,
            );
        }
    }
    growth(table)
}

fn growth(table: &mut Table) -> Result<()> {
    const GIB: usize = 1 << 30;
    let steps: [Named<usize>; 2] = [("doubling", |len| len.max(1)), ("by 1 MiB", |_| 1 << 20)];
    for (name, step) in steps {
        let pool = MemoryPool::new()?;
        let mut buffer = pool.bind(&pool.create_stream()?).zeroed::<u8>(0)?;
        while buffer.len() < GIB {
            buffer.extend_zeroed(step(buffer.len()))?;
        }
        let footprint = pool.stats(Gpu).peak_reserved_bytes as f64 / GIB as f64;
        table.figure(
            &format!("device buffer grown to 1 GiB, {name}"),
            "GiB",
            footprint,
            Some(Target::AtMost(1.1)),
        );
    }
    Ok(())
}
