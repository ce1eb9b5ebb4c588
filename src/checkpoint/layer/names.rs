//! The names of a layer's tensors, in every dialect.

use crate::checkpoint::audit::is_harmless;
use crate::checkpoint::config::QuantConfig;
use crate::checkpoint::dialect::comfy::Description;
use crate::checkpoint::files::folder::Header;
use crate::checkpoint::tensors::{Reader, Role};
use candle_core::{DType, Result, bail};
use candle_nn::VarBuilder;
use std::collections::BTreeMap;

// Quark may keep scales in a `_quantizer` module, and numbers NVFP4's two stages there.

/// `weight_scale_inv` multiplies like the others, in spite of its name.
const SCALES: [&str; 8] = [
    "weight_scale",
    "weight_scale_inv",
    "scale",
    "scale_inv",
    "qscale_weight",
    "scale_weight",
    "weight_quantizer.scale",
    "weight_quantizer.0.scale",
];
const GLOBAL_SCALES: [&str; 3] =
    ["weight_scale_2", "weight_global_scale", "weight_quantizer.1.scale"];
const INPUT_SCALES: [&str; 9] = [
    "input_scale",
    "input_global_scale",
    "activation_scale",
    "act_scale",
    "qscale_act",
    "scale_input",
    "input_scale_2",
    "input_quantizer.scale",
    "input_quantizer.1.scale",
];
const ZERO_POINTS: [&str; 8] = [
    "weight_zero_point",
    "input_zero_point",
    "weight_zp",
    "weight_quantizer.zero_point",
    "weight_quantizer.0.zero_point",
    "weight_quantizer.1.zero_point",
    "input_quantizer.zero_point",
    "input_quantizer.1.zero_point",
];
const UNSUPPORTED: [(&str, &str); 7] = [
    ("qweight", "GPTQ and AWQ weights are"),
    ("weight_g_idx", "reordered groups are"),
    ("pre_quant_scale", "AWQ's input smoothing is"),
    ("svdquant_lora_a", "SVDQuant is"),
    ("scales", "integer weights are"),
    ("weight.absmax", "bitsandbytes weights are"),
    ("bitmask", "sparse weights are"),
];

/// The full names of the tensors that a layer has.
pub(crate) struct LayerNames {
    pub weight: String,
    pub scale: Option<String>,
    pub global_scale: Option<String>,
    pub input_scale: Option<String>,
    pub bias: Option<String>,
    pub comfy: Option<Description>,
}

/// compressed-tensors stores the reciprocals of its global scales.
pub(crate) fn divides(name: &str) -> bool {
    name.ends_with("_global_scale")
}

pub(crate) fn names_an_input_scale(tensor: &str) -> bool {
    INPUT_SCALES.iter().any(|suffix| tensor.ends_with(suffix))
}

pub(crate) fn names_a_scale(tensor: &str) -> bool {
    tensor.rsplit('.').next().is_some_and(|last| last.contains("scale"))
}

/// Whether any tensor is a quantizer's scale. Models have parameters such as `norm.scale` and
/// `logit_scale` too, so a name like these counts only if it belongs to a matrix of bytes.
pub(crate) fn holds_a_scale(headers: &BTreeMap<String, Header>) -> bool {
    let is_codes = |name: &str| {
        headers.get(name).is_some_and(|header| header.dtype.bitsize() == 8 && header.dims.len() > 1)
    };
    let known = [&SCALES[..], &GLOBAL_SCALES, &INPUT_SCALES].concat();
    headers.keys().filter(|name| names_a_scale(name)).any(|name| {
        let module = name.rfind('.').map_or("", |dot| &name[..=dot]);
        let parameter = name.rfind("_scale").map(|end| &name[..end]);
        known.iter().any(|&suffix| suffix != "scale" && name.ends_with(suffix))
            || is_codes(&format!("{module}weight"))
            || parameter.is_some_and(is_codes)
    })
}

/// A layer is a module, with `LAYER.weight` and `LAYER.weight_scale`, or a bare parameter, with
/// `LAYER` and `LAYER_weight_scale`, or `LAYER_blocks` and `LAYER_scales`.
/// Gives the weight's name and the start of the others.
fn locate_all(reader: &Reader<'_>, layer: &str) -> impl Iterator<Item = (String, String)> {
    let module = if layer.is_empty() { String::new() } else { format!("{layer}.") };
    ["weight_packed", "weight"]
        .map(|name| (format!("{module}{name}"), module.clone()))
        .into_iter()
        .chain(
            [layer.to_owned(), format!("{layer}_blocks")].map(|name| (name, format!("{layer}_"))),
        )
        .filter(|(weight, _)| reader.stores(weight))
}

fn locate(reader: &Reader<'_>, layer: &str) -> Option<(String, String)> {
    locate_all(reader, layer).next()
}

pub(crate) fn has_scale(reader: &Reader<'_>, layer: &str) -> bool {
    locate(reader, layer).is_some_and(|(weight, start)| {
        scale_names(&weight, &start).iter().any(|scale| reader.contains(&format!("{start}{scale}")))
    })
}

/// Only beside gpt-oss's `blocks` does `scales` belong to a float format.
fn scale_names(weight: &str, start: &str) -> &'static [&'static str] {
    if weight.strip_prefix(start) == Some("blocks") { &["scales"] } else { &SCALES }
}

/// The name of the weight of `layer`, if it is stored without a scale.
pub(crate) fn plain_weight(reader: &Reader<'_>, layer: &str) -> Option<String> {
    locate(reader, layer).filter(|_| !has_scale(reader, layer)).map(|(weight, _)| weight)
}

impl QuantConfig {
    /// Whether the module at `vb` has a weight, under any dialect's name for it.
    pub fn has_layer(&self, vb: &VarBuilder) -> bool {
        Reader::new(self, vb).has_layer(&vb.prefix())
    }
}

impl Reader<'_> {
    /// Whether there is a layer of this full name, be it of a kind that is refused.
    pub(crate) fn has_layer(&self, layer: &str) -> bool {
        locate(self, layer).is_some() || self.contains(&format!("{layer}.qweight"))
    }
}

impl LayerNames {
    pub(crate) fn find(reader: &Reader<'_>, layer: &str) -> Result<Self> {
        let located = locate(reader, layer);
        let start =
            located.as_ref().map_or_else(|| format!("{layer}."), |(_, start)| start.clone());
        if reader.contains("#") {
            bail!(
                "{layer}: the VarBuilder claims to hold every name; expected one over stored tensors"
            )
        }
        let scales =
            located.as_ref().map_or(&SCALES[..], |(weight, _)| scale_names(weight, &start));
        for (suffix, what) in UNSUPPORTED {
            if !scales.contains(&suffix) && reader.contains(&format!("{start}{suffix}")) {
                bail!(
                    "{start}{suffix}: {what} not supported; expected FP8, MXFP8, NVFP4 or MXFP4 tensors"
                )
            }
        }
        let Some((weight, _)) = located else {
            bail!("{start}weight: the checkpoint has no such tensor")
        };
        if let Some((second, _)) = locate_all(reader, layer).nth(1) {
            bail!("both {weight} and {second} are stored; expected one of them")
        }
        let comfy = Description::find(reader, &weight, &start)?;
        refuse_zero_points(reader, &start)?;
        refuse_unknown_scales(reader, &start, scales)?;
        let one_of = |suffixes: &[&str]| {
            let names = suffixes.iter().map(|suffix| format!("{start}{suffix}"));
            match &names.filter(|name| reader.contains(name)).collect::<Vec<_>>()[..] {
                [first, second, ..] => {
                    bail!("both {first} and {second} are stored; expected one of them")
                }
                found => Ok(found.first().cloned().inspect(|name| reader.mark_read(name))),
            }
        };
        Ok(Self {
            weight,
            scale: one_of(scales)?,
            global_scale: one_of(&GLOBAL_SCALES)?,
            input_scale: one_of(&INPUT_SCALES)?,
            bias: one_of(&["bias"])?,
            comfy,
        })
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.weight.ends_with("weight_packed")
            || self.has_block_axis()
            || self.global_scale.is_some()
    }

    /// gpt-oss stores the 16 bytes of each block along an axis of their own.
    pub(crate) fn has_block_axis(&self) -> bool {
        self.weight.ends_with("_blocks")
    }
}

/// Some versions of llm-compressor store zero points that are all zero.
fn refuse_zero_points(reader: &Reader<'_>, start: &str) -> Result<()> {
    for name in ZERO_POINTS.map(|suffix| format!("{start}{suffix}")) {
        if reader.contains(&name) {
            let points = reader.open(&name, Role::Scales)?.whole()?.to_dtype(DType::F32)?;
            if points.flatten_all()?.to_vec1::<f32>()?.iter().any(|&point| point != 0.) {
                bail!("{name}: asymmetric quantization is not supported; expected zeros")
            }
        }
    }
    Ok(())
}

/// A scale that nobody applies changes what the weight means. Only the headers can list them.
fn refuse_unknown_scales(reader: &Reader<'_>, start: &str, scales: &[&str]) -> Result<()> {
    let known = [scales, &GLOBAL_SCALES, &INPUT_SCALES].concat();
    for suffix in reader.quant.folder.names_from(start).map(|name| &name[start.len()..]) {
        let is_scale = suffix.contains("scale") && !suffix.contains('.');
        if is_scale && !known.contains(&suffix) && !is_harmless(suffix) {
            bail!(
                "{start}{suffix}: this kind of scale is unknown; expected one of {}",
                known.join(", ")
            )
        }
    }
    Ok(())
}
