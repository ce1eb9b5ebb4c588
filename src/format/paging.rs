//! How a KV cache is cut into pages, and where a step's tokens lie in them.

use super::Fp8Rows;

/// The tokens in one page of a KV cache.
pub(crate) const PAGE_TOKENS: usize = 64;

/// A sequence with up to this many new tokens is decoding: its attention is bound by reading the
/// cache. With more it is a prompt, which is bound by arithmetic.
const MOST_DECODING_TOKENS: usize = 8;

/// What a KV cache holds for each token of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub(crate) kv_heads: usize,
    pub(crate) key_width: usize,
    pub(crate) value_width: usize,
    /// The values are the first channels of the keys, and take no memory of their own.
    pub(crate) is_latent: bool,
    /// The bits of each side's F32 scale, if the cache is FP8.
    fp8_scales: Option<[u32; 2]>,
}

/// One of a layer's pools. A latent cache has only the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Keys,
    Values,
}

impl KvShape {
    /// A key and a value for each of `kv_heads` heads.
    pub fn new(kv_heads: usize, key_width: usize, value_width: usize) -> Self {
        Self { kv_heads, key_width, value_width, is_latent: false, fp8_scales: None }
    }

    /// The cache of multi-head latent attention (MLA): one vector that all heads share. Its first
    /// `rank` channels are the latent, which is both key and value. The others are the rotated key.
    pub fn latent(rank: usize, rope_width: usize) -> Self {
        let key_width = rank.saturating_add(rope_width);
        Self { kv_heads: 1, key_width, value_width: rank, is_latent: true, fp8_scales: None }
    }

    /// Holds the keys and values in E4M3, at about half of the memory of 16 bits.
    ///
    /// Each head of each token gets a power of two of its own, so nothing is ever clipped. The scales
    /// are a checkpoint's `k_scale` and `v_scale`, or else 1. A latent cache takes the first for both.
    pub fn with_fp8(self, key_scale: f32, value_scale: f32) -> Self {
        let scales = [key_scale, if self.is_latent { key_scale } else { value_scale }];
        Self { fp8_scales: Some(scales.map(f32::to_bits)), ..self }
    }

    pub(crate) fn fp8_scales(self) -> Option<[f32; 2]> {
        self.fp8_scales.map(|scales| scales.map(f32::from_bits))
    }

    /// Of a row in the pool that holds `side`.
    pub(crate) fn width(self, side: Side) -> usize {
        if side == Side::Keys || self.is_latent { self.key_width } else { self.value_width }
    }

    pub(crate) fn fp8_rows(self, side: Side) -> Option<Fp8Rows> {
        self.fp8_scales().map(|scales| Fp8Rows::new(self.width(side), scales[side as usize]))
    }
}

/// The sizes of multi-head latent attention, with their names in DeepSeek's configs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentSizes {
    /// `num_attention_heads`
    pub heads: usize,
    /// `kv_lora_rank`
    pub rank: usize,
    /// `qk_nope_head_dim`
    pub plain_width: usize,
    /// `qk_rope_head_dim`
    pub rope_width: usize,
    /// `v_head_dim`
    pub value_width: usize,
}

/// The new tokens of one sequence in a step.
#[derive(Clone, Debug)]
pub struct BatchEntry {
    pub(crate) pages: Vec<u32>,
    pub(crate) past: usize,
    pub(crate) tokens: usize,
    /// The kernel for single queries takes these tokens, not the one for prompts.
    pub(crate) is_decoding: bool,
    /// Repeats the last tokens of the entry before it, and writes nothing to the cache.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) is_padding: bool,
}

impl BatchEntry {
    /// `tokens` new tokens follow `past` cached ones. Token `i` of the sequence is row `i % 64` of
    /// page `pages[i / 64]`.
    pub fn new(pages: impl Into<Vec<u32>>, past: usize, tokens: usize) -> Self {
        let is_decoding = is_decoding(tokens);
        Self { pages: pages.into(), past, tokens, is_decoding, is_padding: false }
    }

    /// Padding that repeats the last `tokens` of this entry's new tokens.
    pub(crate) fn repeated(&self, tokens: usize) -> Self {
        Self { past: self.end() - tokens, tokens, is_padding: true, ..self.clone() }
    }

    /// The sequence's length after the step.
    pub(crate) fn end(&self) -> usize {
        self.past.saturating_add(self.tokens)
    }

    pub(crate) fn positions(&self) -> std::ops::Range<usize> {
        self.past..self.end()
    }

    /// The row of a token among the rows of all pages.
    pub(crate) fn slot(&self, position: usize) -> usize {
        self.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }
}

pub(crate) fn is_decoding(new_tokens: usize) -> bool {
    new_tokens <= MOST_DECODING_TOKENS
}

/// The first page that the token at `position` attends to, and any later token may.
pub(crate) fn first_visible_page(position: usize, window: usize) -> usize {
    (position + 1).saturating_sub(window) / PAGE_TOKENS
}
