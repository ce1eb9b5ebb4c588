//! The KV cache.

mod cache;

pub use cache::{KvCache, SequenceId};
