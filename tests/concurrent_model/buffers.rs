//! Operations on device buffers. No buffer is empty, so every accepted call queues work.

use crate::shadow::{Effect, Shadow};
use crate::totals::Counter;
use crate::worker::{Worker, push_bounded, take_random};
use std::ptr::with_exposed_provenance_mut;
use streamalloc::{DeviceBuffer, Error};

const MAX_BUFFER_COUNT: usize = 10;

pub struct Buffer {
    pub device: DeviceBuffer<u32>,
    pub shadow: Shadow,
    /// Whether it was allocated in the current capture.
    pub is_scratch: bool,
}

impl Worker<'_> {
    /// Returns an index into `buffers`. Inside a capture, the buffer's stream joins it.
    pub fn choose_buffer(&mut self) -> Option<usize> {
        let index = self.rng.choice(0..self.buffers.len())?;
        self.fork_capture_to(&self.buffers[index].device.stream().clone())?;
        if self.recording.is_some() {
            self.buffers[index].shadow.mark_captured();
        }
        Some(index)
    }

    fn add_buffer(&mut self, device: DeviceBuffer<u32>, shadow: Shadow) {
        let is_scratch = self.recording.is_some();
        if is_scratch {
            shadow.mark_captured();
        }
        let buffer = Buffer { device, shadow, is_scratch };
        push_bounded(&mut self.rng, &mut self.buffers, MAX_BUFFER_COUNT, buffer);
    }

    /// A buffer that is created in a capture reads as zeroes until the first launch.
    pub fn create_buffer(&mut self) -> Option<()> {
        let gpu = self.context.pool.bind(&self.choose_stream()?);
        let (result, source) = if self.rng.u32(..4) == 0 {
            let len = self.choose_len();
            (gpu.zeroed(len), Shadow::zeroed(len))
        } else {
            let (vector, source) = self.create_vector()?;
            (gpu.upload(vector).map_err(Error::from), source)
        };
        let (device, shadow) = (self.check_result(result)?, Shadow::zeroed(source.len()));
        self.submit_effect(Effect::Copy { target: shadow.clone(), source });
        self.add_buffer(device, shadow);
        Some(())
    }

    pub fn drop_buffer(&mut self) -> Option<()> {
        take_random(&mut self.rng, &mut self.buffers).map(drop)
    }

    pub fn zero_range(&mut self) -> Option<()> {
        let index = self.choose_buffer()?;
        let range = self.choose_range(self.buffers[index].shadow.len());
        let result = self.buffers[index].device.zero(range.clone());
        self.check_result(result)?;
        self.submit_effect(Effect::Zero(self.buffers[index].shadow.slice(range)));
        Some(())
    }

    pub fn copy_between_buffers(&mut self) -> Option<()> {
        let indices = [self.choose_buffer()?, self.choose_buffer()?];
        let [target, source] = self.buffers.get_disjoint_mut(indices).ok()?;
        let len = self.rng.usize(1..=target.shadow.len().min(source.shadow.len()));
        let [target_range, source_range] = [&target, &source].map(|buffer| {
            let start = self.rng.usize(..=buffer.shadow.len() - len);
            start..start + len
        });
        let effect = Effect::Copy {
            target: target.shadow.slice(target_range.clone()),
            source: source.shadow.slice(source_range.clone()),
        };
        let result = target.device.copy_from(target_range, &source.device, source_range);
        self.check_result(result)?;
        self.submit_effect(effect);
        Some(())
    }

    /// A raw launch bypasses the submission lock, so it needs a stream that no other worker can
    /// capture: a private one, or one in this worker's capture.
    pub fn launch_kernel(&mut self) -> Option<()> {
        let index = self.choose_buffer()?;
        let Buffer { device, shadow, .. } = &self.buffers[index];
        if self.recording.is_none() && !self.private_streams.contains(device.stream()) {
            return None;
        }
        let values = with_exposed_provenance_mut(device.device_address() as usize);
        // SAFETY: the kernel is on the buffer's stream, which orders the buffer's free. In a
        // capture, `device_address` makes the graph hold the buffer.
        unsafe { self.context.rig.increment(device.stream(), values, device.len()) };
        self.submit_effect(Effect::Increment(shadow.clone()));
        Some(())
    }

    /// Elements that are appended in a capture read as zeroes until the first launch.
    pub fn grow_buffer(&mut self) -> Option<()> {
        let index = self.choose_buffer()?;
        let (vector, source) = self.create_vector()?;
        let Buffer { device, shadow, .. } = &mut self.buffers[index];
        let (old_len, old_capacity, count) = (device.len(), device.capacity(), vector.len());
        let (result, source) = match self.rng.u32(..3) {
            0 => (device.reserve(count), Shadow::zeroed(0)),
            1 => (device.extend_zeroed(count), Shadow::zeroed(count)),
            _ => (device.extend_from_pinned(vector).map(drop).map_err(Error::from), source),
        };
        // A call may relocate the buffer, and then be refused when it appends.
        if (device.len(), device.capacity()) != (old_len, old_capacity) {
            shadow.grow_to(device.len());
        }
        let appended_count = if result.is_ok() { source.len() } else { 0 };
        assert_eq!(device.len(), old_len + appended_count, "wrong length after {result:?}");
        let target = shadow.slice(old_len..device.len());
        let may_relocate = old_len + count > old_capacity;
        match result {
            Err(Error::InvalidArgument { .. }) if may_relocate && shadow.was_captured() => None,
            Err(Error::Capturing { .. }) if may_relocate && self.recording.is_some() => None,
            result => self.check_result(result),
        }?;
        self.submit_effect(Effect::Copy { target, source });
        self.count(Counter::Growths);
        Some(())
    }

    pub fn move_buffer(&mut self) -> Option<()> {
        let (stream, index) = (self.choose_stream()?, self.choose_buffer()?);
        let device = &mut self.buffers[index].device;
        let old_stream = device.stream().clone();
        let result = device.move_to(&stream);
        assert_eq!(device.stream(), if result.is_ok() { &stream } else { &old_stream });
        self.check_result(result)?;
        self.totals.add(Counter::Moves, usize::from(stream != old_stream));
        Some(())
    }

    pub fn split_buffer(&mut self) -> Option<()> {
        let index = self.choose_buffer()?;
        let Buffer { device, shadow, .. } = &mut self.buffers[index];
        let split_index = self.rng.choice(1..device.len())?;
        let (tail, shadow) =
            (device.split_off(split_index).unwrap(), shadow.split_off(split_index));
        self.add_buffer(tail, shadow);
        Some(())
    }

    pub fn verify_device_buffers(&mut self) {
        while let Some(Buffer { device, shadow, .. }) = self.buffers.pop() {
            let transfer = self.context.pool.bind(device.stream()).download(&device).unwrap();
            self.verify_values(&transfer.wait().unwrap(), &shadow);
        }
    }
}
