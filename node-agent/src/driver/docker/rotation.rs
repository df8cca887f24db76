//! Whether Docker may have removed the start of its copy of a log. It does not say, so that is judged by the copy's size.

use std::collections::HashMap;

/// As for the driver `local`, and for the copy that Docker keeps beside a remote driver.
const DEFAULT_SIZE: &str = "20m";
const DEFAULT_FILES: &str = "5";
/// The most that a driver adds to a record, besides its time.
const RECORD_OVERHEAD: usize = 64;
/// `json-file` writes up to six bytes for one.
const ESCAPE_OVERHEAD: usize = 5;

/// A copy that has lost a file has at least this many bytes left. `options` are those of the logging driver.
pub(super) fn least_after_loss(options: &HashMap<String, String>) -> usize {
    let size = options.get("max-size").map_or(DEFAULT_SIZE, String::as_str).to_lowercase();
    let (number, unit) = size.split_at(size.find(char::is_alphabetic).unwrap_or(size.len()));
    let factor = match unit.chars().next() {
        Some('k') => 1e3,
        Some('m') => 1e6,
        Some('g') => 1e9,
        _ => 1.0,
    };
    let files = options.get("max-file").map_or(DEFAULT_FILES, String::as_str).parse::<f64>().unwrap_or(1.0);
    (number.trim().parse::<f64>().unwrap_or(0.0) * factor * (files - 1.0)) as usize
}

/// The most that a record, given with its time, takes in Docker's files.
pub(super) fn most_stored(record: &[u8]) -> usize {
    let escaped = record.iter().filter(|byte| !(b' '..=b'~').contains(*byte) || b"\"\\<>&".contains(*byte)).count();
    record.len() + RECORD_OVERHEAD + escaped * ESCAPE_OVERHEAD
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_files_but_the_newest_are_full_after_a_loss() {
        let least = |size: &str, files: &str| {
            least_after_loss(&[("max-size".into(), size.into()), ("max-file".into(), files.into())].into())
        };
        assert_eq!(
            [least("65536", "3"), least("1.5MB", "2"), least("1g", "1"), least("odd", "9")],
            [131_072, 1_500_000, 0, 0]
        );
        assert_eq!(least_after_loss(&HashMap::new()), 80_000_000);
    }
}
