//! The tensors and other files of the model to quantize. Stacks of experts are taken apart, so that
//! each projection of each expert has scales of its own.

use super::common::files::is_weights;
use anyhow::{Context, Result, bail, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Checkpoint, Format};
use safetensors::tensor::TensorView;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// How the stack of both input projections and that of the output projection are named.
const FUSED_STACKS: [[&str; 2]; 3] = [
    [".experts.gate_up_proj", ".experts.down_proj"],
    [".experts.gate_up_proj.weight", ".experts.down_proj.weight"],
    GRANITE_STACKS,
];
const GRANITE_STACKS: [&str; 2] = [".input_linear.weight", ".output_linear.weight"];
/// Stacks under `experts` that hold one projection each.
const PROJECTIONS: [&str; 6] = ["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"];

/// A tensor of the output, before it is quantized.
#[derive(Clone)]
pub struct Item<'a> {
    pub name: String,
    pub dtype: DType,
    pub dims: Vec<usize>,
    pub origin: Origin,
    pub quantize: bool,
    data: &'a [u8],
    /// The shape of `data`.
    stored_dims: Vec<usize>,
    /// Which of two projections this is, if `data` holds both.
    half: Option<usize>,
}

/// How the source stores an item.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// As it is.
    Tensor,
    /// In a stack `[experts, outputs, inputs]`. The gate's outputs come before up's.
    Stack,
    /// The same, under Granite's names.
    GraniteStack,
    /// In a stack `[experts, inputs, outputs]`, as Llama 4's.
    TransposedStack,
    /// The same, and the outputs of gate and up alternate, as gpt-oss's.
    InterleavedStack,
}

impl<'a> Item<'a> {
    fn whole(name: &str, view: &TensorView<'a>) -> Result<Self> {
        let (name, dims) = (name.to_owned(), view.shape().to_vec());
        let dtype = DType::try_from(view.dtype()).with_context(|| name.clone())?;
        let (data, stored_dims, origin) = (view.data(), dims.clone(), Origin::Tensor);
        Ok(Self { name, dtype, dims, origin, quantize: false, data, stored_dims, half: None })
    }

    /// The name of the layer, if this is the weight of one.
    pub fn layer(&self) -> Option<&str> {
        let is_layer = self.dims.len() == 2 || self.origin == Origin::GraniteStack;
        self.name.strip_suffix(".weight").filter(|_| is_layer)
    }

    pub fn quantized_layer(&self) -> Option<&str> {
        self.layer().filter(|_| self.quantize)
    }

    /// The name of the block and the index of the expert, if this belongs to one.
    pub fn expert(&self) -> Option<(&str, usize)> {
        let (block, rest) = self.name.split_once(".experts.")?;
        Some((block, rest.split('.').next()?.parse().ok()?))
    }

    pub fn bytes(&self) -> usize {
        self.dims.iter().product::<usize>() * self.dtype.size_in_bytes()
    }

    pub fn load(&self) -> Result<Tensor> {
        let stored =
            Tensor::from_raw_buffer(self.data, self.dtype, &self.stored_dims, &Device::Cpu)?;
        let upright = if self.is_transposed() { stored.t()? } else { stored };
        let outputs = match self.half {
            None => upright,
            Some(half) if self.origin == Origin::InterleavedStack => {
                upright.reshape((self.dims[0], 2, ()))?.narrow(1, half, 1)?
            }
            Some(half) => upright.narrow(0, half * self.dims[0], self.dims[0])?,
        };
        Ok(outputs.contiguous()?.reshape(&*self.dims)?)
    }

    fn is_transposed(&self) -> bool {
        self.stored_dims.len() == 2
            && matches!(self.origin, Origin::TransposedStack | Origin::InterleavedStack)
    }

    /// The items `BLOCK.experts.N.PROJECTION.KEY` of a stack of weights or of biases.
    fn unstack(self, block: &str, projections: &[&str], key: &str, origin: Origin) -> Vec<Self> {
        let matrices = self.data.chunks(self.data.len() / self.dims[0]);
        let mut template = Self { stored_dims: self.dims[1..].to_vec(), origin, ..self.clone() };
        template.dims = template.stored_dims.clone();
        if template.is_transposed() {
            template.dims.reverse();
        }
        template.dims[0] /= projections.len();
        let mut items = Vec::new();
        for (expert, data) in matrices.enumerate() {
            items.extend(projections.iter().enumerate().map(|(half, projection)| Self {
                name: format!("{block}.experts.{expert}.{projection}.{key}"),
                half: (projections.len() == 2).then_some(half),
                data,
                ..template.clone()
            }));
        }
        items
    }
}

pub struct Source {
    dir: PathBuf,
    tensor_files: BTreeMap<String, PathBuf>,
    mapped: BTreeMap<PathBuf, MmapedSafetensors>,
}

/// The files of a source that hold none of its tensors, by their paths within it.
#[derive(Default)]
pub struct OtherFiles {
    pub to_copy: Vec<PathBuf>,
    /// Safetensors files that the index does not list. Other frameworks' copies go unmentioned.
    pub unused_weights: Vec<String>,
}

impl Source {
    pub fn open(dir: &Path) -> Result<Self> {
        let map = |file: PathBuf| {
            // SAFETY: the source is only read, and nothing else should write to it meanwhile.
            let mapped = unsafe { MmapedSafetensors::new(&file)? };
            Ok((file, mapped))
        };
        let mapped = Checkpoint::files(dir)?.into_iter().map(map).collect::<Result<_>>()?;
        Ok(Self { dir: dir.into(), tensor_files: Checkpoint::tensor_files(dir)?, mapped })
    }

    /// Everything to write, in the order of its names.
    pub fn items(&self, config: &Value, format: Format) -> Result<Vec<Item<'_>>> {
        let mut tensors = BTreeMap::new();
        for (name, file) in &self.tensor_files {
            tensors.insert(name.clone(), Item::whole(name, &self.mapped[file].get(name)?)?);
        }
        let is_gpt_oss =
            [config, &config["text_config"]].iter().any(|keys| keys["model_type"] == "gpt_oss");
        let mut items = Vec::new();
        for name in self.tensor_files.keys() {
            for names in FUSED_STACKS {
                if let Some(block) = name
                    .strip_suffix(names[0])
                    .filter(|_| tensors.get(name).is_some_and(|stack| stack.dims.len() == 3))
                {
                    items.extend(take_fused(&mut tensors, block, names, is_gpt_oss, format)?);
                    break;
                }
            }
        }
        for (name, item) in tensors {
            let stack = name.strip_suffix(".weight").unwrap_or(&name).split_once(".experts.");
            match stack.filter(|(_, last)| {
                PROJECTIONS.contains(last) && item.dims.len() == 3 && item.bytes() > 0
            }) {
                Some((block, projection)) => {
                    items.extend(item.unstack(block, &[projection], "weight", Origin::Stack))
                }
                None => items.push(item),
            }
        }
        items.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some([twice, _]) = items.windows(2).find(|pair| pair[0].name == pair[1].name) {
            bail!("{} is stored both alone and in a stack; expected it once", twice.name)
        }
        Ok(items)
    }

    /// Leaves out what is hidden, such as `.git`, and subfolders that hold models of their own.
    pub fn other_files(&self) -> Result<OtherFiles> {
        let (mut files, mut folders) = (OtherFiles::default(), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            for entry in self.dir.join(&folder).read_dir()? {
                let entry = entry?;
                let (path, name) = (folder.join(entry.file_name()), entry.file_name());
                let name = name.to_string_lossy();
                if name.starts_with('.') || path == Path::new("config.json") {
                    continue;
                }
                if entry.path().is_dir() {
                    let is_model = entry.path().join("config.json").exists();
                    folders.extend((!is_model && !entry.file_type()?.is_symlink()).then_some(path));
                } else if !is_weights(&name) {
                    files.to_copy.push(path);
                } else if name.ends_with(".safetensors") && !self.mapped.contains_key(&entry.path())
                {
                    files.unused_weights.push(path.display().to_string());
                }
            }
        }
        Ok(files)
    }
}

/// Moves the experts of `block`, whose gate and up are one stack, out of `tensors`.
fn take_fused<'a>(
    tensors: &mut BTreeMap<String, Item<'a>>,
    block: &str,
    names: [&str; 2],
    is_gpt_oss: bool,
    format: Format,
) -> Result<Vec<Item<'a>>> {
    let [first, second] = names.map(|name| format!("{block}{name}"));
    let (Some(gate_up), Some(down)) = (tensors.remove(&first), tensors.remove(&second)) else {
        bail!("{second} is missing; expected it beside {first}")
    };
    // Either shape alone may be square, but the two fit each other in only one orientation.
    let (origin, width) = match (&*gate_up.dims, &*down.dims, is_gpt_oss) {
        (&[experts, outputs, hidden], &[e, h, width], false)
            if (e, h, 2 * width) == (experts, hidden, outputs) =>
        {
            (if names == GRANITE_STACKS { Origin::GraniteStack } else { Origin::Stack }, width)
        }
        (&[experts, hidden, outputs], &[e, width, h], _)
            if (e, h, 2 * width) == (experts, hidden, outputs) =>
        {
            (if is_gpt_oss { Origin::InterleavedStack } else { Origin::TransposedStack }, width)
        }
        (gate_up, down, _) => bail!(
            "{first} has shape {gate_up:?} and {second} has {down:?}; expected [experts, 2 x width, \
             hidden] and [experts, hidden, width], or both transposed"
        ),
    };
    ensure!(gate_up.bytes() > 0, "{first} has shape {:?}; expected elements", gate_up.dims);
    // transformers knows Granite's experts only as stacks, and whole blocks fit in those.
    let blocks_fit = matches!(format, Format::Fp8Block { rows, .. } if width.is_multiple_of(rows));
    if origin == Origin::GraniteStack && blocks_fit {
        return Ok([gate_up, down].map(|stack| Item { origin, ..stack }).into());
    }
    let mut items = Vec::new();
    for (stack, projections) in [(gate_up, &PROJECTIONS[..2]), (down, &PROJECTIONS[2..3])] {
        let bias_name = stack
            .name
            .strip_suffix(".weight")
            .map_or(format!("{}_bias", stack.name), |layer| format!("{layer}.bias"));
        if let Some(bias) = tensors.remove(&bias_name) {
            // Only the family tells whether gate and up alternate, as they do where biases are known.
            ensure!(is_gpt_oss, "{bias_name}: stacks with biases are known only for `gpt_oss`");
            let expected = [stack.dims[0], stack.dims[2]];
            ensure!(
                bias.dims == expected,
                "{bias_name} has shape {:?}; expected {expected:?}",
                bias.dims
            );
            items.extend(bias.unstack(block, projections, "bias", origin));
        }
        items.extend(stack.unstack(block, projections, "weight", origin));
    }
    Ok(items)
}
