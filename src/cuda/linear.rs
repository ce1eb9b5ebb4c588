//! Single products: the dense one, and the masked one.

use super::abi;
use super::call::Call;
use super::heuristics::ProblemShape;
use super::product::{Product, Tiles};
use super::weights::{Part, WIDEST_TILE};
use crate::format::InputRounding;
use crate::tensor::Operand;
use candle_core::{CudaDevice, CudaStorage, DType, Device, Result, Tensor};

#[derive(Debug)]
pub(crate) struct Linear {
    device: CudaDevice,
    product: Product,
    /// F32, padded to whole tiles.
    bias: Option<Tensor>,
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
        let padded = |bias: &Tensor| {
            let bias = bias.pad_with_zeros(0, 0, rows.next_multiple_of(WIDEST_TILE) - rows)?;
            // A copy starts at an aligned address.
            bias.force_contiguous()?.to_device(&Device::Cuda(device.clone()))
        };
        Ok(Self {
            device: device.clone(),
            product: Product::new(device, (1, rows), &parts, input)?,
            bias: bias.map(padded).transpose()?,
        })
    }

    pub fn weight_bytes(&self) -> usize {
        self.product.weights.bytes()
    }

    pub fn forward(&self, x: &Operand, dtype: DType) -> Result<CudaStorage> {
        let rows = x.dims().iter().rev().skip(1).product();
        Call::produce(&self.device, (dtype, rows * self.product.weights.rows()), |call, out| {
            let kind = self.product.kind(x.format());
            let ([kernel], tiles) = Tiles::new(call, ProblemShape::dense(rows), [kind]);
            let input = abi::InputRows::new(call.source(x)?, abi::Rows::all(rows));
            let (product, quantizer) = (&self.product, &self.product.quantizer);
            let tokens = match quantizer.fast_quantize(&input, kernel) {
                Some(rounding) => rounding.prefetching(product.prefetch(&tiles)).launch(call)?,
                None => quantizer.prepare(call, input, x.format(), kernel, x.elements().dtype())?,
            };
            let bias = call.read_optional(self.bias.as_ref())?;
            let out = abi::Output { bias, ..abi::Output::new(out, dtype) };
            // SAFETY: the op checked the width of `x`, and `out` was sized for its rows.
            unsafe { product.launch(call, kernel, &tiles, tokens, out, None) }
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
    let product = Product::new(device, (experts, cols), &[stack], InputRounding::Never)?;
    Call::produce(device, (dtype, experts * rows * cols), |call, out| {
        let shape = ProblemShape::masked(experts, rows);
        let ([kernel], mut tiles) = Tiles::new(call, shape, [product.kind(x.format())]);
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
