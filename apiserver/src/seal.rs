//! The cluster key, which encrypts the authority's key, the tokens and the Secrets in the store.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};

/// A sealed value is the key's id, a random nonce, and the AES-256-GCM ciphertext, bound to its place in the store.
pub(crate) struct ClusterKey {
    id: [u8; 4],
    key: LessSafeKey,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Unsealed {
    OtherKey,
    Damaged,
}

impl ClusterKey {
    /// Reads 64 hexadecimal digits.
    pub fn parse(text: &str) -> Option<Self> {
        let bytes = hex::decode(text.trim()).ok()?;
        let id = *digest(&SHA256, &bytes).as_ref().first_chunk()?;
        Some(Self { id, key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes).ok()?) })
    }

    pub fn seal(&self, place: &str, mut content: Vec<u8>) -> Result<Vec<u8>, ring::error::Unspecified> {
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce)?;
        self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(place), &mut content)?;
        Ok([&self.id[..], &nonce, &content].concat())
    }

    pub fn open(&self, place: &str, sealed: &[u8]) -> Result<Vec<u8>, Unsealed> {
        let rest = sealed.strip_prefix(&self.id).ok_or(Unsealed::OtherKey)?;
        let (nonce, content) = rest.split_first_chunk().ok_or(Unsealed::Damaged)?;
        let mut content = content.to_vec();
        let opened = self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), &mut content);
        let length = opened.map_err(|_| Unsealed::Damaged)?.len();
        content.truncate(length);
        Ok(content)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_with_its_key_and_in_its_place() {
        let [key, other] = ["a", "b"].map(|digit| ClusterKey::parse(&digit.repeat(64)).unwrap());
        let sealed = key.seal("secrets/a", b"password".to_vec()).unwrap();
        assert_eq!(key.open("secrets/a", &sealed).unwrap(), b"password");
        assert_eq!(key.open("secrets/b", &sealed), Err(Unsealed::Damaged));
        assert_eq!(other.open("secrets/a", &sealed), Err(Unsealed::OtherKey));
    }
}
