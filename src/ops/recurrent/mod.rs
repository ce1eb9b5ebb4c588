//! The ops of recurrent layers, and the states that they carry from one step to the next.

mod conv;
mod scan;
mod state;

pub use conv::ShortConv;
pub use scan::{Scan, ScanInput};
pub use state::Recurrent;
pub(crate) use state::{Spans, StatePool, Written};
