//! Views, owned parts, frozen slices and registered memory.

use crate::lane::*;
use crate::support::Rig;
use crate::support::subject::Subject;
use half::{bf16, f16};
use std::io::Write;
use std::sync::Arc;
use streamalloc::Error;
use streamalloc::MemoryPlacement::{CpuPinned, Gpu};

on_simulator_and_gpu!(
    views_share_their_buffers_elements_and_can_be_cast,
    device_parts_run_apart_and_their_memory_waits_for_all,
    a_graph_holds_the_block_of_a_part_or_a_view,
    pieces_are_downloaded_to_on_different_threads_and_rejoin,
    a_frozen_buffer_waits_for_every_upload_that_reads_it,
    a_forgotten_transfer_keeps_its_piece_for_good,
    foreign_memory_is_kept_until_its_uploads_are_over,
    bytes_arrow_and_mapped_files_go_in_and_out_without_a_copy,
    a_graph_keeps_foreign_memory_registered,
    a_buffer_grows_where_it_lies,
    a_buffer_that_must_move_keeps_its_elements,
    a_buffer_that_a_graph_uses_does_not_move,
);

fn views_share_their_buffers_elements_and_can_be_cast(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let mut buffer = a.uploaded(&[0x3c00_3f80, 2, 3, 4]);
    let (front, mut back) = buffer.split_at_mut(2).unwrap();
    back.copy_from(1.., &front, 1..).unwrap();
    back.slice_mut(..1).unwrap().cast::<u8>().unwrap().zero(..1).unwrap();
    assert_eq!(a.read(&buffer), [0x3c00_3f80, 2, 0, 2]);

    let first = buffer.slice(..1).unwrap();
    let halves = first.cast::<f16>().unwrap().to_pinned_in(a.pinned.clone()).unwrap();
    let brains = first.cast::<bf16>().unwrap().to_pinned_in(a.pinned.clone()).unwrap();
    assert_eq!((halves.wait().unwrap()[1], brains.wait().unwrap()[0]), (f16::ONE, bf16::ONE));
    for bad in [..1, ..3].map(|range| buffer.slice(range)).into_iter().chain([buffer.slice(1..3)]) {
        assert!(matches!(bad.unwrap().cast::<u64>(), Err(Error::BadCast { .. })));
    }
    assert_eq!(buffer.slice(3..5).unwrap_err(), Error::OutOfBounds { start: 3, end: 5, len: 4 });
}

fn device_parts_run_apart_and_their_memory_waits_for_all(rig: &Rig) {
    let pool = rig.pool();
    let (a, b) = Lane::pair(&pool);
    let mut front = a.uploaded(&[1; 2 * LEN]);
    let (address, mut back) = (front.device_address(), front.split_off(LEN).unwrap());
    back.move_to(&b.stream).unwrap();
    let stall = rig.stall(&b.stream);
    std::thread::scope(|scope| _ = scope.spawn(|| back.zero(..).unwrap()));
    assert_all(&a.read(&front), 1);
    drop((back, front));
    assert_eq!(pool.stats(Gpu).live_blocks, 0);

    // The stalled part holds up neither this stream, nor its memory's next owner.
    let next = a.uploaded(&[2; 2 * LEN]);
    assert_ne!(next.device_address(), address);
    assert_eq!(a.read(&next), [2; 2 * LEN]);
    drop((stall, next));
    assert_all_comes_back(&pool);
}

fn a_graph_holds_the_block_of_a_part_or_a_view(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut front = a.zeroed(2 * LEN);
    let mut back = front.split_off(LEN).unwrap();
    let graph = capture(&a.stream, || back.slice_mut(1..).unwrap().zero(..).unwrap());
    drop((back, front));
    assert_eq!(pool.stats(Gpu).graph_held_bytes, 8 * LEN);
    let next = a.uploaded(&[3; 2 * LEN]);
    graph.launch(&a.stream).unwrap();
    assert_eq!(a.read(&next), [3; 2 * LEN]);
    drop((graph, next));
    assert_all_comes_back(&pool);
}

fn pieces_are_downloaded_to_on_different_threads_and_rejoin(rig: &Rig) {
    let (a, b) = Lane::pair(&rig.pool());
    let mut back = a.host(&[0; 2 * LEN]).into_piece();
    let front = back.split_to(LEN).unwrap();
    let fill = |lane: Lane, value, piece| {
        std::thread::spawn(move || {
            lane.uploaded(&[value; LEN]).download(.., piece).unwrap().wait().unwrap()
        })
    };
    let [front, mut back] = [fill(a, 1, front), fill(b, 2, back)].map(|it| it.join().unwrap());
    let mut front = back.unsplit(front).unwrap_err().buffer;
    front.unsplit(back).unwrap();
    assert_eq!(*front, [[1; LEN], [2; LEN]].concat());
}

fn a_frozen_buffer_waits_for_every_upload_that_reads_it(rig: &Rig) {
    for last_to_run in 0..2 {
        let pool = rig.pool();
        let (home, lanes) = (Lane::new(&pool), [Lane::new(&pool), Lane::new(&pool)]);
        let (frozen, mut targets) =
            (home.filled(5).freeze(), lanes.each_ref().map(|lane| lane.zeroed(LEN)));
        let mut stalls = lanes.each_ref().map(|lane| Some(rig.stall(&lane.stream)));
        targets.iter_mut().for_each(|target| _ = target.upload(.., frozen.clone()).unwrap());
        drop(frozen);
        assert_eq!(pool.stats(CpuPinned).live_blocks, 0);
        stalls[1 - last_to_run] = None;
        lanes[1 - last_to_run].stream.synchronize().unwrap();
        let _junk = [home.scribble(), lanes[1 - last_to_run].scribble()];
        drop(stalls);
        targets.iter().for_each(|target| assert_all(&home.read(target), 5));
    }
}

fn a_forgotten_transfer_keeps_its_piece_for_good(rig: &Rig) {
    let pool = rig.pool();
    let a = Lane::new(&pool);
    let mut front = a.filled(1).into_piece();
    let (buffer, back) = (a.zeroed(LEN / 2), front.split_off(LEN / 2).unwrap());
    let transfer = Box::new(buffer.download(.., back).unwrap());
    // Leak checkers must still be able to reach it.
    static KEPT: std::sync::Mutex<Vec<usize>> = std::sync::Mutex::new(Vec::new());
    KEPT.lock().unwrap().push(Box::into_raw(transfer).expose_provenance());
    drop((front, buffer));
    assert_eq!(pool.stats(CpuPinned).live_blocks, 1);
}

fn foreign_memory_is_kept_until_its_uploads_are_over(rig: &Rig) {
    let subject = Subject::new(rig.builder());
    let (a, owner) = (Lane::new(&subject), Arc::<[u32]>::from([9; LEN]));
    let (registered, mut target) = (subject.register(owner.clone()).unwrap(), a.zeroed(LEN));
    let refusal = subject.register::<u32, _>(owner.clone()).unwrap_err();
    assert!(refusal.to_string().contains("registered already"), "{refusal}");
    drop(refusal);

    let stall = rig.stall(&a.stream);
    drop(target.upload(.., registered).unwrap());
    pause();
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(stall);
    // It can be registered again at once.
    drop(subject.register::<u32, _>(owner.clone()).unwrap());
    assert_all(&a.read(&target), 9);
    drop(target);
    subject.assert_clean();
    assert_eq!(Arc::strong_count(&owner), 1);
}

fn bytes_arrow_and_mapped_files_go_in_and_out_without_a_copy(rig: &Rig) {
    let pool = rig.pool();
    let (gpu, values) = (pool.bind(&pool.create_stream().unwrap()), Vec::from_iter(0..LEN as u32));
    let (bytes, mut file) =
        (streamalloc::bytemuck::cast_slice(&values), tempfile::tempfile().unwrap());
    file.write_all(bytes).unwrap();
    let arrow = arrow_buffer::ScalarBuffer::from(values.clone());
    let registered = [
        pool.register::<u8, _>(bytes::Bytes::copy_from_slice(bytes)).unwrap().cast().unwrap(),
        // SAFETY: nothing else has the file.
        pool.register::<u8, _>(unsafe { memmap2::Mmap::map(&file) }.unwrap())
            .unwrap()
            .cast()
            .unwrap(),
        pool.register::<u32, _>(arrow.clone()).unwrap(),
    ];
    assert_eq!(registered[2].as_ptr(), arrow.as_ptr());
    for host in registered {
        let frozen = gpu.download(&gpu.upload(host).unwrap()).unwrap().wait().unwrap().freeze();
        let out =
            arrow_buffer::Buffer::from(bytes::Bytes::from_owner(frozen.cast::<u8>().unwrap()));
        assert_eq!((out.typed_data::<u32>(), out.as_ptr()), (&values[..], frozen.as_ptr().cast()));
    }
    fn is_arrow_owner(_: impl arrow_buffer::alloc::Allocation) {}
    is_arrow_owner((gpu.vec::<u8>(0).unwrap(), gpu.vec::<u8>(0).unwrap().freeze()));
}

fn a_graph_keeps_foreign_memory_registered(rig: &Rig) {
    let pool = rig.pool();
    let (a, owner) = (Lane::new(&pool), Arc::<[u32]>::from([4; LEN]));
    let (registered, mut target) = (pool.register(owner.clone()).unwrap(), a.zeroed(LEN));
    let graph = capture(&a.stream, || drop(target.upload(.., registered).unwrap()));
    pool.trim().unwrap();
    assert_eq!(Arc::strong_count(&owner), 2);
    graph.launch(&a.stream).unwrap();
    assert_all(&a.read(&target), 4);
    drop(graph);
    eventually(|| pool.trim().is_ok() && Arc::strong_count(&owner) == 1);
}

fn a_buffer_grows_where_it_lies(rig: &Rig) {
    // Unwritten simulated memory costs nothing, so it is only reserved there.
    let mut doubling = (0..=30).map(|power| 1_usize << power);
    let mut stepping = (1..=341).map(|step| step * 3 * MIB + 17);
    for sizes in [&mut doubling as &mut dyn Iterator<Item = usize>, &mut stepping] {
        let pool = rig.pool();
        let mut buffer = pool.bind(&pool.create_stream().unwrap()).zeroed::<u8>(1).unwrap();
        sizes.for_each(|size| buffer.reserve(size - 1).unwrap());
        assert!(buffer.capacity() > 1020 * MIB);
        assert!(pool.stats(Gpu).peak_reserved_bytes < buffer.capacity() / 10 * 11);
    }
}

fn a_buffer_that_must_move_keeps_its_elements(rig: &Rig) {
    let pool = rig.builder().limit(Gpu, 64 * MIB).build().unwrap();
    let (a, b) = Lane::pair(&pool);
    let (mut buffer, mut expected, mut moves) = (a.zeroed(0), Vec::new(), 0);
    for round in 0..200 {
        let (address, values) = (buffer.device_address(), [round; 1000]);
        buffer.extend_from(&b.uploaded(&values)).unwrap();
        buffer.extend_from_pinned(a.host(&values)).unwrap();
        buffer.truncate(buffer.len() - 10);
        buffer.extend_zeroed(5).unwrap();
        expected.extend([round; 1990].into_iter().chain([0; 5]));
        moves += usize::from(buffer.device_address() != address);
    }
    assert!((2..25).contains(&moves), "{moves}");
    assert!(buffer.extend_zeroed(64 * MIB).unwrap_err().is_out_of_memory());
    assert!(matches!(buffer.reserve(usize::MAX), Err(Error::TooLarge { .. })));
    let copy = buffer.clone();
    buffer.zero(..).unwrap();
    assert!(a.read(&copy) == expected);
}

fn a_buffer_that_a_graph_uses_does_not_move(rig: &Rig) {
    let a = Lane::new(&rig.pool());
    let mut buffer = a.zeroed(4);
    let graph = capture(&a.stream, || buffer.zero(..).unwrap());
    assert!(matches!(buffer.extend_zeroed(LEN), Err(Error::InvalidArgument { .. })));
    drop(graph);
    buffer.extend_zeroed(LEN - 4).unwrap();
    assert_all(&a.read(&buffer), 0);
}
