//! The embedding table. It stays on the host, since a pass reads only a few of its rows.

use crate::checkpoint::QuantConfig;
use candle_core::{Device, Result, Tensor};
use candle_nn::VarBuilder;

#[derive(Clone, Debug)]
pub(super) struct Embedding {
    table: Tensor,
}

impl Embedding {
    pub(super) fn load(shape: (usize, usize), quant: &QuantConfig, vb: VarBuilder) -> Result<Self> {
        Ok(Self { table: quant.get_plain(shape, "weight", &vb.set_device(Device::Cpu))? })
    }

    /// The rows of `tokens`, on the host.
    pub(super) fn rows(&self, tokens: &[u32]) -> Result<Tensor> {
        self.table.embedding(&Tensor::new(tokens, &Device::Cpu)?)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.table.elem_count() * self.table.dtype().size_in_bytes()
    }
}
