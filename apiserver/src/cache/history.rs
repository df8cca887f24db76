//! The recent changes, from which watches resume. The stores are compacted to the same bound.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use super::filter::{Filter, Term, Transition};
use crate::store::Version;

const MOST_BYTES: usize = 64 << 20;
/// A watcher that is connected resumes within seconds. So once a burst of changes is this old, most of it goes.
const BURST_KEPT_FOR: Duration = Duration::from_secs(60);
const MOST_BYTES_AFTER_BURST: usize = 8 << 20;
const LONGEST: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct History {
    changes: VecDeque<(Instant, Marks, Transition)>,
    bytes: usize,
    /// Every change after this version is here.
    floor: Version,
}

/// A few bits for each term of a change. With them a fleet's watches resume without each reading every change.
#[derive(Clone, Copy)]
pub(super) struct Marks(u64);

impl Marks {
    pub fn of(terms: &[Term]) -> Self {
        let hashes = terms.iter().map(|term| BuildHasherDefault::<DefaultHasher>::new().hash_one(term));
        let bits = hashes.flat_map(|hash| [0, 6, 12, 18].map(|shift| 1 << (hash >> shift & 63)));
        Self(bits.fold(0, |all, bit| all | bit))
    }

    fn include(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

fn weight(change: &Transition) -> usize {
    change.objects().map(|object| object.weight()).max().unwrap_or(0)
}

/// How large the history may be while its oldest change has this age.
fn room_at_age(age: Duration) -> usize {
    match age {
        _ if age > LONGEST => 0,
        _ if age > BURST_KEPT_FOR => MOST_BYTES_AFTER_BURST,
        _ => MOST_BYTES,
    }
}

impl History {
    pub fn starting_at(floor: Version) -> Self {
        Self { floor, ..Self::default() }
    }

    pub fn floor(&self) -> Version {
        self.floor
    }

    pub fn push(&mut self, change: Transition, marks: Marks, now: Instant) {
        self.bytes += weight(&change);
        self.changes.push_back((now, marks, change));
        while let Some((.., oldest)) = self.changes.pop_front_if(|(at, ..)| self.bytes > room_at_age(now - *at)) {
            self.bytes -= weight(&oldest);
            self.floor = oldest.version;
        }
    }

    /// Every later change that concerns the filter, and some others. `None` if some of them are gone.
    pub fn after(&self, version: Version, filter: &Filter) -> Option<impl Iterator<Item = &Transition> + use<'_>> {
        let (first, wanted) = (
            self.changes.partition_point(|(.., change)| change.version <= version),
            Marks::of(filter.term().as_slice()),
        );
        let marked = self.changes.range(first..).filter(move |(_, marks, _)| marks.include(wanted));
        (version >= self.floor).then(|| marked.map(|(.., change)| change))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use drover_schemas::{ConfigMap, Kind};

    use super::*;
    use crate::cache::Object;

    #[test]
    fn a_burst_is_bounded_by_bytes_and_mostly_gone_after_a_minute() {
        let json = format!(r#"{{"metadata":{{}},"data":{{"a":"{}"}}}}"#, "x".repeat((1 << 20) - 1000));
        let object = Object::decode(Kind::of::<ConfigMap>(), "default/a".into(), 1, json.into(), |_| None);
        let (after, mut history, began) = (object.map(Arc::new), History::default(), Instant::now());
        let mut floor_after = |version, seconds| {
            let change = Transition { version, before: None, after: after.clone() };
            history.push(change, Marks(0), began + Duration::from_secs(seconds));
            history.floor()
        };
        assert_eq!((1..=500).map(|version| floor_after(version, 0)).max(), Some(500 - 64));
        assert_eq!([floor_after(501, 61), floor_after(502, 3601)], [501 - 8, 500]);
    }
}
