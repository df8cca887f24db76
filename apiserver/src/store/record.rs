//! The checksum around every stored value: four bytes of CRC-32, which also covers the key, and then the content.

pub(super) fn wrap(key: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    let mut record = checksum(key, parts).to_vec();
    parts.iter().for_each(|part| record.extend_from_slice(part));
    record
}

/// `None` if the record is damaged, or belongs to another key.
pub(super) fn unwrap<'a>(key: &[u8], record: &'a [u8]) -> Option<&'a [u8]> {
    let (stated, content) = record.split_first_chunk()?;
    (*stated == checksum(key, &[content])).then_some(content)
}

fn checksum(key: &[u8], parts: &[&[u8]]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_be_bytes()
}
