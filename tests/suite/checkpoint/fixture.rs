//! Small checkpoints that a test edits, writes, and opens in every way that a user can.

use crate::layers::model::{Expected, Expert, Input, Matrix, tokens};
use crate::support::{Cases, ensure_refused, values};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Checkpoint, Operand, QuantConfig, QuantLinear};
use candle_nn::VarBuilder;
use safetensors::tensor::{Dtype, TensorView, View};
use serde_json::{Value, json};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use tempfile::TempDir;

/// The name of the layer in a fixture of one.
pub const LAYER: &str = "model.proj";
/// A shape for that layer, with a ragged last block of 128 on both axes.
pub const ROWS: usize = 160;
pub const COLS: usize = 288;
/// The name of the MoE layer in a fixture.
pub const MOE: &str = "model.mlp";

/// A tensor as a file holds it, in dtypes that candle lacks too.
#[derive(Clone, Debug)]
pub struct Raw {
    pub dtype: Dtype,
    pub dims: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// Whose tensor names to use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Names {
    DeepSeek,
    ModelOpt,
    CompressedTensors,
}

/// The three ways to open a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    OwnBackend,
    StockWithHeaders,
    StockWithoutHeaders,
}

pub const WAYS: [Way; 3] = [Way::OwnBackend, Way::StockWithHeaders, Way::StockWithoutHeaders];

impl Way {
    pub fn open(
        self,
        dir: &Path,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<(QuantConfig, VarBuilder<'static>)> {
        if self == Self::OwnBackend {
            // SAFETY: no test changes a file while it is open.
            let checkpoint = unsafe { Checkpoint::open(dir)? };
            return Ok((checkpoint.quant_config(), checkpoint.var_builder(dtype, device)));
        }
        let quant = if self == Self::StockWithHeaders {
            QuantConfig::from_dir(dir)?
        } else {
            let config = serde_json::from_slice::<Value>(&std::fs::read(dir.join("config.json"))?);
            let quant = config
                .and_then(|config| serde_json::from_value(config["quantization_config"].clone()));
            quant.map_err(candle_core::Error::wrap)?
        };
        // SAFETY: as above.
        Ok((quant, unsafe {
            VarBuilder::from_mmaped_safetensors(&Checkpoint::files(dir)?, dtype, device)?
        }))
    }
}

#[derive(Clone, Debug)]
pub struct Fixture {
    /// The value of `quantization_config`.
    pub config: Value,
    pub tensors: BTreeMap<String, Raw>,
}

impl Fixture {
    pub fn new(config: Value) -> Self {
        Self { config, tensors: BTreeMap::new() }
    }

    /// A checkpoint that holds `matrix` as [`LAYER`].
    pub fn of_layer(config: Value, matrix: &Matrix, names: Names) -> Result<Self> {
        Self::new(config).with_layer(LAYER, matrix, names)
    }

    /// The tensors of a folder that has one safetensors file, with no config.
    pub fn read(dir: &Path) -> Result<Self> {
        let bytes = std::fs::read(dir.join("model.safetensors"))?;
        let raw = |view: TensorView| Raw {
            dtype: view.dtype(),
            dims: view.shape().into(),
            bytes: view.data().into(),
        };
        let tensors = safetensors::SafeTensors::deserialize(&bytes)?.tensors().into_iter();
        Ok(Self {
            config: Value::Null,
            tensors: tensors.map(|(name, view)| (name, raw(view))).collect(),
        })
    }

    pub fn with(mut self, name: impl ToString, tensor: &Tensor) -> Self {
        let raw = Raw {
            dtype: tensor.dtype().into(),
            dims: tensor.dims().into(),
            bytes: tensor.data().into(),
        };
        self.tensors.insert(name.to_string(), raw);
        self
    }

    pub fn with_layer(mut self, layer: &str, matrix: &Matrix, names: Names) -> Result<Self> {
        let name = |suffix: &str| format!("{layer}.{suffix}");
        let weight = match &matrix.operand {
            Operand::Scaled(weight) => weight,
            Operand::Plain(weight) => return Ok(self.with(name("weight"), weight)),
            _ => anyhow::bail!("an unknown kind of operand"),
        };
        let is_packed = names == Names::CompressedTensors && weight.codes().dtype() == DType::U8;
        self = self.with(name(if is_packed { "weight_packed" } else { "weight" }), weight.codes());
        let scale = if names == Names::DeepSeek { "weight_scale_inv" } else { "weight_scale" };
        self = self.with(name(scale), weight.scales());
        let divides = names == Names::CompressedTensors && weight.global_scale().is_some();
        let scalar =
            |value: &Tensor| if divides { value.recip()?.reshape(1) } else { Ok(value.clone()) };
        if let Some(global) = weight.global_scale() {
            self = self.with(
                name(if divides { "weight_global_scale" } else { "weight_scale_2" }),
                &scalar(global)?,
            );
        }
        if let Input::Calibrated(_, scale) = matrix.input {
            let scale = scalar(&Tensor::new(scale, &Device::Cpu)?)?;
            self =
                self.with(name(if divides { "input_global_scale" } else { "input_scale" }), &scale);
        }
        Ok(self)
    }

    pub fn with_mlp(self, mlp: &str, weights: &Expert, names: Names) -> Result<Self> {
        self.with_layer(&format!("{mlp}.gate_proj"), &weights.gate, names)?
            .with_layer(&format!("{mlp}.up_proj"), &weights.up, names)?
            .with_layer(&format!("{mlp}.down_proj"), &weights.down, names)
    }

    /// Adds `experts` under [`MOE`], with a router whose logits are a token's first values.
    pub fn with_moe(mut self, experts: &[Expert], names: Names) -> Result<Self> {
        for (index, expert) in experts.iter().enumerate() {
            self = self.with_mlp(&format!("{MOE}.experts.{index}"), expert, names)?;
        }
        let router = Tensor::eye(experts[0].gate.cols(), DType::BF16, &Device::Cpu)?.narrow(
            0,
            0,
            experts.len(),
        )?;
        Ok(self.with(format!("{MOE}.gate.weight"), &router))
    }

    /// Edits each tensor whose name ends with `suffix`.
    pub fn edit(mut self, suffix: &str, mut change: impl FnMut(&mut Raw)) -> Self {
        let matches = self.tensors.iter_mut().filter(|(name, _)| name.ends_with(suffix));
        assert!(matches.map(|(_, raw)| change(raw)).count() > 0, "no tensor ends with {suffix}");
        self
    }

    pub fn reshaped(self, suffix: &str, dims: &[usize]) -> Self {
        self.edit(suffix, |raw| raw.dims = dims.into())
    }

    pub fn without(mut self, suffix: &str) -> Self {
        self = self.edit(suffix, |_| ());
        self.tensors.retain(|name, _| !name.ends_with(suffix));
        self
    }

    pub fn renamed(mut self, from: &str, to: &str) -> Self {
        self.tensors =
            self.tensors.into_iter().map(|(name, raw)| (name.replace(from, to), raw)).collect();
        self
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let raw = self.tensors.get(name).with_context(|| format!("no {name}"))?;
        Ok(Tensor::from_raw_buffer(&raw.bytes, raw.dtype.try_into()?, &raw.dims, &Device::Cpu)?)
    }

    pub fn safetensors(&self) -> Result<Vec<u8>> {
        let mut views = Vec::new();
        for (name, raw) in &self.tensors {
            views.push((name, TensorView::new(raw.dtype, raw.dims.clone(), &raw.bytes)?));
        }
        Ok(safetensors::serialize(views, None)?)
    }

    /// In a folder whose name has a space and letters outside ASCII.
    pub fn write(&self) -> Result<TempDir> {
        let dir = TempDir::with_prefix("modèle 模型 ")?;
        std::fs::write(
            dir.path().join("config.json"),
            json!({"quantization_config": self.config}).to_string(),
        )?;
        std::fs::write(dir.path().join("model.safetensors"), self.safetensors()?)?;
        Ok(dir)
    }

    /// Runs `body` on a BF16 `VarBuilder`, opened in each way, with `policy`.
    pub fn for_each_way(
        &self,
        policy: ActivationPolicy,
        device: &Device,
        mut body: impl FnMut(&QuantConfig, VarBuilder) -> Result<()>,
    ) -> Result<()> {
        let (dir, mut cases) = (self.write()?, Cases::default());
        for way in WAYS {
            cases.check(format!("{way:?}, {policy}"), || {
                let (quant, vb) = way.open(dir.path(), DType::BF16, device)?;
                body(&quant.with_policy(policy), vb)
            });
        }
        cases.finish()
    }

    /// [`LAYER`] loads as `matrix`, with the rounding of its input.
    pub fn ensure_loads_as(&self, matrix: &Matrix, device: &Device) -> Result<()> {
        [ActivationPolicy::Unquantized, ActivationPolicy::Checkpoint].into_iter().try_for_each(
            |policy| {
                self.for_each_way(policy, device, |quant, vb| {
                    ensure_layer_is(matrix, policy, quant, vb.pp(LAYER))
                })
            },
        )
    }

    /// Opening the checkpoint or loading a [`LAYER`] of `shape` fails with `words`.
    pub fn ensure_refused(
        &self,
        ways: &[Way],
        (rows, cols): (usize, usize),
        words: &[&str],
    ) -> Result<()> {
        let dir = self.write()?;
        ways.iter().try_for_each(|way| {
            let opened = way.open(dir.path(), DType::BF16, &Device::Cpu);
            let layer =
                opened.and_then(|(quant, vb)| QuantLinear::load(cols, rows, &quant, vb.pp(LAYER)));
            ensure_refused(layer, words).with_context(|| format!("{way:?}"))
        })
    }
}

pub fn ensure_layer_is(
    matrix: &Matrix,
    policy: ActivationPolicy,
    quant: &QuantConfig,
    vb: VarBuilder,
) -> Result<()> {
    let (x, device) = (tokens(8, matrix.cols(), DType::F32)?, vb.device().clone());
    let expected = Expected::new(1, |rounds| matrix.apply(&values(&x)?, rounds))?;
    let layer = QuantLinear::load(
        matrix.cols(),
        matrix.operand.dims()[0],
        &quant.clone().with_policy(policy),
        vb,
    )?;
    expected.judge(&x.to_device(&device)?.apply(&layer)?, policy)
}

pub fn fp8_block_config() -> Value {
    json!({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]})
}

pub fn fp8_static_config() -> Value {
    json!({"quant_method": "fp8", "activation_scheme": "static"})
}

pub fn modelopt_config(algorithm: &str) -> Value {
    json!({"quant_method": "modelopt", "quant_algo": algorithm})
}

/// compressed-tensors with these groups.
pub fn groups_config(groups: Value) -> Value {
    json!({"quant_method": "compressed-tensors", "config_groups": groups})
}

thread_local! {
    static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct ThreadLog;

impl std::io::Write for ThreadLog {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// `body` logs one warning for each of `words`, which holds it, and no other.
pub fn ensure_warns<T>(words: &[&str], body: impl FnOnce() -> Result<T>) -> Result<T> {
    // tracing caches interest for the whole process, so a subscriber for one thread can miss events.
    static SUBSCRIBER: std::sync::Once = std::sync::Once::new();
    SUBSCRIBER.call_once(|| {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::WARN)
            .with_writer(|| ThreadLog)
            .init();
    });
    LOG.take();
    let result = body()?;
    let log = String::from_utf8(LOG.take())?;
    let are_as_listed = log.lines().count() == words.len()
        && log.lines().zip(words).all(|(line, word)| line.contains(word));
    ensure!(are_as_listed, "expected warnings with {words:?}, got:\n{log}");
    Ok(result)
}
