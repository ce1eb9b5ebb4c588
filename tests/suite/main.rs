//! All integration tests, as one binary. Run it from the repository root.

#[macro_use]
mod support;

mod layers;
mod ops;
mod reference;
