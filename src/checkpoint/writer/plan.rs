//! Decides, from names and shapes alone, which tensors are quantized and which file each goes to.

use super::dialect::group_size;
use super::source::Item;
use crate::format::{Format, merged_layers};
use candle_core::{DType, Error, Result, bail};
use fancy_regex::Regex;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

/// Each output file takes about this many bytes of the source, which bounds the memory in use.
const FILE_BYTES: usize = 2 << 30;

/// Layers that stay plain for their name, or for that of a module above them.
const PLAIN: [&str; 6] = [
    r"router|(^|\.)gate\.|(^|[._])(gate|gating)$",
    r"embed|(^|[._])head$",
    // Tables that are looked up or added, and norms with a row for each head.
    r"(^|[._])(emb|pos|positions?|positional|table|codebook|wte|wpe|bias|norm)(\.\d+)?$",
    r"[._](rel|relative|pos|pe|emb)_(q|k|v|query|key|value)$",
    // DeltaNet's decays and update strengths, and Gemma's embeddings for each layer.
    r"\.in_proj_(a|b|ba)$|\.per_layer_projection$",
    // Servers hold this input of a prediction layer as a plain matrix.
    r"\.eh_proj$",
];

/// The parts of a language model that read other media, and a diffusion model's autoencoder. They
/// stay plain, unless they are all there is.
const TOWERS: &str = r"vision|visual|audio|sound|projector|(^|\.)(vae|first_stage_model)\.";

/// Outside `layers.`, a matrix counts as a linear layer only in a numbered block, and only if it has
/// a bias or one of these names. An embedding has the same shape and the same `weight`.
const NUMBERED_BLOCK: &str = r"(^|\.)\d+\.";
const LINEAR: &str = concat!(
    r"[._](q|k|v|o|kv|qkv|query|key|value|out|wi|wo|w[123qkv]|dense|proj|fc|lin|linear|mlp|ffn?)",
    r"_?\d*(\.\d+)?$"
);

/// With the layers that servers merge, the usual projections, which are quantized whatever their shape.
const PROJECTIONS: &str = concat!(
    r"\.((o|in|out|down|qkv|gate_up|q_b|kv_b|fc\d_latent)_proj|in_proj_qkvz|w2|wo|",
    r"(in|out)put_linear)$"
);

/// A matrix with this many inputs for each output, or more, is taken for a gate.
const GATE_ASPECT: usize = 8;

/// Sets [`Item::quantize`].
pub fn choose(items: &mut [Item], skip: &[Regex]) -> Result<()> {
    let matches = |pattern: &Regex, item: &Item| {
        item.layer().is_some_and(|layer| pattern.is_match(layer).unwrap_or(false))
    };
    for pattern in skip {
        if !items.iter().any(|item| matches(pattern, item)) {
            bail!("the pattern to skip, `{pattern}`, matches no layer")
        }
    }
    let compile = |pattern: &str| Regex::new(pattern).map_err(Error::wrap);
    let (plain, projections) = (compile(&PLAIN.join("|"))?, compile(PROJECTIONS)?);
    let (towers, block, linear) = (compile(TOWERS)?, compile(NUMBERED_BLOCK)?, compile(LINEAR)?);
    let (expert_counts, biases) = (expert_counts(items), bias_sizes(items));
    let is_candidate = |item: &Item| {
        let (Some(layer), &[.., outputs, inputs]) = (item.layer(), &*item.dims) else {
            return false;
        };
        let is_linear = layer.contains("layers.")
            || matches(&block, item) && (biases.contains_key(layer) || matches(&linear, item));
        // Families name their routers and gates freely. These decide much, and weigh little.
        let is_projection = matches(&projections, item) || !merged_layers(layer).is_empty();
        let is_gate =
            !is_projection && (outputs * GATE_ASPECT <= inputs || expert_counts.contains(&outputs));
        is_linear && !is_gate && !matches(&plain, item)
    };
    let has_body = items.iter().any(|item| is_candidate(item) && !matches(&towers, item));
    for item in items.iter_mut() {
        let is_skipped = skip.iter().any(|pattern| matches(pattern, item));
        item.quantize = is_candidate(item) && !is_skipped && !(has_body && matches(&towers, item));
        let Some(layer) = item.quantized_layer() else { continue };
        if !matches!(item.dtype, DType::BF16 | DType::F16 | DType::F32) {
            bail!("{} is {:?}; expected BF16, F16 or F32", item.name, item.dtype)
        }
        if let Some(size) = biases.get(layer).filter(|&&size| size != item.dims[0]) {
            bail!(
                "{layer} has the shape {:?} and a bias of {size}, like GPT-2's transposed layers; \
                 expected [outputs, inputs]",
                item.dims
            )
        }
    }
    if !items.iter().any(|item| item.quantize) {
        bail!("the model has no layer to quantize")
    }
    Ok(())
}

/// Refuses a layer that the dialect of `format` cannot hold.
pub fn check_columns(item: &Item, format: Format) -> Result<()> {
    if let (Some(layer), [.., columns], Some(group)) =
        (item.quantized_layer(), &*item.dims, group_size(format))
        && !columns.is_multiple_of(group)
    {
        bail!(
            "{layer} has {columns} columns, and compressed-tensors needs a multiple of {group} for \
             {format}; skip the layer"
        )
    }
    Ok(())
}

/// By the name of the layer.
fn bias_sizes(items: &[Item]) -> HashMap<String, usize> {
    let size = |item: &Item| {
        Some((item.name.strip_suffix(".bias")?.to_owned(), item.dims.iter().product()))
    };
    items.iter().filter_map(size).collect()
}

/// The numbers of experts that the model's blocks have.
fn expert_counts(items: &[Item]) -> HashSet<usize> {
    let mut counts = HashMap::new();
    for (block, index) in items.iter().filter_map(Item::expert) {
        let count = counts.entry(block).or_default();
        *count = usize::max(*count, index + 1);
    }
    counts.into_values().collect()
}

/// The layers that a reader must not expect to be quantized.
pub fn plain_layers(items: &[Item]) -> Vec<String> {
    let plain = items.iter().filter(|item| !item.quantize).filter_map(Item::layer);
    // A tied head has no tensor, and is a layer all the same.
    let layers = plain.filter(|&layer| layer != "lm_head").chain(["lm_head"]).map(String::from);
    // In transformers, the experts of a block are one module.
    layers.chain(plain_blocks(items).into_iter().map(|block| format!("{block}.experts"))).collect()
}

/// The MoE blocks in which no expert is quantized.
pub fn plain_blocks<'a>(items: &'a [Item]) -> BTreeSet<&'a str> {
    let blocks = |quantize| {
        let items = items.iter().filter(|item| item.quantize == quantize);
        items.filter_map(|item| Some(item.expert()?.0)).collect::<BTreeSet<_>>()
    };
    &blocks(false) - &blocks(true)
}

/// The name of each output file, and its run of `items`.
pub fn files(items: &[Item]) -> Vec<(String, Range<usize>)> {
    let (mut runs, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (index, item) in items.iter().enumerate() {
        bytes += item.bytes();
        if bytes >= FILE_BYTES || index + 1 == items.len() {
            runs.push(start..index + 1);
            (start, bytes) = (index + 1, 0);
        }
    }
    let count = runs.len();
    let name = |number| match count {
        1 => "model.safetensors".into(),
        _ => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    (1..).map(name).zip(runs).collect()
}
