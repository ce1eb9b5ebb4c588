//! All integration tests, as one binary. Run it from the repository root.

#[macro_use]
mod support;

mod adapters;
mod attention;
#[cfg(feature = "cuda")]
mod capture;
mod checkpoint;
mod converted;
mod faults;
#[cfg(feature = "cuda")]
mod fusion;
#[cfg(feature = "cuda")]
mod graphs;
mod layers;
mod models;
mod mutation;
mod ops;
mod recurrent;
mod reference;
mod shards;
mod step;
#[cfg(target_os = "linux")]
mod threads;
