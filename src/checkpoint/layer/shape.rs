//! The geometry of a stored weight.

use crate::checkpoint::tensors::Stored;
use crate::checkpoint::tensors::submatrix::Submatrix;
use crate::format::limits::MAX_FEATURES;
use candle_core::{DType, Result, Tensor, bail};
use std::ops::Range;

/// The size of a weight in elements, and how it lies in its file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WeightShape {
    /// `None` for a single matrix, which has no axis for it.
    pub matrices: Option<usize>,
    pub rows: usize,
    pub cols: usize,
    /// Stored as `[.., cols, rows]`.
    pub is_transposed: bool,
    /// The rows of the first and of the second half alternate. A read stays within one half.
    pub is_interleaved: bool,
}

impl WeightShape {
    pub(crate) fn matrix(rows: usize, cols: usize) -> Self {
        Self { matrices: None, rows, cols, is_transposed: false, is_interleaved: false }
    }

    pub(crate) fn validate(self) -> Result<()> {
        let Self { rows, cols, .. } = self;
        if ![rows, cols].iter().all(|size| (1..=MAX_FEATURES).contains(size)) {
            bail!("a weight of {rows} x {cols}; expected sizes from 1 to {MAX_FEATURES}")
        }
        Ok(())
    }

    /// The stored shape of a tensor that has `(rows, cols)` entries for each matrix.
    pub(crate) fn stored_dims(self, (rows, cols): (usize, usize)) -> Vec<usize> {
        self.matrices
            .into_iter()
            .chain(if self.is_transposed { [cols, rows] } else { [rows, cols] })
            .collect()
    }

    pub(crate) fn require_fit(self, values: &Stored<'_>) -> Result<()> {
        let per_element = if values.dtype == DType::U8 { 2 } else { 1 };
        if !self.cols.is_multiple_of(per_element) {
            bail!("{}: FP4 with {} columns; expected an even number", values.name, self.cols)
        }
        values.require_dims(&self.stored_dims((self.rows, self.cols / per_element)))
    }

    /// A rectangle of one matrix of such a tensor, as if it were stored plainly.
    pub(crate) fn read(
        self,
        stored: &Stored<'_>,
        matrix: usize,
        size: (usize, usize),
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> Result<Tensor> {
        if self.is_interleaved {
            let (half, start) = (rows.start / (size.0 / 2), rows.start % (size.0 / 2));
            let stored_rows = 2 * start..2 * (start + rows.len());
            let both = Self { is_interleaved: false, ..self }.read(
                stored,
                matrix,
                size,
                stored_rows,
                cols,
            )?;
            return both.reshape((rows.len(), 2, ()))?.get_on_dim(1, half)?.contiguous();
        }
        if self.is_transposed {
            return stored
                .read(Submatrix::new(matrix, (size.1, size.0), cols, rows))?
                .t()?
                .contiguous();
        }
        stored.read(Submatrix::new(matrix, size, rows, cols))
    }
}
