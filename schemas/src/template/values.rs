//! What Go's values can do and the engine's cannot: methods, the zero value of a map, and text that is not UTF-8.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use gotmpl::Value;

use super::{Dialect, Halt, Run, UNSUITABLE};

type Entries = BTreeMap<Arc<str>, Value>;

/// A byte that is not UTF-8 is carried as this code point plus its value, at the end of the last private plane.
const FIRST_BYTE: u32 = 0x10_ff00;

/// What a key that is missing gives, by the address of its map. Go takes that from the map's type. The weak reference
/// keeps the address from being used again.
#[derive(Default)]
pub(super) struct Zeros(HashMap<usize, (Weak<Entries>, Value)>);

impl Zeros {
    fn of(&self, entries: &Arc<Entries>) -> Value {
        self.0.get(&Arc::as_ptr(entries).addr()).map_or(Value::Nil, |(_, zero)| zero.clone())
    }
}

/// An item of a Nomad variable is a struct, so an empty one prints as nothing and yet is true. Of the engine's values,
/// only a function is always true.
pub(super) fn empty_item() -> Value {
    Value::Function(Arc::new(|_| Ok("".into())))
}

/// With text in place of an [`empty_item`].
pub(super) fn plain(value: &Value) -> Value {
    if value.is_function() { "".into() } else { value.clone() }
}

pub(super) fn record<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Value::from_entries(fields.map(|(name, value)| (name.to_owned(), value)))
}

pub(super) fn texts<T: AsRef<str>>(all: impl IntoIterator<Item = T>) -> Value {
    Vec::from_iter(all.into_iter().map(|text| Value::from(text.as_ref()))).into()
}

pub(super) fn table(entries: &BTreeMap<String, String>, value_of: impl Fn(&str) -> Value) -> Value {
    Entries::from_iter(entries.iter().map(|(key, value)| (key.as_str().into(), value_of(value)))).into()
}

impl Run {
    pub(super) fn with_zero(&mut self, map: Value, zero: Value) -> Value {
        if let (Value::Map(entries), Dialect::Nomad) = (&map, self.dialect) {
            self.zeros.0.insert(Arc::as_ptr(entries).addr(), (Arc::downgrade(entries), zero));
        }
        map
    }

    /// A key comes before the method of a Nomad variable that has the same name.
    pub(super) fn field(&mut self, owner: &Value, name: &str, is_last: bool) -> Result<Value, Halt> {
        let Value::Map(entries) = owner else {
            return match owner {
                Value::Nil => Ok(Value::Nil),
                Value::String(_) | Value::Function(_) if name == "Value" => Ok(plain(owner)),
                _ => Err(Halt::Failed(format!("a {} has no field {name:.100}", plain(owner).type_name()))),
            };
        };
        let pairs = entries.iter().map(|(key, value)| (key.clone(), plain(value)));
        let is_method = self.dialect != Dialect::Initial || (is_last && name != "ItemsMap");
        let result: Value = match name {
            _ if let Some(value) = entries.get(name) => return Ok(value.clone()),
            "Keys" if is_method => texts(entries.keys()),
            "Values" if is_method => Vec::from_iter(pairs.map(|(_, value)| value)).into(),
            "Tuples" if is_method => {
                Vec::from_iter(pairs.map(|(key, value)| record([("K", key.into()), ("V", value)]))).into()
            }
            "ItemsMap" if is_method => Entries::from_iter(pairs).into(),
            _ if self.is_strict => {
                return Ok(
                    self.miss(format!("there is no key {name:?}; if it is optional, set errorOnMissingKey: false"))
                );
            }
            _ => return Ok(self.zeros.of(entries)),
        };
        self.budget.spend(std::slice::from_ref(&result)).map(|()| result).map_err(Halt::Failed)
    }

    pub(super) fn index(&self, owner: &Value, key: &Value) -> Result<Value, Halt> {
        match (owner, plain(key)) {
            (Value::Map(entries), Value::String(key)) if !entries.contains_key(&key) => Ok(self.zeros.of(entries)),
            (Value::List(_), Value::Float(position)) => self.index(owner, &Value::Int(position as i64)),
            (_, key) => owner.index(&key).map_err(|_| Halt::Failed("index: there is no such element".into())),
        }
    }

    pub(super) fn length(&mut self, value: &Value) -> Result<Value, Halt> {
        let length = match plain(value) {
            Value::String(text) if self.has_bytes => {
                self.budget.charge(text.len()).map_err(Halt::Failed)?;
                Some(bytes_of(&text, true).len())
            }
            other => other.len(),
        };
        length
            .and_then(|it| it.try_into().ok())
            .map(Value::Int)
            .ok_or_else(|| Halt::Failed(format!("len: {UNSUITABLE}")))
    }

    /// Bytes as text, from which [`bytes_of`] gets them back.
    pub(super) fn carry(&mut self, bytes: Vec<u8>) -> String {
        String::from_utf8(bytes).unwrap_or_else(|error| {
            self.has_bytes = true;
            let carried = |byte: &u8| char::from_u32(FIRST_BYTE + u32::from(*byte)).filter(|_| !byte.is_ascii());
            error.as_bytes().iter().map(|byte| carried(byte).unwrap_or(char::from(*byte))).collect()
        })
    }
}

/// What a result stands for. `has_bytes` is that of its rendering.
pub fn bytes_of(text: &str, has_bytes: bool) -> Cow<'_, [u8]> {
    if !has_bytes {
        return text.as_bytes().into();
    }
    let mut bytes = Vec::with_capacity(text.len());
    for letter in text.chars() {
        match u32::from(letter).checked_sub(FIRST_BYTE).and_then(|it| u8::try_from(it).ok()) {
            Some(byte) if !byte.is_ascii() => bytes.push(byte),
            _ => bytes.extend(letter.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes.into()
}
