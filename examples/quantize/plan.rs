//! Decides, from names and shapes alone, what becomes of each tensor and which file it goes to.

use anyhow::{Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use candle_fp8::Format;
use fancy_regex::Regex;
use safetensors::tensor::TensorView;
use std::ops::Range;

/// Each output file takes about this many bytes of the source, which bounds the memory in use.
const FILE_BYTES: usize = 2 << 30;

/// Routers, embeddings and output layers.
const ALWAYS_PLAIN: &str = r"(^|[._])(gate|router|router\.layer|head)$|embed";

/// How a stack of experts is named, and the projections that lie one above the other in it.
/// Stacks are taken apart, so that each projection of each expert has scales of its own.
const STACKS: [(&str, &[&str]); 4] = [
    (".experts.gate_up_proj", &["gate_proj", "up_proj"]),
    (".experts.down_proj", &["down_proj"]),
    (".input_linear.weight", &["gate_proj", "up_proj"]),
    (".output_linear.weight", &["down_proj"]),
];

/// A tensor of the source, or a part of one, and its name in the output.
pub struct Item<'a> {
    pub name: String,
    pub quantize: bool,
    pub bytes: &'a [u8],
    dtype: DType,
    dims: Vec<usize>,
}

impl Item<'_> {
    /// The name of the layer, if this is the weight of one.
    pub fn layer(&self) -> Option<&str> {
        let is_stack = STACKS.iter().any(|(end, _)| self.name.ends_with(end));
        self.name.strip_suffix(".weight").filter(|_| self.dims.len() == 2 || is_stack)
    }

    pub fn load(&self) -> Result<Tensor> {
        Ok(Tensor::from_raw_buffer(self.bytes, self.dtype, &self.dims, &Device::Cpu)?)
    }
}

/// Everything to write, in the order of its names.
pub fn items<'a>(
    source: &'a MmapedSafetensors,
    hidden_size: Option<usize>,
    format: Format,
    skip: &[Regex],
) -> Result<Vec<Item<'a>>> {
    let mut items = Vec::new();
    for (name, view) in source.tensors() {
        items.extend(unstack(name, &view, hidden_size, format)?);
    }
    items.sort_by(|a, b| a.name.cmp(&b.name));

    let matches = |pattern: &Regex, item: &Item| {
        item.layer().is_some_and(|layer| pattern.is_match(layer).unwrap_or(false))
    };
    for pattern in skip {
        ensure!(
            items.iter().any(|item| matches(pattern, item)),
            "--skip `{pattern}` matches no layer"
        );
    }
    let always_plain = Regex::new(ALWAYS_PLAIN)?;
    for item in &mut items {
        let is_plain = skip.iter().chain([&always_plain]).any(|pattern| matches(pattern, item));
        item.quantize = !is_plain && item.layer().is_some_and(|layer| layer.contains("layers."));
        ensure!(
            !item.quantize || matches!(item.dtype, DType::BF16 | DType::F16 | DType::F32),
            "{} is {:?}; expected BF16, F16 or F32",
            item.name,
            item.dtype
        );
    }
    ensure!(items.iter().any(|item| item.quantize), "the model has no layer to quantize");
    Ok(items)
}

fn unstack<'a>(
    name: String,
    view: &TensorView<'a>,
    hidden: Option<usize>,
    format: Format,
) -> Result<Vec<Item<'a>>> {
    let (dtype, bytes) = (DType::try_from(view.dtype())?, view.data());
    let whole =
        |name| vec![Item { name, quantize: false, bytes, dtype, dims: view.shape().into() }];
    let stack = STACKS.iter().find_map(|&(end, parts)| Some((name.strip_suffix(end)?, parts)));
    let (Some((owner, parts)), &[experts, rows, cols]) = (stack, view.shape()) else {
        return Ok(whole(name));
    };
    let (hidden_axis, width) = if parts.len() == 2 { (cols, rows / 2) } else { (rows, cols) };
    ensure!(
        hidden == Some(hidden_axis) && rows.is_multiple_of(parts.len()) && !bytes.is_empty(),
        "{name} has shape {:?}; expected [experts, outputs, inputs] that fit `hidden_size`",
        view.shape()
    );
    // transformers knows Granite's experts only as stacks, and whole blocks fit in those.
    let blocks_fit = matches!(format, Format::Fp8Block { rows, .. } if width.is_multiple_of(rows));
    if blocks_fit && name.ends_with(".weight") {
        return Ok(whole(name));
    }
    let part = |(index, bytes)| {
        let (expert, part): (usize, &str) = (index / parts.len(), parts[index % parts.len()]);
        let name = format!("{owner}.experts.{expert}.{part}.weight");
        Item { name, quantize: false, bytes, dtype, dims: vec![rows / parts.len(), cols] }
    };
    Ok(bytes.chunks(bytes.len() / experts / parts.len()).enumerate().map(part).collect())
}

/// The name of each output file, and its run of `items`.
pub fn files(items: &[Item]) -> Vec<(String, Range<usize>)> {
    let (mut runs, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (index, item) in items.iter().enumerate() {
        bytes += item.bytes.len();
        if bytes >= FILE_BYTES || index + 1 == items.len() {
            runs.push(start..index + 1);
            (start, bytes) = (index + 1, 0);
        }
    }
    let count = runs.len();
    let name = |number| match count {
        1 => "model.safetensors".into(),
        _ => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    (1..).map(name).zip(runs).collect()
}
