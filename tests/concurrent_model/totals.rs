//! Counts of what a run did.

use crate::context::Config;
use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Counter {
    Operations,
    Captures,
    GroupCaptures,
    FailedCaptures,
    Forks,
    Launches,
    HostAccesses,
    Transfers,
    Moves,
    Growths,
    /// Calls that returned `Error::Capturing` because of another thread's capture.
    Refusals,
    BytesChecked,
}

#[derive(Default)]
pub struct Totals(BTreeMap<Counter, usize>);

impl Totals {
    pub fn get(&self, counter: Counter) -> usize {
        self.0.get(&counter).copied().unwrap_or(0)
    }

    pub fn add(&mut self, counter: Counter, count: usize) {
        *self.0.entry(counter).or_default() += count;
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(counter, count)| self.add(counter, count));
    }

    /// Asserts that every kind of operation succeeded. No schedule can prevent that: private
    /// streams refuse nothing, and each probe forces refusals.
    pub fn assert_coverage(&self, config: Config) {
        use Counter::*;
        let graph_counters = [Captures, GroupCaptures, FailedCaptures, Forks, Launches];
        let buffer_counters = [HostAccesses, Transfers, Moves, Growths, BytesChecked];
        let refusals = config.has_contention().then_some(Refusals);
        for counter in graph_counters.into_iter().chain(buffer_counters).chain(refusals) {
            assert!(self.get(counter) > 0, "{counter:?} is 0 in {self:?}");
        }
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut totals = Self::default();
        parts.for_each(|part| totals.merge(part));
        totals
    }
}

impl fmt::Debug for Totals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
