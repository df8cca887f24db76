//! Turns a tree into JSON. The schema decides what an unquoted scalar is, so text keeps its spelling.

use serde_json::{Number, Value};

use super::tree::{Content, Node};
use crate::schema::{self, allows};
use crate::{FieldPath, Problem};

pub(super) fn is_null(text: &str) -> bool {
    matches!(text, "" | "~" | "null" | "Null" | "NULL")
}

/// With the words of YAML 1.1, which is what `kubectl` reads.
pub(super) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "y" => Some(true),
        "false" | "no" | "off" | "n" => Some(false),
        _ => None,
    }
}

impl Node {
    pub fn to_json(&self, schema: &Value, path: &FieldPath, problems: &mut Vec<Problem>) -> Value {
        match &*self.content {
            Content::Quoted(text) => Value::String(text.clone()),
            Content::Plain(text) => scalar(text, schema).unwrap_or_else(|cause| {
                problems.push(path.problem(cause));
                Value::Null
            }),
            Content::List(items) => {
                let convert =
                    |(index, item): (usize, &Node)| item.to_json(&schema["items"], &path.item(index), problems);
                items.iter().enumerate().map(convert).collect()
            }
            Content::Map(entries) => {
                let fields = entries.iter().map(|entry| {
                    let name = &entry.key;
                    (name.clone(), entry.value.to_json(schema::field(schema, name), &path.field(name), problems))
                });
                Value::Object(fields.collect())
            }
        }
    }
}

fn scalar(text: &str, schema: &Value) -> Result<Value, String> {
    if is_null(text) {
        return Ok(Value::Null);
    }
    if allows(schema, "string") {
        return Ok(Value::String(text.to_owned()));
    }
    if let Some(truth) = boolean(text) {
        return Ok(Value::Bool(truth));
    }
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    if allows(schema, "integer") && digits.len() > 1 && digits.starts_with('0') && digits.parse::<u64>().is_ok() {
        return Err(format!("{text} could be octal or decimal; write it without the leading zero"));
    }
    let number: Result<Number, _> = text.strip_prefix('+').unwrap_or(text).parse();
    Ok(match number {
        Ok(number) if number.is_f64() => whole(&number).map_or(Value::Number(number), Value::from),
        Ok(number) => Value::Number(number),
        Err(_) => Value::String(text.to_owned()),
    })
}

/// `3.0` as 3, as tools that know only one kind of number write it.
fn whole(number: &Number) -> Option<i64> {
    number.as_f64().filter(|value| value.fract() == 0.0 && value.abs() < 1e15).map(|value| value as i64)
}
