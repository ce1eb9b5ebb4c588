//! Seeded random shapes, formats and routing rules, through the same checks as the tables.

use super::matmul::{INPUTS, check_case};
use super::quantize::{check_quantize, recipes};
use super::routing::{check_route, logits};
use super::{Input, uneven, width_for};
use crate::support::{Cases, DTYPES, FORMATS, for_all};
use anyhow::Result;
use candle_core::Device;
use candle_fp8::{Format, Routing, Scoring};
use proptest::prelude::*;
use proptest::sample::select;

on_every_device!(any_quantization, any_product, any_routing);

fn any_block() -> impl Strategy<Value = Format> {
    (1..140usize, 1..140usize).prop_map(|(rows, cols)| Format::Fp8Block { rows, cols })
}

fn any_quantization(device: &Device) -> Result<()> {
    let recipe = prop_oneof![3 => select(recipes()), 1 => any_block().prop_map(Into::into)];
    let dims = (1..3usize, 1..40usize, 1..300usize);
    for_all(
        (recipe, dims, select(&DTYPES), any::<u64>()),
        |(recipe, (count, rows, cols), dtype, seed)| {
            let cols = width_for(cols, Input::Plain(dtype), recipe.format);
            check_quantize(&uneven(&[count, rows, cols], dtype, seed)?, recipe, device)
        },
    )
}

fn any_product(device: &Device) -> Result<()> {
    let format = prop_oneof![3 => select(&FORMATS), 1 => any_block()];
    let sizes = (prop_oneof![1..10usize, 1..150usize], 1..200usize, 1..600usize);
    for_all((select(&INPUTS), format, sizes, 0..1000usize), |(input, format, sizes, seed)| {
        let mut cases = Cases::default();
        check_case(&mut cases, input, format, sizes.into(), seed, device);
        cases.finish()
    })
}

fn any_routing(device: &Device) -> Result<()> {
    let sizes = (1..9usize, 1..20usize).prop_flat_map(|(groups, size)| {
        (1..=groups)
            .prop_flat_map(move |kept| (Just((groups, size, kept)), 1..=(kept * size).min(64)))
    });
    let rule = (select(&[Scoring::Softmax, Scoring::Sigmoid]), any::<bool>(), any::<bool>());
    let strategy = (sizes, rule, 1..20usize, select(&DTYPES), any::<u64>());
    for_all(
        strategy,
        |(
            ((groups, size, kept), top_k),
            (scoring, renormalize, with_bias),
            tokens,
            dtype,
            seed,
        )| {
            let routing = Routing::top_k(top_k).with_groups(groups, kept).with_scoring(scoring);
            let logits = logits(tokens, groups * size, dtype, seed)?.to_device(device)?;
            check_route(&logits, &routing.with_renormalize(renormalize), with_bias)
        },
    )
}
