//! Encodings, hashes and UUIDs.

use std::collections::BTreeSet;
use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, PAD, STANDARD};
use md5::{Digest, Md5};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY as SHA1};
use uuid::Uuid;

use super::{Arguments, Function, MANY, function, yaml_reader, yaml_writer};
use crate::json::document::{self, Content, Node};
use crate::language::limits::{self, Outcome};
use crate::language::number::Number;
use crate::language::source::Source;
use crate::language::value::{Mapping, Sequence, Value};

pub const FUNCTIONS: &[Function] = &[
    function("base64decode", 1..=1, from_base64),
    function("base64encode", 1..=1, |given| Ok(STANDARD.encode(given.text(0)?.as_bytes()).into())),
    function("bcrypt", 0..=MANY, |_| Err("Drover does not have it; make the hash beforehand and pass it in".into())),
    function("csvdecode", 1..=1, from_csv),
    function("jsondecode", 1..=1, from_json),
    function("jsonencode", 1..=1, |given| Ok(to_json(given.value(0)).into())),
    function("md5", 1..=1, |given| Ok(hex::encode(Md5::digest(given.text(0)?.as_bytes())).into())),
    function("rsadecrypt", 0..=MANY, |_| Err("Drover does not have it; keep the value in a Secret instead".into())),
    function("sha1", 1..=1, |given| hash(given, &SHA1)),
    function("sha256", 1..=1, |given| hash(given, &digest::SHA256)),
    function("sha512", 1..=1, |given| hash(given, &digest::SHA512)),
    function("urlencode", 1..=1, to_query),
    function("uuidv4", 0..=0, |_| Ok(Uuid::new_v4().to_string().into())),
    function("uuidv5", 2..=2, named_uuid),
    function("yamldecode", 1..=1, |given| yaml_reader::read(&given.text(0)?, given.budget)),
    function("yamlencode", 1..=1, |given| yaml_writer::write(given.value(0)).map(Value::from)),
];

fn hash(given: &Arguments, algorithm: &'static Algorithm) -> Outcome<Value> {
    Ok(hex::encode(digest::digest(algorithm, given.text(0)?.as_bytes())).into())
}

fn from_base64(given: &Arguments) -> Outcome<Value> {
    const AS_IN_GO: GeneralPurpose =
        GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));
    let bytes = AS_IN_GO.decode(given.text(0)?.replace(['\r', '\n'], "")).map_err(|_| "the text is not Base64")?;
    Ok(String::from_utf8(bytes).map_err(|_| "the decoded bytes are not UTF-8")?.into())
}

fn to_query(given: &Arguments) -> Outcome<Value> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b' ');
    Ok(utf8_percent_encode(&given.text(0)?, ESCAPED).to_string().replace(' ', "+").into())
}

fn named_uuid(given: &Arguments) -> Outcome<Value> {
    let namespace = match &*given.text(0)? {
        "dns" => Uuid::NAMESPACE_DNS,
        "url" => Uuid::NAMESPACE_URL,
        "oid" => Uuid::NAMESPACE_OID,
        "x500" => Uuid::NAMESPACE_X500,
        other => other.parse().map_err(|_| "the namespace must be dns, url, oid, x500 or a UUID")?,
    };
    let hash = digest::digest(&SHA1, &[namespace.as_bytes(), given.text(1)?.as_bytes()].concat());
    let bytes = hash.as_ref().first_chunk().copied().unwrap_or_default();
    Ok(uuid::Builder::from_sha1_bytes(bytes).into_uuid().to_string().into())
}

pub fn to_json(value: &Value) -> String {
    match value {
        Value::Null => "null".into(),
        Value::Bool(truth) => truth.to_string(),
        Value::Number(number) => number.to_string(),
        Value::Text(text) => json_string(text),
        Value::Sequence(_, items) => format!("[{}]", items.content.iter().map(to_json).collect::<Vec<_>>().join(",")),
        Value::Mapping(_, entries) => {
            let members = entries.content.iter().map(|(key, value)| format!("{}:{}", json_string(key), to_json(value)));
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        }
    }
}

/// Go also escapes what would be unsafe in a web page.
pub fn json_string(text: &str) -> String {
    let mut escaped = String::new();
    for letter in serde_json::Value::from(text).to_string().chars() {
        match letter {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => escaped.push_str(&format!("\\u{:04x}", u32::from(letter))),
            _ => escaped.push(letter),
        }
    }
    escaped
}

fn from_json(given: &Arguments) -> Outcome<Value> {
    fn value(node: &Node) -> Outcome<Value> {
        match &node.content {
            Content::Null => Ok(Value::Null),
            Content::Bool(truth) => Ok(Value::Bool(*truth)),
            Content::Number(digits) => Number::parse(digits).map(Value::Number),
            Content::Text(text) => Ok(text.as_str().into()),
            Content::List(items) => Value::sequence(Sequence::Tuple, items.iter().map(value)),
            Content::Object(members) => Value::mapping(
                Mapping::Object,
                members.iter().map(|it| Ok((it.key.as_str().into(), value(&it.value)?))),
            ),
        }
    }
    let text = given.text(0)?;
    given.budget.spend(text.len() * limits::PARSING)?;
    let source = Source::new(None, &text).map_err(|_| "the text is too long")?;
    value(&document::parse(&source).map_err(|error| format!("line {}: {}", error.place.line, error.message))?)
}

fn from_csv(given: &Arguments) -> Outcome<Value> {
    let text = given.text(0)?.replace("\r\n", "\n");
    given.budget.spend(text.len() * limits::PARSING)?;
    let mut rest = text.as_str();
    let mut records = std::iter::from_fn(|| {
        rest = rest.trim_start_matches('\n');
        (!rest.is_empty()).then(|| csv_record(&mut rest))
    });
    let header = records.next().ok_or("the header line is missing")??;
    if header.iter().collect::<BTreeSet<_>>().len() < header.len() {
        return Err("two columns have the same name".into());
    }
    let rows = records.enumerate().map(|(at, fields)| {
        let fields = fields?;
        if fields.len() != header.len() {
            return Err(format!("row {} has {} fields, and the header {}", at + 1, fields.len(), header.len()).into());
        }
        Value::object(header.iter().cloned().zip(fields.into_iter().map(Value::Text)))
    });
    Value::sequence(Sequence::List, rows)
}

fn csv_record(rest: &mut &str) -> Outcome<Vec<Rc<str>>> {
    let mut fields = Vec::new();
    loop {
        let mut parts = Vec::new();
        while let Some(opened) = rest.strip_prefix('"') {
            let (part, after) = opened.split_once('"').ok_or("a quote is not closed")?;
            parts.push(part);
            *rest = after;
        }
        if parts.is_empty() {
            let (part, after) = rest.split_at(rest.find([',', '\n', '"']).unwrap_or(rest.len()));
            parts.push(part);
            *rest = after;
        }
        fields.push(parts.join("\"").into());
        match rest.strip_prefix(',') {
            Some(after) => *rest = after,
            None if rest.is_empty() || rest.starts_with('\n') => return Ok(fields),
            None => return Err("a quote is in the middle of a field".into()),
        }
    }
}
