//! `yamldecode()`. Its YAML is mostly 1.1, in which `yes` and `off` are booleans.

use std::collections::HashMap;

use num_bigint::BigInt;
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::time;
use crate::language::limits::{self, Budget, Outcome};
use crate::language::number::{self, Number};
use crate::language::value::{self, Entries, Sequence, Value};

pub fn read(text: &str, budget: &Budget) -> Outcome<Value> {
    budget.spend(text.len() * limits::PARSING)?;
    let mut reader = Reader { parser: Parser::new_from_str(text), anchors: HashMap::new(), budget };
    let document = reader.node(0)?.ok_or("the text holds no document")?;
    if reader.node(0)?.is_some() { Err("the text holds more than one document".into()) } else { Ok(document) }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Value>,
    budget: &'a Budget,
}

impl Reader<'_> {
    /// `None` at the end of a collection or of the text.
    fn node(&mut self, depth: usize) -> Outcome<Option<Value>> {
        if depth > limits::DEPTH {
            return Err(value::too_deep());
        }
        loop {
            let Some(next) = self.parser.next_event() else { return Ok(None) };
            let (event, _) = next.map_err(|error| format!("line {}: {}", error.marker().line(), error.info()))?;
            let (value, anchor) = match event {
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(None),
                Event::Alias(anchor) => (self.anchors.get(&anchor).ok_or("an alias is within its anchor")?.clone(), 0),
                Event::Scalar(text, style, anchor, tag) => {
                    (scalar(&text, style == ScalarStyle::Plain, tag.as_ref().map(|tag| tag.suffix.as_str()))?, anchor)
                }
                Event::SequenceStart(anchor, _) => {
                    (Value::sequence(Sequence::Tuple, std::iter::from_fn(|| self.node(depth + 1).transpose()))?, anchor)
                }
                Event::MappingStart(anchor, _) => (self.mapping(depth + 1)?, anchor),
                _ => continue,
            };
            // The parser numbers anchors from 1.
            if anchor > 0 {
                self.anchors.insert(anchor, value.clone());
            }
            return Ok(Some(value));
        }
    }

    fn mapping(&mut self, depth: usize) -> Outcome<Value> {
        let mut entries = Entries::new();
        while let Some(key) = self.node(depth)? {
            let key = key.to_text().map_err(|problem| problem.within("a key"))?;
            let value = self.node(depth)?.unwrap_or(Value::Null);
            if &*key == "<<" {
                self.budget.spend(value.size())?;
                for merged in value.items().unwrap_or(std::slice::from_ref(&value)).iter().rev() {
                    entries.extend(merged.entries().map_err(|problem| problem.within("after `<<`"))?.clone());
                }
            } else {
                self.budget.spend(key.len())?;
                entries.insert(key, value);
            }
        }
        Value::object(entries)
    }
}

fn scalar(text: &str, is_plain: bool, tag: Option<&str>) -> Outcome<Value> {
    match tag {
        None | Some("int" | "float" | "bool" | "null" | "timestamp") if is_plain => resolve(text),
        None | Some("int" | "float" | "bool" | "null" | "timestamp" | "str" | "binary") => Ok(text.into()),
        Some(_) => Err("a value has a tag that is not known".into()),
    }
}

fn resolve(text: &str) -> Outcome<Value> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => Value::Bool(true),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => Value::Bool(false),
        _ if [".inf", ".nan"].iter().any(|it| it.eq_ignore_ascii_case(text.trim_start_matches(['+', '-']))) => {
            return Err("a number is not finite".into());
        }
        _ => match number(text) {
            Some(number) => Value::Number(number),
            None => time::from_yaml(text).map_or_else(|| text.into(), Value::from),
        },
    })
}

fn number(text: &str) -> Option<Number> {
    let prefixed =
        [("0x", 16), ("0o", 8)].into_iter().find_map(|(prefix, base)| Some((text.strip_prefix(prefix)?, base)));
    match prefixed {
        Some((digits, base)) if digits.len() <= number::DIGITS && digits.chars().all(|it| it.is_digit(base)) => {
            Number::new(BigInt::parse_bytes(digits.as_bytes(), base)?.into()).ok()
        }
        _ => Number::parse(text).ok(),
    }
}
