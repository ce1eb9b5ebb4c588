//! All integration tests, as one binary. Run it from the repository root.

#[macro_use]
mod support;

#[cfg(feature = "cuda")]
mod graphs;
mod layers;
mod models;
mod ops;
mod reference;
