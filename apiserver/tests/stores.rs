//! One contract for both stores, and then what can go wrong with each.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use drover_apiserver::store::{Change, Embedded, Etcd, Expect, Store, StoreError, Update, Version, Write};
use futures::StreamExt;
use futures::stream::BoxStream;

enum Home {
    File(tempfile::TempDir),
    Etcd(Box<drover_e2e::Etcd>),
}

impl Home {
    async fn try_open(&self) -> Result<Arc<dyn Store>, StoreError> {
        Ok(match self {
            Self::File(dir) => Arc::new(Embedded::open(&dir.path().join("store")).await?),
            Self::Etcd(etcd) => Arc::new(Etcd::connect(std::slice::from_ref(&etcd.url)).await?),
        })
    }

    async fn open(&self) -> Arc<dyn Store> {
        self.try_open().await.unwrap()
    }
}

macro_rules! contract {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn embedded() {
                super::$test(super::Home::File(tempfile::tempdir().unwrap())).await;
            }

            #[tokio::test]
            async fn etcd() {
                super::$test(super::Home::Etcd(Box::new(drover_e2e::Etcd::start()))).await;
            }
        }
    )*};
}

contract!(
    a_write_is_made_only_if_its_conditions_hold,
    random_groups_agree_with_a_model_live_and_after_reopening,
    compaction_shortens_the_history_and_keeps_the_state,
    the_largest_group_is_taken,
);

fn put(key: &str, expect: Expect, value: &str) -> Write {
    Write { key: key.into(), expect, value: Some(Bytes::copy_from_slice(value.as_bytes())), fence: None }
}

fn delete(key: &str, expect: Expect) -> Write {
    Write { value: None, ..put(key, expect, "") }
}

async fn one(store: &dyn Store, write: Write) -> Option<Version> {
    store.commit(vec![write]).await.unwrap()[0]
}

/// What a follower knows.
struct Follower {
    updates: BoxStream<'static, Result<Update, StoreError>>,
    state: BTreeMap<String, Change>,
    history: Vec<Change>,
    version: Version,
}

impl Follower {
    fn of(store: &dyn Store) -> Self {
        Self { updates: store.follow(), state: BTreeMap::new(), history: Vec::new(), version: 0 }
    }

    async fn next(&mut self) -> Result<(), StoreError> {
        let update =
            tokio::time::timeout(std::time::Duration::from_secs(90), self.updates.next()).await.unwrap().unwrap()?;
        if update.is_snapshot {
            (self.state, self.history) = Default::default();
        }
        for change in update.changes {
            self.history.extend((!update.is_snapshot).then(|| change.clone()));
            self.state.insert(change.key.clone(), change);
        }
        self.state.retain(|_, change| change.value.is_some());
        self.version = update.version;
        Ok(())
    }

    async fn caught_up(mut self, store: &dyn Store) -> Self {
        let head = store.head().await.unwrap();
        while self.version < head {
            self.next().await.unwrap();
        }
        self
    }
}

async fn a_write_is_made_only_if_its_conditions_hold(home: Home) {
    let store = &*home.open().await;
    assert_eq!(store.head().await.unwrap(), 0);
    let first = one(store, put("a", Expect::Absent, "1")).await.unwrap();
    assert_eq!(one(store, put("a", Expect::Absent, "2")).await, None);
    let second = one(store, put("a", Expect::At(first), "2")).await.unwrap();
    assert!(second > first && store.head().await.unwrap() >= second);
    assert_eq!(one(store, delete("a", Expect::At(first))).await, None);
    assert_eq!(one(store, delete("none", Expect::Anything)).await, None);

    let fenced = |version| Write { fence: Some(("a".into(), version)), ..put("b", Expect::Anything, "") };
    assert_eq!(one(store, fenced(first)).await, None);
    assert!(one(store, fenced(second)).await.is_some());
    assert!(one(store, delete("a", Expect::At(second))).await.is_some());
    assert_eq!(one(store, fenced(second)).await, None);
}

async fn random_groups_agree_with_a_model_live_and_after_reopening(home: Home) {
    let (store, mut random) = (home.open().await, fastrand::Rng::with_seed(1));
    let mut live = Follower::of(&*store);
    live.next().await.unwrap();
    let (mut versions, mut history) = (BTreeMap::<String, Version>::new(), Vec::new());
    for round in 0..60 {
        let mut writes = Vec::new();
        for key in random.choose_multiple(0..20, 8).into_iter().map(|number| format!("key/{number}")) {
            let expect =
                [Expect::Absent, Expect::At(1), versions.get(&key).map_or(Expect::Absent, |at| Expect::At(*at))];
            let expect = expect[random.usize(..6).min(2)];
            writes.push(if random.bool() { put(&key, expect, &round.to_string()) } else { delete(&key, expect) });
        }
        for (write, version) in writes.clone().into_iter().zip(store.commit(writes).await.unwrap()) {
            let current = versions.get(&write.key).map_or(Expect::Absent, |at| Expect::At(*at));
            assert_eq!(
                version.is_some(),
                write.expect == current && (write.value.is_some() || current != Expect::Absent)
            );
            let Some(version) = version else { continue };
            if write.value.is_some() {
                versions.insert(write.key.clone(), version)
            } else {
                versions.remove(&write.key)
            };
            history.push(Change { key: write.key, version, value: write.value });
        }
    }
    assert!(history.len() > 150 && history.is_sorted_by(|a, b| a.version < b.version));
    assert_eq!(live.caught_up(&*store).await.history, history);
    drop(store);
    let store = home.open().await;
    assert_eq!(Follower::of(&*store).caught_up(&*store).await.history, history);
}

async fn compaction_shortens_the_history_and_keeps_the_state(home: Home) {
    let store = home.open().await;
    store.commit(["kept", "gone", "changed", "late"].map(|key| put(key, Expect::Absent, "1")).into()).await.unwrap();
    one(&*store, delete("gone", Expect::Anything)).await;
    let group =
        store.commit(vec![put("changed", Expect::Anything, "2"), delete("late", Expect::Anything)]).await.unwrap();
    let before = Follower::of(&*store).caught_up(&*store).await;
    // In the middle of a group, and twice.
    for _ in 0..2 {
        store.compact(group[0].unwrap()).await.unwrap();
    }
    drop(store);
    let store = home.open().await;
    let after = Follower::of(&*store).caught_up(&*store).await;
    assert_eq!(after.state, before.state);
    assert!(after.history.len() <= 2 && after.history.last() == before.history.last(), "{:?}", after.history);
}

async fn the_largest_group_is_taken(home: Home) {
    let store = home.open().await;
    let fence = Some(("fence".to_owned(), one(&*store, put("fence", Expect::Absent, "")).await.unwrap()));
    let (count, bytes) = store.group_limits();
    let write = |n: usize| Write {
        fence: fence.clone(),
        ..put(&format!("{n:04}"), Expect::Absent, &"x".repeat(bytes / count - 4))
    };
    assert!(store.commit((0..count).map(write).collect()).await.unwrap().iter().all(Option::is_some));
    assert!(one(&*store, put("large", Expect::Absent, &"x".repeat(1400 * 1024))).await.is_some());
}

#[tokio::test]
async fn the_embedded_file_stops_growing_under_compaction() {
    let dir = tempfile::tempdir().unwrap();
    let (path, value) = (dir.path().join("store"), "x".repeat(100_000));
    let store = Embedded::open(&path).await.unwrap();
    for _ in 0..300 {
        store.compact(one(&store, put("a", Expect::Anything, &value)).await.unwrap()).await.unwrap();
    }
    assert!(path.metadata().unwrap().len() < 5_000_000, "30 MB were written");
}

async fn read_all(path: &Path) -> Result<Vec<Change>, StoreError> {
    let store = Embedded::open(path).await?;
    Ok(Follower::of(&store).caught_up(&store).await.history)
}

#[tokio::test]
async fn a_garbled_file_is_reported_or_reads_exactly_as_before() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    let store = Embedded::open(&path).await.unwrap();
    for number in 0..60 {
        one(&store, put(&format!("key/{}", number % 40), Expect::Anything, &"value ".repeat(number))).await;
    }
    let crashed = std::fs::read(&path).unwrap();
    drop(store);
    let (closed, truth) = (std::fs::read(&path).unwrap(), read_all(&path).await.unwrap());

    let (mut random, mut reported) = (fastrand::Rng::with_seed(1), 0);
    for (state, intact) in [("crashed", crashed), ("closed", closed)] {
        let used: Vec<usize> = (0..intact.len()).filter(|at| intact[*at] != 0).collect();
        // Every bit of the flags that choose the commit, the rest of the header, and then anywhere.
        let flips = (0..8).map(|bit| (9, bit)).chain((0..320).step_by(3).map(|at| (at, at % 8)));
        for (at, bit) in flips.chain((0..100).map(|n| (used[random.usize(..used.len())], n % 8))) {
            let mut garbled = intact.clone();
            garbled[at] ^= 1 << bit;
            std::fs::write(&path, garbled).unwrap();
            match read_all(&path).await {
                Ok(found) => assert!(found == truth, "{state}: bit {bit} of byte {at} silently changed the data"),
                Err(StoreError::Damaged { .. }) => reported += 1,
                Err(other) => panic!("{state}: bit {bit} of byte {at}: {other}"),
            }
        }
    }
    assert!(reported > 50, "{reported}");
}

#[tokio::test]
async fn a_newer_file_is_reported_and_left_untouched() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    let database = redb::Database::create(&path).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(redb::TableDefinition::<&str, u64>::new("meta")).unwrap().insert("format", 2).unwrap();
    transaction.commit().unwrap();
    drop(database);
    let before = std::fs::read(&path).unwrap();
    assert!(matches!(Embedded::open(&path).await, Err(StoreError::Newer { found: 2, .. })));
    assert!(std::fs::read(&path).unwrap() == before);
}

async fn etcd_and_its_client() -> (Home, etcd_client::Client) {
    let etcd = drover_e2e::Etcd::start();
    let client = etcd_client::Client::connect([&etcd.url], None).await.unwrap();
    (Home::Etcd(Box::new(etcd)), client)
}

#[tokio::test]
async fn a_newer_etcd_is_reported_and_left_untouched() {
    let (home, mut raw) = etcd_and_its_client().await;
    let revision = raw.put("/drover/format", "2", None).await.unwrap().header().unwrap().revision();
    assert!(matches!(home.try_open().await, Err(StoreError::Newer { found: 2, .. })));
    assert_eq!(raw.get("any", None).await.unwrap().header().unwrap().revision(), revision);
}

#[tokio::test]
async fn a_damaged_value_in_etcd_is_reported_until_it_is_deleted() {
    let (home, mut raw) = etcd_and_its_client().await;
    let store = &*home.open().await;
    store.commit(vec![put("a", Expect::Absent, "1"), put("b", Expect::Absent, "1")]).await.unwrap();
    let mut follower = Follower::of(store).caught_up(store).await;
    raw.put("/drover/data/a", "garbled", None).await.unwrap();
    assert!(follower.next().await.unwrap_err().to_string().contains("the checksum of /drover/data/a is wrong"));

    raw.delete("/drover/data/a", None).await.unwrap();
    one(store, put("c", Expect::Absent, "1")).await;
    let mut follower = Follower::of(store).caught_up(store).await;
    assert_eq!(follower.state.keys().collect::<Vec<_>>(), ["b", "c"]);
    raw.delete("/drover/", Some(etcd_client::DeleteOptions::new().with_prefix())).await.unwrap();
    assert!(follower.next().await.unwrap_err().to_string().contains("was it emptied?"));
}

#[tokio::test]
async fn a_follower_that_missed_compacted_deletions_gets_a_snapshot() {
    let (home, _) = etcd_and_its_client().await;
    let store = &*home.open().await;
    let first = one(store, put("a", Expect::Absent, "1")).await.unwrap();
    store.compact(first + 255).await.unwrap();
    // It has its snapshot, and has not opened its watch yet.
    let follower = Follower::of(store).caught_up(store).await;
    one(store, delete("a", Expect::Anything)).await;
    store.compact(store.head().await.unwrap()).await.unwrap();
    assert!(follower.caught_up(store).await.state.is_empty());
}

#[tokio::test]
async fn the_space_of_many_rewrites_comes_back() {
    use std::os::unix::fs::MetadataExt;
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    let (store, large) = (Embedded::open(&path).await.unwrap(), "x".repeat(1_000_000));
    for number in 0..60 {
        // Each small object stays, and pins the file's end.
        let small = put(&format!("small/{number}"), Expect::Absent, "1");
        store.commit(vec![put("large", Expect::Anything, &large), small]).await.unwrap();
    }
    store.compact(store.head().await.unwrap()).await.unwrap();
    for _while_busy_and_then_calm in 0..2 {
        store.defragment().await.unwrap();
    }
    assert!(path.metadata().unwrap().blocks() * 512 < 8_000_000);
    drop(store);
    let store = Embedded::open(&path).await.unwrap();
    let state = Follower::of(&store).caught_up(&store).await.state;
    assert_eq!((state.len(), state["large"].value.as_deref()), (61, Some(large.as_bytes())));
}
