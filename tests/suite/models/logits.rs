use super::{Folder, for_each_folder};
use crate::support::{
    for_each_kernel, for_each_named_kernel, may_multiply_in_i8, randn, relative_error, values,
};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::ActivationPolicy::{Auto, Checkpoint, Unquantized};
use candle_fp8::models::{Decoder, DecoderConfig};
use candle_fp8::{Format, QuantConfig, Recipe, ops};
use candle_nn::VarBuilder;
use std::collections::HashMap;

pub(super) const F32_BOUND: f64 = 1e-4;
pub(super) const HALF_BOUND: f64 = 0.04;

on_every_device!(
    unrounded_activations_give_the_logits,
    half_precision_stays_close,
    rounding_costs_no_more_than_the_scheme_does,
    decoding_agrees_with_one_pass,
    long_prompts_agree_however_they_are_cut,
    latent_prompts_agree_absorbed_and_expanded,
    a_quantized_head_is_smaller_and_close,
);

fn unrounded_activations_give_the_logits(device: &Device) -> Result<()> {
    for_each_folder(|folder| {
        let stock = folder.load(DType::F32, Unquantized, device)?;
        folder.compare("F32 unquantized", &folder.one_pass(&stock)?, &folder.logits, F32_BOUND)?;
        let own = folder.load_exact(&folder.config()?, device)?;
        folder.compare("F32 by the backend", &folder.one_pass(&own)?, &folder.logits, F32_BOUND)
    })
}

/// Only the CPU's sums are exact enough for every activation to round as it did in torch.
#[test]
fn rounded_activations_give_the_logits_of_the_scheme() -> Result<()> {
    for_each_folder(|folder| {
        let found = folder.one_pass(&folder.load(DType::F32, Checkpoint, &Device::Cpu)?)?;
        let expected = folder.rounded.as_ref().unwrap_or(&folder.logits);
        folder.compare("F32 checkpoint", &found, expected, 1e-3)
    })
}

fn half_precision_stays_close(device: &Device) -> Result<()> {
    let check = |dtype: DType| {
        for_each_folder(|folder| {
            let found = folder.one_pass(&folder.load(dtype, Unquantized, device)?)?;
            folder.compare(&format!("{dtype:?} unquantized"), &found, &folder.logits, HALF_BOUND)
        })
    };
    check(DType::F16)?;
    for_each_kernel(device, || check(DType::BF16))
}

/// In each device's usual dtype. In BF16, activations round another way than they did in torch, so
/// a token close to a routing tie can change experts, and that alone can exceed the bound.
fn rounding_costs_no_more_than_the_scheme_does(device: &Device) -> Result<()> {
    let dtype = device.bf16_default_to_f32();
    let check = |kernel: &str, folder: &Folder| {
        let bound = match &folder.rounded {
            Some(rounded) => 1.5 * relative_error(&values(rounded)?, &values(&folder.logits)?),
            None => HALF_BOUND,
        };
        [Checkpoint, Auto].into_iter().try_for_each(|policy| {
            // `auto` never rounds activations to FP4, whose gap would hide a wrong scale. It may
            // round those of a mixed checkpoint's FP8 layers, and those of folded weights.
            let is_fp4 = folder.name.contains("fp4") && !folder.name.contains("fp8");
            let stays_bf16 = policy == Auto && is_fp4 && !kernel.contains("fold=1");
            let bound = if stays_bf16 { bound.min(HALF_BOUND) } else { bound };
            let found = folder.one_pass(&folder.load(dtype, policy, device)?)?;
            folder.compare(
                &format!("{dtype:?} {policy}, from unrounded"),
                &found,
                &folder.logits,
                bound,
            )
        })
    };
    for_each_named_kernel(device, |kernel| for_each_folder(|folder| check(kernel, folder)))
}

/// Only the dense MLP of this model is large enough for the CPU's 8-bit integers.
#[test]
fn products_in_8_bit_integers_keep_the_logits() -> Result<()> {
    let folder = Folder::shipped("deepseek_v3-fp8-block")?;
    for_each_named_kernel(&Device::Cpu, |kernel| {
        let found = folder.one_pass(&folder.load(DType::F32, Auto, &Device::Cpu)?)?;
        ensure_i8_error(kernel, &found, &folder.logits, HALF_BOUND)
    })
}

/// Here every matrix is large enough. Each token goes to both experts, so no routing tie can flip.
#[test]
fn a_model_that_runs_wholly_in_8_bit_integers_stays_close() -> Result<()> {
    let config = DecoderConfig::from_json(
        r#"{"model_type": "mixtral", "vocab_size": 128, "hidden_size": 512, "intermediate_size": 256,
            "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 8,
            "num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 64}"#,
    )?;
    let mut shapes =
        vec![("model.embed_tokens".to_string(), 128, 512), ("lm_head".into(), 128, 512)];
    let mut norms = vec!["model.norm".to_string()];
    for layer in ["model.layers.0", "model.layers.1"] {
        norms.extend(["input", "post_attention"].map(|norm| format!("{layer}.{norm}_layernorm")));
        shapes.extend(
            ["q", "k", "v", "o"].map(|x| (format!("{layer}.self_attn.{x}_proj"), 512, 512)),
        );
        shapes.push((format!("{layer}.block_sparse_moe.gate"), 2, 512));
        for expert in [0, 1].map(|expert| format!("{layer}.block_sparse_moe.experts.{expert}")) {
            let matrices = [("w1", 256, 512), ("w2", 512, 256), ("w3", 256, 512)];
            shapes.extend(
                matrices.map(|(name, rows, cols)| (format!("{expert}.{name}"), rows, cols)),
            );
        }
    }
    let mut tensors = HashMap::new();
    for (seed, (name, rows, cols)) in (0..).zip(shapes) {
        tensors.insert(name + ".weight", (randn((rows, cols), seed)? / (cols as f64).sqrt())?);
    }
    for name in norms {
        tensors.insert(name + ".weight", Tensor::ones(512, DType::F32, &Device::Cpu)?);
    }
    for format in [Format::FP8_BLOCK, Format::Nvfp4] {
        let logits = |policy| -> Result<Tensor> {
            let quant = QuantConfig::default().with_recipe_on_load(Some(Recipe::new(format)));
            let vb = VarBuilder::from_tensors(tensors.clone(), DType::F32, &Device::Cpu);
            let model = Decoder::load(&config, &quant.with_policy(policy), vb)?;
            Ok(model.sequence()?.forward(&Vec::from_iter(0..40))?)
        };
        // `unrounded_activations_give_the_logits` holds this policy to transformers' logits.
        let exact = logits(Unquantized)?;
        // Eight products in turn, whose documented errors add in squares.
        let bound = 8f64.sqrt() * 2e-2;
        for_each_named_kernel(&Device::Cpu, |kernel| {
            ensure_i8_error(kernel, &logits(Auto)?, &exact, bound)
        })?;
    }
    Ok(())
}

/// The error is under `bound`, and shows that 8-bit integers were used if the kernel has them.
fn ensure_i8_error(kernel: &str, found: &Tensor, expected: &Tensor, bound: f64) -> Result<()> {
    let error = relative_error(&values(found)?, &values(expected)?);
    println!("{kernel}, 8-bit integers: error {error:.2e}, bound {bound:.2e}");
    // Every other algorithm for so many tokens is at least ten times as exact.
    let uses_i8 = may_multiply_in_i8(kernel, found.dim(0)?, (512, 256));
    ensure!(error < bound && (error > 5e-3) == uses_i8, "the error is {error:.2e}");
    Ok(())
}

/// The logits of `tokens` when they arrive `step` at a time.
pub(super) fn in_steps(model: &Decoder, tokens: &[u32], step: usize) -> Result<Tensor> {
    let mut sequence = model.sequence()?;
    let parts = tokens.chunks(step).map(|part| sequence.forward(part));
    Ok(Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?)
}

fn decoding_agrees_with_one_pass(device: &Device) -> Result<()> {
    for_each_folder(|folder| {
        for (dtype, bound) in [(DType::F32, F32_BOUND), (DType::BF16, HALF_BOUND)] {
            let model = folder.load(dtype, Unquantized, device)?;
            let whole = folder.one_pass(&model)?;
            let decoded = in_steps(&model, &folder.tokens, 1)?;
            folder.compare(&format!("{dtype:?} token by token"), &decoded, &whole, bound)?;
            let last = model.sequence()?.forward_last(&folder.tokens)?;
            let expected = whole.get(folder.tokens.len() - 1)?;
            folder.compare(&format!("{dtype:?} last token"), &last, &expected, bound)?;
        }
        Ok(())
    })
}

/// The prompt spans several blocks of queries and outgrows the cache. The model has one layer with
/// a window and one without, and no router whose ties could flip.
fn long_prompts_agree_however_they_are_cut(device: &Device) -> Result<()> {
    let folder = Folder::shipped("qwen3-bf16")?;
    let model = folder.load(DType::F32, Unquantized, device)?;
    let tokens: Vec<u32> = (0..650).map(|i| i * i % 127).collect();
    let decoded = in_steps(&model, &tokens, 1)?;
    [3, 100, 513, 650].into_iter().try_for_each(|step| {
        let found = in_steps(&model, &tokens, step)?;
        folder.compare(&format!("{step} tokens a pass"), &found, &decoded, F32_BOUND)
    })
}

fn latent_prompts_agree_absorbed_and_expanded(device: &Device) -> Result<()> {
    let folder = Folder::shipped("deepseek_v3-fp8-block")?;
    for (dtype, bound) in [(DType::F32, F32_BOUND), (DType::BF16, HALF_BOUND)] {
        let model = folder.load(dtype, Unquantized, device)?;
        let absorbed = ops::with_kernel("expand=0", || folder.one_pass(&model))?;
        let expanded = ops::with_kernel("expand=1", || folder.one_pass(&model))?;
        ensure!(values(&absorbed)? != values(&expanded)?, "the same path ran twice");
        folder.compare(&format!("{dtype:?} absorbed"), &absorbed, &folder.logits, bound)?;
        folder.compare(&format!("{dtype:?} expanded"), &expanded, &folder.logits, bound)?;
    }
    Ok(())
}

fn a_quantized_head_is_smaller_and_close(device: &Device) -> Result<()> {
    for name in ["mixtral-fp8-static", "qwen3-bf16"] {
        let folder = Folder::shipped(name)?;
        let plain = folder.load_exact(&folder.config()?, device)?;
        let model = folder.load_exact(&folder.config()?.with_quantized_head(true), device)?;
        ensure!(model.weight_bytes() < plain.weight_bytes(), "{name}: the head kept its size");
        // Rounding normally distributed weights to E4M3 moves a product by 0.027.
        folder.compare("fp8-channel head", &folder.one_pass(&model)?, &folder.logits, 0.04)?;
    }
    Ok(())
}
