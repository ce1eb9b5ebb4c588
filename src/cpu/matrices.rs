//! Borrowed operands of any type, read a row at a time as F32.

use super::threads;
use crate::format::element::{Element, decode_e4m3, decode_e8m0};
use crate::format::{Format, ScaleType};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// A contiguous stack of matrices. Rows are numbered through the whole stack.
#[derive(Clone, Copy)]
pub(crate) struct Matrices<'a> {
    pub count: usize,
    pub rows: usize,
    pub cols: usize,
    pub values: Values<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
    Scaled(Scaled<'a>),
}

#[derive(Clone, Copy)]
pub(crate) struct Scaled<'a> {
    pub format: Format,
    pub codes: &'a [u8],
    /// The bytes of the scales, of whichever type the format has.
    pub scales: &'a [u8],
    /// One number, or one for each matrix. 1 for formats that have none.
    pub global: &'a [f32],
}

impl<'a> Matrices<'a> {
    /// A vector counts as one row.
    pub(crate) fn new(dims: &[usize], values: Values<'a>) -> Self {
        let mut sizes = dims.iter().copied().rev();
        let (cols, rows) = (sizes.next().unwrap_or(1), sizes.next().unwrap_or(1));
        Self { count: sizes.product(), rows, cols, values }
    }

    pub(super) fn total_rows(&self) -> usize {
        self.count * self.rows
    }

    #[inline(always)]
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        let range = row * self.cols..(row + 1) * self.cols;
        match self.values {
            Values::F32(values) => out.copy_from_slice(&values[range]),
            Values::F16(values) => values[range].convert_to_f32_slice(out),
            Values::Bf16(values) => values[range].convert_to_f32_slice(out),
            Values::Scaled(scaled) => {
                let element = scaled.format.element();
                let codes = &scaled.codes[range.start / element.per_byte()..];
                let width = scaled.format.block().1.min(self.cols);
                let (first_scale, global) =
                    (self.first_scale(&scaled, row), self.global(&scaled, row));
                for (block, out) in out.chunks_mut(width).enumerate() {
                    let scale = scaled.scale(first_scale + block) * global;
                    for (col, out) in (block * width..).zip(out) {
                        let code = match element {
                            Element::E4M3 => codes[col],
                            Element::E2M1 => codes[col / 2] >> (col % 2 * 4),
                        };
                        *out = element.decode(code) * scale;
                    }
                }
            }
        }
    }

    /// The index of the scale of the first block of `row`.
    pub(super) fn first_scale(&self, scaled: &Scaled, row: usize) -> usize {
        if scaled.format == Format::Fp8Tensor && scaled.scales.len() == size_of::<f32>() {
            return 0;
        }
        let (grid_rows, grid_cols) = scaled.format.scale_grid(self.rows, self.cols);
        (row / self.rows * grid_rows + row % self.rows / scaled.format.block().0) * grid_cols
    }

    pub(super) fn global(&self, scaled: &Scaled, row: usize) -> f32 {
        of_matrix(scaled.global, row / self.rows)
    }
}

/// The entry for `matrix` of a list that has one number, or one for each matrix.
pub(super) fn of_matrix(numbers: &[f32], matrix: usize) -> f32 {
    numbers[matrix.min(numbers.len() - 1)]
}

impl Scaled<'_> {
    #[inline(always)]
    pub(super) fn scale(&self, index: usize) -> f32 {
        match self.format.scale_type() {
            ScaleType::F32 => f32::from_ne_bytes(self.scales.as_chunks().0[index]),
            ScaleType::E8M0 => decode_e8m0(self.scales[index]),
            ScaleType::E4M3 => decode_e4m3(self.scales[index]),
        }
    }
}

pub(crate) fn dequantize(x: &Matrices) -> Vec<f32> {
    let mut out = vec![0.; x.total_rows() * x.cols];
    let steps = out.len();
    threads::for_each(out.chunks_mut(x.cols).enumerate(), steps, |(row, out)| x.read_row(row, out));
    out
}

/// Rounds to F16 or BF16.
pub(crate) fn narrow<T: bytemuck::Pod + Send>(values: &[f32]) -> Vec<T>
where
    [T]: HalfFloatSliceExt,
{
    const CHUNK: usize = 1 << 14;
    let mut out = vec![T::zeroed(); values.len()];
    let chunks = out.chunks_mut(CHUNK).zip(values.chunks(CHUNK));
    threads::for_each(chunks, values.len(), |(out, values)| out.convert_from_f32_slice(values));
    out
}
