//! What templates and variables read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use crate::{ConfigMap, Kind, Secret, Service, ServiceSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SourceKind {
    ConfigMap,
    Secret,
    Service,
}

/// It has no namespace, since that is always the reader's own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source {
    pub kind: SourceKind,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Absent,
    /// The keys that hold text.
    Items(Arc<BTreeMap<String, String>>),
    Service(Arc<ServiceSpec>),
    /// The tags of each Service that has an instance, by its name. Or the names of all ConfigMaps.
    Directory(Arc<BTreeMap<String, BTreeSet<String>>>),
}

/// What has been fetched.
pub type Contents = BTreeMap<Source, Content>;

/// What can be known of a reader without running it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reads {
    pub named: BTreeSet<Source>,
    /// It computes the name of one of these.
    pub any_of: BTreeSet<SourceKind>,
}

impl SourceKind {
    pub fn kind(self) -> &'static Kind {
        match self {
            Self::ConfigMap => Kind::of::<ConfigMap>(),
            Self::Secret => Kind::of::<Secret>(),
            Self::Service => Kind::of::<Service>(),
        }
    }
}

impl Source {
    /// Stands for the list of a namespace's Services.
    pub const DIRECTORY: Self = Self { kind: SourceKind::Service, name: String::new() };
    /// Stands for the list of its ConfigMaps.
    pub const CONFIG_MAPS: Self = Self { kind: SourceKind::ConfigMap, name: String::new() };

    pub fn is_directory(&self) -> bool {
        self.name.is_empty()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_directory() {
            write!(out, "the {:?}s", self.kind)
        } else {
            write!(out, "the {:?} {:?}", self.kind, self.name)
        }
    }
}

impl Content {
    pub fn directory_of(objects: &BTreeMap<String, Self>) -> Self {
        let entry = |(name, content): (&String, &Self)| match content {
            Self::Service(it) if !it.sets.is_empty() => {
                Some((name.clone(), it.sets.iter().flat_map(|set| set.tags.clone()).collect()))
            }
            Self::Items(_) => Some((name.clone(), BTreeSet::new())),
            _ => None,
        };
        Self::Directory(Arc::new(objects.iter().filter_map(entry).collect()))
    }

    /// Or else what is missing.
    pub fn items(&self, source: &Source) -> Result<&BTreeMap<String, String>, String> {
        if let Self::Items(items) = self { Ok(items) } else { Err(format!("{source} does not exist")) }
    }

    pub fn item(&self, source: &Source, key: &str) -> Result<&str, String> {
        self.items(source)?.get(key).map(String::as_str).ok_or_else(|| format!("{source} has no key {key:?} with text"))
    }
}

impl Reads {
    pub fn add(&mut self, other: Self) {
        self.named.extend(other.named);
        self.any_of.extend(other.any_of);
    }

    pub fn has(&self, kind: SourceKind) -> bool {
        self.any_of.contains(&kind) || self.named.iter().any(|source| source.kind == kind)
    }

    pub fn covers(&self, source: &Source) -> bool {
        self.any_of.contains(&source.kind) || self.named.contains(source)
    }
}
