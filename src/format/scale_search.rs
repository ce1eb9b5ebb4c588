//! The choice of an FP4 block's scale by its squared error, among neighbours of the standard scale.
//!
//! E2M1's values lie unevenly, up to a third of the range apart. A scale that puts a block's large
//! elements near those values often beats the one that puts its largest on 6.

use super::element::{Element, decode_e4m3, decode_e8m0};
use super::scale::{BlockScale, GlobalScale};

/// Blocks that are searched at once. Each has a vector lane of its own, so the order of its sums,
/// and with it the choice, is the same on every instruction set.
const LANES: usize = 16;

/// Replaces the standard `scales` of a row of whole NVFP4 blocks.
#[inline(always)]
pub(super) fn nvfp4(scales: &mut [BlockScale], row: &[f32], global: GlobalScale) {
    // Eight codes double a scale, so these put a block's largest magnitude between 4 and 6 or so.
    const STEPS: [i32; 8] = [0, -1, 1, 2, 3, 4, 5, 6];
    const LARGEST_E4M3: i32 = 0x7e;
    // As far as rounding the standard scale can clip. More would lower the squared error a little,
    // but shrink the weights on average.
    const MOST_CLIPPED: f32 = 6. * 17. / 16.;
    search::<16>(scales, row, &STEPS, MOST_CLIPPED, |code| {
        let code = code.clamp(1, LARGEST_E4M3) as u8;
        BlockScale { divisor: decode_e4m3(code) * global.multiplier, code }
    });
}

/// Replaces the standard `scales` of a row of whole MXFP4 blocks. Such a scale clips nothing, and
/// half of it rounds the small elements more finely.
#[inline(always)]
pub(super) fn mxfp4(scales: &mut [BlockScale], row: &[f32]) {
    search::<32>(scales, row, &[0, -1], f32::INFINITY, |code| {
        let code = code.max(0) as u8;
        BlockScale { divisor: decode_e8m0(code), code }
    });
}

/// Tries `scale_of(code + step)` for each step, and keeps the first of the best. A step down counts
/// only if no value is above `most_clipped` times its scale. A block that is not finite has no best,
/// and keeps its NaN scale.
#[inline(always)]
fn search<const WIDTH: usize>(
    scales: &mut [BlockScale],
    row: &[f32],
    steps: &[i32],
    most_clipped: f32,
    scale_of: impl Fn(i32) -> BlockScale,
) {
    for (scales, blocks) in scales.chunks_mut(LANES).zip(row.as_chunks::<WIDTH>().0.chunks(LANES)) {
        // Errors are in units of the standard scale, since the values' squares may leave F32.
        let (mut codes, mut units, mut columns) = ([0; LANES], [1.; LANES], [[0.; LANES]; WIDTH]);
        for (lane, (scale, block)) in scales.iter().zip(blocks).enumerate() {
            (codes[lane], units[lane]) = (i32::from(scale.code), scale.divisor);
            for (column, value) in columns.iter_mut().zip(block) {
                column[lane] = *value;
            }
        }
        let (mut least, mut best) = ([f32::INFINITY; LANES], codes);
        for step in steps {
            let (mut reciprocals, mut ratios) = ([0.; LANES], [0.; LANES]);
            for lane in 0..LANES {
                let divisor = scale_of(codes[lane] + step).divisor;
                (reciprocals[lane], ratios[lane]) = (divisor.recip(), divisor / units[lane]);
            }
            let limit = if *step < 0 { most_clipped } else { f32::INFINITY };
            let errors = squared_errors(&columns, &reciprocals, limit);
            for lane in 0..LANES {
                let error = errors[lane] * ratios[lane] * ratios[lane];
                let is_better = error < least[lane];
                least[lane] = if is_better { error } else { least[lane] };
                best[lane] = if is_better { codes[lane] + step } else { best[lane] };
            }
        }
        for (scale, code) in scales.iter_mut().zip(best) {
            if !scale.divisor.is_nan() {
                *scale = scale_of(code);
            }
        }
    }
}

/// For each lane, the squared error of rounding its values, times its reciprocal, to E2M1. It is
/// infinite if one of those products is above `limit`.
#[inline(always)]
fn squared_errors(
    columns: &[[f32; LANES]],
    reciprocals: &[f32; LANES],
    limit: f32,
) -> [f32; LANES] {
    let mut errors = [0.; LANES];
    for column in columns {
        for lane in 0..LANES {
            let quotient = column[lane].abs() * reciprocals[lane];
            let miss = quotient - nearest_e2m1(quotient);
            errors[lane] += if quotient > limit { f32::INFINITY } else { miss * miss };
        }
    }
    errors
}

#[inline(always)]
fn nearest_e2m1(magnitude: f32) -> f32 {
    const EXPONENT: u32 = 0xff << 23;
    let bits = magnitude.to_bits().min(Element::E2M1.max().to_bits());
    // The last bit of a sum with this weighs one step of E2M1, so the adder does the rounding.
    let anchor = f32::from_bits((bits & EXPONENT).max(1f32.to_bits()) + (22 << 23));
    (f32::from_bits(bits) + anchor) - anchor
}
