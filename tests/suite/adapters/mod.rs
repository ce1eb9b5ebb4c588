//! LoRA: the layers against an F64 twin, whole models against PEFT, and the adapters' files.

mod families;
mod files;
mod layers;
mod peft;

use crate::reference::matmul;
use crate::support::{randn, values};
use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_fp8::Adapter;

/// The factors of one layer. Their values are exact in BF16.
pub struct Lora {
    pub down: Tensor,
    pub up: Tensor,
}

impl Lora {
    /// Its change is about as large as its input.
    pub fn random((rows, cols): (usize, usize), rank: usize, seed: u64) -> Result<Self> {
        let factor = |shape: (usize, usize), seed| -> Result<Tensor> {
            let values = (randn(shape, seed)? / (shape.1 as f64).sqrt())?;
            Ok(values.to_dtype(DType::BF16)?.to_dtype(DType::F32)?)
        };
        Ok(Self {
            down: factor((rank, cols), 2 * seed + 50)?,
            up: factor((rows, rank), 2 * seed + 51)?,
        })
    }

    /// Adds `scale` times its change for the rows `x` to the rows `y`.
    fn add_to(&self, y: &mut [f64], x: &[f64], scale: f64) -> Result<()> {
        let (rank, cols) = self.down.dims2()?;
        let change = matmul(&matmul(x, &values(&self.down)?, cols), &values(&self.up)?, rank);
        y.iter_mut().zip(change).for_each(|(y, change)| *y += scale * change);
        Ok(())
    }
}

/// With a scale of 1.
pub fn adapter_of(layers: &[(&str, &Lora)]) -> Result<Adapter> {
    let named = |&(layer, lora): &(&str, &Lora)| {
        [("A", &lora.down), ("B", &lora.up)]
            .map(|(side, factor)| (format!("{layer}.lora_{side}.weight"), factor.clone()))
    };
    Ok(Adapter::from_tensors(layers.iter().flat_map(named).collect())?)
}
