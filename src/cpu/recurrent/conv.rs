//! The short causal convolution. Its state is a sequence's last `taps - 1` inputs, the oldest first.

use super::Span;
use crate::cpu::float::sigmoid;
use crate::cpu::kernel::Kernel;
use crate::cpu::matrices::Matrices;
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::{LANES, Simd, prefetch_l2};
use crate::cpu::threads;
use crate::format::limits::MAX_CONV_TAPS;

/// Their sums are still in L1 for the activation.
const RUN_CHANNELS: usize = 256;

pub(crate) struct Conv<'a> {
    /// `[taps, channels]`, the oldest tap first.
    pub weight: &'a [f32],
    pub bias: &'a [f32],
}

impl Conv<'_> {
    /// The rows of `x` may be wider than those of `out`.
    pub(crate) fn run(&self, x: &Matrices, spans: &[Span], pool: &mut [f32], out: &mut [f32]) {
        let (kernel, channels) = (Kernel::current(), self.bias.len());
        let rows = spans.iter().flat_map(|span| span.rows.clone().map(move |row| (span, row)));
        let cycles = 2 * out.len();
        threads::for_each(rows.zip(out.chunks_mut(channels)), cycles, |((span, row), out)| {
            let buffers = &mut *Scratch::new(self.weight.len());
            with_simd!(kernel, |simd| {
                let mut inputs = [&[][..]; MAX_CONV_TAPS];
                for (tap, buffer) in buffers.chunks_mut(channels).enumerate() {
                    inputs[tap] = self.input(simd, (x, pool), span, row + tap, buffer);
                }
                self.convolve(simd, &inputs[..=self.held()], out)
            })
        });

        for span in spans {
            for &save in &span.saves {
                with_simd!(kernel, |simd| self.save(simd, x, span, save, pool));
            }
        }
    }

    /// Writes the inputs before the row `end` to `state`.
    #[inline(always)]
    fn save(
        &self,
        simd: impl Simd,
        x: &Matrices,
        span: &Span,
        (end, state): (usize, usize),
        pool: &mut [f32],
    ) {
        let (channels, held) = (self.bias.len(), self.held());
        let place = |state: usize, index: usize| (state * held + index) * channels;
        // The span's own tokens push as many out of the state before it, which may be the same one.
        let tokens = (end - span.rows.start).min(held);
        pool.copy_within(place(span.before, tokens)..place(span.before, held), place(state, 0));
        let newest = &mut pool[place(state, held - tokens)..place(state, held)];
        for (row, to) in (end - tokens..).zip(newest.chunks_mut(channels)) {
            x.read_floats(simd, row, to);
        }
    }

    /// The inputs in a state.
    fn held(&self) -> usize {
        self.weight.len() / self.bias.len() - 1
    }

    /// The input that lies [`Self::held`] tokens before `row`, from `x` or from the span's state.
    #[inline(always)]
    fn input<'a>(
        &self,
        simd: impl Simd,
        (x, pool): (&Matrices<'a>, &'a [f32]),
        span: &Span,
        row: usize,
        buffer: &'a mut [f32],
    ) -> &'a [f32] {
        let (index, held) = (row - span.rows.start, self.held());
        if index < held {
            &pool[(span.before * held + index) * buffer.len()..][..buffer.len()]
        } else {
            x.floats(simd, row - held, buffer)
        }
    }

    /// One token's outputs, from an input for each tap.
    #[inline(always)]
    fn convolve(&self, simd: impl Simd, inputs: &[&[f32]], out: &mut [f32]) {
        let channels = out.len();
        for (first, out) in (0..).step_by(RUN_CHANNELS).zip(out.chunks_mut(RUN_CHANNELS)) {
            let (vectors, rest) = out.as_chunks_mut::<LANES>();
            let first_of_rest = first + vectors.len() * LANES;
            for (col, lanes) in (first..).step_by(LANES).zip(vectors) {
                let mut sums = lanes_at(simd, self.bias, col);
                // Only the newest input is not yet in a cache.
                prefetch_l2(inputs[inputs.len() - 1].as_ptr(), (col + 3 * RUN_CHANNELS) / LANES);
                for (tap, input) in inputs.iter().enumerate() {
                    let weights = lanes_at(simd, self.weight, tap * channels + col);
                    sums = simd.mul_add(lanes_at(simd, input, col), weights, sums);
                }
                *lanes = simd.to_lanes(sums);
            }
            for (col, sum) in (first_of_rest..).zip(rest) {
                let taps = inputs.iter().zip(self.weight.chunks(channels));
                *sum = taps
                    .fold(self.bias[col], |sum, (input, weights)| sum + input[col] * weights[col]);
            }
            for sum in out {
                *sum *= sigmoid(*sum);
            }
        }
    }
}

#[inline(always)]
fn lanes_at<S: Simd>(simd: S, values: &[f32], first: usize) -> S::Vector {
    simd.load_lanes(&values[first..first + LANES].as_chunks().0[0])
}
