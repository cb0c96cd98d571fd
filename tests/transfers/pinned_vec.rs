//! A pinned vector behaves as std's does, and says why it could not grow.

use crate::lane::{Lane, MIB};
use std::io::{self, ErrorKind, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use streamalloc::MemoryPlacement::CpuPinned;
use streamalloc::{Error, MemoryPool, PinnedAdaptor, PinnedHashMap, PinnedVec, allocator_api2};

const LIMIT: usize = 4 * MIB;

fn setup() -> (MemoryPool, PinnedAdaptor) {
    let pool = MemoryPool::builder().host_only().limit(CpuPinned, LIMIT).build().unwrap();
    (pool.clone(), Lane::new(&pool).pinned)
}

#[test]
fn random_operations_match_std() {
    let (pool, pinned) = setup();
    let mut random = fastrand::Rng::with_seed(3);
    let (mut ours, mut model) = (PinnedVec::new_in(pinned), Vec::new());
    for _ in 0..3000 {
        let values: Vec<u16> = (0..random.usize(..300)).map(|_| random.u16(..)).collect();
        let evens = || values.iter().copied().filter(|value| value % 2 == 0);
        let padded = || evens().chain(values.iter().copied()).chain(std::iter::repeat_n(0, 9));
        match random.u8(..11) {
            0 => (ours.extend_from_slice(&values), model.extend_from_slice(&values)),
            1 => (ours.try_extend_from_slice(&values).unwrap(), model.extend(&values)),
            2 => (ours.extend(&values), model.extend(&values)),
            3 => (ours.extend(evens()), model.extend(evens())),
            4 => (ours.try_extend(evens()).unwrap(), model.extend(evens())),
            5 => (ours.try_resize(values.len(), 7).unwrap(), model.resize(values.len(), 7)),
            6 => (ours.try_push(1).unwrap(), model.push(1)),
            7 => (ours.shrink_to_fit(), ours.clone_from(&ours.clone())),
            8 => (ours.extend(values.iter().rev()), model.extend(values.iter().rev())),
            9 => (ours.extend(padded()), model.extend(padded())),
            _ => (ours = ours.try_clone().unwrap(), ()),
        };
        assert_eq!(ours, model);
    }
    drop(ours);
    assert_eq!((pool.stats(CpuPinned).live_blocks, pool.stats(CpuPinned).rejected_frees), (0, 0));
}

#[test]
fn it_converts_to_and_from_the_plain_vector_in_place() {
    let (pool, pinned) = setup();
    let mut plain = allocator_api2::vec::Vec::new_in(pinned.clone());
    plain.push(1_u8);
    let address = plain.as_ptr();
    let ours = PinnedVec::from(plain);
    assert_eq!((ours.device_address(), ours.stream()), (address as u64, pinned.stream()));
    assert_eq!(ours.into_vec().as_ptr(), address);
    assert_eq!(pool.stats(CpuPinned).total_allocations, 1);
}

#[test]
fn the_map_alias_keeps_its_table_in_pinned_memory() {
    let (pool, pinned) = setup();
    let mut map = PinnedHashMap::new_in(pinned);
    map.insert(1, 2);
    assert_eq!((map[&1], pool.stats(CpuPinned).live_blocks), (2, 1));
}

#[test]
fn zeroed_vectors_are_zero_even_in_reused_memory() {
    let (_, pinned) = setup();
    drop(PinnedVec::from_iter_in(std::iter::repeat_n(1_u8, LIMIT), pinned.clone()));
    assert!(PinnedVec::<u8>::zeroed_in(LIMIT, pinned.clone()) == vec![0; LIMIT]);
    assert_eq!(PinnedVec::<f32>::try_zeroed_in(3, pinned).unwrap(), [0.0; 3]);
}

#[test]
fn a_failure_to_grow_gives_its_cause_and_changes_nothing() {
    let (_, pinned) = setup();
    let mut vec = PinnedVec::from_slice_in(&[1_u8, 2], pinned.clone());
    let big = vec![0_u8; LIMIT + 1];
    let written = vec.write_all(&big).unwrap_err();
    assert_eq!(written.kind(), ErrorKind::OutOfMemory);
    let errors = [
        written.downcast().unwrap(),
        vec.read_exact_from(&big[..], big.len()).unwrap_err().downcast().unwrap(),
        vec.try_reserve(LIMIT).unwrap_err(),
        vec.try_reserve_exact(LIMIT).unwrap_err(),
        vec.try_extend_from_slice(&big).unwrap_err(),
        vec.try_extend(big.iter().copied()).unwrap_err(),
        vec.try_resize(big.len(), 0).unwrap_err(),
        PinnedVec::try_from_slice_in(&big, pinned.clone()).unwrap_err(),
        PinnedVec::try_from_iter_in(&big, pinned.clone()).unwrap_err(),
        PinnedVec::<u8>::try_zeroed_in(big.len(), pinned).unwrap_err(),
    ];
    for error in errors {
        assert!(matches!(error, Error::OutOfMemory { limit: LIMIT, .. }), "{error}");
    }
    assert!(matches!(vec.try_reserve(usize::MAX), Err(Error::TooLarge { .. })));
    assert!(matches!(vec.try_reserve(usize::MAX / 2), Err(Error::TooLarge { .. })));
    assert_eq!(vec, [1, 2]);
}

#[test]
fn fallible_pushes_grow_geometrically() {
    let (pool, pinned) = setup();
    let mut vec = PinnedVec::new_in(pinned);
    (0..100_000_u32).for_each(|value| vec.try_push(value).unwrap());
    assert!(vec.into_iter().eq(0..100_000));
    assert!(pool.stats(CpuPinned).total_allocations < 20);
}

#[test]
fn zero_sized_elements_are_counted_and_never_allocated() {
    let (pool, pinned) = setup();
    let mut units = PinnedVec::try_from_iter_in([(); 3], pinned).unwrap();
    units.extend_from_slice(&[(); 2]);
    units.read_exact_from(io::empty(), 2).unwrap();
    assert_eq!(units.clone().len(), 7);
    assert!(matches!(units.try_reserve(usize::MAX), Err(Error::TooLarge { .. })));
    assert_eq!(pool.stats(CpuPinned).total_allocations, 0);
}

#[test]
fn a_wrong_size_hint_loses_no_element() {
    struct Hinted(std::ops::Range<u32>, usize);
    impl Iterator for Hinted {
        type Item = u32;
        fn next(&mut self) -> Option<u32> {
            self.0.next()
        }
        fn size_hint(&self) -> (usize, Option<usize>) {
            (self.1, Some(self.1))
        }
    }
    let (_, pinned) = setup();
    for hint in [0, 3, 1000] {
        let vec = PinnedVec::from_iter_in(Hinted(0..100, hint), pinned.clone());
        assert!(vec.into_iter().eq(0..100));
    }
}

#[test]
fn a_panic_while_filling_drops_each_element_once() {
    struct Fragile(Rc<()>);
    impl Clone for Fragile {
        fn clone(&self) -> Self {
            assert!(Rc::strong_count(&self.0) < 8, "this clone is meant to panic");
            Self(self.0.clone())
        }
    }
    let (counter, (_, pinned)) = (Rc::new(()), setup());
    let source: Vec<_> = (0..5).map(|_| Fragile(counter.clone())).collect();
    let mut vec = PinnedVec::new_in(pinned);
    assert!(catch_unwind(AssertUnwindSafe(|| vec.extend_from_slice(&source))).is_err());
    assert_eq!(Rc::strong_count(&counter), 6 + vec.len());
    assert!(catch_unwind(AssertUnwindSafe(|| vec.extend(source.iter().cloned()))).is_err());
    assert_eq!(vec.len(), 2);
    drop((vec, source));
    assert_eq!(Rc::strong_count(&counter), 1);
}

/// Gives short reads and interruptions, then fails.
struct Unsteady<'a>(&'a [u8], fastrand::Rng);

impl Read for Unsteady<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.1.usize(..=buffer.len().min(9000)) {
            _ if self.0.is_empty() => Err(ErrorKind::BrokenPipe.into()),
            0 => Err(ErrorKind::Interrupted.into()),
            count => self.0.read(&mut buffer[..count]),
        }
    }
}

#[test]
fn reading_to_the_end_keeps_every_byte_even_after_an_error() {
    let (_, pinned) = setup();
    let bytes: Vec<_> = (0..300_000_u32).map(|n| (n % 251) as u8).collect();
    let mut vec = PinnedVec::from_slice_in(&bytes[..5], pinned.clone());
    let failure = vec.read_to_end_from(Unsteady(&bytes[5..], fastrand::Rng::with_seed(1)));
    assert_eq!(failure.unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert!(vec == bytes);

    let mut exact = PinnedVec::with_capacity_in(bytes.len(), pinned);
    assert_eq!(exact.read_to_end_from(&bytes[..]).unwrap(), bytes.len());
    assert!(exact == bytes && exact.capacity() == bytes.len());
}

#[test]
fn an_exact_read_appends_all_or_nothing() {
    let (_, pinned) = setup();
    let mut reader: &[u8] = bytemuck::cast_slice(&[2.0_f32, 3.0, 4.0]);
    let mut vec = PinnedVec::from_slice_in(&[1.0_f32], pinned);
    vec.read_exact_from(&mut reader, 2).unwrap();
    assert_eq!(vec.read_exact_from(reader, 2).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert_eq!(vec, [1.0, 2.0, 3.0]);
}

#[test]
fn writing_appends() {
    let mut vec = PinnedVec::new_in(setup().1);
    assert_eq!(vec.write(b"x = ").unwrap(), 4);
    write!(vec, "{}", 6 * 7).unwrap();
    assert_eq!(vec, b"x = 42");
}

#[cfg(feature = "serde")]
#[test]
fn serde_writes_containers_and_reads_into_a_vector() {
    use serde::de::DeserializeSeed;
    use serde_json::{Deserializer, to_string};

    let (_, pinned) = setup();
    let mut vec = PinnedVec::from_slice_in(&[1_u64], pinned.clone());
    vec.deserialize(&mut Deserializer::from_str("[2, 3]")).unwrap();
    assert_eq!(to_string(&vec).unwrap(), "[1,2,3]");
    let mut map = PinnedHashMap::new_in(pinned);
    map.insert("plain", vec.clone().into_vec());
    assert_eq!(to_string(&map).unwrap(), r#"{"plain":[1,2,3]}"#);

    let huge = to_string(&vec![0; LIMIT / 8]).unwrap();
    let failure = vec.deserialize(&mut Deserializer::from_str(&huge)).unwrap_err();
    assert!(failure.to_string().contains("out of CpuPinned memory"), "{failure}");
}
