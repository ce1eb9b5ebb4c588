//! The tensors of the model to quantize. Stacks of experts are taken apart, so that each projection
//! of each expert has scales of its own.

use crate::checkpoint::files::folder::{Folder, Header};
use crate::error::about;
use candle_core::{DType, Device, Result, Tensor, bail};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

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
    folder: &'a Folder,
    /// The name in the source, which for an expert may be that of a stack.
    stored_name: &'a str,
    /// A whole tensor, or one expert's part of a stack.
    stored: Header,
    /// Which of two projections this is, if `stored` holds both.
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
    fn whole(folder: &'a Folder, stored_name: &'a str, header: &Header) -> Result<Self> {
        let dtype = DType::try_from(header.dtype).map_err(|error| about(stored_name, error))?;
        let (name, dims, stored) = (stored_name.to_owned(), header.dims.clone(), header.clone());
        let origin = Origin::Tensor;
        Ok(Self {
            name,
            dtype,
            dims,
            origin,
            quantize: false,
            folder,
            stored_name,
            stored,
            half: None,
        })
    }

    /// The name of the layer, if this is the weight of one.
    pub fn layer(&self) -> Option<&str> {
        self.name.strip_suffix(".weight").filter(|_| self.dims.len() == 2)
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
        let bytes =
            self.folder.read_bytes(&self.stored).map_err(|error| about(&self.name, error))?;
        let stored = Tensor::from_raw_buffer(&bytes, self.dtype, &self.stored.dims, &Device::Cpu)?;
        let upright = if self.is_transposed() { stored.t()? } else { stored };
        let outputs = match self.half {
            None => upright,
            Some(half) if self.origin == Origin::InterleavedStack => {
                upright.reshape((self.dims[0], 2, ()))?.narrow(1, half, 1)?
            }
            Some(half) => upright.narrow(0, half * self.dims[0], self.dims[0])?,
        };
        outputs.contiguous()?.reshape(&*self.dims)
    }

    fn is_transposed(&self) -> bool {
        self.stored.dims.len() == 2
            && matches!(self.origin, Origin::TransposedStack | Origin::InterleavedStack)
    }

    /// The items `BLOCK.experts.N.PROJECTION.KEY` of a stack of weights or of biases.
    fn unstack(self, block: &str, projections: &[&str], key: &str, origin: Origin) -> Vec<Self> {
        let size = self.stored.bytes.len() / self.dims[0];
        let mut template = Self { dims: self.dims[1..].to_vec(), origin, ..self.clone() };
        template.stored.dims = template.dims.clone();
        if template.is_transposed() {
            template.dims.reverse();
        }
        template.dims[0] /= projections.len();
        let mut items = Vec::new();
        for (expert, start) in self.stored.bytes.clone().step_by(size).enumerate() {
            items.extend(projections.iter().enumerate().map(|(half, projection)| Self {
                name: format!("{block}.experts.{expert}.{projection}.{key}"),
                half: (projections.len() == 2).then_some(half),
                stored: Header { bytes: start..start + size, ..template.stored.clone() },
                ..template.clone()
            }));
        }
        items
    }
}

/// The tensors as they are stored.
pub fn whole_items(folder: &Folder) -> Result<Vec<Item<'_>>> {
    folder.headers.iter().map(|(name, header)| Item::whole(folder, name, header)).collect()
}

/// Everything to write, in the order of its names.
pub fn items<'a>(folder: &'a Folder, config: &Value) -> Result<Vec<Item<'a>>> {
    let mut tensors: BTreeMap<_, _> =
        folder.headers.keys().cloned().zip(whole_items(folder)?).collect();
    let is_gpt_oss =
        [config, &config["text_config"]].iter().any(|keys| keys["model_type"] == "gpt_oss");
    let mut items = Vec::new();
    for name in folder.headers.keys() {
        for names in FUSED_STACKS {
            if let Some(block) = name
                .strip_suffix(names[0])
                .filter(|_| tensors.get(name).is_some_and(|stack| stack.dims.len() == 3))
            {
                items.extend(take_fused(&mut tensors, block, names, is_gpt_oss)?);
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

/// Puts back the stacks of `blocks`, since some readers know them in no other form.
pub fn restack<'a>(
    folder: &'a Folder,
    items: &[Item<'a>],
    blocks: &BTreeSet<&str>,
) -> Result<Vec<Item<'a>>> {
    let (mut kept, mut stacks) = (Vec::new(), BTreeSet::new());
    for item in items {
        let is_in_block = item.expert().is_some_and(|(block, _)| blocks.contains(block));
        if item.origin == Origin::Tensor || !is_in_block {
            kept.push(item.clone());
        } else if stacks.insert(item.stored_name) {
            kept.push(Item::whole(folder, item.stored_name, &folder.headers[item.stored_name])?);
        }
    }
    Ok(kept)
}

/// Moves the experts of `block`, whose gate and up are one stack, out of `tensors`.
fn take_fused<'a>(
    tensors: &mut BTreeMap<String, Item<'a>>,
    block: &str,
    names: [&str; 2],
    is_gpt_oss: bool,
) -> Result<Vec<Item<'a>>> {
    let [first, second] = names.map(|name| format!("{block}{name}"));
    let (Some(gate_up), Some(down)) = (tensors.remove(&first), tensors.remove(&second)) else {
        bail!("{second} is missing; expected it beside {first}")
    };
    // Either shape alone may be square, but the two fit each other in only one orientation.
    let origin = match (&*gate_up.dims, &*down.dims, is_gpt_oss) {
        (&[experts, outputs, hidden], &[e, h, width], false)
            if (e, h, 2 * width) == (experts, hidden, outputs) =>
        {
            if names == GRANITE_STACKS {
                Origin::GraniteStack
            } else {
                Origin::Stack
            }
        }
        (&[experts, hidden, outputs], &[e, width, h], _)
            if (e, h, 2 * width) == (experts, hidden, outputs) =>
        {
            if is_gpt_oss {
                Origin::InterleavedStack
            } else {
                Origin::TransposedStack
            }
        }
        (gate_up, down, _) => bail!(
            "{first} has shape {gate_up:?} and {second} has {down:?}; expected [experts, 2 x width, \
             hidden] and [experts, hidden, width], or both transposed"
        ),
    };
    if gate_up.bytes() == 0 {
        bail!("{first} has shape {:?}; expected elements", gate_up.dims)
    }
    let mut items = Vec::new();
    for (stack, projections) in [(gate_up, &PROJECTIONS[..2]), (down, &PROJECTIONS[2..3])] {
        let bias_name = stack
            .name
            .strip_suffix(".weight")
            .map_or(format!("{}_bias", stack.name), |layer| format!("{layer}.bias"));
        if let Some(bias) = tensors.remove(&bias_name) {
            // Only the family tells whether gate and up alternate, as they do where biases are known.
            if !is_gpt_oss {
                bail!("{bias_name}: stacks with biases are known only for `gpt_oss`")
            }
            let expected = [stack.dims[0], stack.dims[2]];
            if bias.dims != expected {
                bail!("{bias_name} has shape {:?}; expected {expected:?}", bias.dims)
            }
            items.extend(bias.unstack(block, projections, "bias", origin));
        }
        items.extend(stack.unstack(block, projections, "weight", origin));
    }
    Ok(items)
}
