//! A factor on the output of each routed expert.

use super::MoeConfig;
use crate::checkpoint::Reader;
use crate::format::ScaleType;
use crate::ops::Routes;
use crate::tensor::{Operand, ScaledTensor};
use crate::weight::{MlpWeights, Weight};
use candle_core::{Device, Result, Tensor, bail};

/// Reads the factors of `config`, if it has any. Where the scales of the `experts` from `first` on
/// can take them in, a step needs no op for them. Otherwise this gives them.
pub(super) fn read(
    config: &MoeConfig,
    reader: &Reader<'_>,
    (experts, first): (&mut [MlpWeights], usize),
) -> Result<Option<Tensor>> {
    let Some(name) = &config.expert_scales_name else { return Ok(None) };
    let name = reader.path(name);
    if config.routing.weight_on_input {
        bail!("{name}: routing weights multiply the experts' inputs; expected their outputs")
    }
    let scales = reader.vector(&name, config.experts)?;
    let factors = scales.to_vec1::<f32>()?;
    let downs = experts.iter().zip(&factors[first..]).map(|(mlp, &by)| scaled(&mlp.down, by));
    let Some(downs) = downs.collect::<Result<Option<Vec<_>>>>()? else { return Ok(Some(scales)) };
    experts.iter_mut().zip(downs).for_each(|(mlp, down)| mlp.down.values = down.into());
    Ok(None)
}

/// The values of `weight` times `factor`, if it has F32 scales that stay positive.
fn scaled(weight: &Weight, factor: f32) -> Result<Option<ScaledTensor>> {
    let (Operand::Scaled(values), None) = (&weight.values, &weight.bias) else { return Ok(None) };
    let times = |scales: &Tensor| scales * f64::from(factor);
    let (scales, global) = match (values.global_scale(), values.format().scale_type()) {
        _ if !(factor > 0. && factor.is_normal()) => return Ok(None),
        (Some(global), _) => (values.scales().clone(), Some(times(global)?)),
        (None, ScaleType::F32) => (times(values.scales())?, None),
        (None, _) => return Ok(None),
    };
    ScaledTensor::new(values.format(), values.codes().clone(), scales, global).map(Some)
}

/// The factors on a device, where they multiply the routing weights.
#[derive(Clone, Debug)]
pub(super) struct ExpertScales {
    factors: Tensor,
    /// A U32 scalar. A caller's ids may be larger, and such experts add nothing.
    last_id: Tensor,
}

impl ExpertScales {
    pub(super) fn new(factors: &Tensor, device: &Device) -> Result<Self> {
        let last_id = Tensor::new(factors.elem_count() as u32 - 1, device)?;
        Ok(Self { factors: factors.to_device(device)?, last_id })
    }

    pub(super) fn apply(&self, routes: &Routes) -> Result<Routes> {
        let (weights, ids) = routes.weights_and_ids()?;
        let known = ids.flatten_all()?.broadcast_minimum(&self.last_id)?;
        let factors = self.factors.index_select(&known, 0)?.reshape(ids.shape())?;
        Ok(Routes::Given { ids, weights: (weights * factors)? })
    }
}
