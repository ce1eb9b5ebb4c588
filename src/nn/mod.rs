//! The layers. They choose no kernel and never ask which device they are on.

mod config;
mod dense_experts;
mod dense_moe;
mod embedding;
mod expert_scales;
mod experts;
mod latent_attention;
mod linear;
mod masked_moe;
mod mlp;
mod moe_block;
mod moe_weights;
#[cfg(feature = "nccl")]
mod nccl;
mod pack;
mod parallel;
mod router;
mod sparse_moe;

pub use config::{MoeConfig, MoeSplit};
pub use dense_moe::DenseMoe;
pub use embedding::Embedding;
pub use experts::Experts;
pub use latent_attention::LatentAttention;
pub use linear::{Fp8Linear, LinearLayer, QuantLinear};
pub use masked_moe::MaskedMoe;
pub use mlp::GatedMlp;
#[cfg(feature = "nccl")]
pub use nccl::all_reduce;
pub use parallel::load_layers;
pub use router::Router;
pub use sparse_moe::{Fp8SparseMoe, SparseMoe, SparseMoeLayer};
