//! The projections that vLLM and SGLang merge into one matrix as they load.
//!
//! A merged NVFP4 matrix has one global scale, and those servers take it from one of the parts
//! without rescaling the others. So the parts must be quantized with the same global scale.

const GROUPS: [&[&str]; 7] = [
    // The last two are MiniMax-M3's.
    &["q_proj", "k_proj", "v_proj", "index_q_proj", "index_k_proj"],
    &["wq", "wk", "wv"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    // Latent attention, in DeepSeek-V3's names and in V4's.
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["wq_a", "wkv"],
    // Qwen3.5's linear attention.
    &["in_proj_qkv", "in_proj_z"],
];

/// The full names of the other layers that `layer` is merged with, if the model has them.
pub(crate) fn merged_layers(layer: &str) -> Vec<String> {
    let (parent, own) = layer.split_at(layer.rfind('.').map_or(0, |dot| dot + 1));
    let members = GROUPS.into_iter().find(|group| group.contains(&own)).into_iter().flatten();
    members.filter(|&&name| name != own).map(|name| format!("{parent}{name}")).collect()
}
