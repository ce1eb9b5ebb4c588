//! Turns activations into the token operand of a GEMM, rounded as the layer's policy says.

use super::abi::{self, BOX_ROWS, Layout, TILE_K, Type};
use super::call::Call;
use super::problem::{Fp8Tokens, GemmKernel};
use super::quantize;
use crate::format::{ErrorAllowance, Format, InputRounding, Recipe};
use candle_core::{CudaDevice, DType, Device, Result, Tensor};

/// FP8 with a scale for each K tile of each token.
const FP8_GROUPS: Format = Format::Fp8Block { rows: 1, cols: TILE_K };

/// An [`InputRounding`], with its calibrated scales on the device.
#[derive(Debug)]
pub(super) struct InputQuantizer {
    rounding: InputRounding,
    groups: usize,
    /// Zero marks a group that has none.
    scales: Option<Tensor>,
}

impl InputQuantizer {
    pub fn new(rounding: InputRounding, groups: usize, device: &CudaDevice) -> Result<Self> {
        let scales = match &rounding {
            InputRounding::Calibrated(_, scales) => {
                let scales = scales.iter().map(|scale| scale.unwrap_or(0.));
                Some(Tensor::from_iter(scales, &Device::Cuda(device.clone()))?)
            }
            InputRounding::Never | InputRounding::Within(_) | InputRounding::Dynamic(_) => None,
        };
        Ok(Self { rounding, groups, scales })
    }

    /// Whether a token is rounded in its own way for each group that it goes to.
    pub fn depends_on_group(&self) -> bool {
        self.recipe(GemmKernel::A16).is_some_and(|recipe| recipe.format.has_tensor_scale())
    }

    /// Whether the rounding is a scheme's own, and not the kernel's choice.
    pub fn must_round(&self) -> bool {
        self.recipe(GemmKernel::A16).is_some()
    }

    /// Whether a kernel may add error of the size of FP8's.
    pub fn allows_fp8_error(&self) -> bool {
        matches!(self.rounding, InputRounding::Within(ErrorAllowance::Fp8 { .. }))
    }

    fn misses_a_scale(&self) -> bool {
        matches!(&self.rounding, InputRounding::Calibrated(_, scales) if scales.contains(&None))
    }

    /// `quantized` is the format of tokens that are quantized already.
    pub fn fp8_tokens(&self, quantized: Option<Format>) -> Fp8Tokens {
        let rounded = self.recipe(GemmKernel::A16).filter(|_| !self.misses_a_scale());
        match (quantized.or(rounded.map(|recipe| recipe.format)), &self.rounding) {
            (Some(Format::Fp8Tensor | Format::Fp8Channel), _) => Fp8Tokens::Anyway,
            (Some(Format::Fp8Block { cols: TILE_K, .. }), _) => Fp8Tokens::Anyway,
            (None, InputRounding::Within(ErrorAllowance::Fp8 { group: TILE_K.., .. })) => {
                Fp8Tokens::IfFaster
            }
            _ => Fp8Tokens::Never,
        }
    }

    fn recipe(&self, kernel: GemmKernel) -> Option<Recipe> {
        match (&self.rounding, kernel.takes_fp8()) {
            (InputRounding::Dynamic(recipe) | InputRounding::Calibrated(recipe, _), _) => {
                Some(*recipe)
            }
            (&InputRounding::Within(ErrorAllowance::Fp8 { group, amax_bound, .. }), true) => {
                let format = if group == usize::MAX { Format::Fp8Channel } else { FP8_GROUPS };
                let amax_bound = amax_bound.is_finite().then_some(amax_bound);
                Some(Recipe { amax_bound, ..format.into() })
            }
            (_, true) => Some(FP8_GROUPS.into()),
            _ => None,
        }
    }

    /// The recipe, if the epilogue of an FP8 GEMM may do this rounding, with a scale for each K tile.
    pub fn blockwise_recipe(&self) -> Option<Recipe> {
        let recipe = self.recipe(GemmKernel::A8)?;
        let format = if self.allows_fp8_error() { FP8_GROUPS } else { recipe.format };
        (format == FP8_GROUPS).then_some(Recipe { format, ..recipe })
    }

    /// The BF16 numbers that stand for one activation of a model that runs in `dtype`.
    fn terms(&self, dtype: DType) -> usize {
        let exact = match dtype {
            DType::BF16 => 1,
            DType::F16 => 2,
            _ => 3,
        };
        match &self.rounding {
            InputRounding::Within(_) => 1,
            InputRounding::Never => exact,
            InputRounding::Calibrated(..) if self.misses_a_scale() => exact,
            InputRounding::Dynamic(recipe) | InputRounding::Calibrated(recipe, _) => {
                terms_of(recipe.format)
            }
        }
    }

    /// Whether an activation of a model in `dtype` is one BF16 number, unless a kernel wants FP8.
    pub fn is_one_term(&self, dtype: DType) -> bool {
        !self.must_round() && self.terms(dtype) == 1
    }

    /// Whether values may be rounded to BF16 on their way to `kernel`.
    pub fn takes_bf16(&self, kernel: GemmKernel, dtype: DType) -> bool {
        self.allows_fp8_error() || (self.recipe(kernel).is_none() && self.terms(dtype) == 1)
    }

    /// The operand for `kernel`, with as many rows as `input` visits. `quantized` is the format of
    /// an input that is quantized already, and is not rounded again.
    pub fn prepare(
        &self,
        call: &mut Call,
        input: abi::InputRows,
        quantized: Option<Format>,
        kernel: GemmKernel,
        dtype: DType,
    ) -> Result<abi::Tokens> {
        if let Some(rounding) = self.fast_quantize(&input, kernel) {
            return rounding.launch(call);
        }
        let (rows, cols, source) = (input.rows.len(), input.cols(), input.source);
        let recipe = self.recipe(kernel).filter(|_| quantized.is_none());
        let is_aligned = source.data.is_multiple_of(16) && cols.is_multiple_of(8);
        if source.dtype == Type::Bf16
            && input.activation.is_none()
            && recipe.is_none()
            && is_aligned
        {
            return Ok(abi::Tokens::new(source.data, rows, 2 * cols, 1));
        }

        let format = quantized.or(recipe.map(|recipe| recipe.format));
        let has_row_scales = format.is_some_and(has_row_scale);
        let (layout, tokens) = if kernel.takes_fp8() {
            (Layout::Fp8Tokens, abi::Tokens::fp8(call, rows, cols, !has_row_scales))
        } else {
            let terms = quantized.map_or(self.terms(dtype), terms_of);
            (Layout::Bf16Terms, abi::Tokens::bf16(call, rows, cols, terms, has_row_scales))
        };
        let given = call.read_optional(self.scales.as_ref())?;
        let args = abi::Quantize {
            values: tokens.data,
            scales: tokens.block_scales,
            outer_scales: tokens.row_scales,
            layout,
            terms: tokens.terms,
            ..match recipe {
                Some(recipe) => quantize::rounding(call, input, self.groups, recipe, given)?,
                None => abi::Quantize { input, ..Default::default() },
            }
        };
        // SAFETY: the operand and its scales were sized just now for the rows of `input`.
        unsafe { call.launch(abi::fp8_quantize, &args) }?;
        Ok(tokens)
    }

    /// The job for `fp8_tokens.cu`, if that kernel can make the operand of `kernel` from `input`.
    pub fn fast_quantize(
        &self,
        input: &abi::InputRows,
        kernel: GemmKernel,
    ) -> Option<FastQuantize> {
        let (source, cols, recipe) = (input.source, input.cols(), self.recipe(kernel)?);
        let is_dynamic = self.scales.is_none();
        let has_scales = matches!(recipe.format, Format::Fp8Channel | FP8_GROUPS);
        let is_plain =
            source.dtype == Type::Bf16 && input.activation.is_none() && input.rows.source_row == 0;
        let fits = source.data.is_multiple_of(16) && cols.is_multiple_of(16);
        let args = abi::QuantizeTokens {
            source: source.data,
            groups: input.rows.groups,
            counts: input.rows.counts,
            rounding: abi::Recipe::from(recipe).rounding,
            amax_bound: abi::Recipe::from(recipe).amax_bound,
            rows: input.rows.len() as i32,
            cols: cols as i32,
            copies: 1,
            ..Default::default()
        };
        (kernel.takes_fp8() && is_dynamic && has_scales && is_plain && fits)
            .then_some(FastQuantize { args, by_blocks: recipe.format == FP8_GROUPS })
    }
}

/// BF16 tokens on their way to FP8 with dynamic scales.
pub(super) struct FastQuantize {
    args: abi::QuantizeTokens,
    by_blocks: bool,
}

impl FastQuantize {
    /// For a GEMM that needs no plan, since it may then start before the previous kernel ends.
    pub fn prefetching(mut self, prefetch: abi::WeightPrefetch) -> Self {
        self.args.prefetch = prefetch;
        self
    }

    /// Writes each token to the rows of its `slots`.
    ///
    /// # Safety
    ///
    /// `slot_row` maps every slot to one of as many rows, or to none.
    pub unsafe fn scattering(mut self, slot_row: abi::Pointer, slots: usize) -> Self {
        (self.args.out_row, self.args.copies) = (slot_row, slots as i32);
        self
    }

    pub fn launch(self, call: &mut Call) -> Result<abi::Tokens> {
        let rows = self.args.rows as usize * self.args.copies as usize;
        let tokens = abi::Tokens::fp8(call, rows, self.args.cols as usize, self.by_blocks);
        let abi::Tokens { data: values, block_scales, row_scales, .. } = tokens;
        let args = abi::QuantizeTokens { values, block_scales, row_scales, ..self.args };
        // A norm lets the next kernel start early, which only a prefetching GEMM can bear.
        let may_fuse = args.prefetch.codes != 0;
        // SAFETY: the operand and its scales were sized just now for every copy of every row.
        unsafe {
            match call.offered_norm(args.source, (args.rows, args.cols)) {
                Some(norm) if may_fuse => {
                    let both = abi::NormAndQuantize { norm, quantize: args };
                    call.launch_fused(abi::fp8_norm_and_quantize, &both)
                }
                _ => call.launch(abi::fp8_quantize_tokens, &args),
            }
        }?;
        Ok(tokens)
    }
}

/// A code times an 8-bit scale is exact in BF16, and a scale for a whole row stays outside. A code
/// times an F32 block scale keeps 16 bits.
fn terms_of(format: Format) -> usize {
    match format {
        Format::Fp8Block { .. } => 2,
        Format::Fp8Tensor | Format::Fp8Channel | Format::Mxfp8 | Format::Nvfp4 | Format::Mxfp4 => 1,
    }
}

/// Whether tokens in `format` have an F32 factor for the whole row, which the epilogue applies.
fn has_row_scale(format: Format) -> bool {
    match format {
        Format::Fp8Tensor | Format::Fp8Channel | Format::Nvfp4 => true,
        Format::Fp8Block { .. } | Format::Mxfp8 | Format::Mxfp4 => false,
    }
}

impl abi::Tokens {
    /// Room for FP8 tokens, with a scale for each K tile or else for each row.
    pub(super) fn fp8(call: &mut Call, rows: usize, cols: usize, by_blocks: bool) -> Self {
        let k_tiles = cols.div_ceil(TILE_K);
        let codes = Self::in_scratch(call, rows, k_tiles * TILE_K, 1);
        match by_blocks {
            true => Self { block_scales: call.scratch(4 * k_tiles * rows), ..codes },
            false => Self { row_scales: call.scratch(4 * rows), ..codes },
        }
    }

    /// Room for tokens whose values are each a sum of `terms` BF16 numbers.
    fn bf16(call: &mut Call, rows: usize, cols: usize, terms: usize, has_row_scales: bool) -> Self {
        let row_bytes = 2 * terms * cols.next_multiple_of(TILE_K);
        let values = Self::in_scratch(call, rows, row_bytes, terms);
        Self { row_scales: if has_row_scales { call.scratch(4 * rows) } else { 0 }, ..values }
    }

    /// With room for whole boxes, which TMA brings faster than ones that overhang.
    fn in_scratch(call: &mut Call, rows: usize, row_bytes: usize, terms: usize) -> Self {
        let readable_rows = if rows > BOX_ROWS { rows + BOX_ROWS } else { rows };
        let data = call.scratch(readable_rows * row_bytes);
        Self { readable_rows: readable_rows as i32, ..Self::new(data, rows, row_bytes, terms) }
    }

    pub(super) fn new(data: abi::Pointer, rows: usize, row_bytes: usize, terms: usize) -> Self {
        Self {
            data,
            rows: rows as i32,
            row_bytes: row_bytes as i32,
            readable_rows: rows as i32,
            terms: terms as i32,
            ..Self::default()
        }
    }
}
