//! Fits a model to the GPU's free memory.

use super::{mebibytes, note};
use anyhow::{Result, ensure};
use candle_core::Device;
use candle_fp8::models::{Decoder, DecoderSize};

/// What the weights leave to the KV cache and to activations, if that is more than an eighth.
const LEAST_RESERVE: usize = 2 << 30;

/// The bytes of an argument in GiB.
pub fn gibibytes(text: &str) -> Result<usize> {
    let gibibytes: f64 = text.parse()?;
    ensure!(gibibytes > 0. && gibibytes.is_finite(), "expected a positive number of GiB");
    Ok((gibibytes * f64::from(1 << 30)) as usize)
}

/// The budget for a model's weights, unless it can be on the GPU whole. `given` is the user's.
pub fn budget(size: DecoderSize, given: Option<usize>, free: usize) -> Option<usize> {
    let roomy = free.saturating_sub(LEAST_RESERVE.max(free / 8));
    // A model that cannot leave the reserve may still do for a short text.
    let is_tight = given.is_none() && size.least_on_gpu > roomy;
    let budget = given.unwrap_or(if is_tight { free } else { roomy });
    (size.total > budget).then_some(budget)
}

/// `None` for the CPU.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn free_bytes(device: &Device) -> Result<Option<usize>> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(gpu) = device {
        return Ok(Some(gpu.cuda_stream().context().mem_get_info()?.0));
    }
    Ok(None)
}

/// Says how the weights are divided, if some are in host memory.
pub fn report(model: &Decoder) -> Result<()> {
    let Some(offload) = model.offload() else { return Ok(()) };
    let usage = offload.usage()?;
    note!(
        "The GPU holds {:.0} MiB: {} of {} experts, and the other layers. \
         Host memory holds {:.0} MiB: the embeddings and all experts.",
        mebibytes(model.weight_bytes() - usage.host_bytes + usage.gpu_bytes),
        usage.cached_experts,
        usage.experts,
        mebibytes(usage.host_bytes),
    );
    Ok(())
}
