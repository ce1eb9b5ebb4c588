//! The layers under test and candle's own, each in enough copies that no cache holds the next one.

use super::limits::Memory;
use super::{COLD_BYTES, best_seconds, median};
use crate::variant::{Variant, mlp_weights};
use anyhow::{Result, ensure};
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Tensor};
use candle_fp8::{
    ActivationPolicy, DenseMoe, Format, QuantLinear, Router, Routing, SparseMoe, Weight, ops,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use std::time::Instant;

/// A weight format, and what is done to activations.
#[derive(Clone, Copy)]
pub enum Scheme {
    Bf16,
    /// `auto`, for a checkpoint with quantized activations or a weight quantized on load.
    Auto(Format),
    /// `auto`, for a checkpoint that quantizes only weights.
    WeightOnly(Format),
    Unquantized(Format),
}

impl Scheme {
    pub fn name(self) -> String {
        match self {
            Self::Bf16 => "bf16".into(),
            Self::Auto(format) => format.to_string(),
            Self::WeightOnly(format) => format!("{format}-weight-only"),
            Self::Unquantized(format) => format!("{format}-unquantized"),
        }
    }

    fn policy(self) -> ActivationPolicy {
        match self {
            Self::Unquantized(_) => ActivationPolicy::Unquantized,
            _ => ActivationPolicy::Auto,
        }
    }

    /// The weight, and its values in F32.
    fn weight(self, values: &Tensor) -> Result<(Weight, Tensor)> {
        let (Self::Auto(format) | Self::WeightOnly(format) | Self::Unquantized(format)) = self
        else {
            let values = values.to_dtype(DType::BF16)?;
            return Ok((Weight::new(&values), values.to_dtype(DType::F32)?));
        };
        let scaled = ops::quantize(values, format)?;
        let weight = match self {
            Self::Auto(_) => {
                Weight::new(&scaled).with_dynamic_input(Format::Fp8Block { rows: 1, cols: 128 })
            }
            _ => Weight::new(&scaled),
        };
        Ok((weight, ops::dequantize(&scaled, DType::F32)?))
    }
}

pub fn random(rows: usize, cols: usize) -> Result<Tensor> {
    let bound = (3. / cols as f32).sqrt();
    let mut values = vec![0.; rows * cols];
    // candle's generator would take longer than the measurements.
    values.par_chunks_mut(cols).for_each(|row| {
        let mut rng = SmallRng::from_rng(&mut rand::rng());
        // Two uniform numbers multiplied have many small values, as trained weights do.
        row.fill_with(|| (rng.random::<f32>() - 0.5) * rng.random::<f32>() * 4. * bound);
    });
    Ok(Tensor::from_vec(values, (rows, cols), &Device::Cpu)?)
}

pub struct Layer {
    copies: Vec<Box<dyn Module>>,
    reference: Option<Box<dyn Module>>,
    /// The matmuls that a token goes through, each of which may add its own error.
    products: usize,
    cols: usize,
    /// Of the weights of one copy.
    bytes: usize,
}

impl Layer {
    fn new<M: Module + 'static>(
        cols: usize,
        build: impl Fn() -> Result<(M, usize)>,
    ) -> Result<Self> {
        let mut layer = Self { copies: Vec::new(), reference: None, products: 1, cols, bytes: 0 };
        while layer.copies.len() * layer.bytes < COLD_BYTES {
            let (copy, bytes) = build()?;
            // A first call may do work of its own, such as repacking.
            copy.forward(&Tensor::ones((1, cols), DType::F32, &Device::Cpu)?)?;
            layer.copies.push(Box::new(copy));
            layer.bytes = bytes;
        }
        Ok(layer)
    }

    pub fn candle_f32(values: &Tensor) -> Result<Self> {
        let build = || Ok((candle_nn::Linear::new(values.copy()?, None), values.elem_count() * 4));
        Self::new(values.dim(1)?, build)
    }

    pub fn candle_q8_0(values: &Tensor) -> Result<Self> {
        Self::new(values.dim(1)?, || {
            let weight = QTensor::quantize(values, GgmlDType::Q8_0)?;
            let bytes = weight.storage_size_in_bytes();
            Ok((QMatMul::from_qtensor(weight)?, bytes))
        })
    }

    pub fn linear(values: &Tensor, scheme: Scheme) -> Result<Self> {
        let (weight, exact) = scheme.weight(values)?;
        let layer = Self::new(values.dim(1)?, || {
            let layer = QuantLinear::new(weight.clone(), None, scheme.policy(), &Device::Cpu)?;
            let bytes = layer.weight_bytes();
            Ok((layer, bytes))
        })?;
        Ok(Self { reference: Some(Box::new(candle_nn::Linear::new(exact, None))), ..layer })
    }

    pub fn moe(
        [experts, top_k, hidden, width]: [usize; 4],
        variant: Variant,
        scheme: Scheme,
    ) -> Result<Self> {
        let (device, exact) = (&Device::Cpu, ActivationPolicy::Unquantized);
        let (mut weights, mut expanded) = (Vec::new(), Vec::new());
        let shapes = variant.shapes(hidden, width);
        for _ in 0..experts {
            let pairs = shapes.iter().map(|&(rows, cols)| scheme.weight(&random(rows, cols)?));
            let (stored, values): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
            let biases = variant.biases(&shapes, device)?;
            weights.push(mlp_weights(stored.into_iter(), &biases)?);
            expanded.push(mlp_weights(values.into_iter().map(Weight::new), &biases)?);
        }
        let gate = QuantLinear::new(random(experts, hidden)?, None, exact, device)?;
        let routing = Routing::top_k(top_k).with_renormalize(true);
        let router =
            Router::new(gate, routing.with_weight_on_input(variant.weight_on_input), None)?;
        let layer = Self::new(hidden, || {
            let layer =
                SparseMoe::new(router.clone(), &weights, variant.activation, scheme.policy())?;
            let bytes = layer.weight_bytes();
            Ok((layer, bytes))
        })?;
        let dense = DenseMoe::new(router, &expanded, variant.activation, exact)?;
        Ok(Self { reference: Some(Box::new(dense)), products: 2, ..layer })
    }

    /// The best time of one call, once its first tokens are seen to be right.
    pub fn seconds(&self, tokens: usize) -> Result<f64> {
        let x = Tensor::randn(0f32, 1., (tokens, self.cols), &Device::Cpu)?;
        if let Some(reference) = &self.reference {
            let expected = reference.forward(&x.narrow(0, 0, tokens.min(4))?)?;
            let found = self.copies[0].forward(&x)?.narrow(0, 0, tokens.min(4))?;
            let error = ((found - &expected)?.norm()? / expected.norm()?)?.to_scalar::<f32>()?;
            // The bound of `docs/numerics.md` for products in 8-bit integers.
            ensure!(error < 2e-2 * self.products as f32, "the output is off by {error:.1e}");
        }
        best_seconds(|call| Ok(self.copies[call % self.copies.len()].forward(&x).map(drop)?))
    }

    /// The time of a call over that of `other`. The two take turns, as they do below.
    pub fn time_over(&self, other: &Self, tokens: usize) -> Result<f64> {
        let x = Tensor::randn(0f32, 1., (tokens, self.cols), &Device::Cpu)?;
        let seconds = |layer: &Self, call: usize| -> Result<f64> {
            let start = Instant::now();
            layer.copies[call % layer.copies.len()].forward(&x)?;
            Ok(start.elapsed().as_secs_f64())
        };
        median(|call| Ok(seconds(self, call)? / seconds(other, call)?))
    }

    /// The rate at which one token would read all weights, over that of plain reads. The two take
    /// turns, because the bandwidth of a shared host changes from one second to the next.
    pub fn share_of_bandwidth(&self, memory: &Memory) -> Result<f64> {
        let x = Tensor::randn(0f32, 1., (1, self.cols), &Device::Cpu)?;
        median(|call| {
            let (bandwidth, start) = (memory.bandwidth(), Instant::now());
            self.copies[call % self.copies.len()].forward(&x)?;
            Ok(self.bytes as f64 / start.elapsed().as_secs_f64() / bandwidth)
        })
    }
}
