//! Where a decoder's tensors are in a checkpoint, and what else may lie beside them.

use super::config::DecoderConfig;
use crate::checkpoint::Reader;
use candle_core::{Result, bail};

/// Words in the names of modules that a language model runs without.
const OTHER_MODULES: [&str; 11] = [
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
];

/// The body, which holds `layers` and `norm`, the embedding, and the output layer.
pub(super) struct Prefixes {
    pub body: &'static str,
    pub embedding: String,
    pub head: String,
}

impl Prefixes {
    /// The body and the head of a plain model, and of the two kinds of multimodal wrapper.
    const LAYOUTS: [(&str, &str); 3] = [
        ("model", "lm_head"),
        ("model.language_model", "lm_head"),
        ("language_model.model", "language_model.lm_head"),
    ];

    pub(super) fn find(config: &DecoderConfig, reader: &Reader<'_>) -> Self {
        let has = |layer: &str| reader.has_layer(&reader.path(layer));
        let layout = Self::LAYOUTS.into_iter().find(|(body, _)| has(&format!("{body}.norm")));
        let (body, head) = layout.unwrap_or(Self::LAYOUTS[0]);
        let (embedding, head) = (format!("{body}.embed_tokens"), head.to_owned());
        // As in transformers, a tie supplies whichever of the two is not stored.
        match (config.tied, has(&embedding), has(&head)) {
            (true, _, false) => Self { body, head: embedding.clone(), embedding },
            (true, false, true) => Self { body, embedding: head.clone(), head },
            _ => Self { body, embedding, head },
        }
    }

    /// Accounts for the tensors outside the decoder's layers, once `reader` has seen the embedding,
    /// the final norm and the output layer load. Each layer accounts for its own.
    pub(super) fn audit(&self, config: &DecoderConfig, reader: &Reader<'_>) -> Result<()> {
        let (root, body) = (reader.path(""), reader.path(&format!("{}.", self.body)));
        let layers = format!("{body}layers.");
        let predicts = |index: usize| {
            index < config.layers + config.prediction_layers
                || reader.has_layer(&format!("{layers}{index}.eh_proj"))
        };
        let (mut extra_layers, mut outside) = (Vec::new(), Vec::new());
        for name in reader.unread(&root) {
            let index = name.strip_prefix(&layers).and_then(|rest| rest.split('.').next());
            match index.and_then(|index| index.parse::<usize>().ok()) {
                Some(index) if index < config.layers || predicts(index) => {}
                Some(_) => extra_layers.push(name),
                None if OTHER_MODULES.iter().any(|word| name[root.len()..].contains(word)) => {}
                None if name.starts_with(&body) => bail!(
                    "{name}: the tensor is stored, but this model type has no use for it; \
                     expected a checkpoint that fits its config"
                ),
                None => outside.push(name),
            }
        }
        let too_few =
            format!("`num_hidden_layers` is {}, so the decoder does not use", config.layers);
        reader.quant.warn_of_unused(&extra_layers[..extra_layers.len().min(1)], &too_few);
        reader.quant.warn_of_unused(&outside, "the decoder does not use");
        Ok(())
    }
}
