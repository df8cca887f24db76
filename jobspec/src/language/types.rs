//! HCL's types: converting a value to one, and finding the one that several values can share.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::limits::Outcome;
use super::quoted;
use super::value::{Entries, Mapping, Sequence, Value};

pub enum Type {
    Any,
    Bool,
    Number,
    Text,
    List(Box<Type>),
    Set(Box<Type>),
    Map(Box<Type>),
    Tuple(Vec<Type>),
    Object(BTreeMap<Rc<str>, Field>),
}

pub struct Field {
    pub of: Type,
    /// Present if the field is optional.
    pub default: Option<Value>,
}

impl Type {
    /// The type to which all of `values` convert, as the two results of a conditional must.
    pub fn shared_by<'a>(values: impl IntoIterator<Item = &'a Value>) -> Outcome<Self> {
        Self::shared(values.into_iter().filter(|value| !value.is_null()).collect())
    }

    fn shared(values: Vec<&Value>) -> Outcome<Self> {
        let Some(first) = values.first() else { return Ok(Self::Any) };
        let has_text = values.iter().any(|value| matches!(value, Value::Text(_)));
        let fits = |value: &Value| match (first, value) {
            (Value::Sequence(..), Value::Sequence(..)) | (Value::Mapping(..), Value::Mapping(..)) => true,
            (Value::Sequence(..) | Value::Mapping(..), _) | (_, Value::Sequence(..) | Value::Mapping(..)) => false,
            _ => has_text || first.kind() == value.kind(),
        };
        if let Some(other) = values.iter().find(|value| !fits(value)) {
            return Err(format!("{} and {} have no type in common", first.kind(), other.kind()).into());
        }
        match first {
            Value::Sequence(..) => Self::shared_by_sequences(&values),
            Value::Mapping(..) => Self::shared_by_mappings(&values),
            _ if has_text => Ok(Self::Text),
            Value::Bool(_) => Ok(Self::Bool),
            _ => Ok(Self::Number),
        }
    }

    fn shared_by_sequences(values: &[&Value]) -> Outcome<Self> {
        let has = |wanted| values.iter().any(|value| matches!(value, Value::Sequence(kind, _) if *kind == wanted));
        let rows = values.iter().map(|value| value.items()).collect::<Outcome<Vec<_>>>()?;
        let length = rows.first().map_or(0, |row| row.len());
        if !has(Sequence::List) && !has(Sequence::Set) && rows.iter().all(|row| row.len() == length) {
            let column = |at| Self::shared_by(rows.iter().filter_map(|row| row.get(at)));
            return Ok(Self::Tuple((0..length).map(column).collect::<Outcome<_>>()?));
        }
        let element = Box::new(Self::shared_by(rows.into_iter().flatten())?);
        Ok(if has(Sequence::Set) && !has(Sequence::List) { Self::Set(element) } else { Self::List(element) })
    }

    fn shared_by_mappings(values: &[&Value]) -> Outcome<Self> {
        let rows = values.iter().map(|value| value.entries()).collect::<Outcome<Vec<_>>>()?;
        let all_objects = values.iter().all(|value| matches!(value, Value::Mapping(Mapping::Object, _)));
        match rows.first() {
            Some(first) if all_objects && rows.iter().all(|row| row.keys().eq(first.keys())) => {
                let field = |key: &Rc<str>| {
                    let of = Self::shared_by(rows.iter().filter_map(|row| row.get(key)))?;
                    Ok((key.clone(), Field { of, default: None }))
                };
                Ok(Self::Object(first.keys().map(field).collect::<Outcome<_>>()?))
            }
            _ => Ok(Self::Map(Box::new(Self::shared_by(rows.into_iter().flat_map(Entries::values))?))),
        }
    }

    pub fn convert(&self, value: &Value) -> Outcome<Value> {
        match self {
            _ if value.is_null() => Ok(Value::Null),
            Self::Any => Ok(value.clone()),
            Self::Bool => value.to_bool().map(Value::Bool),
            Self::Number => value.to_number().map(Value::Number),
            Self::Text => value.to_text().map(Value::Text),
            Self::List(element) => element.collect(Sequence::List, value.items()?),
            Self::Set(element) => element.collect(Sequence::Set, value.items()?),
            Self::Map(element) => {
                let entries = value.entries()?;
                let shared = element.settled_by(entries.values())?;
                let element = shared.as_ref().unwrap_or(element);
                Value::mapping(Mapping::Map, entries.iter().map(|(key, value)| element.convert_entry(key, value)))
            }
            Self::Tuple(elements) => {
                let items = value.ordered_items()?;
                if items.len() != elements.len() {
                    return Err(format!("expected a list of length {}, not {}", elements.len(), items.len()).into());
                }
                let converted = elements.iter().zip(items).enumerate().map(|(at, (of, it))| of.convert_item(at, it));
                Value::sequence(Sequence::Tuple, converted)
            }
            Self::Object(fields) => {
                let entries = value.entries()?;
                Value::mapping(Mapping::Object, fields.iter().map(|(key, field)| field.take(key, entries)))
            }
        }
    }

    /// A list or a set whose elements are of this type.
    pub fn collect(&self, kind: Sequence, items: &[Value]) -> Outcome<Value> {
        let shared = self.settled_by(items)?;
        let element = shared.as_ref().unwrap_or(self);
        Value::sequence(kind, items.iter().enumerate().map(|(at, item)| element.convert_item(at, item)))
    }

    /// As the type of a collection's elements, `any` stands for one type that suits them all.
    fn settled_by<'a>(&self, elements: impl IntoIterator<Item = &'a Value>) -> Outcome<Option<Self>> {
        matches!(self, Self::Any).then(|| Self::shared_by(elements)).transpose()
    }

    fn convert_item(&self, at: usize, item: &Value) -> Outcome<Value> {
        self.convert(item).map_err(|problem| problem.within(format_args!("element {at}")))
    }

    fn convert_entry(&self, key: &Rc<str>, value: &Value) -> Outcome<(Rc<str>, Value)> {
        Ok((key.clone(), self.convert(value).map_err(|problem| problem.within(quoted(key)))?))
    }
}

impl Field {
    fn take(&self, key: &Rc<str>, entries: &Entries) -> Outcome<(Rc<str>, Value)> {
        match (entries.get(key), &self.default) {
            (None | Some(Value::Null), Some(default)) => self.of.convert_entry(key, default),
            (Some(value), _) => self.of.convert_entry(key, value),
            (None, None) => Err(format!("{} is missing", quoted(key)).into()),
        }
    }
}
