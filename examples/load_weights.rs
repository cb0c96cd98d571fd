//! Loads a safetensors file into a few device buffers, with each tensor a view, and checks every
//! byte: `cargo run --release --example load_weights FILE`.

mod common;

use common::Result;
use indicatif::{ProgressBar, ProgressStyle};
use safetensors::{Dtype, SafeTensors, tensor::Metadata};
use std::ops::Range;
use std::process::ExitCode;
use std::{fs::File, path::Path, sync::mpsc, thread, time::Instant};
use streamalloc::{BoundPool, DeviceView, MemoryPlacement::CpuPinned};

/// What cuBLAS likes best. A file need not align its tensors at all.
const ALIGN: usize = 256;
/// A buffer takes tensors until it has this many bytes.
const SHARD: usize = 256 << 20;

struct Tensor {
    name: String,
    dtype: Dtype,
    in_file: Range<usize>,
    shard: usize,
    in_shard: Range<usize>,
}

/// Gives each tensor its place, and each buffer its size.
fn lay_out(header: &Metadata, data_start: usize) -> Result<(Vec<Tensor>, Vec<usize>)> {
    let (mut tensors, mut sizes) = (Vec::new(), Vec::new());
    for name in header.offset_keys() {
        let info = header.info(&name).ok_or("the header lacks a tensor that it lists")?;
        let in_file = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
        let start = sizes.pop_if(|size| *size < SHARD).unwrap_or(0);
        let (shard, in_shard) = (sizes.len(), start..start + in_file.len());
        sizes.push(in_shard.end.next_multiple_of(ALIGN));
        tensors.push(Tensor { name, dtype: info.dtype, in_file, shard, in_shard });
    }
    Ok((tensors, sizes))
}

fn load(path: &Path) -> Result<()> {
    let pool = common::pool()?;
    let gpu = pool.bind(&pool.create_stream()?);

    let start = Instant::now();
    // SAFETY: nothing changes the file while this program runs.
    let file = unsafe { memmap2::Mmap::map(&File::open(path)?) }?;
    let (header_len, header) = SafeTensors::read_metadata(&file)?;
    let (tensors, sizes) = lay_out(&header, size_of::<u64>() + header_len)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}")?;
    let bar = ProgressBar::new(header.data_len() as u64).with_style(style);
    let ticks = bar.clone();
    let mut stager = pool.stager()?.with_progress(move |bytes| ticks.inc(bytes as u64));

    // Taking device memory costs a seventh as long as filling it, so another thread does that ahead.
    let (made, ready) = mpsc::channel();
    let maker = gpu.clone();
    let maker = thread::spawn(move || {
        sizes.iter().all(|&size| made.send(maker.zeroed::<u8>(size)).is_ok())
    });
    let mut shards = Vec::new();
    for Tensor { in_file, shard, in_shard, .. } in &tensors {
        if *shard == shards.len() {
            shards.push(ready.recv()??);
        }
        stager.upload_file(
            &mut shards[*shard].slice_mut(in_shard.clone())?,
            path,
            in_file.start as u64,
        )?;
    }
    maker.join().map_err(|_| "the allocating thread panicked")?;
    gpu.stream().synchronize()?;
    let (seconds, gigabytes) = (start.elapsed().as_secs_f64(), file.len() as f64 / 1e9);
    bar.finish_and_clear();
    let (count, pinned) = (tensors.len(), pool.stats(CpuPinned).peak_reserved_bytes >> 20);
    println!(
        "{count} tensors, {gigabytes:.2} GB at {:.2} GB/s, {pinned} MiB pinned",
        gigabytes / seconds
    );

    let view = |tensor: &Tensor| shards[tensor.shard].slice(tensor.in_shard.clone());
    for tensor in tensors.iter().take(3) {
        let head = first_values(&gpu, view(tensor)?, tensor.dtype)?;
        println!("{}: {:?} {head}", tensor.name, tensor.dtype);
    }
    let (mut stager, mut back) = (stager.with_progress(drop), Vec::new());
    for tensor in &tensors {
        back.resize(tensor.in_file.len(), 0);
        stager.download(&view(tensor)?, &mut back)?;
        assert!(back == file[tensor.in_file.clone()], "{} differs from the file", tensor.name);
    }
    println!("every tensor equals the file");
    Ok(())
}

fn first_values(gpu: &BoundPool, tensor: DeviceView<'_, u8>, dtype: Dtype) -> Result<String> {
    let head = tensor.slice(..tensor.len().min(8))?;
    Ok(match dtype {
        Dtype::BF16 => format!("{:?}", gpu.download(&head.cast::<half::bf16>()?)?.wait()?),
        Dtype::F16 => format!("{:?}", gpu.download(&head.cast::<half::f16>()?)?.wait()?),
        Dtype::F32 => format!("{:?}", gpu.download(&head.cast::<f32>()?)?.wait()?),
        _ => format!("{:02x?}", gpu.download(&head)?.wait()?),
    })
}

fn main() -> ExitCode {
    let Some(path) = std::env::args_os().nth(1) else {
        eprintln!("usage: load_weights FILE.safetensors");
        return ExitCode::from(2);
    };
    let loaded = load(path.as_ref()).inspect_err(|error| eprintln!("{}: {error}", path.display()));
    if loaded.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
