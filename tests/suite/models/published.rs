//! What the configs of real models must give.

use crate::support::{Cases, ensure_refused};
use anyhow::{Context, Result, ensure};
use candle_fp8::models::DecoderConfig;
use candle_fp8::{MoeConfig, QuantConfig};
use std::fmt::Debug;
use std::path::Path;

/// The first layer that has experts in all of these models.
const LAYER: usize = 3;

/// Some numbers of a config, or words of its refusal.
type Expected<T> = Result<T, &'static str>;
/// The experts, their width and the top-k of [`LAYER`].
type Block = Expected<[usize; 3]>;
/// The layers and the context.
type Model = Expected<[usize; 2]>;

const DENSE: &str = "is dense";
const BLOCKS_ONLY: &str = "the decoder cannot run model_type";
const UNKNOWN: &str = "` is not supported; expected one of";

/// Each config by the name of its file or folder, and whether it declares a quantization scheme.
const CONFIGS: &[(&str, bool, Block, Model)] = &[
    ("deepseek-v2-lite-fp8.json", true, Ok([64, 1408, 6]), Ok([27, 163_840])),
    ("gpt-oss-20b-mxfp4.json", true, Ok([32, 2880, 4]), Ok([24, 131_072])),
    ("gemma-4-26b-a4b-nvfp4.json", true, Ok([128, 704, 8]), Ok([30, 262_144])),
    ("nemotron-3-nano-nvfp4.json", true, Ok([128, 1856, 6]), Ok([52, 262_144])),
    ("qwen3.5-27b-fp8.json", true, Err(DENSE), Ok([64, 262_144])),
    ("qwen3.5-35b-a3b-fp8.json", true, Ok([256, 512, 8]), Ok([40, 262_144])),
    ("mixtral-8x7b-fp8.json", true, Ok([8, 14336, 2]), Ok([32, 32768])),
    ("qwen3-30b-a3b-fp8.json", true, Ok([128, 768, 8]), Ok([48, 40960])),
    ("qwen3-30b-a3b-nvfp4.json", true, Ok([128, 768, 8]), Ok([48, 40960])),
    ("qwen3-8b-fp8.json", true, Err(DENSE), Ok([36, 40960])),
    ("MiniMaxAI--MiniMax-M2.7", true, Ok([256, 1536, 8]), Ok([62, 204_800])),
    ("Qwen--Qwen3-30B-A3B-FP8", true, Ok([128, 768, 8]), Ok([48, 40960])),
    ("Qwen--Qwen3-32B-FP8", true, Err(DENSE), Ok([64, 40960])),
    ("Qwen--Qwen3.5-27B", false, Err(DENSE), Ok([64, 262_144])),
    ("XiaomiMiMo--MiMo-V2-Flash", true, Err(UNKNOWN), Err(UNKNOWN)),
    ("deepseek-ai--DeepSeek-R1", true, Ok([256, 2048, 8]), Ok([61, 163_840])),
    ("deepseek-ai--DeepSeek-V4-Pro", true, Ok([384, 3072, 6]), Err(BLOCKS_ONLY)),
    ("meta-llama--Llama-4-Maverick-17B-128E-Instruct", false, Ok([128, 8192, 1]), Err(BLOCKS_ONLY)),
    ("nvidia--DeepSeek-V3.1-NVFP4", true, Ok([256, 2048, 8]), Ok([61, 163_840])),
    ("nvidia--DeepSeek-V3.2-NVFP4", true, Ok([256, 2048, 8]), Err(BLOCKS_ONLY)),
    ("nvidia--DeepSeek-V4-Pro-NVFP4", true, Ok([384, 3072, 6]), Err(BLOCKS_ONLY)),
    ("nvidia--GLM-5.1-NVFP4", true, Ok([256, 2048, 8]), Err(BLOCKS_ONLY)),
    ("nvidia--Gemma-4-31B-IT-NVFP4", true, Err(DENSE), Ok([60, 262_144])),
    ("nvidia--Kimi-K2.5-NVFP4", true, Ok([384, 2048, 8]), Ok([61, 262_144])),
    ("nvidia--Kimi-K2.7-Code-NVFP4", true, Ok([384, 2048, 8]), Ok([61, 262_144])),
    ("nvidia--MiniMax-M2.7-NVFP4", true, Ok([256, 1536, 8]), Ok([62, 196_608])),
    ("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8", true, Ok([512, 2688, 22]), Ok([88, 262_144])),
    (
        "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-FP8",
        true,
        Ok([512, 5120, 22]),
        Ok([108, 262_144]),
    ),
    (
        "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4",
        true,
        Ok([128, 1856, 6]),
        Ok([52, 1_048_576]),
    ),
    ("nvidia--Qwen3.5-122B-A10B-NVFP4", true, Ok([256, 1024, 8]), Ok([48, 262_144])),
    ("nvidia--Qwen3.6-27B-NVFP4", true, Err(DENSE), Ok([64, 262_144])),
    ("nvidia--Qwen3.6-35B-A3B-NVFP4", true, Ok([256, 512, 8]), Ok([40, 262_144])),
    ("openai--gpt-oss-20b", true, Ok([32, 2880, 4]), Ok([24, 131_072])),
    ("stepfun-ai--Step-3.7-Flash-FP8", true, Err(UNKNOWN), Err(UNKNOWN)),
    ("zai-org--GLM-5-FP8", true, Ok([256, 2048, 8]), Err(BLOCKS_ONLY)),
    ("zai-org--GLM-5.2-FP8", true, Ok([256, 2048, 8]), Err(BLOCKS_ONLY)),
];

fn ensure_gives<T: PartialEq + Debug>(
    found: candle_core::Result<T>,
    expected: Expected<T>,
) -> Result<()> {
    match expected {
        Err(words) => ensure_refused(found, &[words]),
        Ok(expected) => {
            let found = found?;
            ensure!(found == expected, "{found:?}, not {expected:?}");
            Ok(())
        }
    }
}

/// `dir` holds the config that is listed under the last part of `source`.
fn check(source: &Path, dir: &Path) -> Result<()> {
    let row = CONFIGS.iter().find(|(name, ..)| source.ends_with(name));
    let &(_, is_quantized, block, model) = row.context("the table does not say what it gives")?;
    ensure_gives(QuantConfig::from_dir(dir).map(|quant| quant.is_quantized()), Ok(is_quantized))?;
    let sizes = |moe: MoeConfig| [moe.experts(), moe.expert_width(), moe.routing().top_k];
    ensure_gives(MoeConfig::from_dir(dir, LAYER).map(sizes), block)?;
    ensure_gives(DecoderConfig::from_dir(dir).map(|read| [read.layers(), read.context()]), model)
}

/// Reads the benchmarks' configs, and the folders `OWNER--NAME` in `CANDLE_FP8_CONFIGS`.
#[test]
fn published_configs_are_read() -> Result<()> {
    let (scratch, mut cases) = (tempfile::tempdir()?, Cases::default());
    for entry in std::fs::read_dir("benches/peers/models")? {
        let file = entry?.path();
        std::fs::write(scratch.path().join("config.json"), std::fs::read(&file)?)?;
        cases.check(file.display(), || check(&file, scratch.path()));
    }
    if let Some(root) = std::env::var_os("CANDLE_FP8_CONFIGS").filter(|root| !root.is_empty()) {
        for entry in std::fs::read_dir(root)? {
            let dir = entry?.path();
            if dir.is_dir() {
                cases.check(dir.display(), || check(&dir, &dir));
            }
        }
    }
    cases.finish()
}
