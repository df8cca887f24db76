//! Sets of slot indexes, kept as ranges so that a job's history stays small.

use std::fmt;
use std::str::FromStr;

use crate::text::formatted_string;

/// Spelled `0-4,7`. The ranges are inclusive, sorted, and neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IndexSet(Vec<(u32, u32)>);

formatted_string!(IndexSet, "index-ranges", "string");

impl IndexSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, index: u32) -> bool {
        self.0.get(self.first_reaching(index)).is_some_and(|(start, _)| *start <= index)
    }

    /// Returns whether `index` is new.
    pub fn insert(&mut self, index: u32) -> bool {
        if self.contains(index) {
            return false;
        }
        let next = self.first_reaching(index);
        let extends_previous = next > 0 && self.0[next - 1].1 + 1 == index;
        let extends_next = self.0.get(next).is_some_and(|(start, _)| start - 1 == index);
        match (extends_previous, extends_next) {
            (true, true) => self.0[next - 1].1 = self.0.remove(next).1,
            (true, false) => self.0[next - 1].1 = index,
            (false, true) => self.0[next].0 = index,
            (false, false) => self.0.insert(next, (index, index)),
        }
        true
    }

    pub fn remove(&mut self, index: u32) {
        if self.contains(index) {
            let at = self.first_reaching(index);
            let (start, end) = self.0[at];
            let before = (start < index).then(|| (start, index - 1));
            let after = (index < end).then(|| (index + 1, end));
            self.0.splice(at..=at, before.into_iter().chain(after));
        }
    }

    /// Keeps the indexes below `limit`.
    pub fn truncate(&mut self, limit: u32) {
        self.0.retain(|(start, _)| *start < limit);
        if let Some((_, end)) = self.0.last_mut() {
            *end = (*end).min(limit - 1);
        }
    }

    fn first_reaching(&self, index: u32) -> usize {
        self.0.partition_point(|(_, end)| *end < index)
    }
}

impl FromStr for IndexSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut ranges: Vec<(u32, u32)> = Vec::new();
        for part in text.split_terminator(',') {
            let (start, end) = part.split_once('-').unwrap_or((part, part));
            let follows = |start: u32| ranges.last().is_none_or(|(_, end)| start > end.saturating_add(1));
            match (start.parse(), end.parse()) {
                (Ok(start), Ok(end)) if start <= end && follows(start) => ranges.push((start, end)),
                _ => return Err(format!("{part:?} does not continue a rising list of ranges such as 0-4,7")),
            }
        }
        Ok(Self(ranges))
    }
}

impl fmt::Display for IndexSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (start, end)) in self.0.iter().enumerate() {
            let comma = if position == 0 { "" } else { "," };
            if start == end { write!(out, "{comma}{start}")? } else { write!(out, "{comma}{start}-{end}")? }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn behaves_as_a_set_and_survives_its_spelling(edits in prop::collection::vec((any::<bool>(), 0..24u32), 0..80)) {
            let (mut set, mut model) = (IndexSet::default(), BTreeSet::new());
            for (add, index) in edits {
                if add {
                    prop_assert_eq!(set.insert(index), model.insert(index));
                } else {
                    set.remove(index);
                    model.remove(&index);
                }
            }
            prop_assert_eq!((0..25).filter(|index| set.contains(*index)).collect::<BTreeSet<_>>(), model);
            prop_assert_eq!(set.to_string().parse::<IndexSet>().unwrap(), set);
        }
    }
}
