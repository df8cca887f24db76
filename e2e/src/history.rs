//! Judges what writers and watchers have recorded of one run against the guarantee that nothing is lost.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

/// One attempt to create, swap or delete.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub key: String,
    /// The version that the key had to have. `None` is a create.
    pub base: Option<u64>,
    /// Unique to this attempt. `None` is a deletion.
    pub value: Option<String>,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Acknowledged(u64),
    Refused,
    Unknown,
}

/// One event of a watch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub key: String,
    pub version: u64,
    pub value: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub attempts: Vec<Attempt>,
    /// Each from before the first attempt to after the last, across however many connections.
    pub watches: Vec<Vec<Seen>>,
    /// The version and the value of each key at the end.
    pub end: BTreeMap<String, (u64, String)>,
}

impl History {
    pub fn check(&self) -> Result<(), String> {
        let require = |holds: bool, fault: &dyn Fn() -> String| if holds { Ok(()) } else { Err(fault()) };
        let order = self.watches.first().ok_or("the store cannot be read at the end")?;
        for watch in &self.watches {
            let disorder = watch.windows(2).find(|pair| pair[0].version >= pair[1].version);
            require(disorder.is_none(), &|| format!("a watch repeats or goes back: {disorder:?}"))?;
            let parting = || watch.iter().zip(order).find(|(own, first)| own != first);
            require(watch == order, &|| format!("two watches differ: {:?}", parting()))?;
        }

        let mut winners = HashSet::new();
        let events: HashMap<u64, &Seen> = order.iter().map(|seen| (seen.version, seen)).collect();
        for attempt @ Attempt { key, base, value, outcome } in &self.attempts {
            let Outcome::Acknowledged(version) = outcome else { continue };
            require(base.is_none() || winners.insert((key, base)), &|| format!("a swap has two winners: {attempt:?}"))?;
            let is_there = events.get(version).is_some_and(|seen| (&seen.key, &seen.value) == (key, value));
            require(is_there, &|| format!("an acknowledged write is lost: {attempt:?}"))?;
        }

        let mut possible: HashMap<_, Vec<Outcome>> = HashMap::new();
        self.attempts.iter().for_each(|it| possible.entry((&it.key, it.base, &it.value)).or_default().push(it.outcome));
        let mut state: BTreeMap<String, (u64, String)> = BTreeMap::new();
        for seen @ Seen { key, version, value } in order {
            let outcomes = possible.get(&(key, state.get(key).map(|(base, _)| *base), value));
            let explains = |outcome: &Outcome| [Outcome::Unknown, Outcome::Acknowledged(*version)].contains(outcome);
            require(outcomes.into_iter().flatten().any(explains), &|| {
                format!("no write leads from the event before to {seen:?}")
            })?;
            match value {
                Some(value) => state.insert(key.clone(), (*version, value.clone())),
                None => state.remove(key),
            };
        }
        require(state == self.end, &|| "the watches do not add up to the final state".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempt(base: Option<u64>, value: &str, outcome: Outcome) -> Attempt {
        Attempt { key: "k".into(), base, value: Some(value.into()), outcome }
    }

    fn sound() -> History {
        let attempts = vec![
            attempt(None, "a", Outcome::Acknowledged(1)),
            attempt(Some(1), "b", Outcome::Unknown),
            attempt(Some(1), "loser", Outcome::Refused),
            attempt(Some(2), "c", Outcome::Acknowledged(3)),
        ];
        let watch = [(1, "a"), (2, "b"), (3, "c")].map(|(version, value)| Seen {
            key: "k".into(),
            version,
            value: Some(value.into()),
        });
        History { attempts, watches: vec![watch.into(); 2], end: [("k".into(), (3, "c".into()))].into() }
    }

    #[test]
    fn each_kind_of_fault_is_found() {
        assert_eq!(sound().check(), Ok(()));
        type Fault = fn(&mut History);
        let faults: [(Fault, &str); 8] = [
            (|it| it.watches[1].swap(0, 1), "goes back"),
            (|it| it.watches[1][1] = it.watches[1][0].clone(), "repeats"),
            (|it| drop(it.watches[1].remove(1)), "differ"),
            (|it| it.watches.iter_mut().for_each(|watch| drop(watch.remove(1))), "no write leads"),
            (|it| it.watches.iter_mut().for_each(|watch| watch[1].value = Some("loser".into())), "no write leads"),
            (|it| it.attempts.push(attempt(Some(2), "d", Outcome::Acknowledged(4))), "two winners"),
            (|it| it.attempts.push(attempt(Some(3), "d", Outcome::Acknowledged(4))), "is lost"),
            (|it| it.end.clear(), "do not add up"),
        ];
        for (fault, verdict) in faults {
            let mut history = sound();
            fault(&mut history);
            assert!(history.check().is_err_and(|found| found.contains(verdict)), "{verdict}: {:?}", history.check());
        }
    }
}
