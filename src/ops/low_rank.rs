//! Adds `x down^T up^T` to the output of a layer, which is what a LoRA does.

use super::{Projection, check};
use crate::format::InputRounding;
use candle_core::{DType, Device, Result, Tensor};
#[cfg(feature = "cuda")]
use {
    crate::cuda,
    candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Shape},
};

/// What one adapter adds to a run of a layer's outputs. Both factors are F32, on the CPU.
pub(crate) struct Update {
    pub first_output: usize,
    /// `[rank, inputs]`
    pub down: Tensor,
    /// `[outputs of the run, rank]`, with the adapter's scale in it.
    pub up: Tensor,
}

/// All updates of one layer, as one pair of factors on its device.
#[derive(Debug)]
pub(crate) struct LowRank {
    packed: Packed,
    inputs: usize,
    device: Device,
}

#[derive(Debug)]
enum Packed {
    Cpu(Box<[Projection; 2]>),
    #[cfg(feature = "cuda")]
    Cuda(std::sync::Arc<cuda::LowRank>),
}

impl LowRank {
    /// There are one or more `updates`. Their factors are kept in `dtype`.
    pub(crate) fn new(
        updates: &[Update],
        outputs: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let whole_up = |Update { first_output, up, .. }: &Update| {
            up.pad_with_zeros(0, *first_output, outputs - first_output - up.dim(0)?)
        };
        let up = Tensor::cat(&updates.iter().map(whole_up).collect::<Result<Vec<_>>>()?, 1)?;
        let down = Tensor::cat(&Vec::from_iter(updates.iter().map(|update| &update.down)), 0)?;
        let (down, up) = (down.to_dtype(dtype)?, up.to_dtype(dtype)?);
        let inputs = down.dim(1)?;
        let packed = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                let extent = |Update { first_output, up, .. }: &Update| {
                    (*first_output..first_output + up.dims()[0], up.dims()[1])
                };
                let extents: Vec<_> = updates.iter().map(extent).collect();
                Packed::Cuda(cuda::LowRank::new(device, &down, &up, &extents)?.into())
            }
            _ => {
                let pack = |factor: Tensor| {
                    Projection::new(&[factor.into()], None, InputRounding::Never, device)
                };
                Packed::Cpu([pack(down)?, pack(up)?].into())
            }
        };
        Ok(Self { packed, inputs, device: device.clone() })
    }

    /// The updated output in `dtype` of the layer whose outputs are those of `layer`, side by side.
    pub(crate) fn forward(&self, x: &Tensor, dtype: DType, layer: &[Projection]) -> Result<Tensor> {
        check::float("the output", dtype)?;
        let x = check::plain_input("x", x, self.inputs, &self.device)?;
        let base = |dtype| Projection::side_by_side(layer, &x, dtype);
        if x.elem_count() == 0 {
            return base(dtype);
        }
        match &self.packed {
            Packed::Cpu(factors) => {
                let [down, up] = &**factors;
                let change = up.forward(&down.forward(&x, DType::F32)?, DType::F32)?;
                (base(DType::F32)? + change)?.to_dtype(dtype)
            }
            #[cfg(feature = "cuda")]
            Packed::Cuda(factors) => {
                // The layer runs in the middle, so that it finds `x` in L2 and leaves its output there.
                let inner = match factors.way(&x, dtype) {
                    cuda::LowRankWay::OneLaunch => None,
                    cuda::LowRankWay::TensorCores => Some(factors.shrink(&x)?),
                    cuda::LowRankWay::InF32 => {
                        let (change, output) = (factors.product_in_f32(&x)?, base(DType::F32)?);
                        return (&output + change.reshape(output.shape())?)?.to_dtype(dtype);
                    }
                };
                let base = match layer {
                    [only] if inner.is_some() => Base::Product(only.clone()),
                    _ => Base::Output(base(dtype)?.contiguous()?),
                };
                x.clone().apply_op1(Expand { factors: factors.clone(), x, inner, base })
            }
        }
    }
}

#[cfg(feature = "cuda")]
struct Expand {
    factors: std::sync::Arc<cuda::LowRank>,
    x: Tensor,
    /// `x down^T`, unless the kernel is to compute that too.
    inner: Option<Tensor>,
    base: Base,
}

/// What the update is added to.
#[cfg(feature = "cuda")]
enum Base {
    Output(Tensor),
    /// It has yet to run, so its epilogue may add the update.
    Product(Projection),
}

#[cfg(feature = "cuda")]
impl CustomOp1 for Expand {
    fn name(&self) -> &'static str {
        "candle-fp8 adapter"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        candle_core::bail!("x is on the CPU; expected it on the adapter's GPU")
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let Self { factors, x, inner, base } = self;
        let out = match base {
            Base::Output(base) => factors.add(x, inner.as_ref(), base)?,
            Base::Product(product) => {
                let update = inner.as_ref().map(|inner| (&**factors, inner));
                product.on_cuda()?.forward(&x.into(), None, update, x.dtype())?
            }
        };
        Ok((out, super::with_last(x.dims(), factors.outputs()).into()))
    }
}

/// Waits for the work of all threads on `device`, after which memory that it read may be freed.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn await_all_streams(device: &Device) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = device {
        return cuda::await_all_streams(device);
    }
    Ok(())
}
