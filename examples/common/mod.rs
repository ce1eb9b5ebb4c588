//! What the examples share: the options that pick a model, and loading it.
#![allow(dead_code)]

pub mod files;
pub mod fit;
#[cfg(test)]
pub mod fixture;
pub mod hub;
pub mod tokens;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::models::{Decoder, DecoderConfig, DecoderSize};
use candle_fp8::{ActivationPolicy, Adapter, Adapters, Checkpoint, Format, Recipe};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::io::{self, Stdout};
use std::path::{Path, PathBuf};
use std::str::FromStr;
#[allow(unused_imports, reason = "some examples take token ids")]
pub use tokens::{encode, tokenizer};

/// `eprintln!` that does not panic when stderr is closed.
macro_rules! note {
    ($($message:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stderr(), $($message)*).ok();
    }};
}
pub(crate) use note;

pub const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const PEFT_WEIGHTS: &str = "adapter_model.safetensors";

#[derive(clap::Args, Clone)]
pub struct ModelArgs {
    /// A checkpoint folder, or a model id on the Hugging Face Hub
    #[arg(long)]
    pub model: Option<String>,
    /// Quantizes plain weights on load: none, fp8-tensor, fp8-channel, fp8-block, mxfp8, nvfp4 or mxfp4
    #[arg(long, value_name = "none|FORMAT")]
    pub quantize: Option<Quantize>,
    /// Takes each FP4 scale from its block's largest magnitude, which is faster and less accurate
    #[arg(long)]
    pub no_scale_search: bool,
    /// Quantizes the output layer to fp8-channel on load
    #[arg(long)]
    pub quantize_head: bool,
    /// Caches keys and values in FP8
    #[arg(long)]
    pub fp8_cache: bool,
    /// Applies a LoRA adapter: a PEFT folder, or a safetensors file. Can be repeated
    #[arg(long, value_name = "DIR")]
    pub adapter: Vec<PathBuf>,
    /// One for each --adapter, in their order [default: 1]
    #[arg(long, value_name = "X", requires = "adapter", allow_negative_numbers = true)]
    pub adapter_strength: Vec<f64>,
    /// The dtype of activations [default: f32 on the CPU, bf16 on a GPU]
    #[arg(long, value_enum)]
    pub dtype: Option<Precision>,
    /// Whether layers round their input
    #[arg(long, value_name = "auto|checkpoint|unquantized", default_value = "auto")]
    pub activations: ActivationPolicy,
    /// The most GPU memory for the weights. Experts that do not fit stay in host memory
    /// [default: what is free, less an eighth or 2 GiB]
    #[arg(long, value_name = "GIB", value_parser = fit::gibibytes)]
    pub gpu_memory: Option<usize>,
    /// The share of the experts in host memory that the CPU computes while decoding, from 0 to 1
    /// [default: by the measured rates of the CPU and the bus]
    #[arg(long, value_name = "SHARE")]
    pub cpu_share: Option<f32>,
    /// Runs on the CPU even if there is a GPU
    #[arg(long)]
    pub cpu: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

/// A format, or `none`.
#[derive(Clone, Copy)]
pub struct Quantize(pub Option<Format>);

impl FromStr for Quantize {
    type Err = candle_core::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self((!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose()?))
    }
}

impl ModelArgs {
    /// The folder of `--model` or else of `default`, downloaded if need be.
    pub fn folder(&self, default: &str) -> Result<PathBuf> {
        Ok(self.folder_with(default, |dir| self.config(dir))?.0)
    }

    /// The same, and what `read` makes of it. If `read` fails, no weights are downloaded.
    pub fn folder_with<T>(
        &self,
        default: &str,
        read: impl Fn(&Path) -> Result<T>,
    ) -> Result<(PathBuf, T)> {
        hub::folder_with(self.model.as_deref().unwrap_or(default), read)
    }

    pub fn device(&self) -> Device {
        let device = if self.cpu { Ok(Device::Cpu) } else { Device::cuda_if_available(0) };
        device.unwrap_or_else(|error| {
            note!("No GPU, so the CPU runs: {error}");
            Device::Cpu
        })
    }

    pub fn dtype(&self, device: &Device) -> DType {
        match self.dtype {
            Some(Precision::F32) => DType::F32,
            Some(Precision::F16) => DType::F16,
            Some(Precision::Bf16) => DType::BF16,
            None => device.bf16_default_to_f32(),
        }
    }

    pub fn config(&self, dir: &Path) -> Result<DecoderConfig> {
        Ok(DecoderConfig::from_dir(dir)?
            .with_quantized_head(self.quantize_head)
            .with_fp8_cache(self.fp8_cache))
    }

    /// Without `--quantize`, a checkpoint that is not yet quantized becomes `default_format`.
    pub fn load(
        &self,
        dir: &Path,
        config: &DecoderConfig,
        default_format: Option<Format>,
        device: &Device,
    ) -> Result<Decoder> {
        let (checkpoint, to_add, adapters) = (open(dir)?, self.adapters(dir)?, Adapters::new());
        let quant = checkpoint.quant_config().with_policy(self.activations);
        let quant = if to_add.is_empty() { quant } else { quant.with_adapters(&adapters) };
        let default_format = default_format.filter(|_| !quant.is_quantized());
        let format = self.quantize.map_or(default_format, |Quantize(format)| format);
        if let Some(format) = format.filter(|_| quant.is_quantized()) {
            note!("The checkpoint is already quantized; only its plain layers become {format}.");
        }
        let quant =
            quant.with_recipe_on_load(format.map(|format| recipe(format, self.no_scale_search)));
        let vb = checkpoint.var_builder(self.dtype(device), device);
        let size = DecoderSize::of(config, &quant, &vb);
        let budget =
            fit::free_bytes(device)?.and_then(|free| fit::budget(size, self.gpu_memory, free));
        let config = &config.clone().with_gpu_budget(budget);
        let bar = progress_bar(config.layers() as u64, "Loading {wide_bar} {pos}/{len} layers")?;
        let model = Decoder::load_with_progress(config, &quant, vb, || bar.inc(1))?;
        bar.finish_and_clear();
        fit::report(&model)?;
        if let Some((offload, share)) = model.offload().zip(self.cpu_share) {
            offload.set_cpu_share(share)?;
        }
        for (index, (adapter, strength)) in to_add.iter().enumerate() {
            let added = adapters.add(&index.to_string(), adapter, *strength);
            added.with_context(|| self.adapter[index].display().to_string())?;
        }
        Ok(model)
    }

    /// Each `--adapter` for the model in `dir`, with its strength.
    fn adapters(&self, dir: &Path) -> Result<Vec<(Adapter, f64)>> {
        let (count, given) = (self.adapter.len(), self.adapter_strength.len());
        ensure!(
            given == 0 || given == count,
            "got {given} strengths for {count} adapters; expected one for each"
        );
        let strengths = self.adapter_strength.iter().copied().chain(std::iter::repeat(1.));
        let own = dir.canonicalize()?.join(PEFT_WEIGHTS);
        let open = |(path, strength): (&PathBuf, f64)| {
            let (adapter, found) = (Adapter::open(path)?, path.canonicalize()?);
            ensure!(
                found != own && found.join(PEFT_WEIGHTS) != own,
                "{} is the model's own adapter, which is applied without --adapter",
                path.display()
            );
            Ok((adapter, strength))
        };
        self.adapter.iter().zip(strengths).map(open).collect()
    }
}

pub fn recipe(format: Format, no_scale_search: bool) -> Recipe {
    if no_scale_search { Recipe::new(format) } else { Recipe::for_weights(format) }
}

pub fn open(dir: &Path) -> Result<Checkpoint> {
    // SAFETY: the examples only read checkpoints, and nothing else should write to one in use.
    Ok(unsafe { Checkpoint::open(dir)? })
}

/// A checkpoint that ships in the repository.
pub fn shipped(name: &str) -> String {
    let here = format!("tests/data/{name}");
    if Path::new(&here).is_dir() { here } else { format!("{}/{here}", env!("CARGO_MANIFEST_DIR")) }
}

/// `eos_token_id` is one id or a list, in either of two files.
pub fn end_tokens(dir: &Path) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for file in ["generation_config.json", "config.json"] {
        let config = files::optional_json(&dir.join(file))?;
        for value in [&config["eos_token_id"], &config["text_config"]["eos_token_id"]] {
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            ids.extend(values.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
    }
    Ok(ids)
}

/// A text that was saved on Windows should have the same tokens.
pub fn with_unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n")
}

pub fn ensure_finite(logits: &Tensor) -> Result<()> {
    ensure!(
        logits.flatten_all()?.to_vec1::<f32>()?.iter().all(|logit| logit.is_finite()),
        "the logits hold NaN or infinity: the weights are damaged, or activations have overflowed, \
         as they may with --dtype f16"
    );
    Ok(())
}

pub fn progress_bar(length: u64, template: &str) -> Result<ProgressBar> {
    let bar = ProgressBar::new(length).with_style(ProgressStyle::with_template(template)?);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}

pub fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// Prints the crate's warnings, and the kernel path that it picks.
pub fn show_log() {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    log.without_time().with_ansi(false).log_internal_errors(false).init();
}

/// Runs an example with its arguments and stdout.
pub fn main<A: clap::Parser>(run: impl FnOnce(A, &mut Stdout) -> Result<()>) -> Result<()> {
    let args = A::parse();
    show_log();
    unless_stdout_closed(run(args, &mut io::stdout()))
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn unless_stdout_closed(result: Result<()>) -> Result<()> {
    result.or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => Ok(()),
        _ => Err(error),
    })
}
