//! Where a decoder's tensors are in a checkpoint, and what else may lie beside them.

use super::architecture::Architecture;
use super::config::DecoderConfig;
use crate::QuantConfig;
use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use std::collections::BTreeMap;

/// Words in the names of modules that a language model runs without.
const OTHER_MODULES: [&str; 13] = [
    "vision",
    "visual",
    "image",
    "video",
    "audio",
    "projector",
    "multi_modal",
    "mtp",
    "nextn",
    "rotary",
    "medusa",
    "v_head",
    "value_head",
];

/// The name of the language model in a multimodal wrapper.
const WRAPPED: &str = "language_model";

/// The body, which holds `layers` and the final norm, the embedding, and the output layer.
pub(super) struct Prefixes {
    pub body: &'static str,
    pub embedding: String,
    pub head: String,
}

impl Prefixes {
    /// The body and the head of a plain model, and of the two kinds of multimodal wrapper. The
    /// last two are Nemotron's.
    const LAYOUTS: [(&str, &str); 5] = [
        ("model", "lm_head"),
        ("model.language_model", "lm_head"),
        ("language_model.model", "language_model.lm_head"),
        ("backbone", "lm_head"),
        ("language_model.backbone", "language_model.lm_head"),
    ];

    pub(super) fn find(config: &DecoderConfig, quant: &QuantConfig, vb: &VarBuilder) -> Self {
        let has = |layer: &str| quant.has_layer(&vb.pp(layer));
        let Architecture { embedding_name, final_norm_name, .. } = &config.architecture;
        let is_body = |(body, _): &(&str, &str)| has(&format!("{body}.{final_norm_name}"));
        let layout = Self::LAYOUTS.into_iter().find(is_body);
        let (body, head) = layout.unwrap_or(Self::LAYOUTS[0]);
        let (embedding, head) = (format!("{body}.{embedding_name}"), head.to_owned());
        // As in transformers, a tie supplies whichever of the two is not stored.
        match (config.tied, has(&embedding), has(&head)) {
            (true, _, false) => Self { body, head: embedding.clone(), embedding },
            (true, false, true) => Self { body, embedding: head.clone(), head },
            _ => Self { body, embedding, head },
        }
    }

    /// Accounts for the tensors outside the decoder's layers, once the strict `quant` has read the
    /// embedding, the final norm and the output layer. Each layer accounts for its own.
    pub(super) fn audit(
        &self,
        config: &DecoderConfig,
        quant: &QuantConfig,
        vb: &VarBuilder,
    ) -> Result<()> {
        let (root, body) = (vb.prefix(), format!("{}.", vb.pp(self.body).prefix()));
        let layers = format!("{body}layers.");
        let has =
            |layer: usize, name| quant.has_layer(&vb.pp(self.body).pp("layers").pp(layer).pp(name));
        // All that a multimodal wrapper holds outside its language model serves other inputs.
        let is_wrapped = self.body.contains(WRAPPED);
        let is_other_module = |name: &str| {
            OTHER_MODULES.iter().any(|word| name.contains(word))
                || is_wrapped && !name.contains(WRAPPED)
        };
        // Without the files' headers nothing lists a further layer, so it is asked for by name.
        let next = config.layers + config.prediction_layers;
        let first_norm = config.architecture.branches().find_map(|branch| branch.norm);
        let probe = first_norm.filter(|&norm| has(next, norm));
        let probe = probe.map(|norm| format!("{layers}{next}.{norm}.weight"));
        let (mut further, mut outside) = (BTreeMap::new(), None);
        for name in quant.unread(vb).into_iter().chain(probe) {
            let index = name.strip_prefix(&layers).and_then(|rest| rest.split('.').next());
            match index.and_then(|index| index.parse::<usize>().ok()) {
                Some(index) if index < config.layers => {}
                Some(index) => drop(further.entry(index).or_insert(name)),
                None if is_other_module(&name[root.len()..]) => {}
                None if name.starts_with(&body) => bail!(
                    "{name}: the tensor is stored, but this model type has no use for it; \
                     expected a checkpoint that fits its config"
                ),
                None => outside = outside.or(Some(name)),
            }
        }
        // Where prediction layers are known by their input, the config's count of them is not
        // needed, and would hide an ordinary layer before them.
        let predicts = |index: &usize| has(*index, "eh_proj");
        let first_known = further.keys().copied().find(predicts);
        let is_ordinary = |index: &usize| {
            !predicts(index) && (*index >= next || first_known.is_some_and(|first| *index < first))
        };
        if let Some((_, name)) = further.iter().find(|(index, _)| is_ordinary(index)) {
            let why = format!(
                "`num_hidden_layers` is {}; expected it to count every layer",
                config.layers
            );
            quant.refuse_unused(name, &why)?;
        }
        let why = "the decoder has no use for it; expected a causal language model";
        outside.map_or(Ok(()), |name| quant.refuse_unused(&name, why))
    }
}
