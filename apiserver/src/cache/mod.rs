//! A copy of the store in memory, from which every read and watch is served.
//!
//! Changes are applied and handed to watchers under one lock, so a list, and the watch that starts from its version,
//! fit together exactly. Whether the copy is fresh enough is for its callers to ensure.

mod collection;
mod filter;
mod history;
mod object;
mod queue;
mod watchers;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use bytes::Bytes;
use drover_schemas::Kind;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use self::collection::Collection;
use self::filter::Transition;
pub(crate) use self::filter::{Event, EventType, Filter, NODE_FIELD, PHASE_FIELD};
use self::history::{History, Marks};
pub(crate) use self::object::{Encoded, Object, Shared, encode, object_id};
use self::queue::Queue;
use self::watchers::{WatcherId, Watchers};
use crate::store::{Change, Entry, Update, Version};

/// The first segment of the keys of shared values. Objects have the plural of their kind there.
pub(crate) const SHARED: &str = "shared";
/// The first segment of the keys of the server's own records, which the API never serves.
pub(crate) const PRIVATE: &str = "private";

/// The first segments of the keys that decide who may do what.
const OF_ACCESS: [&str; 7] =
    [PRIVATE, "tokens", "serviceaccounts", "roles", "clusterroles", "rolebindings", "clusterrolebindings"];

pub(crate) struct Cache {
    state: RwLock<State>,
    access_epoch: AtomicU64,
    version: watch::Sender<Version>,
}

#[derive(Default)]
struct State {
    version: Version,
    collections: BTreeMap<&'static Kind, Collection>,
    shared: HashMap<String, SharedEntry>,
    private: HashMap<String, (Version, Bytes)>,
    /// What a newer server of the cluster has stored of kinds that this one does not know.
    foreign: HashMap<String, Bytes>,
    history: History,
    watchers: Watchers,
}

struct SharedEntry {
    value: Arc<Shared>,
    version: Version,
    users: usize,
}

/// The history no longer reaches back to the version that was asked for, or has not got that far.
pub(crate) struct Expired;

impl Cache {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { state: RwLock::default(), access_epoch: 0.into(), version: watch::Sender::new(0) })
    }

    /// Fails with the key of a value that cannot be understood. The cache must not be served after that.
    pub fn apply(&self, mut update: Update) -> Result<(), String> {
        let mut state = self.state.write();
        let is_of_access = |key: &str| key.split_once('/').is_some_and(|(first, _)| OF_ACCESS.contains(&first));
        // Under the lock and before any event, so that no watcher gets one that follows the end of its rights.
        if update.is_snapshot || update.changes.iter().any(|change| is_of_access(&change.key)) {
            self.access_epoch.fetch_add(1, Ordering::SeqCst);
        }
        if update.is_snapshot {
            let mut watchers = std::mem::take(&mut state.watchers);
            watchers.close_all();
            *state = State { watchers, history: History::starting_at(update.version), ..State::default() };
            update.changes.sort_by_key(|change| !change.key.starts_with(SHARED));
        }
        let now = Instant::now();
        for change in update.changes {
            let transition = state.apply(&change).ok_or(change.key)?;
            if let Some((kind, transition)) = transition.filter(|_| !update.is_snapshot) {
                let terms = transition.terms();
                let marks = Marks::of(&terms);
                state.watchers.notify(kind, &transition, terms);
                state.history.push(transition, marks, now);
            }
        }
        state.version = update.version;
        drop(state);
        self.version.send_replace(update.version);
        Ok(())
    }

    pub fn version(&self) -> Version {
        *self.version.borrow()
    }

    /// Changes whenever a credential, a role or a binding does.
    pub fn access_epoch(&self) -> u64 {
        self.access_epoch.load(Ordering::SeqCst)
    }

    /// Every key of the store at one version, with its value unsealed.
    pub fn dump(&self) -> (Vec<Entry>, Version) {
        let state = self.state.read();
        let everything = Filter::default();
        let objects = state.select(&everything, "");
        let entries = (state.private.iter().map(|(name, (_, json))| (format!("{PRIVATE}/{name}"), json.clone())))
            .chain(state.shared.iter().map(|(hash, entry)| (format!("{SHARED}/{hash}"), entry.value.json.clone())))
            .chain(objects.map(|object| (format!("{}/{}", object.kind.plural, object.id), object.stored())))
            .chain(state.foreign.iter().map(|(key, value)| (key.clone(), value.clone())));
        (entries.collect(), state.version)
    }

    /// The unsealed value of a private record or of an object, by its key in the store.
    pub fn stored(&self, key: &str) -> Option<(Version, Bytes)> {
        match key.split_once('/')? {
            (PRIVATE, name) => self.private(name),
            (plural, id) => {
                let object = self.state.read().collections.get(Kind::with_plural(plural)?)?.get(id)?.clone();
                Some((object.version, object.stored()))
            }
        }
    }

    /// An object as its type.
    pub fn typed<R: k8s_openapi::Resource + DeserializeOwned>(&self, namespace: &str, name: &str) -> Option<R> {
        self.get(Kind::of::<R>(), namespace, name)?.parse().ok()
    }

    pub async fn reach(&self, version: Version) {
        // The sender lives as long as `self`, so this cannot fail.
        let _ = self.version.subscribe().wait_for(|reached| *reached >= version).await;
    }

    /// The oldest version from which a watch can resume.
    pub fn floor(&self) -> Version {
        self.state.read().history.floor()
    }

    pub fn get(&self, kind: &'static Kind, namespace: &str, name: &str) -> Option<Arc<Object>> {
        self.state.read().collections.get(kind)?.get(&object_id(namespace, name)).cloned()
    }

    pub fn private(&self, name: &str) -> Option<(Version, Bytes)> {
        self.state.read().private.get(name).cloned()
    }

    /// Of the private records whose names begin with `prefix`, the rest of each name.
    pub fn private_names(&self, prefix: &str) -> Vec<String> {
        self.state.read().private.keys().filter_map(|name| name.strip_prefix(prefix)).map(String::from).collect()
    }

    /// The shared values that no object has, each with the version at which that was so.
    pub fn unused_shared(&self) -> Vec<(String, Version)> {
        let state = self.state.read();
        state.shared.iter().filter(|(_, entry)| entry.users == 0).map(|(hash, e)| (hash.clone(), e.version)).collect()
    }

    pub fn list(&self, filter: &Filter) -> (Vec<Arc<Object>>, Version) {
        let state = self.state.read();
        (state.select(filter, "").cloned().collect(), state.version)
    }

    /// The first `limit` objects of a list, and how many follow.
    pub fn first_page(&self, filter: &Filter, limit: usize) -> (Vec<Arc<Object>>, usize, Version) {
        let state = self.state.read();
        let mut objects = state.select(filter, "");
        (objects.by_ref().take(limit).cloned().collect(), objects.count(), state.version)
    }

    /// Up to `limit` objects whose ids follow `after`, from the list of an earlier moment. That is the list of the
    /// present, with the changes since then taken back.
    pub fn page_at(
        &self,
        filter: &Filter,
        version: Version,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Arc<Object>>, Expired> {
        let state = self.state.read();
        let mut then: HashMap<&str, Option<&Arc<Object>>> = HashMap::new();
        for change in state.history.after(version, filter).filter(|_| version <= state.version).ok_or(Expired)? {
            if let Some(object) = change.objects().next().filter(|object| Some(object.kind) == filter.kind) {
                then.entry(&object.id).or_insert(change.before.as_ref());
            }
        }
        let unchanged = state.select(filter, after).filter(|object| !then.contains_key(&*object.id)).take(limit);
        let changed = then.values().flatten().copied().filter(|object| *object.id > *after && filter.matches(object));
        let mut objects: Vec<&Arc<Object>> = unchanged.chain(changed).collect();
        objects.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(objects.into_iter().take(limit).cloned().collect())
    }

    /// For each open watch, given how many events it has yet to take.
    pub fn watchers<T>(&self, describe: impl Fn(&Filter, usize) -> T) -> Vec<T> {
        self.state.read().watchers.all().map(|(filter, queue)| describe(filter, queue.len())).collect()
    }

    /// The changes after `since`. Without it, the current objects first, as additions.
    pub fn watch(self: &Arc<Self>, filter: Filter, since: Option<Version>) -> Result<Subscription, Expired> {
        let mut state = self.state.write();
        let mut backlog: Vec<Event> = match since {
            Some(version) if version > state.version => return Err(Expired),
            Some(version) => {
                state.history.after(version, &filter).ok_or(Expired)?.filter_map(|c| filter.event(c)).collect()
            }
            None => {
                let added = |object: Arc<Object>| Event { kind: EventType::Added, version: object.version, object };
                state.select(&filter, "").cloned().map(added).collect()
            }
        };
        let (id, live) = state.watchers.add(filter);
        let started_at = state.version;
        drop(state);
        // In the order of their versions, so that a watch that breaks among them can resume from the last one.
        backlog.sort_by_key(|event| event.version);
        Ok(Subscription { backlog: backlog.into(), started_at, live, id, cache: self.clone() })
    }
}

impl State {
    fn select<'a>(&'a self, filter: &'a Filter, after: &'a str) -> impl Iterator<Item = &'a Arc<Object>> {
        let of_kind = self.collections.iter().filter(|(kind, _)| filter.kind.is_none_or(|only| only == **kind));
        of_kind.flat_map(move |(_, collection)| collection.select(filter, after))
    }

    /// `None` for a change that cannot be understood, and `Some(None)` for one that is not of an object.
    fn apply(&mut self, Change { key, version, value }: &Change) -> Option<Option<(&'static Kind, Transition)>> {
        let version = *version;
        match (key.split_once('/')?, value.clone()) {
            ((PRIVATE, name), Some(value)) => drop(self.private.insert(name.into(), (version, value))),
            ((PRIVATE, name), None) => drop(self.private.remove(name)),
            ((SHARED, hash), Some(json)) => {
                let new = || SharedEntry {
                    value: Arc::new(Shared { hash: hash.into(), json, reads: Default::default() }),
                    version,
                    users: 0,
                };
                self.shared.entry(hash.into()).or_insert_with(new).version = version;
            }
            ((SHARED, hash), None) => drop(self.shared.remove(hash)),
            ((plural, id), value) if let Some(kind) = Kind::with_plural(plural) => {
                return Some(Some((kind, self.replace(kind, id, version, value)?)));
            }
            (_, Some(value)) => drop(self.foreign.insert(key.clone(), value)),
            (_, None) => drop(self.foreign.remove(key)),
        }
        Some(None)
    }

    fn replace(&mut self, kind: &'static Kind, id: &str, version: Version, json: Option<Bytes>) -> Option<Transition> {
        let collection = self.collections.entry(kind).or_default();
        let id = collection.get(id).map_or_else(|| id.into(), |known| known.id.clone());
        let find_shared = |hash: &str| self.shared.get(hash).map(|entry| entry.value.clone());
        let after = match json {
            Some(json) => Some(Arc::new(Object::decode(kind, id.clone(), version, json, find_shared)?)),
            None => None,
        };
        let before = collection.replace(&id, after.as_ref());
        for (object, step) in [(&after, 1), (&before, -1)] {
            if let Some(entry) = object.as_ref().and_then(|object| self.shared.get_mut(object.shared_hash()?)) {
                entry.users = entry.users.saturating_add_signed(step);
            }
        }
        Some(Transition { version, before, after })
    }
}

/// An open watch: first the backlog, then the live events. These end if the watcher is cut off.
pub(crate) struct Subscription {
    pub backlog: VecDeque<Event>,
    /// The version that the backlog reaches.
    pub started_at: Version,
    pub live: Arc<Queue>,
    id: WatcherId,
    cache: Arc<Cache>,
}

impl Subscription {
    /// The cache's version, if every event up to it has been taken.
    pub fn caught_up_to(&self) -> Option<Version> {
        let state = self.cache.state.read();
        (self.backlog.is_empty() && self.live.is_idle()).then_some(state.version)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.cache.state.write().watchers.remove(&self.id);
    }
}
