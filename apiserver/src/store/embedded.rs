//! The embedded store: a log in one redb file.
//!
//! Every change is appended under its version, so a commit touches only the end of the tree. Compaction removes the
//! entries that later ones have replaced. Which entry is current for a key is known only in memory, from a scan.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures::channel::mpsc;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt};
use parking_lot::Mutex;
use redb::{CompactionMode, Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::space::Space;
use super::witness::Witness;
use super::{Change, Entry, Expect, FORMAT, Store, StoreError, Update, Version, Write, record};

/// Version to record. A record holds the key, a NUL, and then a 1 and the value, or a 0 for a deletion.
const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
/// `format`, `head` (the latest version) and `floor` (the version up to which the log is compacted).
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// Reads are served by the API server's cache, so redb's own only has to hold the end of the log.
const CACHE_BYTES: usize = 2 << 20;
/// The checksum, the NUL and the marker.
const RECORD_OVERHEAD: usize = 6;

type Follower = mpsc::UnboundedSender<Result<Update, StoreError>>;

#[derive(Clone)]
pub struct Embedded(Arc<Shared>);

struct Shared {
    name: String,
    path: PathBuf,
    head: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` after an I/O error, when redb has to be opened again.
    log: Option<Log>,
    /// Unbounded, but writers wait for the cache to catch up, which limits how far it can lag.
    followers: Vec<Follower>,
}

struct Log {
    database: Database,
    witness: Witness,
    head: Version,
    floor: Version,
    current: HashMap<String, Version>,
    /// The version that made an entry obsolete, and that entry's own, oldest first.
    obsolete: VecDeque<(Version, Version)>,
    space: Space,
}

enum Fault {
    Io(String),
    Full(String),
    Damage(String),
    Newer(u64),
}

impl<E: Into<redb::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        use std::io::ErrorKind::{FileTooLarge, InvalidData, QuotaExceeded, StorageFull, UnexpectedEof};
        match error.into() {
            redb::Error::Io(error) if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                Self::Full(error.to_string())
            }
            redb::Error::Io(error) if !matches!(error.kind(), InvalidData | UnexpectedEof) => {
                Self::Io(error.to_string())
            }
            error @ (redb::Error::PreviousIo | redb::Error::DatabaseAlreadyOpen) => Self::Io(error.to_string()),
            error => Self::Damage(error.to_string()),
        }
    }
}

impl Embedded {
    /// Opens the file, or creates it if there is none, and verifies all of it.
    pub async fn open(path: &Path) -> Result<Self, StoreError> {
        let store = Self(Arc::new(Shared::at(path)));
        store.with_log(|_, _, _| Ok(())).await?;
        Ok(store)
    }

    /// Creates the file with these entries, at versions above `base`, and with no history.
    pub fn restore(path: &Path, base: Version, entries: Vec<Entry>) -> Result<(), StoreError> {
        let shared = Shared::at(path);
        if path.try_exists().map_err(|error| shared.error(error.into()))? {
            return Err(StoreError::Refused {
                store: shared.name,
                cause: "it exists; restore into a new folder".into(),
            });
        }
        create(path, base, entries).map_err(|fault| {
            let _ = std::fs::remove_file(path.with_added_extension("new"));
            shared.error(fault)
        })
    }

    async fn with_log<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared, &mut Log, &mut Vec<Follower>) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, StoreError> {
        let shared = self.0.clone();
        let outcome = tokio::task::spawn_blocking(move || shared.with_log(work)).await;
        outcome.map_err(|error| self.0.error(Fault::Io(error.to_string())))?
    }
}

impl Shared {
    fn at(path: &Path) -> Self {
        let name = format!("the store {}", path.display());
        Self { name, path: path.into(), head: 0.into(), state: Mutex::default() }
    }

    fn with_log<T>(
        &self,
        work: impl FnOnce(&Self, &mut Log, &mut Vec<Follower>) -> Result<T, Fault>,
    ) -> Result<T, StoreError> {
        let State { log, followers } = &mut *self.state.lock();
        // redb can panic on a file that was garbled while it is open.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut open = log.take().map_or_else(|| self.reopen(followers), Ok)?;
            let result = work(self, &mut open, followers)?;
            *log = Some(open);
            Ok(result)
        }));
        let outcome = outcome.unwrap_or_else(|_| Err(Fault::Damage("its pages contradict each other".into())));
        outcome.map_err(|fault| {
            let error = self.error(fault);
            if !error.may_pass() {
                followers.drain(..).for_each(|follower| drop(follower.unbounded_send(Err(error.clone()))));
            }
            error
        })
    }

    fn reopen(&self, followers: &mut Vec<Follower>) -> Result<Log, Fault> {
        let known = self.head.load(Ordering::Acquire);
        if known == 0 && !self.path.try_exists()? {
            create(&self.path, 0, Vec::new())?;
        }
        let log = Log::open(&self.path)?;
        if log.head < known {
            return Err(Fault::Damage(format!("it went back from version {known} to {}", log.head)));
        }
        // The commit that met the I/O error may have landed.
        let missed = if followers.is_empty() { Vec::new() } else { log.read(known + 1..)? };
        self.publish(log.head, missed, followers);
        Ok(log)
    }

    fn publish(&self, version: Version, changes: Vec<Change>, followers: &mut Vec<Follower>) {
        self.head.store(version, Ordering::Release);
        let update = Update { is_snapshot: false, changes, version };
        followers.retain(|follower| follower.unbounded_send(Ok(update.clone())).is_ok());
    }

    fn error(&self, fault: Fault) -> StoreError {
        let store = self.name.clone();
        match fault {
            Fault::Io(cause) => StoreError::Unavailable { store, cause },
            Fault::Full(cause) => StoreError::Full { store, cause },
            Fault::Damage(cause) => StoreError::Damaged { store, cause },
            Fault::Newer(found) => StoreError::Newer { store, found },
        }
    }
}

/// The file gets its name only once it is whole, so a file of that name without a format is damage and never new.
fn create(path: &Path, base: Version, entries: Vec<Entry>) -> Result<(), Fault> {
    use std::os::unix::fs::OpenOptionsExt;
    let draft = path.with_added_extension("new");
    std::fs::OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let database = Database::create(&draft)?;
    let transaction = database.begin_write()?;
    let (mut log, mut head) = (transaction.open_table(LOG)?, base);
    for (key, value) in entries {
        head += 1;
        log.insert(head, &*encode(&Change { key, version: head, value: Some(value) }))?;
    }
    drop(log);
    for (name, value) in [("format", FORMAT), ("head", head), ("floor", head)] {
        transaction.open_table(META)?.insert(name, value)?;
    }
    transaction.commit()?;
    database.close()?;
    Witness::open(path)?.record(0);
    std::fs::rename(&draft, path)?;
    Ok(drover_client::files::sync_parent(path)?)
}

fn meta(database: &impl ReadableDatabase, name: &str) -> Result<u64, Fault> {
    let value = database.begin_read()?.open_table(META)?.get(name)?.map(|value| value.value());
    value.ok_or_else(|| Fault::Damage(format!("its {name} is missing")))
}

fn check_format(database: &impl ReadableDatabase) -> Result<(), Fault> {
    match meta(database, "format")? {
        found if found > FORMAT => Err(Fault::Newer(found)),
        _ => Ok(()),
    }
}

impl Log {
    fn open(path: &Path) -> Result<Self, Fault> {
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        // Opening for writing changes the header, so a cleanly closed file is asked for its format first.
        if let Ok(database) = builder.open_read_only(path) {
            check_format(&database)?;
        }
        let database = builder.open(path)?;
        check_format(&database)?;
        let (head, floor) = (meta(&database, "head")?, meta(&database, "floor")?);
        let witness = Witness::open(path)?;
        if let Some(seen) = witness.version().filter(|seen| *seen > head) {
            let cure = format!("to accept an older copy, remove {}", Witness::path(path).display());
            return Err(Fault::Damage(format!("it has gone back from version {seen} to {head}; {cure}")));
        }
        let (current, obsolete, space) = Default::default();
        let mut log = Self { database, witness, head, floor, current, obsolete, space };
        log.read(0..)?.iter().for_each(|change| log.index(change));
        Ok(log)
    }

    fn read(&self, versions: std::ops::RangeFrom<Version>) -> Result<Vec<Change>, Fault> {
        let table = self.database.begin_read()?.open_table(LOG)?;
        let mut changes = Vec::new();
        for entry in table.range(versions)? {
            let (version, record) = entry?;
            let version = version.value();
            let damaged = || Fault::Damage(format!("the checksum of version {version} is wrong"));
            changes.push(decode(version, record.value()).ok_or_else(damaged)?);
        }
        Ok(changes)
    }

    fn index(&mut self, change: &Change) {
        self.space.add(RECORD_OVERHEAD + change.key.len() + change.value.as_ref().map_or(0, Bytes::len));
        let replaced = match change.value {
            Some(_) => self.current.insert(change.key.clone(), change.version),
            None => self.current.remove(&change.key),
        };
        let tombstone = change.value.is_none().then_some(change.version);
        self.obsolete.extend(replaced.into_iter().chain(tombstone).map(|entry| (change.version, entry)));
    }

    fn holds(&self, write: &Write) -> bool {
        let version = self.current.get(&write.key).copied();
        let expected = match write.expect {
            Expect::Anything => true,
            Expect::Absent => version.is_none(),
            Expect::At(expected) => version == Some(expected),
        };
        let has_effect = write.value.is_some() || version.is_some();
        expected && has_effect && write.fence.as_ref().is_none_or(|(key, at)| self.current.get(key) == Some(at))
    }

    /// Edits the log and one entry of `META`, durably.
    fn transact(
        &self,
        (name, value): (&str, Version),
        edit: impl FnOnce(&mut redb::Table<'_, u64, &[u8]>) -> Result<(), redb::StorageError>,
    ) -> Result<(), Fault> {
        let mut transaction = self.database.begin_write()?;
        // Without it, damage to the last commit looks like a crash in its middle, and redb silently rolls it back.
        transaction.set_two_phase_commit(true);
        edit(&mut transaction.open_table(LOG)?)?;
        transaction.open_table(META)?.insert(name, value)?;
        Ok(transaction.commit()?)
    }
}

fn encode(change: &Change) -> Vec<u8> {
    let marker = [0, u8::from(change.value.is_some())];
    let value = change.value.as_deref().unwrap_or_default();
    record::wrap(&change.version.to_be_bytes(), &[change.key.as_bytes(), &marker, value])
}

fn decode(version: Version, record: &[u8]) -> Option<Change> {
    let content = record::unwrap(&version.to_be_bytes(), record)?;
    let (key, rest) = content.split_at(content.iter().position(|byte| *byte == 0)?);
    let value = rest.strip_prefix(&[0, 1]).map(Bytes::copy_from_slice);
    Some(Change { key: String::from_utf8(key.to_vec()).ok()?, version, value })
}

#[async_trait::async_trait]
impl Store for Embedded {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn group_limits(&self) -> (usize, usize) {
        (1024, 8 << 20)
    }

    async fn commit(&self, writes: Vec<Write>) -> Result<Vec<Option<Version>>, StoreError> {
        self.with_log(|shared, log, followers| {
            let mut changes: Vec<Change> = Vec::new();
            let mut make = |Write { key, value, .. }: Write| {
                let version = log.head + 1 + changes.len() as u64;
                changes.push(Change { key, version, value });
                version
            };
            let versions = writes.into_iter().map(|write| log.holds(&write).then(|| make(write))).collect();
            if let Some(head) = changes.last().map(|change| change.version) {
                log.transact(("head", head), |table| {
                    changes.iter().try_for_each(|change| table.insert(change.version, &*encode(change)).map(drop))
                })?;
                log.head = head;
                log.witness.record(head);
                changes.iter().for_each(|change| log.index(change));
                shared.publish(head, changes, followers);
            }
            Ok(versions)
        })
        .await
    }

    async fn head(&self) -> Result<Version, StoreError> {
        Ok(self.0.head.load(Ordering::Acquire))
    }

    fn follow(&self) -> BoxStream<'static, Result<Update, StoreError>> {
        let store = self.clone();
        let subscribe = |_: &Shared, log: &mut Log, followers: &mut Vec<Follower>| {
            let mut snapshot = log.read(0..)?;
            let history = snapshot.split_off(snapshot.partition_point(|change| change.version <= log.floor));
            let (follower, live) = mpsc::unbounded();
            followers.push(follower);
            let past = [
                Ok(Update { is_snapshot: true, changes: snapshot, version: log.floor }),
                Ok(Update { is_snapshot: false, changes: history, version: log.head }),
            ];
            Ok(futures::stream::iter(past).chain(live))
        };
        async move { store.with_log(subscribe).await }.try_flatten_stream().boxed()
    }

    async fn compact(&self, version: Version) -> Result<(), StoreError> {
        self.with_log(move |_, log, _| {
            let floor = version.clamp(log.floor, log.head.max(log.floor));
            let count = log.obsolete.partition_point(|(since, _)| *since <= floor);
            let mut freed = 0;
            log.transact(("floor", floor), |table| {
                for (_, entry) in log.obsolete.range(..count) {
                    freed += table.remove(entry)?.map_or(0, |record| record.value().len());
                }
                Ok(())
            })?;
            log.space.remove(freed);
            log.obsolete.drain(..count);
            log.floor = floor;
            Ok(())
        })
        .await
    }

    async fn defragment(&self) -> Result<(), StoreError> {
        use std::os::unix::fs::MetadataExt;
        self.with_log(|shared, log, _| {
            // redb grows the file in large steps, whose untouched part takes no space.
            let on_disk = || shared.path.metadata().map(|file| file.blocks() * 512);
            if on_disk().is_ok_and(|bytes| log.space.is_worth_defragmenting(bytes)) {
                log.database.compact(CompactionMode::Balanced)?;
                log.space.defragmented(on_disk()?);
            }
            Ok(())
        })
        .await
    }
}
