//! Forced contention: one worker keeps a capture open while another checks that it is refused.
//!
//! At most one request is pending, and workers serve requests until all have run their steps. So
//! every request is served, under any schedule.

use crate::support::subject::eventually as wait_until;
use crate::totals::Counter;
use crate::worker::Worker;
use std::sync::atomic::Ordering::Relaxed;
use streamalloc::{Error, Result, Stream};

impl Worker<'_> {
    /// Blocks inside the current capture until another worker has probed one of its streams.
    pub fn wait_for_probe(&mut self) {
        let context = self.context;
        if !context.config.has_contention() {
            return;
        }
        self.stalls.clear();
        let stream = self.rng.choice(&self.recording.as_ref().unwrap().streams).unwrap();
        // A poisoned lock means that a probe has failed, which ends the run.
        let Ok(mut request) = context.probe_request.lock() else { return };
        request.get_or_insert_with(|| stream.clone());
        drop(request);
        wait_until(|| {
            let request = context.probe_request.try_lock();
            request.is_ok_and(|request| request.as_ref() != Some(stream))
                || context.has_failed.load(Relaxed)
        });
    }

    pub fn serve_probe(&mut self) {
        // The capture stays open for as long as the lock is held.
        if let Ok(mut request) = self.context.probe_request.try_lock()
            && let Some(stream) = request.take()
            && !self.context.has_failed.load(Relaxed)
        {
            self.probe_stream(&stream);
        }
    }

    /// Asserts that every call that involves `stream` is refused. No shadow changes, so later
    /// checks detect any work that a refused call has queued.
    fn probe_stream(&mut self, stream: &Stream) {
        // A call that is wrongly accepted must fail the test, not block behind a stall.
        self.stalls.clear();
        let mut assert_refused = |call: &str, result: Result<()>| {
            assert!(
                matches!(result, Err(Error::Capturing { .. })),
                "{call} returned {result:?} during another thread's capture on {stream:?}"
            );
            self.totals.add(Counter::Refusals, 1);
        };
        let (gpu, private_stream) = (self.context.pool.bind(stream), &self.private_streams[0]);
        let private_gpu = self.context.pool.bind(private_stream);
        assert_refused("synchronize", stream.synchronize());
        assert_refused("capture", stream.capture(|| Ok(())).map(drop));
        assert_refused("zeroed", gpu.zeroed::<u32>(1).map(drop));
        assert_refused("wait_for as the waiter", stream.wait_for(private_stream));
        assert_refused("wait_for as the producer", private_stream.wait_for(stream));
        for graph in &mut self.graphs {
            assert_refused("launch", graph.launch(stream));
            for entry in graph.kept_mut().vectors.iter_mut().filter(|e| e.stream == *stream) {
                assert_refused("with_host", entry.transfer.with_host(|_| ()));
            }
        }
        for device in self.buffers.iter_mut().map(|buffer| &mut buffer.device) {
            if device.stream() != stream {
                assert_refused("move_to the stream", device.move_to(stream));
                continue;
            }
            let mut other = private_gpu.zeroed::<u32>(1).unwrap();
            let mut vector = private_gpu.vec(1).unwrap();
            vector.push(u32::MAX);
            assert_refused("zero", device.zero(..));
            assert_refused("upload", device.upload(..1, vector).map(drop).map_err(Error::from));
            assert_refused("download", private_gpu.download(device).map(drop));
            assert_refused("copy_from as the target", device.copy_from(..1, &other, ..));
            assert_refused("copy_from as the source", other.copy_from(.., device, ..1));
            assert_refused("move_to another stream", device.move_to(private_stream));
        }
    }
}
