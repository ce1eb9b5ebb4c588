//! Llama, Qwen3 and Qwen3-MoE in the style of candle-transformers, from this crate's public parts.

use super::ResidualNorm;
use candle_core::{DType, Module, Result, Tensor, bail};
use candle_fp8::ops::{self, Batch, KvPages, Qkv, RmsNorm, Rope};
use candle_fp8::{
    Embedding, GatedMlp, KvShape, Model, MoeConfig, QuantConfig, QuantLinear, SparseMoe, State,
    Step, load_layers,
};
use candle_nn::{Activation, VarBuilder};
use serde::Deserialize;
use std::path::Path;

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ModelType {
    Llama,
    Qwen3,
    Qwen3Moe,
}

#[derive(Deserialize)]
pub struct Config {
    model_type: ModelType,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    hidden_act: Activation,
    rms_norm_eps: f64,
    max_position_embeddings: Option<usize>,
    rope_theta: Option<f32>,
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<RopeParameters>,
    #[serde(default)]
    use_sliding_window: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct RopeParameters {
    #[serde(alias = "type")]
    rope_type: String,
    rope_theta: Option<f32>,
}

impl Config {
    fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    fn rope_frequencies(&self) -> Result<Vec<f32>> {
        let theta = match &self.rope_parameters {
            Some(rope) if rope.rope_type != "default" => {
                bail!("this example has no `{}` RoPE; `generate` has", rope.rope_type)
            }
            rope => rope.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta),
        };
        let (theta, width) = (theta.unwrap_or(1e4), self.head_dim());
        Ok((0..width).step_by(2).map(|i| theta.powf(i as f32 / width as f32).recip()).collect())
    }
}

fn residual_norm(cfg: &Config, quant: &QuantConfig, vb: VarBuilder) -> Result<ResidualNorm> {
    ResidualNorm::new(&quant.get_plain(cfg.hidden_size, "weight", &vb)?, cfg.rms_norm_eps)
}

struct Attention {
    qkv_proj: QuantLinear,
    o_proj: QuantLinear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

impl Attention {
    fn new(cfg: &Config, quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        let (heads, kv_heads) = (cfg.num_attention_heads, cfg.num_key_value_heads);
        let head_dim = cfg.head_dim();
        let (q_size, kv_size) = (heads * head_dim, kv_heads * head_dim);
        let parts = [("q_proj", q_size), ("k_proj", kv_size), ("v_proj", kv_size)];
        let head_norm = |name| {
            let weight = || quant.get_plain(head_dim, "weight", &vb.pp(name));
            let has_norm = cfg.model_type != ModelType::Llama;
            has_norm.then(|| RmsNorm::new(&weight()?, cfg.rms_norm_eps)).transpose()
        };
        Ok(Self {
            qkv_proj: QuantLinear::load_fused(cfg.hidden_size, &parts, quant, vb.clone())?,
            o_proj: QuantLinear::load(q_size, cfg.hidden_size, quant, vb.pp("o_proj"))?,
            q_norm: head_norm("q_norm")?,
            k_norm: head_norm("k_norm")?,
            heads,
            kv_heads,
            head_dim,
        })
    }

    fn forward(&self, x: &Tensor, rope: &Rope, pages: &KvPages, batch: &Batch) -> Result<Tensor> {
        let qkv = x.apply(&self.qkv_proj)?.reshape((x.dim(0)?, (), self.head_dim))?;
        let q = qkv.narrow(1, 0, self.heads)?;
        let k = qkv.narrow(1, self.heads, self.kv_heads)?;
        let v = qkv.narrow(1, self.heads + self.kv_heads, self.kv_heads)?;
        let qkv = Qkv::new(&q, &k, &v).with_norms(self.q_norm.as_ref(), self.k_norm.as_ref());
        let q = ops::rope_and_cache(qkv, rope, pages, batch)?;
        let attention = ops::Attention::new((self.head_dim as f64).sqrt().recip());
        attention.forward(&q, pages, batch)?.flatten_from(1)?.apply(&self.o_proj)
    }
}

struct Layer {
    input_layernorm: ResidualNorm,
    self_attn: Attention,
    post_attention_layernorm: ResidualNorm,
    mlp: Box<dyn Module + Send + Sync>,
}

impl Layer {
    fn new(
        dir: &Path,
        index: usize,
        cfg: &Config,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let (hidden, width) = (cfg.hidden_size, cfg.intermediate_size);
        let mlp: Box<dyn Module + Send + Sync> = if vb.contains_tensor("mlp.gate.weight") {
            Box::new(SparseMoe::load(&MoeConfig::from_dir(dir, index)?, quant, vb.pp("mlp"))?)
        } else {
            Box::new(GatedMlp::load(hidden, width, cfg.hidden_act, quant, vb.pp("mlp"))?)
        };
        let norm = |name| residual_norm(cfg, quant, vb.pp(name));
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            self_attn: Attention::new(cfg, quant, vb.pp("self_attn"))?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            mlp,
        })
    }
}

pub struct Transformer {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: ResidualNorm,
    lm_head: QuantLinear,
    rope: Rope,
    state: State,
    context: usize,
}

impl Transformer {
    /// `dir` holds the `config.json` that `cfg` came from.
    pub fn new(
        dir: &Path,
        cfg: &Config,
        quant: &QuantConfig,
        vb: VarBuilder<'static>,
    ) -> Result<Self> {
        if cfg.use_sliding_window {
            bail!("this example has no sliding window; `generate` has")
        }
        let (vocab, hidden, body) = (cfg.vocab_size, cfg.hidden_size, vb.pp("model"));
        let rope = Rope::new(&cfg.rope_frequencies()?, vb.device())?;
        let layer = |index| Layer::new(dir, index, cfg, quant, body.pp("layers").pp(index));
        let is_tied = cfg.tie_word_embeddings && !vb.contains_tensor("lm_head.weight");
        let head = if is_tied { body.pp("embed_tokens") } else { vb.pp("lm_head") };
        let head_quant = quant.clone().with_quantize_on_load(None);
        let kv_shape = KvShape::new(cfg.num_key_value_heads, cfg.head_dim(), cfg.head_dim());
        Ok(Self {
            embed_tokens: Embedding::load(vocab, hidden, quant, body.pp("embed_tokens"))?,
            layers: load_layers(cfg.num_hidden_layers, vb.device(), layer, || ())?,
            norm: residual_norm(cfg, quant, body.pp("norm"))?,
            lm_head: QuantLinear::load(hidden, vocab, &head_quant, head)?,
            rope,
            state: State::paged(kv_shape, vb.dtype()),
            context: cfg.max_position_embeddings.unwrap_or(usize::MAX),
        })
    }
}

impl Model for Transformer {
    fn states(&self) -> Vec<State> {
        vec![self.state.clone(); self.layers.len()]
    }

    fn vocab_size(&self) -> usize {
        self.lm_head.out_dim()
    }

    fn context(&self) -> usize {
        self.context
    }

    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        ids.apply(&self.embed_tokens)
    }

    /// Each branch is added to the residual by the norm that follows it.
    fn forward(&self, step: &Step, embeddings: &Tensor) -> Result<Tensor> {
        let mut residual = embeddings.clone();
        let mut x = residual.apply(&self.layers[0].input_layernorm)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let next = self.layers.get(index + 1).map_or(&self.norm, |next| &next.input_layernorm);
            let attended =
                layer.self_attn.forward(&x, &self.rope, step.pages(index)?, step.batch())?;
            (x, residual) =
                layer.post_attention_layernorm.forward_residual(&attended, &residual)?;
            (x, residual) = next.forward_residual(&layer.mlp.forward(&x)?, &residual)?;
        }
        Ok(x)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.lm_head.forward_as(hidden, DType::F32)
    }
}
