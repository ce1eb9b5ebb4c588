//! Single GEMMs: the dense one, and the masked one.

use super::abi;
use super::adapter::LowRank;
use super::call::Call;
use super::problem::ProblemShape;
use super::product::{LastChoice, Product, Tiles};
use super::weights::Part;
use crate::format::{FusedActivation, InputRounding};
use crate::tensor::Operand;
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};

#[derive(Debug)]
pub(crate) struct Linear {
    device: CudaDevice,
    product: Product,
    last_choice: LastChoice<1>,
}

impl Linear {
    /// `parts` lie one below the other. They and the F32 `bias` may be on any device.
    pub fn new(
        device: &CudaDevice,
        parts: &[Operand],
        bias: Option<&Tensor>,
        input: InputRounding,
    ) -> Result<Self> {
        let mut rows = 0;
        let place = |weight| {
            let first_row = rows;
            rows += Operand::dims(weight)[0];
            Part { weight, first_group: 0, first_row, row_stride: 1 }
        };
        let parts: Vec<_> = parts.iter().map(place).collect();
        let product = Product::new(device, (1, rows), &parts, bias, input)?;
        Ok(Self { device: device.clone(), product, last_choice: LastChoice::default() })
    }

    pub fn weight_bytes(&self) -> usize {
        self.product.weight_bytes()
    }

    /// `activation` is applied to `x` first. A gated one takes the two halves of each row. `update` is
    /// an adapter with the result of its [`LowRank::shrink`].
    pub fn forward(
        &self,
        x: &Operand,
        activation: Option<FusedActivation>,
        update: Option<(&LowRank, &Tensor)>,
        dtype: DType,
    ) -> Result<CudaStorage> {
        let (product, rows) = (&self.product, x.dims().iter().rev().skip(1).product());
        Call::produce(&self.device, (dtype, rows * product.weights.rows()), |call, out| {
            let kind = product.kind(x.format());
            let ([kernel], tiles) =
                Tiles::new(call, ProblemShape::dense(rows), [kind], &self.last_choice);
            let input = abi::InputRows {
                activation: activation.map(Into::into).unwrap_or_default(),
                ..abi::InputRows::new(call.source(x)?, abi::Rows::all(rows))
            };
            let tokens = product.dense_tokens(call, kernel, &tiles, input, x)?;
            let (mut out, mut afterwards) = (abi::Output::new(out, dtype), None);
            if let Some((factors, inner)) = update {
                match factors.in_epilogue(call, kernel, inner)? {
                    Some(update) => out.update = update,
                    None => {
                        afterwards = Some(factors.in_place(call, x.elements(), inner, out.data)?)
                    }
                }
            }
            // SAFETY: the op checked the width of `x`, and `out` was sized for its rows.
            unsafe {
                product.launch(call, kernel, &tiles, tokens, out, None)?;
                afterwards.map_or(Ok(()), |update| call.launch(abi::fp8_low_rank_expand, &update))
            }
        })
    }
}

/// `x` is `[E, M, K]` and `weight` is `[E, N, K]`.
pub(crate) fn masked_matmul(
    device: &CudaDevice,
    x: &Operand,
    weight: &Operand,
    counts: &Tensor,
    alpha: Option<&Tensor>,
    dtype: DType,
) -> Result<CudaStorage> {
    let (experts, rows, cols) = (x.dims()[0], x.dims()[1], weight.dims()[1]);
    let stack = Part { weight, first_group: 0, first_row: 0, row_stride: 1 };
    let product = Product::new(device, (experts, cols), &[stack], None, InputRounding::Never)?;
    Call::produce(device, (dtype, experts * rows * cols), |call, out| {
        let shape = ProblemShape::masked(experts, rows);
        let ([kernel], mut tiles) =
            Tiles::new(call, shape, [product.kind(x.format())], &LastChoice::default());
        let counts = call.counts(counts, rows)?;
        let out = abi::Output { alpha: call.read_optional(alpha)?, ..abi::Output::new(out, dtype) };
        tiles.list_masked(call, counts, &out, cols * dtype.size_in_bytes())?;
        let input = abi::InputRows::new(call.source(x)?, abi::Rows::masked(experts, counts));
        let tokens =
            product.quantizer.prepare(call, input, x.format(), kernel, x.elements().dtype())?;
        // SAFETY: the op checked the shapes, and the tiles stay within each expert's rows.
        unsafe { product.launch(call, kernel, &tiles, tokens, out, None) }
    })
}
