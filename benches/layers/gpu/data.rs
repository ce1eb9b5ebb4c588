//! Random weights and inputs, made on the device, and the products that outputs are checked against.

use crate::variant::{Variant, mlp_weights};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, Format, MlpActivation, MlpWeights, ScaledTensor, Weight, ops};

/// An H100's measured rates, from `benches/peers`.
const BYTES_PER_US: f64 = 3.01e6;
const FP8_FLOP_PER_US: f64 = 1526e6;
const BF16_FLOP_PER_US: f64 = 801e6;

/// A weight format, and what is done to activations.
#[derive(Clone, Copy)]
pub enum Scheme {
    Fp8Block,
    Fp8Channel,
    Mxfp8,
    Nvfp4,
    Nvfp4W4a4,
    /// These three declare activations of their own format, and run under `auto`.
    Mxfp8Auto,
    Nvfp4Auto,
    Mxfp4Auto,
}

impl Scheme {
    fn format(self) -> Format {
        match self {
            Self::Fp8Block => Format::FP8_BLOCK,
            Self::Fp8Channel => Format::Fp8Channel,
            Self::Mxfp8 | Self::Mxfp8Auto => Format::Mxfp8,
            Self::Nvfp4 | Self::Nvfp4W4a4 | Self::Nvfp4Auto => Format::Nvfp4,
            Self::Mxfp4Auto => Format::Mxfp4,
        }
    }

    pub fn name(self) -> String {
        format!("{}{}", self.format(), if matches!(self, Self::Nvfp4W4a4) { "-w4a4" } else { "" })
    }

    pub fn policy(self) -> ActivationPolicy {
        match self {
            Self::Fp8Block | Self::Fp8Channel => ActivationPolicy::Auto,
            Self::Mxfp8Auto | Self::Nvfp4Auto | Self::Mxfp4Auto => ActivationPolicy::Auto,
            Self::Mxfp8 | Self::Nvfp4 => ActivationPolicy::Unquantized,
            Self::Nvfp4W4a4 => ActivationPolicy::Checkpoint,
        }
    }

    /// `values` with the input scheme that checkpoints of this format declare.
    pub fn weight(self, values: &ScaledTensor) -> Weight {
        const LARGEST_INPUT: f32 = 32.;
        let weight = Weight::new(values);
        match self {
            Self::Fp8Block => weight.with_dynamic_input(Format::Fp8Block { rows: 1, cols: 128 }),
            Self::Fp8Channel => weight.with_dynamic_input(Format::Fp8Channel),
            Self::Mxfp8 | Self::Nvfp4 => weight,
            Self::Mxfp8Auto | Self::Mxfp4Auto => weight.with_dynamic_input(self.format()),
            Self::Nvfp4W4a4 | Self::Nvfp4Auto => {
                weight.with_calibrated_input(Format::Nvfp4, LARGEST_INPUT / 2688.)
            }
        }
    }

    /// The reference does not round activations. An expert rounds them twice, which costs about
    /// 0.005 in BF16, 0.05 in FP8 and 0.17 in FP4.
    pub fn tolerance(self) -> f64 {
        match self {
            Self::Mxfp8 | Self::Nvfp4 => 0.015,
            Self::Fp8Block | Self::Fp8Channel => 0.08,
            Self::Mxfp8Auto | Self::Nvfp4Auto | Self::Mxfp4Auto => 0.08,
            Self::Nvfp4W4a4 => 0.25,
        }
    }

    pub fn bytes(self, weights: usize) -> f64 {
        weights as f64
            * match self {
                Self::Fp8Block | Self::Fp8Channel => 1.,
                Self::Mxfp8 | Self::Mxfp8Auto => 33. / 32.,
                Self::Nvfp4 | Self::Nvfp4W4a4 | Self::Nvfp4Auto => 9. / 16.,
                Self::Mxfp4Auto => 17. / 32.,
            }
    }

    /// The least time in which an H100 reads `weights`, moves `activations` in BF16, and does
    /// `products` multiply-adds.
    pub fn floor_us(self, weights: usize, activations: usize, products: usize) -> f64 {
        let is_fp8 = self.policy() == ActivationPolicy::Auto;
        let rate = if is_fp8 { FP8_FLOP_PER_US } else { BF16_FLOP_PER_US };
        let bytes = self.bytes(weights) + 2. * activations as f64;
        (bytes / BYTES_PER_US).max(2. * products as f64 / rate)
    }

    /// A weight `[n, k]` that keeps the size of its input.
    pub fn random_weight(self, n: usize, k: usize, device: &Device) -> Result<ScaledTensor> {
        let values = Tensor::randn(0., (k as f32).sqrt().recip(), (n, k), device)?;
        Ok(ops::quantize(&values, self.format())?)
    }
}

/// The gate, up and down weights of one expert.
pub struct Expert {
    variant: Variant,
    values: Vec<ScaledTensor>,
    biases: Vec<Tensor>,
}

impl Expert {
    pub fn random(
        hidden: usize,
        width: usize,
        variant: Variant,
        scheme: Scheme,
        device: &Device,
    ) -> Result<Self> {
        let shapes = variant.shapes(hidden, width);
        let values = shapes.iter().map(|&(n, k)| scheme.random_weight(n, k, device));
        Ok(Self {
            variant,
            values: values.collect::<Result<_>>()?,
            biases: variant.biases(&shapes, device)?,
        })
    }

    pub fn weights(&self, scheme: Scheme) -> Result<MlpWeights> {
        mlp_weights(self.values.iter().map(|values| scheme.weight(values)), &self.biases)
    }

    /// The output for one token.
    pub fn reference(&self, x: &Tensor) -> Result<Vec<f32>> {
        let linear = |index: usize, x: &Tensor| -> Result<Tensor> {
            let y = product(x, &self.values[index])?;
            Ok(self.biases.get(index).map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))?)
        };
        let MlpActivation { function, alpha, limit, up_offset, .. } = self.variant.activation;
        let (x, alpha) = (x.unsqueeze(0)?, f64::from(alpha));
        let mut inner = ((linear(0, &x)?.minimum(limit)? * alpha)?.apply(&function)? / alpha)?;
        if self.variant.gated {
            inner = (inner * (linear(1, &x)?.clamp(-limit, limit)? + f64::from(up_offset))?)?;
        }
        to_host(&linear(self.values.len() - 1, &inner)?)
    }
}

/// `x` times the expanded `weight`, by candle in F32.
pub fn product(x: &Tensor, weight: &ScaledTensor) -> Result<Tensor> {
    Ok(x.to_dtype(DType::F32)?.matmul(&ops::dequantize(weight, DType::F32)?.t()?)?)
}

pub fn random_bf16(dims: &[usize], device: &Device) -> Result<Tensor> {
    Ok(Tensor::randn(0f32, 1., dims, device)?.to_dtype(DType::BF16)?)
}

/// Up to `count` rows, spread from the first to the last.
pub fn sample_rows(rows: usize, count: usize) -> Vec<usize> {
    let mut sample: Vec<usize> = (0..count).map(|i| i * (rows - 1) / (count - 1)).collect();
    sample.dedup();
    sample
}

pub fn to_host(x: &Tensor) -> Result<Vec<f32>> {
    // The cast goes first, since a view would bring all of its storage along.
    Ok(x.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}
