//! The regular expressions of constraints, templates and job files: bounded in size, and compiled once in a process.

mod cache;
mod dialect;

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use regex::{Regex, RegexBuilder};

use self::cache::Cache;

/// The compiler does not tell how large a pattern has turned out, only whether it fits a limit. So these are tried.
const SIZES: [usize; 5] = [4 << 10, 16 << 10, 64 << 10, 256 << 10, Pattern::LARGEST];
/// What the parser takes for one byte of a pattern, and for one class that it has to look up or to case-fold. The
/// compiler's own limit applies only after that.
const COST_OF_A_BYTE: usize = 16;
const COST_OF_A_UNICODE_CLASS: usize = 4 << 10;
/// The least room for the states that a search works out as it goes. Each searching thread has its own.
const SEARCH_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Pattern {
    pub regex: Regex,
    /// About the bytes that it takes, which also bound the work for each byte that it searches.
    pub size: usize,
}

/// No message quotes the pattern, which a template may have taken from a Secret.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PatternError {
    #[error("the pattern is not valid: {0}")]
    Invalid(String),
    #[error("the pattern is too large")]
    TooLarge,
}

impl Pattern {
    pub const LARGEST: usize = 1 << 20;

    /// A pattern in Go's dialect, as Nomad and consul-template read it.
    pub fn of_go(text: &str) -> Result<Arc<Self>, PatternError> {
        Self::of(&dialect::from_go(text))
    }

    /// A pattern for the values of labels. It is in the `regex` crate's dialect, or else in Go's.
    ///
    /// Those values are ASCII, so `\w` and its like match the same when they are ASCII too, at a hundredth of the size.
    pub fn for_labels(text: &str) -> Result<Arc<Self>, PatternError> {
        match Self::of(&dialect::with_ascii_classes(text)) {
            Err(PatternError::Invalid(_)) => Self::of_go(text),
            outcome => outcome,
        }
    }

    /// A pattern in the `regex` crate's dialect.
    pub fn of(text: &str) -> Result<Arc<Self>, PatternError> {
        static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
        let cache = || CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = cache().get(text) {
            return Ok(known);
        }
        let compiled = Arc::new(Self::compile(text)?);
        cache().insert(text, compiled.clone());
        Ok(compiled)
    }

    fn compile(text: &str) -> Result<Self, PatternError> {
        let parsing = text.len() * COST_OF_A_BYTE + unicode_classes(text) * COST_OF_A_UNICODE_CLASS;
        for size in SIZES.into_iter().filter(|size| *size >= parsing) {
            match RegexBuilder::new(text).size_limit(size).dfa_size_limit(SEARCH_BYTES + size).build() {
                Ok(regex) => return Ok(Self { regex, size }),
                Err(regex::Error::Syntax(drawing)) => {
                    return Err(PatternError::Invalid(drawing.rsplit("error: ").next().unwrap_or_default().into()));
                }
                Err(_) => {}
            }
        }
        Err(PatternError::TooLarge)
    }
}

/// At least as many as the pattern has of named classes, and of ranges that end beyond ASCII.
fn unicode_classes(text: &str) -> usize {
    let begins_one = |window: &&[u8]| {
        matches!(window, [b'\\', b'p' | b'P', _] | [b'-', 0x80..=0xff, _] | [b'-', b'\\', b'x' | b'u' | b'U'])
    };
    text.as_bytes().windows(3).filter(begins_one).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_compiled_once_and_its_classes_are_ascii() {
        let word = Pattern::of_go(r"^\w{1,20}$").unwrap();
        assert!(Arc::ptr_eq(&word, &Pattern::for_labels(r"^\w{1,20}$").unwrap()));
        assert!(word.regex.is_match("a_1") && !word.regex.is_match("é") && word.size <= 16 << 10);
    }

    #[test]
    fn a_pattern_for_labels_may_be_in_either_dialect() {
        for (pattern, fits, other) in [
            ("^[a-z&&[^x]]$", "a", "x"),
            (r"(?x) ^ \S+ - \d $", "a-1", "a-b"),
            (r"\<eu\>", "a-eu-1", "neu"),
            (r"^\Qa.b\E$", "a.b", "a-b"),
            (r"^[\w-.]+$", "a-b.c", "a/b"),
            (r"^\\w$", r"\w", "a"),
        ] {
            let regex = &Pattern::for_labels(pattern).unwrap().regex;
            assert!(regex.is_match(fits) && !regex.is_match(other), "{pattern}");
        }
    }

    #[test]
    fn what_is_too_large_or_not_valid_is_refused_without_being_quoted() {
        for large in ["((a{999}){999}){999}".into(), r"\pL".repeat(300), "a".repeat(70_000)] {
            assert_eq!(Pattern::of_go(&large).unwrap_err(), PatternError::TooLarge);
        }
        assert_eq!(Pattern::of_go("(secret").unwrap_err(), PatternError::Invalid("unclosed group".into()));
    }
}
