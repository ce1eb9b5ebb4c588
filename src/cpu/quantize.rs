//! Quantizes values to codes and scales, and fake-quantizes activations: to codes and back.

use super::float::amax;
use super::kernel::Kernel;
use super::matrices::{Matrices, Values, of_matrix};
use super::scratch::Scratch;
use super::{activation, threads};
use crate::format::element::Element;
use crate::format::{BlockScale, Format, FusedActivation, GlobalScale, Recipe};
use half::{bf16, f16};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) struct Quantizer<'a> {
    pub recipe: Recipe,
    /// The scale of `Fp8Tensor` or the global scale of `Nvfp4`: one, or one for each matrix.
    pub given_scale: Option<&'a [f32]>,
    /// The rows to read of each matrix.
    pub counts: Option<&'a [usize]>,
    /// Whether to quantize `silu(first half) * second half` of each row.
    pub silu_mul: bool,
}

pub(crate) struct Quantized {
    pub codes: Vec<u8>,
    pub scales: Vec<BlockScale>,
    pub global_scale: f32,
}

/// A recipe and, where its format has one, the scale of the whole tensor.
#[derive(Clone, Copy)]
pub(super) struct Scaler {
    recipe: Recipe,
    tensor: GlobalScale,
}

impl Scaler {
    pub(super) fn given(recipe: Recipe, scale: f32) -> Self {
        Self { recipe, tensor: GlobalScale::from_multiplier(scale) }
    }

    /// `amax` is called only if the format needs the largest magnitude of the whole tensor.
    pub(super) fn dynamic(recipe: Recipe, amax: impl FnOnce() -> f32) -> Self {
        match recipe.format {
            Format::Fp8Tensor => {
                Self::given(recipe, recipe.block_scale(amax(), GlobalScale::ONE).divisor)
            }
            Format::Nvfp4 => Self { recipe, tensor: recipe.global_scale(amax()) },
            Format::Fp8Channel | Format::Fp8Block { .. } | Format::Mxfp8 | Format::Mxfp4 => {
                Self::given(recipe, 1.)
            }
        }
    }

    #[inline(always)]
    fn block_scale(&self, amax: f32) -> BlockScale {
        match self.recipe.format {
            Format::Fp8Tensor => BlockScale { divisor: self.tensor.multiplier, code: 0 },
            Format::Fp8Channel
            | Format::Fp8Block { .. }
            | Format::Mxfp8
            | Format::Nvfp4
            | Format::Mxfp4 => self.recipe.block_scale(amax, self.tensor),
        }
    }

    /// Replaces each value of a row by what its code stands for.
    #[inline(always)]
    pub(super) fn round(&self, row: &mut [f32]) {
        let element = self.recipe.format.element();
        for block in row.chunks_mut(self.recipe.format.block().1) {
            let scale = self.block_scale(amax(block)).divisor;
            for value in block {
                *value = element.decode(element.encode(*value, scale)) * scale;
            }
        }
    }
}

/// [`amax`] over the rows that `read` gives.
pub(super) fn largest_magnitude(
    rows: Range<usize>,
    cols: usize,
    read: impl Fn(usize, &mut [f32]) + Sync,
) -> f32 {
    let (kernel, max) = (Kernel::current(), AtomicU32::new(0));
    threads::for_each(rows.clone(), rows.len() * cols / 4, |row| {
        let mut values = Scratch::new(cols);
        read(row, &mut values);
        max.fetch_max(with_simd!(kernel, |_| amax(&values)).to_bits(), Ordering::Relaxed);
    });
    f32::from_bits(max.into_inner())
}

/// [`amax`] over all of `x`.
pub(crate) fn largest_magnitude_of(x: &Matrices) -> f32 {
    let kernel = Kernel::current();
    let read = |row, out: &mut [f32]| with_simd!(kernel, |_| x.read_row(row, out));
    largest_magnitude(0..x.total_rows(), x.cols, read)
}

/// One row of blocks: the rows that share their scales.
struct BlockRow<'a> {
    first_row: usize,
    codes: &'a mut [u8],
    scales: &'a mut [BlockScale],
}

impl Quantizer<'_> {
    pub(crate) fn run(&self, x: &Matrices) -> Quantized {
        let (kernel, format) = (Kernel::current(), self.recipe.format);
        let cols = self.cols(x);
        let row_bytes = cols / format.element().per_byte();
        // The one block of `Fp8Tensor` has its scale beforehand, so its rows need not go together.
        let height = if format == Format::Fp8Tensor { 1 } else { format.block().0.min(x.rows) };
        let (block_rows, blocks) = (x.rows.div_ceil(height), cols.div_ceil(format.block().1));
        let scalers: Vec<_> = match self.given_scale {
            Some(scales) => scales.iter().map(|&scale| Scaler::given(self.recipe, scale)).collect(),
            None => vec![Scaler::dynamic(self.recipe, || largest_magnitude_of(x))],
        };

        let mut codes = vec![0; x.total_rows() * row_bytes];
        let mut scales = vec![BlockScale { divisor: 0., code: 0 }; x.count * block_rows * blocks];
        let tasks =
            codes.chunks_mut(x.rows * row_bytes).flat_map(|m| m.chunks_mut(height * row_bytes));
        let tasks = tasks.zip(scales.chunks_mut(blocks)).enumerate();
        threads::for_each(tasks, x.total_rows() * cols, |(index, (codes, scales))| {
            let (matrix, row) = (index / block_rows, index % block_rows * height);
            if self.counts.is_none_or(|counts| row < counts[matrix]) {
                let block_row = BlockRow { first_row: matrix * x.rows + row, codes, scales };
                let scaler = of_matrix(&scalers, matrix);
                // Loops over blocks this short are only vectorized when their length is a constant.
                match format.block().1.min(cols.max(32)) {
                    16 => with_simd!(kernel, |_| self.encode(x, block_row, scaler, 16)),
                    32 => with_simd!(kernel, |_| self.encode(x, block_row, scaler, 32)),
                    width => with_simd!(kernel, |_| self.encode(x, block_row, scaler, width)),
                }
            }
        });
        if format == Format::Fp8Tensor {
            scales.truncate(1);
        }
        Quantized { codes, scales, global_scale: scalers[0].tensor.multiplier }
    }

    fn cols(&self, x: &Matrices) -> usize {
        if self.silu_mul { x.cols / 2 } else { x.cols }
    }

    #[inline(always)]
    fn encode(&self, x: &Matrices, block_row: BlockRow, scaler: Scaler, width: usize) {
        let (element, cols) = (self.recipe.format.element(), self.cols(x));
        let row_bytes = cols / element.per_byte();
        let rows = block_row.first_row..block_row.first_row + block_row.codes.len() / row_bytes;
        let padded = block_row.scales.len() * width;
        let mut scratch = Scratch::new(padded + x.cols.max(padded));
        let (divisors, values) = scratch.split_at_mut(padded);

        // Until all rows are read, the divisor of a scale holds its block's largest magnitude.
        for row in rows.clone().rev() {
            self.read_row(x, row, values);
            for (scale, block) in block_row.scales.iter_mut().zip(values.chunks_exact(width)) {
                scale.divisor = amax(&[scale.divisor, amax(block)]);
            }
        }
        for scale in block_row.scales.iter_mut() {
            *scale = scaler.block_scale(scale.divisor);
        }
        self.recipe.search(block_row.scales, values, scaler.tensor);
        for (scale, divisors) in block_row.scales.iter().zip(divisors.chunks_exact_mut(width)) {
            divisors.fill(scale.divisor);
        }
        for (row, codes) in rows.zip(block_row.codes.chunks_mut(row_bytes)) {
            if row != block_row.first_row {
                self.read_row(x, row, values);
            }
            encode_row(element, values, divisors, codes);
        }
    }

    /// Fills the rest of `out` with zeros.
    #[inline(always)]
    fn read_row(&self, x: &Matrices, row: usize, out: &mut [f32]) {
        x.read_row(row, &mut out[..x.cols]);
        let (values, rest) = out.split_at_mut(self.cols(x));
        if self.silu_mul {
            activation::apply(FusedActivation::SWIGLU, values, rest);
            match x.values {
                Values::F16(_) => values.iter_mut().for_each(|v| {
                    let rounded = f16::from_f32(*v).to_f32();
                    *v = if rounded.is_infinite() { *v } else { rounded };
                }),
                Values::Bf16(_) => values.iter_mut().for_each(|v| *v = bf16::from_f32(*v).to_f32()),
                Values::F32(_) | Values::Scaled(_) => {}
            }
        }
        rest.fill(0.);
    }
}

#[inline(always)]
fn encode_row(element: Element, values: &[f32], divisors: &[f32], codes: &mut [u8]) {
    match element {
        Element::E4M3 => {
            for ((code, &value), &divisor) in codes.iter_mut().zip(values).zip(divisors) {
                *code = Element::E4M3.encode(value, divisor);
            }
        }
        Element::E2M1 => {
            let pairs = values.as_chunks().0.iter().zip(divisors.as_chunks().0);
            for (code, (&[low, high], &[divisor, _])) in codes.iter_mut().zip(pairs) {
                *code =
                    Element::E2M1.encode(low, divisor) | Element::E2M1.encode(high, divisor) << 4;
            }
        }
    }
}
