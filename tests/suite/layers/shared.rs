//! Shared experts, which run in the routed experts' products where their shape and format allow.

use super::model::{Expected, Expert, Input, Matrix, patchy, tokens, weighted_sum};
use crate::reference::route;
use crate::support::{Cases, for_each_kernel, randn, values};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::{Auto, Unquantized};
use candle_fp8::{Format, MoeConfig, QuantConfig, Recipe, Routing, SparseMoe, ops};
use candle_nn::Activation::Silu;
use candle_nn::VarBuilder;
use std::collections::HashMap;

on_every_device!(a_shared_expert_of_any_width_is_added);

const HIDDEN: usize = 160;
const EXPERTS: usize = 3;
const ROUTING: Routing = Routing::top_k(2);

/// Unquantized tensors, and the experts that they become when they are quantized on load.
struct Block {
    format: Format,
    tensors: HashMap<String, Tensor>,
}

impl Block {
    fn expert(&mut self, prefix: &str, width: usize) -> Result<Expert> {
        let mut plain = |name, rows, cols: usize| {
            let plain = patchy(rows, cols, 1. / (cols as f32).sqrt(), self.tensors.len() as u64)?;
            self.tensors.insert(format!("{prefix}.{name}.weight"), plain.clone());
            anyhow::Ok(plain)
        };
        let (gate, up) = (plain("gate_proj", width, HIDDEN)?, plain("up_proj", width, HIDDEN)?);
        let down = plain("down_proj", HIDDEN, width)?;
        // In NVFP4, gate and up share the global scale of the two together.
        let (recipe, gate_up) = (Recipe::for_weights(self.format), Tensor::cat(&[&gate, &up], 0)?);
        let matrix = |plain: &Tensor, merged: &Tensor| {
            let weight = match ops::quantize(merged, recipe)?.global_scale() {
                Some(scale) => ops::quantize_with_scale(plain, recipe, scale)?,
                None => ops::quantize(plain, recipe)?,
            };
            Matrix::new(weight, Input::Dynamic(Format::Fp8Block { rows: 1, cols: 128 }.into()))
        };
        Ok(Expert {
            gate: matrix(&gate, &gate_up)?,
            up: matrix(&up, &gate_up)?,
            down: matrix(&down, &down)?,
        })
    }
}

fn check(format: Format, width: usize, shared_width: usize, device: &Device) -> Result<()> {
    let router = ("gate.weight".into(), randn((EXPERTS, HIDDEN), 1)?);
    let mut block = Block { format, tensors: [router].into() };
    let routed = (0..EXPERTS).map(|index| block.expert(&format!("experts.{index}"), width));
    let mut experts = routed.collect::<Result<Vec<_>>>()?;
    experts.push(block.expert("shared_experts", shared_width)?);
    let vb = VarBuilder::from_tensors(block.tensors, DType::F32, device);
    let config = MoeConfig::new(HIDDEN, width, EXPERTS, ROUTING).with_shared_width(shared_width);

    let mut cases = Cases::default();
    for (count, dtype, policy) in
        [(1, DType::BF16, Auto), (3, DType::F32, Unquantized), (150, DType::BF16, Auto)]
    {
        let quant = QuantConfig::default().with_quantize_on_load(format).with_policy(policy);
        let moe = SparseMoe::load(&config, &quant, vb.clone())?;
        let x = tokens(count, HIDDEN, dtype)?.to_device(device)?;
        let logits = randn((count, EXPERTS), 2)?.to_device(device)?;
        let with_shared = |row| [route(row, &ROUTING, None), vec![(EXPERTS, 1.)]].concat();
        let rows = values(&logits)?;
        let routes: Vec<_> = rows.chunks(EXPERTS).map(with_shared).collect();
        let routed: Vec<_> = routes.iter().map(|route| route[..ROUTING.top_k].to_vec()).collect();
        let [all, routed] = [routes, routed].map(|routes| {
            Expected::new(2, |rounds| weighted_sum(&experts, &values(&x)?, &routes, Silu, rounds))
        });
        let (all, (weights, ids)) = (all?, moe.router().route(&logits)?);
        cases.check(format!("{count} tokens"), || {
            routed?.judge(&moe.experts().forward(&x, &ids, &weights)?, policy)?;
            all.judge(&moe.forward_with_routes(&x, &ids, &weights)?, policy)?;
            for_each_kernel(device, || all.judge(&moe.forward_with_logits(&x, &logits)?, policy))
        });
    }
    cases.finish()
}

fn a_shared_expert_of_any_width_is_added(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (format, width, shared_width) in [
        (Format::FP8_BLOCK, 128, 128),
        (Format::FP8_BLOCK, 128, 384),
        // Halves of this one would begin inside a scale block.
        (Format::FP8_BLOCK, 96, 192),
        (Format::Fp8Channel, 40, 80),
        (Format::Nvfp4, 48, 96),
        (Format::Nvfp4, 64, 96),
    ] {
        cases.check(format!("{format}, {width} and {shared_width}"), || {
            check(format, width, shared_width, device)
        });
    }
    cases.finish()
}
