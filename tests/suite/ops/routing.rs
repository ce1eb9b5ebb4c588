//! `route` against the reference.

use super::{ensure_near, ensure_same};
use crate::reference;
use crate::support::{Cases, DTYPES, randn, values, views};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Routing, Scoring, ops};

on_every_device!(
    real_and_odd_rules,
    the_lower_index_wins_a_tie,
    one_nan_score_spoils_all_weights,
    any_axes_and_strides
);

/// Logits on a grid that every dtype holds: two scores are equal, or far enough apart that F32
/// orders them as F64 does.
pub(super) fn logits(tokens: usize, experts: usize, dtype: DType, seed: u64) -> Result<Tensor> {
    Ok(((randn((tokens, experts), seed)? * 16.)?.round()? / 16.)?.to_dtype(dtype)?)
}

pub(super) fn check_route(logits: &Tensor, routing: &Routing, with_bias: bool) -> Result<()> {
    let experts = logits.dim(logits.rank() - 1)?;
    let bias = (randn(experts, 7)? * 0.1)?.to_device(logits.device())?;
    let (weights, ids) = ops::route(logits, routing, with_bias.then_some(&bias))?;
    let dims = [&logits.dims()[..logits.rank() - 1], &[routing.top_k]].concat();
    ensure!(weights.dims() == dims && weights.dtype() == DType::F32, "the weights are {weights:?}");
    ensure!(ids.dims() == dims && ids.dtype() == DType::U32, "the ids are {ids:?}");

    let (logits, bias) = (values(logits)?, values(&bias)?);
    let chosen = logits
        .chunks(experts)
        .flat_map(|row| reference::route(row, routing, with_bias.then_some(&bias)));
    let (expected_ids, expected): (Vec<_>, Vec<_>) =
        chosen.map(|(id, weight)| (id as f64, weight)).unzip();
    ensure_same("ids", &values(&ids)?, &expected_ids)?;
    ensure_near(&values(&weights)?, &expected, routing.top_k, 2e-6)
}

fn real_and_odd_rules(device: &Device) -> Result<()> {
    let sigmoid = |top_k| Routing::top_k(top_k).with_scoring(Scoring::Sigmoid);
    let rules = [
        (1, Routing::top_k(1), false),
        (8, Routing::top_k(2).with_renormalize(true), false),
        (5, Routing::top_k(5), true),
        (128, Routing::top_k(8), false),
        (160, Routing::top_k(6).with_groups(8, 3).with_scaling_factor(16.), false),
        (256, sigmoid(8).with_groups(8, 4).with_renormalize(true).with_scaling_factor(2.5), true),
        (384, sigmoid(8).with_renormalize(true), true),
        (256, Routing::top_k(6).with_scoring(Scoring::SqrtSoftplus).with_renormalize(true), true),
        (33, sigmoid(4).with_groups(11, 2), true),
        (70, sigmoid(3).with_groups(70, 5), true),
        (1024, sigmoid(32).with_groups(4, 1), false),
        (2048, Routing::top_k(64).with_groups(128, 40).with_renormalize(true), false),
    ];
    let mut cases = Cases::default();
    for (experts, routing, with_bias) in rules {
        for (dtype, tokens) in DTYPES.into_iter().zip([1, 7, 20_000 / experts.max(60)]) {
            cases.check(
                format!("{tokens} x {experts} {dtype:?}, {routing:?}, bias {with_bias}"),
                || {
                    check_route(
                        &logits(tokens, experts, dtype, 1)?.to_device(device)?,
                        &routing,
                        with_bias,
                    )
                },
            );
        }
    }
    cases.finish()
}

fn the_lower_index_wins_a_tie(device: &Device) -> Result<()> {
    let logits = Tensor::zeros((1, 96), DType::F32, device)?;
    for routing in [Routing::top_k(4), Routing::top_k(4).with_groups(48, 2)] {
        ensure_same("ids", &values(&ops::route(&logits, &routing, None)?.1)?, &[0., 1., 2., 3.])?;
    }
    Ok(())
}

fn one_nan_score_spoils_all_weights(device: &Device) -> Result<()> {
    let nan = f32::NAN;
    let logits = Tensor::new(&[[nan, 0., f32::NEG_INFINITY, nan], [nan; 4]], device)?;
    let (weights, ids) =
        ops::route(&logits, &Routing::top_k(3).with_scoring(Scoring::Sigmoid), None)?;
    ensure_same("ids", &values(&ids)?, &[1., 2., 0., 0., 1., 2.])?;
    ensure_same("weights", &values(&weights)?, &[f64::NAN; 6])?;

    let (weights, ids) = ops::route(&logits, &Routing::top_k(2).with_groups(2, 1), None)?;
    ensure_same("grouped ids", &values(&ids)?, &[0., 1., 0., 1.])?;
    ensure_same("grouped weights", &values(&weights)?, &[f64::NAN; 4])
}

fn any_axes_and_strides(device: &Device) -> Result<()> {
    let logits = logits(6, 12, DType::BF16, 2)?;
    let on_device = logits.to_device(device)?;
    let shapes = [("a vector", on_device.get(1)?), ("three axes", on_device.reshape((2, 3, 12))?)];
    let mut cases = Cases::default();
    for (name, view) in views(&logits, device)?.into_iter().chain(shapes) {
        cases.check(name, || check_route(&view, &Routing::top_k(3), true));
    }
    let (weights, ids) = ops::route(&on_device.narrow(0, 0, 0)?, &Routing::top_k(3), None)?;
    ensure!(weights.dims() == [0, 3] && ids.dims() == [0, 3]);
    cases.finish()
}
