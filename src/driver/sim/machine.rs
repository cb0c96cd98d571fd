//! The simulated device: queues of work, events and captures, which follow CUDA's rules.

use crate::driver::{Event, GraphWatch, RawStream};
use crate::sync::Arc;
use crate::sync::thread::{self, ThreadId};
use crate::{DriverError, Result};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

const INVALID_HANDLE: i32 = 400;
const NOT_WHILE_CAPTURING: i32 = 900;
const CAPTURE_INVALIDATED: i32 = 901;
const CAPTURES_MERGED: i32 = 902;
const FIRST_HANDLE: usize = 16;

#[derive(Clone)]
pub enum Work {
    Run(Arc<dyn Fn() + Send + Sync>),
    /// Waits until this stall is lifted.
    Stall(u64),
    Wait(Point),
}

/// The work queued up to a moment, on one queue or on all.
#[derive(Clone, Copy)]
pub struct Point {
    queue: Option<u64>,
    moment: u64,
}

#[derive(Clone, Copy)]
enum Mark {
    At(Point),
    InCapture(u64),
}

/// A live stream.
#[derive(Default)]
struct Queue {
    /// Unlike the handle, it is never reused.
    id: u64,
    capture: Option<u64>,
}

#[derive(Default)]
pub struct Recording {
    pub work: Vec<Work>,
    pub watches: Vec<GraphWatch>,
    pub invalidated: bool,
    /// The streams that have joined it.
    members: Vec<RawStream>,
    /// The thread that began it, if this crate did.
    owner: Option<ThreadId>,
}

#[derive(Default)]
pub struct Machine {
    clock: u64,
    queues: HashMap<usize, Queue>,
    /// Handles of destroyed streams.
    spare_handles: BTreeSet<usize>,
    /// Work that is held back, with when it was queued, by queue id. It outlasts its stream. No
    /// entry is empty, so idle streams cost nothing.
    backlog: BTreeMap<u64, VecDeque<(u64, Work)>>,
    /// With when each was recorded.
    events: HashMap<usize, (Mark, Instant)>,
    captures: HashMap<u64, Recording>,
    pub stalls: HashSet<u64>,
    /// Calls that would be undefined behaviour or break a promise on a real device.
    pub misuses: Vec<String>,
}

/// The default stream has two handles.
fn handle(stream: RawStream) -> usize {
    if stream.is_default() { RawStream::DEFAULT.0 } else { stream.0 }
}

impl Machine {
    pub fn new() -> Self {
        Self { queues: [(RawStream::DEFAULT.0, Queue::default())].into(), ..Self::default() }
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn misuse<T>(&mut self, call: &'static str) -> Result<T> {
        self.misuses.push(format!("use of a destroyed {call}"));
        Err(DriverError { call, code: INVALID_HANDLE }.into())
    }

    fn queue(&mut self, stream: RawStream) -> Result<&mut Queue> {
        let handle = handle(stream);
        if !self.queues.contains_key(&handle) {
            return self.misuse("stream");
        }
        Ok(self.queues.entry(handle).or_default())
    }

    /// As on CUDA, a new stream gets the handle of one just destroyed.
    pub fn create_stream(&mut self) -> RawStream {
        let handle = self.spare_handles.pop_first().unwrap_or(FIRST_HANDLE + self.streams());
        let id = self.tick();
        self.queues.insert(handle, Queue { id, capture: None });
        RawStream(handle)
    }

    pub fn destroy_stream(&mut self, stream: RawStream) -> Result<()> {
        if stream.is_default() || self.queues.remove(&stream.0).is_none() {
            return self.misuse("stream");
        }
        self.spare_handles.insert(stream.0);
        Ok(())
    }

    pub fn stream_id(&mut self, stream: RawStream) -> Result<u64> {
        self.stream_point(stream).and_then(|_| Ok(self.queue(stream)?.id))
    }

    /// Created streams, which the default one is not.
    pub fn streams(&self) -> usize {
        self.queues.len() - 1
    }

    /// CUDA crashes if a call on a stream overlaps the beginning or the end of its capture. That could
    /// happen to any thread but the owner.
    fn check_owner(&mut self, stream: RawStream) -> Result<()> {
        let owner = self.recording(stream)?.and_then(|(_, recording)| recording.owner);
        if owner.is_some_and(|owner| owner != thread::current_id()) {
            self.misuses.push("work queued in another thread's capture".into());
        }
        Ok(())
    }

    pub fn enqueue(&mut self, stream: RawStream, work: Work) -> Result<()> {
        self.check_owner(stream)?;
        if let Some((_, recording)) = self.recording(stream)? {
            recording.work.push(work);
            return Ok(());
        }
        let (moment, id) = (self.tick(), self.queue(stream)?.id);
        // New work frees no other, so there is no need to look at the other queues.
        if self.backlog.contains_key(&id) || !self.is_ready(&work) {
            self.backlog.entry(id).or_default().push_back((moment, work));
        } else if let Work::Run(work) = work {
            work();
        }
        Ok(())
    }

    /// Does all the work that nothing holds back.
    pub fn run(&mut self) {
        while let Some(work) = self.take_ready() {
            if let Work::Run(work) = work {
                work();
            }
        }
    }

    fn take_ready(&mut self) -> Option<Work> {
        let (&id, _) = self.backlog.iter().find(|(_, queued)| self.is_ready(&queued[0].1))?;
        let queued = self.backlog.get_mut(&id)?;
        let (_, work) = queued.pop_front()?;
        if queued.is_empty() {
            self.backlog.remove(&id);
        }
        Some(work)
    }

    fn is_ready(&self, work: &Work) -> bool {
        match work {
            Work::Run(_) => true,
            Work::Stall(stall) => !self.stalls.contains(stall),
            Work::Wait(point) => self.has_passed(*point),
        }
    }

    pub fn has_passed(&self, point: Point) -> bool {
        let covered = point.queue.map_or(0..=u64::MAX, |id| id..=id);
        self.backlog.range(covered).all(|(_, queued)| queued[0].0 > point.moment)
    }

    /// The present moment on a stream. Asking breaks the stream's capture.
    pub fn stream_point(&mut self, stream: RawStream) -> Result<Point> {
        let mark = self.mark(stream)?;
        self.point_of(mark)
    }

    /// The present moment on every stream. Asking breaks every capture.
    pub fn device_point(&mut self) -> Point {
        self.captures.values_mut().for_each(|recording| recording.invalidated = true);
        self.now()
    }

    pub fn now(&self) -> Point {
        Point { queue: None, moment: self.clock }
    }

    /// Queues captured work. As on CUDA, a launch keeps the graph's blocks held until it has run.
    pub fn launch(&mut self, recording: &Arc<Recording>, stream: RawStream) -> Result<()> {
        self.check_owner(stream)?;
        self.stream_point(stream)?;
        let keep = recording.clone();
        let last = Work::Run(Arc::new(move || _ = &keep));
        recording.work.iter().cloned().chain([last]).try_for_each(|work| self.enqueue(stream, work))
    }

    pub fn event_point(&mut self, event: Event) -> Result<Point> {
        let mark = self.event(event)?;
        self.point_of(mark)
    }

    fn point_of(&mut self, mark: Mark) -> Result<Point> {
        match mark {
            Mark::At(point) => Ok(point),
            Mark::InCapture(capture) => {
                self.captures.entry(capture).and_modify(|recording| recording.invalidated = true);
                Err(DriverError { call: "query", code: NOT_WHILE_CAPTURING }.into())
            }
        }
    }

    fn mark(&mut self, stream: RawStream) -> Result<Mark> {
        let moment = self.clock;
        let queue = self.queue(stream)?;
        let point = Point { queue: Some(queue.id), moment };
        Ok(queue.capture.map_or(Mark::At(point), Mark::InCapture))
    }

    fn event(&mut self, event: Event) -> Result<Mark> {
        self.events.get(&event.0).map(|(mark, _)| *mark).map_or_else(|| self.misuse("event"), Ok)
    }

    pub fn age(&self, event: Event) -> Duration {
        self.events.get(&event.0).map_or(Duration::MAX, |(_, recorded)| recorded.elapsed())
    }

    pub fn create_event(&mut self) -> Event {
        let event = self.tick() as usize;
        self.events.insert(event, (Mark::At(Point { queue: None, moment: 0 }), Instant::now()));
        Event(event)
    }

    pub fn destroy_event(&mut self, event: Event) -> Result<()> {
        self.events.remove(&event.0).map_or_else(|| self.misuse("event"), |_| Ok(()))
    }

    pub fn events(&self) -> usize {
        self.events.len()
    }

    /// Records on one stream, or on all.
    pub fn record(&mut self, event: Event, stream: Option<RawStream>) -> Result<()> {
        let previous = self.event(event)?;
        let mark = match stream {
            Some(stream) => self.check_owner(stream).and_then(|()| self.mark(stream))?,
            None => Mark::At(self.device_point()),
        };
        // CUDA corrupts its heap if this overlaps the end of that capture.
        if let Mark::InCapture(capture) = previous
            && self.captures.contains_key(&capture)
            && !matches!(mark, Mark::InCapture(same) if same == capture)
        {
            self.misuses.push("an event reused before its capture ended".into());
        }
        self.events.entry(event.0).and_modify(|old| *old = (mark, Instant::now()));
        Ok(())
    }

    pub fn enqueue_wait(&mut self, stream: RawStream, event: Event) -> Result<()> {
        match (self.event(event)?, self.recording(stream)?) {
            (Mark::At(point), None) => self.enqueue(stream, Work::Wait(point)),
            (Mark::At(_), Some((_, recording))) => {
                recording.invalidated = true;
                Err(DriverError { call: "enqueue_wait", code: NOT_WHILE_CAPTURING }.into())
            }
            (Mark::InCapture(capture), Some((other, recording))) if other != capture => {
                recording.invalidated = true;
                Err(DriverError { call: "enqueue_wait", code: CAPTURES_MERGED }.into())
            }
            (Mark::InCapture(capture), _) => {
                self.join(stream, capture).and_then(|()| self.check_owner(stream))
            }
        }
    }

    fn join(&mut self, stream: RawStream, capture: u64) -> Result<()> {
        if self.queue(stream)?.capture.replace(capture) != Some(capture) {
            self.captures.entry(capture).and_modify(|recording| recording.members.push(stream));
        }
        Ok(())
    }

    pub fn recording(&mut self, stream: RawStream) -> Result<Option<(u64, &mut Recording)>> {
        let capture = self.queue(stream)?.capture;
        Ok(capture.and_then(|id| Some((id, self.captures.get_mut(&id)?))))
    }

    pub fn begin_capture(&mut self, stream: RawStream, owner: Option<ThreadId>) -> Result<()> {
        if self.recording(stream)?.is_some() {
            return Err(DriverError { call: "begin_capture", code: NOT_WHILE_CAPTURING }.into());
        }
        let (capture, mut recording) = (self.tick(), Recording::default());
        recording.owner = owner;
        self.captures.insert(capture, recording);
        self.join(stream, capture)
    }

    pub fn end_capture(&mut self, stream: RawStream) -> Result<Recording> {
        let capture = self.queue(stream)?.capture.take();
        let recording = capture.and_then(|capture| self.captures.remove(&capture));
        for &member in recording.iter().flat_map(|recording| &recording.members) {
            // A member may have been destroyed, and its handle reused.
            if let Some(queue) = self.queues.get_mut(&handle(member)) {
                queue.capture.take_if(|joined| Some(*joined) == capture);
            }
        }
        let broken = DriverError { call: "end_capture", code: CAPTURE_INVALIDATED };
        recording.filter(|recording| !recording.invalidated).ok_or(broken.into())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.watches.iter().for_each(GraphWatch::release);
    }
}
