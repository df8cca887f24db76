//! The JSON of Nomad's API, read into the tree that the same job in HCL gives.
//!
//! What the JSON leaves unset is left out. A field that is not known is passed on for the caller to report.

pub(crate) mod document;
mod shapes;
#[cfg(test)]
mod tests;

use serde_json::Value;

use self::document::{Content, Member, Node};
use self::shapes::{Field, Shape};
use crate::language::source::Source;
use crate::language::{in_order, is_json_syntax, quoted};
use crate::{Attribute, Block, Place, Remark};

/// Whether this is meant as a job for Nomad's API, be it valid or not.
pub fn is_job(text: &str) -> bool {
    let mut has_field = false;
    for key in document::outline(text).filter(|key| key.depth == 1) {
        if matches!(key.name, "apiVersion" | "kind") {
            return false;
        }
        has_field |= ["Job", "ID", "TaskGroups", "Datacenters"].iter().any(|it| it.eq_ignore_ascii_case(key.name));
    }
    has_field && !is_json_syntax(text)
}

/// Takes the job with or without `{"Job": ...}` around it. The wrapper's other fields are no part of the job.
pub fn read(text: &str) -> Result<Block, Vec<Remark>> {
    let root = document::parse(&Source::new(None, text)?).map_err(|error| vec![error])?;
    let (job, place) = member(&root, "Job").map_or((&root, &root.place), |it| (&it.value, &it.place));
    let mut reader = Reader::default();
    let job = reader.block("job", &shapes::JOB, job, place, member(job, "Name").and_then(text_of));
    if reader.errors.is_empty() { Ok(job) } else { Err(in_order(reader.errors)) }
}

/// As in Go, case does not matter, and the last of two stays.
fn member<'a>(object: &'a Node, name: &str) -> Option<&'a Member> {
    object.members().iter().rfind(|member| member.key.eq_ignore_ascii_case(name))
}

fn text_of(member: &Member) -> Option<&str> {
    match &member.value.content {
        Content::Text(text) if !text.is_empty() => Some(text),
        _ => None,
    }
}

#[derive(Default)]
struct Reader {
    errors: Vec<Remark>,
}

impl Reader {
    /// `name` is the label of a block whose own field for it is not set.
    fn block(&mut self, kind: &str, shape: &Shape, object: &Node, place: &Place, name: Option<&str>) -> Block {
        let mut block = Block { kind: kind.into(), place: place.clone(), ..Block::default() };
        if !object.is_object() {
            self.errors.push(object.place.error(format!("expected an object for the {kind}")));
            return block;
        }
        if !shape.label.is_empty() {
            match member(object, shape.label).and_then(text_of).or(name) {
                // A task's `scaling "cpu"` has the type `vertical_cpu`.
                Some(label) if kind == "scaling" => block.labels.push(label.trim_start_matches("vertical_").into()),
                Some(label) => block.labels.push(label.into()),
                None => self.errors.push(place.error(format!("this {kind} needs text in {:?}", shape.label))),
            }
        }
        let mut seen = std::collections::HashSet::new();
        let mut last_of_each: Vec<_> = object.members().iter().rev().collect();
        last_of_each.retain(|member| seen.insert(member.key.to_ascii_lowercase()));
        for member in last_of_each.into_iter().rev().filter(|member| !matches!(member.value.content, Content::Null)) {
            self.field(shape, member, &mut block);
        }
        block
    }

    fn field(&mut self, shape: &Shape, member: &Member, block: &mut Block) {
        let (name, value) = match shape.field(&member.key) {
            Some(Field::Ignored) => return,
            Some(Field::Blocks(kind, inner)) => return self.blocks(kind, inner, member, block),
            Some(Field::Attribute { name, keeps_zero, is_duration }) => {
                let value = member.value.to_value();
                // No text field means anything by being empty, and a server fills in many with "".
                if is_zero(&value) && (!keeps_zero || value.is_string()) {
                    return;
                }
                (name.into(), if is_duration { self.duration(member, value) } else { value })
            }
            None => match member.value.to_value() {
                value if is_zero(&value) => return,
                value => (snake_case(&member.key), value),
            },
        };
        block.attributes.push(Attribute { name, value, place: member.place.clone() });
    }

    fn blocks(&mut self, kind: &str, shape: &Shape, Member { place, value, .. }: &Member, parent: &mut Block) {
        if shape.is_keyed && value.is_object() {
            for named in value.members().iter().filter(|it| !matches!(it.value.content, Content::Null)) {
                // Tasks refer to a volume by its key, whatever its `Name` says.
                let block = self.block(kind, shape, &named.value, &named.place, Some(&named.key));
                parent.blocks.push(Block { labels: vec![named.key.clone()], ..block });
            }
            return;
        }
        for object in value.one_or_many().iter().filter(|it| !matches!(it.content, Content::Null)) {
            let place = if value.is_object() { place } else { &object.place };
            parent.blocks.push(self.block(kind, shape, object, place, None));
        }
    }

    fn duration(&mut self, member: &Member, value: Value) -> Value {
        match value.as_i64() {
            Some(nanoseconds) => duration_text(nanoseconds).into(),
            None if value.is_string() => value,
            None => {
                let message = format!("expected a whole number of nanoseconds for {}", quoted(&member.key));
                self.errors.push(member.value.place.error(message));
                value
            }
        }
    }
}

fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(truth) => !truth,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
    }
}

/// `TLSServerName` becomes `tls_server_name`.
fn snake_case(name: &str) -> String {
    let (mut snake, mut previous) = (String::new(), '_');
    let mut letters = name.chars().peekable();
    while let Some(letter) = letters.next() {
        let ends_capitals = previous.is_uppercase() && letters.peek().is_some_and(|next| next.is_lowercase());
        if letter.is_uppercase() && (previous.is_lowercase() || previous.is_numeric() || ends_capitals) {
            snake.push('_');
        }
        snake.extend(letter.to_lowercase());
        previous = letter;
    }
    snake
}

/// In Go's notation, without the units that are zero.
fn duration_text(nanoseconds: i64) -> String {
    const SECOND: u64 = 1_000_000_000;
    let units = [("h", 3600 * SECOND), ("m", 60 * SECOND), ("s", SECOND), ("ms", 1_000_000), ("us", 1000), ("ns", 1)];
    let mut text = String::from(if nanoseconds < 0 { "-" } else { "" });
    let mut left = nanoseconds.unsigned_abs();
    for (unit, length) in units {
        if left >= length {
            text.push_str(&format!("{}{unit}", left / length));
            left %= length;
        }
    }
    if nanoseconds == 0 { "0s".into() } else { text }
}
