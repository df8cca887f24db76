//! The functions that only compute. As in Nomad, the value that a pipeline hands on is the last argument.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::engine::general_purpose::{GeneralPurpose, PAD, STANDARD, URL_SAFE};
use base64::{Engine, alphabet};
use gotmpl::Value;

use super::budget::{LARGEST, TOO_LARGE};
use super::printing::{self, shown};
use super::values::{bytes_of, plain, texts};
use super::{Dialect, Run, case, json, yaml};
use crate::pattern::{Pattern, PatternError};

const OF_TEXT: &str = "toUpper toLower toTitle trimSpace trim trimPrefix trimSuffix split replaceAll regexMatch \
    regexReplaceAll base64Encode base64Decode base64URLEncode base64URLDecode sha256Hex parseBool parseInt parseUint \
    parseFloat parseJSON sprig_splitList sprig_title sprig_fromJson";
const OF_NUMBERS: &str = "add subtract multiply divide modulo minimum maximum";
const OF_VALUES: &str = "join contains in indent loop byTag default toJSON toUnescapedJSON toJSONPretty toYAML slice \
    containsAny containsAll sprig_join sprig_list sprig_quote sprig_ternary";
/// Go's own, which go through here so that their results are counted.
const OF_GO: &str = "print println printf html js urlquery";
const COMPARISONS: &str = "eq ne lt le gt ge";

/// Sprig's names for helpers that take the same arguments.
const ALIASES: [(&str, &str); 12] = [
    ("sprig_default", "default"),
    ("sprig_upper", "toUpper"),
    ("sprig_lower", "toLower"),
    ("sprig_trim", "trimSpace"),
    ("sprig_trimPrefix", "trimPrefix"),
    ("sprig_trimSuffix", "trimSuffix"),
    ("sprig_replace", "replaceAll"),
    ("sprig_contains", "contains"),
    ("sprig_b64enc", "base64Encode"),
    ("sprig_b64dec", "base64Decode"),
    ("sprig_sha256sum", "sha256Hex"),
    ("sprig_toJson", "toJSON"),
];

pub(super) const WRONG: &str = "it does not take these arguments";
const WORK_OF_A_PATTERN: usize = 16 << 10;

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    [OF_TEXT, OF_NUMBERS, OF_VALUES, OF_GO, COMPARISONS]
        .into_iter()
        .flat_map(|list| list.split(' '))
        .chain(ALIASES.map(|(alias, _)| alias))
}

pub(super) fn call(name: &str, given: &[Value], run: &mut Run) -> Result<Value, String> {
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, own)| own);
    let is_in = |list: &str| list.split(' ').any(|known| known == name);
    // Only `default` can tell the empty item of a variable from empty text.
    let args = if name == "default" { given.to_vec() } else { given.iter().map(plain).collect() };
    match &args[..] {
        _ if is_in(OF_TEXT) => {
            of_text(name, &args.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or(WRONG)?, run)
        }
        _ if is_in(COMPARISONS) => compare(name, args),
        _ if is_in(OF_GO) => printing::call(name, &args, run.dialect),
        [right, left] if is_in(OF_NUMBERS) => of_numbers(name, left, right, run.dialect),
        _ => of_values(name, &args, run),
    }
}

/// A whole number can be compared with a float, as which it may have come out of JSON.
fn compare(name: &str, mut args: Vec<Value>) -> Result<Value, String> {
    if args.iter().any(|it| matches!(it, Value::Float(_))) {
        args = args.into_iter().map(|it| it.as_float().map_or(it, Value::Float)).collect();
    }
    printing::built_in(name, &args).map(|said| Value::Bool(said.as_str() == Some("true")))
}

/// For a result that could be as large as the product of two arguments.
fn fits(times: usize, bytes: usize) -> Result<(), &'static str> {
    if times.saturating_mul(bytes) > LARGEST { Err(TOO_LARGE) } else { Ok(()) }
}

/// Each use is charged as if it had to be compiled, so that the outcome does not depend on what a node has cached.
fn compiled(text: &str, run: &mut Run) -> Result<Arc<Pattern>, String> {
    let pattern = if run.dialect == Dialect::Initial { Pattern::of(text) } else { Pattern::of_go(text) };
    let pattern = pattern.map_err(|cause| match cause {
        PatternError::Invalid(_) => "its pattern is not valid",
        PatternError::TooLarge => "its pattern is too large",
    })?;
    run.budget.charge(WORK_OF_A_PATTERN.max(pattern.size / 16)).map(|()| pattern)
}

fn of_text(name: &str, args: &[&str], run: &mut Run) -> Result<Value, String> {
    let (dialect, has_bytes) = (run.dialect, run.has_bytes);
    Ok(match (name, args) {
        ("toUpper", [text]) => case::upper(text, dialect).into(),
        ("toLower", [text]) => case::lower(text, dialect).into(),
        ("toTitle" | "sprig_title", [text]) => case::title(name, text, dialect).into(),
        ("trimSpace" | "trim", [text]) => text.trim().into(),
        ("trim", [letters, text]) => {
            let letters = std::collections::BTreeSet::from_iter(letters.chars());
            text.trim_matches(|letter| letters.contains(&letter)).into()
        }
        ("trimPrefix", [prefix, text]) => text.strip_prefix(prefix).unwrap_or(text).into(),
        ("trimSuffix", [suffix, text]) => text.strip_suffix(suffix).unwrap_or(text).into(),
        ("split", [_, text]) if text.trim().is_empty() => Vec::new().into(),
        ("split", [separator, text]) => split(separator, text.trim()),
        ("sprig_splitList", [separator, text]) => split(separator, text),
        ("replaceAll", [old, new, text]) => {
            fits(text.matches(old).count(), new.len()).map(|()| text.replace(old, new))?.into()
        }
        ("regexMatch", [pattern, text]) => Value::Bool(compiled(pattern, run)?.regex.is_match(text)),
        ("regexReplaceAll", [pattern, new, text]) => {
            let pattern = compiled(pattern, run)?;
            let regex = &pattern.regex;
            // The search for each match may read all the rest.
            let matches =
                regex.find_iter(text).try_fold(0, |count, _| run.budget.charge(text.len() / 4).map(|()| count + 1))?;
            fits(matches, new.len()).and(fits(new.matches('$').count(), text.len()))?;
            regex.replace_all(text, *new).into_owned().into()
        }
        ("base64Encode", [text]) => STANDARD.encode(bytes_of(text, has_bytes)).into(),
        ("base64URLEncode", [text]) => URL_SAFE.encode(bytes_of(text, has_bytes)).into(),
        ("base64Decode" | "base64URLDecode", [text]) => {
            let letters = if name == "base64Decode" { &alphabet::STANDARD } else { &alphabet::URL_SAFE };
            let engine = GeneralPurpose::new(letters, PAD.with_decode_allow_trailing_bits(true));
            run.carry(engine.decode(text.replace(['\r', '\n'], "")).map_err(|_| "it is not base64")?).into()
        }
        ("sha256Hex", [text]) => {
            hex::encode(ring::digest::digest(&ring::digest::SHA256, &bytes_of(text, has_bytes))).into()
        }
        ("parseBool", ["1" | "t" | "T" | "true" | "TRUE" | "True"]) => Value::Bool(true),
        ("parseBool", ["" | "0" | "f" | "F" | "false" | "FALSE" | "False"]) => Value::Bool(false),
        ("parseBool", [_]) => return Err("it is neither true nor false".into()),
        ("parseFloat", [""]) if dialect == Dialect::Nomad => Value::Float(0.0),
        ("parseInt" | "parseUint" | "parseFloat", [""]) => Value::Int(0),
        ("parseInt", [text]) => Value::Int(text.parse().map_err(|_| "it is not a whole number")?),
        ("parseUint", [text]) => Value::Uint(text.parse().map_err(|_| "it is not a whole number, 0 or more")?),
        ("parseFloat", [text]) => Value::Float(text.parse().map_err(|_| "it is not a number")?),
        ("sprig_fromJson", [text]) if dialect == Dialect::Nomad => {
            json::read(serde_json::from_str(text).unwrap_or_default(), dialect)
        }
        ("parseJSON" | "sprig_fromJson", [""]) => Value::from_entries([]),
        ("parseJSON" | "sprig_fromJson", [text]) => {
            json::read(serde_json::from_str(text).map_err(|_| "it is not JSON")?, dialect)
        }
        _ => return Err(WRONG.into()),
    })
}

fn split(separator: &str, text: &str) -> Value {
    if separator.is_empty() { texts(text.split_inclusive(|_| true)) } else { texts(text.split(separator)) }
}

fn of_numbers(name: &str, left: &Value, right: &Value, dialect: Dialect) -> Result<Value, String> {
    let whole = |value: &Value| json::of(value).as_i64();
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
    let (given, (left, right)) = ([left, right], left.as_float().zip(right.as_float()).ok_or("it takes two numbers")?);
    if dialect == Dialect::Nomad && matches!(name, "minimum" | "maximum") {
        let is_left = if name == "minimum" { left < right } else { left > right };
        return Ok(given[usize::from(!is_left)].clone());
    }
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

fn is_in(whole: &Value, part: &Value, dialect: Dialect) -> bool {
    match (whole, part) {
        (Value::String(text), Value::String(part)) => text.contains(&**part),
        (_, Value::Nil | Value::Bool(_) | Value::List(_) | Value::Map(_)) if dialect == Dialect::Nomad => false,
        (Value::List(items), _) => items.contains(part),
        _ => false,
    }
}

fn of_values(name: &str, args: &[Value], run: &mut Run) -> Result<Value, String> {
    let (dialect, is_nomads) = (run.dialect, run.dialect == Dialect::Nomad);
    let bound = |value: &Value| match value.as_str() {
        Some("") => Ok(0),
        Some(digits) => digits.parse().map_err(|_| "it is not a whole number"),
        None => value.as_int().ok_or(WRONG),
    };
    let counting = |from: i64, to: i64| {
        fits(to.saturating_sub(from).try_into().unwrap_or(0), size_of::<Value>())
            .map(|()| Value::from((from..to).map(Value::Int).collect::<Vec<_>>()))
    };
    Ok(match (name, args) {
        ("join" | "sprig_join", [Value::String(separator), Value::List(items)]) => {
            fits(items.len(), separator.len())?;
            let kept = items.iter().filter(|it| !is_nomads || **it != Value::Nil);
            Vec::from_iter(kept.map(|it| shown(it, dialect))).join(separator).into()
        }
        ("join" | "sprig_join", [_, Value::Nil]) => "".into(),
        ("sprig_join", [_, lone]) => shown(lone, dialect).into(),
        ("contains", [part, whole]) | ("in", [whole, part]) => Value::Bool(is_in(whole, part, dialect)),
        ("indent", [width, Value::String(text)]) => {
            let width = width.as_int().and_then(|it| usize::try_from(it).ok()).ok_or(WRONG)?;
            fits(text.lines().count().max(1), width)?;
            let indented = |line: &str| " ".repeat(if line == "\n" { 0 } else { width }) + line;
            text.split_inclusive('\n').map(indented).collect::<String>().into()
        }
        ("loop", [to]) => counting(0, bound(to)?)?,
        ("loop", [from, to]) => counting(bound(from)?, bound(to)?)?,
        ("byTag", [Value::List(instances)]) => {
            let mut by_tag: BTreeMap<String, Vec<Value>> = BTreeMap::new();
            for instance in instances.iter() {
                let Some(Value::List(tags)) = instance.field("Tags") else { continue };
                tags.iter().for_each(|tag| by_tag.entry(tag.to_string()).or_default().push(instance.clone()));
            }
            let by_tag = BTreeMap::from_iter(by_tag.into_iter().map(|(tag, all)| (tag, Value::from(all))));
            run.with_zero(by_tag.into(), Vec::new().into())
        }
        ("slice", [value, bounds @ ..]) if bounds.len() <= 3 => {
            let bounds: Vec<i64> = bounds.iter().map(Value::as_int).collect::<Option<_>>().ok_or(WRONG)?;
            value.slice(bounds.first().copied(), bounds.get(1).copied()).map_err(|_| "it is out of range")?
        }
        ("containsAny" | "containsAll", [Value::List(needles), whole]) => {
            fits(needles.len(), whole.len().unwrap_or(0))?;
            let found = needles.iter().filter(|needle| is_in(whole, needle, dialect)).count();
            Value::Bool(if name == "containsAny" { found > 0 } else { found == needles.len() })
        }
        ("sprig_list", items) => items.to_vec().into(),
        ("sprig_quote", [value]) if !is_nomads => serde_json::json!(value.to_string()).to_string().into(),
        ("sprig_quote", values) => {
            let each = values.iter().filter(|it| **it != Value::Nil).map(|it| printing::quoted(&shown(it, dialect)));
            Vec::from_iter(each.collect::<Result<Vec<_>, _>>()?.iter().map(Value::to_string)).join(" ").into()
        }
        ("sprig_ternary", [yes, no, Value::Bool(truth)]) => if *truth { yes } else { no }.clone(),
        ("default", [usual, value]) => if value.is_truthy() { value } else { usual }.clone(),
        ("default", [usual]) => usual.clone(),
        ("toJSON" | "toUnescapedJSON" | "toJSONPretty", [value]) => json::write(name, value, dialect).into(),
        ("toYAML", [value]) if is_nomads => yaml::write(value).into(),
        ("toYAML", [value]) => crate::yaml::to_string(&json::of(value)).map_err(|_| WRONG)?.trim_end().into(),
        _ => return Err(WRONG.into()),
    })
}
