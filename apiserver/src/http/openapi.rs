//! The OpenAPI 3 documents, from which `kubectl` explains fields and learns that the server validates them.

use drover_schemas::{KINDS, Kind};
use serde_json::{Map, Value, json};

use super::body::{APPLY_PATCH, JSON_PATCH, MERGE_PATCH};

const IDENTITY: &str = "x-kubernetes-group-version-kind";

pub(super) fn index() -> Value {
    let entry = |kind: &Kind| {
        (kind.api_root()[1..].to_owned(), json!({"serverRelativeURL": format!("/openapi/v3{}", kind.api_root())}))
    };
    json!({"paths": KINDS.iter().map(entry).collect::<Map<_, _>>()})
}

pub(super) fn document(api_version: &str) -> Value {
    let (mut paths, mut schemas) = (Map::new(), Map::new());
    for kind in KINDS.iter().filter(|kind| kind.api_version == api_version) {
        let identity = json!({"group": kind.group(), "version": "v1", "kind": kind.name});
        let group: Vec<&str> =
            if kind.group().is_empty() { vec!["io.k8s.api.core"] } else { kind.group().rsplit('.').collect() };
        let name = format!("{}.v1.{}", group.join("."), kind.name);
        let content = json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{name}")}}});
        let operation = |action: &str| json!({"x-kubernetes-action": action, IDENTITY: identity, "responses": {"200": {"description": "OK", "content": content}}});
        let mut patch = operation("patch");
        let parameter = |name: &str| json!({"name": name, "in": "query", "schema": {"type": "string"}});
        patch["parameters"] = ["dryRun", "fieldManager", "fieldValidation", "force"].map(parameter).into();
        // Without the strategic one, kubectl makes its patches without needing to know which lists have keys.
        patch["requestBody"] =
            json!({"content": Value::from_iter([MERGE_PATCH, JSON_PATCH, APPLY_PATCH].map(|name| (name, json!({}))))});
        paths.insert(
            format!("{}/{{name}}", kind.collection_path(Some("{namespace}"))),
            json!({"get": operation("get"), "patch": patch}),
        );

        let mut schema = kind.schema().clone();
        adapt(&mut schema);
        schema[IDENTITY] = json!([identity]);
        schemas.insert(name, schema);
    }
    json!({"openapi": "3.0.0", "info": {"title": "Drover", "version": env!("CARGO_PKG_VERSION")}, "paths": paths, "components": {"schemas": schemas}})
}

/// OpenAPI 3.0 has one type for a value, and kubectl takes `additionalProperties` for the mark of a map.
fn adapt(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|keyword, value| keyword != "$schema" && (keyword != "additionalProperties" || value.is_object()));
    for (keyword, value) in keywords {
        match &**keyword {
            "type" if value.is_array() => *value = value[0].clone(),
            "items" | "additionalProperties" => adapt(value),
            "properties" => value.as_object_mut().into_iter().flat_map(Map::values_mut).for_each(adapt),
            _ => {}
        }
    }
}
