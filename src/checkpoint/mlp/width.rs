//! A rank's share of an MLP's width. The down projection sums over that axis, so shares may differ
//! in size, and their columns may be reordered. That keeps scale blocks whole, as the fast kernels need.

use crate::format::Format;
use crate::shard::Shard;
use crate::tensor::{Operand, ScaledTensor};
use crate::weight::{MlpWeights, Weight};
use candle_core::{Result, Tensor};
use std::ops::Range;

/// The columns of a down projection in `format` that `shard` holds.
pub(crate) fn share(format: Option<Format>, width: usize, shard: Shard) -> Result<Range<usize>> {
    let equal = || shard.equal_part(width, 1, "columns");
    let in_blocks = |format: Format| shard.balanced_part(width, format.block().1, "columns");
    match format {
        Some(format @ (Format::Nvfp4 | Format::Mxfp4)) => in_blocks(format),
        // Unlike FP4 blocks, these can be divided if they are too few.
        Some(format @ Format::Mxfp8) => in_blocks(format).or_else(|_| equal()),
        Some(Format::Fp8Tensor | Format::Fp8Channel | Format::Fp8Block { .. }) | None => equal(),
    }
}

/// A cut through square FP8 blocks of `size` has left `mlp` with smaller ones. If only one block
/// was cut, this moves its piece to the end of the width, where it is a ragged last block.
pub(crate) fn with_whole_blocks(
    mlp: MlpWeights,
    size: usize,
    share: &Range<usize>,
) -> Result<MlpWeights> {
    let leading_piece = (share.start.next_multiple_of(size) - share.start).min(share.len());
    let is_cut_twice = (1..share.len()).contains(&leading_piece) && !share.end.is_multiple_of(size);
    if is_cut_twice {
        return Ok(mlp);
    }
    let roll = Roll { size, by: leading_piece % share.len() };
    Ok(MlpWeights {
        gate: mlp.gate.map(|gate| roll.apply(gate, 0)).transpose()?,
        up: roll.apply(mlp.up, 0)?,
        down: roll.apply(mlp.down, 1)?,
    })
}

/// Moves the first `by` entries of the width to its end, and joins the blocks up to `size`.
struct Roll {
    size: usize,
    by: usize,
}

impl Roll {
    fn apply(&self, weight: Weight, axis: usize) -> Result<Weight> {
        let Operand::Scaled(values) = &weight.values else { return Ok(weight) };
        let (rows, cols) = values.format().block();
        let piece = [rows, cols][axis];
        if piece == self.size {
            return Ok(weight);
        }
        let rolled = |tensor: &Tensor, by: usize| tensor.roll(-(by as i32), axis);
        let pieces = rolled(values.scales(), self.by / piece)?.contiguous()?;
        let firsts = (0..pieces.dim(axis)? as u32).step_by(self.size / piece);
        let scales = pieces.index_select(&Tensor::from_iter(firsts, pieces.device())?, axis)?;
        let format = Format::Fp8Block { rows: self.size, cols: self.size };
        let values = ScaledTensor::new(format, rolled(values.codes(), self.by)?, scales, None)?;
        let bias = match &weight.bias {
            Some(bias) if axis == 0 => Some(rolled(bias, self.by)?),
            bias => bias.clone(),
        };
        Ok(Weight { values: values.into(), bias, ..weight })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::{MlpLayout, QuantConfig, Reader};
    use candle_core::{DType, Device};
    use candle_nn::VarBuilder;

    /// The width of each rank's share, and the one format of its three weights.
    fn shares(format: Format, width: usize, world: usize) -> Result<Vec<(usize, Format)>> {
        let ones = |name: &str, dims| {
            (format!("{name}.weight"), Tensor::ones(dims, DType::F32, &Device::Cpu).unwrap())
        };
        let tensors =
            [ones("w1", (width, 128)), ones("w3", (width, 128)), ones("w2", (128, width))];
        let vb = VarBuilder::from_tensors(tensors.into(), DType::F32, &Device::Cpu);
        let quant = QuantConfig::default().with_quantize_on_load(format);
        let read = |rank| {
            let (layout, shard) = (MlpLayout::gated(width, 128), Shard::new(rank, world)?);
            let mlp = Reader::new(&quant, &vb).read_whole_mlp(layout, shard)?;
            let weights = [mlp.gate.as_ref().unwrap(), &mlp.up, &mlp.down];
            let [gate, up, down] = weights.map(|weight| weight.values.format().unwrap());
            assert_eq!((gate, up), (down, down));
            Ok((mlp.checked_dims()?.0, down))
        };
        (0..world).map(read).collect()
    }

    #[test]
    fn a_share_with_one_cut_block_keeps_its_format() -> Result<()> {
        for (width, world) in [(1536, 8), (2560, 8), (256, 8), (256, 2)] {
            let expected = vec![(width / world, Format::FP8_BLOCK); world];
            assert_eq!(shares(Format::FP8_BLOCK, width, world)?, expected);
        }
        Ok(())
    }

    #[test]
    fn mxfp8_is_dealt_in_whole_blocks() -> Result<()> {
        let expected = [160, 192].map(|width| (width, Format::Mxfp8)).repeat(4);
        assert_eq!(shares(Format::Mxfp8, 1408, 8)?, expected);
        Ok(())
    }
}
