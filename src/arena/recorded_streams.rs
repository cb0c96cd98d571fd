//! The streams that `record_stream` has named for live blocks.

use crate::heap::Address;
use crate::stream::Stream;
use crate::sync::{Mutex, Ordering::Relaxed, plain};
use std::collections::HashMap;

const FILTER_BITS: u32 = 8;

pub struct RecordedStreams {
    streams: Mutex<HashMap<Address, Vec<Stream>>>,
    /// The number of entries for each hash value, so that other blocks' frees take no lock.
    filter: [plain::AtomicU32; 1 << FILTER_BITS],
}

impl RecordedStreams {
    pub fn new() -> Self {
        Self { streams: Mutex::default(), filter: [const { plain::AtomicU32::new(0) }; _] }
    }

    fn get_counter(&self, address: Address) -> &plain::AtomicU32 {
        &self.filter[(address.0 as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) as usize
            >> (usize::BITS - FILTER_BITS)]
    }

    /// Relaxed is enough: a block's free is ordered after the calls that recorded its streams.
    pub fn may_contain(&self, address: Address) -> bool {
        self.get_counter(address).load(Relaxed) > 0
    }

    pub fn insert(&self, address: Address, stream: &Stream) {
        let mut streams = self.streams.lock();
        let recorded = streams.entry(address).or_default();
        if recorded.is_empty() {
            self.get_counter(address).fetch_add(1, Relaxed);
        }
        if !recorded.contains(stream) {
            recorded.push(stream.clone());
        }
    }

    pub fn remove(&self, address: Address) -> Vec<Stream> {
        let removed =
            self.may_contain(address).then(|| self.streams.lock().remove(&address)).flatten();
        removed.inspect(|_| _ = self.get_counter(address).fetch_sub(1, Relaxed)).unwrap_or_default()
    }
}
