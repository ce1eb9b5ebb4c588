//! Whether weights with byte scales may be folded into E4M3, as `cuda/format/fold.cuh` does it.
//!
//! The folded GEMM has one scale for each weight row and one for each token, which is coarser than
//! any scheme of these formats. That costs no accuracy on any input if two things hold:
//!
//! - Folding changes each column by little, so the weights stay right whichever channels are large.
//! - No column is far smaller than the rest. An outlier that makes the token's other values
//!   underflow then outweighs them in the output too.

use super::abi::{self, PANEL_ROWS, TILE_K, TileFormat};
use super::call::{Buffer, Call};
use super::product::MOST_UNPROMOTED_K_TILES;
use crate::format::{ErrorAllowance, InputRounding};
use candle_core::{CudaDevice, DType, Result};

/// The least norm of a column, over the root mean square of all. Underflow then adds at most 1% to
/// the error of a product of 16,384 columns.
const SMALLEST_COLUMN: f64 = 1. / 64.;

/// How much folding may change a column, or `None` if `rounding` rules folding out.
fn tolerance(weights: &abi::Weights, rounding: &InputRounding) -> Option<f64> {
    let &InputRounding::Within(ErrorAllowance::Fp8 { group, has_fp4_inputs, .. }) = rounding else {
        return None;
    };
    // Wide groups keep a massive activation exact, which leaves no room for a long, truncated sum.
    if group >= TILE_K && weights.k_tiles > MOST_UNPROMOTED_K_TILES {
        return None;
    }
    use TileFormat::{Bf16, F16, F32, Fp8, Fp8Block, Fp8Fine, Mxfp4, Mxfp8, Nvfp4};
    match weights.format {
        // A power of two changes only what underflows.
        Mxfp8 | Mxfp4 => Some(1. / 256.),
        // An E4M3 scale adds a rounding to E4M3, which is small only beside one to FP4.
        Nvfp4 => has_fp4_inputs.then_some(1. / 16.),
        Fp8 | Fp8Block | Fp8Fine | Bf16 | F16 | F32 => None,
    }
}

/// `columns` has the norm of each column of a matrix, and that of folding's change to it.
fn is_safe(columns: &[[f32; 2]], tolerance: f64) -> bool {
    let squares: f64 = columns.iter().map(|&[norm, _]| f64::from(norm).powi(2)).sum();
    let least = SMALLEST_COLUMN * (squares / columns.len() as f64).sqrt();
    let is_fit = |[norm, change]: [f64; 2]| norm >= least && change <= tolerance * norm;
    least.is_finite() && columns.iter().all(|column| is_fit(column.map(f64::from)))
}

/// The fold factors of `groups` packed matrices of `cols` columns, if all of them may be folded.
pub(super) fn factors(
    device: &CudaDevice,
    weights: abi::Weights,
    (groups, cols): (usize, usize),
    rounding: &InputRounding,
) -> Result<Option<Buffer>> {
    let has_kernel = Call::new(&device.cuda_stream())?.chip.has_wgmma;
    let Some(tolerance) = tolerance(&weights, rounding).filter(|_| has_kernel) else {
        return Ok(None);
    };
    let factors = Buffer::new(device, DType::F32, groups * weights.panels as usize * PANEL_ROWS)?;
    let weights = abi::Weights { fold_factors: factors.pointer(), ..weights };
    let padded_cols = weights.k_tiles as usize * TILE_K;
    let norms = Call::produce(device, (DType::F32, 2 * groups * padded_cols), |call, norms| {
        let args = abi::MeasureFold { weights, norms, groups: groups as i32 };
        // SAFETY: the factors and the norms were sized just now for these weights.
        unsafe { call.launch(abi::fp8_measure_fold, &args) }
    })?;
    let norms = device.clone_dtoh(norms.as_cuda_slice::<f32>()?)?;
    let mut matrices = norms.as_chunks().0.chunks(padded_cols);
    let may_fold = matrices.all(|columns| is_safe(&columns[..cols], tolerance));
    if !may_fold {
        tracing::debug!("{:?} weights of {cols} columns stay on the BF16 GEMM", weights.format);
    }
    Ok(may_fold.then_some(factors))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_small_or_changed_column_rules_folding_out() {
        let with = |column| is_safe(&[vec![[1., 0.01]; 99], vec![column]].concat(), 0.02);
        assert!(with([0.1, 0.]) && with([30., 0.5]));
        for column in [[0.01, 0.], [1., 0.03], [1., f32::NAN], [f32::NAN, 0.], [f32::INFINITY, 0.]]
        {
            assert!(!with(column), "{column:?}");
        }
    }
}
