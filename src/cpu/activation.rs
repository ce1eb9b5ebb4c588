//! An MLP's activation over a row, in loops that the compiler can vectorize.

use super::float::exp;
use super::kernel::Kernel;
use super::matrices::{Matrices, dequantize};
use super::threads;
use crate::format::{Function, FusedActivation};

/// The activation of each row of `x`. A gated one takes its two halves.
pub(crate) fn activate(x: &Matrices, activation: FusedActivation) -> Vec<f32> {
    let (kernel, rows, width) = (Kernel::current(), dequantize(x), x.cols / activation.inputs());
    let mut out = vec![0.; x.total_rows() * width];
    threads::for_each(out.chunks_mut(width).zip(rows.chunks(x.cols)), rows.len(), |(out, row)| {
        out.copy_from_slice(&row[..width]);
        with_simd!(kernel, |_| apply(activation, out, &row[width..]));
    });
    out
}

/// Replaces the gates in `values` by the activation's results. Without a gate, `values` has the up
/// values and `ups` is not read.
#[inline(always)]
pub(super) fn apply(activation: FusedActivation, values: &mut [f32], ups: &[f32]) {
    // Published models use these two. Any other function is chosen anew for each value.
    match activation.function {
        Function::Swish(alpha) => apply_with(
            activation,
            values,
            ups,
            #[inline(always)]
            |x| x / (1. + exp(-alpha * x)),
        ),
        Function::Relu2 => apply_with(activation, values, ups, |x| Function::Relu2.apply(x)),
        function => apply_with(activation, values, ups, |x| function.apply(x)),
    }
}

#[inline(always)]
fn apply_with(
    activation: FusedActivation,
    values: &mut [f32],
    ups: &[f32],
    function: impl Fn(f32) -> f32,
) {
    if activation.gated {
        for (value, &up) in values.iter_mut().zip(ups) {
            let (gate, up) = activation.clamp_and_offset(*value, up);
            *value = function(gate) * up;
        }
    } else {
        for value in values {
            *value = function(*value);
        }
    }
}
