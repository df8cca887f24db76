//! Server-side apply, and the record of who has set which field: `metadata.managedFields`.
//!
//! An object has no such record until it is first applied this way. The status is nobody's.

use std::collections::{BTreeMap, BTreeSet};

use drover_schemas::Time;
use itertools::{EitherOrBoth, Itertools};
use serde_json::{Value, json};

use super::ListKey;
use super::strategic::positions;

/// Has the fields that an object had before its first apply.
const EARLIER_WRITERS: &str = "before-first-apply";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const OWNED_METADATA: [&str; 4] = ["labels", "annotations", "finalizers", "ownerReferences"];
/// Beyond this, the oldest writers that do not apply are forgotten.
const MOST_UPDATERS: usize = 10;
const MOST_PATH_BYTES: usize = 64 << 20;

/// The steps as Kubernetes spells them: `f:NAME`, `k:{"name":"a"}` and `v:"a"`.
type Path = Vec<String>;

#[derive(Clone)]
struct Entry {
    manager: String,
    applies: bool,
    time: Value,
    paths: BTreeSet<Path>,
}

/// Each of the steps into a value, with what it leads to.
fn steps<'a>(field: &str, value: &'a Value) -> Vec<(String, &'a str, &'a Value)> {
    match value {
        Value::Object(fields) => fields.iter().map(|(name, part)| (format!("f:{name}"), &**name, part)).collect(),
        Value::Array(items) => {
            let key = ListKey::of(field, items);
            items.iter().filter_map(|item| Some((step_of(key?, item), "", item))).collect()
        }
        _ => Vec::new(),
    }
}

fn step_of(key: ListKey, item: &Value) -> String {
    match key {
        ListKey::Field(name) => format!("k:{}", json!({name: item[name]})),
        ListKey::Value => format!("v:{item}"),
    }
}

/// The values that can have an owner. Like the sets below, the map is built at once, which needs no search for each path.
fn leaves(object: &Value) -> BTreeMap<Path, &Value> {
    fn collect<'a>(field: &str, value: &'a Value, path: &mut Path, found: &mut Vec<(Path, &'a Value)>) {
        let parts = steps(field, value);
        if parts.is_empty() && !value.is_null() {
            found.push((path.clone(), value));
        }
        for (step, name, part) in parts {
            path.push(step);
            collect(name, part, path, found);
            path.pop();
        }
    }
    let mut found = Vec::new();
    collect("", object, &mut Path::new(), &mut found);
    found.retain(|(path, _)| {
        match path.iter().map(|step| step.trim_start_matches("f:")).take(2).collect::<Vec<_>>()[..] {
            ["metadata", field] => OWNED_METADATA.contains(&field),
            [] | ["apiVersion" | "kind" | "status" | "metadata", ..] => false,
            _ => true,
        }
    });
    found.into_iter().collect()
}

/// What an applier asks for. A Secret stores its `stringData` as `data`.
fn asked(applied: &Value) -> BTreeSet<Path> {
    let as_stored = |mut path: Path| {
        path.first_mut().filter(|step| *step == "f:stringData").into_iter().for_each(|step| *step = "f:data".into());
        path
    };
    leaves(applied).into_keys().map(as_stored).collect()
}

fn changed(before: &Value, after: &Value) -> BTreeSet<Path> {
    let pairs = leaves(before).into_iter().merge_join_by(leaves(after), |(old, _), (new, _)| old.cmp(new));
    let differing = pairs.filter(|pair| !matches!(pair, EitherOrBoth::Both((_, old), (_, new)) if old == new));
    differing.map(|pair| pair.into_left().0).collect()
}

fn read(object: &Value) -> Vec<Entry> {
    fn paths(tree: &Value, path: &mut Path, found: &mut Vec<Path>) {
        let branches = tree.as_object().filter(|branches| !branches.is_empty());
        found.extend((branches.is_none() && !path.is_empty()).then(|| path.clone()));
        for (step, branch) in branches.into_iter().flatten() {
            path.push(step.clone());
            paths(branch, path, found);
            path.pop();
        }
    }
    let entry = |entry: &Value| {
        let mut found = Vec::new();
        paths(&entry["fieldsV1"], &mut Path::new(), &mut found);
        let manager = entry["manager"].as_str().unwrap_or_default().into();
        Entry {
            manager,
            applies: entry["operation"] == "Apply",
            time: entry["time"].clone(),
            paths: found.into_iter().collect(),
        }
    };
    object["metadata"]["managedFields"].as_array().into_iter().flatten().map(entry).collect()
}

fn write(object: &mut Value, mut entries: Vec<Entry>) {
    entries.retain(|entry| entry.applies || !entry.paths.is_empty());
    let surplus = entries.iter().filter(|entry| !entry.applies).count().saturating_sub(MOST_UPDATERS);
    entries.extract_if(.., |entry| !entry.applies).take(surplus).for_each(drop);
    let spelled = entries.into_iter().map(|Entry { manager, applies, time, paths }| {
        let mut tree = json!({});
        for path in paths {
            *path.iter().fold(&mut tree, |branch, step| &mut branch[step]) = json!({});
        }
        let operation = if applies { "Apply" } else { "Update" };
        json!({"apiVersion": object["apiVersion"], "fieldsType": "FieldsV1", "fieldsV1": tree, "manager": manager, "operation": operation, "time": time})
    });
    object["metadata"]["managedFields"] = spelled.collect();
}

fn stamp(now: Time) -> Value {
    json!(k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(now.into()))
}

/// The record as an apply by `manager` finds it. kubectl takes over what it has applied from the client's side.
fn entries_of(stored: &Value, manager: &str, time: Value) -> Vec<Entry> {
    let mut entries = read(stored);
    if entries.is_empty() {
        entries.push(Entry {
            manager: EARLIER_WRITERS.into(),
            applies: false,
            time: time.clone(),
            paths: leaves(stored).into_keys().collect(),
        });
    }
    let is_new_kubectl = manager == "kubectl" && !entries.iter().any(|entry| entry.applies && entry.manager == manager);
    let last_applied = stored["metadata"]["annotations"][LAST_APPLIED].as_str().filter(|_| is_new_kubectl);
    if let Some(last_applied) = last_applied.and_then(|json| serde_json::from_str(json).ok()).filter(has_short_paths) {
        let (asked, earlier) =
            (asked(&last_applied), entries.iter_mut().filter(|entry| entry.manager == EARLIER_WRITERS));
        let paths = earlier.flat_map(|entry| entry.paths.extract_if(.., |path| asked.contains(path))).collect();
        entries.push(Entry { manager: manager.into(), applies: true, time, paths });
    }
    entries
}

/// Each leaf has a copy of its whole path, so a long name above many fields would multiply.
fn has_short_paths(object: &Value) -> bool {
    fn bytes(field: &str, value: &Value, above: usize) -> usize {
        let below = steps(field, value)
            .into_iter()
            .map(|(step, name, part)| bytes(name, part, above + step.len() + size_of::<String>()));
        below.fold(above, usize::saturating_add)
    }
    bytes("", object, 0) <= MOST_PATH_BYTES
}

/// The stored object with the applied fields, and without those that only this manager had applied before.
pub(crate) fn merge(stored: &Value, applied: &Value, manager: &str) -> Result<Value, String> {
    if !has_short_paths(applied) {
        return Err("its fields are too many, or their names too long".into());
    }
    let (own, others): (Vec<Entry>, Vec<Entry>) =
        entries_of(stored, manager, Value::Null).into_iter().partition(|it| it.applies && it.manager == manager);
    let kept: BTreeSet<Path> = others.into_iter().flat_map(|entry| entry.paths).chain(asked(applied)).collect();
    let dropped: BTreeSet<Path> =
        own.into_iter().flat_map(|entry| entry.paths).filter(|path| !kept.contains(path)).collect();
    let mut object = stored.clone();
    prune("", &mut object, &mut Path::new(), &dropped);
    super::strategic(&mut object, &without_nulls(applied))?;
    reorder("", &mut object, applied);
    Ok(object)
}

/// The applied items of a list take the applied order, in the places that they have among the others.
fn reorder(field: &str, value: &mut Value, applied: &Value) {
    match (value, applied) {
        (Value::Object(fields), _) => fields.iter_mut().for_each(|(name, part)| reorder(name, part, &applied[name])),
        (Value::Array(items), Value::Array(listed)) if let Some(key) = ListKey::of(field, listed) => {
            let ranks = positions(listed, key);
            let ranked = items
                .iter()
                .enumerate()
                .filter_map(|(at, item)| Some((at, *ranks.get(&key.identity(item).to_string())?)));
            let (places, ranks): (Vec<usize>, Vec<usize>) = ranked.unzip();
            let mut taken: Vec<(usize, Value)> =
                ranks.into_iter().zip(places.iter().map(|at| items[*at].take())).collect();
            taken.sort_by_key(|(rank, _)| *rank);
            for (at, (rank, mut item)) in places.into_iter().zip(taken) {
                reorder("", &mut item, &listed[rank]);
                items[at] = item;
            }
        }
        _ => {}
    }
}

/// In a patch a `null` would remove a field, whoever has set it. Here it is a field that is left out.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            fields.iter().filter(|(_, it)| !it.is_null()).map(|(name, it)| (name, without_nulls(it))).collect()
        }
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        scalar => scalar.clone(),
    }
}

/// Returns whether `value` goes: it is dropped, or all that it had is, or the field that identifies it in its list.
fn prune(field: &str, value: &mut Value, path: &mut Path, dropped: &BTreeSet<Path>) -> bool {
    if dropped.range(path.clone()..).next().is_none_or(|first| !first.starts_with(path)) {
        return false;
    }
    let is_leaf = steps(field, value).is_empty();
    let mut stays = |step: String, name: &str, part: &mut Value| {
        path.push(step);
        let goes = prune(name, part, path, dropped);
        path.pop();
        !goes
    };
    match value {
        _ if is_leaf => return dropped.contains(path),
        Value::Object(fields) => fields.retain(|name, part| stays(format!("f:{name}"), name, part)),
        Value::Array(items) => {
            let key = ListKey::of(field, items).unwrap_or(ListKey::Value);
            items.retain_mut(|item| stays(step_of(key, item), "", item) && !key.identity(item).is_null());
        }
        _ => {}
    }
    steps(field, value).is_empty()
}

/// Records an apply in `after`, or names the fields that it would take from others.
pub(crate) fn record_apply(
    stored: &Value,
    after: &mut Value,
    applied: &Value,
    manager: &str,
    force: bool,
    now: Time,
) -> Result<(), Vec<(String, String)>> {
    let (mut entries, paths) = (entries_of(stored, manager, stamp(now)), asked(applied));
    let changed = changed(stored, after);
    let own = entries.iter().position(|entry| entry.applies && entry.manager == manager);
    let mut conflicts = Vec::new();
    for (_, entry) in entries.iter_mut().enumerate().filter(|(at, _)| Some(*at) != own) {
        for path in entry.paths.extract_if(.., |path| changed.contains(path)) {
            conflicts.extend((paths.contains(&path) && !force).then(|| (entry.manager.clone(), spell(&path))));
        }
    }
    if !conflicts.is_empty() {
        return Err(conflicts);
    }
    let entry = Entry { manager: manager.into(), applies: true, time: stamp(now), paths };
    match own {
        Some(at) if changed.is_empty() && entries[at].paths == entry.paths => {}
        Some(at) => entries[at] = entry,
        None => entries.push(entry),
    }
    write(after, entries);
    Ok(())
}

/// Gives the fields that any other write has changed to its manager.
pub(crate) fn record_update(stored: &Value, after: &mut Value, manager: &str, now: Time) {
    let mut entries = read(stored);
    let changed = if entries.is_empty() { BTreeSet::new() } else { changed(stored, after) };
    if changed.is_empty() {
        return;
    }
    entries.iter_mut().for_each(|entry| entry.paths.retain(|path| !changed.contains(path)));
    let earlier =
        entries.extract_if(.., |entry| !entry.applies && entry.manager == manager).flat_map(|entry| entry.paths);
    let present = leaves(after);
    let paths = earlier.chain(changed.into_iter().filter(|path| present.contains_key(path))).collect();
    entries.push(Entry { manager: manager.into(), applies: false, time: stamp(now), paths });
    write(after, entries);
}

/// `.spec.groups[name="web"].count`.
fn spell(path: &Path) -> String {
    let step = |step: &String| match step.split_once(':') {
        Some(("k", key)) => format!("[{}]", key.trim_matches(['{', '}']).replacen('"', "", 2).replacen(':', "=", 1)),
        Some(("v", value)) => format!("[={value}]"),
        other => format!(".{}", other.unwrap_or_default().1),
    };
    path.iter().map(step).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::patch::tests::any_document;

    fn apply(stored: &Value, spec: Value, manager: &str) -> Result<Value, Vec<(String, String)>> {
        let applied = json!({"metadata": {"name": "x"}, "spec": spec});
        let mut after = merge(stored, &applied, manager).map_err(|_| Vec::new())?;
        record_apply(stored, &mut after, &applied, manager, false, Time::default()).map(|()| after)
    }

    #[test]
    fn a_field_goes_when_its_last_manager_leaves_it_out_and_nobody_else_can_change_it() {
        let both = json!({"groups": [{"name": "a", "count": 1}, {"name": "b", "count": 1}], "priority": 7});
        let first = apply(&Value::Null, both, "ci").unwrap();
        let conflict = apply(&first, json!({"groups": [{"name": "a", "count": 2}]}), "other").unwrap_err();
        assert_eq!(conflict, [("ci".into(), ".spec.groups[name=\"a\"].count".into())]);
        let shared = apply(&first, json!({"priority": 7}), "other").unwrap();
        let less = apply(&shared, json!({"groups": [{"name": "b"}]}), "ci").unwrap();
        assert_eq!(less["spec"], json!({"groups": [{"name": "b"}], "priority": 7}));
        let ordered = apply(&less, json!({"groups": [{"name": "c"}, {"name": "b"}]}), "ci").unwrap();
        assert_eq!(ordered["spec"]["groups"], json!([{"name": "c"}, {"name": "b"}]));
    }

    #[test]
    fn a_long_name_above_many_fields_is_refused_before_it_is_multiplied() {
        let fields: Value = (0..1000).map(|number| (number.to_string(), json!(1))).collect();
        assert!(
            merge(&json!({}), &json!({"spec": {"n".repeat(1 << 20): fields}}), "any").unwrap_err().contains("too long")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_manager_never_conflicts_with_itself(first in any_document(), second in any_document()) {
            if let Ok(stored) = apply(&Value::Null, first, "only") {
                prop_assert!(apply(&stored, second, "only").err().is_none_or(|conflicts| conflicts.is_empty()));
            }
        }
    }
}
