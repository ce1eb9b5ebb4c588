//! One stored layer, or a stack of them, from which a rank reads its share.

pub(super) mod dense;
mod e5m2;
pub(super) mod embedding;
pub(super) mod names;
mod on_load;
pub(super) mod quantized;
pub(super) mod scales;
pub(super) mod shape;
mod target;

use super::dialect::scheme::Input;
use super::tensors::{Reader, Role, Stored};
use super::{Loaded, QuantConfig};
use crate::error::about;
use crate::format::Format;
use crate::format::element::Element;
use crate::shard::Shard;
use crate::tensor::Operand;
use crate::weight::{InputScheme, Weight};
use candle_core::{DType, Result, Tensor, bail};
use candle_nn::VarBuilder;
use e5m2::scaled_e5m2;
use names::LayerNames;
use quantized::Quantized;
use scales::TensorScales;
use shape::WeightShape;
use std::ops::Range;

impl Weight {
    /// Reads the weight `[out_dim, in_dim]` and the bias of the linear layer at `vb`, on the CPU.
    ///
    /// It is checked, and quantized on load, as for [`QuantLinear::load`](crate::QuantLinear::load),
    /// but it is not packed for a kernel. Use it to split, merge or inspect a weight first. A layer
    /// that is built from it takes no adapters.
    pub fn load(
        in_dim: usize,
        out_dim: usize,
        quant: &QuantConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let (reader, shape) = (Reader::new(quant, &vb), WeightShape::matrix(out_dim, in_dim));
        StoredLayer::open_linear(&reader, &vb.prefix(), shape)?.read_whole()
    }
}

/// What to read of a stored layer.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub matrix: usize,
    /// The rows that are a weight of their own, such as the gate of a fused gate and up.
    pub part: Range<usize>,
    /// Counted from the start of `part`.
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

/// The tensors of a layer, before their orientation is known.
pub(crate) struct FoundLayer<'a> {
    name: String,
    names: LayerNames,
    pub values: Stored<'a>,
}

impl<'a> FoundLayer<'a> {
    pub(crate) fn find(reader: &Reader<'a>, name: &str, shape: WeightShape) -> Result<Self> {
        shape.validate().map_err(|error| about(name, error))?;
        let names = LayerNames::find(reader, name)?;
        let elements = shape.matrices.unwrap_or(1).saturating_mul(shape.rows * shape.cols);
        let role = match (&names.scale, names.is_packed()) {
            (None, false) => Role::UnscaledWeight,
            (_, is_packed) => Role::Codes { elements, is_packed },
        };
        let mut values = reader.open(&names.weight, role)?;
        if let (true, [leading @ .., blocks, 16]) = (names.has_block_axis(), &values.dims[..]) {
            values.dims = [leading, &[blocks * 16]].concat();
        }
        Ok(Self { name: name.into(), values, names })
    }

    pub(crate) fn resolve(
        self,
        reader: &Reader<'a>,
        shape: WeightShape,
    ) -> Result<StoredLayer<'a>> {
        let Self { name, names, values } = self;
        let mut reader = reader.clone();
        if values.is_e5m2 {
            // It is rounded already.
            reader.quant.on_load = None;
        }
        let (values, input) = match &names.scale {
            Some(scale) if values.is_e5m2 => {
                let scale = reader.open(scale, Role::Scales)?;
                (
                    Values::Plain(scaled_e5m2(&reader, &names, (&values, &scale), shape)?),
                    Input::Unrounded,
                )
            }
            Some(scale) => {
                let tensors = (values, reader.open(scale, Role::Scales)?);
                let (weight, input) = Quantized::resolve(&reader, &name, &names, tensors, shape)?;
                (Values::Quantized(weight.into()), input)
            }
            None if values.dtype == DType::F8E4M3 && reader.quant.is_cast() => {
                (Values::Quantized(Quantized::from_cast(values, shape)?.into()), Input::Unrounded)
            }
            None if matches!(values.dtype, DType::F8E4M3 | DType::U8) => bail!(
                "{}: the weight is quantized ({:?}) and has no scale; expected `weight_scale` or `weight_scale_inv`",
                values.name,
                values.dtype
            ),
            None => {
                values.require_float()?;
                shape.require_fit(&values)?;
                (Values::Plain(values), Input::Unrounded)
            }
        };
        let input_scale = match (input, &names.input_scale) {
            (Input::Calibrated(_), Some(scale)) => {
                Some(TensorScales::read(&reader.open(scale, Role::Scales)?, shape)?)
            }
            _ => None,
        };
        let bias = names.bias.map(|bias| reader.open(&bias, Role::Values)).transpose()?;
        if let Some(bias) = &bias {
            bias.require_dims(&Vec::from_iter(shape.matrices.into_iter().chain([shape.rows])))?;
            bias.require_float()?;
        }
        Ok(StoredLayer { reader, name, shape, values, input, input_scale, bias })
    }
}

enum Values<'a> {
    Plain(Stored<'a>),
    Quantized(Box<Quantized<'a>>),
}

pub(crate) struct StoredLayer<'a> {
    reader: Reader<'a>,
    pub(crate) name: String,
    pub(crate) shape: WeightShape,
    values: Values<'a>,
    input: Input,
    input_scale: Option<TensorScales>,
    bias: Option<Stored<'a>>,
}

impl<'a> StoredLayer<'a> {
    /// Checks the tensors of the layer with the full name `name`.
    pub(crate) fn open(reader: &Reader<'a>, name: &str, shape: WeightShape) -> Result<Self> {
        FoundLayer::find(reader, name, shape)?.resolve(reader, shape)
    }

    /// [`Self::open`] for a linear layer, which also accounts for the other tensors under `name`.
    pub(crate) fn open_linear(reader: &Reader<'a>, name: &str, shape: WeightShape) -> Result<Self> {
        let layer = Self::open(reader, name, shape)?;
        reader.audit(name, Loaded::Linear)?;
        Ok(layer)
    }

    /// What the weight is read as; `None` if that is unquantized.
    pub(crate) fn format(&self) -> Option<Format> {
        match &self.values {
            Values::Plain(_) => self.reader.quant.on_load.map(|recipe| recipe.format),
            Values::Quantized(weight) => Some(weight.format),
        }
    }

    /// Compares with what a config says, if it says anything.
    pub(crate) fn require_bias(&self, expected: Option<bool>) -> Result<()> {
        match (&self.bias, expected) {
            (Some(bias), Some(false)) => {
                bail!("{} is stored; expected no bias, as the config has none", bias.name)
            }
            (None, Some(true)) => {
                bail!("{}.bias is missing; expected it, as the config has biases", self.name)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn read_whole(&self) -> Result<Weight> {
        self.read_outputs(0..self.shape.rows, Shard::WHOLE)
    }

    /// A share of the rows of `part`.
    pub(crate) fn read_outputs(&self, part: Range<usize>, shard: Shard) -> Result<Weight> {
        let rows =
            shard.equal_part(part.len(), 1, "outputs").map_err(|error| about(&self.name, error))?;
        self.read(&Slice { matrix: 0, part, rows, cols: 0..self.shape.cols })
    }

    /// A share of the columns.
    pub(crate) fn read_inputs(&self, shard: Shard) -> Result<Weight> {
        // FP8 blocks can be divided and FP4 blocks cannot.
        let fp4 = self.format().filter(|format| format.element() == Element::E2M1);
        let unit = fp4.map_or(1, |format| format.block().1);
        let cols = shard.equal_part(self.shape.cols, unit, "inputs");
        let (rows, cols) = (0..self.shape.rows, cols.map_err(|error| about(&self.name, error))?);
        self.read(&Slice { matrix: 0, part: rows.clone(), rows, cols })
    }

    pub(crate) fn read(&self, slice: &Slice) -> Result<Weight> {
        let name = match self.shape.matrices {
            Some(_) => format!("{}[{}]", self.name, slice.matrix),
            None => self.name.clone(),
        };
        let rows = slice.part.start + slice.rows.start..slice.part.start + slice.rows.end;
        let plain = |stored, rows, cols| {
            let size = (self.shape.rows, self.shape.cols);
            without_f64(self.shape.read(stored, slice.matrix, size, rows, cols)?)
        };
        let (values, input): (Operand, _) = match (&self.values, self.reader.quant.on_load) {
            (Values::Quantized(weight), _) => (
                weight.read(slice.matrix, &rows, &slice.cols)?.into(),
                self.input_scheme(&name, slice)?,
            ),
            (Values::Plain(stored), None) => {
                let values = plain(stored, rows.clone(), slice.cols.clone())?;
                (narrowed(values, self.reader.dtype)?.into(), InputScheme::Unrounded)
            }
            // The whole part is quantized before it is cut, so that shards hold the same values.
            (Values::Plain(stored), Some(recipe)) => {
                let part = plain(stored, slice.part.clone(), 0..self.shape.cols)?;
                let part = self
                    .quantize(stored, slice.matrix, &part, recipe)
                    .map_err(|error| about(&name, error))?;
                let shape = WeightShape::matrix(slice.part.len(), self.shape.cols);
                let share = Quantized::from_tensor(&stored.name, &part, shape)?.read(
                    0,
                    &slice.rows,
                    &slice.cols,
                )?;
                (share.into(), InputScheme::QuantizedOnLoad)
            }
        };
        let bias = self.bias.as_ref().map(|bias| {
            let (column, size) =
                (WeightShape { is_transposed: false, ..self.shape }, (self.shape.rows, 1));
            let bias = column
                .read(bias, slice.matrix, size, rows.clone(), 0..1)?
                .squeeze(1)?
                .to_dtype(DType::F32)?;
            // Of the partial sums over shares of the columns, only the first holds the bias.
            if slice.cols.start == 0 { Ok(bias) } else { bias.zeros_like() }
        });
        let target = self.target(slice)?.map(Into::into);
        Ok(Weight { values, bias: bias.transpose()?, name: name.into(), input, target })
    }

    fn input_scheme(&self, name: &str, slice: &Slice) -> Result<InputScheme> {
        let recipe = match self.input {
            Input::Unrounded => return Ok(InputScheme::Unrounded),
            Input::Dynamic(recipe) => return Ok(InputScheme::Dynamic(recipe)),
            Input::Calibrated(recipe) => recipe,
        };
        let scale =
            self.input_scale.as_ref().map(|scale| scale.get(self.shape, slice.matrix, &slice.part));
        let scheme = scale.transpose()?.and_then(|scale| InputScheme::calibrated(recipe, scale));
        Ok(scheme.unwrap_or_else(|| {
            self.reader
                .quant
                .warn(format_args!("{name} has no usable input scale; its input is not rounded"));
            InputScheme::Unrounded
        }))
    }
}

fn without_f64(values: Tensor) -> Result<Tensor> {
    if values.dtype() == DType::F64 { values.to_dtype(DType::F32) } else { Ok(values) }
}

/// An F32 weight in the model's dtype, or in 16 bits where that loses nothing.
fn narrowed(values: Tensor, model_dtype: DType) -> Result<Tensor> {
    if values.dtype() != DType::F32 {
        return Ok(values);
    }
    let exact = values.flatten_all()?.to_vec1::<f32>()?;
    if exact.iter().all(|value| value.to_bits() & 0xffff == 0) {
        values.to_dtype(DType::BF16)
    } else if exact.iter().all(|&value| half::f16::from_f32(value).to_f32() == value) {
        values.to_dtype(DType::F16)
    } else if matches!(model_dtype, DType::BF16 | DType::F16) {
        values.to_dtype(model_dtype)
    } else {
        Ok(values)
    }
}
