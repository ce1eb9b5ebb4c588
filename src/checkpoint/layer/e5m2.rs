//! E5M2 weights with a scale. No kernel takes E5M2, so they are widened.

use super::names::LayerNames;
use super::scales::{TensorScales, refuse_reciprocals};
use super::shape::WeightShape;
use crate::checkpoint::tensors::{Reader, Stored};
use candle_core::{DType, Result, bail};

/// The values in F32.
pub(super) fn scaled_e5m2<'a>(
    reader: &Reader<'_>,
    names: &LayerNames,
    (codes, scale): (&Stored<'_>, &Stored<'_>),
    shape: WeightShape,
) -> Result<Stored<'a>> {
    // A config that is accepted has declared E4M3 or FP4.
    let is_fp8 = match names.comfy {
        Some(description) => description.blocks.is_none(),
        None => reader.quant.scheme.rules.is_empty(),
    };
    if !is_fp8 || names.global_scale.is_some() || scale.elem_count() != 1 {
        bail!(
            "{}: the dtype is E5M2; expected it only under one scale, and where no other format \
             is declared",
            codes.name
        )
    }
    shape.require_fit(codes)?;
    if !reader.quant.allows_large_scales {
        refuse_reciprocals(scale)?;
    }
    let scale = TensorScales::read(scale, shape)?.weight_scale(shape, 0, &(0..shape.rows))?;
    Stored::loaded(&codes.name, codes.whole()?.to_dtype(DType::F32)?.broadcast_mul(&scale)?)
}
