//! Values to codes and scales, and the rounding of activations, which goes there and back.

use super::matrices::{Matrices, Values, of_matrix};
use super::threads;
use crate::format::element::Element;
use crate::format::{BlockScale, Format, Gate, GlobalScale, Recipe, magnitude_bits};
use half::{bf16, f16};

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
            _ => Self::given(recipe, 1.),
        }
    }

    #[inline(always)]
    fn block_scale(&self, amax: f32) -> BlockScale {
        match self.recipe.format {
            Format::Fp8Tensor => BlockScale { divisor: self.tensor.multiplier, code: 0 },
            _ => self.recipe.block_scale(amax, self.tensor),
        }
    }

    /// Replaces each value of a row by what its code stands for.
    #[inline(always)]
    pub(super) fn round(&self, row: &mut [f32]) {
        let element = self.recipe.format.element();
        for block in row.chunks_mut(self.recipe.format.block().1) {
            let scale = self.block_scale(amax(block)).divisor;
            block.iter_mut().for_each(|x| *x = element.decode(element.encode(*x, scale)) * scale);
        }
    }
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub(super) fn amax(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |max, &value| max.max(magnitude_bits(value))))
}

impl Quantizer<'_> {
    pub(crate) fn run(&self, x: &Matrices) -> Quantized {
        let format = self.recipe.format;
        let cols = if self.silu_mul { x.cols / 2 } else { x.cols };
        let row_bytes = cols / format.element().per_byte();
        // The one block of `Fp8Tensor` has its scale beforehand, so its rows need not go together.
        let height = if format == Format::Fp8Tensor { 1 } else { format.block().0.min(x.rows) };
        let width = format.block().1.min(cols);
        let (bands, blocks) = (x.rows.div_ceil(height), cols.div_ceil(width));
        let dynamic =
            self.given_scale.is_none().then(|| Scaler::dynamic(self.recipe, || tensor_amax(x)));

        let mut codes = vec![0; x.total_rows() * row_bytes];
        let mut scales = vec![BlockScale { divisor: 0., code: 0 }; x.count * bands * blocks];
        let tasks =
            codes.chunks_mut(x.rows * row_bytes).flat_map(|m| m.chunks_mut(height * row_bytes));
        let tasks = tasks.zip(scales.chunks_mut(blocks)).enumerate();
        threads::for_each(tasks, x.total_rows() * x.cols, |(index, (codes, scales))| {
            let (matrix, row) = (index / bands, index % bands * height);
            if self.counts.is_some_and(|counts| row >= counts[matrix]) {
                return;
            }
            let given =
                || Scaler::given(self.recipe, of_matrix(self.given_scale.unwrap_or(&[1.]), matrix));
            let scaler = dynamic.unwrap_or_else(given);
            let mut values = vec![0.; x.cols];
            let mut maxima = vec![0; blocks];
            let rows = (matrix * x.rows + row..).take(codes.len() / row_bytes);
            for row in rows.clone() {
                self.read_row(x, row, &mut values);
                for (max, block) in maxima.iter_mut().zip(values[..cols].chunks(width)) {
                    *max = amax(block).to_bits().max(*max);
                }
            }
            for (scale, max) in scales.iter_mut().zip(maxima) {
                *scale = scaler.block_scale(f32::from_bits(max));
            }
            for (row, codes) in rows.zip(codes.chunks_mut(row_bytes)) {
                self.read_row(x, row, &mut values);
                let element = format.element();
                for (col, &value) in values[..cols].iter().enumerate() {
                    let code = element.encode(value, scales[col / width].divisor);
                    match element {
                        Element::E4M3 => codes[col] = code,
                        Element::E2M1 => codes[col / 2] |= code << (col % 2 * 4),
                    }
                }
            }
        });
        if format == Format::Fp8Tensor {
            scales.truncate(1);
        }
        Quantized { codes, scales, global_scale: dynamic.map_or(1., |s| s.tensor.multiplier) }
    }

    #[inline(always)]
    fn read_row(&self, x: &Matrices, row: usize, out: &mut [f32]) {
        x.read_row(row, out);
        if self.silu_mul {
            let (gates, ups) = out.split_at_mut(x.cols / 2);
            for (gate, up) in gates.iter_mut().zip(ups) {
                let product = Gate::Silu.apply(*gate) * *up;
                *gate = match x.values {
                    Values::F16(_) => f16::from_f32(product).to_f32(),
                    Values::Bf16(_) => bf16::from_f32(product).to_f32(),
                    _ => product,
                };
            }
        }
    }
}

fn tensor_amax(x: &Matrices) -> f32 {
    let mut maxima = vec![0.; x.total_rows()];
    threads::for_each(maxima.iter_mut().enumerate(), x.total_rows() * x.cols, |(row, max)| {
        let mut values = vec![0.; x.cols];
        x.read_row(row, &mut values);
        *max = amax(&values);
    });
    amax(&maxima)
}
