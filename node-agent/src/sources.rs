//! Follows single ConfigMaps, Secrets and Services, and a namespace's list of Services: one watch for each, for as long
//! as any allocation reads it.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::time::Duration;

use drover_client::Client;
use drover_schemas::protocol::version_number;
use drover_schemas::template::{Content, Source, SourceKind};
pub(crate) use drover_schemas::texts_of;
use drover_schemas::{ConfigMap, Secret, Service};
use kube::api::ListParams;
use kube::core::NamespaceResourceScope;
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::credential::Credential;
use crate::mirror;

/// Any server refuses a node until it has the acknowledgement of the allocation, which takes far less than this.
const REFUSED_FOR_GOOD_AFTER: Duration = Duration::from_secs(10);

/// What the server last said of a source. While the server is away, that stays.
#[derive(Clone, PartialEq)]
pub(crate) struct Heard {
    pub content: Content,
    /// The object's `resourceVersion`, or 0 where there is no single object.
    pub version: u64,
}

#[derive(Default)]
pub(crate) struct Sources {
    feeds: Mutex<HashMap<(String, Source), Weak<Feed>>>,
}

struct Feed {
    heard: watch::Receiver<Option<Heard>>,
    _watch: AbortOnDropHandle<()>,
}

pub(crate) struct Subscription {
    /// `None` until the server has answered.
    pub heard: watch::Receiver<Option<Heard>>,
    _feed: Arc<Feed>,
}

impl Sources {
    pub fn follow(&self, credential: &Credential, namespace: &str, source: &Source) -> Subscription {
        let (mut feeds, key) = (self.feeds.lock(), (namespace.to_owned(), source.clone()));
        let feed = feeds.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let ((tell, heard), client) = (watch::channel(None), credential.client_for_watch());
            let watch = Watch { client, namespace: namespace.into(), source: source.clone(), tell };
            let running = match source.kind {
                SourceKind::ConfigMap => tokio::spawn(watch.run::<ConfigMap>(Content::from)),
                SourceKind::Secret => tokio::spawn(watch.run::<Secret>(Content::from)),
                SourceKind::Service => tokio::spawn(watch.run(|it: Service| Content::Service(it.spec.into()))),
            };
            let feed = Arc::new(Feed { heard, _watch: AbortOnDropHandle::new(running) });
            // Only when the table would grow, so that a new source costs the same however many there are.
            if feeds.len() == feeds.capacity() {
                feeds.retain(|_, feed| feed.strong_count() > 0);
                let live = feeds.len();
                feeds.reserve(live);
            }
            feeds.insert(key, Arc::downgrade(&feed));
            feed
        });
        Subscription { heard: feed.heard.clone(), _feed: feed }
    }
}

struct Watch {
    client: Arc<Client>,
    namespace: String,
    source: Source,
    tell: watch::Sender<Option<Heard>>,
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
        let (is_all, copy) = (self.source.is_directory(), watch::Sender::new(None::<BTreeMap<String, Heard>>));
        let config = if is_all {
            Config::default()
        } else {
            Config::default().fields(&format!("metadata.name={}", self.source.name))
        };
        let heard_of = |it: K| Heard {
            version: version_number(&it.meta().resource_version).unwrap_or(0),
            content: content_of(it),
        };
        let mut changes = copy.subscribe();
        let pass_on = async {
            while changes.changed().await.is_ok() {
                let Some(all) = changes.borrow_and_update().clone() else { continue };
                let heard = if is_all {
                    let all = all.into_iter().map(|(name, heard)| (name, heard.content)).collect();
                    Heard { content: Content::directory_of(&all), version: 0 }
                } else {
                    all.into_values().next().unwrap_or(Heard { content: Content::Absent, version: 0 })
                };
                self.tell.send_if_modified(|known| known.replace(heard) != *known);
            }
        };
        // A server of an earlier release lets no node list ConfigMaps. Until one does, `tree` reads only the ConfigMap
        // that it names, as it did in that release.
        let lister = api.clone();
        let do_without = async {
            if self.source != Source::CONFIG_MAPS {
                return;
            }
            loop {
                sleep(REFUSED_FOR_GOOD_AFTER).await;
                if self.tell.borrow().is_some() {
                    break;
                }
                let refusal = lister.list(&ListParams::default().limit(1)).await.err();
                if matches!(refusal, Some(kube::Error::Api(status)) if status.code == 403)
                    && self.tell.borrow().is_none()
                {
                    self.tell.send_replace(Some(Heard { content: Content::Directory(Arc::default()), version: 0 }));
                }
            }
        };
        tokio::join!(mirror::keep((api, config), &copy, K::name_any, heard_of), pass_on, do_without);
    }
}
