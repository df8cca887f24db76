//! What an expression evaluates to.
//!
//! Values share their parts, so a small file can describe a huge one. Each therefore knows its size written out, and
//! none can be built that is too large or too deep to walk.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::limits::{self, Outcome, Problem};
use super::number::Number;
use super::quoted;

/// The order is that of a set of booleans, numbers or text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Bool(bool),
    Number(Number),
    Text(Rc<str>),
    Sequence(Sequence, Rc<Measured<Vec<Value>>>),
    Mapping(Mapping, Rc<Measured<Entries>>),
    Null,
}

pub type Entries = BTreeMap<Rc<str>, Value>;

/// The elements of a list or a set are of one type, those of a tuple need not be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sequence {
    Tuple,
    List,
    Set,
}

/// The values of a map are of one type, those of an object need not be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mapping {
    Object,
    Map,
}

#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Measured<T> {
    pub content: T,
    size: usize,
    depth: usize,
}

impl<T> Measured<T> {
    fn count(&mut self, key: &str, part: &Value) -> Outcome<()> {
        self.size += key.len() + part.size();
        self.depth = self.depth.max(part.depth());
        if self.depth >= limits::DEPTH {
            return Err(too_deep());
        }
        limits::check_size(self.size)
    }
}

pub fn too_deep() -> Problem {
    Problem::OverLimit(format!("this value is nested more than {} deep", limits::DEPTH))
}

impl Value {
    /// Takes no more from `items` than fits.
    pub fn sequence(kind: Sequence, items: impl IntoIterator<Item = Outcome<Value>>) -> Outcome<Self> {
        let mut measured = Measured::<Vec<Value>>::default();
        for item in items {
            let item = item?;
            measured.count("", &item)?;
            measured.content.push(item);
        }
        if kind == Sequence::Set {
            measured.content.sort();
            measured.content.dedup();
            if measured.depth > 0 {
                measured.content.sort_by_cached_key(Value::spelling);
            }
            measured.size = measured.content.iter().map(Value::size).sum();
        }
        Ok(Self::Sequence(kind, Rc::new(measured)))
    }

    pub fn tuple(items: impl IntoIterator<Item = Value>) -> Outcome<Self> {
        Self::sequence(Sequence::Tuple, items.into_iter().map(Ok))
    }

    pub fn list(items: impl IntoIterator<Item = Value>) -> Outcome<Self> {
        Self::sequence(Sequence::List, items.into_iter().map(Ok))
    }

    /// Of two entries with one key, the later stays.
    pub fn mapping(kind: Mapping, entries: impl IntoIterator<Item = Outcome<(Rc<str>, Value)>>) -> Outcome<Self> {
        let mut measured = Measured::<Entries>::default();
        for entry in entries {
            let (key, value) = entry?;
            measured.count(&key, &value)?;
            measured.content.insert(key, value);
        }
        measured.size = measured.content.iter().map(|(key, value)| key.len() + value.size()).sum();
        measured.depth = measured.content.values().map(Value::depth).max().unwrap_or_default();
        Ok(Self::Mapping(kind, Rc::new(measured)))
    }

    pub fn object(entries: impl IntoIterator<Item = (Rc<str>, Value)>) -> Outcome<Self> {
        Self::mapping(Mapping::Object, entries.into_iter().map(Ok))
    }

    pub fn size(&self) -> usize {
        let content = match self {
            Self::Null | Self::Bool(_) => 0,
            Self::Number(number) => number.size(),
            Self::Text(text) => text.len(),
            Self::Sequence(_, items) => items.size,
            Self::Mapping(_, entries) => entries.size,
        };
        limits::STEP + content
    }

    fn depth(&self) -> usize {
        match self {
            Self::Sequence(_, items) => items.depth + 1,
            Self::Mapping(_, entries) => entries.depth + 1,
            _ => 0,
        }
    }

    /// Nomad orders a set of collections by a text like this, in which 10 comes before 2.
    fn spelling(&self) -> String {
        match self {
            Self::Null => "~".into(),
            Self::Bool(truth) => truth.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Text(text) => format!("{text:?}"),
            Self::Sequence(_, items) => {
                format!("[{}]", items.content.iter().map(|item| item.spelling() + ";").collect::<String>())
            }
            Self::Mapping(_, entries) => {
                let entries = entries.content.iter().map(|(key, value)| format!("{key:?}:{};", value.spelling()));
                format!("{{{}}}", entries.collect::<String>())
            }
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// Messages name the kind and not the value, which may be a secret.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Number(_) => "a number",
            Self::Text(_) => "text",
            Self::Sequence(Sequence::Set, _) => "a set",
            Self::Sequence(..) => "a list",
            Self::Mapping(Mapping::Map, _) => "a map",
            Self::Mapping(Mapping::Object, _) => "an object",
        }
    }

    pub fn is_not(&self, expected: &str) -> Problem {
        format!("expected {expected}, found {}", self.kind()).into()
    }

    pub fn to_text(&self) -> Outcome<Rc<str>> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Number(number) => Ok(number.to_string().into()),
            Self::Bool(truth) => Ok(truth.to_string().into()),
            _ => Err(self.is_not("text")),
        }
    }

    pub fn to_number(&self) -> Outcome<Number> {
        match self {
            Self::Number(number) => Ok(number.clone()),
            Self::Text(text) => Number::parse(text),
            _ => Err(self.is_not("a number")),
        }
    }

    pub fn to_bool(&self) -> Outcome<bool> {
        match self {
            Self::Bool(truth) => Ok(*truth),
            Self::Text(text) if matches!(&**text, "true" | "1") => Ok(true),
            Self::Text(text) if matches!(&**text, "false" | "0") => Ok(false),
            _ => Err(self.is_not("true or false")),
        }
    }

    /// The elements of a tuple, a list or a set.
    pub fn items(&self) -> Outcome<&[Value]> {
        match self {
            Self::Sequence(_, items) => Ok(&items.content),
            _ => Err(self.is_not("a list")),
        }
    }

    /// The elements of a tuple or a list: those of a set have no positions.
    pub fn ordered_items(&self) -> Outcome<&[Value]> {
        if matches!(self, Self::Sequence(Sequence::Set, _)) { Err(self.is_not("a list")) } else { self.items() }
    }

    pub fn entries(&self) -> Outcome<&Entries> {
        match self {
            Self::Mapping(_, entries) => Ok(&entries.content),
            _ => Err(self.is_not("a map or an object")),
        }
    }

    pub fn attribute(&self, name: &str) -> Outcome<Value> {
        let found = self.entries().ok().and_then(|entries| entries.get(name));
        Ok(found.cloned().ok_or_else(|| format!("found {} with nothing called {}", self.kind(), quoted(name)))?)
    }

    pub fn index(&self, key: &Value) -> Outcome<Value> {
        if let Self::Mapping(..) = self {
            return self.attribute(&key.to_text()?);
        }
        let items = self.ordered_items().map_err(|_| format!("{} cannot be indexed", self.kind()))?;
        let position = key.to_number()?.to_i64()?;
        let found = usize::try_from(position).ok().and_then(|position| items.get(position));
        Ok(found.cloned().ok_or_else(|| format!("a list of length {} has no element {position}", items.len()))?)
    }

    /// The keys and values that a loop goes through.
    pub fn pairs(&self) -> Outcome<Vec<(Value, Value)>> {
        Ok(match self {
            Self::Sequence(Sequence::Set, items) => items.content.iter().map(|it| (it.clone(), it.clone())).collect(),
            Self::Sequence(_, items) => (0..).map(Value::whole).zip(items.content.iter().cloned()).collect(),
            Self::Mapping(_, entries) => {
                entries.content.iter().map(|(key, value)| (Self::Text(key.clone()), value.clone())).collect()
            }
            _ => return Err(self.is_not("a list, a set or a map")),
        })
    }

    pub fn whole(whole: i64) -> Self {
        Self::Number(Number::whole(whole))
    }

    pub fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Null => serde_json::Value::Null,
            Self::Bool(truth) => (*truth).into(),
            Self::Number(number) => number.to_json(),
            Self::Text(text) => (**text).into(),
            Self::Sequence(_, items) => items.content.iter().map(Self::to_json).collect(),
            Self::Mapping(_, entries) => entries.content.iter().map(|(key, value)| (&**key, value.to_json())).collect(),
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}
