//! Attention over a paged KV cache, and the op that fills that cache.

mod attend;
mod batch;
mod expand;
mod pages;
mod rope;
mod write;

pub use attend::Attention;
pub use batch::Batch;
pub use pages::KvPages;
pub use rope::Rope;
pub use write::{Qkv, rope_and_cache};
