//! The snapshot file: a magic line, a header in JSON, each key and its value, and the SHA-256 of all that.
//!
//! The header, the keys and the values each follow their length, in four bytes with the highest first.

use bytes::{Buf, Bytes};
use drover_schemas::Time;
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN, digest};
use serde::{Deserialize, Serialize};

use crate::store::{Entry, FORMAT, Version};

const MAGIC: &[u8] = b"drover snapshot\n";

/// What a snapshot says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub format: u64,
    /// The `resourceVersion` of the cluster that it shows.
    pub version: Version,
    pub taken_at: Time,
    pub entries: usize,
}

fn push(piece: &mut Vec<u8>, part: &[u8]) {
    piece.extend(u32::try_from(part.len()).unwrap_or(u32::MAX).to_be_bytes());
    piece.extend_from_slice(part);
}

fn pop(rest: &mut Bytes) -> Option<Bytes> {
    let length = usize::try_from(rest.try_get_u32().ok()?).ok()?;
    (length <= rest.len()).then(|| rest.split_to(length))
}

pub(super) fn write(header: &Header, entries: Vec<Entry>, piece_bytes: usize) -> impl Iterator<Item = Vec<u8>> + use<> {
    let (mut opening, mut entries, mut sum) = (MAGIC.to_vec(), entries.into_iter(), Some(Context::new(&SHA256)));
    push(&mut opening, &serde_json::to_vec(header).unwrap_or_default());
    std::iter::from_fn(move || {
        let mut piece = std::mem::take(&mut opening);
        while piece.len() < piece_bytes
            && let Some((key, value)) = entries.next()
        {
            push(&mut piece, key.as_bytes());
            push(&mut piece, &value);
        }
        sum.as_mut()?.update(&piece);
        if entries.len() == 0 {
            piece.extend_from_slice(sum.take()?.finish().as_ref());
        }
        Some(piece)
    })
}

/// Fails with the cause, worded to follow the file's name.
pub fn read(file: Bytes) -> Result<(Header, Vec<Entry>), String> {
    let damaged = |cause: &str| format!("is damaged: {cause}");
    let mut rest = file.strip_prefix(MAGIC).map(|rest| file.slice_ref(rest)).ok_or("is not a snapshot of Drover")?;
    let header = pop(&mut rest).and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok());
    // Before the checksum, which a newer format may have elsewhere.
    if let Some(found) = header.as_ref().and_then(|header| header["format"].as_u64()).filter(|found| *found > FORMAT) {
        return Err(format!("has format {found}, and this release reads up to {FORMAT}; use a newer release"));
    }
    let length = rest.len().checked_sub(SHA256_OUTPUT_LEN).ok_or_else(|| damaged("it is cut short"))?;
    if rest.split_off(length) != digest(&SHA256, &file[..file.len() - SHA256_OUTPUT_LEN]).as_ref() {
        return Err(damaged("its checksum is wrong, so it has been changed or cut short"));
    }
    let header: Header =
        header.and_then(|it| serde_json::from_value(it).ok()).ok_or_else(|| damaged("its header cannot be read"))?;
    let next = || Some((String::from_utf8(pop(&mut rest)?.into()).ok()?, pop(&mut rest)?));
    let entries: Vec<Entry> = std::iter::from_fn(next).collect();
    if entries.len() != header.entries || !rest.is_empty() {
        return Err(damaged("its entries are not those that its header counts"));
    }
    Ok((header, entries))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_snapshot_reads_back_whole_and_any_damage_is_refused(
            entries: Vec<(String, Vec<u8>)>, piece_bytes in 1..500_usize, place: prop::sample::Index, bit in 0..8_u8
        ) {
            let entries: Vec<Entry> = entries.into_iter().map(|(key, value)| (key, value.into())).collect();
            let header = Header { format: FORMAT, version: 7, taken_at: Time::default(), entries: entries.len() };
            let mut file: Vec<u8> = write(&header, entries.clone(), piece_bytes).flatten().collect();
            prop_assert_eq!(read(file.clone().into()), Ok((header, entries)));
            let place = place.index(file.len());
            prop_assert!(read(file[..place].to_vec().into()).is_err());
            file[place] ^= 1_u8 << bit;
            prop_assert!(read(file.into()).is_err());
        }
    }

    #[test]
    fn a_newer_format_is_named() {
        let header = Header { format: FORMAT + 1, version: 7, taken_at: Time::default(), entries: 0 };
        let refusal = read(write(&header, Vec::new(), 100).flatten().collect()).unwrap_err();
        assert!(refusal.ends_with("use a newer release"), "{refusal}");
    }
}
