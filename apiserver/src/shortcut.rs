//! The short way for the writes that a large cluster makes by the thousand. No I/O.
//!
//! It makes the very bytes that `mutation` would. It never refuses: whatever is unusual or wrong goes the long way.

use std::sync::Arc;

use bytes::Bytes;
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::shortcut::{NewAllocation, allocation_status};
use drover_schemas::{JobType, Time};
use parking_lot::Mutex;

use crate::cache::{Encoded, Object, Shared};
use crate::size;

/// How many checked groups are remembered. A plan makes the allocations of one group in a row.
const GROUPS_REMEMBERED: usize = 8;
/// The long way bounds what a larger one costs.
const LONGEST_STATUS: usize = 64 << 10;

/// For the writes to Allocations of one request.
#[derive(Default)]
pub(crate) struct Shortcut {
    valid_groups: Mutex<Vec<(JobType, Arc<Shared>)>>,
}

impl Shortcut {
    /// What replaces `before`.
    pub fn decide(
        &self,
        write: &Write,
        before: Option<&Object>,
        now: Time,
        new_uid: fn() -> String,
    ) -> Option<Encoded> {
        match (write.verb, before) {
            (Verb::SetStatus, Some(before)) => set_status(write, before, now),
            (Verb::Create, None) => self.create(write, now, new_uid()),
            _ => None,
        }
    }

    fn create(&self, write: &Write, now: Time, uid: String) -> Option<Encoded> {
        let allocation = NewAllocation::read(write.body.get(), &write.namespace, &write.name)?;
        let ((group, job_type), mut valid) = (allocation.group(), self.valid_groups.lock());
        let shared = match valid.iter().find(|(of, shared)| *of == job_type && shared.json == group) {
            Some((_, shared)) => shared.clone(),
            None if allocation.has_valid_group(now) => {
                let shared = Arc::new(Shared::new(Bytes::copy_from_slice(group.as_bytes())));
                valid.truncate(GROUPS_REMEMBERED - 1);
                valid.insert(0, (job_type, shared.clone()));
                shared
            }
            None => return None,
        };
        Some(Encoded { json: allocation.complete(uid, &shared.hash, now)?, shared: Some(shared) })
    }
}

fn set_status(write: &Write, before: &Object, now: Time) -> Option<Encoded> {
    let holds = write.uid.as_deref().is_none_or(|uid| Some(uid) == before.uid())
        && (write.resource_version.is_none() || write.resource_version == Some(before.version.to_string()));
    let stored = before.status().filter(|_| holds && write.body.get().len() <= LONGEST_STATUS)?;
    let status = allocation_status(write.body.get(), stored, now).filter(|status| status != stored.as_bytes())?;
    Some(before.with_status(&status)).filter(|after| size::holds_report(after.size()))
}

#[cfg(test)]
mod tests {
    use drover_schemas::names::of_allocation;
    use drover_schemas::{Allocation, AllocationPhase, AllocationSpec, AllocationStatus, Kind, TaskStatus, reason};
    use fastrand::Rng;
    use serde_json::value::RawValue;
    use serde_json::{Value, json};

    use super::*;
    use crate::cache::encode;
    use crate::rules::{Decision, decide};

    fn now() -> Time {
        "2026-01-31T12:00:00.250Z".parse().unwrap()
    }

    fn creation() -> Write {
        let group = json!({"name": "g", "tasks": [{"name": "t", "driver": "raw_exec", "config": {"command": "true"}}]});
        let group = serde_json::from_value(group).unwrap();
        let spec = AllocationSpec { node_name: "n".into(), serial: 1, group, ..AllocationSpec::default() };
        Write::create(&Allocation::new(of_allocation("default", "j", "owner", "g", "j-g-0".into()), spec))
    }

    /// What the short way stores, if it takes the write. The long way must then store the same.
    fn both_ways(shortcut: &Shortcut, write: &Write, before: Option<&Object>) -> Option<Object> {
        let kind = Kind::of::<Allocation>();
        let short = shortcut.decide(write, before, now(), || "uid".into())?;
        let long = match decide(write, before.map(|it| it.parse::<Value>().unwrap()), now(), "uid") {
            Ok(Decision::Put(object)) => encode(kind, object),
            other => panic!("{} is taken, and the long way says {other:?}", write.body),
        };
        assert_eq!(String::from_utf8_lossy(&short.json), String::from_utf8_lossy(&long.json));
        assert_eq!(short.shared.as_ref().map(|it| &it.json), long.shared.as_ref().map(|it| &it.json));
        let version = before.map_or(1, |it| it.version + 1);
        Some(Object::decode(kind, "default/j-g-0".into(), version, short.json.into(), |_| short.shared).unwrap())
    }

    fn edited(write: &Write, from: &str, to: &str) -> Write {
        assert!(write.body.get().contains(from), "{} lacks {from}", write.body);
        Write { body: RawValue::from_string(write.body.get().replacen(from, to, 1)).unwrap(), ..write.clone() }
    }

    #[test]
    fn a_creation_that_is_wrong_or_unusual_goes_the_long_way() {
        let shortcut = Shortcut::default();
        assert!(both_ways(&shortcut, &creation(), None).is_some());
        assert!(both_ways(&shortcut, &edited(&creation(), r#""index":0"#, r#""index":7"#), None).is_some());
        for (from, to) in [
            (r#""kind":"Allocation""#, r#""kind":"Job""#),
            (r#""name":"j-g-0""#, r#""name":"other""#),
            (r#""namespace":"default""#, r#""namespace":"other""#),
            (r#""finalizers""#, r#""deletionGracePeriodSeconds":1,"finalizers""#),
            (r#""drover.dev/job":"j""#, r#""drover.dev/job":"not valid""#),
            (r#""index":0"#, r#""index":0,"index":0"#),
            (r#""index":0"#, r#""index":0,"unknown":0"#),
            (r#""serial":1"#, r#""serial":18446744073709551615"#),
            (r#""name":"t""#, r#""name":"alloc""#),
            (r#""name":"t""#, r#""name":"t","unknown":1"#),
            (r#""name":"g","#, r#""name":"g", "#),
        ] {
            assert!(both_ways(&shortcut, &edited(&creation(), from, to), None).is_none(), "{to}");
        }
        let limited = edited(&creation(), r#""name":"g","#, r#""name":"g","parallelism":2,"#);
        let limited = Write::create(&serde_json::from_str::<Allocation>(limited.body.get()).unwrap());
        assert!(both_ways(&shortcut, &edited(&limited, "service", "batch"), None).is_some());
        assert!(both_ways(&shortcut, &limited, None).is_none());
    }

    #[test]
    fn any_series_of_reports_is_stored_as_the_long_way_would() {
        use AllocationPhase::{Complete, Failed, Lost, Pending, Running};
        let (shortcut, mut random, mut taken) = (Shortcut::default(), Rng::with_seed(1), 0);
        for _ in 0..100 {
            let mut stored = both_ways(&shortcut, &creation(), None).unwrap();
            for _ in 0..8 {
                let last_output = random.choice(["", "\"quoted\"\n"]).unwrap().into();
                let status = AllocationStatus {
                    phase: random.choice([Pending, Running, Running, Complete, Failed, Lost]).unwrap(),
                    reason: random.choice(["", reason::NOT_ACKNOWLEDGED]).unwrap().into(),
                    acknowledged: random.bool(),
                    succeeded: random.u8(..8) == 0,
                    deadline: random.bool().then(now),
                    tasks: vec![TaskStatus { last_output, ..TaskStatus::default() }; random.usize(..2)],
                    ..AllocationStatus::default()
                };
                let mut write = Write::new(stored.kind, "default", "j-g-0", Verb::SetStatus, status);
                write.uid = random.choice([None, Some("uid"), Some("uid"), Some("other")]).unwrap().map(String::from);
                write.resource_version = random.bool().then(|| (stored.version - random.u64(..2)).to_string());
                assert!(both_ways(&shortcut, &edited(&write, "{", r#"{"unknown":1,"#), Some(&stored)).is_none());
                if let Some(after) = both_ways(&shortcut, &write, Some(&stored)) {
                    (stored, taken) = (after, taken + 1);
                }
            }
        }
        assert!(taken > 300, "{taken}");
    }
}
