//! NVFP4 experts and tokens in the form that FlashInfer and FastDeploy pass them around.

use super::layer::quantized::Quantized;
use super::layer::shape::WeightShape;
use crate::error::about;
use crate::format::{Format, ScaleLayout};
use crate::ops;
use crate::tensor::ScaledTensor;
use crate::weight::{MlpWeights, Weight};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::ops::Range;

/// One NVFP4 product of all experts, as FlashInfer's masked grouped GEMM takes it.
///
/// There, the input is multiplied by its global scale `G` and quantized, and the product of the
/// two operands, each decoded with its block scales alone, is multiplied by `alpha`.
/// [`MaskedMoe::from_packed`](crate::MaskedMoe::from_packed) makes a layer of two of these.
#[derive(Clone, Debug)]
pub struct PackedExperts {
    /// On the CPU, with a global scale of 1.
    weights: ScaledTensor,
    /// For each expert, of the first and of the second half of its rows.
    alphas: Vec<[f32; 2]>,
    input_global_scales: Vec<f32>,
}

impl PackedExperts {
    /// `codes` are U8 `[E, N, K / 2]`, and `block_scales` are F8E4M3 in `layout`.
    /// `input_global_scale` is `G`, and holds one number or one for each expert. So does `alpha`,
    /// which may also be `[E, 2]`, for gate and up.
    pub fn new(
        codes: &Tensor,
        block_scales: &Tensor,
        layout: ScaleLayout,
        alpha: &Tensor,
        input_global_scale: &Tensor,
    ) -> Result<Self> {
        let on_host = |tensor: &Tensor| tensor.to_device(&Device::Cpu);
        let one = Tensor::new(1f32, &Device::Cpu)?;
        let weights = nvfp4_stack(&on_host(codes)?, &on_host(block_scales)?, layout, one)?;
        let experts = weights.dims()[0];
        let numbers = |name: &str, tensor: &Tensor, per_expert: usize| {
            let values = on_host(tensor)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
            let is_per_expert = tensor.dims().first() == Some(&experts)
                && (values.len() == experts || values.len() == experts * per_expert);
            if values.len() != 1 && !is_per_expert {
                bail!("{name} has shape {:?}; expected one number, or [{experts}]", tensor.dims())
            }
            let wanted = experts * per_expert;
            Ok((0..wanted).map(|index| values[index * values.len() / wanted]).collect::<Vec<f32>>())
        };
        let alphas = numbers("alpha", alpha, 2)?.as_chunks().0.to_vec();
        Ok(Self {
            weights,
            alphas,
            input_global_scales: numbers("the input's global scale", input_global_scale, 1)?,
        })
    }

    /// The experts of a fused gate and up, `[E, 2I, H]`, and a down, `[E, H, I]`.
    pub(crate) fn unpack(gate_up: &Self, down: &Self) -> Result<Vec<MlpWeights>> {
        let (&[experts, hidden, width], found) = (down.weights.dims(), gate_up.weights.dims())
        else {
            bail!("down has shape {:?}; expected three axes", down.weights.dims())
        };
        if found != [experts, 2 * width, hidden] {
            bail!(
                "gate and up have shape {found:?}; expected {:?} to match down",
                [experts, 2 * width, hidden]
            )
        }
        if down.alphas.iter().any(|[first, second]| first.to_bits() != second.to_bits()) {
            bail!("down has two alphas for an expert; expected one")
        }
        let expert = |index| {
            let gate = gate_up.weight("gate", index, 0..width)?;
            let up = gate_up.weight("up", index, width..2 * width)?;
            Ok(MlpWeights::new(gate, up, down.weight("down", index, 0..hidden)?))
        };
        (0..experts).map(expert).collect()
    }

    fn weight(&self, role: &str, expert: usize, rows: Range<usize>) -> Result<Weight> {
        let name = format!("{role}[{expert}]");
        let input_global = self.input_global_scales[expert];
        let global = self.alphas[expert][usize::from(rows.start > 0)] * input_global;
        if !(input_global.is_normal() && input_global > 0.) {
            bail!(
                "{name}: the input's global scale is {input_global:e}; expected a positive number"
            )
        }
        let matrix = self.weights.get(expert)?;
        let (codes, scales) = (matrix.codes().clone(), matrix.scales().clone());
        let matrix = ScaledTensor::new(
            Format::Nvfp4,
            codes,
            scales,
            Some(Tensor::new(global, &Device::Cpu)?),
        )?;
        let shape = WeightShape::matrix(matrix.dims()[0], matrix.dims()[1]);
        shape.validate().map_err(|error| about(&name, error))?;
        let values =
            Quantized::from_tensor(&name, &matrix, shape)?.read(0, &rows, &(0..shape.cols))?;
        let weight = Weight { name: name.into(), ..Weight::new(values) };
        Ok(weight.with_calibrated_input(Format::Nvfp4, input_global.recip()))
    }
}

/// Codes `[E, N, K / 2]` with their block scales in either layout.
pub(crate) fn nvfp4_stack(
    codes: &Tensor,
    scales: &Tensor,
    layout: ScaleLayout,
    global_scale: Tensor,
) -> Result<ScaledTensor> {
    let &[experts, rows, bytes] = codes.dims() else {
        bail!("the codes have shape {:?}; expected [experts, rows, columns / 2]", codes.dims())
    };
    let scales = match layout {
        ScaleLayout::RowMajor => scales.clone(),
        ScaleLayout::Swizzled128x4 => {
            let dims = [experts, rows, bytes.saturating_mul(2)];
            ops::unswizzle_scales(
                scales,
                &Format::Nvfp4.scale_shape(&dims, ScaleLayout::RowMajor)?,
            )?
        }
    };
    ScaledTensor::new(Format::Nvfp4, codes.clone(), scales, Some(global_scale))
}

/// FastDeploy's views, whose last axis is the expert, in the order in which they lie in memory.
pub(crate) fn experts_first(view: &Tensor) -> Result<Tensor> {
    match view.rank() {
        3 => view.permute((2, 0, 1)),
        6 => view.permute([5, 2, 4, 0, 1, 3]),
        _ => bail!(
            "a view has shape {:?}; expected [m, columns, experts], or \
             [32, 4, row tiles, 4, column tiles, experts] for swizzled scales",
            view.dims()
        ),
    }
}
