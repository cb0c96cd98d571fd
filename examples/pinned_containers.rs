//! The CPU fills a `Vec` and a hash map, and the GPU looks the one up in the other where they lie.
//! Without a GPU the CPU does that too.

use streamalloc::{Backend, MemoryPool, PinnedVec};

fn main() -> streamalloc::Result<()> {
    let pool = MemoryPool::new()?;
    let gpu = pool.bind(&pool.create_stream()?);

    let (mut roots, mut numbers) = (gpu.map::<u32, u32>(), gpu.vec(0)?);
    roots.extend((0..1000).map(|root| (root * root, root)));
    numbers.extend(0..1_000_000_u32);

    let len = numbers.len();
    let (roots, numbers) = (gpu.lend_map(roots)?, numbers.lend(gpu.stream())?);
    let mut values = PinnedVec::zeroed_in(len, gpu.pinned()).lend(gpu.stream())?;
    let mut found = PinnedVec::zeroed_in(len, gpu.pinned()).lend(gpu.stream())?;
    roots.get_many(&numbers, &mut values, &mut found)?;

    let (values, found) = (values.wait()?, found.wait()?);
    for (number, (&root, &is_square)) in (0_u32..).zip(values.iter().zip(&found)) {
        let expected = Some(number.isqrt()).filter(|root| root * root == number);
        assert_eq!((is_square == 1).then_some(root), expected);
    }
    match pool.backend() {
        Backend::Host => println!("there is no GPU, so the CPU made the {len} lookups"),
        device => println!("{device} made the {len} lookups"),
    }
    println!("every answer is right: the root of 90000 is {}", values[90_000]);
    Ok(())
}
