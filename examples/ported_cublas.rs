//! A cuBLAS program on cudarc, run as it was written and with the pool as its allocator.
//! Needs a GPU and cuBLAS: `cargo run --release --features cudarc --example ported_cublas`.

use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};
use cudarc::driver::{CudaContext, CudaSlice};
use std::time::Instant;
use streamalloc::MemoryPool;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const LAYERS: usize = 16;

/// Code that knows nothing of the pool.
fn multiply(
    blas: &CudaBlas,
    n: i32,
    [a, b]: [&CudaSlice<f32>; 2],
    product: &mut CudaSlice<f32>,
) -> Result<()> {
    let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
    let config =
        GemmConfig { transa, transb, m: n, n, k: n, alpha: 1.0, lda: n, ldb: n, beta: 0.0, ldc: n };
    // SAFETY: each matrix is `n` by `n`.
    Ok(unsafe { blas.gemm(config, a, b, product) }?)
}

/// The program. The original allocates from `$stream` itself, and the port from the pool.
macro_rules! program {
    ($stream:expr, $blas:expr, $matrix:expr, $n:expr, allocating from $allocator:expr) => {
        || -> Result<Vec<f32>> {
            let (weights, mut values) =
                ($allocator.clone_htod($matrix)?, $allocator.clone_htod($matrix)?);
            for _ in 0..LAYERS {
                let mut next = $allocator.alloc_zeros::<f32>(values.len())?;
                multiply($blas, $n, [&weights, &values], &mut next)?;
                values = next;
            }
            let result = $stream.clone_dtoh(&values)?;
            $stream.synchronize()?;
            Ok(result)
        }
    };
}

fn main() -> Result<()> {
    // First, because cudarc panics where there is no driver.
    let pool = MemoryPool::builder().device(0).build()?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let (blas, allocator) = (CudaBlas::new(stream.clone())?, pool.cudarc_allocator(&stream)?);
    for n in [32, 256, 1024] {
        let mut random = fastrand::Rng::with_seed(1);
        let matrix = Vec::from_iter((0..n * n).map(|_| random.f32() * 2.0 / n as f32));
        let original = program!(stream, &blas, &matrix, n, allocating from stream);
        let ported = program!(stream, &blas, &matrix, n, allocating from allocator);
        let result = ported()?;
        assert!(result == original()? && result[0] > 0.0);

        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..51 {
            for (times, run) in times.iter_mut().zip([&original as &dyn Fn() -> _, &ported]) {
                let start = Instant::now();
                times.push(run().map(|_| start.elapsed())?);
            }
        }
        let [before, after] = times.map(|mut times| *times.select_nth_unstable(25).1);
        println!(
            "{n} by {n}: equal results, in {after:.0?} on the pool and {before:.0?} without it"
        );
    }
    Ok(())
}
