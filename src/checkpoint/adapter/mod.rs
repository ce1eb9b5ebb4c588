//! Reads LoRA adapters, as PEFT, diffusers and kohya's scripts save them.

pub(super) mod beside;
mod settings;

use super::files::folder::read_metadata;
use super::files::listing::{PEFT_PICKLE, PEFT_WEIGHTS, is_listed, safetensors_names};
use super::files::text::read_text;
use crate::adapter::{Adapter, ByLayer, Factors};
use crate::error::about;
use crate::ops::{self, check};
use candle_core::{DType, Device, Result, Tensor, bail};
use settings::Settings;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

const PEFT_CONFIG: &str = "adapter_config.json";
/// Where diffusers keeps PEFT's config in a file's metadata.
const DIFFUSERS_CONFIG: &str = "lora_adapter_metadata";

/// How the names of a layer's two factors end.
const SPELLINGS: [[&str; 2]; 6] = [
    [".lora_A.weight", ".lora_B.weight"],
    [".lora_A.default.weight", ".lora_B.default.weight"],
    [".lora_down.weight", ".lora_up.weight"],
    [".lora.down.weight", ".lora.up.weight"],
    [".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"],
    ["_lora.down.weight", "_lora.up.weight"],
];

impl Adapter {
    /// Reads a PEFT folder, or a safetensors file as diffusers, kohya's scripts or ComfyUI have it.
    ///
    /// A tensor or a setting that is not plain LoRA, such as DoRA's, is refused by name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = if path.is_dir() { weights_in(path)? } else { path.into() };
        let named = |error| about(file.display(), error);
        let (_, header) = read_metadata(&file).map_err(named)?;
        let config = file.with_file_name(PEFT_CONFIG);
        let in_metadata = header.metadata().as_ref().and_then(|notes| notes.get(DIFFUSERS_CONFIG));
        let settings = if file.ends_with(PEFT_WEIGHTS) || path.is_dir() && is_listed(&config) {
            Settings::parse(&read_text(&config)?).map_err(|error| about(config.display(), error))?
        } else {
            let parse =
                |text: &String| Settings::parse(text).map_err(|e| about(DIFFUSERS_CONFIG, e));
            in_metadata.map(parse).transpose().map_err(named)?.unwrap_or_default()
        };
        let tensors = candle_core::safetensors::load(&file, &Device::Cpu).map_err(named)?;
        Self::pair(tensors, &settings).map_err(named)
    }

    /// An adapter of tensors that are named as in such a file, such as `LAYER.lora_A.weight` and
    /// `LAYER.lora_B.weight`. A layer's scale is `LAYER.alpha` over its rank, or 1 without that.
    pub fn from_tensors(tensors: HashMap<String, Tensor>) -> Result<Self> {
        Self::pair(tensors, &[])
    }

    fn pair(tensors: HashMap<String, Tensor>, settings: &[Settings]) -> Result<Self> {
        let (mut left, mut layers) = (BTreeMap::from_iter(tensors), ByLayer::new());
        for name in Vec::from_iter(left.keys().cloned()) {
            let split = |[down, up]: [&'static str; 2]| Some((name.strip_suffix(down)?, up));
            let Some((stem, up)) = SPELLINGS.into_iter().find_map(split) else { continue };
            let up_name = format!("{stem}{up}");
            let (down, up) = (take_factor(&mut left, &name)?, take_factor(&mut left, &up_name)?);
            let rank = down.dim(0)?;
            if up.dim(1)? != rank {
                bail!("{up_name}: the shape is {:?}; expected {rank} columns", up.dims())
            }
            let scale = match settings.iter().find_map(|settings| settings.scale(stem, rank)) {
                Some(scale) => scale.map_err(|error| about(&name, error))?,
                None => take_alpha(&mut left, stem)?.map_or(1., |alpha| alpha / rank as f64),
            };
            let factors = Factors { name: name.clone(), down, up, scale };
            if let Some(other) = layers.insert(layer_name(stem), factors) {
                bail!("both {} and {name} are stored; expected one of them", other.name)
            }
        }
        if let Some(name) = left.keys().next() {
            let is_dora = name.contains("dora") || name.contains("magnitude");
            let what = if is_dora { "DoRA" } else { "this kind of tensor" };
            bail!(
                "{name}: {what} is not supported; expected only pairs of LoRA factors of linear layers"
            )
        }
        if layers.is_empty() {
            bail!("there are no tensors; expected pairs of LoRA factors")
        }
        Ok(Self { layers: layers.into() })
    }
}

/// PEFT's file, or else the only one.
fn weights_in(dir: &Path) -> Result<PathBuf> {
    if is_listed(&dir.join(PEFT_WEIGHTS)) {
        return Ok(dir.join(PEFT_WEIGHTS));
    }
    if is_listed(&dir.join(PEFT_PICKLE)) {
        let path = dir.join(PEFT_PICKLE);
        bail!("{}: PEFT's pickles are not supported; expected {PEFT_WEIGHTS}", path.display())
    }
    match &Vec::from_iter(safetensors_names(dir).map_err(|error| about(dir.display(), error))?)[..]
    {
        [name] => Ok(dir.join(name)),
        names => bail!(
            "{} holds {} safetensors files; expected {PEFT_WEIGHTS}, or the path of one file",
            dir.display(),
            names.len()
        ),
    }
}

/// Older diffusers keeps the factors of attention in a module beside its projections.
fn layer_name(stem: &str) -> String {
    match stem.rsplit_once(".processor.") {
        Some((attention, "to_out")) => format!("{attention}.to_out.0"),
        Some((attention, projection)) => format!("{attention}.{projection}"),
        None => stem.into(),
    }
}

fn take_factor(tensors: &mut BTreeMap<String, Tensor>, name: &str) -> Result<Tensor> {
    let Some(factor) = tensors.remove(name) else {
        bail!("{name} is missing; expected both factors of the layer")
    };
    if !matches!(factor.dims(), [(1..), (1..)]) {
        bail!("{name}: the shape is {:?}; expected a matrix, as for a linear layer", factor.dims())
    }
    check::float(name, factor.dtype())?;
    let factor = factor.detach().to_device(&Device::Cpu)?.contiguous()?;
    // This refuses NaN and infinity.
    ops::largest_magnitude(&factor).map_err(|error| about(name, error))?;
    Ok(factor)
}

fn take_alpha(tensors: &mut BTreeMap<String, Tensor>, stem: &str) -> Result<Option<f64>> {
    let name = format!("{stem}.alpha");
    let Some(alpha) = tensors.remove(&name) else { return Ok(None) };
    let numbers = alpha.to_device(&Device::Cpu)?.to_dtype(DType::F32);
    match numbers.map_err(|error| about(&name, error))?.flatten_all()?.to_vec1::<f32>()?[..] {
        [alpha] if alpha.is_finite() => Ok(Some(alpha.into())),
        _ => bail!("{name} is {alpha:?}; expected one finite number"),
    }
}
