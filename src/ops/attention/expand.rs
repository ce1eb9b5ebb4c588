//! Multi-head latent attention (MLA) for prompts. Once each head's key and value are made from the
//! latent, attention takes under a third of the arithmetic that it takes on the latent itself.

use super::fp8_rows::load_rows;
use super::write::{Part, Writer};
use super::{Attention, Batch, KvPages};
use crate::format::{KvShape, Side};
use crate::ops::gather_rows;
use candle_core::{Result, Tensor, bail};

impl Attention {
    /// Attention over a latent cache with queries that are not absorbed, which suits prompts.
    ///
    /// `q` is `[tokens, heads, plain width + rotated width]`. `expand` is `kv_b_proj`: it maps
    /// latents `[n, rank]` to `[n, heads * (plain width + value width)]`. It gets every token of the
    /// batch's sequences, so the call's scratch memory grows with their lengths, and a step with it
    /// has no CUDA graph. [`LatentAttention`](crate::LatentAttention) calls it only where it pays.
    pub fn forward_expanded(
        &self,
        q: &Tensor,
        pages: &KvPages,
        batch: &Batch,
        expand: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let table = self.table_in(pages, batch)?;
        let KvShape { key_width, value_width: rank, is_latent: true, .. } = pages.shape else {
            bail!("the KV cache has keys and values; expected a latent one to expand")
        };
        let rope_width = key_width - rank;
        let (heads, plain_width) = match *q.dims() {
            [_, heads, width] if heads > 0 && width > rope_width => (heads, width - rope_width),
            _ => bail!("q has shape {:?}; expected [tokens, heads, over {rope_width}]", q.dims()),
        };
        let expansion = table.expansion()?;
        let cached = match pages.shape.fp8_rows(Side::Keys) {
            Some(format) => load_rows(&pages.keys, format, &expansion.slots, pages.dtype)?,
            None => gather_rows(&pages.keys.flatten_to(2)?, &expansion.slots, 1.)?,
        };
        let (keys, expanded) = (cached.dim(0)?, expand(&cached.narrow(1, 0, rank)?)?);
        let value_width = match *expanded.dims() {
            [rows, cols] if rows == keys && cols % heads == 0 && cols / heads > plain_width => {
                cols / heads - plain_width
            }
            _ => bail!(
                "the expanded latents have shape {:?}; expected [{keys}, {heads} * ({plain_width} + value width)]",
                expanded.dims()
            ),
        };
        let expanded = expanded.reshape((keys, heads, ()))?;
        let k_rope = cached.narrow(1, rank, rope_width)?.unsqueeze(1)?;
        let mut k_parts = vec![Part::new("k", &expanded.narrow(2, 0, plain_width)?, None, false)];
        k_parts.extend(
            (rope_width > 0).then(|| Part::new("the rotated part of k", &k_rope, None, false)),
        );
        let v = expanded.narrow(2, plain_width, value_width)?;

        let shape = KvShape::new(heads, plain_width + rope_width, value_width);
        let pool = KvPages::new(shape, expansion.pages, cached.dtype(), &table.device)?;
        let mut writer = Writer::new(None, &pool, &expansion.whole);
        writer.add_to_cache(k_parts, Some(Part::new("v", &v, None, false)))?;
        writer.run((0, 0))?;
        self.forward(q, &pool, &Batch::of_table(expansion.new.clone()))
    }
}
