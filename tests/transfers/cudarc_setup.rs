//! A pool beside a cudarc program.

use crate::lane::Lane;
use crate::support::Rig;
use cudarc::driver::{CudaContext, CudaFunction, CudaStream};
use cudarc::nvrtc::Ptx;
use std::sync::Arc;
use streamalloc::MemoryPool;

/// Two of cudarc's streams, a lane on each, and a kernel.
pub struct Setup {
    pub streams: [Arc<CudaStream>; 2],
    pub lanes: [Lane; 2],
    pub pool: MemoryPool,
    pub multiply: CudaFunction,
    /// Last, so that the next test begins only once all else is dropped.
    pub rig: Rig,
}

impl Setup {
    pub fn new() -> Self {
        let rig = Rig::gpu();
        let (pool, context) = (rig.pool(), CudaContext::new(0).unwrap());
        let ptx = Ptx::from_src(include_str!("../../examples/kernels.ptx"));
        let multiply = context.load_module(ptx).unwrap().load_function("multiply").unwrap();
        let streams = [(); 2].map(|()| context.new_stream().unwrap());
        let lanes =
            streams.each_ref().map(|it| Lane::on(&pool, pool.stream_from_cudarc(it).unwrap()));
        Self { streams, lanes, pool, multiply, rig }
    }
}
