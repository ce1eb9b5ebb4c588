//! The short causal convolution in front of a scan.

use super::{Recurrent, Spans};
use crate::cpu::{self, Matrices};
use crate::format::limits::{MAX_CONV_TAPS, MAX_FEATURES};
use crate::ops::check;
use crate::ops::host::{self, Locked};
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// A causal convolution of each channel over a sequence's last few tokens, and then SiLU.
///
/// It runs by itself, or within a [`Scan`](super::Scan), which has an example.
#[derive(Clone, Debug)]
pub struct ShortConv {
    /// F32 `[taps * channels]`, the oldest tap first.
    weight: Tensor,
    /// F32 `[channels]`.
    bias: Tensor,
}

impl ShortConv {
    /// `weight` is `[channels, taps]` with up to 8 taps, of which the last is for the newest token.
    pub fn new(weight: &Tensor) -> Result<Self> {
        const MAX_CHANNELS: usize = MAX_FEATURES / MAX_CONV_TAPS;
        let &[channels @ 1..=MAX_CHANNELS, taps @ 1..=MAX_CONV_TAPS] = weight.dims() else {
            bail!(
                "the convolution's weight has shape {:?}; expected [channels, taps], with 1 to \
                 {MAX_CHANNELS} channels and 1 to {MAX_CONV_TAPS} taps",
                weight.dims()
            )
        };
        // The kernels are made for 4 and for 8 taps.
        let by_tap = weight.t()?.pad_with_zeros(0, taps.next_multiple_of(4) - taps, 0)?;
        let bias = Tensor::zeros(channels, DType::F32, weight.device())?;
        let weight = check::constant_vector("the convolution's weight", &by_tap.flatten_all()?)?;
        Ok(Self { weight, bias })
    }

    /// Adds `bias [channels]` before SiLU.
    pub fn with_bias(self, bias: &Tensor) -> Result<Self> {
        let name = "the convolution's bias";
        let bias = check::vector(name, bias, self.channels(), self.weight.device())?;
        Ok(Self { bias: check::constant_vector(name, &bias)?, ..self })
    }

    /// The tensors for [`State::recurrent`](crate::State::recurrent): a sequence's last inputs.
    pub fn state(&self) -> Vec<(Shape, DType)> {
        vec![((self.weight.elem_count() / self.channels() - 1, self.channels()).into(), DType::F32)]
    }

    /// Convolves `x [rows, channels]`, and writes the layer's `state`.
    pub fn forward(&self, x: &Tensor, state: Recurrent) -> Result<Tensor> {
        let x = state.input("x", x, self.channels())?;
        check::on_device("the convolution", &self.weight, x.device())?;
        state.advance(&self.state(), |mut pools, spans| {
            x.apply_op1(Convolve { conv: self.clone(), x: x.clone(), pool: pools.remove(0), spans })
        })
    }

    pub(super) fn channels(&self) -> usize {
        self.bias.elem_count()
    }

    pub(super) fn weight(&self) -> &Tensor {
        &self.weight
    }

    pub(super) fn on_cpu(
        &self,
        x: &Matrices,
        spans: &[cpu::Span],
        pool: &Tensor,
        out: &mut [f32],
    ) -> Result<()> {
        let (weight, bias) = (Locked::new(&self.weight), Locked::new(&self.bias));
        let conv = cpu::Conv { weight: weight.slice()?, bias: bias.slice()? };
        host::with_f32_mut(pool, |pool| conv.run(x, spans, pool, out))
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on_gpu<'a>(&'a self, pool: &'a Tensor) -> cuda::Conv<'a> {
        cuda::Conv { weight: &self.weight, bias: &self.bias, pool }
    }
}

struct Convolve {
    conv: ShortConv,
    x: Tensor,
    pool: Tensor,
    spans: Spans,
}

impl CustomOp1 for Convolve {
    fn name(&self) -> &'static str {
        "candle-fp8 short convolution"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (x, mut out) = (Locked::input(x, layout), vec![0.; self.x.elem_count()]);
        self.conv.on_cpu(&x.spaced_rows()?, &self.spans.on_cpu()?, &self.pool, &mut out)?;
        Ok((host::float_storage(out, self.x.dtype()), self.x.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, x: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let out = self.conv.on_gpu(&self.pool).run(&x.device, &self.x, &self.spans.on_gpu())?;
        Ok((out, self.x.shape().clone()))
    }
}
