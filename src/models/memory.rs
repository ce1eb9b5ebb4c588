//! The memory that a decoder will need, and whether a machine has it.

use super::config::DecoderConfig;
use super::prefixes::Prefixes;
use crate::{Format, QuantConfig};
use candle_core::{Result, bail};
use candle_nn::VarBuilder;

/// An estimate of a decoder's weights, in bytes, from its checkpoint's headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DecoderSize {
    /// Of all weights.
    pub total: usize,
    /// What [a budget](DecoderConfig::with_gpu_budget) keeps in host memory: the routed experts and
    /// the embeddings.
    pub on_host: usize,
    /// The least budget: all other weights, and the routed experts of one layer.
    pub least_on_gpu: usize,
}

impl DecoderSize {
    /// For the arguments of [`Decoder::load`](super::Decoder::load). It reads no tensor.
    pub fn of(config: &DecoderConfig, quant: &QuantConfig, vb: &VarBuilder) -> Self {
        let Prefixes { body, embedding, head } = Prefixes::find(config, quant, vb);
        let bytes_as = |format: Option<Format>, vb: VarBuilder| {
            quant.clone().with_quantize_on_load(format).footprint(&vb).other
        };
        let head = bytes_as(config.head_format(), vb.pp(head));
        let embeddings = bytes_as(None, vb.pp(embedding))
            + bytes_as(None, vb.pp(body).pp("embed_tokens_per_layer"));
        let layers =
            (0..config.layers).map(|layer| quant.footprint(&vb.pp(body).pp("layers").pp(layer)));
        let (experts, others): (Vec<_>, Vec<_>) = layers.map(|of| (of.experts, of.other)).unzip();
        let on_host = embeddings + experts.iter().sum::<usize>();
        let on_gpu = head + others.iter().sum::<usize>();
        let least_on_gpu = on_gpu + experts.into_iter().max().unwrap_or(0);
        Self { total: on_host + on_gpu, on_host, least_on_gpu }
    }

    /// Fails, with the sizes, unless the decoder fits a budget of `gpu_bytes` and the host memory
    /// that is free. Only Linux tells the latter.
    pub fn check(&self, gpu_bytes: usize) -> Result<()> {
        let (total, host_bytes) = (in_units(self.total), free_host_bytes().unwrap_or(usize::MAX));
        if self.least_on_gpu > gpu_bytes {
            bail!(
                "the model takes {total}, and has {} of GPU memory; expected at least {}, for all but \
                 the embeddings and routed experts, and for one layer of those experts",
                in_units(gpu_bytes),
                in_units(self.least_on_gpu)
            )
        }
        if self.on_host > host_bytes {
            bail!(
                "the model takes {total}, and has {} of GPU memory and {} of free host memory; \
                 expected {} of host memory, for its routed experts and embeddings",
                in_units(gpu_bytes),
                in_units(host_bytes),
                in_units(self.on_host)
            )
        }
        Ok(())
    }
}

fn in_units(bytes: usize) -> String {
    let (unit, shift) = [("GiB", 30), ("MiB", 20)]
        .into_iter()
        .find(|&(_, shift)| bytes >> shift > 0)
        .unwrap_or(("KiB", 10));
    format!("{:.1} {unit}", bytes as f64 / f64::from(1 << shift))
}

/// What the system can give without swapping, within the limit of a container.
fn free_host_bytes() -> Option<usize> {
    let read = |path| std::fs::read_to_string(path).ok();
    let info = read("/proc/meminfo")?;
    let available = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kib: usize = available.trim().strip_suffix(" kB")?.parse().ok()?;
    let limit = read("/sys/fs/cgroup/memory.max").and_then(|text| text.trim().parse().ok());
    Some((kib << 10).min(limit.unwrap_or(usize::MAX)))
}
