//! The linear layer.

use super::pack;
use crate::adapter::Slot;
use crate::checkpoint::{QuantConfig, Reader, StoredLayer, WeightShape};
use crate::error::about;
use crate::format::Format;
use crate::format::limits::MAX_FEATURES;
use crate::ops::{LowRank, Projection, check};
use crate::shard::Shard;
use crate::weight::{ActivationPolicy, Weight};
use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// A linear layer over FP8, FP4 or unquantized weights.
pub type QuantLinear = LinearLayer<false>;
/// A linear layer that insists on E4M3 weights, with any layout of scales.
pub type Fp8Linear = LinearLayer<true>;

/// What [`QuantLinear`] and [`Fp8Linear`] are: `[.., in_dim]` to `[.., out_dim]`, in F32, F16 or BF16.
///
/// A stored bias is always loaded. Clones share the weights.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{Format, Fp8Linear, QuantConfig};
/// use candle_nn::VarBuilder;
///
/// let device = Device::Cpu;
/// let weight = Tensor::randn(0f32, 0.02, (64, 256), &device)?;
/// let vb = VarBuilder::from_tensors([("proj.weight".into(), weight)].into(), DType::F32, &device);
///
/// let quant = QuantConfig::default().with_quantize_on_load(Format::FP8_BLOCK);
/// let proj = Fp8Linear::load(256, 64, &quant, vb.pp("proj"))?;
/// assert_eq!(Tensor::ones((3, 256), DType::F32, &device)?.apply(&proj)?.dims(), [3, 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LinearLayer<const FP8_ONLY: bool> {
    /// One, unless the parts of a fused layer cannot share a product.
    projections: Arc<[Projection]>,
    adapters: Option<Arc<Slot<LowRank>>>,
    pub(super) in_dim: usize,
    pub(super) out_dim: usize,
    pub(super) device: Device,
    has_bias: bool,
    format: Option<Format>,
    name: Arc<str>,
    span: tracing::Span,
}

impl<const FP8_ONLY: bool> LinearLayer<FP8_ONLY> {
    /// Packs `weight [out_dim, in_dim]` and `bias [out_dim]`, which may be anywhere, for `device`.
    pub fn new(
        weight: impl Into<Weight>,
        bias: Option<&Tensor>,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        Self::new_fused(&[weight.into()], bias, policy, device)
    }

    /// One layer in which the outputs of `parts` lie side by side. Each keeps its scales.
    pub fn new_fused(
        parts: &[Weight],
        bias: Option<&Tensor>,
        policy: ActivationPolicy,
        device: &Device,
    ) -> Result<Self> {
        let (out_dim, in_dim) = joined_dims(parts)?;
        if FP8_ONLY {
            pack::require_e4m3(parts, "QuantLinear")?;
        }
        let mut parts = parts.to_vec();
        if let Some(bias) = bias {
            spread_bias(bias, out_dim, &mut parts)?;
        }
        let name = parts[0].name.clone();
        let projections =
            pack::projections(&parts, policy, device).map_err(|error| about(&name, error))?;
        Ok(Self {
            projections: projections.into(),
            adapters: pack::low_rank(&parts, device)?,
            in_dim,
            out_dim,
            device: device.clone(),
            has_bias: parts.iter().any(|part| part.bias.is_some()),
            format: parts[0].values.format(),
            span: tracing::trace_span!("linear", layer = &*name),
            name,
        })
    }

    /// Loads the layer at `vb`. For a tied output layer, that is the embedding's prefix.
    pub fn load(
        in_dim: usize,
        out_dim: usize,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        Self::load_packed_shard(in_dim, &[(out_dim, Shard::WHOLE)], quant, vb)
    }

    /// Loads several layers as one. `parts` are their names under `vb`, with their output sizes.
    pub fn load_fused(
        in_dim: usize,
        parts: &[(&str, usize)],
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let parts: Vec<_> = parts.iter().map(|&(name, size)| (name, size, Shard::WHOLE)).collect();
        Self::load_column_shard(in_dim, &parts, quant, vb)
    }

    /// [`Self::load_fused`] for a share of the outputs of each part. Sizes are those of the whole.
    /// Each part has its own shard, so that several ranks can hold the same key and value head.
    pub fn load_column_shard(
        in_dim: usize,
        parts: &[(&str, usize, Shard)],
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let reader = Reader::new(quant, &vb).taking_adapters();
        let read = |&(name, size, shard): &(&str, usize, Shard)| {
            StoredLayer::open_linear(
                &reader,
                &reader.path(name),
                WeightShape::matrix(size, in_dim),
            )?
            .read_outputs(0..size, shard)
        };
        Self::new_fused(
            &parts.iter().map(read).collect::<Result<Vec<_>>>()?,
            None,
            quant.policy,
            vb.device(),
        )
    }

    /// [`Self::load_column_shard`] where the parts are consecutive rows of the one layer at `vb`.
    pub fn load_packed_shard(
        in_dim: usize,
        parts: &[(usize, Shard)],
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let out_dim = parts.iter().fold(0, |sum, (size, _)| size.saturating_add(sum));
        let stored = StoredLayer::open_linear(
            &Reader::new(quant, &vb).taking_adapters(),
            &vb.prefix(),
            WeightShape::matrix(out_dim, in_dim),
        )?;
        let mut end = 0;
        let read = |&(size, shard): &(usize, Shard)| {
            end += size;
            stored.read_outputs(end - size..end, shard)
        };
        let parts =
            parts.iter().filter(|(size, _)| *size > 0).map(read).collect::<Result<Vec<_>>>()?;
        // Frees the unquantized weight, if there was one, before the packed copy is made.
        drop(stored);
        Self::new_fused(&parts, None, quant.policy, vb.device())
    }

    /// Loads a share of the inputs. The output is a partial sum, and rank 0 holds the bias.
    pub fn load_row_shard(
        in_dim: usize,
        out_dim: usize,
        shard: Shard,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let stored = StoredLayer::open_linear(
            &Reader::new(quant, &vb).taking_adapters(),
            &vb.prefix(),
            WeightShape::matrix(out_dim, in_dim),
        );
        let weight = stored?.read_inputs(shard)?;
        Self::new(weight, None, quant.policy, vb.device())
    }

    /// `forward` with an output dtype other than the input's.
    pub fn forward_as(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let _entered = self.span.enter();
        let held = self.adapters.as_ref().map(|slot| slot.read());
        let output = match held.as_deref() {
            Some(Some(update)) => update.forward(x, dtype, &self.projections),
            _ => Projection::side_by_side(&self.projections, x, dtype),
        };
        output.map_err(|error| about(&self.name, error))
    }

    /// The width of an input, or of this rank's share of it.
    pub fn in_dim(&self) -> usize {
        self.in_dim
    }

    /// The width of an output, or of this rank's share of it.
    pub fn out_dim(&self) -> usize {
        self.out_dim
    }

    /// The format of the weight, or of a fused layer's first part; `None` if it is not quantized.
    pub fn format(&self) -> Option<Format> {
        self.format
    }

    /// Whether the layer has a bias. All ranks of a sharded layer give the same answer.
    pub fn has_bias(&self) -> bool {
        self.has_bias
    }

    /// Bytes that the weights take on the device, without adapters.
    pub fn weight_bytes(&self) -> usize {
        self.projections.iter().map(Projection::weight_bytes).sum()
    }
}

impl<const FP8_ONLY: bool> Module for LinearLayer<FP8_ONLY> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_as(x, x.dtype())
    }
}

/// Outputs and inputs of `parts` side by side.
fn joined_dims(parts: &[Weight]) -> Result<(usize, usize)> {
    let Some(first) = parts.first() else {
        bail!("a fused layer has no parts; expected one or more")
    };
    let (mut out_dim, in_dim) = (0usize, first.checked_dims()?.1);
    for part in parts {
        let (rows, cols) = part.checked_dims()?;
        if cols != in_dim {
            bail!("{}: a part has {cols} inputs; expected {in_dim}, as the first", part.name)
        }
        out_dim = out_dim.saturating_add(rows);
    }
    if out_dim > MAX_FEATURES {
        bail!(
            "{}: the parts have {out_dim} rows in all; expected at most {MAX_FEATURES}",
            first.name
        )
    }
    Ok((out_dim, in_dim))
}

fn spread_bias(bias: &Tensor, out_dim: usize, parts: &mut [Weight]) -> Result<()> {
    let bias = check::vector("the bias", bias, out_dim, bias.device())?.to_device(&Device::Cpu)?;
    let mut start = 0;
    for part in parts {
        let rows = part.values.dims()[0];
        part.bias = Some(bias.narrow(0, start, rows)?);
        start += rows;
    }
    Ok(())
}
