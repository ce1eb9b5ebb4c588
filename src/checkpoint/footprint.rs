//! How much memory a part of a checkpoint will take, from its files' headers alone.

use super::config::QuantConfig;
use super::files::folder::Header;
use super::mlp::GRANITE_NAMES;
use crate::format::ScaleType;
use candle_core::DType;
use candle_nn::VarBuilder;
use safetensors::Dtype;

/// An estimate of the bytes that some tensors take once they are loaded. It leaves out the padding
/// of the kernels' tiles, which is a few percent at most in a model of real size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Of the routed experts, which an [`Offload`](crate::Offload) can keep in host memory.
    pub experts: usize,
    /// Of all else.
    pub other: usize,
}

impl QuantConfig {
    /// The footprint of the tensors under `vb`, with any quantizing on load. It reads none of them.
    /// It is zero for a config that was not read from files, or for names that `vb` changes.
    pub fn footprint(&self, vb: &VarBuilder) -> Footprint {
        let start = if vb.prefix().is_empty() { String::new() } else { vb.prefix() + "." };
        let mut footprint = Footprint::default();
        for name in self.folder.names_from(&start) {
            let is_expert = |part| part == "experts" || GRANITE_NAMES.contains(&part);
            let is_routed = name.split('.').any(is_expert) && !name.contains("shared");
            let sum = if is_routed { &mut footprint.experts } else { &mut footprint.other };
            *sum += self.loaded_bytes(name, &self.folder.headers[name], vb.dtype());
        }
        footprint
    }

    fn loaded_bytes(&self, name: &str, header: &Header, dtype: DType) -> usize {
        let is_plain = matches!(header.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32);
        let is_weight = is_plain && !(name.contains("scale") || name.ends_with("bias"));
        let (&[.., rows, cols], true) = (&header.dims[..], is_weight) else {
            return header.bytes.len();
        };
        let elements: usize = header.dims.iter().product();
        let Some(format) =
            self.on_load.map(|recipe| recipe.format).filter(|format| format.validate().is_ok())
        else {
            return header.bytes.len().min(elements * dtype.size_in_bytes());
        };
        let (matrices, grid) = (elements / (rows * cols).max(1), format.scale_grid(rows, cols));
        let scale_bytes = if format.scale_type() == ScaleType::F32 { 4 } else { 1 };
        elements / format.element().per_byte() + matrices * grid.0 * grid.1 * scale_bytes
    }
}
