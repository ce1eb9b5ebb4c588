//! Applies rotary position embeddings.

use crate::models::architecture::Rope;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::rotary_emb::{rope_i, rope_thd};
use std::ops::Range;

/// The rotation of the tokens of one pass.
pub(super) struct Rotation {
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
}

impl Rotation {
    /// Made for each pass, so that a long context costs no table.
    pub(super) fn new(
        rope: &Rope,
        positions: Range<usize>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let table = |function: fn(f32) -> f32| {
            let row = |position| rope.frequencies.iter().map(move |f| position as f32 * f);
            let values = positions.clone().flat_map(row).map(|x| function(x) * rope.amplitude);
            let shape = (positions.len(), rope.frequencies.len());
            Tensor::from_vec(values.collect(), shape, &Device::Cpu)?
                .to_dtype(dtype)?
                .to_device(device)
        };
        Ok(Self { cos: table(f32::cos)?, sin: table(f32::sin)?, interleaved: rope.interleaved })
    }

    /// Rotates `x [tokens, heads, width]`.
    pub(super) fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let (rotated, width) = (2 * self.cos.dim(1)?, x.dim(2)?);
        if rotated < width {
            let rest = x.narrow(2, rotated, width - rotated)?.contiguous()?;
            return Tensor::cat(&[self.apply(&x.narrow(2, 0, rotated)?)?, rest], 2);
        }
        if self.interleaved {
            let by_head = x.transpose(0, 1)?.contiguous()?.unsqueeze(0)?;
            return rope_i(&by_head, &self.cos, &self.sin)?.squeeze(0)?.transpose(0, 1);
        }
        rope_thd(&x.contiguous()?.unsqueeze(0)?, &self.cos, &self.sin)?.squeeze(0)
    }
}
