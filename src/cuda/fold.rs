//! Weights with byte scales, folded into E4M3 for a large GEMM as `cuda/format/fold.cuh` does it.
//!
//! That GEMM has one scale for each weight row and for each 128 columns of a token, which is coarser
//! than the schemes of these formats. That costs no accuracy on any input if two things hold:
//!
//! - Folding changes each column by little, so the weights stay right whichever channels are large.
//! - No column is far smaller than the rest. An outlier that makes the token's other values
//!   underflow then outweighs them in the output too.

use super::abi::{self, PANEL_ROWS, Pointer, TILE_K, TileFormat};
use super::call::{Buffer, Call};
use super::weights::{FP8_TILE_BYTES, WIDEST_TILE};
use crate::format::{ErrorAllowance, InputRounding};
use candle_core::{CudaDevice, DType, Result};

/// The most scratch memory that one GEMM's folded weights may take.
const MOST_FOLDED_BYTES: usize = 1 << 30;

/// The least norm of a column, over the root mean square of all. Underflow then adds under 1% to the
/// error of a product.
const SMALLEST_COLUMN: f64 = 1. / 64.;

/// How much folding may change a column, or `None` if `rounding` rules folding out.
fn tolerance(weights: &abi::Weights, rounding: &InputRounding) -> Option<f64> {
    let &InputRounding::Within(ErrorAllowance::Fp8 { has_fp4_inputs, .. }) = rounding else {
        return None;
    };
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

/// What it takes to fold some weights.
#[derive(Debug)]
pub(super) struct Fold {
    args: abi::Fold,
    bytes: usize,
    /// The factors, and then the folded rows' scales.
    _memory: Buffer,
}

impl Fold {
    /// `None` unless each of `groups` packed matrices of `cols` columns may be folded.
    pub fn new(
        device: &CudaDevice,
        weights: abi::Weights,
        (groups, cols): (usize, usize),
        rounding: &InputRounding,
    ) -> Result<Option<Self>> {
        let args = abi::Fold { weights, groups: groups as i32, ..Default::default() };
        let is_possible = Call::new(&device.cuda_stream())?.chip.has_wgmma
            && args.code_bytes() <= MOST_FOLDED_BYTES;
        let Some(tolerance) = tolerance(&weights, rounding).filter(|_| is_possible) else {
            return Ok(None);
        };
        let rows = groups * weights.panels as usize * PANEL_ROWS;
        // The last tile reads row scales for all of its width.
        let len = 2 * rows + WIDEST_TILE;
        let memory = Buffer::zeros(device, DType::F32, len)?;
        let factors = memory.pointer();
        let args = abi::Fold { factors, row_scales: factors + 4 * rows as Pointer, ..args };

        let padded_cols = weights.k_tiles as usize * TILE_K;
        let norms =
            Call::produce(device, (DType::F32, 2 * groups * padded_cols), |call, norms| {
                // rustc 1.95 crashes on `..args` in a closure.
                let mut args = args;
                args.norms = norms;
                // SAFETY: the factors, the scales and the norms were sized just now for these weights.
                unsafe { call.launch(abi::fp8_measure_fold, &args) }
            })?;
        let norms = device.clone_dtoh(norms.as_cuda_slice::<f32>()?)?;
        let mut matrices = norms.as_chunks().0.chunks(padded_cols);
        if !matrices.all(|columns| is_safe(&columns[..cols], tolerance)) {
            tracing::debug!("{:?} weights of {cols} columns stay on the BF16 GEMM", weights.format);
            return Ok(None);
        }
        Ok(Some(Self { args, bytes: 4 * len, _memory: memory }))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Writes the folded weights to the call's scratch memory.
    pub fn launch(&self, call: &mut Call) -> Result<abi::Weights> {
        let args @ abi::Fold { weights, codes, row_scales, .. } =
            abi::Fold { codes: call.scratch(self.args.code_bytes()), ..self.args };
        // SAFETY: `codes` was sized just now, and the rest lives as long as the weights.
        unsafe { call.launch(abi::fp8_fold, &args) }?;
        // A GEMM starts to load its weights without waiting for the kernel before it.
        call.hold_next_launch();
        Ok(abi::Weights { codes, row_scales, format: TileFormat::Fp8, ..weights })
    }
}

impl abi::Fold {
    fn code_bytes(&self) -> usize {
        self.groups as usize * self.weights.tiles_per_group() * FP8_TILE_BYTES
    }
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
