//! Compiles the bundled decoder in a crate of its own, where only the public API is in reach.
//!
//! Besides its sources it gets four files that read JSON and name limits, and use nothing else.
#![allow(dead_code, unused_imports)]

#[path = "../src/error.rs"]
mod error;
#[path = "../src/checkpoint/files/json.rs"]
mod json;
#[path = "../src/format/limits.rs"]
pub(crate) mod limits;
#[path = "../src/models/mod.rs"]
mod models;
#[path = "../src/checkpoint/files/text.rs"]
mod text;

use candle_core::{DType, Device, Result};
use candle_fp8::*;
// The sources name each item by the library's private module that it is defined in.
use {candle_fp8 as nn, candle_fp8 as shard};

mod checkpoint {
    pub(crate) use crate::{json::*, text::*};
    pub use candle_fp8::*;
}

mod format {
    pub(crate) use crate::limits;
    pub use candle_fp8::*;
}

#[test]
fn it_computes_what_the_bundled_one_does() -> Result<()> {
    for name in ["deepseek_v3-fp8-block", "gpt_oss-mxfp4", "models/nemotron_h-biased"] {
        let dir = &format!("tests/data/{name}");
        // SAFETY: no test writes to these folders.
        let checkpoint = unsafe { Checkpoint::open(dir)? };
        let (quant, vb) =
            (checkpoint.quant_config(), checkpoint.var_builder(DType::F32, &Device::Cpu));
        let config = candle_fp8::models::DecoderConfig::from_dir(dir)?;
        let bundled = candle_fp8::models::Decoder::load(&config, &quant, vb.clone())?;
        let outside = models::Decoder::load(&models::DecoderConfig::from_dir(dir)?, &quant, vb)?;
        let logits =
            [bundled.sequence()?.forward(&[1, 2, 3])?, outside.sequence()?.forward(&[1, 2, 3])?];
        assert_eq!(logits[0].to_vec2::<f32>()?, logits[1].to_vec2::<f32>()?);
    }
    Ok(())
}
