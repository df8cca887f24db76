//! The compiled patterns that something still holds, and the latest of the others.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use super::Pattern;

/// Twice what the patterns of one job may take.
const KEPT_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Cache {
    by_text: HashMap<Box<str>, Weak<Pattern>>,
    /// Oldest first.
    kept: VecDeque<Arc<Pattern>>,
    kept_bytes: usize,
}

impl Cache {
    pub fn get(&self, text: &str) -> Option<Arc<Pattern>> {
        self.by_text.get(text)?.upgrade()
    }

    pub fn insert(&mut self, text: &str, pattern: Arc<Pattern>) {
        if self.by_text.len() == self.by_text.capacity() {
            self.by_text.retain(|_, known| known.strong_count() > 0);
            self.by_text.reserve(self.by_text.len() + 16);
        }
        self.by_text.insert(text.into(), Arc::downgrade(&pattern));
        self.kept_bytes += pattern.size;
        self.kept.push_back(pattern);
        while let Some(oldest) = self.kept.pop_front_if(|_| self.kept_bytes > KEPT_BYTES) {
            self.kept_bytes -= oldest.size;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_pattern_is_forgotten_unless_something_holds_it() {
        let large = || Arc::new(Pattern { regex: regex::Regex::new("").unwrap(), size: Pattern::LARGEST });
        let (mut cache, held) = (Cache::default(), large());
        cache.insert("held", held.clone());
        (0..20).for_each(|number| cache.insert(&number.to_string(), large()));
        assert_eq!(["held", "0", "19"].map(|text| cache.get(text).is_some()), [true, false, true]);
    }
}
