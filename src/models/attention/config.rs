//! The config keys that shape attention.

use super::rope::Rope;
use crate::format::limits::MAX_FEATURES;
use crate::models::bias::Bias;
use crate::models::family::Family;
use crate::models::keys::Keys;
use candle_core::{Result, bail};

const MAX_HEADS: usize = 1 << 12;
const MAX_HEAD_WIDTH: usize = 1 << 12;

#[derive(Clone, Debug)]
pub(crate) struct AttentionConfig {
    pub(super) heads: usize,
    pub(super) kind: Kind,
    pub(super) bias: Bias,
    /// Multiplies the scores.
    pub(super) scale: f64,
    pub(super) rope: Rope,
    pub(super) window: Option<usize>,
    /// For each layer, whether the window applies.
    pub(super) slides: Vec<bool>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Grouped(GroupedSizes),
    Latent(LatentSizes),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct GroupedSizes {
    pub kv_heads: usize,
    pub width: usize,
    /// Qwen3 normalizes each head of the queries and keys.
    pub normed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct LatentSizes {
    pub q_rank: Option<usize>,
    pub kv_rank: usize,
    /// The channels of a query or key that are not rotated, and those that are.
    pub plain_width: usize,
    pub rope_width: usize,
    pub value_width: usize,
}

impl AttentionConfig {
    pub(crate) fn new(family: Family, keys: &Keys, hidden: usize, layers: usize) -> Result<Self> {
        let heads = keys.size("num_attention_heads", MAX_HEADS)?;
        let (kind, rope, scale) = if family.is_deepseek() {
            let sizes = LatentSizes::new(keys)?;
            let interleaved = family == Family::DeepseekV2 || keys.flag("rope_interleave")?;
            let rope = Rope::new(keys, sizes.rope_width, interleaved)?;
            let width = (sizes.plain_width + sizes.rope_width) as f64;
            let scale = rope.deepseek_score_factor / width.sqrt();
            (Kind::Latent(sizes), rope, scale)
        } else {
            let sizes = GroupedSizes::new(family, keys, hidden, heads)?;
            let scale = match family {
                Family::GraniteMoe => keys.positive("attention_multiplier")?,
                _ => 1. / (sizes.width as f64).sqrt(),
            };
            (Kind::Grouped(sizes), Rope::new(keys, sizes.width, false)?, scale)
        };
        let window = match family {
            Family::Qwen3 | Family::Qwen3Moe if !keys.flag("use_sliding_window")? => None,
            Family::Qwen3 | Family::Qwen3Moe | Family::Mixtral => {
                keys.optional_size("sliding_window", usize::MAX)?
            }
            _ => None,
        };
        let slides = match family {
            Family::Qwen3 => qwen3_sliding_layers(keys, layers, window.is_some())?,
            _ => vec![window.is_some(); layers],
        };
        let bias = match family {
            Family::Mixtral => Bias::Never,
            _ => Bias::by_key(keys, "attention_bias")?,
        };
        Ok(Self { heads, kind, bias, scale, rope, window, slides })
    }
}

impl GroupedSizes {
    fn new(family: Family, keys: &Keys, hidden: usize, heads: usize) -> Result<Self> {
        let kv_heads = keys.optional_size("num_key_value_heads", heads)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            bail!("`num_key_value_heads` is {kv_heads}; expected a divisor of the {heads} heads")
        }
        let width = keys.optional_size("head_dim", MAX_HEAD_WIDTH)?.unwrap_or(hidden / heads);
        if !(1..=MAX_HEAD_WIDTH).contains(&width) {
            bail!(
                "`hidden_size` over `num_attention_heads` is {width}; expected 1 to {MAX_HEAD_WIDTH}"
            )
        }
        Ok(Self { kv_heads, width, normed: matches!(family, Family::Qwen3 | Family::Qwen3Moe) })
    }
}

impl LatentSizes {
    fn new(keys: &Keys) -> Result<Self> {
        Ok(Self {
            q_rank: keys.optional_size("q_lora_rank", MAX_FEATURES)?,
            kv_rank: keys.size("kv_lora_rank", MAX_FEATURES)?,
            plain_width: keys.size("qk_nope_head_dim", MAX_HEAD_WIDTH)?,
            rope_width: keys.size("qk_rope_head_dim", MAX_HEAD_WIDTH)?,
            value_width: keys.size("v_head_dim", MAX_HEAD_WIDTH)?,
        })
    }
}

fn qwen3_sliding_layers(keys: &Keys, layers: usize, has_window: bool) -> Result<Vec<bool>> {
    let Some(types) = keys.optional::<Vec<String>>("layer_types")? else {
        let first = if has_window { keys.required("max_window_layers")? } else { layers };
        return Ok((0..layers).map(|layer| layer >= first).collect());
    };
    if types.len() != layers {
        bail!("`layer_types` has {} entries; expected one for each of {layers} layers", types.len())
    }
    let slides = |name: &String| match name.as_str() {
        "full_attention" => Ok(false),
        "sliding_attention" if has_window => Ok(true),
        _ => bail!(
            "`layer_types` has `{name}`; expected full_attention, or sliding_attention together \
             with `use_sliding_window` and `sliding_window`"
        ),
    };
    types.iter().map(slides).collect()
}
