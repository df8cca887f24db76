//! The durable store: ordered, versioned bytes with compare-and-swap. It knows nothing of kinds or JSON.

mod embedded;
mod etcd;
mod etcd_feed;
mod etcd_members;
mod etcd_restore;
pub(crate) mod group;
pub(crate) mod pace;
mod record;
mod space;
mod witness;

use bytes::Bytes;
use futures::stream::BoxStream;

pub use self::embedded::Embedded;
pub use self::etcd::Etcd;
pub use self::etcd_members::EtcdAccess;

/// The version of the stored layout. A store that names a newer one is refused and left untouched.
pub const FORMAT: u64 = 1;

/// Each change has its own, higher than all before it and the same on every server. An empty store is at 0.
pub type Version = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expect {
    Anything,
    Absent,
    At(Version),
}

#[derive(Clone, Debug)]
pub struct Write {
    pub key: String,
    pub expect: Expect,
    /// `None` deletes.
    pub value: Option<Bytes>,
    /// Another key that must be at this version.
    pub fence: Option<(String, Version)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: String,
    pub version: Version,
    /// `None` for a deletion.
    pub value: Option<Bytes>,
}

#[derive(Clone, Debug)]
pub struct Update {
    /// The changes are all that existed at `version`, and replace whatever the follower had.
    pub is_snapshot: bool,
    pub changes: Vec<Change>,
    /// The follower now has every change up to here.
    pub version: Version,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// A commit that fails this way may still have been made.
    #[error("{store} is unavailable: {cause}")]
    Unavailable { store: String, cause: String },
    #[error("{store} is full, so nothing can be written until it has room again: {cause}")]
    Full { store: String, cause: String },
    #[error("{store} cannot be used: {cause}")]
    Refused { store: String, cause: String },
    #[error("{store} is damaged, and will not be served: {cause}")]
    Damaged { store: String, cause: String },
    #[error("{store} has format {found}, and this release reads up to {FORMAT}; use a newer release")]
    Newer { store: String, found: u64 },
}

impl StoreError {
    /// Whether it may end by itself, or by a change that needs no restart.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Unavailable { .. } | Self::Full { .. })
    }
}

/// A key and its value, as a snapshot holds them.
pub type Entry = (String, Bytes);

#[async_trait::async_trait]
pub trait Store: Send + Sync {
    /// What messages call it.
    fn name(&self) -> &str;

    /// The most writes, and bytes of keys and values, that one commit takes.
    fn group_limits(&self) -> (usize, usize);

    /// Makes, in order, each write whose conditions hold, and returns once they are durable: with the version of each
    /// write that was made, and `None` for the others. No key may be written twice, or fence a write after it is written.
    async fn commit(&self, writes: Vec<Write>) -> Result<Vec<Option<Version>>, StoreError>;

    /// A version that covers every commit that has returned, on any server, and that followers will reach.
    async fn head(&self) -> Result<Version, StoreError>;

    /// A snapshot from before the kept history, and then every later change, in order. It rides out an outage, sends a
    /// new snapshot if it has fallen behind the history, and ends with an error only if the store is damaged.
    fn follow(&self) -> BoxStream<'static, Result<Update, StoreError>>;

    /// Frees the history before `version`.
    async fn compact(&self, version: Version) -> Result<(), StoreError>;

    /// Gives the space that compaction has freed back to the file system, if there is much. Commits wait meanwhile.
    /// etcd's is its operator's to give back.
    async fn defragment(&self) -> Result<(), StoreError> {
        Ok(())
    }
}
