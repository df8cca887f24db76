//! The recent changes, from which watches resume. The stores are compacted to the same bound.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::filter::Transition;
use crate::store::Version;

const MOST_BYTES: usize = 64 << 20;
const LONGEST: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct History {
    changes: VecDeque<(Instant, Transition)>,
    bytes: usize,
    /// Every change after this version is here.
    floor: Version,
}

fn weight(change: &Transition) -> usize {
    change.objects().map(|object| object.weight()).max().unwrap_or(0)
}

impl History {
    pub fn starting_at(floor: Version) -> Self {
        Self { floor, ..Self::default() }
    }

    pub fn floor(&self) -> Version {
        self.floor
    }

    pub fn push(&mut self, change: Transition, now: Instant) {
        self.bytes += weight(&change);
        self.changes.push_back((now, change));
        while let Some((_, oldest)) =
            self.changes.pop_front_if(|(at, _)| self.bytes > MOST_BYTES || now - *at > LONGEST)
        {
            self.bytes -= weight(&oldest);
            self.floor = oldest.version;
        }
    }

    /// `None` if some of them are gone.
    pub fn after(&self, version: Version) -> Option<impl Iterator<Item = &Transition>> {
        let first = self.changes.partition_point(|(_, change)| change.version <= version);
        (version >= self.floor).then(|| self.changes.range(first..).map(|(_, change)| change))
    }
}
