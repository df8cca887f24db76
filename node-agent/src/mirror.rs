//! Keeps a copy of the objects that one watch selects.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;

use futures::StreamExt;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

/// A new list takes the place of the copy in one move, and while the server is away the copy stays.
pub(crate) async fn keep<Object, Key: Ord, Kept>(
    (api, config): (Api<Object>, Config),
    copy: &watch::Sender<Option<BTreeMap<Key, Kept>>>,
    key: impl Fn(&Object) -> Key,
    kept: impl Fn(Object) -> Kept,
) where
    Object: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let (path, mut listed) = (api.resource_url().to_owned(), BTreeMap::new());
    let mut events = pin!(drover_client::watch(api, config));
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(it)) => drop(listed.insert(key(&it), kept(it))),
            Ok(Event::InitDone) => drop(copy.send_replace(Some(std::mem::take(&mut listed)))),
            Ok(Event::Apply(it)) => copy.send_modify(|all| _ = all.get_or_insert_default().insert(key(&it), kept(it))),
            Ok(Event::Delete(it)) => copy.send_modify(|all| _ = all.get_or_insert_default().remove(&key(&it))),
            Err(error) => tracing::debug!("the watch of {path} starts again: {error}"),
        }
    }
}
