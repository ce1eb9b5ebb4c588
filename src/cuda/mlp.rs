//! An MLP's two grouped GEMMs and the activation between them, for dense and masked input.
//! `moe.rs` runs the same on routed tokens.

use super::abi::{self, Type};
use super::call::Call;
use super::problem::{GemmKernel, ProblemShape};
use super::product::{LastChoice, LastEpilogue, Product, Tiles};
use super::weights::Part;
use crate::format::{Format, FusedActivation};
use crate::tensor::{Operand, WeightStack};
use candle_core::cuda::cudarc::driver::CudaEvent;
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

/// The weights of one or more experts. A dense MLP is one.
#[derive(Debug)]
pub(crate) struct Mlp {
    pub(super) device: CudaDevice,
    pub(super) experts: usize,
    pub(super) activation: FusedActivation,
    /// The rows of gate and up alternate, so that one thread has both.
    pub(super) gate_up: Product,
    pub(super) down: Product,
    pub(super) last_choice: LastChoice<2>,
    pub(super) last_epilogue: LastEpilogue,
}

/// What the second GEMM of a masked layer offers to communication that overlaps with it.
pub(crate) struct Signals<'a> {
    pub sm_limit: Option<usize>,
    pub completed: Option<&'a Tensor>,
    pub start_event: Option<&'a CudaEvent>,
}

/// The kernels of the two GEMMs in one call, and the tiles that both run over.
pub(super) struct Gemms {
    pub kernels: [GemmKernel; 2],
    pub tiles: Tiles,
}

impl Mlp {
    pub fn new(
        device: &CudaDevice,
        gate_up: &WeightStack,
        down: &WeightStack,
        activation: FusedActivation,
    ) -> Result<Self> {
        let experts = down.weights.len();
        let product = |stack: &WeightStack| {
            let (row_stride, rows) = (stack.weights.len() / experts, stack.weights[0].dims()[0]);
            let place = |(index, weight)| Part {
                weight,
                first_group: index / row_stride,
                first_row: index % row_stride,
                row_stride,
            };
            let parts: Vec<_> = stack.weights.iter().enumerate().map(place).collect();
            let interleave = |bias: &Tensor| bias.reshape((experts, row_stride, rows))?.t();
            let bias = stack.bias.as_ref().map(interleave).transpose()?;
            let size = (experts, row_stride * rows);
            Product::new(device, size, &parts, bias.as_ref(), stack.input.clone())
        };
        let (gate_up, down) = (product(gate_up)?, product(down)?);
        Ok(Self {
            device: device.clone(),
            experts,
            activation,
            gate_up,
            down,
            last_choice: LastChoice::default(),
            last_epilogue: LastEpilogue::default(),
        })
    }

    pub fn weight_bytes(&self) -> usize {
        self.gate_up.weight_bytes() + self.down.weight_bytes()
    }

    /// Runs the first expert on every row of `x`. That needs no list of tiles, and no sum.
    pub fn forward_dense(&self, x: &Tensor, dtype: DType) -> Result<CudaStorage> {
        let tokens = x.elem_count() / self.down.weights.rows();
        Call::produce(&self.device, (dtype, x.elem_count()), |call, out| {
            let gemms = self.gemms(call, ProblemShape::dense(tokens), None);
            let (Gemms { kernels, tiles }, rows) = (&gemms, abi::Rows::all(tokens));
            let input = abi::InputRows::new(call.source(&x.into())?, rows);
            let tokens = self.gate_up.dense_tokens(call, kernels[0], tiles, input, &x.into())?;
            // SAFETY: one group has all rows, and `out` is as large as `x`.
            unsafe {
                let inner = self.first_gemm(call, &gemms, tokens, rows, 0, x.dtype())?;
                self.down.launch(call, kernels[1], tiles, inner, abi::Output::new(out, dtype), None)
            }
        })
    }

    /// `x` is `[experts, m, hidden]`.
    pub fn forward_masked(
        &self,
        x: &Operand,
        counts: &Tensor,
        dtype: DType,
        signals: &Signals,
    ) -> Result<CudaStorage> {
        let (limit, hidden) = (x.dims()[1], self.down.weights.rows());
        Call::produce(&self.device, (dtype, self.experts * limit * hidden), |call, out| {
            let mut gemms = self.gemms(call, ProblemShape::masked(self.experts, limit), x.format());
            let counts = call.counts(counts, limit)?;
            let out = abi::Output {
                finished: call.scratch(4 * self.experts),
                completed: call.read_optional(signals.completed)?,
                ..abi::Output::new(out, dtype)
            };
            gemms.tiles.list_masked(call, counts, &out, hidden * dtype.size_in_bytes())?;

            let Gemms { kernels, tiles } = &gemms;
            let rows = abi::Rows::masked(self.experts, counts);
            let (input, x_dtype) =
                (abi::InputRows::new(call.source(x)?, rows), x.elements().dtype());
            let tokens =
                self.gate_up.quantizer.prepare(call, input, x.format(), kernels[0], x_dtype)?;
            // SAFETY: the tiles stay within each expert's `limit` rows, which every buffer has.
            unsafe {
                let inner = self.first_gemm(call, &gemms, tokens, rows, 0, dtype)?;
                signals.start_event.map_or(Ok(()), |event| call.record(event))?;
                self.down.launch(call, kernels[1], tiles, inner, out, signals.sm_limit)
            }
        })
    }

    /// `quantized` is the format of the tokens, if they have one.
    pub(super) fn gemms(
        &self,
        call: &Call,
        shape: ProblemShape,
        quantized: Option<Format>,
    ) -> Gemms {
        let kinds = [self.gate_up.kind(quantized), self.down.kind(None)];
        let (kernels, tiles) = Tiles::new(call, shape, kinds, &self.last_choice);
        Gemms { kernels, tiles }
    }

    /// The first GEMM and the activation. Returns the token operand of the second, which is never
    /// held in F16. `row_weights` is null, or has a factor for the input of each row.
    ///
    /// # Safety
    ///
    /// `tokens` is an operand for the first kernel. It, `rows` and `row_weights` have every row of
    /// the tiles.
    pub(super) unsafe fn first_gemm(
        &self,
        call: &mut Call,
        Gemms { kernels, tiles }: &Gemms,
        tokens: abi::Tokens,
        rows: abi::Rows,
        row_weights: abi::Pointer,
        dtype: DType,
    ) -> Result<abi::Tokens> {
        let (outputs, quantizer) = (self.gate_up.weights.rows(), &self.down.quantizer);
        let width = outputs / self.activation.inputs();
        let activation = abi::Activation::from(self.activation);
        let launch = |call: &mut Call, out| {
            let out = abi::Output { row_weights, ..out };
            // SAFETY: the caller vouches for `tokens`, and each `out` below is sized for `rows`.
            unsafe { self.gate_up.launch(call, kernels[0], tiles, tokens, out, None) }
        };

        let is_fused = activation.is_fused();
        let can_quantize = is_fused
            && *kernels == [GemmKernel::A8; 2]
            && (!quantizer.allows_fp8_error()
                || tiles.prefers_rounding_epilogue(
                    [self.gate_up.weights.tiles(), self.down.weights.tiles()],
                    &self.last_epilogue,
                ));
        if let Some(recipe) = quantizer.blockwise_recipe().filter(|_| can_quantize) {
            let next = abi::Tokens::fp8(call, rows.len(), width, true);
            let out = abi::Output {
                data: next.data,
                block_scales: next.block_scales,
                dtype: Type::E4M3,
                activation,
                rounding: abi::Recipe::from(recipe).rounding,
                amax_bound: abi::Recipe::from(recipe).amax_bound,
                rows: rows.len() as i32,
                ..Default::default()
            };
            return launch(call, out).map(|()| next);
        }

        // The activation is applied by the GEMM's epilogue, or else by whatever reads its output.
        let none = abi::Activation::default();
        let (in_epilogue, afterwards, cols) =
            if is_fused { (activation, none, width) } else { (none, activation, outputs) };
        let takes_bf16 = is_fused && quantizer.takes_bf16(kernels[1], dtype);
        let inner = if takes_bf16 { DType::BF16 } else { DType::F32 };
        let data = call.scratch(rows.len() * cols * inner.size_in_bytes());
        launch(call, abi::Output { activation: in_epilogue, ..abi::Output::new(data, inner) })?;
        let plain =
            abi::InputRows::new(abi::Source::plain(data, inner.into(), rows.len(), cols), rows);
        let input = abi::InputRows { activation: afterwards, interleaved: 1, ..plain };
        quantizer.prepare(call, input, None, kernels[1], dtype)
    }
}
