//! The model of `examples/converted`, as it is and with candle's own norm and residual sum.
#![allow(clippy::duplicate_mod)]

mod candle_norms;
#[path = "../../../examples/converted/model.rs"]
mod model;

use anyhow::Result;
use candle_fp8::ops::RmsNorm as ResidualNorm;
use candle_fp8::{Model, QuantConfig};
use candle_nn::VarBuilder;
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;
use std::sync::Arc;

pub fn load(
    has_candle_norms: bool,
    (dir, config): (&Path, &Value),
    quant: &QuantConfig,
    vb: VarBuilder<'static>,
) -> Result<Arc<dyn Model>> {
    Ok(if has_candle_norms {
        let config = Deserialize::deserialize(config)?;
        Arc::new(candle_norms::model::Transformer::new(dir, &config, quant, vb)?)
    } else {
        Arc::new(model::Transformer::new(dir, &Deserialize::deserialize(config)?, quant, vb)?)
    })
}
