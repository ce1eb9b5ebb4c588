//! T5's encoder, against candle-transformers' own.

use super::{attend, random_parameters};
use crate::checkpoint::fixture::Way;
use crate::support::ensure_close;
use candle_core::{DType, Device, Result, Tensor};
use candle_fp8::ops::RmsNorm;
use candle_fp8::{
    ActivationPolicy, CheckpointWriter, Embedding, Format, GatedMlp, QuantConfig, QuantLinear,
    Recipe, Shard,
};
use candle_nn::{Activation, VarBuilder};
use candle_transformers::models::t5::{Config, T5EncoderModel};
use serde_json::json;

on_every_device!(a_converted_encoder_gives_the_output_of_the_original);

const VOCABULARY: usize = 96;
const WIDTH: usize = 64;
const INNER: usize = 96;
const HEADS: usize = 4;
const BLOCKS: usize = 2;
const BUCKETS: usize = 32;
const EPS: f64 = 1e-6;

struct Encoder {
    embedding: Embedding,
    /// `[buckets, heads]`: a table, which is never quantized.
    position_bias: Tensor,
    blocks: Vec<Block>,
    norm: RmsNorm,
}

struct Block {
    norms: [RmsNorm; 2],
    qkv: QuantLinear,
    o: QuantLinear,
    mlp: GatedMlp,
}

impl Encoder {
    fn load(quant: &QuantConfig, vb: VarBuilder<'static>) -> Result<Self> {
        let norm = |vb: VarBuilder| RmsNorm::new(&quant.get_plain(WIDTH, "weight", &vb)?, EPS);
        let block = |index| {
            let [first, second] =
                [0, 1].map(|half| vb.pp(format!("encoder.block.{index}.layer.{half}")));
            let (attention, mlp) = (first.pp("SelfAttention"), second.pp("DenseReluDense"));
            let (parts, names) =
                (["q", "k", "v"].map(|name| (name, WIDTH)), ["wi_0", "wi_1", "wo"]);
            Ok(Block {
                norms: [norm(first.pp("layer_norm"))?, norm(second.pp("layer_norm"))?],
                qkv: QuantLinear::load_fused(WIDTH, &parts, quant, attention.clone())?,
                o: QuantLinear::load(WIDTH, WIDTH, quant, attention.pp("o"))?,
                mlp: GatedMlp::load_named(
                    WIDTH,
                    INNER,
                    Activation::NewGelu,
                    names,
                    Shard::WHOLE,
                    quant,
                    mlp,
                )?,
            })
        };
        let table = vb.pp("encoder.block.0.layer.0.SelfAttention.relative_attention_bias");
        Ok(Self {
            embedding: Embedding::load(VOCABULARY, WIDTH, quant, vb.pp("shared"))?,
            position_bias: quant.get_plain((BUCKETS, HEADS), "weight", &table)?,
            blocks: (0..BLOCKS).map(block).collect::<Result<_>>()?,
            norm: norm(vb.pp("encoder.final_layer_norm"))?,
        })
    }

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let (batch, tokens) = ids.dims2()?;
        let pairs = (0..tokens * tokens).map(|pair| bucket(pair / tokens, pair % tokens));
        let bias = self.position_bias.index_select(&Tensor::from_iter(pairs, ids.device())?, 0)?;
        let bias = bias.t()?.reshape((HEADS, tokens, tokens))?;
        let mut x = ids.flatten_all()?.apply(&self.embedding)?.reshape((batch, tokens, WIDTH))?;
        for Block { norms, qkv, o, mlp } in &self.blocks {
            let heads =
                attend(&x.apply(&norms[0])?.apply(qkv)?, HEADS, |s| s.broadcast_add(&bias))?;
            let (normed, sum) = norms[1].forward_residual(&heads.apply(o)?, &x)?;
            x = (sum + normed.apply(mlp)?)?;
        }
        x.apply(&self.norm)
    }
}

/// Each direction has 8 buckets for the nearest distances, and 8 that grow up to a distance of 128.
fn bucket(query: usize, key: usize) -> u32 {
    let distance = query.abs_diff(key) as f32;
    let own = if distance < 8. { distance } else { (8. + 2. * (distance / 8.).log2()).min(15.) };
    own as u32 + if key > query { 16 } else { 0 }
}

fn a_converted_encoder_gives_the_output_of_the_original(device: &Device) -> anyhow::Result<()> {
    let json = json!({
        "vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": WIDTH / HEADS, "d_ff": INNER,
        "num_layers": BLOCKS, "num_heads": HEADS, "relative_attention_num_buckets": BUCKETS,
        "dropout_rate": 0, "layer_norm_epsilon": EPS, "initializer_factor": 1,
        "feed_forward_proj": "gated-gelu", "is_encoder_decoder": true, "pad_token_id": 0,
        "eos_token_id": 1,
    });
    let (config, source): (Config, _) =
        (serde_json::from_value(json.clone())?, tempfile::tempdir()?);
    let mut parameters = random_parameters(|vb| T5EncoderModel::load(vb, &config))?;
    // With no tensor to go by, the original takes the last of the embedding's names.
    parameters = (parameters.into_iter())
        .map(|(name, tensor)| {
            (if name.contains("embed_tokens") { "shared.weight".into() } else { name }, tensor)
        })
        .collect();
    candle_core::safetensors::save(&parameters, source.path().join("model.safetensors"))?;
    std::fs::write(source.path().join("config.json"), json.to_string())?;

    let ids = Tensor::from_iter((0..24u32).map(|at| at * 37 % 96), device)?.reshape((2, 12))?;
    for format in [Format::Fp8Channel, Format::Mxfp8, Format::Nvfp4] {
        let out = tempfile::tempdir()?;
        CheckpointWriter::new(out.path(), Recipe::for_weights(format))?.write(&source, |_| ())?;
        let (quant, vb) = Way::OwnBackend.open(out.path(), DType::F32, device)?;
        let quant = quant.with_policy(ActivationPolicy::Unquantized).strict();
        let converted = Encoder::load(&quant, vb.clone())?;
        quant.check_all_read(&vb)?;
        let is_quantized = |block: &Block| block.qkv.format() == Some(format);
        anyhow::ensure!(converted.blocks.iter().all(is_quantized));
        let expected = T5EncoderModel::load(vb, &config)?.forward(&ids)?;
        ensure_close(&converted.forward(&ids)?, &expected, 1e-4)?;
    }
    Ok(())
}
