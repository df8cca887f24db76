//! Carries a write out: decide from the cache, compare and swap, and decide again if another server got there first.

use std::sync::Arc;

use drover_client::WeakMap;
use drover_schemas::names::SYSTEM_NAMESPACE;
use drover_schemas::protocol::TERM_LEASE;
use drover_schemas::{Kind, Lease, Namespace, Time};
use http::StatusCode;
use serde_json::{Value, json};

use crate::cache::{Encoded, Object, encode};
use crate::error::ApiError;
use crate::mutation::{Action, Decision, Intent, Part};
use crate::storage::{Fence, Storage, object_key};
use crate::store::Version;
use crate::unambiguous::Unambiguous;
use crate::{earlier, offload};

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// The version that the controllers' term must still have.
    pub term: Option<Version>,
    pub dry_run: bool,
}

pub(crate) struct Written {
    pub object: Value,
    /// `None` if nothing changed.
    pub version: Option<Version>,
    pub is_new: bool,
}

/// May refuse a write, given the object before it and what that would become.
pub(crate) type Vet<'a> = &'a (dyn Fn(Option<&Object>, &Value) -> Result<(), ApiError> + Sync);

pub(crate) struct Writer {
    pub storage: Arc<Storage>,
    /// Writers of one object queue here, so that each wins in turn instead of racing the others.
    turns: WeakMap<tokio::sync::Mutex<()>>,
}

impl Writer {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self { storage, turns: WeakMap::default() }
    }

    /// One of the server's own writes.
    pub async fn write(&self, intent: &Intent) -> Result<Written, ApiError> {
        self.write_vetted(intent, Options::default(), &|_, _| Ok(())).await
    }

    /// Replaces the object, or creates it.
    pub async fn put(&self, kind: &'static Kind, namespace: &str, name: &str, object: Value) -> Result<(), ApiError> {
        let intent = |action| Intent::new(kind, namespace, name, action);
        match self.write(&intent(Action::Replace(Part::Main, object.clone()))).await {
            Err(error) if error.code == StatusCode::NOT_FOUND => self.ensure(&intent(Action::Create(object))).await,
            other => other.map(drop),
        }
    }

    /// A create that someone else may have made first.
    pub async fn ensure(&self, create: &Intent) -> Result<(), ApiError> {
        match self.write(create).await {
            Err(error) if error.code != StatusCode::CONFLICT => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn write_vetted(&self, intent: &Intent, options: Options, vet: Vet<'_>) -> Result<Written, ApiError> {
        let key = object_key(intent.kind, &intent.namespace, &intent.name);
        let turn = self.turns.of(&key);
        let attempts = async {
            let _turn = turn.lock().await;
            // The swap proves that the cache was fresh. An answer without a swap needs the cache to catch up first.
            let mut fresh = false;
            loop {
                let seen = self.storage.cache.version();
                match self.attempt(intent, &key, options, vet).await {
                    Ok(Some(written)) if fresh || written.version.is_some() => return Ok(written),
                    Err(error) if fresh || error.code.is_server_error() => return Err(error),
                    outcome => {
                        self.storage.catch_up().await?;
                        // Deciding again can take long, and from the same cache it would come to the same.
                        if let Some(outcome) = outcome.transpose().filter(|_| self.storage.cache.version() == seen) {
                            return outcome;
                        }
                    }
                }
                fresh = true;
            }
        };
        self.storage.in_time(attempts).await
    }

    /// Tries once to store what `decide` makes of an object. `None` if nothing was written, for whatever cause.
    pub async fn write_encoded(
        &self,
        (kind, namespace, name): (&'static Kind, &str, &str),
        term: Option<Version>,
        decide: impl FnOnce(Option<&Object>) -> Option<Encoded>,
    ) -> Result<Option<Version>, ApiError> {
        let key = object_key(kind, namespace, name);
        let turn = self.turns.of(&key);
        let attempt = async {
            let _turn = turn.lock().await;
            let before = self.storage.cache.get(kind, namespace, name);
            let has_home = before.is_some() || self.check_namespace(namespace).is_ok();
            match (self.fence(term), decide(before.as_deref()).filter(|_| has_home)) {
                (Ok(fence), after @ Some(_)) => self.storage.swap(key, before.as_deref(), after, fence).await,
                _ => Ok(None),
            }
        };
        self.storage.in_time(attempt).await
    }

    /// `None` if the store has moved on from the cache.
    async fn attempt(
        &self,
        intent: &Intent,
        key: &str,
        options: Options,
        vet: Vet<'_>,
    ) -> Result<Option<Written>, ApiError> {
        let fence = self.fence(options.term)?;
        let before = self.storage.cache.get(intent.kind, &intent.namespace, &intent.name);
        let is_new = before.is_none();
        let decide = || {
            let stored = before.as_ref().map(|object| object.parse()).transpose().map_err(ApiError::internal)?;
            let stored = stored.map(|Unambiguous(value)| value);
            let decision = match earlier::restricts(intent.kind, &self.storage.cache) {
                true => earlier::without_new_fields(intent.decide(stored.clone(), Time::now())?, stored.as_ref()),
                false => intent.decide(stored, Time::now())?,
            };
            if let Decision::Put(after) = &decision {
                vet(before.as_deref(), after)?;
            }
            if intent.kind.namespaced && is_new {
                self.check_namespace(&intent.namespace)?;
            }
            Ok::<_, ApiError>(match decision {
                Decision::Put(object) if !options.dry_run => (object.clone(), Some(Some(encode(intent.kind, object)))),
                Decision::Remove(object) if !options.dry_run => (object, Some(None)),
                Decision::Keep(object) | Decision::Put(object) | Decision::Remove(object) => (object, None),
            })
        };
        let is_long = intent.action.is_costly() || before.as_ref().is_some_and(|it| it.size() > offload::SMALL_BYTES);
        let (mut object, swap) = offload::run(is_long, decide).await?;
        let Some(after) = swap else { return Ok(Some(Written { object, version: None, is_new })) };
        let version = self.storage.swap(key.to_owned(), before.as_deref(), after, fence).await?;
        Ok(version.map(|version| {
            object["metadata"]["resourceVersion"] = json!(version.to_string());
            Written { object, version: Some(version), is_new }
        }))
    }

    fn fence(&self, term: Option<Version>) -> Result<Fence, ApiError> {
        let Some(term) = term else { return Ok(None) };
        let leases = Kind::of::<Lease>();
        let current = self.storage.cache.get(leases, SYSTEM_NAMESPACE, TERM_LEASE).map(|lease| lease.version);
        let fence = (object_key(leases, SYSTEM_NAMESPACE, TERM_LEASE), term);
        if current == Some(term) { Ok(Some(fence)) } else { Err(ApiError::deposed()) }
    }

    // An object that slips in while its namespace goes is removed by the controllers' collector.
    pub fn check_namespace(&self, name: &str) -> Result<(), ApiError> {
        let kind = Kind::of::<Namespace>();
        let namespace = self.storage.cache.get(kind, "", name).ok_or_else(|| ApiError::not_found(kind, name))?;
        match namespace.field("status.phase") {
            Some("Terminating") => Err(ApiError::forbidden(format!("namespace {name:?} is being deleted"))),
            _ => Ok(()),
        }
    }
}
