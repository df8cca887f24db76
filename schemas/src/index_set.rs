//! Sets of slot indexes, kept as ranges so that a job's history stays small.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::text::formatted_string;

/// Beyond this a bitmap is the spelling, if it is shorter. That bounds a set of 100,000 slots at 17 kB.
const MOST_SPELLED_RANGES: usize = 1000;
const BITMAP_PREFIX: &str = "bits:";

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

    /// `0..limit`.
    pub fn below(limit: u32) -> Self {
        Self(limit.checked_sub(1).map(|last| (0, last)).into_iter().collect())
    }

    pub fn len(&self) -> u32 {
        self.0.iter().map(|(start, end)| (end - start).saturating_add(1)).fold(0, u32::saturating_add)
    }

    /// As `0,1,2`, however long that is.
    pub fn as_list(&self) -> String {
        Vec::from_iter(self.iter().map(|index| index.to_string())).join(",")
    }

    /// In rising order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = u32> + '_ {
        self.0.iter().flat_map(|(start, end)| *start..=*end)
    }

    /// What `other` lacks. It takes time by the ranges, not by the indexes.
    pub fn without(&self, other: &Self) -> Self {
        let (mut kept, mut holes) = (Vec::new(), other.0.iter().copied().peekable());
        for &(start, end) in &self.0 {
            let mut rest = Some(start);
            while let Some((from, &(low, high))) = rest.zip(holes.peek()).filter(|(_, (low, _))| *low <= end) {
                kept.extend((low > from).then(|| (from, low - 1)));
                rest = (high < end).then(|| from.max(high + 1));
                holes.next_if(|_| high <= end);
            }
            kept.extend(rest.map(|from| (from, end)));
        }
        Self(kept)
    }

    pub fn union(&self, other: &Self) -> Self {
        let all = Self(vec![(0, u32::MAX)]);
        all.without(&all.without(self).without(other))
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

    fn first_reaching(&self, index: u32) -> usize {
        self.0.partition_point(|(_, end)| *end < index)
    }
}

impl FromIterator<u32> for IndexSet {
    fn from_iter<I: IntoIterator<Item = u32>>(indexes: I) -> Self {
        let mut set = Self::default();
        for index in indexes {
            match set.0.last_mut() {
                Some((_, end)) if end.checked_add(1) == Some(index) => *end = index,
                Some((_, end)) if *end >= index => drop(set.insert(index)),
                _ => set.0.push((index, index)),
            }
        }
        set
    }
}

impl FromStr for IndexSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(encoded) = text.strip_prefix(BITMAP_PREFIX) {
            let bytes = BASE64_STANDARD.decode(encoded).map_err(|_| "the bitmap is not base64")?;
            let indexes = 0..u32::try_from(bytes.len() * 8).map_err(|_| "the bitmap is too long")?;
            return Ok(indexes.filter(|index| bytes[*index as usize / 8] & (1 << (index % 8)) != 0).collect());
        }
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
        let length = self.0.last().map_or(0, |(_, end)| *end as usize / 8 + 1);
        if self.0.len() > MOST_SPELLED_RANGES && length < self.0.len() * 4 {
            let mut bytes = vec![0u8; length];
            self.iter().for_each(|index| bytes[index as usize / 8] |= 1 << (index % 8));
            return write!(out, "{BITMAP_PREFIX}{}", BASE64_STANDARD.encode(bytes));
        }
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

        #[test]
        fn a_difference_and_a_union_are_those_of_sets(ours in prop::collection::vec(0..40u32, 0..60), theirs in prop::collection::btree_set(0..40u32, 0..30)) {
            let expected: BTreeSet<u32> = ours.iter().copied().filter(|index| !theirs.contains(index)).collect();
            let both: IndexSet = ours.iter().chain(&theirs).copied().collect();
            let (ours, theirs) = (IndexSet::from_iter(ours), IndexSet::from_iter(theirs));
            let found = ours.without(&theirs);
            prop_assert_eq!(ours.union(&theirs), both);
            prop_assert_eq!((found.len() as usize, found), (expected.len(), expected.into_iter().collect()));
        }
    }

    #[test]
    fn every_other_of_a_hundred_thousand_is_spelled_briefly() {
        let set: IndexSet = (1..100_000).step_by(2).collect();
        assert!(set.to_string().len() < 17_000);
        assert_eq!(set.to_string().parse::<IndexSet>().unwrap(), set);
    }
}
