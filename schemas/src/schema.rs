//! Generates a kind's JSON Schema: self-contained, closed to unknown fields, and free of `null`.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

use crate::Kind;

pub(crate) fn of<R: JsonSchema>() -> Value {
    // Draft 7 is the newest that common editors support in full.
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(tighten)).into_generator();
    generator.into_root_schema_for::<R>().to_value()
}

pub(crate) fn generate<R: JsonSchema>(kind: &Kind) -> Value {
    let mut schema = of::<R>();
    schema["title"] = json!(kind.name);

    let mut properties = json!({
        "apiVersion": {"description": "The API group and version.", "type": "string", "enum": [kind.api_version]},
        "kind": {"description": "The kind of object.", "type": "string", "enum": [kind.name]},
    });
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        if properties.get(name).is_none() {
            properties[name] = property.clone();
        }
    }
    schema["properties"] = properties;

    let mut required = vec![json!("apiVersion"), json!("kind"), json!("metadata")];
    let declared = schema["required"].as_array().cloned().unwrap_or_default();
    required.extend(declared.into_iter().filter(|name| name != "metadata"));
    schema["required"] = json!(required);
    schema
}

fn tighten(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    if schema.contains_key("properties") {
        schema.insert("additionalProperties".into(), json!(false));
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &types[..] {
            let only = only.clone();
            schema.insert("type".into(), only);
        }
    }
    if let Some(Value::Array(options)) = schema.get_mut("enum") {
        options.retain(|option| !option.is_null());
    }
    // Comments are wrapped for the source; editors wrap for themselves.
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.split("\n\n").map(|text| text.replace('\n', " ")).collect::<Vec<_>>().join("\n\n");
    }
    let range = match schema.get("format").and_then(Value::as_str) {
        Some("uint32") => (json!(0), json!(u32::MAX)),
        Some("int32") => (json!(i32::MIN), json!(i32::MAX)),
        Some("int64" | "uint64") => (json!(i64::MIN), json!(i64::MAX)),
        _ => return,
    };
    schema.entry("minimum").or_insert(range.0);
    schema.entry("maximum").or_insert(range.1);
}

/// The schema of a field of an object, or of an entry of a map. `Null` where there is none.
pub(crate) fn field<'a>(schema: &'a Value, name: &str) -> &'a Value {
    let entries = || schema.get("additionalProperties").filter(|entries| entries.is_object());
    schema["properties"].get(name).or_else(entries).unwrap_or(&Value::Null)
}

pub(crate) fn allows(schema: &Value, json_type: &str) -> bool {
    match &schema["type"] {
        Value::Array(types) => types.iter().any(|name| name == json_type),
        name => name == json_type,
    }
}
