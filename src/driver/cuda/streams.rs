//! Streams, events and graph capture on CUDA.

use super::api::{CopyAttributes, Handle, status};
use super::context::with_current;
use super::{CAPTURE_MODE_RELAXED, CudaDriver};
use crate::driver::{
    CaptureStatus, CopyJob, Direction, Event, Executable, GraphWatch, Kernel, RawGraph, RawStream,
    Streams,
};
use crate::{DriverError, Error, Result};
use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

const NON_BLOCKING: c_uint = 1;
const DISABLE_TIMING: c_uint = 2;
const NO_DESTRUCTOR_SYNC: c_uint = 1;
const MOVE_REFERENCES: c_uint = 1;
const NOT_CAPTURING: c_int = 0;
const CAPTURE_ACTIVE: c_int = 1;
const IN_STREAM_ORDER: c_int = 1;
const DURING_THE_CALL: c_int = 2;
const MEMCPY_NODE: c_int = 1;
const MEMSET_NODE: c_int = 2;
const MEMORY_TYPE: c_int = 2;
const NOT_READY: c_int = 600;
/// The default stream's answer while a blocking stream captures.
const CAPTURE_IMPLICIT: c_int = 906;

impl CudaDriver {
    /// A created stream knows its context; the default stream is that of the current one.
    #[inline]
    fn on_stream<T>(&self, stream: RawStream, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if stream.is_default() {
            self.in_context(call)
        } else {
            self.context.check().and_then(|()| call())
        }
    }

    /// Whether a live stream, of `context`, is in a green context on our device. That is a share of
    /// the primary context: it has the same memory, takes its events, and is covered by its fences.
    fn is_green_on_device(&self, stream: RawStream, context: Handle) -> Result<bool> {
        let (api, mut green, mut device) = (self.api, 0, 0);
        // SAFETY: the stream is alive.
        match unsafe { api.cuStreamGetGreenCtx(stream.0, &mut green) } {
            Err(Error::MissingSymbol { .. }) => return Ok(false),
            asked => asked?,
        }
        // SAFETY: a live stream's context is alive, and the call only writes through the reference.
        unsafe { with_current(api, context, || api.cuCtxGetDevice(&mut device)) }?;
        Ok(green != 0 && device == self.device.id)
    }

    /// `source_order` says when the sources may be read.
    ///
    /// # Safety
    /// The context is current. The columns have one length, and their ranges are valid.
    unsafe fn copy_batch(
        &self,
        on: RawStream,
        [to, from, sizes]: [&[usize]; 3],
        source_order: c_int,
    ) -> Result<()> {
        let (api, count) = (self.api, sizes.len());
        let [to, from, sizes] = [to, from, sizes].map(<[usize]>::as_ptr);
        let attributes = CopyAttributes { source_order, ..CopyAttributes::default() };
        // SAFETY: the caller's promise.
        unsafe { api.cuMemcpyBatchAsync_v2(to, from, sizes, count, &attributes, &0, 1, on.0) }
    }

    /// Whether `address` is surely in ordinary host memory, of which the driver knows nothing.
    fn is_pageable(&self, address: usize) -> bool {
        let mut kind = 0;
        // SAFETY: the result is an integer, and stays 0 for an address that the driver does not know.
        let result =
            unsafe { self.api.cuPointerGetAttributes(1, &MEMORY_TYPE, &&raw mut kind, address) };
        result.is_ok() && kind == 0
    }

    /// The id and graph of the capture that the stream is recording.
    fn recording(&self, stream: RawStream) -> Result<Option<(u64, Handle)>> {
        let (mut state, mut id, mut graph) = (0, 0, 0);
        // SAFETY: the stream is alive, and the last two outputs are optional.
        self.on_stream(stream, || unsafe {
            let (api, raw) = (self.api, stream.0);
            api.cuStreamGetCaptureInfo_v2(
                raw,
                &mut state,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut(),
            )
        })?;
        Ok((state == CAPTURE_ACTIVE).then_some((id, graph)))
    }
}

/// Runs on a driver thread, where no CUDA call is allowed.
unsafe extern "system" fn release_watch(watch: *mut c_void) {
    // SAFETY: `watch_graph` boxed it, and the driver calls this once.
    unsafe { Box::from_raw(watch.cast::<GraphWatch>()) }.release();
}

impl Streams for CudaDriver {
    fn create_stream(&self) -> Result<RawStream> {
        let mut stream = 0;
        // SAFETY: the call only writes through the reference.
        self.in_context(|| unsafe { self.api.cuStreamCreate(&mut stream, NON_BLOCKING) })?;
        Ok(RawStream(stream))
    }

    fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is ours and is not used again. Its queued work still runs.
        self.in_context(|| unsafe { self.api.cuStreamDestroy_v2(stream.0) })
    }

    fn check_stream(&self, stream: RawStream) -> Result<()> {
        let mut context = 0;
        // SAFETY: whoever adopts the stream vouches that it is alive.
        self.on_stream(stream, || unsafe { self.api.cuStreamGetCtx(stream.0, &mut context) })?;
        let is_ours =
            context == self.context.handle() || self.is_green_on_device(stream, context)?;
        let reason = "it is not in the primary context of the pool's device, or a green one";
        if is_ours { Ok(()) } else { Err(Error::BadStream { reason }) }
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is alive.
        self.in_context(|| unsafe { self.api.cuStreamSynchronize(stream.0) })
    }

    fn stream_id(&self, stream: RawStream) -> Result<Option<u64>> {
        let mut id = 0;
        // SAFETY: the stream is alive.
        match self.on_stream(stream, || unsafe { self.api.cuStreamGetId(stream.0, &mut id) }) {
            Err(Error::MissingSymbol { .. }) => Ok(None),
            asked => asked.map(|()| Some(id)),
        }
    }

    fn query_capture(&self, stream: RawStream) -> Result<CaptureStatus> {
        let mut state = NOT_CAPTURING;
        // SAFETY: the stream is alive.
        let ask = || unsafe { self.api.cuStreamIsCapturing(stream.0, &mut state) };
        match self.on_stream(stream, ask) {
            Ok(()) if state == NOT_CAPTURING => Ok(CaptureStatus::Idle),
            Ok(()) if state == CAPTURE_ACTIVE => Ok(CaptureStatus::Recording),
            failed if status(&failed) == Some(CAPTURE_IMPLICIT) => Ok(CaptureStatus::Blocked),
            // A callback cannot ask about the default stream, nor queue anything that would matter.
            failed
                if stream.is_default() && status(&failed) == Some(DriverError::NOT_PERMITTED) =>
            {
                Ok(CaptureStatus::Idle)
            }
            other => other.map(|()| CaptureStatus::Blocked),
        }
    }

    fn is_surely_uncaptured(&self, stream: RawStream) -> bool {
        let mut state = CAPTURE_ACTIVE;
        // SAFETY: the stream is alive.
        let mut ask = || unsafe { self.api.cuStreamIsCapturing(stream.0, &mut state) };
        // The legacy default stream cannot be captured.
        stream.is_default()
            || (self.context.check().is_ok() && ask().is_ok() && state == NOT_CAPTURING)
    }

    fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        Ok(self.recording(stream)?.map(|(id, _)| id))
    }

    fn watch_graph(&self, stream: RawStream, watch: &GraphWatch) -> Result<()> {
        let Some((_, graph)) = self.recording(stream)? else {
            return Err(Error::BadStream { reason: "its capture ended during a free" });
        };
        let (api, mut object) = (self.api, 0);
        // SAFETY: the graph is alive while its capture lasts. The object owns the box once it
        // exists; if the graph will not take it, we keep it, so the watch is never released early.
        self.in_context(|| unsafe {
            let data = Box::into_raw(Box::new(watch.clone()));
            api.cuUserObjectCreate(&mut object, data.cast(), release_watch, 1, NO_DESTRUCTOR_SYNC)
                .inspect_err(|_| drop(Box::from_raw(data)))?;
            api.cuGraphRetainUserObject(graph, object, 1, MOVE_REFERENCES)
        })
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is alive.
        self.in_context(|| unsafe {
            self.api.cuStreamBeginCapture_v2(stream.0, CAPTURE_MODE_RELAXED)
        })
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let mut graph = 0;
        // SAFETY: the stream is alive.
        self.in_context(|| unsafe { self.api.cuStreamEndCapture(stream.0, &mut graph) })?;
        Ok(RawGraph(graph))
    }

    fn list_copied_addresses(&self, graph: RawGraph) -> Result<BTreeSet<usize>> {
        let (api, mut count, mut kind, mut words) = (self.api, 0, 0, [0; _]);
        let mut addresses = BTreeSet::new();
        // SAFETY: the graph is alive, and each output is as large as the call needs.
        self.in_context(|| unsafe {
            api.cuGraphGetNodes(graph.0, null_mut(), &mut count)?;
            let mut nodes = vec![0; count.max(1)];
            api.cuGraphGetNodes(graph.0, nodes.as_mut_ptr(), &mut nodes.len())?;
            for &node in &nodes[..count] {
                api.cuGraphNodeGetType(node, &mut kind)?;
                if kind == MEMCPY_NODE {
                    api.cuGraphMemcpyNodeGetParams(node, &mut words)?;
                    // `srcDevice` and `dstDevice`.
                    addresses.extend([words[6], words[17]]);
                } else if kind == MEMSET_NODE {
                    api.cuGraphMemsetNodeGetParams(node, &mut words)?;
                    addresses.insert(words[0]);
                }
            }
            Ok(addresses)
        })
    }

    fn instantiate_graph(&self, graph: RawGraph) -> Result<Executable> {
        let mut executable = 0;
        // SAFETY: the graph is alive. The executable keeps its own references to the user objects.
        let instantiate =
            || unsafe { self.api.cuGraphInstantiateWithFlags(&mut executable, graph.0, 0) };
        let result = self.in_context(instantiate);
        self.destroy_raw_graph(graph);
        result.map(|()| Executable(executable))
    }

    fn destroy_raw_graph(&self, graph: RawGraph) {
        // SAFETY: the graph is ours and is not used again.
        _ = self.in_context(|| unsafe { self.api.cuGraphDestroy(graph.0) });
    }

    fn launch_graph(&self, graph: Executable, stream: RawStream) -> Result<()> {
        // SAFETY: both are alive.
        self.in_context(|| unsafe { self.api.cuGraphLaunch(graph.0, stream.0) })
    }

    fn destroy_graph(&self, graph: Executable) -> Result<()> {
        // SAFETY: the graph is ours and is not used again.
        self.in_context(|| unsafe { self.api.cuGraphExecDestroy(graph.0) })
    }

    fn create_event(&self) -> Result<Event> {
        let mut event = 0;
        // SAFETY: the call only writes through the reference.
        self.in_context(|| unsafe { self.api.cuEventCreate(&mut event, DISABLE_TIMING) })?;
        Ok(Event(event))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        // SAFETY: the event is ours and is not used again. It may be unfinished.
        self.in_context(|| unsafe { self.api.cuEventDestroy_v2(event.0) })
    }

    fn record(&self, event: Event, stream: RawStream) -> Result<()> {
        // SAFETY: both are alive.
        let record = || unsafe { self.api.cuEventRecord(event.0, stream.0) };
        if stream.is_default() {
            return self.in_context(record);
        }
        // The driver would let a callback record, and so wait on the queue that it holds up.
        self.context.check_takes_work().and_then(|()| record())
    }

    fn record_device(&self, event: Event) -> Result<()> {
        self.context.check_takes_work()?;
        // SAFETY: both are alive.
        match unsafe { self.api.cuCtxRecordEvent(self.context.handle(), event.0) } {
            // Drivers before 12.5 can only wait. Whatever the event last covered is then done too.
            Err(Error::MissingSymbol { .. }) => {
                // SAFETY: the call has no preconditions.
                self.in_context(|| unsafe { self.api.cuCtxSynchronize() })
            }
            recorded => recorded,
        }
    }

    fn is_finished(&self, event: Event) -> Result<bool> {
        self.context.check()?;
        // SAFETY: the event is alive.
        let finished = self.relaxed(|| unsafe { self.api.cuEventQuery(event.0) });
        if status(&finished) == Some(NOT_READY) { Ok(false) } else { finished.map(|()| true) }
    }

    fn enqueue_wait(&self, stream: RawStream, event: Event) -> Result<()> {
        // SAFETY: both are alive.
        self.in_context(|| unsafe { self.api.cuStreamWaitEvent(stream.0, event.0, 0) })
    }

    unsafe fn enqueue_copy(&self, on: RawStream, way: Direction, copy: CopyJob) -> Result<()> {
        let (api, CopyJob { to, from, size }) = (self.api, copy);
        // SAFETY: the caller vouches for both ranges.
        let copy = || unsafe {
            match way {
                Direction::Upload => api.cuMemcpyHtoDAsync_v2(to, from, size, on.0),
                Direction::Download => api.cuMemcpyDtoHAsync_v2(to, from, size, on.0),
                Direction::OnDevice => api.cuMemcpyDtoDAsync_v2(to, from, size, on.0),
            }
        };
        // Without its context, a copy cannot span two mappings. No capture mode forbids one.
        self.context.enter(copy)
    }

    fn can_batch_copies(&self) -> bool {
        self.api.has_batch_copy()
    }

    unsafe fn enqueue_batch(&self, on: RawStream, copies: &[CopyJob]) -> Result<()> {
        let column = |field: fn(&CopyJob) -> usize| Vec::from_iter(copies.iter().map(field));
        let (to, from, sizes) = (column(|it| it.to), column(|it| it.from), column(|it| it.size));
        // SAFETY: the caller vouches for every range.
        self.context.enter(|| unsafe { self.copy_batch(on, [&to, &from, &sizes], IN_STREAM_ORDER) })
    }

    unsafe fn upload_pageable(&self, on: RawStream, copy: CopyJob) -> Result<bool> {
        let CopyJob { to, from, size } = copy;
        // From memory that the driver knows, the call would wait for the stream's earlier work.
        let upload = || match self.is_pageable(from) {
            // SAFETY: the caller vouches for both ranges.
            true => unsafe { self.copy_batch(on, [&[to], &[from], &[size]], DURING_THE_CALL) }
                .map(|()| true),
            false => Ok(false),
        };
        if self.can_batch_copies() && !on.is_default() {
            self.context.enter(upload)
        } else {
            Ok(false)
        }
    }

    fn load_kernels(&self) -> Result<()> {
        if self.kernels.is_loaded() {
            Ok(())
        } else {
            self.in_context(|| self.kernels.functions()).map(drop)
        }
    }

    unsafe fn enqueue_kernel(&self, on: RawStream, kernel: Kernel) -> Result<()> {
        // SAFETY: the caller's promise.
        self.in_context(|| unsafe { self.kernels.launch(on, kernel) })
    }

    unsafe fn enqueue_zero(&self, on: RawStream, start: usize, size: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.in_context(|| unsafe { self.api.cuMemsetD8Async(start, 0, size, on.0) })
    }
}
