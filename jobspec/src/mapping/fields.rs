//! Takes the settings out of one block. Whatever nobody has taken is an error, so nothing is dropped in silence.

use std::cell::RefCell;
use std::rc::Rc;

use drover_schemas::{Duration, nearest};
use serde_json::{Value, json};

use crate::draft::{At, Table};
use crate::language::quoted;
use crate::{Attribute, Block, Place, Remark};

#[derive(Clone, Default)]
pub struct Log(Rc<RefCell<Vec<Remark>>>);

impl Log {
    pub fn warn(&self, place: &Place, message: impl Into<String>) {
        self.0.borrow_mut().push(place.warning(message));
    }

    pub fn refuse(&self, place: &Place, message: impl Into<String>) {
        self.0.borrow_mut().push(place.error(message));
    }

    pub fn take(&self) -> Vec<Remark> {
        self.0.take()
    }
}

pub struct Fields {
    block: Block,
    asked: Vec<&'static str>,
    pub place: Place,
    pub log: Log,
}

impl Fields {
    pub fn new(block: Block, log: &Log) -> Self {
        Self { place: block.place.clone(), block, asked: Vec::new(), log: log.clone() }
    }

    pub fn label(&mut self) -> At<String> {
        let labels = std::mem::take(&mut self.block.labels);
        if labels.len() != 1 {
            self.log.refuse(&self.place, format!("a {0} block has one name, as in {0} \"web\" {{", self.block.kind));
        }
        At { value: labels.into_iter().next().unwrap_or_else(|| "unnamed".into()), place: self.place.clone() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.block.attributes.iter().any(|it| it.name == name) || self.block.blocks.iter().any(|it| it.kind == name)
    }

    /// Visits every text in what has not been taken.
    pub fn each_text(&self, visit: &mut dyn FnMut(&str)) {
        fn in_value(value: &Value, visit: &mut dyn FnMut(&str)) {
            match value {
                Value::String(text) => visit(text),
                Value::Array(items) => items.iter().for_each(|item| in_value(item, visit)),
                Value::Object(fields) => fields.values().for_each(|field| in_value(field, visit)),
                _ => {}
            }
        }
        fn in_block(block: &Block, visit: &mut dyn FnMut(&str)) {
            block.attributes.iter().for_each(|it| in_value(&it.value, visit));
            block.blocks.iter().for_each(|it| in_block(it, visit));
        }
        in_block(&self.block, visit);
    }

    fn take(&mut self, name: &'static str) -> Option<At<Value>> {
        self.asked.push(name);
        let last = self.block.attributes.extract_if(.., |it| it.name == name).last();
        last.map(|Attribute { value, place, .. }| At { value, place })
    }

    fn typed<T>(&mut self, name: &'static str, form: &str, read: impl FnOnce(&Value) -> Option<T>) -> Option<At<T>> {
        let At { value, place } = self.take(name)?;
        let read = read(&value);
        if read.is_none() {
            let given = value.as_str().map_or_else(|| format!("{:.60}", value.to_string()), quoted);
            self.log.refuse(&place, format!("{name}: expected {form}, and not {given}"));
        }
        read.map(|value| At { value, place })
    }

    /// To Nomad the empty text is no text.
    pub fn text(&mut self, name: &'static str) -> Option<At<String>> {
        self.any_text_of(name).filter(|text| !text.value.is_empty())
    }

    pub fn any_text_of(&mut self, name: &'static str) -> Option<At<String>> {
        self.typed(name, "text", scalar)
    }

    pub fn number(&mut self, name: &'static str) -> Option<At<i64>> {
        self.typed(name, "a whole number", |value| scalar(value)?.parse().ok())
    }

    /// A number that is an amount, and so neither negative nor beyond reason.
    pub fn amount(&mut self, name: &'static str) -> Option<At<i64>> {
        self.typed(name, "a whole number from 0", |value| scalar(value)?.parse::<u32>().ok().map(Into::into))
    }

    pub fn flag(&mut self, name: &'static str) -> Option<At<bool>> {
        self.typed(name, "true or false", |value| scalar(value)?.parse().ok())
    }

    /// Only if it is true.
    pub fn switch(&mut self, name: &'static str) -> Option<At<bool>> {
        self.flag(name).filter(|flag| flag.value)
    }

    pub fn duration(&mut self, name: &'static str) -> Option<At<Duration>> {
        let is_bare =
            |it: &&Attribute| it.name == name && it.value.as_u64().is_some_and(|count| (1..1_000_000).contains(&count));
        if let Some(bare) = self.block.attributes.iter().find(is_bare) {
            self.log.warn(
                &bare.place,
                format!("{name}: a number without a unit is nanoseconds; did you mean \"{}s\"?", bare.value),
            );
        }
        self.typed(name, "a duration such as \"30s\"", duration)
    }

    pub fn choice(&mut self, name: &'static str, options: &[&str]) -> Option<At<String>> {
        let form = format!("one of {}", options.join(", "));
        let chosen = |value: &Value| scalar(value).filter(|text| text.is_empty() || options.contains(&&**text));
        self.typed(name, &form, chosen).filter(|text| !text.value.is_empty())
    }

    pub fn list(&mut self, name: &'static str) -> Option<At<Vec<String>>> {
        self.typed(name, "a list of texts", |value| value.as_array()?.iter().map(scalar).collect())
    }

    /// A block can also be written as an attribute that is an object, or a list of them.
    pub fn blocks(&mut self, kind: &'static str) -> Vec<Self> {
        let mut blocks = Vec::from_iter(self.block.blocks.extract_if(.., |it| it.kind == kind));
        if let Some(At { value, place }) = self.take(kind) {
            for item in if let Value::Array(items) = value { items } else { vec![value] } {
                let Value::Object(fields) = item else {
                    self.log.refuse(&place, format!("{kind}: expected a block"));
                    continue;
                };
                let fields = fields.into_iter().filter(|(_, value)| !value.is_null());
                let attributes = fields.map(|(name, value)| Attribute { name, value, place: place.clone() }).collect();
                blocks.push(Block { kind: kind.into(), place: place.clone(), attributes, ..Block::default() });
            }
        }
        blocks.into_iter().map(|block| Self::new(block, &self.log)).collect()
    }

    pub fn block(&mut self, kind: &'static str) -> Option<Self> {
        let mut blocks = self.blocks(kind).into_iter();
        let first = blocks.next();
        for further in blocks {
            self.log.refuse(&further.place, format!("there can be only one {kind} block here"));
            further.discard();
        }
        first
    }

    /// Without one in the file it is empty, and has this block's place.
    pub fn block_or_empty(&mut self, kind: &'static str) -> Self {
        let empty = Block { kind: kind.into(), place: self.place.clone(), ..Block::default() };
        self.block(kind).unwrap_or_else(|| Self::new(empty, &self.log))
    }

    /// Entries that the user names. A list, as a header may be, is joined by commas.
    pub fn table(&mut self, kind: &'static str) -> Table {
        let mut table = Table::default();
        for mut fields in self.blocks(kind) {
            for Attribute { name, value, place } in std::mem::take(&mut fields.block.attributes) {
                let listed =
                    || value.as_array().filter(|_| kind == "header")?.iter().map(scalar).collect::<Option<Vec<_>>>();
                match scalar(&value).or_else(|| Some(listed()?.join(", "))) {
                    Some(value) => drop(table.0.insert(name, At { value, place })),
                    None => self.log.refuse(&place, format!("{kind}: the value of {} must be text", quoted(&name))),
                }
            }
        }
        table
    }

    /// The places where it says anything.
    fn remove(&mut self, name: &'static str) -> Vec<Place> {
        let is_idle =
            |value: &Value| [json!(false), json!(""), json!(0), json!("0s"), json!([]), json!({})].contains(value);
        let attribute = self.take(name).filter(|it| !is_idle(&it.value)).map(|it| it.place);
        let says_something = |it: &Block| {
            !it.labels.is_empty() || !it.blocks.is_empty() || it.attributes.iter().any(|it| !is_idle(&it.value))
        };
        self.block
            .blocks
            .extract_if(.., |it| it.kind == name)
            .filter(says_something)
            .map(|it| it.place)
            .chain(attribute)
            .collect()
    }

    /// For settings that do not change what runs.
    pub fn ignore(&mut self, names: &[&'static str], why: &str) {
        for name in names {
            self.remove(name).iter().for_each(|place| self.log.warn(place, format!("{name} has no effect: {why}")));
        }
    }

    /// For settings that Drover cannot honour. Returns whether there was one.
    pub fn refuse(&mut self, names: &[&'static str], alternative: &str) -> bool {
        let found =
            Vec::from_iter(names.iter().flat_map(|name| self.remove(name).into_iter().map(move |at| (name, at))));
        found
            .iter()
            .for_each(|(name, place)| self.log.refuse(place, format!("{name} is not supported: {alternative}")));
        !found.is_empty()
    }

    /// For a block that has been remarked on as a whole.
    pub fn discard(mut self) {
        self.clear();
    }

    pub fn clear(&mut self) {
        self.block = Block::default();
    }

    /// A copy that is read as often as it is needed. The remarks on it come to one.
    pub fn copy(&self) -> Self {
        Self::new(self.block.clone(), &self.log)
    }

    /// Adds the settings of `defaults` that this one lacks.
    pub fn inherit(&mut self, mut defaults: Self) {
        self.block.attributes.splice(..0, std::mem::take(&mut defaults.block.attributes));
    }
}

impl Drop for Fields {
    fn drop(&mut self) {
        let Block { kind, labels, attributes, blocks, .. } = &self.block;
        if !labels.is_empty() {
            self.log.refuse(&self.place, format!("a {kind} block has no name"));
        }
        let left =
            attributes.iter().map(|it| (&it.name, &it.place)).chain(blocks.iter().map(|it| (&it.kind, &it.place)));
        for (name, place) in left {
            let message = match nearest(name, self.asked.iter().copied()) {
                Some(near) if near == name => format!("{name} is no block; write {name} = ..."),
                Some(near) => format!("{kind} has no setting {}; did you mean {near:?}?", quoted(name)),
                None => format!("{kind} has no setting {}", quoted(name)),
            };
            self.log.refuse(place, message);
        }
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// As Go spells one, or a number of nanoseconds. It is rounded up to a millisecond.
fn duration(value: &Value) -> Option<Duration> {
    const UNITS: [(&str, f64); 7] =
        [("ns", 1e-6), ("us", 1e-3), ("µs", 1e-3), ("ms", 1.0), ("s", 1e3), ("m", 6e4), ("h", 3.6e6)];
    let (mut rest, mut millis) = (value.as_str().unwrap_or_default(), value.as_u64().map(|it| it as f64 / 1e6));
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let (unit, size) = UNITS.iter().find(|(unit, _)| after.starts_with(unit))?;
        (rest, millis) = (&after[unit.len()..], Some(millis.unwrap_or(0.0) + number.parse::<f64>().ok()? * size));
    }
    millis.filter(|millis| *millis < 1e13).map(|millis| Duration::millis((millis - 1e-7).ceil() as u64))
}
