//! A manifest in the making. Each value knows the place in the job file that it comes from.

use drover_schemas::{Cpu, Duration, FieldPath, Memory, Step};
use indexmap::IndexMap;
use serde_json::Value;

use crate::Place;

/// A value with its place.
#[derive(Clone, Debug)]
pub struct At<T> {
    pub value: T,
    pub place: Place,
}

impl<T> At<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> At<U> {
        At { value: change(self.value), place: self.place }
    }

    pub fn with<U>(&self, value: U) -> At<U> {
        At { value, place: self.place.clone() }
    }
}

/// For a setting that is left out where it only restates a default.
pub trait Unless<T> {
    fn unless<U>(self, usual: U) -> Self
    where
        T: PartialEq<U>;

    fn or_default_to(self, usual: T, place: &Place) -> At<T>;
}

impl<T> Unless<T> for Option<At<T>> {
    fn unless<U>(self, usual: U) -> Self
    where
        T: PartialEq<U>,
    {
        self.filter(|it| it.value != usual)
    }

    fn or_default_to(self, usual: T, place: &Place) -> At<T> {
        self.unwrap_or_else(|| At { value: usual, place: place.clone() })
    }
}

pub type Draft = At<Content>;

#[derive(Clone, Debug)]
pub enum Content {
    Scalar(Value),
    List(Vec<Draft>),
    Map(IndexMap<String, Draft>),
}

/// What can be the value of a field. `None`, and a list or a map that is empty, leave the field out.
pub trait Part {
    fn into_draft(self, parent: &Place) -> Option<Draft>;
}

impl Draft {
    pub fn new(place: &Place) -> Self {
        Self { value: Content::Map(IndexMap::new()), place: place.clone() }
    }

    /// A field that is set again keeps its position.
    pub fn set(&mut self, name: &str, part: impl Part) {
        let (Some(draft), Content::Map(fields)) = (part.into_draft(&self.place), &mut self.value) else { return };
        fields.insert(name.into(), draft);
    }

    #[must_use]
    pub fn and(mut self, name: &str, part: impl Part) -> Self {
        self.set(name, part);
        self
    }

    pub fn extend(&mut self, other: Self) {
        if let Content::Map(fields) = other.value {
            fields.into_iter().for_each(|(name, draft)| self.set(&name, draft));
        }
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        let Content::Map(fields) = &self.value else { return None };
        fields.get(name)
    }

    /// Only a plain value of a field, so that no position in a list changes.
    pub fn remove(&mut self, path: &[Step]) {
        match (&mut self.value, path) {
            (Content::Map(fields), [Step::Field(name)]) => {
                fields.retain(|known, it| known != name || !matches!(it.value, Content::Scalar(_)))
            }
            (Content::Map(fields), [Step::Field(name), rest @ ..]) => {
                fields.get_mut(name).into_iter().for_each(|it| it.remove(rest))
            }
            (Content::List(items), [Step::Item(index), rest @ ..]) => {
                items.get_mut(*index).into_iter().for_each(|it| it.remove(rest))
            }
            _ => {}
        }
    }

    /// That of the field, or of its nearest ancestor that is there.
    pub fn place_of(&self, path: &FieldPath) -> &Place {
        let mut found = self;
        for step in path.steps() {
            let inner = match (step, &found.value) {
                (Step::Field(name), _) => found.get(name),
                (Step::Item(index), Content::List(items)) => items.get(*index),
                _ => None,
            };
            let Some(inner) = inner else { break };
            found = inner;
        }
        &found.place
    }

    pub fn to_json(&self) -> Value {
        match &self.value {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_json).collect(),
            Content::Map(fields) => fields.iter().map(|(name, it)| (name.clone(), it.to_json())).collect(),
        }
    }
}

/// A list or a map that says something even when it is empty.
pub struct Always(pub Draft);

impl Part for Always {
    fn into_draft(self, _: &Place) -> Option<Draft> {
        Some(self.0)
    }
}

impl Part for Content {
    fn into_draft(self, parent: &Place) -> Option<Draft> {
        let is_empty = match &self {
            Self::Scalar(_) => false,
            Self::List(items) => items.is_empty(),
            Self::Map(fields) => fields.is_empty(),
        };
        (!is_empty).then(|| At { value: self, place: parent.clone() })
    }
}

impl<T: Part> Part for At<T> {
    fn into_draft(self, _: &Place) -> Option<Draft> {
        self.value.into_draft(&self.place)
    }
}

impl<T: Part> Part for Option<T> {
    fn into_draft(self, parent: &Place) -> Option<Draft> {
        self?.into_draft(parent)
    }
}

impl<T: Part> Part for Vec<T> {
    fn into_draft(self, parent: &Place) -> Option<Draft> {
        Content::List(self.into_iter().filter_map(|item| item.into_draft(parent)).collect()).into_draft(parent)
    }
}

/// Entries that the user names, in the file's order.
#[derive(Clone, Debug, Default)]
pub struct Table(pub IndexMap<String, At<String>>);

impl Part for Table {
    fn into_draft(self, parent: &Place) -> Option<Draft> {
        let fields = self.0.into_iter().filter_map(|(name, entry)| Some((name, entry.into_draft(parent)?)));
        Content::Map(fields.collect()).into_draft(parent)
    }
}

macro_rules! scalars {
    ($convert:expr => $($kind:ty),+) => {
        $(impl Part for $kind {
            fn into_draft(self, parent: &Place) -> Option<Draft> {
                Content::Scalar($convert(self)).into_draft(parent)
            }
        })+
    };
}

scalars!(Value::from => String, &str, bool, i64);
scalars!(|it: Self| Value::from(it.to_string()) => Duration, Memory);
scalars!(|it: Self| if it.0.is_multiple_of(1000) { Value::from(it.0 / 1000) } else { it.to_string().into() } => Cpu);
