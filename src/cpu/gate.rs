//! `gate(g) * up` over a row, with a SiLU that the compiler can vectorize.

use super::float::exp;
use crate::format::Gate;

/// Replaces each `g` of `values` by `gate(g) * up`.
#[inline(always)]
pub(super) fn multiply(gate: Gate, values: &mut [f32], ups: &[f32]) {
    if gate == Gate::Silu {
        for (value, up) in values.iter_mut().zip(ups) {
            *value = *value / (1. + exp(-*value)) * up;
        }
    } else {
        values.iter_mut().zip(ups).for_each(|(value, up)| *value = gate.apply(*value) * up);
    }
}
