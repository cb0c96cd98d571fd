//! Moves memory that is not pinned, and files, through a few pinned chunks on several threads.

mod device_side;
mod job;
mod ring;
mod streaming;

pub use device_side::{StagingSource, StagingTarget};

use super::PinnedAdaptor;
use super::span::Span;
use crate::sync::CopyPool;
use crate::{Error, MemoryPlacement::CpuPinned, MemoryPool, Result, Stream};
use bytemuck::Pod;
use job::Job;
use ring::Ring;
use std::fs::File;
use std::path::Path;
use std::{fmt, io};

/// Copies ordinary slices and files to and from the device on several threads.
///
/// Threads copy through pinned chunks while the GPU moves the earlier ones. Both start on first use,
/// and are kept until the stager is dropped, so keep one and use it again.
///
/// ```
/// use streamalloc::MemoryPool;
///
/// # let simulator = streamalloc::sim::Simulator::new();
/// # let pool = MemoryPool::builder().simulator(&simulator).build()?;
/// let (gpu, mut stager) = (pool.bind(&pool.create_stream()?), pool.stager()?);
/// let (values, mut back) = (vec![1.5_f32; 1 << 20], vec![0.0; 1 << 20]);
/// let mut buffer = gpu.zeroed(values.len())?;
/// stager.upload(&mut buffer, &values)?;
/// stager.download(&buffer, &mut back)?;
/// assert_eq!(back, values);
/// # Ok::<(), streamalloc::Error>(())
/// ```
///
/// # Errors
/// Any copy can fail with the driver's error or the pool's, with [`Error::LengthMismatch`], or with
/// [`Error::Capturing`]: a graph cannot record it. The target may then be partly written.
pub struct Stager {
    ring: Ring,
    threads: CopyPool,
    progress: Option<Box<dyn Fn(usize) + Send + Sync>>,
    pool: MemoryPool,
    /// The last stream of another library. Keeping it makes wrapping it again cheap.
    wrapped_stream: Option<Stream>,
}

impl MemoryPool {
    /// A stager that takes its chunks from this pool.
    ///
    /// # Errors
    /// As [`create_stream`](Self::create_stream).
    pub fn stager(&self) -> Result<Stager> {
        let pinned = PinnedAdaptor::new(self.pinned(), self.create_stream()?);
        Ok(Stager {
            ring: Ring::new(pinned, self.stats(CpuPinned).limit_bytes / 2),
            threads: CopyPool::for_cores(usize::MAX),
            progress: None,
            pool: self.clone(),
            wrapped_stream: None,
        })
    }
}

impl Stager {
    /// The most pinned bytes that it holds, and at least 8 KiB. The default is half of the pool's limit.
    /// It never takes over 48 MiB, since more would be slower.
    #[must_use]
    pub fn with_budget(self, bytes: usize) -> Self {
        Self { ring: self.ring.with_budget(bytes), ..self }
    }

    /// The most threads that copy, the caller's included. The default is one for each core, up to 16.
    #[must_use]
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: CopyPool::new(threads), ..self }
    }

    /// Calls `progress` with the bytes of each chunk that has been copied, from any of its threads.
    #[must_use]
    pub fn with_progress(self, progress: impl Fn(usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    /// Copies `source` into `target`, in the order of the target's stream. It returns once it has read
    /// `source`, when the last chunks may still be on their way.
    ///
    /// # Errors
    /// See [`Stager`].
    pub fn upload<T: Pod>(
        &mut self,
        target: &mut impl StagingTarget<T>,
        source: &[T],
    ) -> Result<()> {
        let (pool, mut job) = self.job();
        target.with_target(pool, |device| {
            device.span.check_fits(Span::of(source))?;
            job.upload(device, if size_of::<T>() == 0 { &[] } else { bytemuck::cast_slice(source) })
        })
    }

    /// As [`upload`](Self::upload), from the bytes of a file that begin at `offset`. For a part of the
    /// target, pass a view.
    ///
    /// # Errors
    /// One that names the file, if it cannot be read or is too short. Nothing is copied from a file
    /// that is too short at the start. Otherwise one that wraps an error of [`Stager`].
    pub fn upload_file<T: Pod>(
        &mut self,
        target: &mut impl StagingTarget<T>,
        path: impl AsRef<Path>,
        offset: u64,
    ) -> io::Result<()> {
        let named = |error: io::Error| {
            io::Error::new(
                error.kind(),
                format!("cannot read `{}`: {error}", path.as_ref().display()),
            )
        };
        let file = File::open(&path).map_err(named)?;
        let metadata = file.metadata().map_err(named)?;
        let (pool, mut job) = self.job();
        let uploaded = target.with_target(pool, |device| {
            let size = device.span.len * size_of::<T>();
            if metadata.is_file()
                && offset.checked_add(size as u64).is_none_or(|end| end > metadata.len())
            {
                let text = format!(
                    "it has {} bytes, and {size} are requested from {offset} on",
                    metadata.len()
                );
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, text));
            }
            job.upload_file(device, size, |at, slice| {
                read_at(&file, slice, offset.saturating_add(at as u64))
            })
        });
        let is_ours = |error: &io::Error| error.get_ref().is_some_and(|cause| cause.is::<Error>());
        uploaded.map_err(|error| if is_ours(&error) { error } else { named(error) })
    }

    /// Copies `source` into `target`, after the work queued on the source's stream. It returns once
    /// `target` is written.
    ///
    /// # Errors
    /// See [`Stager`].
    pub fn download<T: Pod>(
        &mut self,
        source: &impl StagingSource<T>,
        target: &mut [T],
    ) -> Result<()> {
        let (pool, mut job) = self.job();
        source.with_source(pool, |device| {
            Span::of(target).check_fits(device.span)?;
            job.download(
                device,
                if size_of::<T>() == 0 { &mut [] } else { bytemuck::cast_slice_mut(target) },
            )
        })
    }

    fn job(&mut self) -> (&MemoryPool, Job<'_>) {
        let Self { ring, threads, progress, pool, wrapped_stream } = self;
        (pool, Job { ring, threads, progress: progress.as_deref(), wrapped_stream })
    }
}

#[cfg(unix)]
fn read_at(file: &File, chunk: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, chunk, offset)
}

#[cfg(windows)]
fn read_at(file: &File, chunk: &mut [u8], offset: u64) -> io::Result<()> {
    let count = std::os::windows::fs::FileExt::seek_read(file, chunk, offset)?;
    match count {
        _ if count == chunk.len() => Ok(()),
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => read_at(file, &mut chunk[count..], offset + count as u64),
    }
}

impl fmt::Debug for Stager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Stager({} threads, {} bytes, {:?})",
            self.threads.thread_count(),
            self.ring.capacity(),
            self.pool
        )
    }
}
