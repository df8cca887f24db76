//! Reads JSON without duplicate keys, of which `Value` would silently keep the last, into no more memory than it needs.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::{Map, Value};

pub(crate) struct Unambiguous(pub Value);

impl<'de> Deserialize<'de> for Unambiguous {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(UnambiguousVisitor).map(Self)
    }
}

struct UnambiguousVisitor;

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for UnambiguousVisitor {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        // Room for one, since room for four in each of many short lists or objects would be most of a body's cost.
        let mut items = Vec::with_capacity(1);
        while let Some(Unambiguous(item)) = input.next_element()? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let mut entries: Vec<(String, Unambiguous)> = Vec::new();
        while let Some(entry) = input.next_entry()? {
            entries.push(entry);
        }
        // At its final size, since a table that grows reads its entries in random order, which is slow beyond the cache.
        let mut fields = Map::with_capacity(entries.len());
        for (key, Unambiguous(value)) in entries {
            match fields.entry(key) {
                Entry::Vacant(place) => place.insert(value),
                Entry::Occupied(taken) => return Err(de::Error::custom(format!("duplicate key {:?}", taken.key()))),
            };
        }
        Ok(Value::Object(fields))
    }
}
