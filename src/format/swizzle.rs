//! The 128 x 4 scale layout that FlashInfer and cuBLAS exchange.

use candle_core::{Result, bail};

/// The order of a matrix's block scales in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// Plain rows, as checkpoints store them.
    #[default]
    RowMajor,
    /// Tiles of 128 rows by 4 scales, padded with zero bytes.
    Swizzled128x4,
}

/// The padded shape of a matrix of `rows` by `cols` scales.
pub(crate) fn swizzled_shape(rows: usize, cols: usize) -> Result<(usize, usize)> {
    match rows.checked_next_multiple_of(128).zip(cols.checked_next_multiple_of(4)) {
        Some(shape) => Ok(shape),
        None => bail!("{rows} x {cols} scales are too many to pad"),
    }
}

/// Where scale (`row`, `col`) of a matrix with `cols` scales a row lies once swizzled.
pub(crate) fn swizzled_index(row: usize, col: usize, cols: usize) -> usize {
    let tile = row / 128 * cols.div_ceil(4) + col / 4;
    tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col % 4
}
