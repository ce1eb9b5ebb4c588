//! Which weights can share a product, and packing them for it.

use crate::adapter::Slot;
use crate::format::element::Element;
use crate::format::limits::MAX_SHARED_PARTS;
use crate::format::{Format, FusedActivation, InputRounding, MlpActivation, Recipe};
use crate::ops::{LowRank, Mlp, Offloading, Projection};
use crate::tensor::{Operand, WeightStack};
use crate::weight::{ActivationPolicy, MlpWeights, Weight};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::sync::Arc;

/// A value, or why there is none. That is no error: the caller may have a slower way.
type OrReason<T> = std::result::Result<T, String>;

pub(super) fn require_e4m3<'a>(
    weights: impl IntoIterator<Item = &'a Weight>,
    general: &str,
) -> Result<()> {
    for Weight { values, name, .. } in weights {
        match values.format() {
            Some(format) if format.element() == Element::E4M3 => {}
            Some(format) => {
                bail!("{name}: the weight is {format}; expected FP8 (`{general}` takes any format)")
            }
            None => bail!(
                "{name}: the weight is unquantized; expected FP8 (quantize it on load, or use `{general}`)"
            ),
        }
    }
    Ok(())
}

/// One projection for each run of `parts` that can share their input and their kernel.
pub(super) fn projections(
    parts: &[Weight],
    policy: ActivationPolicy,
    device: &Device,
) -> Result<Vec<Projection>> {
    let can_join = |a: &Weight, b: &Weight| {
        Projection::can_join(&a.values, &b.values) && policy.can_share_input(a, b)
    };
    let pack = |run: &[Weight]| {
        let group = if policy == ActivationPolicy::Checkpoint { &run[..1] } else { run };
        let input =
            policy.rounding(&group.iter().collect::<Vec<_>>()).unwrap_or(InputRounding::Never);
        let values: Vec<Operand> = run.iter().map(|part| part.values.clone()).collect();
        Projection::new(
            &values,
            joined_bias(&run.iter().collect::<Vec<_>>())?.as_ref(),
            input,
            device,
        )
    };
    parts.chunk_by(can_join).map(pack).collect()
}

/// For the adapters of `parts`, whose outputs lie side by side, if any of them takes adapters.
pub(super) fn low_rank(parts: &[Weight], device: &Device) -> Result<Option<Arc<Slot<LowRank>>>> {
    let (mut targets, mut outputs, mut dtype) = (Vec::new(), 0, DType::F32);
    for part in parts {
        if let Some(target) = &part.target {
            targets.push((outputs, target.clone()));
            dtype = if target.dtype.size_in_bytes() == 2 { target.dtype } else { DType::F32 };
        }
        outputs += part.values.dims()[0];
    }
    let on = device.clone();
    Slot::new(targets, device, move |updates| LowRank::new(updates, outputs, dtype, &on))
}

fn joined_bias(parts: &[&Weight]) -> Result<Option<Tensor>> {
    if parts.iter().all(|part| part.bias.is_none()) {
        return Ok(None);
    }
    let or_zeros = |part: &&Weight| match &part.bias {
        Some(bias) => Ok(bias.clone()),
        None => Tensor::zeros(part.values.dims()[0], DType::F32, &Device::Cpu),
    };
    Tensor::cat(&parts.iter().map(or_zeros).collect::<Result<Vec<_>>>()?, 0).map(Some)
}

/// The experts in the two grouped products, or the reason why they cannot share those.
pub(super) fn grouped(
    experts: &[MlpWeights],
    activation: MlpActivation,
    policy: ActivationPolicy,
    device: &Device,
    offloading: Option<Offloading>,
) -> Result<OrReason<Mlp>> {
    let Some(first) = experts.first() else { bail!("there are no experts; expected one or more") };
    let activation = FusedActivation::new(activation, first.gate.is_some())?;
    let dims = first.checked_dims()?;
    for expert @ MlpWeights { gate, up, .. } in experts {
        if expert.checked_dims()? != dims || gate.is_some() != activation.gated {
            return Ok(Err(format!("{} and {} differ in shape", first.up.name, up.name)));
        }
        if expert.takes_adapters() {
            return Ok(Err(format!("{} takes adapters", up.name)));
        }
        if let Some(gate) = gate.as_ref().filter(|gate| !policy.can_share_input(gate, up)) {
            return Ok(Err(format!("{} and {} round their input differently", gate.name, up.name)));
        }
    }
    let gate_ups: Vec<_> = experts.iter().flat_map(MlpWeights::gate_and_up).collect();
    let downs: Vec<_> = experts.iter().map(|expert| &expert.down).collect();
    match (stack(&gate_ups, activation.inputs(), policy)?, stack(&downs, 1, policy)?) {
        (Ok(gate_up), Ok(down)) => Mlp::new(gate_up, down, activation, device, offloading).map(Ok),
        (Err(reason), _) | (_, Err(reason)) => Ok(Err(reason)),
    }
}

/// One grouped product, in which each group has `parts` of `weights`.
fn stack(
    weights: &[&Weight],
    parts: usize,
    policy: ActivationPolicy,
) -> Result<OrReason<WeightStack>> {
    // `checkpoint` has a scale for each group, which the group's parts share.
    let step = if policy == ActivationPolicy::Checkpoint { parts } else { 1 };
    let Some(input) = policy.rounding(&weights.iter().copied().step_by(step).collect::<Vec<_>>())
    else {
        return Ok(Err("the experts round their input differently".into()));
    };
    let bias = joined_bias(weights)?;
    Ok(joined(weights)?.map(|weights| WeightStack { weights, bias, input }))
}

/// A shared expert cut along its width into experts like `routed`, if their sum is the same.
pub(super) fn shared_parts(
    shared: &MlpWeights,
    routed: &MlpWeights,
    policy: ActivationPolicy,
) -> Result<Option<Vec<MlpWeights>>> {
    let ((whole, _), (width, _)) = (shared.checked_dims()?, routed.checked_dims()?);
    // Under `auto` the experts of a product share the smallest allowance, which would slow the rest.
    let is_alike = shared.all().zip(routed.all()).all(|(a, b)| {
        Projection::can_join(&a.values, &b.values)
            && (policy != ActivationPolicy::Auto || policy.rounding(&[a]) == policy.rounding(&[b]))
    });
    let keeps_scales = match policy.rounding(&[&shared.down]) {
        Some(InputRounding::Dynamic(Recipe { format, .. })) => {
            !format.has_tensor_scale() && width.is_multiple_of(format.block().1)
        }
        Some(InputRounding::Calibrated(Recipe { format, .. }, _)) => {
            format == Format::Fp8Tensor || width.is_multiple_of(format.block().1)
        }
        Some(InputRounding::Never | InputRounding::Within(_)) | None => true,
    };
    let divides = whole.is_multiple_of(width) && (1..=MAX_SHARED_PARTS).contains(&(whole / width));
    if !(is_alike && divides && (keeps_scales || whole == width)) {
        return Ok(None);
    }
    (0..whole).step_by(width).map(|start| shared.narrow(start, width)).collect()
}

/// The values of `weights`, if one kernel can read them all. Plain ones of several dtypes are widened.
fn joined(weights: &[&Weight]) -> Result<OrReason<Vec<Operand>>> {
    let first = weights[0];
    let Some(odd) =
        weights.iter().find(|weight| !Projection::can_join(&first.values, &weight.values))
    else {
        return Ok(Ok(weights.iter().map(|weight| weight.values.clone()).collect()));
    };
    if weights.iter().any(|weight| weight.values.format().is_some()) {
        let [first, odd] = [first, odd].map(|weight| match weight.values.format() {
            Some(format) => format!("{} ({format})", weight.name),
            None => format!("{} (unquantized)", weight.name),
        });
        return Ok(Err(format!("{first} and {odd} differ in format")));
    }
    let widened =
        weights.iter().map(|weight| Ok(weight.values.elements().to_dtype(DType::F32)?.into()));
    widened.collect::<Result<_>>().map(Ok)
}
