//! Follows single ConfigMaps, Secrets and Services, and a namespace's list of Services: one watch for each, for as long as any allocation reads it.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::sync::{Arc, Weak};

use drover_client::Client;
use drover_schemas::template::{Content, Source, SourceKind};
use drover_schemas::{ConfigMap, Secret, Service};
use kube::core::NamespaceResourceScope;
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::mirror;

/// `None` until the server has been heard. While it is away, what it last said stays.
type Heard = Option<Content>;

#[derive(Default)]
pub(crate) struct Sources(Mutex<HashMap<(String, Source), Weak<Feed>>>);

struct Feed {
    heard: watch::Receiver<Heard>,
    _watch: AbortOnDropHandle<()>,
}

pub(crate) struct Subscription {
    pub heard: watch::Receiver<Heard>,
    _feed: Arc<Feed>,
}

impl Sources {
    pub fn follow(&self, client: &Client, namespace: &str, source: &Source) -> Subscription {
        let (mut feeds, key) = (self.0.lock(), (namespace.to_owned(), source.clone()));
        let feed = feeds.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (tell, heard) = watch::channel(None);
            let watch = Watch { client: client.clone(), namespace: namespace.into(), source: source.clone(), tell };
            let running = match source.kind {
                SourceKind::ConfigMap => tokio::spawn(watch.run(|it: ConfigMap| items(it.data.unwrap_or_default()))),
                SourceKind::Secret => tokio::spawn(watch.run(|it: Secret| items(texts_of(it)))),
                SourceKind::Service => tokio::spawn(watch.run(|it: Service| Content::Service(it.spec.into()))),
            };
            let feed = Arc::new(Feed { heard, _watch: AbortOnDropHandle::new(running) });
            feeds.retain(|_, feed| feed.strong_count() > 0);
            feeds.insert(key, Arc::downgrade(&feed));
            feed
        });
        Subscription { heard: feed.heard.clone(), _feed: feed }
    }
}

fn items(items: BTreeMap<String, String>) -> Content {
    Content::Items(items.into())
}

pub(crate) fn texts_of(secret: Secret) -> BTreeMap<String, String> {
    secret.data.into_iter().flatten().filter_map(|(key, value)| Some((key, String::from_utf8(value.0).ok()?))).collect()
}

struct Watch {
    client: Client,
    namespace: String,
    source: Source,
    tell: watch::Sender<Heard>,
}

impl Watch {
    async fn run<K>(self, content_of: fn(K) -> Content)
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + DeserializeOwned
            + Debug
            + Send
            + 'static,
    {
        let api = Api::<K>::namespaced(self.client.kube(), &self.namespace);
        let (is_all, copy) = (self.source.is_directory(), watch::Sender::new(None));
        let config = if is_all {
            Config::default()
        } else {
            Config::default().fields(&format!("metadata.name={}", self.source.name))
        };
        let mut changes = copy.subscribe();
        let pass_on = async {
            while changes.changed().await.is_ok() {
                let Some(all) = changes.borrow_and_update().clone() else { continue };
                let content = if is_all {
                    Content::directory_of(&all)
                } else {
                    all.into_values().next().unwrap_or(Content::Absent)
                };
                self.tell.send_if_modified(|heard| heard.replace(content) != *heard);
            }
        };
        tokio::join!(mirror::keep((api, config), &copy, K::name_any, content_of), pass_on);
    }
}
