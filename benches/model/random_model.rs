//! A model of real size with random weights, from its `config.json`.
//!
//! The checkpoint on disk has one layer of each kind with one expert, and a renaming `VarBuilder`
//! serves them for all. Every layer and expert is still read, copied and packed into memory of its own.

use crate::common::{ModelArgs, open};
use crate::layout::{Layer, Layout, Linear, Part, USUAL};
use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};
use candle_fp8::models::Decoder;
use candle_fp8::{CheckpointWriter, Format, QuantConfig, ScaledTensor, ops};
use candle_nn::VarBuilder;
use serde_json::Value;
use std::collections::HashMap;
use tempfile::TempDir;

pub struct RandomModel {
    pub layout: Layout,
    pub layers: Vec<Layer>,
    pub format: Format,
    /// Of each layer. No two are alike, so that a token goes to other experts in each.
    pub routers: Vec<Option<Tensor>>,
    tensors: HashMap<String, Tensor>,
    device: Device,
}

impl RandomModel {
    pub fn new(config: Value, format: Format, device: &Device) -> Result<Self> {
        let (layout, device) = (Layout(config), device.clone());
        let (layers, [body, embedding, norm]) = (layout.layers(), layout.names());
        let [vocabulary, hidden] = ["vocab_size", "hidden_size"].map(|key| layout.size(key));
        // Gemma's embedding is its output layer too, and is scaled up as it is read.
        let (is_tied, experts) = (layout.is("gemma4"), layout.experts());
        let (routers, tensors) = Default::default();
        let mut model = Self { layout, layers: layers.clone(), format, routers, tensors, device };
        let deviation = if is_tied { USUAL } else { 1. };
        model.plain(&format!("{body}.{embedding}.weight"), (vocabulary, hidden), deviation)?;
        if !is_tied {
            model.plain("lm_head.weight", (vocabulary, hidden), USUAL)?;
        }
        model.filled(&format!("{body}.{norm}.weight"), &[hidden], 1.)?;
        for (index, layer) in layers.iter().enumerate() {
            let at = model.layout.layer_name(index);
            let router =
                |name| model.plain(&format!("{at}.{name}.weight"), (experts, hidden), USUAL);
            let router = layer.router.as_ref().map(router).transpose()?;
            model.routers.push(router);
            if !layers[..index].contains(layer) {
                layer
                    .parts
                    .iter()
                    .try_for_each(|(name, part)| model.add(&format!("{at}.{name}"), part))?;
            }
        }
        Ok(model)
    }

    pub fn write(&mut self) -> Result<TempDir> {
        let dir = tempfile::tempdir()?;
        std::fs::write(dir.path().join("config.json"), self.layout.0.to_string())?;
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
        let quant = checkpoint.quant_config().with_policy(options.activations);
        // For each layer, the stored one of its kind, and the start of the names of its own router.
        let source = |(index, layer): (usize, &Layer)| {
            let first = self.layers.iter().position(|other| other == layer).unwrap_or(index);
            (first.to_string(), layer.router.as_ref().map(|name| format!(".{index}.{name}.weight")))
        };
        let sources: Vec<_> = self.layers.iter().enumerate().map(source).collect();
        let rename = move |name: &str| {
            let mut parts: Vec<_> = name.split('.').collect();
            let source = parts.get(2).and_then(|layer| sources.get(layer.parse::<usize>().ok()?));
            match source {
                Some((first, router)) if !router.as_ref().is_some_and(|own| name.contains(own)) => {
                    let experts =
                        parts[3..].iter_mut().filter(|part| part.parse::<usize>().is_ok());
                    experts.for_each(|index| *index = "0");
                    parts[2] = first;
                    parts.join(".")
                }
                _ => name.into(),
            }
        };
        let vb = checkpoint.var_builder(options.dtype(&self.device), &Device::Cpu).rename_f(rename);
        Ok((quant, vb.set_device(self.device.clone())))
    }

    fn add(&mut self, name: &str, part: &Part) -> Result<()> {
        match *part {
            Part::Filled(ref dims, value) => self.filled(name, dims, value),
            Part::Random(ref dims) => self.plain(name, &dims[..], USUAL).map(drop),
            Part::Linear(linear) if !linear.is_quantized => {
                self.plain(&format!("{name}.weight"), linear.size, linear.deviation).map(drop)
            }
            Part::Linear(linear) => {
                self.tensors
                    .extend(CheckpointWriter::layer_tensors(name, &self.quantized(linear)?)?);
                let scheme = &self.layout.0["quantization_config"];
                let inputs = &scheme["config_groups"]["group_0"]["input_activations"];
                if inputs["num_bits"] == 4 || scheme["quant_algo"] == "NVFP4" {
                    self.filled(&format!("{name}.input_global_scale"), &[1], 256.)?;
                }
                Ok(())
            }
            Part::Stack(linear @ Linear { size: (rows, cols), .. }) => {
                let weight = self.quantized(linear)?;
                let blocks = weight.codes().reshape((rows, cols / 32, 16))?;
                for (suffix, part) in [("blocks", &blocks), ("scales", weight.scales())] {
                    let stack = Tensor::stack(&vec![part; self.layout.experts()], 0)?;
                    self.tensors.insert(format!("{name}_{suffix}"), stack);
                }
                Ok(())
            }
        }
    }

    fn quantized(&self, Linear { size, deviation, .. }: Linear) -> Result<ScaledTensor> {
        Ok(ops::quantize(&self.random(size, deviation)?, self.format)?.to_device(&Device::Cpu)?)
    }

    fn plain(&mut self, name: &str, shape: impl Into<Shape>, deviation: f32) -> Result<Tensor> {
        let values = self.random(shape, deviation)?.to_device(&Device::Cpu)?;
        self.tensors.insert(name.into(), values.clone());
        Ok(values)
    }

    fn filled(&mut self, name: &str, dims: &[usize], value: f32) -> Result<()> {
        self.tensors
            .insert(name.into(), Tensor::full(value, dims, &Device::Cpu)?.to_dtype(DType::BF16)?);
        Ok(())
    }

    fn random(&self, shape: impl Into<Shape>, deviation: f32) -> Result<Tensor> {
        Ok(Tensor::randn(0., deviation, shape, &self.device)?.to_dtype(DType::BF16)?)
    }
}
