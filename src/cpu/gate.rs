//! The gates on a mixer's output.

use super::float::sigmoid;
use super::kernel::Kernel;
use super::matrices::Matrices;
use super::norm::Norm;
use super::scratch::Scratch;
use super::threads;

pub(crate) struct GatedNorm<'a> {
    /// For one group, or for all of a row's.
    pub weight: &'a [f32],
    pub eps: f32,
    /// Of a group.
    pub width: usize,
    pub gates_first: bool,
}

impl GatedNorm<'_> {
    /// `gate` has a row for each of `x`, which may be wider.
    pub(crate) fn run(&self, x: &mut [f32], gate: &Matrices) {
        let (kernel, cycles) = (Kernel::current(), 2 * x.len());
        let cols = x.len() / gate.rows;
        threads::for_each(x.chunks_mut(cols).enumerate(), cycles, |(row, x)| {
            let gates = &mut *Scratch::new(cols);
            with_simd!(kernel, |simd| {
                gate.read_floats(simd, row, gates);
                if self.gates_first {
                    times_silu(x, gates);
                }
                let weights = self.weight.chunks(self.width).cycle();
                for (group, weight) in x.chunks_mut(self.width).zip(weights) {
                    Norm { weight, eps: self.eps }.normalize(simd, group);
                }
                if !self.gates_first {
                    times_silu(x, gates);
                }
            })
        });
    }
}

#[inline(always)]
fn times_silu(x: &mut [f32], gates: &[f32]) {
    for (value, &gate) in x.iter_mut().zip(gates) {
        *value *= gate * sigmoid(gate);
    }
}

/// `x` has the shape of `gate`.
pub(crate) fn sigmoid_gate(x: &mut [f32], gate: &Matrices) {
    let (kernel, cycles, token_len) = (Kernel::current(), x.len(), gate.rows * gate.cols);
    threads::for_each(x.chunks_mut(token_len).enumerate(), cycles, |(token, x)| {
        let gates = &mut *Scratch::new(token_len);
        with_simd!(kernel, |simd| {
            gate.read_floats(simd, token * gate.rows, gates);
            for (value, &gate) in x.iter_mut().zip(&*gates) {
                *value *= sigmoid(gate);
            }
        })
    });
}
