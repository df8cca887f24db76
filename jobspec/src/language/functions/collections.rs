//! Functions of lists, sets and maps.

use std::collections::BTreeSet;

use super::{Arguments, Function, MANY, function, texts};
use crate::language::limits::Outcome;
use crate::language::types::Type;
use crate::language::value::{Mapping, Sequence, Value};

pub const FUNCTIONS: &[Function] = &[
    function("chunklist", 2..=2, chunks),
    function("coalesce", 1..=MANY, coalesce),
    function("coalescelist", 1..=MANY, first_with_items),
    function("compact", 1..=1, compact),
    function("concat", 1..=MANY, concat),
    function("contains", 2..=2, contains),
    function("distinct", 1..=1, distinct),
    function("element", 2..=2, element),
    function("flatten", 1..=1, flatten),
    function("index", 2..=2, strict_index),
    function("keys", 1..=1, |given| listed(given, given.entries(0)?.keys().cloned().map(Value::Text))),
    function("length", 1..=1, length),
    function("lookup", 3..=3, lookup),
    function("merge", 0..=MANY, merge),
    function("setintersection", 1..=MANY, |given| combine(given, |all, set| all.retain(|it| set.contains(it)))),
    function("setproduct", 2..=MANY, product),
    function("setunion", 1..=MANY, |given| combine(given, |all, set| all.extend(set))),
    function("slice", 3..=3, slice),
    function("sort", 1..=1, sort),
    function("values", 1..=1, |given| listed(given, given.entries(0)?.values().cloned())),
    function("zipmap", 2..=2, zip),
];

/// The elements, converted to one type.
fn uniform(list: &Value) -> Outcome<Vec<Value>> {
    Ok(Type::Any.collect(Sequence::List, list.items()?)?.items()?.to_vec())
}

fn is_list(value: &Value) -> bool {
    matches!(value, Value::Sequence(Sequence::List, _))
}

fn is_map(value: &Value) -> bool {
    matches!(value, Value::Mapping(Mapping::Map, _))
}

/// A list if the first argument's elements are of one type, and else a tuple.
fn listed(given: &Arguments, items: impl Iterator<Item = Value>) -> Outcome<Value> {
    if is_list(given.value(0)) || is_map(given.value(0)) { Value::list(items) } else { Value::tuple(items) }
}

fn chunks(given: &Arguments) -> Outcome<Value> {
    let (items, size) = (given.get(0, uniform)?, given.count(1)?);
    let chunks = items.chunks(if size == 0 { usize::MAX } else { size });
    Value::sequence(Sequence::List, chunks.map(|chunk| Value::list(chunk.iter().cloned())))
}

/// Unlike Terraform's, it does not pass over empty text.
fn coalesce(given: &Arguments) -> Outcome<Value> {
    let first = given.values.iter().find(|value| !value.is_null()).ok_or("every argument is null")?;
    Type::shared_by(given.values)?.convert(first)
}

fn first_with_items(given: &Arguments) -> Outcome<Value> {
    let found = given.from(0, Value::ordered_items)?.into_iter().position(|items| !items.is_empty());
    Ok(given.value(found.ok_or("every list is empty")?).clone())
}

fn compact(given: &Arguments) -> Outcome<Value> {
    let texts = given.get(0, |list| Type::Text.collect(Sequence::List, list.items()?))?;
    Value::list(texts.items()?.iter().filter(|item| matches!(item, Value::Text(text) if !text.is_empty())).cloned())
}

fn concat(given: &Arguments) -> Outcome<Value> {
    let joined = Value::tuple(given.from(0, Value::ordered_items)?.into_iter().flatten().cloned())?;
    if given.values.iter().all(is_list) {
        return Type::Any.collect(Sequence::List, joined.items()?).or(Ok(joined));
    }
    Ok(joined)
}

fn contains(given: &Arguments) -> Outcome<Value> {
    Ok(Value::Bool(given.items(0)?.contains(given.get(1, not_null)?)))
}

fn not_null(value: &Value) -> Outcome<&Value> {
    if value.is_null() { Err(value.is_not("a value")) } else { Ok(value) }
}

fn distinct(given: &Arguments) -> Outcome<Value> {
    let mut seen = BTreeSet::new();
    Value::list(given.get(0, uniform)?.into_iter().filter(|item| seen.insert(item.clone())))
}

/// The position wraps around, both ways.
fn element(given: &Arguments) -> Outcome<Value> {
    let items = given.get(0, Value::ordered_items)?;
    let position = given.whole(1)?.checked_rem_euclid(items.len() as i64);
    Ok(position.and_then(|position| items.get(position as usize)).ok_or("the list is empty")?.clone())
}

fn flatten(given: &Arguments) -> Outcome<Value> {
    fn gather(items: &[Value], flat: &mut Vec<Value>) {
        for item in items {
            match item {
                Value::Sequence(_, inner) => gather(&inner.content, flat),
                other => flat.push(other.clone()),
            }
        }
    }
    let mut flat = Vec::new();
    gather(given.items(0)?, &mut flat);
    Value::tuple(flat)
}

/// Despite Nomad's documentation this is `collection[key]`, and not a search.
fn strict_index(given: &Arguments) -> Outcome<Value> {
    match (given.value(0), given.value(1)) {
        (list @ Value::Sequence(..), key @ Value::Number(_)) => list.index(key),
        (map, key @ Value::Text(_)) if is_map(map) => map.index(key),
        _ => Err("expected a list and a position, or a map and a key".into()),
    }
}

fn length(given: &Arguments) -> Outcome<Value> {
    let length = match given.value(0) {
        Value::Sequence(_, items) => items.content.len(),
        Value::Mapping(Mapping::Map, entries) => entries.content.len(),
        Value::Mapping(..) => return Err("an object has no length; write `length(keys(...))`".into()),
        Value::Text(_) => return Err("for the length of text, use strlen()".into()),
        other => return Err(other.is_not("a list, a set or a map")),
    };
    Ok(Value::whole(length as i64))
}

fn lookup(given: &Arguments) -> Outcome<Value> {
    let (entries, default) = (given.entries(0)?, given.get(2, not_null)?);
    match (entries.get(&given.text(1)?), entries.values().next()) {
        (Some(found), _) => Ok(found.clone()),
        (None, Some(other @ (Value::Text(_) | Value::Number(_) | Value::Bool(_)))) if is_map(given.value(0)) => {
            given.get(2, |default| Type::shared_by([other])?.convert(default))
        }
        (None, _) => Ok(default.clone()),
    }
}

fn merge(given: &Arguments) -> Outcome<Value> {
    let mappings = given.from(0, |value| if value.is_null() { Ok(None) } else { value.entries().map(Some) })?;
    let present = || given.values.iter().filter(|value| !value.is_null());
    let keeps_its_type = |map: &Value, shared: &Type| shared.convert(map).is_ok_and(|converted| converted == *map);
    let is_one_type = present().next().is_some()
        && present().all(is_map)
        && Type::shared_by(present()).is_ok_and(|shared| present().all(|map| keeps_its_type(map, &shared)));
    let entries = mappings.into_iter().flatten().flatten().map(|(key, value)| Ok((key.clone(), value.clone())));
    Value::mapping(if is_one_type { Mapping::Map } else { Mapping::Object }, entries)
}

fn combine(given: &Arguments, with: fn(&mut BTreeSet<Value>, BTreeSet<Value>)) -> Outcome<Value> {
    let lists = given.from(0, Value::items)?;
    let shared = Type::shared_by(lists.iter().copied().flatten())?;
    let set = |list: &[Value]| list.iter().map(|item| shared.convert(item)).collect::<Outcome<BTreeSet<_>>>();
    let mut sets = lists.iter().copied().map(set);
    let mut all = sets.next().transpose()?.unwrap_or_default();
    for set in sets {
        with(&mut all, set?);
    }
    Value::sequence(Sequence::Set, all.into_iter().map(Ok))
}

fn product(given: &Arguments) -> Outcome<Value> {
    let lists = given.from(0, uniform)?;
    let has_set = given.values.iter().any(|value| matches!(value, Value::Sequence(Sequence::Set, _)));
    let combinations = lists.iter().map(Vec::len).fold(1, usize::saturating_mul);
    // A combination's number is read as digits, one for each list, with the last list's changing fastest.
    let combination = |mut number: usize| {
        let mut picked = Vec::new();
        for list in lists.iter().rev() {
            picked.extend(list.get(number % list.len()).cloned());
            number /= list.len();
        }
        Value::tuple(picked.into_iter().rev())
    };
    Value::sequence(if has_set { Sequence::Set } else { Sequence::List }, (0..combinations).map(combination))
}

fn slice(given: &Arguments) -> Outcome<Value> {
    let (items, start, end) = (given.get(0, Value::ordered_items)?, given.count(1)?, given.count(2)?);
    let part =
        items.get(start..end).ok_or_else(|| format!("a list of length {} has no part {start} to {end}", items.len()));
    listed(given, part?.iter().cloned())
}

/// Numbers too are sorted as text.
fn sort(given: &Arguments) -> Outcome<Value> {
    let mut texts = given.get(0, texts)?;
    texts.sort();
    Value::list(texts.into_iter().map(Value::Text))
}

fn zip(given: &Arguments) -> Outcome<Value> {
    let (keys, values) = (given.get(0, texts)?, given.get(1, Value::ordered_items)?);
    if keys.len() != values.len() {
        return Err(format!("there are {} keys for {} values", keys.len(), values.len()).into());
    }
    let kind = if is_list(given.value(1)) { Mapping::Map } else { Mapping::Object };
    Value::mapping(kind, keys.into_iter().zip(values.iter().cloned()).map(Ok))
}
