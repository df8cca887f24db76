//! Kubernetes' strategic merge patch: a merge patch in which some lists are merged by a key, with `$` directives.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::{ListKey, remove_where};

const DIRECTIVE: &str = "$patch";

pub(crate) fn strategic(document: &mut Value, patch: &Value) -> Result<(), String> {
    let Value::Object(changes) = patch else {
        *document = patch.clone();
        return Ok(());
    };
    let mut fields = match (document.take(), changes.get(DIRECTIVE).map(|directive| directive.as_str())) {
        (Value::Object(fields), None | Some(Some("merge"))) => fields,
        (_, None | Some(Some("merge" | "replace"))) => Map::new(),
        (_, Some(_)) => return Err(format!("{DIRECTIVE} cannot be {} here", changes[DIRECTIVE])),
    };
    remove_where(&mut fields, changes, removes);
    for (name, change) in changes.iter().filter(|(name, change)| !name.starts_with('$') && !removes(name, change)) {
        let field = fields.entry(name).or_insert(Value::Null);
        match change.as_array().and_then(|items| Some((items, ListKey::of(name, items)?))) {
            Some((items, key)) => merge_list(field, items, key)?,
            None => strategic(field, change)?,
        }
    }
    for (name, listed) in changes.iter().filter(|(name, _)| name.starts_with('$') && *name != DIRECTIVE) {
        follow(&mut fields, name, listed.as_array().ok_or_else(|| format!("{name} must be a list"))?)?;
    }
    *document = fields.into();
    Ok(())
}

fn removes(name: &str, change: &Value) -> bool {
    !name.starts_with('$') && (change.is_null() || change[DIRECTIVE] == "delete")
}

pub(super) fn positions(items: &[Value], key: ListKey) -> HashMap<String, usize> {
    items.iter().enumerate().map(|(at, item)| (key.identity(item).to_string(), at)).collect()
}

fn merge_list(list: &mut Value, changes: &[Value], key: ListKey) -> Result<(), String> {
    let is_marker = |change: &Value| change[DIRECTIVE] == "replace" && key.identity(change).is_null();
    let mut items = match list.take() {
        Value::Array(items) if !changes.iter().any(is_marker) => items,
        _ => Vec::new(),
    };
    let (mut known, mut seen) = (positions(&items, key), HashSet::new());
    if let Some(twice) = changes.iter().find(|change| !seen.insert(key.identity(change).to_string())) {
        return Err(format!("{:.80} is listed twice", key.identity(twice).to_string()));
    }
    for change in changes.iter().filter(|change| !is_marker(change)) {
        let at = *known.entry(key.identity(change).to_string()).or_insert_with(|| {
            items.push(Value::Null);
            items.len() - 1
        });
        if change[DIRECTIVE] == "delete" { items[at] = Value::Null } else { strategic(&mut items[at], change)? }
    }
    *list = items.into_iter().filter(|item| !item.is_null()).collect();
    Ok(())
}

fn follow(fields: &mut Map<String, Value>, directive: &str, listed: &[Value]) -> Result<(), String> {
    let (verb, field) = directive.split_once('/').unwrap_or((directive, ""));
    let key = ListKey::of(field, listed).unwrap_or(ListKey::Value);
    let listed = positions(listed, key);
    let position = |item: &Value| listed.get(&key.identity(item).to_string());
    match (verb, fields.get_mut(field).and_then(Value::as_array_mut)) {
        ("$retainKeys", _) => fields.retain(|name, _| position(&name.as_str().into()).is_some()),
        ("$deleteFromPrimitiveList", Some(items)) => items.retain(|item| position(item).is_none()),
        ("$setElementOrder", Some(items)) => {
            items.sort_by_cached_key(|item| position(item).copied().unwrap_or(usize::MAX))
        }
        ("$deleteFromPrimitiveList" | "$setElementOrder", None) => {}
        _ => return Err(format!("{directive:?} is not a directive of a strategic merge patch")),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::patch::tests::any_document;

    #[test]
    fn keyed_lists_are_merged_and_the_directives_are_followed() {
        let before =
            json!({"groups": [{"name": "a", "n": 1, "args": [1]}, {"name": "b"}], "finalizers": ["x", "y"], "more": 1});
        let cases = [
            (
                json!({"groups": [{"name": "a", "args": [2]}]}),
                "groups",
                json!([{"name": "a", "n": 1, "args": [2]}, {"name": "b"}]),
            ),
            (
                json!({"groups": [{"name": "a", "$patch": "delete"}, {"name": "c"}]}),
                "groups",
                json!([{"name": "b"}, {"name": "c"}]),
            ),
            (json!({"groups": [{"$patch": "replace"}, {"name": "a"}]}), "groups", json!([{"name": "a"}])),
            (
                json!({"finalizers": ["z"], "$deleteFromPrimitiveList/finalizers": ["x"]}),
                "finalizers",
                json!(["y", "z"]),
            ),
            (json!({"$setElementOrder/finalizers": ["y", "x"]}), "finalizers", json!(["y", "x"])),
            (json!({"$retainKeys": ["groups"]}), "more", json!(null)),
        ];
        for (patch, field, expected) in cases {
            let mut document = before.clone();
            strategic(&mut document, &patch).unwrap();
            assert_eq!(document[field], expected, "{patch}");
        }
        assert!(
            strategic(&mut before.clone(), &json!({"groups": [{"name": "a"}, {"name": "a"}]}))
                .unwrap_err()
                .contains("twice")
        );
        assert!(strategic(&mut before.clone(), &json!({"$pach": []})).unwrap_err().contains("not a directive"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_patch_that_applies_changes_nothing_the_second_time(mut document in any_document(), patch in any_document()) {
            if strategic(&mut document, &patch).is_ok() && !patch.to_string().contains('$') {
                let once = document.clone();
                strategic(&mut document, &patch).unwrap();
                prop_assert_eq!(document, once);
            }
        }
    }
}
