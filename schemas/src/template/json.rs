//! Values from and to JSON.

use std::collections::BTreeMap;

use gotmpl::Value;
use serde_json::{Value as Json, json};

use super::Dialect;

/// To Go every number is a float.
pub(super) fn read(value: Json, dialect: Dialect) -> Value {
    match value {
        Json::Null => Value::Nil,
        Json::Bool(truth) => Value::Bool(truth),
        Json::Number(number) => match number.as_i64() {
            Some(whole) if dialect != Dialect::Nomad => Value::Int(whole),
            _ => Value::Float(number.as_f64().unwrap_or(0.0)),
        },
        Json::String(text) => text.into(),
        Json::Array(items) => Vec::from_iter(items.into_iter().map(|it| read(it, dialect))).into(),
        Json::Object(entries) => {
            BTreeMap::from_iter(entries.into_iter().map(|(key, it)| (key, read(it, dialect)))).into()
        }
    }
}

pub(super) fn of(value: &Value) -> Json {
    match value {
        Value::Bool(truth) => json!(truth),
        Value::Int(number) => json!(number),
        Value::Uint(number) => json!(number),
        Value::Float(number) => json!(number),
        Value::String(text) => json!(text),
        Value::Function(_) => json!(""),
        Value::List(items) => items.iter().map(of).collect(),
        Value::Map(entries) => entries.iter().map(|(key, it)| (key.to_string(), of(it))).collect(),
        Value::Nil => Json::Null,
    }
}

/// `name` is that of the function.
pub(super) fn write(name: &str, value: &Value, dialect: Dialect) -> String {
    match (dialect, name) {
        (Dialect::Nomad, _) => as_go(value, name != "toUnescapedJSON", (name == "toJSONPretty").then_some("\n")),
        (_, "toJSONPretty") => format!("{:#}", of(value)),
        _ => of(value).to_string(),
    }
}

/// `margin` begins a line at the value's own depth, if it is to have several.
fn as_go(value: &Value, is_for_html: bool, margin: Option<&str>) -> String {
    let inner = || margin.map(|margin| format!("{margin}  "));
    let enclosed = |open: char, parts: Vec<String>, close: char| {
        let [inner, outer] =
            [inner(), margin.map(String::from)].map(|it| it.filter(|_| !parts.is_empty()).unwrap_or_default());
        format!("{open}{inner}{}{outer}{close}", parts.join(&format!(",{inner}")))
    };
    let part = |it: &Value| as_go(it, is_for_html, inner().as_deref());
    match value {
        Value::String(content) => text(content, is_for_html),
        Value::Float(number) if *number == 0.0 || (1e-6..1e21).contains(&number.abs()) => number.to_string(),
        Value::Float(number) if number.is_finite() => format!("{number:e}").replace('e', "e+").replace("+-", "-"),
        Value::List(items) => enclosed('[', items.iter().map(part).collect(), ']'),
        Value::Map(entries) => {
            let colon = if margin.is_some() { ": " } else { ":" };
            let pairs = entries.iter().map(|(key, it)| format!("{}{colon}{}", text(key, is_for_html), part(it)));
            enclosed('{', pairs.collect(), '}')
        }
        other => of(other).to_string(),
    }
}

pub(super) fn text(content: &str, is_for_html: bool) -> String {
    let escaped = ['\u{2028}', '\u{2029}'].into_iter().chain(['<', '>', '&'].into_iter().filter(|_| is_for_html));
    escaped.fold(json!(content).to_string(), |text, it| text.replace(it, &format!("\\u{:04x}", u32::from(it))))
}
