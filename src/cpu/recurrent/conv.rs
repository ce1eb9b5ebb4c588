//! The short causal convolution. Its state is a sequence's last `taps - 1` inputs, the oldest first.

use super::Span;
use crate::cpu::float::sigmoid;
use crate::cpu::kernel::Kernel;
use crate::cpu::matrices::Matrices;
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::Simd;
use crate::cpu::threads;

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
            let input = &mut *Scratch::new(channels);
            with_simd!(kernel, |simd| {
                out.copy_from_slice(self.bias);
                for (tap, weights) in self.weight.chunks(channels).enumerate() {
                    self.read(simd, (x, pool), span, row + tap, input);
                    for ((sum, value), weight) in out.iter_mut().zip(&*input).zip(weights) {
                        *sum += value * weight;
                    }
                }
                for sum in out {
                    *sum *= sigmoid(*sum);
                }
            })
        });

        // In this order a state can replace the one that it is shifted out of.
        let (input, held) = (&mut *Scratch::new(channels), self.held());
        for span in spans {
            for &(end, state) in &span.saves {
                for index in 0..held {
                    with_simd!(kernel, |simd| self.read(simd, (x, pool), span, end + index, input));
                    pool[(state * held + index) * channels..][..channels].copy_from_slice(input);
                }
            }
        }
    }

    /// The inputs in a state.
    fn held(&self) -> usize {
        self.weight.len() / self.bias.len() - 1
    }

    /// The input that lies [`Self::held`] tokens before `row`, from `x` or from the span's state.
    #[inline(always)]
    fn read(
        &self,
        simd: impl Simd,
        (x, pool): (&Matrices, &[f32]),
        span: &Span,
        row: usize,
        out: &mut [f32],
    ) {
        let (index, held) = (row - span.rows.start, self.held());
        if index < held {
            out.copy_from_slice(&pool[(span.before * held + index) * out.len()..][..out.len()]);
        } else {
            x.read_floats(simd, row - held, out);
        }
    }
}
