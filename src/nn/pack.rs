//! Which weights can share a product, and packing them for it.

use crate::format::element::Element;
use crate::format::{Gate, InputRounding};
use crate::ops::{ExpertWeights, Experts, Projection};
use crate::tensor::Operand;
use crate::weight::{ActivationPolicy, MlpWeights, Weight};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::Activation;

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
        Projection::new(&values, joined_bias(run)?.as_ref(), input, device)
    };
    parts.chunk_by(can_join).map(pack).collect()
}

fn joined_bias(parts: &[Weight]) -> Result<Option<Tensor>> {
    if parts.iter().all(|part| part.bias.is_none()) {
        return Ok(None);
    }
    let or_zeros = |part: &Weight| match &part.bias {
        Some(bias) => Ok(bias.clone()),
        None => Tensor::zeros(part.values.dims()[0], DType::F32, &Device::Cpu),
    };
    Tensor::cat(&parts.iter().map(or_zeros).collect::<Result<Vec<_>>>()?, 0).map(Some)
}

/// The experts in one grouped product, or the reason why they cannot be.
pub(super) fn grouped(
    experts: &[MlpWeights],
    activation: Activation,
    policy: ActivationPolicy,
    device: &Device,
) -> Result<std::result::Result<Experts, String>> {
    let gate = Gate::new(activation)?;
    let Some(first) = experts.first() else { bail!("there are no experts; expected one or more") };
    let dims = first.checked_dims()?;
    for expert in experts {
        if expert.checked_dims()? != dims {
            return Ok(Err(format!(
                "{} and {} differ in shape",
                first.gate.name, expert.gate.name
            )));
        }
        if let Some(weight) = expert.all().iter().find(|weight| weight.bias.is_some()) {
            return Ok(Err(format!("{} has a bias", weight.name)));
        }
        if !policy.can_share_input(&expert.gate, &expert.up) {
            return Ok(Err(format!(
                "{} and {} round their input differently",
                expert.gate.name, expert.up.name
            )));
        }
    }
    let gates_and_ups: Vec<&Weight> =
        experts.iter().flat_map(|expert| [&expert.gate, &expert.up]).collect();
    let gates: Vec<&Weight> = experts.iter().map(|expert| &expert.gate).collect();
    let downs: Vec<&Weight> = experts.iter().map(|expert| &expert.down).collect();
    let groups = if policy == ActivationPolicy::Checkpoint { &gates } else { &gates_and_ups };
    let (Some(gate_up_input), Some(down_input)) =
        (policy.rounding(groups), policy.rounding(&downs))
    else {
        return Ok(Err("the experts round their input differently".into()));
    };
    let (gates_and_ups, downs) = match (joined(&gates_and_ups)?, joined(&downs)?) {
        (Ok(gates_and_ups), Ok(downs)) => (gates_and_ups, downs),
        (Err(reason), _) | (_, Err(reason)) => return Ok(Err(reason)),
    };
    let weights: Vec<ExpertWeights> = std::iter::zip(gates_and_ups.as_chunks().0, downs)
        .map(|([gate, up], down)| ExpertWeights { gate: gate.clone(), up: up.clone(), down })
        .collect();
    Experts::new(&weights, gate, gate_up_input, down_input, device).map(Ok)
}

/// The values of `weights`, if one kernel can read them all. Plain ones of several dtypes are widened.
fn joined(weights: &[&Weight]) -> Result<std::result::Result<Vec<Operand>, String>> {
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
