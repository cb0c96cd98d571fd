//! A pool under test, and one way to allocate from it through any of its interfaces.

use std::alloc::Layout;
use std::fmt;
use std::ops::{Deref, Range};
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};
use streamalloc::MemoryPlacement::{self, Cpu, CpuPinned, Gpu, Managed};
use streamalloc::allocator_api2::alloc::Allocator;
use streamalloc::{ErrorCode, Placement, PoolAllocator, SafeRecorder, Severity};
use streamalloc::{ErrorLog, MemoryPool, MemoryStats, MemoryUsage, PoolBuilder, Result, Stream};
use streamalloc::{SafeMemAllocator, StreamAllocatorAdaptor, StreamOrderedAllocator};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// Longer than anything that works could take, however busy the machine.
pub const FOREVER: Duration = Duration::from_secs(120);

/// Polls for something that another thread or the driver is bound to do.
#[track_caller]
pub fn eventually(condition: impl FnMut() -> bool) {
    within(FOREVER, condition);
}

/// As `eventually`, with a deadline of the caller's.
#[track_caller]
pub fn within(deadline: Duration, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < deadline, "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// A pool and the log that all of its errors go to.
#[derive(Clone)]
pub struct Subject {
    pub pool: MemoryPool,
    pub log: Arc<ErrorLog>,
}

impl Deref for Subject {
    type Target = MemoryPool;
    fn deref(&self) -> &MemoryPool {
        &self.pool
    }
}

impl Subject {
    pub fn try_new(builder: PoolBuilder) -> Result<Self> {
        let log = Arc::new(ErrorLog::with_capacity(64));
        Ok(Self { pool: builder.recorder(log.clone()).build()?, log })
    }

    pub fn new(builder: PoolBuilder) -> Self {
        Self::try_new(builder).unwrap()
    }

    /// A stream whose handle is out, so that its frees are fenced.
    pub fn stream(&self) -> Stream {
        self.create_stream().inspect(|stream| _ = stream.as_raw()).unwrap()
    }

    pub fn route(&self, placement: MemoryPlacement, stream: Option<&Stream>) -> Route {
        let usage = MemoryUsage::Generic;
        Route { subject: self.clone(), placement, stream: stream.cloned(), usage, wait: None }
    }

    /// A route on a stream of its own.
    pub fn on_new_stream(&self, placement: MemoryPlacement) -> Route {
        self.route(placement, Some(&self.stream()))
    }

    /// The route without a stream, and one with.
    pub fn routes(&self, placement: MemoryPlacement) -> [Route; 2] {
        [self.route(placement, None), self.on_new_stream(placement)]
    }

    pub fn adaptor(&self, placement: MemoryPlacement, stream: &Stream) -> Box<dyn Allocator> {
        let stream = stream.clone();
        match placement {
            Managed => Box::new(StreamAllocatorAdaptor::new(self.managed(), stream)),
            Cpu => Box::new(StreamAllocatorAdaptor::new(self.host(), stream)),
            CpuPinned => Box::new(StreamAllocatorAdaptor::new(self.pinned(), stream)),
            Gpu => panic!("containers cannot live in device memory"),
        }
    }

    /// Empties the log.
    pub fn take_errors(&self) -> Vec<String> {
        let errors = (0..).map_while(|index| Some(self.log.get(index)?.text().into())).collect();
        self.log.clear();
        errors
    }

    /// Nothing is live or recorded, and all memory can be given back.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.check_invariants();
        self.trim().unwrap();
        for placement in MemoryPlacement::ALL {
            let stats = self.stats(placement);
            assert_eq!((stats.live_blocks, stats.reserved_bytes), (0, 0), "{stats:?}");
        }
        assert_eq!(self.take_errors(), [""; 0]);
    }
}

/// One placement, reached in a stream's order or, without one, through `SafeMemAllocator`.
#[derive(Clone)]
pub struct Route {
    pub subject: Subject,
    pub placement: MemoryPlacement,
    pub stream: Option<Stream>,
    pub usage: MemoryUsage,
    pub wait: Option<Duration>,
}

impl Route {
    pub fn stream(&self) -> &Stream {
        self.stream.as_ref().unwrap()
    }

    pub fn stats(&self) -> MemoryStats {
        self.subject.stats(self.placement)
    }

    /// The same route, whose allocations on a stream wait for room.
    pub fn waiting(&self, timeout: Duration) -> Self {
        Self { wait: Some(timeout), ..self.clone() }
    }

    fn configure<P: Placement>(&self, allocator: PoolAllocator<P>) -> PoolAllocator<P> {
        self.wait.into_iter().fold(allocator.with_usage(self.usage), PoolAllocator::waiting)
    }

    fn ordered<T>(&self, action: impl FnOnce(&dyn StreamOrderedAllocator) -> T) -> T {
        match self.placement {
            Managed => action(&self.configure(self.subject.managed())),
            Gpu => action(&self.configure(self.subject.device())),
            Cpu => action(&self.configure(self.subject.host())),
            CpuPinned => action(&self.configure(self.subject.pinned())),
        }
    }

    pub fn try_allocate(&self, size: usize, align: usize) -> Result<Block> {
        let Subject { pool, log } = &self.subject;
        let layout = Layout::from_size_align(size, align).unwrap();
        let start = match &self.stream {
            Some(stream) => self.ordered(|allocator| allocator.allocate(layout, stream)),
            None => pool.allocate(size, align, self.placement, self.usage, &**log),
        };
        Ok(Block { address: start?.as_ptr().expose_provenance(), layout })
    }

    #[track_caller]
    pub fn allocate(&self, size: usize) -> Block {
        self.try_allocate(size, 1).unwrap()
    }

    pub fn allocate_many(&self, count: usize, size: usize) -> Vec<Block> {
        (0..count).map(|_| self.allocate(size)).collect()
    }

    /// Returns where the block was.
    #[track_caller]
    pub fn free(&self, block: Block) -> Range<usize> {
        // SAFETY: a `Block` is live, and this one is consumed.
        unsafe { self.free_at(block.address, block.layout) }.unwrap();
        block.range()
    }

    pub fn free_all(&self, blocks: impl IntoIterator<Item = Block>) {
        blocks.into_iter().for_each(|block| _ = self.free(block));
    }

    /// Allocates and frees `count` times.
    pub fn churn(&self, count: usize, size: usize) {
        (0..count).for_each(|_| _ = self.free(self.allocate(size)));
    }

    /// # Safety
    /// If a block of this placement is live at `address`, the caller gives it up.
    pub unsafe fn free_at(&self, address: usize, layout: Layout) -> Result<()> {
        let Subject { pool, log } = &self.subject;
        let start = NonNull::new(with_exposed_provenance_mut(address)).unwrap();
        // SAFETY: the caller's promise; a pool rejects every other address.
        unsafe {
            match &self.stream {
                Some(stream) => self.ordered(|ordered| ordered.deallocate(start, layout, stream)),
                None => pool.deallocate(start.as_ptr(), self.placement, &**log),
            }
        }
    }

    pub fn resize_in_place(&self, block: &mut Block, size: usize) -> bool {
        let (start, old) = (NonNull::new(block.ptr()).unwrap(), block.layout);
        let resized = self.ordered(|allocator| {
            // SAFETY: the block is live, and takes on its new size below.
            unsafe { allocator.resize_in_place(start, old, size, self.stream()) }
        });
        if resized {
            block.layout = Layout::from_size_align(size, old.align()).unwrap();
        }
        resized
    }
}

/// A live block. Only touch its bytes where the CPU can, and while its pool lives.
#[derive(Debug)]
pub struct Block {
    pub address: usize,
    pub layout: Layout,
}

impl Block {
    pub fn ptr(&self) -> *mut u8 {
        with_exposed_provenance_mut(self.address)
    }

    pub fn size(&self) -> usize {
        self.layout.size()
    }

    pub fn range(&self) -> Range<usize> {
        self.address..self.address + self.size()
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the block is live and ours, and fresh pages are initialised.
        unsafe { std::slice::from_raw_parts_mut(self.ptr(), self.size()) }
    }

    pub fn filled(mut self, byte: u8) -> Self {
        self.bytes().fill(byte);
        self
    }

    pub fn holds(&mut self, byte: u8) -> bool {
        is_all(self.bytes(), byte)
    }
}

/// As fast as `memcmp`, even in an unoptimised build.
pub fn is_all(bytes: &[u8], byte: u8) -> bool {
    bytes.is_empty() || (bytes[0] == byte && bytes[1..] == bytes[..bytes.len() - 1])
}

/// A recorder that hands every error and message to a closure.
pub struct Listener<F>(pub F);

impl<F: Fn(String) + Send + Sync> SafeRecorder for Listener<F> {
    fn report_error(&self, _: ErrorCode, text: fmt::Arguments<'_>) {
        self.0(text.to_string());
    }

    fn report_message(&self, _: Severity, text: fmt::Arguments<'_>) {
        self.0(text.to_string());
    }
}
