//! A graph that is ready to launch.

use super::launch_order::LaunchOrder;
use super::launch_state::LaunchState;
use crate::Result;
use crate::driver::Executable;
use crate::stream::{Capture, Stream, SyncPoint, WorkKind};
use crate::sync::{Arc, Mutex};
use std::fmt;

/// Work that was captured once, to be launched many times. `T` is what the capture returned.
///
/// It keeps allocated, however early they are dropped, the vectors of the capture's transfers and the
/// device buffers that were used or asked for their address in it. It also keeps the device memory
/// that was freed in it. Dropping it does not wait: all of that goes back to the pool once its last
/// launch has finished.
///
/// ```
/// use streamalloc::{DeviceAdaptor, DeviceBuffer, MemoryPool, PinnedAdaptor, PinnedVec};
///
/// # let simulator = streamalloc::sim::Simulator::new();
/// # let pool = MemoryPool::builder().simulator(&simulator).build()?;
/// let stream = pool.create_stream()?;
/// let pinned = PinnedAdaptor::new(pool.pinned(), stream.clone());
/// let device = DeviceAdaptor::new(pool.device(), stream.clone());
///
/// let mut graph = stream.capture(|| {
///     let input = PinnedVec::<u32>::zeroed_in(2, pinned.clone());
///     let (scratch, input) = DeviceBuffer::from_pinned_in(input, device)?;
///     streamalloc::Result::<_>::Ok((input, scratch.to_pinned_in(pinned)?))
/// })?;
///
/// graph.kept_mut().0.with_host(|input| input.copy_from_slice(&[7, 8]))?;
/// graph.launch(&stream)?;
/// graph.kept_mut().1.with_host(|output| assert_eq!(output, [7, 8]))?;
/// # Ok::<(), streamalloc::Error>(())
/// ```
#[must_use = "dropping it destroys the graph"]
pub struct Graph<T = ()> {
    // First, so that its buffers find the graph released if it is idle.
    instance: Instance,
    kept: T,
}

struct Instance {
    executable: Executable,
    origin: Stream,
    capture: Arc<Capture>,
    order: Arc<LaunchOrder>,
    last_launch: Mutex<Option<Arc<SyncPoint>>>,
}

impl<T> Graph<T> {
    pub(super) fn new(
        executable: Executable,
        origin: Stream,
        capture: Arc<Capture>,
        order: Arc<LaunchOrder>,
        kept: T,
    ) -> Self {
        let last_launch = Mutex::default();
        Self { instance: Instance { executable, origin, capture, order, last_launch }, kept }
    }

    /// Queues the captured work on `stream`, and returns without waiting for it.
    ///
    /// It follows the work now queued on the streams of its buffers, and their later work follows
    /// it. So their uploads and downloads need no other ordering.
    ///
    /// # Errors
    /// The driver's, [`Error::BadStream`](crate::Error::BadStream) for a stream of another
    /// device, [`Error::Capturing`](crate::Error::Capturing) if
    /// one of these streams is capturing, or
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) during
    /// [`Transfer::with_host`](crate::Transfer::with_host). Nothing is then launched, unless it was
    /// the ordering afterwards that failed.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let Instance { executable, origin, order, last_launch, .. } = &self.instance;
        stream.state().check_device(origin.state())?;
        order.with_last_launch(|previous| {
            // Its stream cannot be locked later, out of id order.
            previous.iter().try_for_each(|point| point.record_fence())?;
            self.instance.launch_state().submit(stream, |submission| {
                previous.iter().try_for_each(|point| point.enqueue_wait(submission))?;
                submission
                    .driver()
                    .launch_graph(*executable, submission.get_handle(WorkKind::Arbitrary))?;
                *previous = Some(Arc::new(SyncPoint::after_work(submission, WorkKind::Arbitrary)));
                last_launch.lock().clone_from(previous);
                Ok(())
            })
        })
    }

    /// What the capture returned.
    pub fn kept(&self) -> &T {
        &self.kept
    }

    /// What the capture returned.
    pub fn kept_mut(&mut self) -> &mut T {
        &mut self.kept
    }
}

impl Instance {
    fn launch_state(&self) -> &LaunchState {
        LaunchState::of(&self.capture).expect("this crate began the capture")
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let context = self.origin.state().context();
        if !context.process().is_current() {
            return;
        }
        let (driver, executable) = (context.driver().clone(), self.executable);
        // It fails only once the context is lost.
        context.run_outside_callbacks(move || _ = driver.destroy_graph(executable));
        self.launch_state().retire();
        // The driver releases it too, but a moment later.
        if self.last_launch.lock().as_ref().is_none_or(|point| point.query() == Ok(true)) {
            self.capture.release();
        }
    }
}

impl<T> fmt::Debug for Graph<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph(captured on {:?})", self.instance.origin)
    }
}
