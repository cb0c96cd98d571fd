//! The cost of single calls, through each interface.

use anyhow::Result;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};
use streamalloc::allocator_api2::alloc::Global;
use streamalloc::{ErrorLog, MemoryPool, MemoryUsage, PinnedAdaptor, SafeMemAllocator};
use streamalloc_benches::containers::{Life, Mimalloc};
use streamalloc_benches::replay::{self, Exposure};
use streamalloc_benches::table::{Table, Target::AtMost};
use streamalloc_benches::{race, time_each};

pub fn containers(table: &mut Table) -> Result<()> {
    let adaptor = |exposure| -> Result<_> {
        let pool = MemoryPool::new()?;
        Ok(PinnedAdaptor::new(pool.pinned(), replay::stream(&pool, exposure)?))
    };
    for (case, exposure) in [
        ("stream with copies", Exposure::Copies),
        ("launch handle out", Exposure::Own),
        ("raw handle out", Exposure::Shared),
        ("unused stream", Exposure::Unused),
    ] {
        let pinned = adaptor(exposure)?;
        lives(table, case, exposure == Exposure::Copies, |life| life.live(pinned.clone()));
    }
    let pinned = adaptor(Exposure::Unused)?;
    lives(table, "unused stream, borrowed", false, |life| life.live(&pinned));
    lives(table, "mimalloc", false, |life| life.live(Mimalloc));
    Ok(())
}

fn lives(table: &mut Table, case: &str, has_targets: bool, live: impl Fn(Life)) {
    let bound = |most| has_targets.then_some(AtMost(most));
    let ratios = Life::ALL.map(|life| {
        let ns = race(31, || live(life), || life.live(Global)).map(|seconds| seconds * 1e9);
        table.row(&format!("{life:?}, {case}"), "global allocator", "ns", ns, bound(3.0));
        ns[0] / ns[1]
    });
    let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
    table.figure(&format!("geometric mean, {case}"), "x", mean, bound(1.0));
    table.figure(&format!("worst, {case}"), "x", ratios.into_iter().fold(0.0, f64::max), None);
}

pub fn safe_allocator(table: &mut Table, has_gpu: bool) -> Result<()> {
    let (pool, recorder) = (MemoryPool::new()?, ErrorLog::with_capacity(1));
    let allocator: &dyn SafeMemAllocator = std::hint::black_box(&pool);
    let placements = if has_gpu { &[CpuPinned, Gpu][..] } else { &[CpuPinned] };
    for (&placement, size) in
        placements.iter().flat_map(|p| [256, 4096, 65_536].map(|size| (p, size)))
    {
        let pair = time_each(|| {
            let block =
                allocator.allocate(size, 256, placement, MemoryUsage::Scratch, &recorder).unwrap();
            // SAFETY: the block is ours and unused.
            unsafe { allocator.deallocate(block.as_ptr(), placement, &recorder) }.unwrap();
        });
        let work = format!("SafeMemAllocator call, {placement:?}, {size} B");
        table.figure(&work, "ns", pair / 2.0, Some(AtMost(100.0)));
    }
    Ok(())
}
