//! What it means to apply a manifest: the object gets its fields, and loses those that the manifest has lost.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value, json};

use crate::forecast::FieldChange;
use crate::names::REVERTED_ANNOTATION;
use crate::rbac::{ClusterRole, Role};
use crate::{FieldPath, Job, Kind, Namespace, Secret, Time, Token};

/// The fields that the last `apply` set, without their values, which may be large or secret.
const APPLIED_FIELDS: &str = "drover.dev/applied-fields";
/// What `get -o yaml` prints and a manifest cannot set.
const SERVER_METADATA: [&str; 6] =
    ["uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "managedFields"];

/// The positions of manifests in the order in which they are applied, given the namespace of those that name none.
///
/// Namespaces come first, and then roles, which tokens and bindings need. A job follows those that it comes `after`, or else it would take the earlier run of one for
/// the run that is being applied with it.
pub fn order(manifests: &[&Value], namespace: &str) -> Vec<usize> {
    let home = |at: usize| manifests[at]["metadata"]["namespace"].as_str().unwrap_or(namespace);
    let is = |at: usize, kind: &Kind| manifests[at]["kind"] == kind.name;
    let jobs = (0..manifests.len()).filter(|at| is(*at, Kind::of::<Job>()));
    let named: HashMap<_, _> = jobs.map(|at| ((home(at), manifests[at]["metadata"]["name"].as_str()), at)).collect();
    let (mut unmet, mut followers) = (vec![0usize; manifests.len()], vec![Vec::new(); manifests.len()]);
    for (at, manifest) in manifests.iter().enumerate() {
        let names = manifest["spec"]["after"].as_array().into_iter().flatten();
        for earlier in names.filter_map(|name| named.get(&(home(at), name.as_str()))) {
            unmet[at] += 1;
            followers[*earlier].push(at);
        }
    }
    let first = [Kind::of::<Namespace>(), Kind::of::<ClusterRole>(), Kind::of::<Role>()];
    let rank = |at: usize| (first.iter().position(|kind| is(at, kind)).unwrap_or(first.len()), at);
    let (mut free, mut waiting): (BTreeSet<_>, BTreeSet<_>) =
        (0..manifests.len()).map(rank).partition(|(_, at)| unmet[*at] == 0);
    let mut ordered = Vec::new();
    // In a cycle none is free, and the controllers say so.
    while let Some((_, next)) = free.pop_first().or_else(|| waiting.pop_first()) {
        for at in &followers[next] {
            unmet[*at] -= 1;
            free.extend((unmet[*at] == 0).then(|| waiting.take(&rank(*at))).flatten());
        }
        ordered.push(next);
    }
    ordered
}

/// The kind, namespace and name of the object that a dry run of `manifest` may have been refused for, given the
/// refusal's code and field. If the same apply creates or changes that object first, the refusal says nothing.
pub fn prerequisite<'a>(
    manifest: &'a Value,
    namespace: &'a str,
    (code, field): (u16, &str),
) -> Option<(&'static Kind, &'a str, &'a str)> {
    let home = manifest["metadata"]["namespace"].as_str().unwrap_or(namespace);
    let is_token = manifest["kind"] == Kind::of::<Token>().name;
    match (code, field) {
        (404, _) if is_token => Some((Kind::of::<Namespace>(), "", manifest["spec"]["namespace"].as_str()?)),
        (404, _) => Some((Kind::of::<Namespace>(), "", home)),
        (403 | 422, "spec.role") if is_token => {
            Some((Kind::of::<ClusterRole>(), "", manifest["spec"]["role"].as_str()?))
        }
        (403, "roleRef") => {
            let kind = Kind::named(manifest["roleRef"]["kind"].as_str()?)?;
            Some((kind, if kind.namespaced { home } else { "" }, manifest["roleRef"]["name"].as_str()?))
        }
        _ => None,
    }
}

pub fn patch(wanted: &Value, live: &Value) -> Value {
    three_way(&applied_fields(live), wanted, live)
}

/// What differs between the settings of two states of an object, without a Secret's values.
pub fn changes(kind: &Kind, before: &Value, after: &Value) -> Vec<FieldChange> {
    let mut found = differences(&settings(before), &settings(after));
    found.retain(|change| !change.path.contains(APPLIED_FIELDS));
    if kind == Kind::of::<Secret>() {
        // Annotations too, since kubectl keeps a copy of the values in one.
        let secret = found.iter_mut().filter(|it| !it.path.starts_with("metadata.labels"));
        let values = secret.flat_map(|change| [&mut change.before, &mut change.after]);
        values.filter(|value| !value.is_null()).for_each(|value| *value = json!("(hidden)"));
    }
    found
}

/// The items of a list are told apart by their names, where they have any.
pub fn differences(before: &Value, after: &Value) -> Vec<FieldChange> {
    let mut found = Vec::new();
    compare(before, after, String::new(), &mut found);
    found
}

fn compare(before: &Value, after: &Value, path: String, found: &mut Vec<FieldChange>) {
    let is_map = |value: &Value| value.is_object();
    let is_item = path.ends_with(']');
    match (before, after) {
        _ if before == after => {}
        // A map that comes or goes is listed by its fields, but a group or a task as one.
        (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null)
            if !is_item || is_map(before) == is_map(after) =>
        {
            let keys = [before, after].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
            for key in keys.collect::<BTreeSet<_>>() {
                let step = FieldPath::default().field(key).to_string();
                let dot = if path.is_empty() || step.starts_with('[') { "" } else { "." };
                compare(&before[key], &after[key], format!("{path}{dot}{step}"), found);
            }
        }
        _ if let Some((old, new)) = by_name(before).zip(by_name(after)) => {
            let kept = |own: &Map<String, Value>, other: &Map<String, Value>| -> Value {
                own.keys().filter(|name| other.contains_key(*name)).cloned().collect()
            };
            compare(&kept(&old, &new), &kept(&new, &old), format!("{path} (order)"), found);
            for name in old.keys().chain(new.keys().filter(|name| !old.contains_key(*name))) {
                let [old, new] = [&old, &new].map(|items| items.get(name).unwrap_or(&Value::Null));
                compare(old, new, format!("{path}[{name}]"), found);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() && old.iter().chain(new).all(is_map) => {
            old.iter()
                .zip(new)
                .enumerate()
                .for_each(|(at, (old, new))| compare(old, new, format!("{path}[{at}]"), found));
        }
        _ => found.push(FieldChange { path, before: before.clone(), after: after.clone() }),
    }
}

fn by_name(list: &Value) -> Option<Map<String, Value>> {
    let items = if list.is_null() { &[][..] } else { list.as_array()? };
    let named: Map<_, _> =
        items.iter().filter_map(|item| Some((item["name"].as_str()?.into(), item.clone()))).collect();
    (named.len() == items.len()).then_some(named)
}

fn applied_fields(live: &Value) -> Value {
    let annotations = &live["metadata"]["annotations"];
    let recorded: Option<Map<String, Value>> =
        annotations[APPLIED_FIELDS].as_str().and_then(|text| serde_json::from_str(text).ok());
    let mut applied = recorded.unwrap_or_default();
    // A revert has brought back what an earlier manifest set. That goes again, unless this one has it too.
    if annotations[REVERTED_ANNOTATION].is_string() {
        let mut marks = applied.get("metadata").filter(|it| it["annotations"].is_object()).cloned().unwrap_or_default();
        marks["annotations"][REVERTED_ANNOTATION] = json!(0);
        applied.extend([("metadata".into(), marks), ("spec".into(), map_leaves(&live["spec"], &|_| json!(0)))]);
    }
    applied.into()
}

/// An object without what changes by itself.
pub fn settings(object: &Value) -> Value {
    let mut settings = object.clone();
    if let Some(fields) = settings.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = settings["metadata"].as_object_mut() {
        metadata.retain(|name, _| !SERVER_METADATA.contains(&&**name));
    }
    settings
}

/// The object to create, which is also what a [`patch`] aims at.
pub fn wanted(kind: &Kind, manifest: &Value) -> Value {
    let mut object = settings(manifest);
    if kind == Kind::of::<Secret>() {
        // So that a key that leaves `stringData` leaves `data`, where it is stored.
        object["data"] = kind.admit(object.clone(), None, Time::default()).unwrap_or_default()["data"].take();
        object["stringData"] = Value::Null;
    }
    if kind == Kind::of::<Job>() && object["spec"]["stop"].is_null() {
        // To apply a job is to ask for it to run, also after `drover stop`.
        object["spec"]["stop"] = json!(false);
    }
    object["metadata"]["annotations"][APPLIED_FIELDS] = json!("");
    let mut object = map_leaves(&object, &Value::clone);
    object["metadata"]["annotations"][APPLIED_FIELDS] = json!(map_leaves(&object, &|_| json!(0)).to_string());
    object
}

/// Leaves out the fields that are null. A list is a leaf, since a merge patch replaces it whole.
fn map_leaves(value: &Value, leaf: &dyn Fn(&Value) -> Value) -> Value {
    let Some(fields) = value.as_object() else { return leaf(value) };
    fields
        .iter()
        .filter(|(_, field)| !field.is_null())
        .map(|(name, field)| (name.clone(), map_leaves(field, leaf)))
        .collect()
}

/// The merge patch that sets `wanted`, and removes what only the last `apply` set. Other writers' fields stay.
fn three_way(applied: &Value, wanted: &Value, live: &Value) -> Value {
    let Some(live_fields) = live.as_object().filter(|_| applied.is_object()) else { return wanted.clone() };
    let mut patch = match wanted {
        Value::Object(fields) => fields.clone(),
        Value::Null if live_fields.keys().any(|name| applied.get(name).is_none()) => Map::new(),
        other => return other.clone(),
    };
    for (name, earlier) in applied.as_object().into_iter().flatten() {
        patch.insert(name.clone(), three_way(earlier, &wanted[name], &live[name]));
    }
    Value::Object(patch)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_others_need_is_applied_first_and_the_rest_in_the_order_of_the_file() {
        let job =
            |name: &str, after: &[&str]| json!({"kind": "Job", "metadata": {"name": name}, "spec": {"after": after}});
        let others = ["Token", "RoleBinding", "Role", "ClusterRole", "Namespace"].map(|kind| json!({"kind": kind}));
        let jobs = [job("x", &["y"]), job("y", &["x"]), job("late", &["early"]), job("early", &[])];
        assert_eq!(order(&Vec::from_iter(jobs.iter().chain(&others)), "default"), [8, 7, 6, 3, 2, 4, 5, 0, 1]);
    }

    #[test]
    fn a_patch_removes_what_the_manifest_has_lost_and_spares_other_writers() {
        let applied = json!({"labels": {"ours": 0}, "notes": {"ours": 0}, "spec": {"gone": 0, "kept": 0}});
        let live = json!({"labels": {"ours": 1, "theirs": 1}, "notes": {"ours": 1}, "spec": {"gone": 1, "kept": 1, "theirs": 1}});
        let patch = three_way(&applied, &json!({"spec": {"kept": 2, "new": 2}}), &live);
        assert_eq!(
            patch,
            json!({"labels": {"ours": null}, "notes": null, "spec": {"gone": null, "kept": 2, "new": 2}})
        );
    }

    #[test]
    fn a_difference_is_named_by_its_field_and_a_secret_by_its_key_alone() {
        let before = json!({"groups": [{"name": "a", "n": 1}, {"name": "b"}, {"name": "c", "env": {"x.y": "1"}}]});
        let after = json!({"groups": [{"name": "c"}, {"name": "a", "n": 2}, {"name": "d", "n": 1}]});
        let lines = |found: Vec<FieldChange>| {
            Vec::from_iter(found.iter().map(|it| format!("{} {} {}", it.path, it.before, it.after)))
        };
        let expected = [
            r#"groups (order) ["a","c"] ["c","a"]"#,
            "groups[a].n 1 2",
            r#"groups[b] {"name":"b"} null"#,
            r#"groups[c].env["x.y"] "1" null"#,
            r#"groups[d] null {"name":"d","n":1}"#,
        ];
        assert_eq!(lines(differences(&before, &after)), expected);
        let found = changes(Kind::of::<Secret>(), &json!({"data": {"a": "1"}}), &json!({"data": {"a": "2", "b": "3"}}));
        assert_eq!(lines(found), [r#"data.a "(hidden)" "(hidden)""#, r#"data.b null "(hidden)""#]);
    }
}
