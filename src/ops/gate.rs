//! The gates on a mixer's output: with a norm after a scan, and a sigmoid after attention.

use super::host::{self, Locked};
use super::{RmsNorm, check};
use crate::cpu;
use candle_core::{CpuStorage, CustomOp1, Device, Layout, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// An RMS norm of groups of channels, and a gate with SiLU. It is computed in F32 and rounded once.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fp8::ops::GatedNorm;
///
/// let norm = GatedNorm::before_gate(&Tensor::new(&[1f32, 3.], &Device::Cpu)?, 0.)?;
/// let x = Tensor::new(&[[2f32, 2., -4., 4.]], &Device::Cpu)?;
/// let gate = Tensor::new(&[[100f32, 100., 100., 0.]], &Device::Cpu)?;
/// assert_eq!(norm.forward(&x, &gate)?.to_vec2::<f32>()?, [[100., 300., -100., 0.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GatedNorm {
    /// With a weight for one group, or for all channels.
    norm: RmsNorm,
    /// Of a group.
    width: usize,
    gates_first: bool,
}

impl GatedNorm {
    /// `norm(x) * weight * silu(gate)` for each head, as in Qwen3.5. `weight` is one head's.
    pub fn before_gate(weight: &Tensor, eps: f64) -> Result<Self> {
        let norm = RmsNorm::new(weight, eps)?;
        Ok(Self { width: norm.width(), norm, gates_first: false })
    }

    /// `norm(x * silu(gate)) * weight` in equal `groups`, as in Mamba-2. `weight` has all channels.
    pub fn after_gate(weight: &Tensor, groups: usize, eps: f64) -> Result<Self> {
        let norm = RmsNorm::new(weight, eps)?;
        if !norm.width().is_multiple_of(groups) {
            bail!("the norm has {groups} groups; expected a divisor of its {}", norm.width())
        }
        Ok(Self { width: norm.width() / groups, norm, gates_first: true })
    }

    /// `x` and `gate` are `[rows, channels]`.
    pub fn forward(&self, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        let &[_, channels] = x.dims() else {
            bail!("x has shape {:?}; expected [rows, channels]", x.dims())
        };
        self.check_input(channels, x.device())?;
        let x = check::plain_input("x", x, channels, x.device())?;
        let gate = checked_gate(gate, &x)?;
        if x.elem_count() == 0 {
            return Ok(x);
        }
        x.apply_op1(Gate { norm: Some(self.clone()), x: x.clone(), gate })
    }

    pub(super) fn check_input(&self, channels: usize, device: &Device) -> Result<()> {
        check::on_device("the norm's weight", &self.norm.weight, device)?;
        let weights = self.norm.width();
        match self.gates_first {
            true if channels != weights => {
                bail!("the norm gets {channels} channels; expected its weight's {weights}")
            }
            false if !channels.is_multiple_of(weights) => {
                bail!("the norm gets {channels} channels; expected heads of its weight's {weights}")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn on_cpu(&self, x: &mut [f32], gate: &Locked) -> Result<()> {
        let (weight, &Self { width, gates_first, .. }) = (Locked::new(&self.norm.weight), self);
        let norm =
            cpu::GatedNorm { weight: weight.slice()?, eps: self.norm.eps, width, gates_first };
        norm.run(x, &gate.spaced_rows()?);
        Ok(())
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on_gpu<'a>(&'a self, gate: &'a Tensor) -> cuda::GatedNorm<'a> {
        let Self { ref norm, width, gates_first } = *self;
        cuda::GatedNorm { weight: &norm.weight, eps: norm.eps, width, gates_first, gate }
    }
}

fn checked_gate(gate: &Tensor, x: &Tensor) -> Result<Tensor> {
    check::dtype("the gate", gate, x.dtype())?;
    check::detached("the gate", gate)?;
    check::strided_input("the gate", gate, x.dims(), x.device())
}

/// `x * sigmoid(gate)`, for a contiguous `x [tokens, heads, width]`.
pub(super) fn sigmoid_gate(x: &Tensor, gate: &Tensor) -> Result<Tensor> {
    x.apply_op1(Gate { norm: None, x: x.clone(), gate: checked_gate(gate, x)? })
}

/// Without a norm, the gate's function is a sigmoid.
struct Gate {
    norm: Option<GatedNorm>,
    x: Tensor,
    gate: Tensor,
}

impl CustomOp1 for Gate {
    fn name(&self) -> &'static str {
        "candle-fp8 gate"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let mut out = cpu::dequantize(&Locked::input(x, layout).matrices()?);
        match &self.norm {
            Some(norm) => norm.on_cpu(&mut out, &Locked::new(&self.gate))?,
            None => cpu::sigmoid_gate(&mut out, &Locked::new(&self.gate.contiguous()?).matrices()?),
        }
        Ok((host::float_storage(out, self.x.dtype()), self.x.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, x: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let out = match &self.norm {
            Some(norm) => norm.on_gpu(&self.gate).run(&x.device, &self.x)?,
            None => cuda::sigmoid_gate(&x.device, &self.x, &self.gate)?,
        };
        Ok((out, self.x.shape().clone()))
    }
}
