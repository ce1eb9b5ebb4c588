//! Loading: every dialect and spelling, stacked experts, refusals, and the crate's own backend.

mod backend;
mod comfy;
mod experts;
pub mod fixture;
mod folders;
mod index;
mod on_load;
mod paths;
mod refusals;
mod single_files;
mod spellings;
mod tensors;
mod unused;
