//! What an MLP or an expert may have beyond SwiGLU, and the caller's own routes, against F64.

use super::model::{
    BF16, BLOCK, CHANNEL, Expected, Expert, MXFP4, Matrix, NVFP4, POLICIES, Rounds, STATIC, Scheme,
    random_router, tokens,
};
use crate::reference::route;
use crate::support::{Cases, ensure_close, ensure_refused, for_each_kernel, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_fp8::ActivationPolicy::{self, Auto, Checkpoint, Unquantized};
use candle_fp8::{
    DenseMoe, Experts, GatedMlp, MaskedMoe, MlpActivation, MlpWeights, Routing, Scoring, SparseMoe,
    Weight,
};
use candle_nn::Activation::{Gelu, Mish, Relu2, Silu};

on_every_device!(
    clamps_biases_and_no_gate,
    the_weight_may_be_on_the_input,
    stray_ids_add_nothing_and_repeated_ones_count_twice,
    gate_and_up_may_differ_in_format,
    bad_activations_and_routes_are_named
);

const HIDDEN: usize = 160;
/// Past two K tiles, and ragged.
const WIDTH: usize = 288;
const SILU: MlpActivation = MlpActivation::new(Silu);
const GPT_OSS: MlpActivation = SILU.with_limit(0.8).with_alpha(1.702).with_up_offset(1.);
const INPUTS: [(usize, DType); 4] =
    [(1, DType::BF16), (2, DType::F32), (5, DType::BF16), (140, DType::BF16)];

type Route = Vec<(usize, f64)>;

#[derive(Clone, Copy, Debug)]
struct Variant {
    activation: MlpActivation,
    gated: bool,
    biased: bool,
}

const PLAIN: Variant = Variant { activation: SILU, gated: true, biased: false };
const BIASED: Variant = Variant { activation: GPT_OSS, gated: true, biased: true };

struct Mlp {
    variant: Variant,
    /// Gate, up and down, with their biases.
    linears: [(Matrix, Tensor); 3],
}

impl Mlp {
    fn many(variant: Variant, scheme: Scheme, count: usize) -> Result<Vec<Self>> {
        let random = |index| {
            let Expert { gate, up, down } = Expert::random(scheme, HIDDEN, WIDTH, index)?;
            let size = if variant.biased { 0.5 } else { 0. };
            let bias = |len, part| anyhow::Ok((randn(len, (3 * index + part) as u64)? * size)?);
            let linears =
                [(gate, bias(WIDTH, 0)?), (up, bias(WIDTH, 1)?), (down, bias(HIDDEN, 2)?)];
            Ok(Self { variant, linears })
        };
        (0..count).map(random).collect()
    }

    fn weights(&self) -> Result<MlpWeights> {
        let [gate, up, down] = self.linears.each_ref().map(|(matrix, bias)| -> Result<Weight> {
            Ok(if self.variant.biased { matrix.weight().with_bias(bias)? } else { matrix.weight() })
        });
        Ok(if self.variant.gated {
            MlpWeights::new(gate?, up?, down?)
        } else {
            MlpWeights::ungated(up?, down?)
        })
    }

    fn apply(&self, x: &[f64], rounds: Rounds) -> Result<Vec<f64>> {
        let linear = |index: usize, x: &[f64]| {
            let (matrix, bias) = &self.linears[index];
            let y =
                Tensor::new(matrix.apply(x, rounds)?, &Device::Cpu)?.reshape(((), bias.dim(0)?))?;
            anyhow::Ok(y.broadcast_add(&bias.to_dtype(DType::F64)?)?)
        };
        let MlpActivation { function, alpha, limit, up_offset, .. } = self.variant.activation;
        let [alpha, limit, up_offset] = [alpha, limit, up_offset].map(f64::from);
        let function = |x: Tensor| (x * alpha)?.apply(&function)? / alpha;
        let up = linear(1, x)?;
        let inner = match self.variant.gated {
            true => {
                (function(linear(0, x)?.minimum(limit)?)?
                    * (up.clamp(-limit, limit)? + up_offset)?)?
            }
            false => function(up)?,
        };
        values(&linear(2, &values(&inner)?)?)
    }
}

fn weights_of(experts: &[Mlp]) -> Result<Vec<MlpWeights>> {
    experts.iter().map(Mlp::weights).collect()
}

fn expected(experts: &[Mlp], x: &Tensor, routes: &[Route], on_input: bool) -> Result<Expected> {
    let x = values(x)?;
    Expected::new(2, |rounds| {
        let mut sum = vec![0.; x.len()];
        for (id, expert) in experts.iter().enumerate() {
            let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
            for (token, route) in routes.iter().enumerate() {
                for &(_, weight) in route.iter().filter(|(chosen, _)| *chosen == id) {
                    let (before, after) = if on_input { (weight, 1.) } else { (1., weight) };
                    inputs.extend(x[token * HIDDEN..][..HIDDEN].iter().map(|x| x * before));
                    outputs.push((token, after));
                }
            }
            if outputs.is_empty() {
                continue;
            }
            for ((token, weight), y) in
                outputs.into_iter().zip(expert.apply(&inputs, rounds)?.chunks(HIDDEN))
            {
                sum[token * HIDDEN..].iter_mut().zip(y).for_each(|(sum, y)| *sum += weight * y);
            }
        }
        Ok(sum)
    })
}

/// The sparse layer under every kernel variant, and the dense one.
fn check_moe(experts: &[Mlp], routing: Routing, device: &Device) -> Result<()> {
    let (weights, activation) = (weights_of(experts)?, experts[0].variant.activation);
    let router = random_router(experts.len(), HIDDEN, routing, None, device)?;
    let mut table = Vec::new();
    for (count, dtype) in INPUTS {
        let (x, logits) = (tokens(count, HIDDEN, dtype)?, randn((count, experts.len()), 4)?);
        let routes: Vec<_> =
            values(&logits)?.chunks(experts.len()).map(|row| route(row, &routing, None)).collect();
        let expected = expected(experts, &x, &routes, routing.weight_on_input)?;
        table.push((x.to_device(device)?, logits.to_device(device)?, expected));
    }
    let mut cases = Cases::default();
    for policy in POLICIES {
        let dense = DenseMoe::new(router.clone(), &weights, activation, policy)?;
        let sparse = SparseMoe::new(router.clone(), &weights, activation, policy)?;
        ensure!(sparse.experts().is_grouped() && !dense.experts().is_grouped());
        for (x, logits, expected) in &table {
            let label = |layer| format!("{layer}, {policy}, {:?}", x.dims());
            cases.check(label("dense"), || {
                expected.judge(&dense.forward_with_logits(x, logits)?, policy)
            });
            cases.check(label("sparse"), || {
                for_each_kernel(device, || {
                    expected.judge(&sparse.forward_with_logits(x, logits)?, policy)
                })
            });
        }
    }
    cases.finish()
}

/// One expert as a dense MLP, and as a masked layer.
fn check_alone(
    mlp: &Mlp,
    policies: &[ActivationPolicy],
    masked: bool,
    device: &Device,
) -> Result<()> {
    let (weights, activation, mut cases) =
        (mlp.weights()?, mlp.variant.activation, Cases::default());
    for (count, dtype) in INPUTS {
        let x = tokens(count, HIDDEN, dtype)?.to_device(device)?;
        let expected = Expected::new(2, |rounds| mlp.apply(&values(&x)?, rounds))?;
        for &policy in policies {
            let layer = GatedMlp::new(&weights, activation, policy, device)?;
            cases.check(format!("MLP, {policy}, {count}"), || {
                for_each_kernel(device, || expected.judge(&layer.forward(&x)?, policy))
            });
            if masked {
                let layer =
                    MaskedMoe::new(std::slice::from_ref(&weights), activation, policy, device)?;
                let y = layer.forward(
                    x.unsqueeze(0)?,
                    &Tensor::new(&[count as u32], device)?,
                    dtype,
                )?;
                cases.check(format!("masked, {policy}, {count}"), || expected.judge(&y, policy));
            }
        }
    }
    cases.finish()
}

fn clamps_biases_and_no_gate(device: &Device) -> Result<()> {
    let ungated = |function, biased| Variant {
        activation: MlpActivation::new(function),
        gated: false,
        biased,
    };
    let clamped =
        |function| Variant { activation: MlpActivation::new(function).with_limit(0.7), ..PLAIN };
    let mut cases = Cases::default();
    for (variant, schemes) in [
        (PLAIN, &[BLOCK, NVFP4][..]),
        (BIASED, &[BLOCK, CHANNEL, MXFP4, BF16]),
        (ungated(Relu2, false), &[BLOCK, STATIC, NVFP4]),
        (ungated(Gelu, true), &[BLOCK]),
        (ungated(Mish, true), &[BLOCK]),
        (clamped(Silu), &[BLOCK]),
        (clamped(Mish), &[BLOCK]),
    ] {
        for &scheme in schemes {
            let (experts, label) =
                (Mlp::many(variant, scheme, 3)?, format!("{}, {variant:?}", scheme.0));
            cases.check(&label, || check_moe(&experts, Routing::top_k(2), device));
            cases.check(&label, || check_alone(&experts[0], &POLICIES, true, device));
        }
    }
    cases.finish()
}

fn the_weight_may_be_on_the_input(device: &Device) -> Result<()> {
    let routing =
        |top_k| Routing::top_k(top_k).with_scoring(Scoring::Sigmoid).with_weight_on_input(true);
    let mut cases = Cases::default();
    for (variant, scheme, top_k) in
        [(PLAIN, BLOCK, 1), (BIASED, CHANNEL, 2), (PLAIN, STATIC, 2), (PLAIN, NVFP4, 1)]
    {
        cases
            .check(scheme.0, || check_moe(&Mlp::many(variant, scheme, 3)?, routing(top_k), device));
    }
    cases.finish()
}

fn stray_ids_add_nothing_and_repeated_ones_count_twice(device: &Device) -> Result<()> {
    const IDS: [u32; 11] = [1, 1, 1, 3, 0, u32::MAX, 1, 2, 1 << 31, 1, 1];
    const TOP_K: usize = 4;
    let (mut experts, mut cases) = (Mlp::many(BIASED, BLOCK, 3)?, Cases::default());
    for is_grouped in [true, false] {
        let layer = Experts::new(&weights_of(&experts)?, GPT_OSS, Unquantized, device)?;
        let facts = (layer.is_grouped(), layer.hidden_size(), layer.expert_width(), layer.ids());
        ensure!(facts == (is_grouped, HIDDEN, WIDTH, 0..3), "{facts:?}");
        for (count, dtype) in INPUTS {
            let slot = |slot: usize| match IDS[slot % IDS.len()] as usize {
                id @ ..3 => (id, 0.25 * (1 + slot % 3) as f64),
                id => (id, f64::NAN),
            };
            let slots: Vec<_> = (0..count * TOP_K).map(slot).collect();
            let ids = Tensor::from_iter(slots.iter().map(|slot| slot.0 as u32), device)?;
            let weights = Tensor::from_iter(slots.iter().map(|slot| slot.1 as f32), device)?;
            let (ids, weights) = (ids.reshape((count, TOP_K))?, weights.reshape((count, TOP_K))?);
            let x = tokens(count, HIDDEN, dtype)?.to_device(device)?;
            let routes: Vec<_> = slots.chunks(TOP_K).map(<[_]>::to_vec).collect();
            let expected = expected(&experts, &x, &routes, false)?;
            cases.check(format!("{count} tokens, grouped: {is_grouped}"), || {
                for_each_kernel(device, || {
                    expected.judge(&layer.forward(&x, &ids, &weights)?, Unquantized)
                })?;
                let none = layer.forward(&x, &Tensor::full(7u32, ids.dims(), device)?, &weights)?;
                ensure_close(&none, &x.zeros_like()?, f64::MIN_POSITIVE)
            });
        }
        experts[2] = Mlp::many(BIASED, NVFP4, 1)?.remove(0);
    }
    cases.finish()
}

fn gate_and_up_may_differ_in_format(device: &Device) -> Result<()> {
    let mut mlp = Mlp::many(BIASED, BLOCK, 1)?.remove(0);
    mlp.linears[1].0 = Matrix::random(NVFP4, WIDTH, HIDDEN, 5)?;
    check_alone(&mlp, &[Unquantized, Checkpoint, Auto], false, device)
}

fn bad_activations_and_routes_are_named(device: &Device) -> Result<()> {
    let ungated = weights_of(&Mlp::many(Variant { gated: false, ..PLAIN }, BF16, 2)?)?;
    let mlp = |activation: MlpActivation| GatedMlp::new(&ungated[0], activation, Auto, device);
    ensure_refused(mlp(GPT_OSS), &["without a gate"])?;
    ensure_refused(mlp(SILU.with_limit(f32::NAN)), &["positive limit"])?;
    ensure_refused(mlp(MlpActivation::new(Gelu).with_alpha(2.)), &["alpha", "Silu"])?;

    let layer = Experts::new(&ungated, Relu2, Auto, device)?;
    let x = tokens(3, HIDDEN, DType::F32)?.to_device(device)?;
    let run = |ids: (usize, usize), id_type, weights: (usize, usize)| {
        layer.forward(
            &x,
            &Tensor::zeros(ids, id_type, device)?,
            &Tensor::zeros(weights, DType::F32, device)?,
        )
    };
    ensure_refused(run((2, 2), DType::U32, (2, 2)), &["expert ids", "a row for each token"])?;
    ensure_refused(run((3, 2), DType::I64, (3, 2)), &["expert ids", "U32"])?;
    ensure_refused(run((3, 65), DType::U32, (3, 65)), &["expert ids", "64"])?;
    ensure_refused(run((3, 2), DType::U32, (3, 1)), &["routing weights", "[3, 2]"])
}
