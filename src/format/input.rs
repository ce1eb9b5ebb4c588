//! What a product may or must do to its activations: a policy and a scheme, resolved.

use super::Recipe;

/// The most error that a kernel may add to activations when that makes it faster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ErrorAllowance {
    /// As much as rounding to BF16.
    Bf16,
    /// As much as E4M3 with a dynamic scale for `group` columns; `usize::MAX` is a whole row.
    /// A scheme that clips at `amax_bound` keeps the small values beside an outlier, and a kernel
    /// that rounds to E4M3 must clip there too to do as well. A scheme that rounds to FP4 also
    /// leaves room for rounding the weights to E4M3.
    Fp8 { group: usize, amax_bound: f32, has_fp4_inputs: bool },
}

/// The rounding of a projection's input. A "group" is one expert, or the whole of a linear layer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum InputRounding {
    /// Activations are used as they are.
    Never,
    /// The kernel chooses.
    Within(ErrorAllowance),
    /// Quantized and dequantized with scales from the data. Blocks are one row high. A scale for
    /// the whole tensor (`Fp8Tensor`, or NVFP4's global one) covers the rows that reach a group.
    Dynamic(Recipe),
    /// The same with a calibrated multiplier for each group: the scale of `Fp8Tensor`, or the
    /// global scale of `Nvfp4`. A group that has none is not rounded.
    Calibrated(Recipe, Vec<Option<f32>>),
}
