//! Turns a tree into JSON. The schema decides what an unquoted scalar is, so text keeps its spelling.

use serde_json::{Number, Value};

use super::tree::{Content, Node};
use crate::schema::{self, allows};
use crate::validate::{MAX_PROBLEMS, rules_out};
use crate::{FieldPath, Problem, Step};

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
    pub fn to_json(&self, schema: &Value, problems: &mut Vec<Problem>) -> Value {
        self.convert(schema, &mut FieldPath::default(), problems)
    }

    fn convert(&self, schema: &Value, path: &mut FieldPath, problems: &mut Vec<Problem>) -> Value {
        match &self.content {
            Content::Quoted(text) => Value::from(&**text),
            Content::Plain(text) => scalar(text, schema).unwrap_or_else(|cause| {
                problems.extend((problems.len() < MAX_PROBLEMS).then(|| path.problem(cause)));
                Value::Null
            }),
            // It is refused for its type alone, so what it holds is not built.
            Content::List(_) if rules_out(schema, "array") => Value::Array(Vec::new()),
            Content::Map(_) if rules_out(schema, "object") => Value::Object(Default::default()),
            Content::List(items) => {
                let convert = |(index, item): (usize, &Node)| {
                    path.within(Step::Item(index), |path| item.convert(&schema["items"], path, problems))
                };
                items.iter().enumerate().map(convert).collect()
            }
            Content::Map(entries) => {
                let fields = entries.iter().map(|entry| {
                    let (name, schema) = (String::from(&*entry.key), schema::field(schema, &entry.key));
                    let step = Step::Field(name.clone());
                    (name, path.within(step, |path| entry.value.convert(schema, path, problems)))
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
