//! cust's streams and `launch!`, on our buffers.

use crate::lane::*;
use crate::support::Rig;
use cust::memory::DeviceMemory;
use cust::prelude::{Module, Stream, StreamFlags, launch};
use std::sync::Arc;

fn their_stream() -> Arc<Stream> {
    Arc::new(Stream::new(StreamFlags::NON_BLOCKING, None).unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn launches_take_device_buffers_and_lent_vectors() {
    let rig = Rig::gpu();
    let (_context, pool, theirs) = (cust::quick_init().unwrap(), rig.pool(), their_stream());
    let module = Module::from_ptx(include_str!("../../examples/kernels.ptx"), &[]).unwrap();
    let a = Lane::on(&pool, pool.stream_from_cust(&theirs).unwrap());
    let (buffer, lent) = (a.uploaded(&[1; LEN]), a.filled(2).lend(&a.stream).unwrap());
    assert_eq!((buffer.as_raw_ptr(), buffer.size_in_bytes()), (buffer.device_address(), 4 * LEN));
    let len = LEN as u32;
    for values in [buffer.as_device_ptr(), lent.as_device_ptr()] {
        // SAFETY: these are the kernel's arguments, and both buffers are on this stream.
        unsafe { launch!(module.multiply<<<len / 256, 256, 0, theirs>>>(values, len, 3_u32)) }
            .unwrap();
    }
    assert_all(&a.read(&buffer), 3);
    assert_all(&lent.wait().unwrap(), 6);
}

#[test]
#[ignore = "needs a GPU"]
fn an_adopted_stream_is_kept_alive_and_fenced() {
    let rig = Rig::gpu();
    let (_context, pool) = (cust::quick_init().unwrap(), rig.pool());
    let (a, b) =
        (Lane::new(&pool), Lane::on(&pool, pool.stream_from_cust(&their_stream()).unwrap()));
    let (mut buffer, host) = (b.zeroed(LEN), a.filled(1));
    let stall = rig.stall(&b.stream);
    drop(buffer.upload(.., host).unwrap());
    drop((b.scribble(), a.scribble(), stall));
    assert_all(&b.read(&buffer), 1);
}
