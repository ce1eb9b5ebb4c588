//! A model of real size with random weights, from its `config.json`.
//!
//! The checkpoint on disk has one layer with one expert, and a renaming `VarBuilder` serves it for
//! all. Every layer and expert is still read, copied and packed into memory of its own.

use crate::common::{ModelArgs, open};
use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_fp8::models::Decoder;
use candle_fp8::{CheckpointWriter, Format, QuantConfig, ops};
use candle_nn::VarBuilder;
use serde_json::Value;
use std::collections::HashMap;
use tempfile::TempDir;

/// The deviation of weights whose outputs join the residual stream. What the layers add is small
/// beside the embedding, so that tokens stay distinct and spread over the experts.
const QUIET: f32 = 1e-4;
const USUAL: f32 = 0.02;

pub struct RandomModel {
    pub config: Value,
    pub format: Format,
    pub embedding: Tensor,
    /// Of every MoE layer.
    pub router: Option<Tensor>,
    /// The weights that one token meets in attention, in a dense MLP and in a MoE block.
    pub parameters: [usize; 3],
    tensors: HashMap<String, Tensor>,
    device: Device,
}

impl RandomModel {
    pub fn new(config: Value, format: Format, device: &Device) -> Result<Self> {
        let (embedding, device) = (Tensor::new(0f32, &Device::Cpu)?, device.clone());
        let mut model = Self {
            config,
            format,
            embedding,
            router: None,
            parameters: [0; 3],
            tensors: HashMap::new(),
            device,
        };
        let (vocabulary, hidden) = (model.size("vocab_size"), model.size("hidden_size"));
        model.embedding = model.plain("model.embed_tokens.weight", (vocabulary, hidden), 1.)?;
        model.plain("lm_head.weight", (vocabulary, hidden), USUAL)?;
        for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
            model.filled(&format!("model.{norm}.weight"), &[hidden], 1.)?;
        }
        model.parameters = [model.attention()?, model.dense_mlp()?, model.moe()?];
        Ok(model)
    }

    /// Zero for a key that the config lacks.
    pub fn size(&self, key: &str) -> usize {
        self.config[key].as_u64().unwrap_or(0) as usize
    }

    pub fn is(&self, model_type: &str) -> bool {
        self.config["model_type"] == model_type
    }

    pub fn experts(&self) -> usize {
        self.size("num_experts") + self.size("num_local_experts") + self.size("n_routed_experts")
    }

    pub fn dense_layers(&self) -> usize {
        self.size(if self.experts() == 0 { "num_hidden_layers" } else { "first_k_dense_replace" })
    }

    pub fn head_width(&self) -> usize {
        let usual = self.size("hidden_size") / self.size("num_attention_heads");
        self.config["head_dim"].as_u64().map_or(usual, |width| width as usize)
    }

    pub fn write(&mut self) -> Result<TempDir> {
        let dir = tempfile::tempdir()?;
        std::fs::write(dir.path().join("config.json"), self.config.to_string())?;
        candle_core::safetensors::save(
            &std::mem::take(&mut self.tensors),
            dir.path().join("model.safetensors"),
        )?;
        Ok(dir)
    }

    pub fn load(&self, dir: &TempDir, options: &ModelArgs) -> Result<Decoder> {
        let (quant, vb) = self.open(dir, options)?;
        Ok(Decoder::load(&options.config(dir.path())?, &quant, vb)?)
    }

    pub fn open(
        &self,
        dir: &TempDir,
        options: &ModelArgs,
    ) -> Result<(QuantConfig, VarBuilder<'static>)> {
        let checkpoint = open(dir.path())?;
        // `--random-layers` may leave out a layer that the file has.
        let quant = checkpoint.quant_config().with_unused_tensor_warnings(false);
        let quant = quant.with_policy(options.activations);
        let (dense, has_both) =
            (self.dense_layers(), self.experts() > 0 && self.dense_layers() > 0);
        // The MoE block of a model that has dense layers too is stored as layer 1's.
        let rename = move |name: &str| {
            let mut parts: Vec<_> = name.split('.').collect();
            let layer = parts.get(2).and_then(|layer| layer.parse::<usize>().ok());
            parts
                .iter_mut()
                .filter(|part| part.parse::<usize>().is_ok())
                .for_each(|index| *index = "0");
            if has_both && layer.is_some_and(|layer| layer >= dense) && parts.get(3) == Some(&"mlp")
            {
                parts[2] = "1";
            }
            parts.join(".")
        };
        let vb = checkpoint.var_builder(options.dtype(&self.device), &Device::Cpu).rename_f(rename);
        Ok((quant, vb.set_device(self.device.clone())))
    }

    fn attention(&mut self) -> Result<usize> {
        let (hidden, heads) = (self.size("hidden_size"), self.size("num_attention_heads"));
        let at = |name: &str| format!("model.layers.0.self_attn.{name}");
        let layers = if self.is("deepseek_v2") {
            let [rank, plain, rope, value] =
                ["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
                    .map(|key| self.size(key));
            self.filled(&at("kv_a_layernorm.weight"), &[rank], 1.)?;
            [
                ("q_proj", heads * (plain + rope), hidden),
                ("kv_a_proj_with_mqa", rank + rope, hidden),
                ("kv_b_proj", heads * (plain + value), rank),
                ("o_proj", hidden, heads * value),
            ]
        } else {
            let (width, kv_heads) = (self.head_width(), self.size("num_key_value_heads"));
            if self.is("qwen3") || self.is("qwen3_moe") {
                self.filled(&at("q_norm.weight"), &[width], 1.)?;
                self.filled(&at("k_norm.weight"), &[width], 1.)?;
            }
            let (q, kv) = (heads * width, kv_heads * width);
            [
                ("q_proj", q, hidden),
                ("k_proj", kv, hidden),
                ("v_proj", kv, hidden),
                ("o_proj", hidden, q),
            ]
        };
        for (name, rows, cols) in layers {
            let deviation = if name == "o_proj" { QUIET } else { USUAL };
            if self.is("gpt_oss") {
                self.plain(&at(&format!("{name}.weight")), (rows, cols), deviation)?;
                self.filled(&at(&format!("{name}.bias")), &[rows], 0.)?;
                self.filled(&at("sinks"), &[heads], 1.)?;
            } else {
                self.quantized(&at(name), (rows, cols), deviation)?;
            }
        }
        Ok(layers.iter().map(|(_, rows, cols)| rows * cols).sum())
    }

    fn dense_mlp(&mut self) -> Result<usize> {
        if self.dense_layers() == 0 {
            return Ok(0);
        }
        self.mlp("model.layers.0.mlp", self.size("intermediate_size"))
    }

    fn moe(&mut self) -> Result<usize> {
        let (experts, hidden, top_k) =
            (self.experts(), self.size("hidden_size"), self.size("num_experts_per_tok"));
        if experts == 0 {
            return Ok(0);
        }
        let name = if self.is("mixtral") { "block_sparse_moe" } else { "mlp" };
        let block = format!("model.layers.{}.{name}", usize::from(self.dense_layers() > 0));
        let width = self.config["moe_intermediate_size"]
            .as_u64()
            .map_or(self.size("intermediate_size"), |width| width as usize);
        let router = format!("{block}.{}", if self.is("gpt_oss") { "router" } else { "gate" });
        self.router = Some(self.plain(&format!("{router}.weight"), (experts, hidden), USUAL)?);
        if self.is("gpt_oss") {
            self.filled(&format!("{router}.bias"), &[experts], 0.)?;
            self.stacked_blocks(
                &format!("{block}.experts.gate_up_proj"),
                (2 * width, hidden),
                USUAL,
            )?;
            self.stacked_blocks(&format!("{block}.experts.down_proj"), (hidden, width), QUIET)?;
            return Ok(top_k * 3 * width * hidden);
        }
        let shared = match self.size("n_shared_experts") {
            0 => 0,
            count => self.mlp(&format!("{block}.shared_experts"), count * width)?,
        };
        Ok(shared + top_k * self.mlp(&format!("{block}.experts.0"), width)?)
    }

    fn mlp(&mut self, name: &str, width: usize) -> Result<usize> {
        let hidden = self.size("hidden_size");
        self.quantized(&format!("{name}.gate_proj"), (width, hidden), USUAL)?;
        self.quantized(&format!("{name}.up_proj"), (width, hidden), USUAL)?;
        self.quantized(&format!("{name}.down_proj"), (hidden, width), QUIET)?;
        Ok(3 * width * hidden)
    }

    /// gpt-oss's spelling of MXFP4 experts.
    fn stacked_blocks(
        &mut self,
        name: &str,
        (rows, cols): (usize, usize),
        deviation: f32,
    ) -> Result<()> {
        let weight = ops::quantize(&self.random((rows, cols), deviation)?, self.format)?
            .to_device(&Device::Cpu)?;
        let blocks = weight.codes().reshape((rows, cols / 32, 16))?;
        for (suffix, part) in [("blocks", &blocks), ("scales", weight.scales())] {
            self.tensors
                .insert(format!("{name}_{suffix}"), Tensor::stack(&vec![part; self.experts()], 0)?);
        }
        self.filled(&format!("{name}_bias"), &[self.experts(), rows], 0.)
    }

    fn quantized(&mut self, name: &str, size: (usize, usize), deviation: f32) -> Result<()> {
        let weight =
            ops::quantize(&self.random(size, deviation)?, self.format)?.to_device(&Device::Cpu)?;
        self.tensors.extend(CheckpointWriter::layer_tensors(name, &weight)?);
        let inputs =
            &self.config["quantization_config"]["config_groups"]["group_0"]["input_activations"];
        if inputs["num_bits"] == 4 {
            self.filled(&format!("{name}.input_global_scale"), &[1], 256.)?;
        }
        Ok(())
    }

    fn plain(&mut self, name: &str, size: (usize, usize), deviation: f32) -> Result<Tensor> {
        let values = self.random(size, deviation)?.to_device(&Device::Cpu)?;
        self.tensors.insert(name.into(), values.clone());
        Ok(values)
    }

    fn filled(&mut self, name: &str, dims: &[usize], value: f32) -> Result<()> {
        self.tensors
            .insert(name.into(), Tensor::full(value, dims, &Device::Cpu)?.to_dtype(DType::BF16)?);
        Ok(())
    }

    fn random(&self, size: (usize, usize), deviation: f32) -> Result<Tensor> {
        Tensor::randn(0., deviation, size, &self.device)?
            .to_dtype(DType::BF16)
            .context("random weights")
    }
}
