//! Rectangles of stored tensors, and how a loader asks the crate's own backend for them.
//!
//! A `VarBuilder` hides its backend and casts whatever it hands out, so the two talk through tensor
//! names: `NAME#header` gives one element, broadcast to the stored dtype and shape, and
//! `NAME#offset,stride,rows,cols` gives that submatrix as it is stored. `NAME#e5m2` exists if the
//! tensor is E5M2, and `NAME#description` is what the headers say of a weight of ComfyUI's. No other
//! backend has such names.

use candle_core::{Result, Tensor};
use std::ops::Range;

/// `rows` runs of `cols` elements, `stride` apart, from element `offset` of a flattened tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Submatrix {
    pub offset: usize,
    pub stride: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Submatrix {
    /// A rectangle of matrix `index` in a stack of matrices of `size`.
    pub(crate) fn new(
        index: usize,
        size: (usize, usize),
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> Self {
        let offset = (index * size.0 + rows.start) * size.1 + cols.start;
        Self { offset, stride: size.1, rows: rows.len(), cols: cols.len() }
    }

    /// The submatrix as `[rows, cols]`, copied only if its runs do not touch.
    pub(crate) fn of(self, tensor: &Tensor) -> Result<Tensor> {
        let first_col = self.offset.checked_rem(self.stride).unwrap_or(0);
        let whole_rows =
            tensor.flatten_all()?.narrow(0, self.offset - first_col, self.rows * self.stride)?;
        whole_rows.reshape((self.rows, self.stride))?.narrow(1, first_col, self.cols)?.contiguous()
    }

    /// The same from the bytes of a tensor; `None` if the submatrix is not inside it.
    pub(crate) fn of_bytes(self, bytes: &[u8], element_size: usize) -> Option<Vec<&[u8]>> {
        let is_one_run = self.cols == self.stride;
        let (runs, length) = if is_one_run {
            (1, self.rows.checked_mul(self.cols)?)
        } else {
            (self.rows, self.cols)
        };
        let run = |index: usize| {
            let start = index.checked_mul(self.stride)?.checked_add(self.offset)?;
            bytes.get(start.checked_mul(element_size)?..)?.get(..length.checked_mul(element_size)?)
        };
        if self.cols > self.stride {
            return None;
        }
        (0..runs).map(run).collect()
    }
}

pub(crate) enum Request {
    Header,
    E5m2,
    Description,
    Submatrix(Submatrix),
}

impl Request {
    pub(crate) fn name(&self, tensor: &str) -> String {
        match self {
            Self::Header => format!("{tensor}#header"),
            Self::E5m2 => format!("{tensor}#e5m2"),
            Self::Description => format!("{tensor}#description"),
            Self::Submatrix(Submatrix { offset, stride, rows, cols }) => {
                format!("{tensor}#{offset},{stride},{rows},{cols}")
            }
        }
    }

    pub(crate) fn parse(name: &str) -> Option<(&str, Self)> {
        let (tensor, request) = name.rsplit_once('#')?;
        match request {
            "header" => return Some((tensor, Self::Header)),
            "e5m2" => return Some((tensor, Self::E5m2)),
            "description" => return Some((tensor, Self::Description)),
            _ => {}
        }
        let numbers: Vec<usize> =
            request.split(',').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        let [offset, stride, rows, cols] = numbers[..] else { return None };
        Some((tensor, Self::Submatrix(Submatrix { offset, stride, rows, cols })))
    }
}
