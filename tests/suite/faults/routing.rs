//! Tokens that went to the wrong experts, or with the wrong weights.

use super::UNROUNDED;
use crate::checkpoint::fixture::{Fixture, MOE, Names, Raw};
use crate::layers::model::{BF16, BLOCK, Expert, random_router, tokens, weights_of};
use crate::support::{ensure_close, for_each_kernel, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, DenseMoe, GatedMlp, MoeConfig, Routing, Scoring, SparseMoe};
use candle_nn::Activation;
use serde_json::json;

on_every_device!(
    nan_logits_give_distinct_experts_and_spoil_only_their_token,
    one_nan_in_a_routers_weight_does_not_just_drop_its_expert,
    dropped_groups_supply_no_expert_and_groups_score_their_best_two,
    the_routed_factor_applies_once_and_not_to_shared_experts,
    the_correction_bias_keeps_its_precision,
    groups_are_chosen_by_group_scores
);

const HIDDEN: usize = 128;

/// The router and the sparse layer both send a token with `logits` to `expected`, with its weights.
fn ensure_routes(
    logits: &[f32],
    routing: Routing,
    bias: Option<f32>,
    expected: &[(usize, f64)],
    device: &Device,
) -> Result<()> {
    let experts = Expert::many(BLOCK, logits.len(), HIDDEN, 128)?;
    let bias = bias.map(|bias| super::full(bias, &[logits.len()])).transpose()?;
    let (x, logits) = (tokens(1, HIDDEN, DType::F32)?, Tensor::new(logits, device)?.unsqueeze(0)?);
    let mut sum = Tensor::zeros((1, HIDDEN), DType::F64, &Device::Cpu)?;
    for &(expert, weight) in expected {
        let output = experts[expert].apply(&values(&x)?, Activation::Silu, [false; 2])?;
        sum = (sum + Tensor::from_vec(output, (1, HIDDEN), &Device::Cpu)? * weight)?;
    }
    for_each_kernel(device, || {
        let router = random_router(experts.len(), HIDDEN, routing, bias.as_ref(), device)?;
        let ids = router.route(&logits)?.1.to_vec2::<u32>()?;
        ensure!(
            ids[0].iter().map(|&id| id as usize).eq(expected.iter().map(|(id, _)| *id)),
            "routed to {ids:?}"
        );
        let moe = SparseMoe::new(router, &weights_of(&experts), Activation::Silu, UNROUNDED)?;
        ensure_close(&moe.forward_with_logits(&x.to_device(device)?, &logits)?, &sum, 1e-4)
    })
}

fn nan_logits_give_distinct_experts_and_spoil_only_their_token(device: &Device) -> Result<()> {
    let weights = weights_of(&Expert::many(BLOCK, 8, HIDDEN, 128)?);
    let (x, clean) = (tokens(3, HIDDEN, DType::F32)?.to_device(device)?, randn((3, 8), 0)?);
    let spoiled =
        clean.slice_assign(&[1..2, 0..8], &super::full(f32::NAN, &[1, 8])?)?.to_device(device)?;
    for_each_kernel(device, || {
        [Routing::top_k(3), Routing::top_k(3).with_groups(4, 2)].into_iter().try_for_each(
            |routing| {
                let router = random_router(8, HIDDEN, routing, None, device)?;
                let mut ids = router.route(&spoiled)?.1.to_vec2::<u32>()?.swap_remove(1);
                ids.sort();
                ensure!(ids[0] < ids[1] && ids[1] < ids[2] && ids[2] < 8, "routed to {ids:?}");
                let moe = SparseMoe::new(router, &weights, Activation::Silu, UNROUNDED)?;
                let expected =
                    moe.forward_with_logits(&x, &clean.to_device(device)?)?.to_vec2::<f32>()?;
                let found = moe.forward_with_logits(&x, &spoiled)?.to_vec2::<f32>()?;
                ensure!(found[0] == expected[0] && found[2] == expected[2], "other tokens changed");
                ensure!(
                    found[1].iter().all(|value| value.is_nan()),
                    "the token has a finite output"
                );
                Ok(())
            },
        )
    })
}

fn one_nan_in_a_routers_weight_does_not_just_drop_its_expert(device: &Device) -> Result<()> {
    // The last expert's row, which a token that goes to 2 of 40 would never need.
    let damage = |raw: &mut Raw| raw.bytes[2 * 39 * HIDDEN..][..2].fill(0xff);
    let fixture = Fixture::new(json!(null))
        .with_moe(&vec![Expert::random(BF16, HIDDEN, 32, 0)?; 40], Names::ModelOpt)?
        .edit("mlp.gate.weight", damage);
    let x = tokens(3, HIDDEN, DType::BF16)?.to_device(device)?;
    let sigmoid = Routing::top_k(2).with_scoring(Scoring::Sigmoid);
    fixture.for_each_way(ActivationPolicy::Auto, device, |quant, vb| {
        for routing in [
            sigmoid,
            sigmoid.with_groups(4, 1).with_renormalize(true),
            sigmoid.with_weight_on_input(true),
            Routing::top_k(2).with_scoring(Scoring::SqrtSoftplus),
        ] {
            let config = MoeConfig::new(HIDDEN, 32, 40, routing);
            let sparse = x.apply(&SparseMoe::load(&config, quant, vb.pp(MOE))?)?;
            let dense = x.apply(&DenseMoe::load(&config, quant, vb.pp(MOE))?)?;
            let outputs = [values(&sparse)?, values(&dense)?].concat();
            ensure!(outputs.iter().all(|value| value.is_nan()), "{routing:?} hides the NaN");
        }
        Ok(())
    })
}

fn dropped_groups_supply_no_expert_and_groups_score_their_best_two(device: &Device) -> Result<()> {
    let logits = [0.9f32, 0.1, 0.6, 0.6].map(|score| (score / (1. - score)).ln());
    let routing = Routing::top_k(2).with_scoring(Scoring::Sigmoid).with_groups(2, 1);
    ensure_routes(&logits, routing, Some(-2.), &[(2, 0.6), (3, 0.6)], device)
}

fn groups_are_chosen_by_group_scores(device: &Device) -> Result<()> {
    let logits = [0.2f32, 0.19, 0.05, 0.05, 0.04, 0.1, 0.3, 0.07].map(f32::ln);
    ensure_routes(&logits, Routing::top_k(2).with_groups(2, 1), None, &[(6, 0.3), (5, 0.1)], device)
}

fn the_routed_factor_applies_once_and_not_to_shared_experts(device: &Device) -> Result<()> {
    let (expert, shared) =
        (Expert::random(BF16, HIDDEN, 64, 0)?, Expert::random(BF16, HIDDEN, 32, 1)?);
    let x = tokens(5, HIDDEN, DType::F32)?.to_device(device)?;
    let alone = |mlp: &Expert| {
        x.apply(&GatedMlp::new(&mlp.weights(), Activation::Silu, UNROUNDED, device)?)
    };
    let expected = ((alone(&expert)? * 2.5)? + alone(&shared)?)?;
    let fixture = Fixture::new(json!(null)).with_moe(&vec![expert; 4], Names::ModelOpt)?;
    let routing = Routing::top_k(2).with_renormalize(true).with_scaling_factor(2.5);
    let config = MoeConfig::new(HIDDEN, 64, 4, routing).with_shared_width(32);
    fixture.with_mlp(&format!("{MOE}.shared_experts"), &shared, Names::ModelOpt)?.for_each_way(
        UNROUNDED,
        device,
        |quant, vb| {
            ensure_close(
                &x.apply(&SparseMoe::load(&config, quant, vb.pp(MOE))?)?,
                &expected,
                1e-4,
            )?;
            ensure_close(&x.apply(&DenseMoe::load(&config, quant, vb.pp(MOE))?)?, &expected, 1e-4)
        },
    )
}

fn the_correction_bias_keeps_its_precision(device: &Device) -> Result<()> {
    let experts = Expert::many(BF16, 2, HIDDEN, 64)?;
    let fixture = Fixture::new(json!(null))
        .with_moe(&experts, Names::ModelOpt)?
        .with(format!("{MOE}.gate.weight"), &super::full(0., &[2, HIDDEN])?)
        .with(
            format!("{MOE}.gate.e_score_correction_bias"),
            &Tensor::new(&[8f32, 8.01], &Device::Cpu)?,
        );
    let config = MoeConfig::new(
        HIDDEN,
        64,
        2,
        Routing::top_k(1).with_scoring(Scoring::Sigmoid).with_renormalize(true),
    );
    let x = tokens(2, HIDDEN, DType::BF16)?.to_device(device)?;
    let second =
        x.apply(&GatedMlp::new(&experts[1].weights(), Activation::Silu, UNROUNDED, device)?)?;
    fixture.for_each_way(UNROUNDED, device, |quant, vb| {
        ensure_close(&x.apply(&SparseMoe::load(&config, quant, vb.pp(MOE))?)?, &second, 1e-2)
    })
}
