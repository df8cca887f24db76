//! An object at rest: its stored JSON, and the few values that selectors test.
//!
//! The stored JSON lacks the `resourceVersion`, which only the commit decides, and has a hash in place of its kind's
//! shared field. Both are spliced in on the way out, so serving an object is copying bytes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use drover_schemas::selector::{NAME_FIELD, NAMESPACE_FIELD};
use drover_schemas::template::Reads;
use drover_schemas::{Group, Kind};
use ring::digest::{SHA256, digest};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::store::Version;

/// The value of a shared field, held once for all the objects that have it.
#[derive(Debug)]
pub(crate) struct Shared {
    pub hash: String,
    pub json: Bytes,
    /// Of a group's spec. Finding them parses its templates, and a node asks about each source.
    pub reads: OnceLock<Option<Reads>>,
}

impl Shared {
    pub fn new(json: Bytes) -> Self {
        Self { hash: hex::encode(&digest(&SHA256, &json).as_ref()[..16]), json, reads: OnceLock::new() }
    }
}

/// The JSON to store for an admitted object, and the shared value that was cut out of it.
pub(crate) struct Encoded {
    pub json: Vec<u8>,
    pub shared: Option<Arc<Shared>>,
}

impl Encoded {
    pub fn size(&self) -> usize {
        self.json.len() + self.shared.as_ref().map_or(0, |shared| shared.json.len())
    }
}

#[derive(Debug)]
pub(crate) struct Object {
    pub kind: &'static Kind,
    /// `NAMESPACE/NAME`, with an empty namespace for a cluster-wide kind.
    pub id: Arc<str>,
    pub version: Version,
    /// In the order of their keys.
    labels: Box<[(Box<str>, Box<str>)]>,
    /// The values of `kind.selectable`.
    fields: Box<[Box<str>]>,
    json: Bytes,
    /// Just inside the opening brace of `metadata`.
    version_at: usize,
    /// These two are empty where the object has none.
    uid: Range<usize>,
    status: Range<usize>,
    shared: Option<(Range<usize>, Arc<Shared>)>,
}

pub(crate) fn object_id(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}")
}

pub(crate) fn encode(kind: &Kind, mut object: Value) -> Encoded {
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.shift_remove("resourceVersion");
    }
    let field = kind.shared_field.and_then(|path| path.split('.').try_fold(&mut object, Value::get_mut));
    let shared = field.map(|field| {
        let shared = Shared::new(serde_json::to_vec(field).unwrap_or_default().into());
        *field = Value::String(shared.hash.clone());
        Arc::new(shared)
    });
    Encoded { json: serde_json::to_vec(&object).unwrap_or_default(), shared }
}

/// The fields of a JSON object, each as its text.
struct Fields<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Fields<'a> {
    fn of(json: &'a str) -> Option<Self> {
        serde_json::Deserializer::from_str(json).deserialize_map(Self(Vec::with_capacity(8))).ok()
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, json)| *json)
    }

    fn at(&self, path: &str) -> Option<&'a str> {
        let mut names = path.split('.');
        let first = self.get(names.next()?)?;
        names.try_fold(first, |json, name| Self::of(json)?.get(name))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut input: A) -> Result<Self, A::Error> {
        while let Some((name, json)) = input.next_entry::<&str, &RawValue>()? {
            self.0.push((name, json.get()));
        }
        Ok(self)
    }
}

impl Object {
    /// `None` if `json` is not what [`encode`] makes, or its shared value is unknown.
    pub fn decode(
        kind: &'static Kind,
        id: Arc<str>,
        version: Version,
        json: Bytes,
        find_shared: impl FnOnce(&str) -> Option<Arc<Shared>>,
    ) -> Option<Self> {
        #[derive(Deserialize)]
        struct Metadata<'a> {
            #[serde(default)]
            labels: BTreeMap<Box<str>, Box<str>>,
            #[serde(borrow)]
            uid: Option<&'a RawValue>,
        }
        let top = Fields::of(str::from_utf8(&json).ok()?)?;
        let offset = |part: &str| part.as_ptr().addr() - json.as_ptr().addr();
        let place = |part: &str| offset(part)..offset(part) + part.len();
        let metadata = top.get("metadata")?;
        let version_at = offset(metadata.strip_prefix('{')?);
        let Metadata { labels, uid } = serde_json::from_str(metadata).ok()?;
        let (labels, uid) = (labels.into_iter().collect(), uid.map_or(0..0, |uid| place(uid.get().trim_matches('"'))));
        let status = top.get("status").map_or(0..0, place);
        let text = |path: &str| top.at(path).and_then(|raw| serde_json::from_str::<Cow<str>>(raw).ok());
        let fields = kind.selectable.iter().map(|path| text(path).unwrap_or_default().into()).collect();
        let shared = match kind.shared_field {
            Some(path) => {
                let hash = top.at(path).filter(|hash| offset(hash) > version_at)?;
                Some((place(hash), find_shared(hash.trim_matches('"'))?))
            }
            None => None,
        };
        Some(Self { kind, id, version, labels, fields, json, version_at, uid, status, shared })
    }

    pub fn namespace(&self) -> &str {
        self.id.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.id.split_once('/').map_or("", |(_, name)| name)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.binary_search_by(|(name, _)| (**name).cmp(key)).ok().map(|at| &*self.labels[at].1)
    }

    pub fn field(&self, path: &str) -> Option<&str> {
        match path {
            NAME_FIELD => Some(self.name()),
            NAMESPACE_FIELD => Some(self.namespace()),
            _ => self.kind.selectable.iter().position(|known| *known == path).map(|index| &*self.fields[index]),
        }
    }

    pub fn uid(&self) -> Option<&str> {
        self.text(&self.uid)
    }

    /// As JSON.
    pub fn status(&self) -> Option<&str> {
        self.text(&self.status)
    }

    fn text(&self, place: &Range<usize>) -> Option<&str> {
        str::from_utf8(&self.json[place.clone()]).ok().filter(|text| !text.is_empty())
    }

    /// For one that has a status.
    pub fn with_status(&self, status: &[u8]) -> Encoded {
        let json = [&self.json[..self.status.start], status, &self.json[self.status.end..]].concat();
        Encoded { json, shared: self.shared.as_ref().map(|(_, shared)| shared.clone()) }
    }

    /// The JSON as the store has it, unsealed.
    pub fn stored(&self) -> Bytes {
        self.json.clone()
    }

    pub fn shared_hash(&self) -> Option<&str> {
        self.shared.as_ref().map(|(_, shared)| &*shared.hash)
    }

    /// The length of its JSON, with the shared value.
    pub fn size(&self) -> usize {
        self.json.len() + self.shared.as_ref().map_or(0, |(_, shared)| shared.json.len())
    }

    /// What an allocation's tasks read.
    pub fn reads(&self) -> Option<&Reads> {
        let (_, shared) = self.shared.as_ref()?;
        shared.reads.get_or_init(|| serde_json::from_slice::<Group>(&shared.json).ok().map(|it| it.reads())).as_ref()
    }

    /// Roughly the memory that it holds on its own.
    pub fn weight(&self) -> usize {
        self.json.len() + 400 + self.labels.iter().map(|(key, value)| key.len() + value.len() + 48).sum::<usize>()
    }

    /// Appends the object as clients see it. `version` differs from its own in the event of its deletion.
    pub fn write_json(&self, version: Version, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.json[..self.version_at]);
        let _ = write!(out, "\"resourceVersion\":\"{version}\",");
        match &self.shared {
            Some((hash, shared)) => {
                out.extend_from_slice(&self.json[self.version_at..hash.start]);
                out.extend_from_slice(&shared.json);
                out.extend_from_slice(&self.json[hash.end..]);
            }
            None => out.extend_from_slice(&self.json[self.version_at..]),
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        let mut json = Vec::with_capacity(self.json.len() * 2);
        self.write_json(self.version, &mut json);
        json
    }

    pub fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        serde_json::from_slice(&self.to_json())
    }
}
