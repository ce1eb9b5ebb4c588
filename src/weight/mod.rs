//! What a layer is built from: a weight, its bias and the scheme of its input, in no dialect.

mod policy;

pub use policy::ActivationPolicy;

use crate::adapter::Target;
use crate::error::about;
use crate::format::limits::MAX_FEATURES;
use crate::format::{Format, Recipe};
use crate::ops::check;
use crate::tensor::Operand;
use candle_core::{Device, Result, Tensor, bail};
use std::sync::Arc;

/// What the maker of a weight meant to happen to its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum InputScheme {
    Unrounded,
    QuantizedOnLoad,
    Dynamic(Recipe),
    Calibrated(Recipe, f32),
}

impl InputScheme {
    /// Experts that calibration never reached carry 0, infinite or subnormal scales.
    pub(crate) fn calibrated(recipe: Recipe, scale: f32) -> Option<Self> {
        let is_usable = scale > 0. && scale.is_normal() && scale.recip().is_normal();
        is_usable.then_some(Self::Calibrated(recipe, scale))
    }
}

/// A weight `[N, K]` and the scheme of its input. A bare tensor converts to a weight-only one.
///
/// The scheme says what [`ActivationPolicy::Checkpoint`](crate::ActivationPolicy::Checkpoint) does,
/// and how much error [`ActivationPolicy::Auto`](crate::ActivationPolicy::Auto) may add.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fp8::{Format, Weight, ops};
///
/// let values = Tensor::randn(0f32, 0.02, (64, 256), &Device::Cpu)?;
/// let per_row = ops::quantize(&values, Format::Fp8Channel)?;
/// let w8a8 = Weight::new(per_row).with_dynamic_input(Format::Fp8Channel);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Weight {
    pub(crate) values: Operand,
    /// F32 `[N]`, on the CPU.
    pub(crate) bias: Option<Tensor>,
    /// For errors: the layer's path in its checkpoint.
    pub(crate) name: Arc<str>,
    pub(crate) input: InputScheme,
    /// Only for a weight that may get adapters. Whoever packs it must apply them.
    pub(crate) target: Option<Arc<Target>>,
}

impl Weight {
    /// A weight whose input is not quantized.
    pub fn new(values: impl Into<Operand>) -> Self {
        Self {
            values: values.into(),
            bias: None,
            name: "weight".into(),
            input: InputScheme::Unrounded,
            target: None,
        }
    }

    /// The input is quantized with scales from the data. Its blocks are one row high, whatever
    /// the height of the recipe's.
    pub fn with_dynamic_input(self, recipe: impl Into<Recipe>) -> Self {
        let mut recipe = recipe.into();
        if let Format::Fp8Block { rows, .. } = &mut recipe.format {
            *rows = 1;
        }
        Self { input: InputScheme::Dynamic(recipe), ..self }
    }

    /// The input is quantized to `Fp8Tensor` with this scale, or to `Nvfp4` with this global scale.
    /// The scale multiplies when decoding. One that is not a positive, normal number leaves the
    /// input unrounded, with a warning.
    pub fn with_calibrated_input(self, recipe: impl Into<Recipe>, scale: f32) -> Self {
        let input = InputScheme::calibrated(recipe.into(), scale).unwrap_or_else(|| {
            tracing::warn!("{}: the input scale is {scale:e}; the input is not rounded", self.name);
            InputScheme::Unrounded
        });
        Self { input, ..self }
    }

    /// Adds `bias [N]` to the weight's outputs.
    pub fn with_bias(self, bias: &Tensor) -> Result<Self> {
        let bias = check::vector("the bias", bias, self.checked_dims()?.0, bias.device());
        let bias = bias.map_err(|error| about(&self.name, error))?;
        Ok(Self { bias: Some(bias.to_device(&Device::Cpu)?), ..self })
    }

    /// The values, or the codes and their scales.
    pub fn values(&self) -> &Operand {
        &self.values
    }

    /// The bias `[N]`, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The global scale of an input that is calibrated for NVFP4.
    pub(crate) fn nvfp4_input_scale(&self) -> Option<f32> {
        match self.input {
            InputScheme::Calibrated(recipe, scale) if recipe.format == Format::Nvfp4 => Some(scale),
            _ => None,
        }
    }

    /// Rows and columns, if the weight can be part of a layer.
    pub(crate) fn checked_dims(&self) -> Result<(usize, usize)> {
        let check = || {
            let &[rows, cols] = self.values.dims() else {
                bail!("has shape {:?}; expected [outputs, inputs]", self.values.dims())
            };
            if ![rows, cols].iter().all(|size| (1..=MAX_FEATURES).contains(size)) {
                bail!("has shape [{rows}, {cols}]; expected two axes of 1 to {MAX_FEATURES}")
            }
            if self.values.elements().track_op() {
                bail!(
                    "is a variable, and these layers have no gradient; expected a detached tensor"
                )
            }
            if let InputScheme::Dynamic(recipe) | InputScheme::Calibrated(recipe, _) = self.input {
                recipe.validate()?;
            }
            match self.input {
                InputScheme::Calibrated(Recipe { format, .. }, _) if !format.has_tensor_scale() => {
                    bail!("has a calibrated {format} input; expected fp8-tensor or nvfp4")
                }
                _ => Ok((rows, cols)),
            }
        };
        check().map_err(|error| about(&self.name, error))
    }
}

impl<T: Into<Operand>> From<T> for Weight {
    fn from(values: T) -> Self {
        Self::new(values)
    }
}

/// The weights of an MLP or an expert.
#[derive(Clone, Debug)]
pub struct MlpWeights {
    pub(crate) gate: Option<Weight>,
    pub(crate) up: Weight,
    pub(crate) down: Weight,
}

impl MlpWeights {
    /// `gate` and `up` are `[width, hidden]` and `down` is `[hidden, width]`.
    pub fn new(gate: impl Into<Weight>, up: impl Into<Weight>, down: impl Into<Weight>) -> Self {
        Self { gate: Some(gate.into()), ..Self::ungated(up, down) }
    }

    /// For `down(activation(up x))`, as in Nemotron.
    pub fn ungated(up: impl Into<Weight>, down: impl Into<Weight>) -> Self {
        Self { gate: None, up: up.into(), down: down.into() }
    }

    pub(crate) fn gate_and_up(&self) -> impl Iterator<Item = &Weight> {
        self.gate.iter().chain([&self.up])
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Weight> {
        self.gate_and_up().chain([&self.down])
    }

    pub(crate) fn takes_adapters(&self) -> bool {
        self.all().any(|weight| weight.target.is_some())
    }

    /// The width and the hidden size, if the weights agree on them.
    pub(crate) fn checked_dims(&self) -> Result<(usize, usize)> {
        let gate = self.gate.as_ref().unwrap_or(&self.up).checked_dims()?;
        let (up, down) = (self.up.checked_dims()?, self.down.checked_dims()?);
        if up != gate || down != (gate.1, gate.0) {
            bail!(
                "gate, up and down are {gate:?}, {up:?} and {down:?}; \
                 expected (width, hidden), the same, and (hidden, width)"
            )
        }
        Ok(gate)
    }

    /// `len` columns of the width, unless that cuts a scale block. The first part has down's bias.
    pub(crate) fn narrow(&self, start: usize, len: usize) -> Result<Option<Self>> {
        let narrow = |weight: &Weight, axis| -> Result<_> {
            let values = match &weight.values {
                Operand::Plain(values) => Some(values.narrow(axis, start, len)?.into()),
                Operand::Scaled(values) => values.narrow(axis, start, len)?.map(Operand::from),
            };
            let bias = match &weight.bias {
                Some(bias) if axis == 0 => Some(bias.narrow(0, start, len)?),
                bias => bias.clone().filter(|_| start == 0),
            };
            Ok(values.map(|values| Weight { values, bias, ..weight.clone() }))
        };
        let gate = self.gate.as_ref().map(|gate| narrow(gate, 0)).transpose()?;
        Ok(match (gate, narrow(&self.up, 0)?, narrow(&self.down, 1)?) {
            (Some(None), _, _) | (_, None, _) | (_, _, None) => None,
            (gate, Some(up), Some(down)) => Some(Self { gate: gate.flatten(), up, down }),
        })
    }
}
