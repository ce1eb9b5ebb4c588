//! A diffusion transformer in a single file, with candle's layers and with ours.

use super::{attend, random_parameters};
use crate::adapters::Lora;
use crate::checkpoint::fixture::Way;
use crate::support::{ensure_close, randn};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_fp8::{
    ActivationPolicy, Adapter, Adapters, CheckpointWriter, Format, QuantConfig, QuantLinear, Recipe,
};
use candle_nn::{Conv2d, Conv2dConfig, VarBuilder};
use std::collections::HashMap;

on_every_device!(a_converted_diffusion_transformer_gives_the_output_of_the_original);

const PREFIX: &str = "model.diffusion_model";
const CHANNELS: usize = 4;
const PATCH: usize = 2;
const PATCHES: usize = 12;
const WIDTH: usize = 64;
const HEADS: usize = 2;

type Layer = Box<dyn Module>;

/// All that the conversion changes.
#[derive(Clone, Copy)]
enum Layers<'a> {
    Original,
    Converted(&'a QuantConfig),
}

impl Layers<'_> {
    fn linear(self, inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Layer> {
        Ok(match self {
            Self::Original => Box::new(candle_nn::linear(inputs, outputs, vb)?),
            Self::Converted(quant) => Box::new(QuantLinear::load(inputs, outputs, quant, vb)?),
        })
    }

    fn qkv(self, vb: VarBuilder) -> Result<Layer> {
        let parts = ["to_q", "to_k", "to_v"].map(|name| (name, WIDTH));
        if let Self::Converted(quant) = self {
            return Ok(Box::new(QuantLinear::load_fused(WIDTH, &parts, quant, vb)?));
        }
        let [q, k, v] = parts.map(|(name, size)| candle_nn::linear(WIDTH, size, vb.pp(name)));
        let (q, k, v) = (q?, k?, v?);
        Ok(Box::new(move |x: &Tensor| {
            Tensor::cat(&[x.apply(&q)?, x.apply(&k)?, x.apply(&v)?], D::Minus1)
        }))
    }
}

struct Dit {
    patches: Conv2d,
    positions: Tensor,
    time: Layer,
    blocks: Vec<Block>,
    head: Layer,
}

struct Block {
    /// A shift, a scale and a gate for each half of the block.
    modulation: Layer,
    qkv: Layer,
    out: Layer,
    mlp: [Layer; 2],
}

impl Dit {
    fn load(layers: Layers, vb: VarBuilder) -> Result<Self> {
        let block = |vb: VarBuilder| {
            let linear = |inputs, outputs, name| layers.linear(inputs, outputs, vb.pp(name));
            Ok(Block {
                modulation: linear(WIDTH, 6 * WIDTH, "modulation.1")?,
                qkv: layers.qkv(vb.pp("attn"))?,
                out: linear(WIDTH, WIDTH, "attn.to_out.0")?,
                mlp: [linear(WIDTH, 4 * WIDTH, "mlp.0")?, linear(4 * WIDTH, WIDTH, "mlp.2")?],
            })
        };
        let strided = Conv2dConfig { stride: PATCH, ..Default::default() };
        Ok(Self {
            patches: candle_nn::conv2d(CHANNELS, WIDTH, PATCH, strided, vb.pp("patches"))?,
            positions: vb.get((PATCHES, WIDTH), "positions.weight")?,
            time: layers.linear(WIDTH, WIDTH, vb.pp("time_in"))?,
            blocks: (0..2).map(|index| block(vb.pp("blocks").pp(index))).collect::<Result<_>>()?,
            head: layers.linear(WIDTH, CHANNELS * PATCH * PATCH, vb.pp("head"))?,
        })
    }

    fn forward(&self, latents: &Tensor, time: &Tensor) -> Result<Tensor> {
        let tokens = latents.apply(&self.patches)?.flatten_from(2)?.t()?;
        let (mut x, time) =
            (tokens.broadcast_add(&self.positions)?, self.time.forward(time)?.silu()?);
        for Block { modulation, qkv, out, mlp } in &self.blocks {
            let by = modulation.forward(&time)?.unsqueeze(1)?.chunk(6, D::Minus1)?;
            let scaled = |scores| scores / ((WIDTH / HEADS) as f64).sqrt();
            let heads = attend(&qkv.forward(&modulated(&x, &by[..2])?)?, HEADS, scaled)?;
            x = (x + out.forward(&heads)?.broadcast_mul(&by[2])?)?;
            let inner = mlp[0].forward(&modulated(&x, &by[3..5])?)?.gelu()?;
            x = (x + mlp[1].forward(&inner)?.broadcast_mul(&by[5])?)?;
        }
        self.head.forward(&x)
    }
}

/// A layer norm with the shift and the scale `by`.
fn modulated(x: &Tensor, by: &[Tensor]) -> Result<Tensor> {
    let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
    let normed =
        centred.broadcast_div(&(centred.sqr()?.mean_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)?;
    normed.broadcast_mul(&(&by[1] + 1.)?)?.broadcast_add(&by[0])
}

fn a_converted_diffusion_transformer_gives_the_output_of_the_original(
    device: &Device,
) -> anyhow::Result<()> {
    let parameters = random_parameters(|vb| Dit::load(Layers::Original, vb.pp(PREFIX)))?;
    let scratch = tempfile::tempdir()?;
    let source = scratch.path().join("dit.safetensors");
    candle_core::safetensors::save(&parameters, &source)?;
    let latents = randn((2, CHANNELS, 3 * PATCH, 4 * PATCH), 0)?.to_device(device)?;
    let time = randn((2, WIDTH), 1)?.to_device(device)?;
    let output =
        |layers, vb: &VarBuilder| Dit::load(layers, vb.pp(PREFIX))?.forward(&latents, &time);

    for format in [Format::Fp8Tensor, Format::Mxfp8, Format::Nvfp4] {
        let file = scratch.path().join(format!("{format}.safetensors"));
        let report =
            CheckpointWriter::new(&file, Recipe::for_weights(format))?.write(&source, |_| ())?;
        anyhow::ensure!(report.layers == 14, "{} layers are quantized", report.layers);
        let ((quant, vb), adapters) =
            (Way::OwnBackend.open(&file, DType::F32, device)?, Adapters::new());
        let quant = quant.with_policy(ActivationPolicy::Unquantized).with_adapters(&adapters);
        let converted = Dit::load(Layers::Converted(&quant), vb.pp(PREFIX))?;
        ensure_close(&converted.forward(&latents, &time)?, &output(Layers::Original, &vb)?, 1e-4)?;

        // The original has the adapter merged into its weights.
        let (mut merged, mut kohya) = (HashMap::new(), HashMap::new());
        for (name, plain) in &parameters {
            merged.insert(name.clone(), vb.get(plain.shape(), name)?);
        }
        for (seed, layer) in (0..).zip(["time_in", "blocks.0.attn.to_k", "blocks.1.mlp.2"]) {
            let name = format!("{PREFIX}.{layer}.weight");
            let Lora { down, up } = Lora::random(merged[&name].dims2()?, 4, seed)?;
            let change = (up.matmul(&down)? * (0.8 * 2. / 4.))?.to_device(device)?;
            merged.insert(name.clone(), (&merged[&name] + change)?);
            let alpha = Tensor::new(2f32, &Device::Cpu)?;
            for (key, tensor) in
                [("lora_down.weight", down), ("lora_up.weight", up), ("alpha", alpha)]
            {
                kohya.insert(format!("lora_unet_{}.{key}", layer.replace('.', "_")), tensor);
            }
        }
        adapters.add("style", &Adapter::from_tensors(kohya)?, 0.8)?;
        let expected =
            output(Layers::Original, &VarBuilder::from_tensors(merged, DType::F32, device))?;
        ensure_close(&converted.forward(&latents, &time)?, &expected, 1e-4)?;
    }
    Ok(())
}
