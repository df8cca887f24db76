//! A map that forgets what nobody holds, such as a lock for each name.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Values that live for as long as someone uses them.
pub struct WeakMap<V>(Mutex<HashMap<String, Weak<V>>>);

impl<V> Default for WeakMap<V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V: Default> WeakMap<V> {
    pub fn of(&self, key: &str) -> Arc<V> {
        let mut values = self.0.lock();
        if values.len() == values.capacity() {
            values.retain(|_, value| value.strong_count() > 0);
            let live = values.len();
            values.reserve(live + 64);
        }
        values.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let value = Arc::default();
            values.insert(key.to_owned(), Arc::downgrade(&value));
            value
        })
    }
}
