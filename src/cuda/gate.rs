//! The launches of the gates on a mixer's output.

use super::abi::{self, Pointer};
use super::call::Call;
use candle_core::{CudaDevice, CudaStorage, Result, Tensor};

pub(crate) struct GatedNorm<'a> {
    pub weight: &'a Tensor,
    pub eps: f32,
    pub width: usize,
    pub gates_first: bool,
    pub gate: &'a Tensor,
}

impl GatedNorm<'_> {
    pub fn run(&self, device: &CudaDevice, x: &Tensor) -> Result<CudaStorage> {
        Call::produce(device, (x.dtype(), x.elem_count()), |call, out| {
            let args = abi::GatedNorm { x: call.read(x)?, ..self.args(call, out)? };
            // SAFETY: the op checked the shapes.
            unsafe { call.launch(abi::fp8_gated_norm, &args) }
        })
    }

    /// All but `x`.
    pub(super) fn args(&self, call: &mut Call, out: Pointer) -> Result<abi::GatedNorm> {
        let (rows, cols) = self.gate.dims2()?;
        Ok(abi::GatedNorm {
            x: 0,
            gate: abi::Strided::of(call, self.gate)?,
            weight: call.read(self.weight)?,
            out,
            dtype: self.gate.dtype().into(),
            rows: rows as i32,
            groups: (cols / self.width) as i32,
            width: self.width as i32,
            gates_first: self.gates_first.into(),
            eps: self.eps,
        })
    }
}

pub(crate) fn sigmoid_gate(device: &CudaDevice, x: &Tensor, gate: &Tensor) -> Result<CudaStorage> {
    let (tokens, heads, width) = x.dims3()?;
    Call::produce(device, (x.dtype(), x.elem_count()), |call, out| {
        let (data, [stride, gate_head_stride]) = call.read_rows(gate)?;
        let args = abi::SigmoidGate {
            x: call.read(x)?,
            gate: abi::Strided { data, stride },
            gate_head_stride,
            out,
            dtype: x.dtype().into(),
            tokens: tokens as i32,
            heads: heads as i32,
            width: width as i32,
        };
        // SAFETY: the op checked the shapes.
        unsafe { call.launch(abi::fp8_sigmoid_gate, &args) }
    })
}

impl abi::Strided {
    pub(super) fn of(call: &mut Call, matrix: &Tensor) -> Result<Self> {
        call.read_rows(matrix).map(|(data, [stride])| Self { data, stride })
    }
}
