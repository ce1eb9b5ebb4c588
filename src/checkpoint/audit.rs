//! Finds tensors that are stored under a layer and that the layer did not read. Dropping one, such
//! as a shared expert or a routing bias, would change the model's output without an error.

use super::config::QuantConfig;
use super::tensors::Reader;
use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

/// Last parts of names that inference may leave unread: the scales of a quantized KV cache or of
/// attention, caches of RoPE, and what repeats a config or a shape.
const HARMLESS: [&str; 21] = [
    "k_scale",
    "v_scale",
    "kv_scale",
    "q_scale",
    "prob_scale",
    "prob_output_scale",
    "output_scale",
    "k_zero_point",
    "v_zero_point",
    "q_zero_point",
    "output_zero_point",
    "k_bias",
    "v_bias",
    "input_scale_ub",
    "weight_shape",
    "scaled_fp8",
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "_amax",
    "_extra_state",
];

/// Last parts of the names of tensors that move the choice of experts.
const ROUTING: [&str; 4] = ["e_score_correction_bias", "expert_bias", "router_bias", "tid2eid"];

/// A `VarBuilder` cannot list its tensors. Without the files' headers, these are asked for by name.
const WELL_KNOWN: [&str; 12] = [
    "expert_bias",
    "gate.expert_bias",
    "gate.tid2eid",
    "moe_statics.e_score_correction_bias",
    "shared_expert.down_proj.weight",
    "shared_expert.down_proj.weight_packed",
    "shared_expert_gate.weight",
    "shared_mlp.down_proj.weight",
    "shared_mlp.down_proj.weight_packed",
    "fc1_latent_proj.weight",
    "self_attn.q_norm.weight",
    "self_attn.sinks",
];

pub(super) fn is_harmless(name: &str) -> bool {
    // Quark may keep `output_scale` and `output_zero_point` in a module.
    HARMLESS.contains(&last_part(name)) || name.rsplit('.').nth(1) == Some("output_quantizer")
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// What was loaded from under a prefix.
#[derive(Clone, Copy)]
pub(crate) enum Loaded {
    Linear,
    /// An MLP, a MoE layer, or a layer of the decoder.
    Block,
    /// Of a MoE layer, the router alone.
    Router,
    /// Of a MoE layer, the routed experts alone.
    Experts,
}

enum Verdict {
    /// Only this layer could have used the tensor.
    Refuse,
    /// The caller may say that it loads this.
    Neighbour,
    Allow,
}

impl QuantConfig {
    /// The full names of the tensors under `vb` that may matter, and that this [strict](Self::strict)
    /// config has not read through a layer or [`Self::get_plain`]. `vb.get` does not count.
    pub fn unread(&self, vb: &VarBuilder) -> Vec<String> {
        Reader::new(self, vb).unread(&vb.prefix())
    }

    /// Fails with the first of the [`Self::unread`] tensors, if there are any.
    pub fn check_all_read(&self, vb: &VarBuilder) -> Result<()> {
        Reader::new(self, vb).audit(&vb.prefix(), Loaded::Block)
    }

    /// Fails with "`tensor`: the tensor is stored, but `why`", unless
    /// [`Self::with_unused_tensor_warnings`] is off.
    pub fn refuse_unused(&self, tensor: &str, why: &str) -> Result<()> {
        if self.allows_unused {
            return Ok(());
        }
        bail!(
            "{tensor}: the tensor is stored, but {why}. If you load it yourself or mean to leave \
             it out, set `QuantConfig::with_unused_tensor_warnings(false)`"
        )
    }
}

impl Reader<'_> {
    /// Accounts for the module with this full name, which another rank loads.
    pub(crate) fn leave_to_other_ranks(&self, module: &str) {
        self.log.names().extend(self.quant.folder.names_from(&format!("{module}.")).cloned());
    }

    /// The full names of the tensors under the module `prefix` that were not read and may matter.
    pub(crate) fn unread(&self, prefix: &str) -> Vec<String> {
        let (start, folder) = (with_dot(prefix), &self.quant.folder);
        let mut names = BTreeSet::from(WELL_KNOWN.map(|name| format!("{start}{name}")));
        if !self.log.is_renamed.load(Ordering::Relaxed) {
            names.extend(folder.names_from(&start).cloned());
        }
        let read = self.log.names();
        let is_empty =
            |name| folder.headers.get(name).is_some_and(|header| header.bytes.is_empty());
        let matters = |name| !(read.contains(name) || is_harmless(name) || is_empty(name));
        names.iter().filter(|&name| matters(name) && self.stores(name)).cloned().collect()
    }

    /// Refuses what is unread under the module with the full name `prefix`.
    pub(crate) fn audit(&self, prefix: &str, loaded: Loaded) -> Result<()> {
        const WHY: &str =
            "its layer has no use for it; expected a config that describes all of the layer";
        let (start, mut neighbour) = (with_dot(prefix), None);
        for name in self.unread(prefix) {
            match self.verdict(&start, &name, loaded) {
                Verdict::Allow => {}
                Verdict::Neighbour if !self.log.is_strict => neighbour = neighbour.or(Some(name)),
                Verdict::Neighbour | Verdict::Refuse => {
                    bail!("{name}: the tensor is stored, but {WHY}")
                }
            }
        }
        neighbour.map_or(Ok(()), |name| self.quant.refuse_unused(&name, WHY))
    }

    fn verdict(&self, start: &str, name: &str, loaded: Loaded) -> Verdict {
        let module =
            name[start.len()..].split_once('.').map(|(module, _)| format!("{start}{module}."));
        let is_in_own_module = module.as_ref().is_some_and(|module| {
            self.log
                .names()
                .range(module.clone()..)
                .next()
                .is_some_and(|read| read.starts_with(module))
        });
        // At the root of a checkpoint, a tensor outside every module may be anyone's.
        let is_own_parameter = module.is_none() && !start.is_empty();
        let is_routing = ROUTING.contains(&last_part(name));
        match loaded {
            Loaded::Linear if is_own_parameter && !is_routing => Verdict::Refuse,
            Loaded::Block if is_own_parameter || is_in_own_module || is_routing => Verdict::Refuse,
            Loaded::Linear | Loaded::Block => Verdict::Neighbour,
            Loaded::Router if is_in_own_module || is_routing => Verdict::Refuse,
            Loaded::Experts if is_in_own_module && !is_routing => Verdict::Refuse,
            Loaded::Router | Loaded::Experts => Verdict::Allow,
        }
    }
}

fn with_dot(prefix: &str) -> String {
    if prefix.is_empty() { String::new() } else { format!("{prefix}.") }
}
