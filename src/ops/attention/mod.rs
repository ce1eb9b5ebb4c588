//! Attention over a paged KV cache, and the op that fills that cache.

mod attend;
mod batch;
mod expand;
mod fp8_rows;
mod latent_plan;
mod ledger;
mod pages;
mod rope;
mod table;
mod write;

pub use attend::Attention;
pub use batch::Batch;
pub(crate) use latent_plan::{MOST_ABSORBED_PROMPT_TOKENS, plan_expansion};
pub use ledger::SequenceId;
pub(crate) use ledger::{Claim, Ledger};
pub use pages::KvPages;
pub(crate) use pages::Owner;
pub use rope::Rope;
pub(crate) use table::{Entries, Lease, TableLayout};
pub use write::{Qkv, rope_and_cache};
