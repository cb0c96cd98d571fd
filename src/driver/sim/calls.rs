//! The calls that a test can count, trap and fail.

const NAMES: [&str; 24] = [
    "map",
    "allocate",
    "free",
    "register",
    "unregister",
    "create_stream",
    "check_stream",
    "stream_id",
    "synchronize",
    "capture",
    "capture_id",
    "watch_graph",
    "begin_capture",
    "end_capture",
    "launch_graph",
    "create_event",
    "record",
    "record_device",
    "query",
    "enqueue_wait",
    "copy",
    "zero",
    "load_kernels",
    "kernel",
];

/// A call's place in the list. A misspelt name would make a test pass without testing anything.
#[track_caller]
pub fn position(call: &str) -> usize {
    match NAMES.iter().position(|name| *name == call) {
        Some(position) => position,
        None => panic!("the simulator has no call named {call:?}; it has {}", NAMES.join(", ")),
    }
}

/// Which call is to fail.
#[derive(Clone, Copy, PartialEq)]
enum Due {
    Ordinal(usize),
    Next(usize),
}

#[derive(Default)]
pub struct Calls {
    counts: [usize; NAMES.len()],
    /// Those that have not fired, oldest first, with their ids and errors.
    failures: Vec<(u64, Due, i32)>,
    last_id: u64,
}

impl Calls {
    /// Counts a call, and returns its ordinal.
    pub fn count(&mut self, call: &str) -> usize {
        self.counts[position(call)] += 1;
        self.total()
    }

    #[track_caller]
    pub fn made(&self, call: &str) -> usize {
        self.counts[position(call)]
    }

    pub fn total(&self) -> usize {
        self.counts.iter().sum()
    }

    /// Fails the `n`th call from now, in place of any other chosen by number.
    pub fn fail_nth(&mut self, n: usize, code: i32) {
        self.failures.retain(|(_, due, _)| matches!(due, Due::Next(_)));
        // First, because it gets only one chance.
        self.failures.insert(0, (0, Due::Ordinal(self.total() + n), code));
    }

    /// Fails the next call of this name. Returns the failure's id.
    #[track_caller]
    pub fn fail_next(&mut self, call: &str, code: i32) -> u64 {
        self.last_id += 1;
        self.failures.push((self.last_id, Due::Next(position(call)), code));
        self.last_id
    }

    pub fn is_armed(&self, failure: u64) -> bool {
        self.failures.iter().any(|(id, ..)| *id == failure)
    }

    pub fn disarm(&mut self, failure: u64) {
        self.failures.retain(|(id, ..)| *id != failure);
    }

    /// The error that this call must return, if any.
    pub fn take_failure(&mut self, call: &str, ordinal: usize) -> Option<i32> {
        let is_due = |due| due == Due::Ordinal(ordinal) || due == Due::Next(position(call));
        let at = self.failures.iter().position(|&(_, due, _)| is_due(due))?;
        Some(self.failures.remove(at).2)
    }
}
