//! The low-rank update of a layer's output, and what else adapters need of a GPU.

use super::abi::{self, RANK_CHUNK, UPDATE_WIDTH};
use super::call::Call;
use super::ffi::Launcher;
use super::problem::GemmKernel;
use super::weights::WIDEST_TILE;
use crate::format::FusedActivation;
use candle_core::{CudaDevice, CudaStorage, D, DType, Device, Result, Tensor};
use std::ops::Range;

/// In one launch every block repeats the first product for its token, so more would be slow.
const MOST_TOKENS_IN_ONE_LAUNCH: usize = 2;
/// An epilogue holds up the tensor cores, and skips no ranks that are zero for its outputs.
const MOST_EPILOGUE_RANKS: usize = 128;

#[derive(Debug)]
pub(crate) struct LowRank {
    device: CudaDevice,
    /// These three are as in [`abi::LowRank`].
    down: Tensor,
    up: Tensor,
    spans: Tensor,
    /// As in [`abi::LowRankUpdate`], if an epilogue may add the update.
    up_by_chunks: Option<Tensor>,
}

pub(crate) enum LowRankWay {
    /// [`LowRank::add`] alone.
    OneLaunch,
    /// [`LowRank::shrink`], and then [`LowRank::add`] or the layer's own product.
    TensorCores,
    /// [`LowRank::product_in_f32`].
    InF32,
}

impl LowRank {
    /// `down [ranks, inputs]` and `up [outputs, ranks]` are on the CPU. `extents` has the outputs
    /// and the rank of each update that they hold, in their order.
    pub fn new(
        device: &CudaDevice,
        down: &Tensor,
        up: &Tensor,
        extents: &[(Range<usize>, usize)],
    ) -> Result<Self> {
        let (outputs, ranks) = up.dims2()?;
        let mut spans = vec![Range::<usize>::default(); outputs.div_ceil(UPDATE_WIDTH)];
        let mut first = 0usize;
        for (run, rank) in extents {
            for span in &mut spans[run.start / UPDATE_WIDTH..run.end.div_ceil(UPDATE_WIDTH)] {
                let start = if span.end == 0 { first } else { span.start };
                *span = start..first + rank;
            }
            first += rank;
        }
        let spans = spans.iter().flat_map(|span| [span.start as u32, span.end as u32]);
        let on = Device::Cuda(device.clone());
        let padded = |factor: &Tensor, axis: usize| {
            let padding = ranks.next_multiple_of(RANK_CHUNK) - ranks;
            factor.pad_with_zeros(axis, 0, padding)?.force_contiguous()?.to_device(&on)
        };
        let (down, up, spans) = (padded(down, 0)?, padded(up, 1)?, Tensor::from_iter(spans, &on)?);
        let by_chunks = || {
            let rows = outputs.next_multiple_of(16) + WIDEST_TILE;
            let by_parity = up.pad_with_zeros(0, 0, rows - outputs)?.reshape((
                rows / 16,
                8,
                2,
                (),
                RANK_CHUNK,
            ))?;
            by_parity.permute((3, 0, 2, 1, 4))?.reshape(((), rows, RANK_CHUNK))
        };
        let suits_epilogue = up.dtype() == DType::BF16 && ranks <= MOST_EPILOGUE_RANKS;
        let up_by_chunks = suits_epilogue.then(by_chunks).transpose()?;
        // Any thread's stream may use them next, and kernels read them before they wait.
        on.synchronize()?;
        Ok(Self { device: device.clone(), down, up, spans, up_by_chunks })
    }

    /// For a contiguous `x`, and an output in `dtype`.
    pub fn way(&self, x: &Tensor, dtype: DType) -> LowRankWay {
        let (inputs, outputs) = (self.down.dims()[1], self.up.dims()[0]);
        let has_one_type = dtype != DType::F32 && [x.dtype(), self.up.dtype()] == [dtype; 2];
        let sizes = [x.layout().start_offset(), inputs, outputs];
        if x.elem_count() <= MOST_TOKENS_IN_ONE_LAUNCH * inputs {
            LowRankWay::OneLaunch
        } else if has_one_type && sizes.iter().all(|size| size.is_multiple_of(8)) {
            LowRankWay::TensorCores
        } else {
            LowRankWay::InF32
        }
    }

    /// `x down^T`. Reading `x` bounds it, and no GEMM of this crate has tiles as narrow as cuBLAS's.
    pub fn shrink(&self, x: &Tensor) -> Result<Tensor> {
        x.reshape(((), self.down.dim(1)?))?.matmul(&self.down.t()?)
    }

    /// `base`, the layer's output for `x`, plus the update.
    pub fn add(&self, x: &Tensor, inner: Option<&Tensor>, base: &Tensor) -> Result<CudaStorage> {
        let launcher: Launcher<abi::LowRank> =
            if inner.is_some() { abi::fp8_low_rank_expand } else { abi::fp8_low_rank };
        Call::produce(&self.device, (base.dtype(), base.elem_count()), |call, out| {
            let args = abi::LowRank {
                inner: call.read_optional(inner)?,
                base: call.read(base)?,
                out,
                out_type: base.dtype().into(),
                ..self.args(call, x)?
            };
            // SAFETY: `inner`, `base` and `out` have a row for each of `x`.
            unsafe { call.launch(launcher, &args) }
        })
    }

    /// The second product, if the layer's `kernel` can do it, which saves a pass over the output.
    pub(super) fn in_epilogue(
        &self,
        call: &mut Call,
        kernel: GemmKernel,
        inner: &Tensor,
    ) -> Result<Option<abi::LowRankUpdate>> {
        let Some(up) = self.up_by_chunks.as_ref().filter(|_| kernel == GemmKernel::A8) else {
            return Ok(None);
        };
        let (ranks, padded_rows) = (self.up.dim(1)? as i32, up.dim(1)? as i32);
        Ok(Some(abi::LowRankUpdate {
            inner: call.read(inner)?,
            up: call.read(up)?,
            ranks,
            padded_rows,
        }))
    }

    /// The arguments that add the update to the layer's output at `out`, which has the type of `x`.
    pub(super) fn in_place(
        &self,
        call: &mut Call,
        x: &Tensor,
        inner: &Tensor,
        out: abi::Pointer,
    ) -> Result<abi::LowRank> {
        let (inner, out_type) = (call.read(inner)?, x.dtype().into());
        Ok(abi::LowRank { inner, base: out, out, out_type, ..self.args(call, x)? })
    }

    pub fn outputs(&self) -> usize {
        self.up.dims()[0]
    }

    /// The update alone, as `[tokens, outputs]`.
    pub fn product_in_f32(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.reshape(((), self.down.dim(1)?))?.to_dtype(DType::F32)?;
        let mut factors = [&self.down, &self.up].into_iter();
        factors.try_fold(x, |x, factor| x.matmul(&factor.to_dtype(DType::F32)?.t()?))
    }

    fn args(&self, call: &mut Call, x: &Tensor) -> Result<abi::LowRank> {
        let (ranks, inputs) = self.down.dims2()?;
        Ok(abi::LowRank {
            x: call.read(x)?,
            down: call.read(&self.down)?,
            up: call.read(&self.up)?,
            spans: call.read(&self.spans)?,
            x_type: x.dtype().into(),
            factor_type: self.up.dtype().into(),
            tokens: (x.elem_count() / inputs) as i32,
            ranks: ranks as i32,
            inputs: inputs as i32,
            outputs: self.up.dim(0)? as i32,
            ..Default::default()
        })
    }
}

pub(crate) fn activate(
    device: &CudaDevice,
    x: &Tensor,
    activation: FusedActivation,
) -> Result<CudaStorage> {
    let width = x.dim(D::Minus1)?;
    let (rows, cols) = (x.elem_count() / width, width / activation.inputs());
    Call::produce(device, (x.dtype(), rows * cols), |call, out| {
        let args = abi::Activate {
            x: call.read(x)?,
            out,
            activation: activation.into(),
            dtype: x.dtype().into(),
            rows: rows as i32,
            cols: cols as i32,
        };
        // SAFETY: `x` is contiguous, and `out` was sized for its rows.
        unsafe { call.launch(abi::fp8_activate, &args) }
    })
}
