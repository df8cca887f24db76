//! The kinds of patch that Kubernetes clients send. No I/O.

pub(crate) mod ownership;
mod strategic;

use drover_schemas::manifest::{MOST_VALUES, count_values};
use json_patch::PatchOperation;
use serde::Deserialize;
use serde_json::{Map, Value};

pub(crate) use self::strategic::strategic;

const MOST_OPERATIONS: usize = 1000;
const MOST_COPIED_BYTES: usize = 3 << 20;
/// As deep as a body may be.
const DEEPEST: usize = 128;

/// How the items of a list are told apart. Any other list is one value, and is replaced whole.
#[derive(Clone, Copy, PartialEq)]
enum ListKey {
    Field(&'static str),
    Value,
}

impl ListKey {
    /// `ports` and `finalizers` also name lists of other shapes, so the items have a say.
    fn of(field: &str, items: &[Value]) -> Option<Self> {
        let key = match field {
            "groups" | "tasks" | "ports" | "services" | "volumes" => Self::Field("name"),
            "ownerReferences" => Self::Field("uid"),
            "finalizers" => Self::Value,
            _ => return None,
        };
        items.iter().all(|item| key.identity(item).is_string() || item.get("$patch").is_some()).then_some(key)
    }

    fn identity(self, item: &Value) -> &Value {
        match self {
            Self::Field(name) => &item[name],
            Self::Value => item,
        }
    }
}

/// Removes fields in one pass. One at a time, each would move another, which is slow in an object beyond the cache.
fn remove_where(fields: &mut Map<String, Value>, changes: &Map<String, Value>, removes: fn(&str, &Value) -> bool) {
    if changes.iter().any(|(name, change)| removes(name, change)) {
        fields.retain(|name, _| !changes.get(name).is_some_and(|change| removes(name, change)));
    }
}

/// RFC 7396.
pub(crate) fn merge(document: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return document.clone_from(patch) };
    let mut fields = if let Value::Object(fields) = document.take() { fields } else { Map::new() };
    remove_where(&mut fields, changes, |_, change| change.is_null());
    for (name, change) in changes.iter().filter(|(_, change)| !change.is_null()) {
        merge(fields.entry(name).or_insert(Value::Null), change);
    }
    *document = fields.into();
}

/// RFC 6902. A few operations could otherwise build a document too large or too deep to handle.
pub(crate) fn json(document: &mut Value, patch: &Value) -> Result<(), String> {
    // The parser's own message would quote the content, which may be a Secret's.
    let read = |(position, operation)| {
        PatchOperation::deserialize(operation).map_err(|_| {
            format!("operation {position} needs an op of RFC 6902, a path, and the value or from that its op takes")
        })
    };
    let listed = patch.as_array().ok_or("it is not a JSON patch, which is a list of operations")?;
    let operations: Vec<PatchOperation> = listed.iter().enumerate().map(read).collect::<Result<_, _>>()?;
    if operations.len() > MOST_OPERATIONS {
        return Err(format!("a JSON patch can have up to {MOST_OPERATIONS} operations"));
    }
    let (mut copied, mut copied_values) = (0, 0);
    for (position, operation) in operations.iter().enumerate() {
        let placed = match operation {
            PatchOperation::Add(add) => Some(&add.value),
            PatchOperation::Replace(replace) => Some(&replace.value),
            PatchOperation::Copy(copy) => document.pointer(copy.from.as_str()),
            PatchOperation::Move(moved) => document.pointer(moved.from.as_str()),
            PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
        };
        copied += placed.map_or(0, |value| value.to_string().len());
        copied_values += placed.map_or(0, count_values);
        let is_too_deep = placed.is_some_and(|value| depth(value) + operation.path().count() > DEEPEST);
        if copied > MOST_COPIED_BYTES || copied_values > MOST_VALUES || is_too_deep {
            return Err(format!("operation {position} makes the object too large or too deep"));
        }
        let outcome = json_patch::patch(document, std::slice::from_ref(operation));
        outcome.map_err(|error| format!("operation {position}, at {}: {}", error.path, error.kind))?;
    }
    Ok(())
}

fn depth(value: &Value) -> usize {
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    fields.chain(value.as_array().into_iter().flatten()).map(|part| depth(part) + 1).max().unwrap_or(0)
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    /// Made of the very names that mean something to a patch.
    pub fn any_document() -> impl Strategy<Value = Value> {
        let names = [
            "spec",
            "groups",
            "name",
            "finalizers",
            "a",
            "$patch",
            "$retainKeys",
            "$setElementOrder/groups",
            "$deleteFromPrimitiveList/finalizers",
        ];
        let leaf = prop::sample::select(vec![
            json!(null),
            json!(1),
            json!("a"),
            json!("b"),
            json!("delete"),
            json!("replace"),
        ]);
        leaf.prop_recursive(5, 40, 4, move |inner| {
            let fields = prop::collection::vec((prop::sample::select(names.to_vec()), inner.clone()), 0..4);
            prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Value::Array), fields.prop_map(Value::from_iter)]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_merge_patch_gives_what_the_library_gives(mut document in any_document(), patch in any_document()) {
            let mut expected = document.clone();
            json_patch::merge(&mut expected, &patch);
            merge(&mut document, &patch);
            prop_assert_eq!(document, expected);
        }
    }

    #[test]
    fn a_json_patch_cannot_build_a_document_without_bounds() {
        let doubling = vec![json!({"op": "copy", "from": "/a", "path": "/a/-"}); 60];
        assert!(json(&mut json!({"a": ["x"]}), &doubling.into()).unwrap_err().contains("too large"));
        let wrap = [
            json!({"op": "add", "path": "/b", "value": {}}),
            json!({"op": "move", "from": "/a", "path": "/b/a"}),
            json!({"op": "move", "from": "/b", "path": "/a"}),
        ];
        let nesting: Value = wrap.iter().cycle().take(900).cloned().collect();
        assert!(json(&mut json!({"a": 1}), &nesting).unwrap_err().contains("too deep"));
    }
}
