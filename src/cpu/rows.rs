//! Some rows of a float matrix as whole F32 vectors, for products whose operands are not packed.

use super::matrices::{Matrices, Values};
use super::simd::{LANES, Lanes, Simd, Upcoming};
use std::ops::Range;

pub(super) const FETCH_STEPS: usize = 4;

/// A multiple of [`LANES`] rows.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    vectors: &'a [Lanes],
    /// Vectors from one row to the next.
    stride: usize,
}

impl<'a> Rows<'a> {
    /// The first `cols` columns of `rows`, with rows of zeros after them. They are borrowed if they
    /// have that form already, and otherwise converted into `buffer`. Nothing else is read.
    #[inline(always)]
    pub(super) fn read(
        simd: impl Simd,
        matrix: &Matrices<'a>,
        rows: Range<usize>,
        cols: usize,
        buffer: &'a mut [Lanes],
    ) -> Self {
        let is_whole = (rows.len() | cols | matrix.cols).is_multiple_of(LANES);
        if let (Values::F32(values), true) = (matrix.values, is_whole) {
            let values = &values[rows.start * matrix.cols..rows.end * matrix.cols];
            return Self { vectors: values.as_chunks().0, stride: matrix.cols / LANES };
        }
        if cols != matrix.cols || !cols.is_multiple_of(LANES) {
            return Self::filled(
                rows,
                cols,
                buffer,
                #[inline(always)]
                |row, out| matrix.read_floats(simd, row, out),
            );
        }
        let (vectors, stride) = Self::padded(rows.len(), cols, buffer);
        matrix.read_floats(simd, rows.start, vectors[..rows.len() * stride].as_flattened_mut());
        Self { vectors, stride }
    }

    /// The same for rows that `fill` writes into `buffer`, one at a time.
    #[inline(always)]
    pub(super) fn filled(
        rows: Range<usize>,
        cols: usize,
        buffer: &'a mut [Lanes],
        fill: impl Fn(usize, &mut [f32]),
    ) -> Self {
        let (vectors, stride) = Self::padded(rows.len(), cols, buffer);
        for (row, out) in rows.zip(vectors.chunks_exact_mut(stride)) {
            out[stride - 1] = [0.; LANES];
            fill(row, &mut out.as_flattened_mut()[..cols]);
        }
        Self { vectors, stride }
    }

    /// Room for so many rows and for the rows of zeros after them, and its stride.
    #[inline(always)]
    fn padded(rows: usize, cols: usize, buffer: &mut [Lanes]) -> (&mut [Lanes], usize) {
        let stride = cols.div_ceil(LANES);
        let vectors = &mut buffer[..rows.next_multiple_of(LANES) * stride];
        vectors[rows * stride..].fill([0.; LANES]);
        (vectors, stride)
    }

    /// Each row, which may go on past the columns that were asked for.
    #[inline(always)]
    pub(super) fn iter(self) -> std::slice::ChunksExact<'a, Lanes> {
        self.vectors.chunks_exact(self.stride)
    }

    /// The first `len` vectors of a row.
    #[inline(always)]
    pub(super) fn row(self, row: usize, len: usize) -> &'a [Lanes] {
        &self.vectors[row * self.stride..][..len]
    }

    /// The dot products of `x` with the first [`LANES`] rows, one to a lane. It takes
    /// [`FETCH_STEPS`] of `upcoming`.
    #[inline(always)]
    pub(super) fn dots<S: Simd>(self, simd: S, x: &[Lanes], upcoming: &mut Upcoming) -> S::Vector {
        let mut quarters = [simd.splat(0); 4];
        for (quarter, first) in quarters.iter_mut().zip([0, 4, 8, 12]) {
            upcoming.fetch_some();
            let row = |offset: usize| self.row(first + offset, x.len());
            let (rows, mut sums) = ([row(0), row(1), row(2), row(3)], [simd.splat(0); 4]);
            for (index, x) in x.iter().enumerate() {
                for (sum, row) in sums.iter_mut().zip(rows) {
                    *sum = simd.mul_add(simd.load_lanes(x), simd.load_lanes(&row[index]), *sum);
                }
            }
            *quarter = add_quadruples(simd, sums);
        }
        add_quadruples(simd, quarters)
    }
}

/// The sums of every four neighbouring lanes of the vectors, in their order.
#[inline(always)]
fn add_quadruples<S: Simd>(simd: S, [a, b, c, d]: [S::Vector; 4]) -> S::Vector {
    simd.add_pairs(simd.add_pairs(a, b), simd.add_pairs(c, d))
}
