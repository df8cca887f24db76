//! Writers and watchers that record a [`History`] of ConfigMaps, while something else disturbs the cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{JoinHandle, spawn};
use std::time::Duration;

use drover_client::{Access, retry_delay};
use http::Method;
use serde_json::{Value, json};

use crate::history::{Attempt, History, Outcome, Seen};
use crate::{Api, until};

const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const KEYS: usize = 5;
/// Bounds each writer, far beyond what a run takes.
const MOST_ATTEMPTS: usize = 200_000;
const LAST_KEY: &str = "last";

/// Dropping it ends its threads.
pub struct Witnesses {
    access: Access,
    beginning: u64,
    shared: Arc<Shared>,
    writers: Vec<JoinHandle<Vec<Attempt>>>,
    watchers: Vec<JoinHandle<Vec<Seen>>>,
}

#[derive(Default)]
struct Shared {
    acknowledged: AtomicUsize,
    writes_end: AtomicBool,
    is_dropped: AtomicBool,
}

pub(crate) fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok()).expect("it has a version")
}

impl Witnesses {
    /// Each writer rests for `pause` between its attempts.
    pub fn start(access: &Access, writers: u64, pause: Duration, seed: u64) -> Self {
        let (shared, beginning) = (Arc::<Shared>::default(), version(&Api::new(access.clone()).get(MAPS)));
        let own = || (Api::new(access.clone()), shared.clone());
        let writer = |number: u64| {
            let (api, shared) = own();
            spawn(move || write(&api, seed.wrapping_mul(100).wrapping_add(number), pause, &shared))
        };
        let watchers =
            [own(), own(), own()].map(|(api, shared)| spawn(move || follow(&api, beginning, &shared))).into();
        Self { access: access.clone(), beginning, writers: (0..writers).map(writer).collect(), watchers, shared }
    }

    pub fn acknowledged(&self) -> usize {
        self.shared.acknowledged.load(SeqCst)
    }

    /// `settle` is called when the writers have stopped. After it, no write of unknown outcome may still land.
    pub fn finish(mut self, settle: impl FnOnce()) -> History {
        self.shared.writes_end.store(true, SeqCst);
        let mut attempts: Vec<Attempt> =
            self.writers.drain(..).flat_map(|it| it.join().expect("the writer ends")).collect();
        settle();
        let api = Api::new(self.access.clone());
        until("the last write is made", || {
            let made = attempt(&api, LAST_KEY, None, Some("end".into()));
            attempts.push(made.clone());
            made.outcome != Outcome::Unknown
        });
        until("the watchers have seen it", || self.watchers.iter().all(JoinHandle::is_finished));
        let mut watches: Vec<Vec<Seen>> =
            self.watchers.drain(..).map(|it| it.join().expect("the watcher ends")).collect();
        watches.push(follow(&api, self.beginning, &self.shared));
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let entry = |map: &Value| (text(&map["metadata"]["name"]), (version(map), text(&map["data"]["v"])));
        History { attempts, watches, end: api.items(MAPS).iter().map(entry).collect() }
    }
}

impl Drop for Witnesses {
    fn drop(&mut self) {
        [&self.shared.writes_end, &self.shared.is_dropped].into_iter().for_each(|flag| flag.store(true, SeqCst));
    }
}

fn write(api: &Api, seed: u64, pause: Duration, shared: &Shared) -> Vec<Attempt> {
    let (mut random, mut attempts) = (fastrand::Rng::with_seed(seed), Vec::new());
    for number in (0..MOST_ATTEMPTS).take_while(|_| !shared.writes_end.load(SeqCst)) {
        std::thread::sleep(pause);
        let key = format!("k{}", random.usize(..KEYS));
        let base = match api.try_call(Method::GET, &format!("{MAPS}/{key}"), &Value::Null) {
            Ok(map) => Some(version(&map)),
            Err(error) if error.code() == Some(404) => None,
            Err(_) => {
                std::thread::sleep(retry_delay(2));
                continue;
            }
        };
        let made = attempt(api, &key, base, (base.is_none() || random.u8(..8) > 0).then(|| format!("{seed}-{number}")));
        shared.acknowledged.fetch_add(matches!(made.outcome, Outcome::Acknowledged(_)).into(), SeqCst);
        attempts.push(made);
    }
    attempts
}

fn attempt(api: &Api, key: &str, base: Option<u64>, value: Option<String>) -> Attempt {
    let (path, version_before) = (format!("{MAPS}/{key}"), base.map(|base| base.to_string()));
    let metadata = json!({"name": key, "resourceVersion": version_before});
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"v": value}});
    let answer = match (base, &value) {
        (None, _) => api.try_call(Method::POST, MAPS, &map),
        (Some(_), Some(_)) => api.try_call(Method::PUT, &path, &map),
        (Some(_), None) => {
            api.try_call(Method::DELETE, &path, &json!({"preconditions": {"resourceVersion": version_before}}))
        }
    };
    let outcome = match answer {
        Ok(written) => Outcome::Acknowledged(version(&written)),
        Err(error) if matches!(error.code(), Some(404 | 409)) => Outcome::Refused,
        Err(error) => {
            assert!(matches!(error.code(), None | Some(503)), "{error}");
            Outcome::Unknown
        }
    };
    Attempt { key: key.into(), base, value, outcome }
}

/// Until it has seen the last write.
fn follow(api: &Api, beginning: u64, shared: &Shared) -> Vec<Seen> {
    let mut seen = Vec::new();
    api.follow(MAPS, beginning, &shared.is_dropped, |event| {
        let object = &event["object"];
        let key = object["metadata"]["name"].as_str().unwrap_or("an error in place of an event");
        let value = object["data"]["v"].as_str().filter(|_| event["type"] != "DELETED").map(String::from);
        let is_error = event["type"] == "ERROR";
        seen.push(Seen { key: key.into(), version: if is_error { u64::MAX } else { version(object) }, value });
        key != LAST_KEY && !is_error
    });
    seen
}
