//! Runs any [`Model`] step by step: its cache, its batches, its graphs and its sampling.
//!
//! A step takes room in the [`store`], is cut into [`pass`]es, and each of those is run or replayed
//! by the [`runner`]. Then the new tokens are committed, or taken back.

mod cache;
mod error;
mod generate;
mod input;
mod layers;
mod model;
mod output;
mod pass;
mod pool;
mod record;
#[cfg(feature = "cuda")]
mod run_ahead;
mod runner;
mod state;
mod store;
mod transaction;

pub use cache::KvCache;
pub use error::CacheError;
pub use input::Input;
pub use model::{Model, Step};
pub use state::{Capacity, State};
