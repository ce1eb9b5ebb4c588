//! Borrowed operands of any type, read a row at a time as F32.

use super::kernel::Kernel;
use super::simd::{LANES, Line, Simd, Upcoming, prefetch_l2};
use super::threads;
use crate::format::element::{Element, decode_e2m1, decode_e4m3, decode_e8m0};
use crate::format::{Format, ScaleType};
use bytemuck::{cast_ref, cast_slice};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::ops::Range;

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

    /// The elements as they are stored, and the bytes that a row takes.
    #[inline(always)]
    fn bytes(&self) -> (&'a [u8], usize) {
        match self.values {
            Values::F32(values) => (cast_slice(values), 4 * self.cols),
            Values::F16(values) => (cast_slice(values), 2 * self.cols),
            Values::Bf16(values) => (cast_slice(values), 2 * self.cols),
            Values::Scaled(scaled) => (scaled.codes, scaled.codes.len() / self.total_rows()),
        }
    }

    /// The elements of a row as they are stored.
    pub(super) fn row_bytes(&self, row: usize) -> &'a [u8] {
        let (all, len) = self.bytes();
        &all[row * len..][..len]
    }

    /// Rows that the hardware cannot guess, to be fetched in so many steps.
    #[inline(always)]
    pub(super) fn upcoming(&self, rows: Range<usize>, steps: usize) -> Upcoming<'a> {
        let (all, len) = self.bytes();
        Upcoming::new(all.get(rows.start * len..rows.end * len).unwrap_or_default(), steps)
    }

    /// Asks L2 for `len` floats of a row, which need not exist.
    #[inline(always)]
    pub(super) fn prefetch(&self, (row, col): (usize, usize), len: usize) {
        let (all, row_len) = self.bytes();
        let size = if matches!(self.values, Values::F32(_)) { 4 } else { 2 };
        let start = all.as_ptr().wrapping_add(row * row_len + col * size);
        for line in 0..(len * size).div_ceil(size_of::<Line>()) {
            prefetch_l2(start, line);
        }
    }

    /// One matrix of the stack.
    pub(super) fn get(&self, matrix: usize) -> Self {
        fn share<T>(all: &[T], matrix: usize, count: usize) -> &[T] {
            &all[all.len() / count * matrix..][..all.len() / count]
        }
        let values = match self.values {
            Values::F32(values) => Values::F32(share(values, matrix, self.count)),
            Values::F16(values) => Values::F16(share(values, matrix, self.count)),
            Values::Bf16(values) => Values::Bf16(share(values, matrix, self.count)),
            Values::Scaled(all) => Values::Scaled(Scaled {
                codes: share(all.codes, matrix, self.count),
                scales: if all.has_one_scale() {
                    all.scales
                } else {
                    share(all.scales, matrix, self.count)
                },
                global: &all.global[matrix.min(all.global.len() - 1)..][..1],
                ..all
            }),
        };
        Self { count: 1, values, ..*self }
    }

    /// Fills `out` with floats from the start of a row on. It is faster than [`Self::read_row`] for F16.
    #[inline(always)]
    pub(super) fn read_floats(&self, simd: impl Simd, row: usize, out: &mut [f32]) {
        self.read_floats_at(simd, (row, 0), out);
    }

    /// The same in place if they are F32, and otherwise in `buffer`.
    #[inline(always)]
    pub(super) fn floats<'b>(&self, simd: impl Simd, row: usize, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if let Values::F32(values) = self.values {
            return &values[row * self.cols..][..buffer.len()];
        }
        self.read_floats(simd, row, buffer);
        buffer
    }

    /// [`Self::read_floats`] from any column on.
    #[inline(always)]
    pub(super) fn read_floats_at(
        &self,
        simd: impl Simd,
        (row, col): (usize, usize),
        out: &mut [f32],
    ) {
        let range = row * self.cols + col..row * self.cols + col + out.len();
        match self.values {
            Values::F32(values) => out.copy_from_slice(&values[range]),
            Values::F16(values) => widen_f16(simd, &values[range], out),
            Values::Bf16(values) => widen_bf16(&values[range], out),
            Values::Scaled(_) => unreachable!("attention and norms take no quantized input"),
        }
    }

    #[inline(always)]
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        let range = row * self.cols..(row + 1) * self.cols;
        match self.values {
            Values::F32(values) => out.copy_from_slice(&values[range]),
            Values::F16(values) => values[range].convert_to_f32_slice(out),
            Values::Bf16(values) => widen_bf16(&values[range], out),
            Values::Scaled(scaled) => {
                decode_row(scaled.format.element(), self.row_bytes(row), out);
                let (first, global) = (self.first_scale(&scaled, row), self.global(&scaled, row));
                for (block, out) in (first..).zip(out.chunks_mut(scaled.format.block().1)) {
                    let scale = scaled.scale(block) * global;
                    for value in out {
                        *value *= scale;
                    }
                }
            }
        }
    }

    /// The index of the scale of the first block of `row`.
    pub(super) fn first_scale(&self, scaled: &Scaled, row: usize) -> usize {
        if scaled.has_one_scale() {
            return 0;
        }
        let (grid_rows, grid_cols) = scaled.format.scale_grid(self.rows, self.cols);
        (row / self.rows * grid_rows + row % self.rows / scaled.format.block().0) * grid_cols
    }

    pub(super) fn global(&self, scaled: &Scaled, row: usize) -> f32 {
        of_matrix(scaled.global, row / self.rows)
    }
}

/// The entry for `matrix` of a list that has one entry, or one for each matrix.
pub(super) fn of_matrix<T: Copy>(entries: &[T], matrix: usize) -> T {
    entries[matrix.min(entries.len() - 1)]
}

#[inline(always)]
fn widen_bf16(values: &[bf16], out: &mut [f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        *out = f32::from_bits(u32::from(value.to_bits()) << 16);
    }
}

#[inline(always)]
fn widen_f16(simd: impl Simd, values: &[f16], out: &mut [f32]) {
    let ((values, rest), (out, out_rest)) = (values.as_chunks::<LANES>(), out.as_chunks_mut());
    for (out, values) in out.iter_mut().zip(values) {
        *out = simd.to_lanes(simd.load_f16(cast_ref(values)));
    }
    for (out, value) in out_rest.iter_mut().zip(rest) {
        *out = value.to_f32();
    }
}

#[inline(always)]
fn decode_row(element: Element, codes: &[u8], out: &mut [f32]) {
    match element {
        Element::E4M3 => {
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = decode_e4m3(code);
            }
        }
        Element::E2M1 => {
            for (out, &codes) in out.as_chunks_mut().0.iter_mut().zip(codes) {
                *out = [decode_e2m1(codes), decode_e2m1(codes >> 4)];
            }
        }
    }
}

impl Scaled<'_> {
    /// Whether all matrices of a stack share one scale.
    fn has_one_scale(&self) -> bool {
        self.format == Format::Fp8Tensor && self.scales.len() == size_of::<f32>()
    }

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
    let (kernel, cycles) = (Kernel::current(), out.len());
    threads::for_each(out.chunks_mut(x.cols).enumerate(), cycles, |(row, out)| {
        with_simd!(kernel, |_| x.read_row(row, out));
    });
    out
}

/// A type that results are rounded to.
pub(crate) trait Float: bytemuck::Pod + Send {
    fn round_all(values: &[f32], out: &mut [Self]);
}

impl Float for f32 {
    #[inline(always)]
    fn round_all(values: &[f32], out: &mut [Self]) {
        out.copy_from_slice(values);
    }
}

impl Float for f16 {
    #[inline(always)]
    fn round_all(values: &[f32], out: &mut [Self]) {
        out.convert_from_f32_slice(values);
    }
}

impl Float for bf16 {
    /// `half`'s own loop is not inlined, so it would not be compiled for the kernel's instructions.
    #[inline(always)]
    fn round_all(values: &[f32], out: &mut [Self]) {
        for (out, &value) in out.iter_mut().zip(values) {
            *out = Self::from_f32(value);
        }
    }
}

/// Rounds to F16 or BF16.
pub(crate) fn narrow<T: Float>(values: &[f32]) -> Vec<T> {
    const CHUNK: usize = 1 << 14;
    let (mut out, kernel) = (vec![T::zeroed(); values.len()], Kernel::current());
    let chunks = out.chunks_mut(CHUNK).zip(values.chunks(CHUNK));
    threads::for_each(chunks, values.len(), |(out, values)| {
        with_simd!(kernel, |_| T::round_all(values, out))
    });
    out
}
