//! Remembers a layer's last choice, since to choose takes longer than to launch.

use std::sync::{Mutex, PoisonError};

/// `K` is all that the choice depends on.
#[derive(Debug)]
pub(super) struct Memo<K, V>(Mutex<Option<(K, V)>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<K: PartialEq, V: Copy> Memo<K, V> {
    pub fn get(&self, key: K, choose: impl FnOnce() -> V) -> V {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(other, _)| *other != key);
        last.get_or_insert_with(|| (key, choose())).1
    }
}
