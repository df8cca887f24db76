//! The functions that only compute. As in Nomad, the value that a pipeline hands on is the last argument.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use gotmpl::Value;
use serde_json::json;

use super::budget::{Budget, LARGEST, TOO_LARGE};

const OF_TEXT: &str = "toUpper toLower toTitle trimSpace trim trimPrefix trimSuffix split replaceAll regexMatch \
    regexReplaceAll base64Encode base64Decode base64URLEncode base64URLDecode sha256Hex parseBool parseInt parseUint \
    parseFloat parseJSON sprig_splitList";
const OF_NUMBERS: &str = "add subtract multiply divide modulo minimum maximum";
const OF_VALUES: &str = "join contains in indent loop byTag default toJSON toJSONPretty toYAML slice \
    containsAny containsAll sprig_list sprig_quote sprig_ternary";
/// Go's own, which go through here so that their results are counted.
const OF_GO: &str = "print println printf html js urlquery";
const COMPARISONS: &str = "eq ne lt le gt ge";

/// Sprig's names for helpers that take the same arguments, and one more of Nomad's.
const ALIASES: [(&str, &str); 16] = [
    ("sprig_default", "default"),
    ("sprig_upper", "toUpper"),
    ("sprig_lower", "toLower"),
    ("sprig_title", "toTitle"),
    ("sprig_trim", "trimSpace"),
    ("sprig_trimPrefix", "trimPrefix"),
    ("sprig_trimSuffix", "trimSuffix"),
    ("sprig_replace", "replaceAll"),
    ("sprig_contains", "contains"),
    ("sprig_join", "join"),
    ("sprig_b64enc", "base64Encode"),
    ("sprig_b64dec", "base64Decode"),
    ("sprig_sha256sum", "sha256Hex"),
    ("sprig_toJson", "toJSON"),
    ("sprig_fromJson", "parseJSON"),
    ("toUnescapedJSON", "toJSON"),
];

const WRONG: &str = "it does not take these arguments";
/// Each can be 64 KiB wide, or repeat the longest argument.
const MOST_VERBS: usize = 64;
const WORK_OF_A_PATTERN: usize = 16 << 10;

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    [OF_TEXT, OF_NUMBERS, OF_VALUES, OF_GO, COMPARISONS]
        .into_iter()
        .flat_map(|list| list.split(' '))
        .chain(ALIASES.map(|(alias, _)| alias))
}

pub(super) fn call(name: &str, args: &[Value], budget: &mut Budget) -> Result<Value, String> {
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, own)| own);
    let is_in = |list: &str| list.split(' ').any(|known| known == name);
    match args {
        _ if is_in(OF_TEXT) => {
            of_text(name, &args.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or(WRONG)?, budget)
        }
        _ if is_in(COMPARISONS) => of_go(name, args).map(|said| Value::Bool(said.as_str() == Some("true"))),
        _ if is_in(OF_GO) => of_go(name, args),
        [right, left] if is_in(OF_NUMBERS) => of_numbers(name, left, right),
        _ => of_values(name, args),
    }
}

pub(super) const MEMBERS: [&str; 4] = ["Value", "Keys", "Values", "Tuples"];

/// A field of that name comes first.
pub(super) fn member(args: &[Value]) -> Option<Value> {
    let tuple = |(key, value): (&std::sync::Arc<str>, &Value)| {
        Value::from(BTreeMap::from([("K".to_owned(), Value::from(&**key)), ("V".to_owned(), value.clone())]))
    };
    Some(match (args.first()?.as_str()?, args.get(1)?) {
        (name, Value::Map(entries)) if entries.contains_key(name) => entries.get(name)?.clone(),
        ("Value", text @ (Value::String(_) | Value::Nil)) => text.clone(),
        ("Keys", Value::Map(entries)) => entries.keys().map(|key| Value::from(&**key)).collect::<Vec<_>>().into(),
        ("Values", Value::Map(entries)) => entries.values().cloned().collect::<Vec<_>>().into(),
        ("Tuples", Value::Map(entries)) => entries.iter().map(tuple).collect::<Vec<_>>().into(),
        _ => return None,
    })
}

/// For a result that could be as large as the product of two arguments.
fn fits(times: usize, bytes: usize) -> Result<(), &'static str> {
    if times.saturating_mul(bytes) > LARGEST { Err(TOO_LARGE) } else { Ok(()) }
}

fn of_text(name: &str, args: &[&str], budget: &mut Budget) -> Result<Value, String> {
    budget.charge(if name.starts_with("regex") { WORK_OF_A_PATTERN } else { 0 })?;
    let regex = |pattern: &str| {
        regex::RegexBuilder::new(pattern).size_limit(1 << 18).build().map_err(|_| "its pattern is not valid")
    };
    let decoded = |bytes: Result<Vec<u8>, _>| {
        String::from_utf8(bytes.map_err(|_: base64::DecodeError| "it is not base64")?).map_err(|_| "it is not text")
    };
    Ok(match (name, args) {
        ("toUpper", [text]) => text.to_uppercase().into(),
        ("toLower", [text]) => text.to_lowercase().into(),
        ("toTitle", [text]) => {
            text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_').map(capital).collect::<String>().into()
        }
        ("trimSpace" | "trim", [text]) => text.trim().into(),
        ("trimPrefix", [prefix, text]) => text.strip_prefix(prefix).unwrap_or(text).into(),
        ("trimSuffix", [suffix, text]) => text.strip_suffix(suffix).unwrap_or(text).into(),
        ("split", [_, text]) if text.trim().is_empty() => Vec::new().into(),
        ("split", ["", text]) => text.trim().split_inclusive(|_| true).map(Value::from).collect::<Vec<_>>().into(),
        ("split", [separator, text]) => text.trim().split(separator).map(Value::from).collect::<Vec<_>>().into(),
        ("sprig_splitList", [separator, text]) if !separator.is_empty() => {
            text.split(separator).map(Value::from).collect::<Vec<_>>().into()
        }
        ("replaceAll", [old, new, text]) => {
            fits(text.matches(old).count(), new.len()).map(|()| text.replace(old, new))?.into()
        }
        ("regexMatch", [pattern, text]) => Value::Bool(regex(pattern)?.is_match(text)),
        ("regexReplaceAll", [pattern, new, text]) => {
            let regex = regex(pattern)?;
            // The search for each match may read all the rest.
            let matches =
                regex.find_iter(text).try_fold(0, |count, _| budget.charge(text.len() / 4).map(|()| count + 1))?;
            fits(matches, new.len()).and(fits(new.matches('$').count(), text.len()))?;
            regex.replace_all(text, *new).into_owned().into()
        }
        ("base64Encode", [text]) => STANDARD.encode(text).into(),
        ("base64URLEncode", [text]) => URL_SAFE.encode(text).into(),
        ("base64Decode", [text]) => decoded(STANDARD.decode(text))?.into(),
        ("base64URLDecode", [text]) => decoded(URL_SAFE.decode(text))?.into(),
        ("sha256Hex", [text]) => hex::encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes())).into(),
        ("parseBool", ["1" | "t" | "T" | "true" | "TRUE" | "True"]) => Value::Bool(true),
        ("parseBool", ["" | "0" | "f" | "F" | "false" | "FALSE" | "False"]) => Value::Bool(false),
        ("parseBool", [_]) => return Err("it is neither true nor false".into()),
        ("parseInt" | "parseUint" | "parseFloat", [""]) => Value::Int(0),
        ("parseInt", [text]) => Value::Int(text.parse().map_err(|_| "it is not a whole number")?),
        ("parseUint", [text]) => Value::Uint(text.parse().map_err(|_| "it is not a whole number, 0 or more")?),
        ("parseFloat", [text]) => Value::Float(text.parse().map_err(|_| "it is not a number")?),
        ("parseJSON", [""]) => from_json(json!({})),
        ("parseJSON", [text]) => from_json(serde_json::from_str(text).map_err(|_| "it is not JSON")?),
        _ => return Err(WRONG.into()),
    })
}

fn capital(word: &str) -> String {
    word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect()
}

fn of_numbers(name: &str, left: &Value, right: &Value) -> Result<Value, String> {
    let whole = |value: &Value| to_json(value).as_i64();
    if let Some((left, right)) = whole(left).zip(whole(right)) {
        let result = match name {
            "add" => left.checked_add(right),
            "subtract" => left.checked_sub(right),
            "multiply" => left.checked_mul(right),
            "divide" => left.checked_div(right),
            "modulo" => left.checked_rem(right),
            "minimum" => Some(left.min(right)),
            _ => Some(left.max(right)),
        };
        return result.map(Value::Int).ok_or_else(|| "it divides by zero, or overflows".into());
    }
    let (left, right) = to_json(left).as_f64().zip(to_json(right).as_f64()).ok_or("it takes two numbers")?;
    Ok(Value::Float(match name {
        "add" => left + right,
        "subtract" => left - right,
        "multiply" => left * right,
        "divide" => left / right,
        "modulo" => left % right,
        "minimum" => left.min(right),
        _ => left.max(right),
    }))
}

fn of_values(name: &str, args: &[Value]) -> Result<Value, String> {
    let counting = |from: i64, to: i64| {
        fits(to.saturating_sub(from).try_into().unwrap_or(0), size_of::<Value>())
            .map(|()| Value::from((from..to).map(Value::Int).collect::<Vec<_>>()))
    };
    Ok(match (name, args) {
        ("join", [Value::String(separator), Value::List(items)]) => {
            fits(items.len(), separator.len())?;
            items.iter().map(Value::to_string).collect::<Vec<_>>().join(separator).into()
        }
        ("contains", [needle, Value::List(items)]) | ("in", [Value::List(items), needle]) => {
            Value::Bool(items.contains(needle))
        }
        ("contains", [Value::String(part), Value::String(text)])
        | ("in", [Value::String(text), Value::String(part)]) => Value::Bool(text.contains(&**part)),
        ("indent", [Value::Int(width), Value::String(text)]) => {
            let width = usize::try_from(*width).map_err(|_| WRONG)?;
            fits(text.lines().count().max(1), width)?;
            let indented = |line: &str| " ".repeat(if line == "\n" { 0 } else { width }) + line;
            text.split_inclusive('\n').map(indented).collect::<String>().into()
        }
        ("loop", [to]) => counting(0, to.as_int().ok_or(WRONG)?)?,
        ("loop", [from, to]) => counting(from.as_int().ok_or(WRONG)?, to.as_int().ok_or(WRONG)?)?,
        ("byTag", [Value::List(instances)]) => {
            let mut by_tag: BTreeMap<String, Vec<Value>> = BTreeMap::new();
            for instance in instances.iter() {
                let Some(Value::List(tags)) = instance.field("Tags") else { continue };
                tags.iter().for_each(|tag| by_tag.entry(tag.to_string()).or_default().push(instance.clone()));
            }
            by_tag.into_iter().map(|(tag, all)| (tag, all.into())).collect::<BTreeMap<String, Value>>().into()
        }
        ("slice", [value, bounds @ ..]) if bounds.len() <= 2 => {
            let bounds: Vec<i64> = bounds.iter().map(Value::as_int).collect::<Option<_>>().ok_or(WRONG)?;
            value.slice(bounds.first().copied(), bounds.get(1).copied()).map_err(|_| "it is out of range")?
        }
        ("containsAny" | "containsAll", [Value::List(needles), Value::List(items)]) => {
            fits(needles.len(), items.len())?;
            let found = needles.iter().filter(|needle| items.contains(needle)).count();
            Value::Bool(if name == "containsAny" { found > 0 } else { found == needles.len() })
        }
        ("sprig_list", items) => items.to_vec().into(),
        ("sprig_quote", [value]) => json!(value.to_string()).to_string().into(),
        ("sprig_ternary", [yes, no, Value::Bool(truth)]) => if *truth { yes } else { no }.clone(),
        ("default", [usual, value]) => if value.is_truthy() { value } else { usual }.clone(),
        ("toJSON", [value]) => to_json(value).to_string().into(),
        ("toJSONPretty", [value]) => format!("{:#}", to_json(value)).into(),
        ("toYAML", [value]) => crate::yaml::to_string(&to_json(value)).map_err(|_| WRONG)?.trim_end().into(),
        _ => return Err(WRONG.into()),
    })
}

/// The engine offers its own functions only to templates.
fn of_go(name: &str, args: &[Value]) -> Result<Value, String> {
    if name == "printf" && args.first().and_then(Value::as_str).is_some_and(|it| it.matches('%').count() > MOST_VERBS) {
        return Err(format!("it has more than {MOST_VERBS} verbs"));
    }
    let each: String = (0..args.len()).map(|position| format!(" (index . {position})")).collect();
    gotmpl::execute(&format!("{{{{{name}{each}}}}}"), &args.to_vec().into()).map(Value::from).map_err(|_| WRONG.into())
}

pub(super) fn from_json(value: serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match value {
        Json::Null => Value::Nil,
        Json::Bool(truth) => Value::Bool(truth),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| Value::Float(number.as_f64().unwrap_or(0.0)), Value::Int)
        }
        Json::String(text) => text.into(),
        Json::Array(items) => items.into_iter().map(from_json).collect::<Vec<_>>().into(),
        Json::Object(entries) => {
            entries.into_iter().map(|(key, it)| (key, from_json(it))).collect::<BTreeMap<_, _>>().into()
        }
    }
}

fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Bool(truth) => json!(truth),
        Value::Int(number) => json!(number),
        Value::Uint(number) => json!(number),
        Value::Float(number) => json!(number),
        Value::String(text) => json!(text),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(entries) => entries.iter().map(|(key, it)| (key.to_string(), to_json(it))).collect(),
        _ => serde_json::Value::Null,
    }
}
