//! A layer of experts: plan, gate and up with the activation, down, and for routed tokens the sum.

use super::abi::{self, Type};
use super::call::Call;
use super::heuristics::{GemmKernel, ProblemShape};
use super::product::{Product, Tiles};
use super::route::Router;
use super::weights::Part;
use crate::format::{Gate, InputRounding};
use crate::tensor::Operand;
use candle_core::cuda::cudarc::driver::CudaEvent;
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

/// From this many rows of gate and up on, a sorted copy of FP8 tokens costs less than gathering
/// them for every tile.
const ROWS_WORTH_A_COPY: usize = 4096;

#[derive(Debug)]
pub(crate) struct Experts {
    device: CudaDevice,
    count: usize,
    gate: Gate,
    /// Gate and up alternate row by row, so that one thread has both.
    gate_up: Product,
    down: Product,
}

/// What the second product of a masked layer owes to whoever overlaps with it.
pub(crate) struct Signals<'a> {
    pub sm_limit: Option<usize>,
    pub completed: Option<&'a Tensor>,
    pub start_event: Option<&'a CudaEvent>,
}

impl Experts {
    /// `gate_ups` has the gate and the up of expert 0, then of expert 1, and so on.
    pub fn new(
        device: &CudaDevice,
        (gate_ups, gate_up_input): (&[Operand], InputRounding),
        (downs, down_input): (&[Operand], InputRounding),
        gate: Gate,
    ) -> Result<Self> {
        let count = downs.len();
        let product = |weights: &[Operand], input| {
            let row_stride = weights.len() / count;
            let place = |(index, weight)| Part {
                weight,
                first_group: index / row_stride,
                first_row: index % row_stride,
                row_stride,
            };
            let parts: Vec<_> = weights.iter().enumerate().map(place).collect();
            Product::new(device, (count, row_stride * weights[0].dims()[0]), &parts, input)
        };
        let (gate_up, down) = (product(gate_ups, gate_up_input)?, product(downs, down_input)?);
        Ok(Self { device: device.clone(), count, gate, gate_up, down })
    }

    pub fn weight_bytes(&self) -> usize {
        self.gate_up.weights.bytes() + self.down.weights.bytes()
    }

    /// These are experts `first..` of the router's.
    pub fn forward(&self, x: &Tensor, router: &Router, first: usize) -> Result<CudaStorage> {
        let (tokens, slots, top_k) = (router.tokens(), router.slots(), router.routing.top_k);
        let (hidden, dtype) = (self.down.weights.rows(), x.dtype());
        Call::produce(&self.device, (dtype, x.elem_count()), |call, out| {
            let shape = ProblemShape::routed(tokens, top_k, router.experts, self.count);
            let kinds = [self.gate_up.kind(None), self.down.kind(None)];
            let (kernels, mut tiles) = Tiles::new(call, shape, kinds);

            let [weights, ids, source_row, groups, slot_row] =
                [(); 5].map(|()| call.scratch(4 * slots));
            tiles.list_by(call, |call, tiles, tile_count, tile_rows| {
                let route = router.args(call, weights, ids)?;
                let (first_expert, experts) = (first as i32, self.count as i32);
                let plan = abi::Plan {
                    route,
                    tiles,
                    tile_count,
                    source_row,
                    groups,
                    slot_row,
                    first_expert,
                    experts,
                    tile_rows,
                };
                // SAFETY: each array has an entry for every slot, and the list room for any routing.
                unsafe { call.launch(abi::fp8_plan, &plan) }
            })?;
            let sorted = abi::Rows { groups, ..abi::Rows::all(slots) };

            let (quantizer, kernel) = (&self.gate_up.quantizer, kernels[0]);
            let unsorted = abi::InputRows::new(call.source(&x.into())?, abi::Rows::all(tokens));
            let is_wide = self.gate_up.weights.rows() >= ROWS_WORTH_A_COPY;
            let sorts = call.tuning.sort.unwrap_or(is_wide);
            let staged = if quantizer.depends_on_group() {
                let rows = abi::Rows { source_row, ..sorted };
                quantizer.prepare(call, abi::InputRows { rows, ..unsorted }, None, kernel, dtype)?
            } else if let Some(rounding) =
                quantizer.fast_quantize(&unsorted, kernel).filter(|_| sorts)
            {
                // SAFETY: the plan fills `slot_row`.
                unsafe { rounding.scattering(slot_row, top_k) }.launch(call)?
            } else {
                // A token is rounded once, and the product gathers it.
                abi::Tokens {
                    source_row,
                    ..quantizer.prepare(call, unsorted, None, kernel, dtype)?
                }
            };

            let row_type = if dtype == DType::BF16 { dtype } else { DType::F32 };
            let rows = call.scratch(slots * hidden * row_type.size_in_bytes());
            // SAFETY: the tiles name sorted rows, of which there are at most `slots`.
            unsafe {
                let activations = self.activate(call, kernels, &tiles, staged, sorted, dtype)?;
                self.down.launch(
                    call,
                    kernels[1],
                    &tiles,
                    activations,
                    abi::Output::new(rows, row_type),
                    None,
                )?;
            }
            let combine = abi::Combine {
                rows,
                slot_row,
                weights,
                out,
                row_type: row_type.into(),
                dtype: dtype.into(),
                tokens: tokens as i32,
                top_k: top_k as i32,
                cols: hidden as i32,
            };
            // SAFETY: the plan maps each slot to one of `rows` or to none, and `out` is as large as `x`.
            unsafe { call.launch(abi::fp8_combine, &combine) }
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
        Call::produce(&self.device, (dtype, self.count * limit * hidden), |call, out| {
            let kinds = [self.gate_up.kind(x.format()), self.down.kind(None)];
            let (kernels, mut tiles) =
                Tiles::new(call, ProblemShape::masked(self.count, limit), kinds);
            let counts = call.counts(counts, limit)?;
            let out = abi::Output {
                finished: call.scratch(4 * self.count),
                completed: call.read_optional(signals.completed)?,
                ..abi::Output::new(out, dtype)
            };
            tiles.list_masked(call, counts, &out, hidden * dtype.size_in_bytes())?;

            let rows = abi::Rows::masked(self.count, counts);
            let input = abi::InputRows::new(call.source(x)?, rows);
            let staged = self.gate_up.quantizer.prepare(
                call,
                input,
                x.format(),
                kernels[0],
                x.elements().dtype(),
            )?;
            // SAFETY: the tiles stay within each expert's `limit` rows, which every buffer has.
            unsafe {
                let activations = self.activate(call, kernels, &tiles, staged, rows, dtype)?;
                signals.start_event.map_or(Ok(()), |event| call.record(event))?;
                self.down.launch(call, kernels[1], &tiles, activations, out, signals.sm_limit)
            }
        })
    }

    /// The first product and the activation. Returns the token operand of the second.
    ///
    /// # Safety
    ///
    /// `tokens` is an operand for the first of `kernels`. It and `rows` have every row of `tiles`.
    unsafe fn activate(
        &self,
        call: &mut Call,
        kernels: [GemmKernel; 2],
        tiles: &Tiles,
        tokens: abi::Tokens,
        rows: abi::Rows,
        dtype: DType,
    ) -> Result<abi::Tokens> {
        let (width, quantizer) = (self.gate_up.weights.rows() / 2, &self.down.quantizer);
        let is_fused = matches!(self.gate, Gate::Silu | Gate::GeluErf | Gate::GeluTanh);
        let first_product = |call: &mut Call, out| {
            // SAFETY: the caller vouches for `tokens`, and each `out` below is sized for `rows`.
            unsafe { self.gate_up.launch(call, kernels[0], tiles, tokens, out, None) }
        };

        if let Some(recipe) =
            quantizer.blockwise_recipe().filter(|_| is_fused && kernels == [GemmKernel::A8; 2])
        {
            let next = abi::Tokens::fp8(call, rows.len(), width, true);
            let out = abi::Output {
                data: next.data,
                block_scales: next.block_scales,
                dtype: Type::E4M3,
                activation: self.gate.into(),
                rounding: abi::Recipe::from(recipe).rounding,
                rows: rows.len() as i32,
                ..Default::default()
            };
            first_product(call, out)?;
            return Ok(next);
        }

        // The gate is applied by the product's epilogue, or else by whatever reads its output.
        let gates = [self.gate.into(), abi::Activation::default()];
        let (early_gate, late_gate, cols) =
            if is_fused { (gates[0], gates[1], width) } else { (gates[1], gates[0], 2 * width) };
        let between = if is_fused && quantizer.takes_bf16(kernels[1], dtype) {
            DType::BF16
        } else {
            DType::F32
        };
        let data = call.scratch(rows.len() * cols * between.size_in_bytes());
        first_product(
            call,
            abi::Output { activation: early_gate, ..abi::Output::new(data, between) },
        )?;
        let source = abi::Source::plain(data, between.into(), rows.len(), cols);
        let input = abi::InputRows { source, rows, activation: late_gate, interleaved: 1 };
        quantizer.prepare(call, input, None, kernels[1], dtype)
    }
}
