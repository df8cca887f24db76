//! Objects of any kind: how the command line names them, and how they are fetched and watched.

use anyhow::Result;
use drover_client::{Client, Error};
use drover_schemas::selector::{NAME_FIELD, Selector};
use drover_schemas::{Allocation, Job, KINDS, Kind, names, nearest};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use kube::Api;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::watcher::{Config, Event};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Usage;
use crate::args::Selection;
use crate::prefix::{self, Intent};

/// Some objects of one kind.
#[derive(Clone)]
pub(crate) struct Scope {
    pub kind: &'static Kind,
    /// `None` is every namespace.
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub labels: String,
    pub fields: String,
}

impl Scope {
    pub fn all(kind: &'static Kind, namespace: Option<&str>) -> Self {
        let namespace = namespace.filter(|_| kind.namespaced).map(String::from);
        Self { kind, namespace, name: None, labels: String::new(), fields: String::new() }
    }

    pub fn one(kind: &'static Kind, namespace: &str, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..Self::all(kind, Some(namespace)) }
    }

    /// The one that is this object.
    pub fn of(kind: &'static Kind, object: &Value) -> Self {
        let field = |name: &str| object["metadata"][name].as_str().unwrap_or_default();
        Self::one(kind, field("namespace"), field("name"))
    }

    /// The objects of `kind` that belong to the job that this scope names.
    pub fn children(&self, kind: &'static Kind) -> Self {
        let labels = format!("{}={}", names::JOB_LABEL, self.name.as_deref().unwrap_or_default());
        Self { labels, ..Self::all(kind, self.namespace.as_deref()) }
    }

    /// `JOB`, `job/NAME` or `alloc/NAME`.
    pub fn job_or_allocation(word: &str, client: &Client) -> Result<Self> {
        let (kind, name) = word.split_once('/').unwrap_or(("job", word));
        let kind = Some(kind_of(kind)?).filter(|kind| [Kind::of::<Job>(), Kind::of::<Allocation>()].contains(kind));
        let kind = kind.ok_or_else(|| Usage(format!("{word:?} is neither a job nor alloc/NAME")))?;
        Ok(Self::one(kind, client.namespace(), &checked_name(name)?))
    }

    /// `JOB` or `job/NAME`.
    pub fn job(word: &str, client: &Client) -> Result<Self> {
        let scope = Self::job_or_allocation(word, client)?;
        if scope.kind == Kind::of::<Job>() { Ok(scope) } else { Err(Usage(format!("{word:?} is not a job")).into()) }
    }

    /// With the whole name, if only its start was typed. For a command that only reads.
    pub async fn resolve(self, client: &Client) -> Result<Scope> {
        prefix::resolve(self, client, Intent::Read).await
    }

    /// The same for a command that changes the object: a person is asked, and a script is refused.
    pub async fn resolve_to_change(self, client: &Client) -> Result<Scope> {
        prefix::resolve(self, client, Intent::Change).await
    }

    /// `job/web`.
    pub fn title(&self) -> String {
        format!("{}/{}", self.kind.singular(), self.name.as_deref().unwrap_or_default())
    }

    pub fn collection_path(&self) -> String {
        self.kind.collection_path(self.namespace.as_deref())
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.collection_path(), self.name.as_deref().unwrap_or_default())
    }

    /// An object that is named and does not exist is an error.
    pub async fn fetch<T: DeserializeOwned>(&self, client: &Client) -> Result<Vec<T>, Error> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Vec<T>,
        }
        if self.name.is_some() {
            return Ok(vec![client.get(&self.path()).await?]);
        }
        let query = serde_urlencoded::to_string([("labelSelector", &self.labels), ("fieldSelector", &self.fields)]);
        let list: List<T> = client.get(&format!("{}?{}", self.collection_path(), query.unwrap_or_default())).await?;
        Ok(list.items)
    }

    /// Fails if the watch cannot begin. After that it says when the server is away, and carries on.
    pub fn watch(&self, client: &Client) -> BoxStream<'static, Result<Event<DynamicObject>, Error>> {
        let Kind { api_version, name, plural, .. } = *self.kind;
        let (group, version) = (self.kind.group().into(), "v1".into());
        let resource =
            ApiResource { group, version, api_version: api_version.into(), kind: name.into(), plural: plural.into() };
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced_with(client.kube(), namespace, &resource),
            None => Api::all_with(client.kube(), &resource),
        };
        let fields = self.name.as_ref().map_or_else(|| self.fields.clone(), |name| format!("{NAME_FIELD}={name}"));
        patient(drover_client::watch(api, Config::default().labels(&self.labels).fields(&fields))).boxed()
    }
}

fn patient<T>(events: impl Stream<Item = Result<T, Error>>) -> impl Stream<Item = Result<T, Error>> {
    let (mut has_begun, mut has_said) = (false, false);
    events.filter_map(move |event| {
        let passed = match event {
            Err(error) if has_begun && !matches!(error.code(), Some(401 | 403)) => {
                if matches!(error, Error::Unreachable(_)) && !std::mem::replace(&mut has_said, true) {
                    note!("{error} (still trying)");
                }
                None
            }
            event => {
                (has_begun, has_said) = (true, false);
                Some(event)
            }
        };
        std::future::ready(passed)
    })
}

pub(crate) fn typed<T: DeserializeOwned>(object: &DynamicObject) -> Result<T> {
    Ok(serde_json::from_value(serde_json::to_value(object)?)?)
}

/// A name goes into a path, so it must be one that an object can have, or the start of one.
pub(crate) fn checked_name(name: &str) -> Result<String, Usage> {
    prefix::of(names::long_name)(name).map_err(Usage)
}

/// `Kind::typed_as` suggests only plurals, from which `aloc` is far.
fn kind_of(word: &str) -> Result<&'static Kind, Usage> {
    Kind::typed_as(word).map_err(|unknown| {
        let singulars: Vec<String> = KINDS.iter().map(Kind::singular).collect();
        let others = singulars.iter().map(String::as_str).chain(KINDS.iter().flat_map(|it| it.short_names).copied());
        let is_answered = nearest(word, KINDS.iter().map(|kind| kind.plural)).is_some();
        let meant = nearest(word, others).filter(|_| !is_answered);
        Usage(meant.map_or(unknown, |meant| format!("unknown kind {word:?}; did you mean {meant:?}?")))
    })
}

impl Selection {
    /// `namespace` is the default one.
    pub fn scopes(&self, namespace: &str) -> Result<Vec<Scope>, Usage> {
        let Some((first, rest)) = self.words.split_first() else {
            return Err(Usage("name a kind, such as jobs, allocs or nodes".into()));
        };
        let pairs: Vec<(&str, Option<&str>)> = if first.contains('/') {
            let pairs = self.words.iter().map(|word| word.split_once('/').map(|(kind, name)| (kind, Some(name))));
            pairs.collect::<Option<_>>().ok_or_else(|| Usage("after one KIND/NAME, each must be KIND/NAME".into()))?
        } else if rest.is_empty() {
            (if first == "all" { "jobs,deployments,allocations" } else { first })
                .split(',')
                .map(|kind| (kind, None))
                .collect()
        } else {
            rest.iter().map(|name| (&**first, Some(&**name))).collect()
        };
        let (labels, fields) =
            (self.selector.clone().unwrap_or_default(), self.field_selector.clone().unwrap_or_default());
        let scope = |(kind, name): (&str, Option<&str>)| {
            let kind = kind_of(kind)?;
            Selector::labels(&labels).and(Selector::fields(&fields, kind)).map_err(Usage)?;
            match name {
                Some(_) if self.all_namespaces || self.has_selector() => {
                    Err(Usage("give either names, or selectors and -A".into()))
                }
                Some(name) => Ok(Scope::one(kind, namespace, &checked_name(name)?)),
                None => {
                    let everything = Scope::all(kind, (!self.all_namespaces).then_some(namespace));
                    Ok(Scope { labels: labels.clone(), fields: fields.clone(), ..everything })
                }
            }
        };
        pairs.into_iter().map(scope).collect()
    }

    pub fn has_selector(&self) -> bool {
        [&self.selector, &self.field_selector].into_iter().flatten().any(|text| !text.trim().is_empty())
    }
}
