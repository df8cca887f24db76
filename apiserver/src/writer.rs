//! Carries a write out: decide from the cache, compare and swap, and decide again if another server got there first.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use drover_schemas::names::SYSTEM_NAMESPACE;
use drover_schemas::protocol::TERM_LEASE;
use drover_schemas::{Kind, Lease, Namespace, Time};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::mutation::{Decision, Intent};
use crate::storage::{Fence, Storage, object_key};
use crate::store::Version;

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

pub(crate) struct Writer {
    storage: Arc<Storage>,
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Writer {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self { storage, turns: Mutex::default() }
    }

    pub async fn write(&self, intent: &Intent, options: Options) -> Result<Written, ApiError> {
        let key = object_key(intent.kind, &intent.namespace, &intent.name);
        let turn = self.turn(&key);
        let attempts = async {
            let _turn = turn.lock().await;
            // The swap proves that the cache was fresh. An answer without a swap needs the cache to catch up first.
            let mut fresh = false;
            loop {
                match self.attempt(intent, &key, options).await {
                    Ok(Some(written)) if fresh || written.version.is_some() => return Ok(written),
                    Err(error) if fresh || error.code.is_server_error() => return Err(error),
                    _ => self.storage.catch_up().await?,
                }
                fresh = true;
            }
        };
        self.storage.in_time(attempts).await
    }

    /// Writers of one object queue here, so that each wins in turn instead of racing the others.
    fn turn(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock();
        if turns.len() == turns.capacity() {
            turns.retain(|_, turn| turn.strong_count() > 0);
            let live = turns.len();
            turns.reserve(live + 64);
        }
        turns.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turn = Arc::default();
            turns.insert(key.to_owned(), Arc::downgrade(&turn));
            turn
        })
    }

    /// `None` if the store has moved on from the cache.
    async fn attempt(&self, intent: &Intent, key: &str, options: Options) -> Result<Option<Written>, ApiError> {
        let fence = self.fence(options.term)?;
        let before = self.storage.cache.get(intent.kind, &intent.namespace, &intent.name);
        let stored = before.as_ref().map(|object| object.parse()).transpose().map_err(ApiError::internal)?;
        let decision = intent.decide(stored, Time::now())?;
        let is_new = before.is_none();
        if intent.kind.namespaced && is_new {
            self.check_namespace(&intent.namespace)?;
        }
        let (mut object, after) = match decision {
            Decision::Put(object) if !options.dry_run => (object.clone(), Some(object)),
            Decision::Remove(object) if !options.dry_run => (object, None),
            Decision::Keep(object) | Decision::Put(object) | Decision::Remove(object) => {
                return Ok(Some(Written { object, version: None, is_new }));
            }
        };
        let version = self.storage.swap(intent.kind, key.to_owned(), before.as_deref(), after, fence).await?;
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
    fn check_namespace(&self, name: &str) -> Result<(), ApiError> {
        let kind = Kind::of::<Namespace>();
        let namespace = self.storage.cache.get(kind, "", name).ok_or_else(|| ApiError::not_found(kind, name))?;
        match namespace.field("status.phase") {
            Some("Terminating") => Err(ApiError::forbidden(format!("namespace {name:?} is being deleted"))),
            _ => Ok(()),
        }
    }
}
