//! A single file, as ComfyUI reads it.

use super::output::Output;
use super::source::{self, Item};
use super::{CheckpointWriter, WriteEvent, WriteReport, plan, weights};
use crate::checkpoint::adapter::beside;
use crate::checkpoint::dialect::comfy::MARKER;
use crate::checkpoint::dialect::comfy::headers::METADATA_KEY;
use crate::checkpoint::files::folder::{Folder, read_metadata};
use crate::format::Format;
use crate::format::element::Element;
use crate::ops::{self, with_bytes};
use crate::tensor::ScaledTensor;
use candle_core::{Device, Result, Tensor, bail};
use serde_json::{Map, Value, json};
use std::path::Path;

impl CheckpointWriter {
    /// `source` is the only file of `folder`.
    pub(super) fn write_file(
        &self,
        (source, folder): (&Path, &Folder),
        mut notify: impl FnMut(WriteEvent),
    ) -> Result<WriteReport> {
        if folder.files != [source] {
            bail!("{} is an index; expected its folder, or a safetensors file", source.display())
        }
        beside::refuse(source, "the whole folder")?;
        let description = description(self.recipe.format)?;
        let mut items = source::whole_items(folder)?;
        plan::choose(&mut items, &self.skipped)?;

        // ComfyUI takes the architecture of some models from the metadata.
        let mut metadata = read_metadata(source)?.1.metadata().clone().unwrap_or_default();
        let layers = items.iter().filter_map(Item::quantized_layer);
        let layers: Map<_, _> = layers.map(|name| (name.into(), description.clone())).collect();
        let formats = json!({"format_version": "1.0", "layers": layers});
        metadata.insert(METADATA_KEY.into(), formats.to_string());

        let names_a_file = self.out.extension().is_some_and(|end| end == "safetensors");
        let path = match names_a_file && !self.out.is_dir() {
            true => std::path::absolute(&self.out)?,
            false => self.out.join(source.file_name().unwrap_or_default()),
        };
        let output = Output::create(path.parent().unwrap_or(&path))?;
        let progress = |event: WriteEvent| {
            if !matches!(event, WriteEvent::File { .. }) {
                notify(event)
            }
        };
        let report = weights::write(&items, self, tensors, &output, progress)?;
        let parts: Vec<_> = plan::files(&items).into_iter().map(|(file, _)| file).collect();
        output.finish_as_one(&parts, path.file_name().unwrap_or_default(), metadata)?;
        notify(WriteEvent::File { number: 1, count: 1 });
        Ok(report)
    }
}

fn description(format: Format) -> Result<Value> {
    let name = match format {
        Format::Fp8Tensor => "float8_e4m3fn",
        Format::Mxfp8 => "mxfp8",
        Format::Nvfp4 => "nvfp4",
        Format::Fp8Channel | Format::Fp8Block { .. } | Format::Mxfp4 => bail!(
            "a single file is written for ComfyUI, which has no {format}; \
             expected fp8-tensor, mxfp8 or nvfp4"
        ),
    };
    Ok(json!({"format": name}))
}

/// The tensors of the layer `name`. Its marker survives tools that rename layers or drop metadata.
fn tensors(name: &str, weight: &ScaledTensor) -> Result<Vec<(String, Tensor)>> {
    let marker = Tensor::new(description(weight.format())?.to_string().as_bytes(), &Device::Cpu)?;
    let (codes, scales) = match weight.format() {
        Format::Fp8Tensor => (weight.codes().clone(), weight.scales().clone()),
        _ => (padded_codes(weight)?, ops::swizzle_scales(weight.scales())?),
    };
    let tensors = [("weight", codes), ("weight_scale", scales), (MARKER, marker)].into_iter();
    let global = weight.global_scale().map(|scale| ("weight_scale_2", scale.clone()));
    Ok(tensors.chain(global).map(|(key, tensor)| (format!("{name}.{key}"), tensor)).collect())
}

/// With zeros up to whole blocks on both axes, and the first FP4 element in the high nibble.
fn padded_codes(weight: &ScaledTensor) -> Result<Tensor> {
    let (element, block) = (weight.format().element(), weight.format().block().1);
    let (rows, width) = weight.codes().dims2()?;
    let dims = [rows.next_multiple_of(block), width.next_multiple_of(block / element.per_byte())];
    let mut padded = vec![0u8; dims[0] * dims[1]];
    with_bytes(weight.codes(), |codes| {
        for (to, row) in padded.chunks_mut(dims[1]).zip(codes.chunks(width)) {
            to[..width].copy_from_slice(row);
        }
    })?;
    if element == Element::E2M1 {
        padded.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
    }
    Tensor::from_raw_buffer(&padded, element.dtype(), &dims, &Device::Cpu)
}
