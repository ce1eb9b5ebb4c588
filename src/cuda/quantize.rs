//! Quantizing into candle's layout, and the passes for maxima that any rounding may need first.

use super::abi::{self, Pointer};
use super::call::{Buffer, Call};
use crate::format::{Format, FusedActivation, Recipe};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

/// The arguments that round `input`, whose rows fall into `groups` groups, by `recipe`. Launches
/// the search for the maxima that the rounding kernel cannot find as it goes. `given` is null, or
/// has each group's tensor-wide scale.
pub(super) fn rounding(
    call: &mut Call,
    input: abi::InputRows,
    groups: usize,
    recipe: Recipe,
    given: Pointer,
) -> Result<abi::Quantize> {
    let mut args =
        abi::Quantize { input, recipe: recipe.into(), given, rounds: 1, ..Default::default() };
    let abi::Recipe { block_rows, block_cols, .. } = args.recipe;
    let mut find_maxima = |entries: usize, per_group: bool| {
        let table = call.zeroed_scratch(4 * entries)?;
        let amax = abi::Amax { input, table, block_rows, block_cols, per_group: per_group.into() };
        // SAFETY: the table has an entry for each group, or for each block of the input.
        unsafe { call.launch(abi::fp8_amax, &amax) }.map(|()| table)
    };
    match recipe.format {
        Format::Fp8Tensor | Format::Nvfp4 if given == 0 => {
            args.group_amax = find_maxima(groups, true)?
        }
        // The lanes of a warp, at 16 columns each, share such a block's maximum.
        Format::Fp8Block { rows: 1, cols: 16 | 32 | 64 | 128 | 256 | 512 } => {}
        Format::Fp8Block { rows: block_rows, .. } => {
            let matrix_rows = if block_rows == 1 { 1 } else { input.source.rows as usize };
            let (grid_rows, grid_cols) = recipe.format.scale_grid(matrix_rows, input.cols());
            args.block_amax =
                find_maxima(input.rows.len() / matrix_rows * grid_rows * grid_cols, false)?;
        }
        Format::Fp8Tensor | Format::Fp8Channel | Format::Mxfp8 | Format::Nvfp4 | Format::Mxfp4 => {}
    }
    Ok(args)
}

impl abi::InputRows {
    pub(super) fn new(source: abi::Source, rows: abi::Rows) -> Self {
        Self { source, rows, ..Self::default() }
    }

    /// The width of a row after the activation, if there is one.
    pub(super) fn cols(&self) -> usize {
        self.source.cols as usize >> self.activation.gated
    }
}

pub(crate) struct Quantizer<'a> {
    pub recipe: Recipe,
    /// One number, or one for each matrix.
    pub given_scale: Option<&'a Tensor>,
    pub counts: Option<&'a Tensor>,
    pub silu_mul: bool,
}

pub(crate) struct Quantized {
    pub codes: CudaStorage,
    /// With a given scale, that of `Fp8Tensor` and the global one are zero here.
    pub scales: CudaStorage,
    pub global_scale: CudaStorage,
}

impl Quantizer<'_> {
    /// `codes` and `scales` are the lengths of the results.
    pub fn run(
        &self,
        device: &CudaDevice,
        x: &Tensor,
        codes: usize,
        scales: usize,
    ) -> Result<Quantized> {
        let format = self.recipe.format;
        let codes_in = if self.counts.is_some() { Buffer::zeros } else { Buffer::new };
        let codes = codes_in(device, format.element().dtype(), codes)?;
        let scales = Buffer::zeros(device, format.scale_type().dtype(), scales)?;
        let global_scale = Buffer::zeros(device, DType::F32, 1)?;

        Call::run(device, |call| {
            let source = call.source(&x.into())?;
            let (count, matrix_rows) =
                (x.elem_count() / source.cols as usize, source.rows as usize);
            let rows = match (self.counts, self.given_scale) {
                (Some(counts), _) => {
                    abi::Rows::masked(count / matrix_rows, call.counts(counts, matrix_rows)?)
                }
                (None, Some(_)) => abi::Rows { per_group: source.rows, ..abi::Rows::all(count) },
                (None, None) => abi::Rows::all(count),
            };
            let activation = if self.silu_mul {
                FusedActivation::SWIGLU.into()
            } else {
                abi::Activation::default()
            };
            let input = abi::InputRows { activation, ..abi::InputRows::new(source, rows) };
            let given = call.read_optional(self.given_scale)?;
            let args = abi::Quantize {
                values: codes.pointer(),
                scales: scales.pointer(),
                outer_scales: match (format, self.given_scale) {
                    (Format::Fp8Tensor, None) => scales.pointer(),
                    (Format::Nvfp4, None) => global_scale.pointer(),
                    _ => 0,
                },
                layout: abi::Layout::Plain,
                shared_given: self.given_scale.is_some_and(|scale| scale.rank() == 0).into(),
                ..rounding(call, input, 1, self.recipe, given)?
            };
            // SAFETY: the results have the format's shapes for `x`, and a dynamic tensor-wide scale
            // has one group.
            unsafe { call.launch(abi::fp8_quantize, &args) }
        })?;
        Ok(Quantized {
            codes: codes.finish()?,
            scales: scales.finish()?,
            global_scale: global_scale.finish()?,
        })
    }
}
