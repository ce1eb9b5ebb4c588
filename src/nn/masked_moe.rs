//! The MoE layer of expert-parallel serving, whose tokens arrive sorted by expert.

use super::moe_weights::read_experts;
use super::{MoeConfig, pack};
use crate::checkpoint::{PackedExperts, QuantConfig, experts_first, nvfp4_stack};
use crate::error::about;
use crate::format::{MlpActivation, ScaleLayout};
use crate::ops::{Mlp, Overlap, check};
use crate::tensor::{Operand, ScaledTensor};
use crate::weight::{ActivationPolicy, MlpWeights};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::{Activation, VarBuilder};

/// Experts for tokens that arrive as `[experts, m, hidden]`, with a row count for each expert that
/// stays on the device. Rows past a count are never read, and come out as zeros.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{ActivationPolicy, Format, MaskedMoe, MlpWeights, ops};
/// use candle_nn::Activation;
///
/// let device = Device::Cpu;
/// let weight = |rows, cols| ops::quantize(&Tensor::randn(0f32, 0.1, (rows, cols), &device)?, Format::Nvfp4);
/// let expert = MlpWeights::new(weight(64, 32)?, weight(64, 32)?, weight(32, 64)?);
/// let moe = MaskedMoe::new(&[expert.clone(), expert], Activation::Silu, ActivationPolicy::Auto, &device)?;
///
/// let x = Tensor::ones((2, 4, 32), DType::BF16, &device)?;
/// let counts = Tensor::new(&[3u32, 0], &device)?;
/// assert_eq!(moe.forward(&x, &counts, DType::BF16)?.dims(), [2, 4, 32]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MaskedMoe {
    experts: Mlp,
    /// F32 `[experts]`, if the input of every expert is calibrated for NVFP4.
    input_scales: Option<Tensor>,
    span: tracing::Span,
}

impl MaskedMoe {
    /// Packs the experts for `device`. They must have one shape and one kind of format.
    pub fn new(
        experts: &[MlpWeights],
        activation: impl Into<MlpActivation>,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        if !experts.is_empty() {
            check::expert_count("the layer", experts.len())?;
        }
        let scales: Option<Vec<f32>> = experts
            .iter()
            .map(|expert| expert.gate.as_ref().unwrap_or(&expert.up).nvfp4_input_scale())
            .collect();
        let experts = match pack::grouped(experts, activation.into(), policy, device, None)? {
            Ok(experts) => experts,
            Err(reason) => bail!("{reason}; expected experts that can share one grouped product"),
        };
        let input_scales = scales.map(|scales| Tensor::new(scales, device)).transpose()?;
        Ok(Self { experts, input_scales, span: tracing::trace_span!("masked-moe") })
    }

    /// A SiLU layer from FlashInfer's arguments: `gate_up` is `[E, 2I, H]` with the gate first, and
    /// `down` is `[E, H, I]`. [`ActivationPolicy::Checkpoint`] rounds to NVFP4 as FlashInfer does.
    pub fn from_packed(
        gate_up: &PackedExperts,
        down: &PackedExperts,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        Self::new(&PackedExperts::unpack(gate_up, down)?, Activation::Silu, policy, device)
    }

    /// Loads this rank's routed experts of the MoE layer at `vb`, without router or shared experts.
    /// Latent projections are the caller's too: they come before and after the dispatch.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        let (experts, _) = read_experts(config, &config.reader(quant, &vb)?)?;
        Self::new(&experts, config.activation, quant.policy, vb.device())
            .map_err(|error| about(vb.prefix(), error))
    }

    /// Runs expert `e` on the first `counts[e]` rows of `x [experts, m, hidden]`.
    ///
    /// `counts` is U32 or I32, and is clamped to `0..=m`. An `x` that is already quantized is not
    /// rounded again.
    pub fn forward(&self, x: impl Into<Operand>, counts: &Tensor, dtype: DType) -> Result<Tensor> {
        self.forward_overlapped(x, counts, dtype, &Overlap::default())
    }

    /// [`Self::forward`] with the means to overlap communication with the second product.
    pub fn forward_overlapped(
        &self,
        x: impl Into<Operand>,
        counts: &Tensor,
        dtype: DType,
        overlap: &Overlap,
    ) -> Result<Tensor> {
        let _entered = self.span.enter();
        self.experts.forward_masked(&x.into(), counts, dtype, overlap)
    }

    /// The input for tokens that arrive in NVFP4 under this layer's own global scales: `codes`
    /// U8 `[experts, m, hidden / 2]`, and F8E4M3 `block_scales` in `layout`.
    pub fn packed_input(
        &self,
        codes: &Tensor,
        block_scales: &Tensor,
        layout: ScaleLayout,
    ) -> Result<ScaledTensor> {
        let Some(global_scales) = self.input_scales.clone() else {
            bail!(
                "an expert has no NVFP4 input scale; expected a `ScaledTensor`, which brings its own"
            )
        };
        nvfp4_stack(codes, block_scales, layout, global_scales)
    }

    /// [`Self::packed_input`] for FastDeploy's views: `codes [m, hidden / 2, experts]`, with plain
    /// scales `[m, hidden / 16, experts]` or swizzled ones `[32, 4, rm, 4, rk, experts]`. Views of
    /// memory that has the experts first are not copied to be reordered.
    pub fn expert_last_input(&self, codes: &Tensor, block_scales: &Tensor) -> Result<ScaledTensor> {
        let layout = if block_scales.rank() == 3 {
            ScaleLayout::RowMajor
        } else {
            ScaleLayout::Swizzled128x4
        };
        self.packed_input(&experts_first(codes)?, &experts_first(block_scales)?, layout)
    }

    /// Bytes that the weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        self.experts.weight_bytes()
    }
}
