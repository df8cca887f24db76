//! The cluster keys, which encrypt the authority's key, the credentials and the Secrets in the store and in snapshots.

use std::path::{Path, PathBuf};

use drover_client::{chain, files, random_secret};
use drover_schemas::Kind;
use parking_lot::RwLock;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};
use ring::error::Unspecified;
use ring::rand::{SecureRandom, SystemRandom};

use crate::cache::PRIVATE;

pub(crate) type KeyId = [u8; 4];

pub(crate) fn is_sealed(key: &str) -> bool {
    let prefix = key.split('/').next().unwrap_or_default();
    prefix == PRIVATE || Kind::with_plural(prefix).is_some_and(|kind| kind.sealed)
}

/// A sealed value is the key's id, a random nonce, and the AES-256-GCM ciphertext, bound to its place in the store.
struct ClusterKey {
    id: KeyId,
    key: LessSafeKey,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Unsealed {
    OtherKey,
    Damaged,
}

impl ClusterKey {
    /// Reads 64 hexadecimal digits.
    fn parse(text: &str) -> Option<Self> {
        let bytes = hex::decode(text).ok()?;
        let id = *digest(&SHA256, &bytes).as_ref().first_chunk()?;
        Some(Self { id, key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes).ok()?) })
    }

    fn seal(&self, place: &str, mut content: Vec<u8>) -> Result<Vec<u8>, Unspecified> {
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce)?;
        self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(place), &mut content)?;
        Ok([&self.id[..], &nonce, &content].concat())
    }

    fn open(&self, place: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, content) = sealed.strip_prefix(&self.id)?.split_first_chunk()?;
        let mut content = content.to_vec();
        let opened = self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), &mut content);
        let length = opened.ok()?.len();
        content.truncate(length);
        Some(content)
    }
}

/// The keys of a key file, which has one on each line and the newest last.
pub(crate) struct Keyring {
    pub path: PathBuf,
    state: RwLock<Keys>,
}

#[derive(Default)]
struct Keys {
    /// All that the file has had while this server ran.
    known: Vec<ClusterKey>,
    /// Those that it has now, in its order.
    filed: Vec<KeyId>,
}

impl Keyring {
    pub fn read(path: &Path, may_create: bool) -> Result<Self, String> {
        let ring = Self { path: path.into(), state: RwLock::default() };
        if may_create && !path.exists() {
            ring.add_after("")?;
        }
        ring.reload().map(|_| ring)
    }

    /// Returns the file's text.
    pub fn reload(&self) -> Result<String, String> {
        let refuse = |cause: &str| format!("the cluster key {} {cause}", self.path.display());
        let missing = || refuse("is missing; copy cluster-key from the first server, or name it with --key-file");
        let bytes = files::read_if_present(&self.path).map_err(|error| chain(&error))?.ok_or_else(missing)?;
        let text = drover_schemas::yaml::decode_text(&bytes).unwrap_or_default();
        let keys: Option<Vec<ClusterKey>> = text.split_whitespace().map(ClusterKey::parse).collect();
        let keys = keys.filter(|keys| !keys.is_empty());
        let keys = keys.ok_or_else(|| refuse("is not 64 hexadecimal digits, with one key on each line"))?;
        let Keys { known, filed } = &mut *self.state.write();
        *filed = keys.iter().map(|key| key.id).collect();
        known.retain(|key| !filed.contains(&key.id));
        known.extend(keys);
        Ok(text)
    }

    /// Writes the file anew, as `text` and one more key.
    pub fn add_after(&self, text: &str) -> Result<(), String> {
        let new = random_secret().map_err(|error| error.to_string())?;
        let lines: Vec<&str> = text.split_whitespace().chain([&*new, ""]).collect();
        files::write_durably(&self.path, lines.join("\n").as_bytes()).map_err(|error| chain(&error))?;
        self.reload().map(drop)
    }

    pub fn filed(&self) -> Vec<KeyId> {
        self.state.read().filed.clone()
    }

    pub fn newest(&self) -> KeyId {
        self.state.read().filed.last().copied().unwrap_or_default()
    }

    pub fn seal(&self, id: KeyId, place: &str, content: Vec<u8>) -> Result<Vec<u8>, Unspecified> {
        self.state.read().known.iter().find(|key| key.id == id).ok_or(Unspecified)?.seal(place, content)
    }

    pub fn open(&self, place: &str, sealed: &[u8]) -> Result<(KeyId, Vec<u8>), Unsealed> {
        let id: KeyId = *sealed.first_chunk().ok_or(Unsealed::Damaged)?;
        let open = || Some(self.state.read().known.iter().find(|key| key.id == id)?.open(place, sealed));
        let opened = open().or_else(|| self.reload().ok().and_then(|_| open())).ok_or(Unsealed::OtherKey)?;
        Ok((id, opened.ok_or(Unsealed::Damaged)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_with_its_key_and_in_its_place() {
        let dir = tempfile::tempdir().unwrap();
        let [ring, other] = ["a", "b"].map(|name| Keyring::read(&dir.path().join(name), true).unwrap());
        let sealed = ring.seal(ring.newest(), "secrets/a", b"password".to_vec()).unwrap();
        assert_eq!(ring.open("secrets/a", &sealed).unwrap().1, b"password");
        assert_eq!(ring.open("secrets/b", &sealed), Err(Unsealed::Damaged));
        assert_eq!(other.open("secrets/a", &sealed), Err(Unsealed::OtherKey));

        std::fs::copy(&ring.path, &other.path).unwrap();
        assert_eq!(other.open("secrets/a", &sealed).unwrap().1, b"password", "a key that is copied in is found");
    }
}
