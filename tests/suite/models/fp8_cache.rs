//! Whole models whose keys and values are cached in FP8.

use super::logits::in_steps;
use super::{Folder, for_each_model};
use crate::checkpoint::fixture::{Fixture, WAYS};
use crate::support::{ensure_refused, relative_error, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use serde_json::Value;

on_every_device!(logits_stay_close, the_checkpoints_scales_are_used);

/// Keys and values each keep about 1 part in 40, which small random models amplify. The median
/// leaves out the tokens that change experts.
fn logits_stay_close(device: &Device) -> Result<()> {
    let check = |folder: &Folder| {
        let model = folder.load_exact(&folder.config()?.with_fp8_cache(true), device)?;
        ensure!(model.cache(1)?.layers().iter().all(|pages| pages.keys().dtype() == DType::U8));
        for step in [folder.tokens.len(), 1] {
            let (found, expected) =
                (values(&in_steps(&model, &folder.tokens, step)?)?, values(&folder.logits)?);
            let rows =
                found.chunks(folder.logits.dim(1)?).zip(expected.chunks(folder.logits.dim(1)?));
            let mut errors: Vec<_> =
                rows.map(|(found, expected)| relative_error(found, expected)).collect();
            errors.sort_by(f64::total_cmp);
            let median = errors[errors.len() / 2];
            println!("{}, {step} tokens a step: median error {median:.3}", folder.name);
            ensure!(
                (1e-4..0.2).contains(&median),
                "{step} tokens a step: the median error is {median:.2e}"
            );
        }
        Ok(())
    };
    ["qwen3-bf16", "deepseek_v3-fp8-block", "gpt_oss-mxfp4"]
        .into_iter()
        .try_for_each(|name| check(&Folder::shipped(name)?))?;
    for_each_model(
        |folder| if folder.dir.starts_with(super::SHIPPED) { check(folder) } else { Ok(()) },
    )
}

fn the_checkpoints_scales_are_used(device: &Device) -> Result<()> {
    let folder = Folder::shipped("qwen3-bf16")?;
    let logits = |scales: &[(&str, f32)]| -> Result<candle_core::Result<Tensor>> {
        let mut fixture = Fixture::read(&folder.dir)?;
        for (name, scale) in scales {
            fixture = fixture.with(
                format!("model.layers.0.self_attn.{name}"),
                &Tensor::new(*scale, &Device::Cpu)?,
            );
        }
        let dir = fixture.write()?;
        Ok(folder
            .moved_to(dir.path())
            .load_exact(&folder.config()?.with_fp8_cache(true), device)
            .and_then(|model| folder.one_pass(&model))
            .map_err(candle_core::Error::msg))
    };
    let of = |scales: &[(&str, f32)]| values(&logits(scales)??);
    let (plain, scaled) = (of(&[])?, of(&[("k_scale", 0.03), ("v_scale", 0.03)])?);
    ensure!(plain != scaled && scaled != of(&[("k_scale", 0.03)])?, "a scale has no effect");
    ensure!(plain == of(&[("k_scale", 2f32.powi(-30))])?, "a small scale clips");
    ensure!(scaled == of(&[("k_proj.k_scale", 0.03), ("v_proj.v_scale", 0.03)])?);
    ensure!(scaled == of(&[("kv_scale", 0.03)])?);
    ensure_refused(logits(&[("v_scale", 0.)])?, &["layers.0.self_attn.v_scale holds 0"])?;

    let dir = Fixture::new(Value::Null)
        .with("attn.k_scale", &Tensor::new(&[[0.3f32], [0.7]], &Device::Cpu)?)
        .write()?;
    for way in &WAYS[..2] {
        let (quant, vb) = way.open(dir.path(), DType::BF16, device)?;
        ensure!(quant.kv_scales(&vb.pp("attn"))? == [0.7, 1.], "{way:?}");
    }
    Ok(())
}
