//! Whether the errors of the approximate E4M3 decoders add up over an input that has a mean.
//!
//! Columns 2 and 3 of each four come out too large where the column two before is negative. If the
//! signs of those columns are unrelated, as many positive weights grow as negative ones.

use super::layout::{Encoding, Layout, Panel};

/// How many more of the weights that grow are positive than negative, in `cols` columns from `first`.
pub(super) fn measure(layout: &Layout, panels: &[Panel], first: usize, cols: usize) -> i64 {
    if layout.encoding != Encoding::E4M3 {
        return 0;
    }
    let of_code = |code: u32, before: u32| {
        let sign = 1 - (code >> 6 & 2).cast_signed();
        sign * i32::from(code & 0x7f != 0) * (before >> 7 & 1).cast_signed()
    };
    let of_panel = |panel: &Panel| {
        let words = panel.codes[first / 4..(first + cols) / 4].as_flattened().iter();
        words.map(|&word| of_code(word >> 16, word) + of_code(word >> 24, word >> 8)).sum::<i32>()
    };
    panels.iter().map(|panel| i64::from(of_panel(panel))).sum()
}

/// Whether a matrix's `drift` is no more, for each row, than chance gives to a single one.
pub(super) fn is_negligible(layout: &Layout, drift: i64) -> bool {
    drift.abs() as f64 <= layout.rows as f64 * (layout.cols as f64 / 4.).sqrt()
}
