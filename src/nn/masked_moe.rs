//! The MoE layer of expert-parallel serving, whose tokens arrive sorted by expert.

use super::{MoeConfig, pack};
use crate::checkpoint::{ActivationPolicy, MlpWeights, QuantConfig, Reader, about};
use crate::ops::{Experts, Overlap};
use crate::tensor::Operand;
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
    experts: Experts,
    span: tracing::Span,
}

impl MaskedMoe {
    /// Packs the experts for `device`. They must have one shape and one kind of format.
    pub fn new(
        experts: &[MlpWeights],
        activation: Activation,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        match pack::grouped(experts, activation, policy, device)? {
            Ok(experts) => Ok(Self { experts, span: tracing::trace_span!("masked-moe") }),
            Err(reason) => bail!("{reason}; expected experts that can share one grouped product"),
        }
    }

    /// Loads this rank's routed experts of the MoE layer at `vb`, without router or shared experts.
    pub fn load(config: &MoeConfig, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        let (experts, _) = config.read_experts(&Reader::new(quant, &vb))?;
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

    /// Bytes that the weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        self.experts.weight_bytes()
    }
}
