//! Random weights with their F64 twins, and what each activation policy may do to a result.

use crate::reference::{self, matmul};
use crate::support::{randn, relative_error, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{
    ActivationPolicy, Format, MlpWeights, Operand, QuantLinear, Recipe, Router, Routing,
    ScaleRounding, Weight, ops,
};
use candle_nn::Activation;

pub const POLICIES: [ActivationPolicy; 3] =
    [ActivationPolicy::Unquantized, ActivationPolicy::Checkpoint, ActivationPolicy::Auto];

#[derive(Clone, Copy, Debug)]
pub enum Stored {
    Plain(DType),
    Scaled(Format),
}

#[derive(Clone, Copy, Debug)]
pub enum Input {
    Unrounded,
    Dynamic(Recipe),
    Calibrated(Recipe, f32),
}

/// The format of a weight and of its input.
#[derive(Clone, Copy, Debug)]
pub struct Scheme(pub &'static str, pub Stored, pub Input);

pub fn with_input(Scheme(name, stored, _): Scheme, input: Input) -> Scheme {
    Scheme(name, stored, input)
}

pub fn weights_only(scheme: Scheme) -> Scheme {
    with_input(scheme, Input::Unrounded)
}

pub fn rounding(scheme: Scheme, rounding: ScaleRounding) -> Scheme {
    match scheme.2 {
        Input::Dynamic(recipe) => {
            with_input(scheme, Input::Dynamic(recipe.with_rounding(rounding)))
        }
        Input::Calibrated(recipe, scale) => {
            with_input(scheme, Input::Calibrated(recipe.with_rounding(rounding), scale))
        }
        Input::Unrounded => scheme,
    }
}

const fn dynamic(name: &'static str, weights: Format, input: Recipe) -> Scheme {
    Scheme(name, Stored::Scaled(weights), Input::Dynamic(input))
}

const fn calibrated(
    name: &'static str,
    format: Format,
    rounding: ScaleRounding,
    scale: f32,
) -> Scheme {
    Scheme(
        name,
        Stored::Scaled(format),
        Input::Calibrated(Recipe::new(format).with_rounding(rounding), scale),
    )
}

const fn groups(cols: usize) -> Recipe {
    Recipe::new(Format::Fp8Block { rows: 1, cols })
}

pub const BLOCK: Scheme = dynamic("fp8-block", Format::FP8_BLOCK, groups(128));
pub const CHANNEL: Scheme =
    dynamic("fp8-channel", Format::Fp8Channel, Recipe::new(Format::Fp8Channel));
pub const STATIC: Scheme =
    calibrated("fp8-static", Format::Fp8Tensor, ScaleRounding::Standard, 0.03);
pub const PER_TENSOR: Scheme =
    dynamic("fp8-tensor", Format::Fp8Tensor, Recipe::new(Format::Fp8Tensor));
pub const MXFP8: Scheme = dynamic("mxfp8", Format::Mxfp8, Recipe::new(Format::Mxfp8));
pub const NVFP4: Scheme = calibrated("nvfp4", Format::Nvfp4, ScaleRounding::Standard, 0.005);
pub const MXFP4: Scheme = dynamic(
    "mxfp4",
    Format::Mxfp4,
    Recipe::new(Format::Mxfp4).with_rounding(ScaleRounding::CompressedTensors),
);
pub const BF16: Scheme = Scheme("bf16", Stored::Plain(DType::BF16), Input::Unrounded);

/// One scheme for each family of kernels.
pub const MAIN_SCHEMES: [Scheme; 5] = [BLOCK, CHANNEL, MXFP8, NVFP4, BF16];

pub const SCHEMES: [Scheme; 17] = [
    BLOCK,
    CHANNEL,
    STATIC,
    PER_TENSOR,
    MXFP8,
    NVFP4,
    MXFP4,
    BF16,
    dynamic("ue8m0", Format::FP8_BLOCK, groups(128).with_rounding(ScaleRounding::RoundUp)),
    dynamic("fbgemm", Format::Fp8Channel, Recipe::new(Format::Fp8Channel).with_amax_bound(3.)),
    dynamic("fp8-block-64x32", Format::Fp8Block { rows: 64, cols: 32 }, groups(32)),
    dynamic("mxfp4 with fp8 groups", Format::Mxfp4, groups(128)),
    calibrated(
        "nvfp4 of compressed-tensors",
        Format::Nvfp4,
        ScaleRounding::CompressedTensors,
        0.005,
    ),
    Scheme("fp8-block, weights only", Stored::Scaled(Format::FP8_BLOCK), Input::Unrounded),
    Scheme("nvfp4, weights only", Stored::Scaled(Format::Nvfp4), Input::Unrounded),
    Scheme("f16", Stored::Plain(DType::F16), Input::Unrounded),
    Scheme("f32", Stored::Plain(DType::F32), Input::Unrounded),
];

impl Scheme {
    /// The same with a calibrated scale that is `factor` times as large.
    pub fn recalibrated(self, factor: f32) -> Self {
        match self.2 {
            Input::Calibrated(recipe, scale) => {
                Self(self.0, self.1, Input::Calibrated(recipe, scale * factor))
            }
            _ => self,
        }
    }
}

/// Random F32 `[rows, cols]` near `size`, larger in some blocks than in others.
pub fn patchy(rows: usize, cols: usize, size: f32, seed: u64) -> Result<Tensor> {
    let mut all = randn(rows * cols, seed)?.to_vec1::<f32>()?;
    for (index, value) in all.iter_mut().enumerate() {
        let (row, col) = (index / cols, index % cols);
        *value *= size
            * (2 + (row + row / 128 + col / 16 + col / 128 * 2 + seed as usize) % 5) as f32
            / 4.;
    }
    Ok(Tensor::from_vec(all, (rows, cols), &Device::Cpu)?)
}

pub fn tokens(count: usize, cols: usize, dtype: DType) -> Result<Tensor> {
    Ok(patchy(count, cols, 1., count as u64)?.to_dtype(dtype)?)
}

/// What a twin does to the operands of a product.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounds {
    Nothing,
    AsTheScheme,
    /// The most that `auto` does in place of a scheme's FP4: as Hopper does when it folds weights.
    Fp8ForFp4,
}

impl From<bool> for Rounds {
    fn from(rounds: bool) -> Self {
        if rounds { Self::AsTheScheme } else { Self::Nothing }
    }
}

#[derive(Clone)]
pub struct Matrix {
    pub operand: Operand,
    pub input: Input,
    values: Vec<f64>,
}

impl Matrix {
    /// Keeps the size of its input, within a factor that depends on the seed.
    pub fn random(
        Scheme(_, stored, input): Scheme,
        rows: usize,
        cols: usize,
        seed: u64,
    ) -> Result<Self> {
        let plain = patchy(rows, cols, (2 + seed % 4) as f32 / 4. / (cols as f32).sqrt(), seed)?;
        match stored {
            Stored::Plain(dtype) => Self::new(plain.to_dtype(dtype)?, input),
            Stored::Scaled(format) => Self::new(ops::quantize(&plain, format)?, input),
        }
    }

    pub fn new(operand: impl Into<Operand>, input: Input) -> Result<Self> {
        let operand = operand.into();
        Ok(Self { values: reference::dequantize(&operand)?, operand, input })
    }

    pub fn weight(&self) -> Weight {
        let weight = Weight::new(&self.operand);
        match self.input {
            Input::Unrounded => weight,
            Input::Dynamic(recipe) => weight.with_dynamic_input(recipe),
            Input::Calibrated(recipe, scale) => weight.with_calibrated_input(recipe, scale),
        }
    }

    pub fn cols(&self) -> usize {
        self.operand.dims()[1]
    }

    fn in_f32(&self, rows: &[f64]) -> Result<Tensor> {
        let shape = (rows.len() / self.cols(), self.cols());
        Ok(Tensor::from_slice(rows, shape, &Device::Cpu)?.to_dtype(DType::F32)?)
    }

    /// NVFP4's codes times its block scales are rounded to E4M3. Other formats lose nothing.
    fn folded_values(&self) -> Result<Vec<f64>> {
        let Operand::Scaled(scaled) = &self.operand else { return Ok(self.values.clone()) };
        let Some(global) = scaled.global_scale() else { return Ok(self.values.clone()) };
        let global = values(global)?[0];
        let products = Vec::from_iter(self.values.iter().map(|value| value / global));
        let by_row = Recipe::new(Format::Fp8Channel).with_rounding(ScaleRounding::RoundUp);
        let folded = reference::dequantize(ops::quantize(&self.in_f32(&products)?, by_row)?)?;
        Ok(folded.iter().map(|product| product * global).collect())
    }

    /// The product with rows of `x`, which the CPU's quantizer first rounds as `rounds` says.
    pub fn apply(&self, x: &[f64], rounds: impl Into<Rounds>) -> Result<Vec<f64>> {
        let (rounds, single) = (rounds.into(), || self.in_f32(x));
        let rounded = match self.input {
            _ if rounds == Rounds::Nothing || x.is_empty() => x.to_vec(),
            Input::Unrounded => x.to_vec(),
            Input::Dynamic(Recipe { format: Format::Nvfp4 | Format::Mxfp4, .. })
            | Input::Calibrated(Recipe { format: Format::Nvfp4 | Format::Mxfp4, .. }, _)
                if rounds == Rounds::Fp8ForFp4 =>
            {
                let in_fp8 = reference::dequantize(ops::quantize(&single()?, groups(128))?)?;
                return Ok(matmul(&in_fp8, &self.folded_values()?, self.cols()));
            }
            Input::Dynamic(recipe) => reference::dequantize(ops::quantize(&single()?, recipe)?)?,
            Input::Calibrated(recipe, scale) => {
                let scale = Tensor::new(scale, &Device::Cpu)?;
                reference::dequantize(ops::quantize_with_scale(&single()?, recipe, &scale)?)?
            }
        };
        Ok(matmul(&rounded, &self.values, self.cols()))
    }
}

#[derive(Clone)]
pub struct Expert {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Expert {
    /// Experts of different `index` also differ in their calibrated scales.
    pub fn random(scheme: Scheme, hidden: usize, width: usize, index: usize) -> Result<Self> {
        let (seed, factor) = (3 * index as u64, 1. + (index % 5) as f32 / 7.);
        Ok(Self {
            gate: Matrix::random(scheme.recalibrated(factor), width, hidden, seed)?,
            up: Matrix::random(scheme.recalibrated(factor), width, hidden, seed + 1)?,
            down: Matrix::random(scheme.recalibrated(factor * 2.3), hidden, width, seed + 2)?,
        })
    }

    pub fn many(scheme: Scheme, count: usize, hidden: usize, width: usize) -> Result<Vec<Self>> {
        (0..count).map(|index| Self::random(scheme, hidden, width, index)).collect()
    }

    pub fn weights(&self) -> MlpWeights {
        MlpWeights::new(self.gate.weight(), self.up.weight(), self.down.weight())
    }

    /// `rounds` is for the input and for what goes into `down`.
    pub fn apply(
        &self,
        x: &[f64],
        activation: Activation,
        rounds: [impl Into<Rounds>; 2],
    ) -> Result<Vec<f64>> {
        let rounds = rounds.map(Into::into);
        let gate = Tensor::new(self.gate.apply(x, rounds[0])?, &Device::Cpu)?.apply(&activation)?;
        let inner: Vec<f64> = values(&gate)?
            .iter()
            .zip(self.up.apply(x, rounds[0])?)
            .map(|(gate, up)| gate * up)
            .collect();
        self.down.apply(&inner, rounds[1])
    }
}

/// `routes` has the experts and weights of each row of `x`.
pub fn weighted_sum(
    experts: &[Expert],
    x: &[f64],
    routes: &[Vec<(usize, f64)>],
    activation: Activation,
    rounds: Rounds,
) -> Result<Vec<f64>> {
    let hidden = experts[0].gate.cols();
    let mut routed = vec![Vec::new(); experts.len()];
    for (token, route) in routes.iter().enumerate() {
        for &(expert, weight) in route {
            routed[expert].push((token, weight));
        }
    }
    let mut sum = vec![0.; x.len()];
    for (expert, tokens) in experts.iter().zip(routed).filter(|(_, tokens)| !tokens.is_empty()) {
        let rows: Vec<f64> =
            tokens.iter().flat_map(|(token, _)| &x[token * hidden..][..hidden]).copied().collect();
        let outputs = expert.apply(&rows, activation, [rounds; 2])?;
        for ((token, weight), output) in tokens.into_iter().zip(outputs.chunks(hidden)) {
            sum[token * hidden..]
                .iter_mut()
                .zip(output)
                .for_each(|(sum, value)| *sum += weight * value);
        }
    }
    Ok(sum)
}

pub fn weights_of(experts: &[Expert]) -> Vec<MlpWeights> {
    experts.iter().map(Expert::weights).collect()
}

pub fn random_router(
    experts: usize,
    hidden: usize,
    routing: Routing,
    bias: Option<&Tensor>,
    device: &Device,
) -> Result<Router> {
    let gate = Matrix::random(BF16, experts, hidden, 99)?.weight();
    Ok(Router::new(
        QuantLinear::new(gate, None, ActivationPolicy::Unquantized, device)?,
        routing,
        bias,
    )?)
}

/// The relative L2 error of one product with unrounded input, as `docs/numerics.md` states it.
pub fn product_bound(device: &Device, dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 5e-3,
        DType::F16 => 1e-3,
        _ if device.is_cpu() => 1e-5,
        _ => 5e-5,
    }
}

/// A layer's output in F64, without and with the checkpoint's rounding.
pub struct Expected {
    exact: Vec<f64>,
    rounded: Vec<f64>,
    /// If the scheme rounds to FP4, which `auto` never does: the error of FP8 in its place.
    fp8_gap: Option<f64>,
    /// How many products lie behind one another.
    depth: f64,
}

impl Expected {
    pub fn new(depth: u8, output: impl Fn(Rounds) -> Result<Vec<f64>>) -> Result<Self> {
        let (exact, rounded) = (output(Rounds::Nothing)?, output(Rounds::AsTheScheme)?);
        let depth = f64::from(depth);
        // A gap of FP8's size needs no third pass.
        let is_wide = relative_error(&rounded, &exact) > depth * 3e-2;
        let in_fp8 = is_wide.then(|| output(Rounds::Fp8ForFp4)).transpose()?;
        let in_fp8 = in_fp8.filter(|in_fp8| *in_fp8 != rounded);
        let fp8_gap = in_fp8.map(|in_fp8| relative_error(&in_fp8, &exact));
        Ok(Self { exact, rounded, fp8_gap, depth })
    }

    pub fn judge(&self, found: &Tensor, policy: ActivationPolicy) -> Result<()> {
        let (device, dtype, found) = (found.device(), found.dtype(), values(found)?);
        ensure!(
            found.len() == self.exact.len(),
            "{} values, not {}",
            found.len(),
            self.exact.len()
        );
        let arithmetic = self.depth * product_bound(device, dtype);
        let gap = relative_error(&self.rounded, &self.exact);
        let (target, bound) = match policy {
            ActivationPolicy::Checkpoint if gap > 0. => {
                let fp8_sums = if device.is_cpu() { 0. } else { 2e-3 };
                // A small error in the first product makes some inputs of the second round the
                // other way. Leaving either rounding out costs more than half of the gap.
                let flips = if device.is_cpu() && dtype == DType::F32 { 0.1 } else { 0.5 };
                (&self.rounded, arithmetic.max(fp8_sums) + (self.depth - 1.) * flips * gap)
            }
            ActivationPolicy::Auto => {
                // FP4's own gap would hide a scale that is a tenth off, so the coarsest path of
                // the device sets the bound: 8-bit integers, or folding.
                let of_path = self.fp8_gap.map_or(f64::INFINITY, |fp8_gap| {
                    if device.is_cpu() { self.depth * 2e-2 } else { 1.2 * fp8_gap }
                });
                (&self.exact, self.depth * 5e-3 + of_path.min(1.5 * gap))
            }
            _ => (&self.exact, arithmetic),
        };
        let error = relative_error(&found, target);
        let distance = |&index: &usize| (found[index] - target[index]).abs();
        let worst = (0..found.len()).max_by(|a, b| distance(a).total_cmp(&distance(b)));
        let worst = worst.map(|index| (index, found[index], target[index]));
        ensure!(
            error < bound,
            "error {error:.2e} over {bound:.1e} (gap {gap:.1e}); worst {worst:.4?}"
        );
        Ok(())
    }
}
