//! Seeded random shapes, schemes, routing rules and views of the input, against F64.

use super::model::{
    Expected, Expert, Matrix, SCHEMES, random_router, tokens, weighted_sum, weights_of,
};
use crate::reference::route;
use crate::support::{DTYPES, for_all, randn, values, views};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::Unquantized;
use candle_fp8::{QuantLinear, Routing, SparseMoe};
use candle_nn::Activation::Silu;
use proptest::prelude::*;
use proptest::sample::select;

on_every_device!(any_linear_layer, any_sparse_moe);

/// Even, for FP4, and large enough that a relative error is not that of a few numbers.
fn any_size() -> impl Strategy<Value = usize> {
    (16..170usize).prop_map(|half| 2 * half)
}

/// A token count, a dtype, and one of the views.
fn any_input() -> impl Strategy<Value = (usize, DType, usize)> {
    (prop_oneof![1..6usize, 1..90usize], select(&DTYPES), 0..3usize)
}

fn input(kind: (usize, DType, usize), cols: usize, device: &Device) -> Result<Tensor> {
    let (count, dtype, view) = kind;
    Ok(views(&tokens(count, cols, dtype)?, device)?[view].1.clone())
}

fn any_linear_layer(device: &Device) -> Result<()> {
    let strategy = (select(&SCHEMES), 32..300usize, any_size(), any_input());
    for_all(strategy, |(scheme, rows, cols, kind)| {
        let (matrix, x) = (Matrix::random(scheme, rows, cols, 0)?, input(kind, cols, device)?);
        let layer = QuantLinear::new(matrix.weight(), None, Unquantized, device)?;
        let expected = Expected::new(1, |rounds| matrix.apply(&values(&x)?, rounds))?;
        expected.judge(&x.apply(&layer)?, Unquantized)
    })
}

fn any_sparse_moe(device: &Device) -> Result<()> {
    let rule = (1..4usize, 1..4usize).prop_flat_map(|(groups, size)| {
        (1..=groups, 1..=size, any::<bool>()).prop_map(move |(kept, top_k, renormalize)| {
            let routing = Routing::top_k(top_k).with_groups(groups, kept);
            (groups * size, routing.with_renormalize(renormalize))
        })
    });
    let strategy = (select(&SCHEMES), any_size(), any_size(), rule, any_input());
    for_all(strategy, |(scheme, hidden, width, (count, routing), kind)| {
        let experts = Expert::many(scheme, count, hidden, width)?;
        let (x, logits) = (input(kind, hidden, device)?, randn((kind.0, count), 1)?);
        let routes: Vec<_> =
            values(&logits)?.chunks(count).map(|row| route(row, &routing, None)).collect();
        let expected =
            Expected::new(2, |rounds| weighted_sum(&experts, &values(&x)?, &routes, Silu, rounds))?;
        let router = random_router(count, hidden, routing, None, device)?;
        let moe = SparseMoe::new(router, &weights_of(&experts), Silu, Unquantized)?;
        let (_, logits) = &views(&logits, device)?[kind.2];
        expected.judge(&moe.forward_with_logits(&x, logits)?, Unquantized)
    })
}
