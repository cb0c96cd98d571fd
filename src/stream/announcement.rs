//! The period in which a stream is known to capture, and the streams that have joined it.

use super::flags::CaptureReason;
use super::registry;
use super::submission::Submission;
use super::wrapper::{Members, Wrapper};
use crate::driver::CaptureStatus;
use crate::sync::{Arc, Mutex};
use crate::{Error, Result};
use std::fmt;

/// Says that a stream may be capturing, until it is dropped. Get one from
/// [`Stream::announce_capture`](crate::Stream::announce_capture).
#[must_use = "dropping it ends the announcement"]
pub struct Announcement(Members);

impl Announcement {
    /// `submission` locks `stream`.
    pub(super) fn begin(
        stream: &Arc<Wrapper>,
        submission: &mut Submission<'_>,
        group: Option<u64>,
    ) -> Result<Self> {
        if stream.state().is_announced() || submission.query_capture()? != CaptureStatus::Idle {
            return Err(Error::Capturing { action: "begin a capture" });
        }
        let members = Arc::new(Mutex::new(vec![stream.clone()]));
        set_announcement(stream, Some(members.clone()));
        submission.state().group = group;
        registry::wait_for_device_calls();
        Ok(Self(members))
    }

    /// Extends the announcement of `source` to `fork`, which is locked and joins its capture.
    pub(super) fn extend(source: &Wrapper, fork: &Arc<Wrapper>) {
        let announcement = source.announcement().lock().clone();
        let members = announcement.as_ref().map(|members| members.lock());
        // The list is empty once the announcement is ending.
        let Some(mut members) = members.filter(|members| !members.is_empty()) else {
            return fork.set_shared(true);
        };
        if members.iter().all(|member| member.state().id() != fork.state().id()) {
            members.push(fork.clone());
        }
        if !fork.state().is_announced() {
            set_announcement(fork, announcement.clone());
        }
    }

    pub(super) fn get_members(&self) -> Vec<Arc<Wrapper>> {
        self.0.lock().clone()
    }

    /// Locks its streams, calls `action` with the first and with those that joined, and ends the
    /// announcement before it unlocks them. None if it has ended already.
    pub(crate) fn end<T>(
        &self,
        action: impl FnOnce(&mut Submission<'_>, &mut [Submission<'_>]) -> T,
    ) -> Option<T> {
        let mut members = std::mem::take(&mut *self.0.lock());
        let origin_id =
            members.first().filter(|it| it.state().process().is_current())?.state().id();
        members.sort_unstable_by_key(|member| member.state().id());
        let mut submissions = Vec::from_iter(members.iter().map(|it| Submission::lock(it.state())));
        let index = members.partition_point(|member| member.state().id() < origin_id);
        let mut origin = submissions.remove(index);
        let result = action(&mut origin, &mut submissions);
        submissions.insert(index, origin);
        for (member, submission) in members.iter().zip(&mut submissions) {
            let is_ours =
                member.announcement().lock().as_ref().is_some_and(|it| Arc::ptr_eq(it, &self.0));
            if is_ours {
                // A capture that outlasts its announcement must still be detected.
                if submission.query_capture() != Ok(CaptureStatus::Idle) {
                    member.set_shared(true);
                }
                submission.state().group = None;
                set_announcement(member, None);
            }
        }
        Some(result)
    }
}

fn set_announcement(stream: &Wrapper, members: Option<Members>) {
    stream.state().update_capture_reason(CaptureReason::Announced, members.is_some());
    *stream.announcement().lock() = members;
}

impl Drop for Announcement {
    fn drop(&mut self) {
        self.end(|_, _| ());
    }
}

impl fmt::Debug for Announcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids = Vec::from_iter(self.get_members().iter().map(|member| member.state().id()));
        f.debug_tuple("Announcement").field(&ids).finish()
    }
}
