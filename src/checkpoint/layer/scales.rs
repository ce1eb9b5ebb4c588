//! The scales of a stored weight: their shapes, their dtypes, and the part that a cut needs.

use super::names::divides;
use super::shape::WeightShape;
use crate::checkpoint::tensors::Stored;
use crate::checkpoint::tensors::submatrix::Submatrix;
use crate::format::element::{E4M3_NAN, E8M0_NAN, decode_e4m3, decode_e8m0, encode_e4m3};
use crate::format::{Format, ScaleType};
use crate::ops::with_bytes;
use candle_core::{DType, Device, Result, Tensor, bail};
use std::ops::Range;

/// A scale for the whole tensor, for each matrix of a stack, or for each half of each matrix.
pub(crate) struct TensorScales {
    name: String,
    values: Vec<f32>,
    per_matrix: usize,
}

impl TensorScales {
    /// How many numbers each matrix has, where 0 is one for the whole stack.
    fn per_matrix(stored: &Stored<'_>, shape: WeightShape) -> Option<usize> {
        match (&stored.dims[..], shape.matrices) {
            _ if stored.elem_count() == 1 => Some(0),
            ([first, rest @ ..], Some(matrices)) if *first == matrices => match rest {
                [2] => Some(2),
                _ => (stored.elem_count() == matrices).then_some(1),
            },
            _ => None,
        }
    }

    /// The numbers as multipliers.
    pub(crate) fn read(stored: &Stored<'_>, shape: WeightShape) -> Result<Self> {
        let Some(per_matrix) = Self::per_matrix(stored, shape) else {
            bail!(
                "{}: the shape is {:?}; expected one number for each matrix",
                stored.name,
                stored.dims
            )
        };
        let mut values = multipliers(stored, &stored.whole()?)?;
        if divides(&stored.name) {
            values.iter_mut().for_each(|value| *value = value.recip());
        }
        Ok(Self { name: stored.name.clone(), values, per_matrix })
    }

    /// The number for `rows` of a matrix.
    pub(crate) fn get(
        &self,
        shape: WeightShape,
        matrix: usize,
        rows: &Range<usize>,
    ) -> Result<f32> {
        let half = match self.per_matrix {
            2 if rows.start >= shape.rows / 2 => 1,
            2 if rows.end > shape.rows / 2 => {
                bail!(
                    "{}: each matrix has two scales; expected one, as it has no halves",
                    self.name
                )
            }
            _ => 0,
        };
        Ok(self.values[matrix * self.per_matrix + half])
    }

    /// The same as a tensor, if it can scale a weight.
    pub(crate) fn weight_scale(
        &self,
        shape: WeightShape,
        matrix: usize,
        rows: &Range<usize>,
    ) -> Result<Tensor> {
        let value = self.get(shape, matrix, rows)?;
        // A stored divisor of 0 or infinity comes out as a multiplier of infinity or 0.
        if divides(&self.name) && !(value.is_finite() && value > 0.) {
            bail!(
                "{}: the scale is {:e}; expected a finite, positive number",
                self.name,
                value.recip()
            )
        }
        require_usable(&self.name, &[value])?;
        Tensor::new(value, &Device::Cpu)
    }
}

/// The shape of the scales in `format`, for messages.
pub(crate) fn expected_dims(format: Format, shape: WeightShape) -> Vec<usize> {
    match format {
        Format::Fp8Tensor => shape.matrices.into_iter().collect(),
        _ => shape.stored_dims(format.scale_grid(shape.rows, shape.cols)),
    }
}

pub(crate) fn fits(format: Format, scales: &Stored<'_>, shape: WeightShape) -> bool {
    if format == Format::Fp8Tensor {
        return TensorScales::per_matrix(scales, shape).is_some();
    }
    let expected = expected_dims(format, shape);
    let (stack, grid) = expected.split_at(expected.len() - 2);
    match (scales.dims.strip_prefix(stack), format) {
        (Some(&[rows] | &[rows, 1]), Format::Fp8Channel) => rows == shape.rows,
        // AutoRound puts the groups of all rows in one run.
        (Some(&[count] | &[count, 1]), Format::Fp8Block { rows: 1, .. })
            if !shape.is_transposed =>
        {
            count == grid[0] * grid[1]
        }
        // The second spelling is ModelOpt's.
        (Some(&[rows, cols] | &[rows, 1, cols, 1]), _) => [rows, cols] == grid,
        _ => false,
    }
}

/// The scales of a rectangle of one matrix, and the format that they give it.
///
/// A cut through FP8 blocks makes smaller blocks, which repeat the scale of the block they lie in.
pub(crate) fn slice_grid(
    format: Format,
    scales: &Stored<'_>,
    shape: WeightShape,
    matrix: usize,
    (rows, cols): (&Range<usize>, &Range<usize>),
) -> Result<(Format, Tensor)> {
    let block = format.block();
    if shape.is_interleaved && block.0 > 1 {
        if !block.0.is_multiple_of(2) {
            bail!(
                "{}: interleaved rows in blocks of {}; expected an even number",
                scales.name,
                block.0
            )
        }
        // Each block holds rows of both halves, so both have the whole grid, with lower blocks.
        let half = WeightShape { rows: shape.rows / 2, is_interleaved: false, ..shape };
        let (format, start) =
            (Format::Fp8Block { rows: block.0 / 2, cols: block.1 }, rows.start % half.rows);
        return slice_grid(format, scales, half, matrix, (&(start..start + rows.len()), cols));
    }
    let covering =
        |range: &Range<usize>, block: usize| range.start / block..range.end.div_ceil(block);
    let (grid_rows, grid_cols) = (covering(rows, block.0), covering(cols, block.1));
    let grid_size = format.scale_grid(shape.rows, shape.cols);
    let grid = shape.read(scales, matrix, grid_size, grid_rows.clone(), grid_cols.clone())?;

    let finer = (finer_block(block.0, rows, shape.rows), finer_block(block.1, cols, shape.cols));
    let format = match format {
        Format::Mxfp8 if finer == block && grid.dtype() == DType::U8 => format,
        Format::Fp8Block { .. } | Format::Mxfp8 => {
            Format::Fp8Block { rows: finer.0, cols: finer.1 }
        }
        _ => format,
    };
    if format.scale_type() != ScaleType::F32 {
        return Ok((format, scale_codes(scales, grid, format.scale_type())?));
    }
    let values = multipliers(scales, &grid)?;
    require_usable(&scales.name, &values)?;
    let (fine_rows, fine_cols) = format.block();
    let mut fine = Vec::new();
    for row in rows.clone().step_by(fine_rows) {
        let coarse = &values[(row / block.0 - grid_rows.start) * grid_cols.len()..];
        fine.extend(
            cols.clone().step_by(fine_cols).map(|col| coarse[col / block.1 - grid_cols.start]),
        );
    }
    Ok((format, Tensor::from_vec(fine, format.scale_grid(rows.len(), cols.len()), &Device::Cpu)?))
}

/// NVFP4 scales for 32 columns each, repeated so that there is one for 16.
pub(crate) fn split_double_blocks<'a>(
    scales: &Stored<'_>,
    shape: WeightShape,
) -> Result<Stored<'a>> {
    let stored = scales.whole()?.reshape(expected_dims(Format::Mxfp4, shape))?;
    let (_, blocks) = Format::Nvfp4.scale_grid(shape.rows, shape.cols);
    let sources = Tensor::from_iter((0..blocks as u32).map(|block| block / 2), &Device::Cpu)?;
    let axis = stored.rank() - 1 - usize::from(shape.is_transposed);
    Stored::loaded(&scales.name, stored.index_select(&sources, axis)?)
}

/// The largest block that divides `block` and tiles `range`. Equal shares of an axis get the same.
fn finer_block(block: usize, range: &Range<usize>, total: usize) -> usize {
    fn gcd(a: usize, b: usize) -> usize {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    if range.len() == total { block } else { gcd(gcd(block, range.start), range.len()) }
}

pub(crate) fn exponents_as_numbers(bytes: &Tensor) -> Result<Vec<f32>> {
    with_bytes(bytes, |bytes| bytes.iter().copied().map(decode_e8m0).collect())
}

/// Bytes are E8M0 exponents, never numbers.
fn multipliers(scales: &Stored<'_>, part: &Tensor) -> Result<Vec<f32>> {
    if part.dtype() == DType::U8 {
        return exponents_as_numbers(part);
    }
    scales.require_float()?;
    part.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

fn require_usable(name: &str, scales: &[f32]) -> Result<()> {
    match scales.iter().find(|scale| !(scale.is_finite() && **scale >= 0.)) {
        Some(scale) => bail!("{name}: a scale is {scale}; expected finite numbers of 0 or more"),
        None => Ok(()),
    }
}

/// 8-bit scales, which may be stored as the numbers that they stand for.
fn scale_codes(scales: &Stored<'_>, grid: Tensor, kind: ScaleType) -> Result<Tensor> {
    let is_e4m3 = kind == ScaleType::E4M3;
    let encode =
        |value: f32| if is_e4m3 { encode_e4m3(value) } else { (value.to_bits() >> 23) as u8 };
    let (decode, nan): (fn(u8) -> f32, _) =
        if is_e4m3 { (decode_e4m3, E4M3_NAN) } else { (decode_e8m0, E8M0_NAN) };
    if grid.dtype() == kind.dtype() {
        // Codes from NaN's upward are NaN or negative.
        let worst = with_bytes(&grid, |bytes| bytes.iter().copied().fold(0, u8::max))?;
        if worst >= nan {
            let decoded =
                with_bytes(&grid, |bytes| bytes.iter().copied().map(decode).collect::<Vec<_>>())?;
            require_usable(&scales.name, &decoded)?;
        }
        return Ok(grid);
    }
    if !scales.is_float() {
        bail!("{}: the dtype is {:?}; expected {kind:?} scales", scales.name, scales.dtype)
    }
    let values = multipliers(scales, &grid)?;
    require_usable(&scales.name, &values)?;
    if let Some(value) = values.iter().find(|&&value| decode(encode(value)) != value) {
        bail!("{}: a scale is {value}; expected an {kind:?} number", scales.name)
    }
    let codes: Vec<u8> = values.into_iter().map(encode).collect();
    Tensor::from_raw_buffer(&codes, kind.dtype(), grid.dims(), &Device::Cpu)
}

/// Tells a file of reciprocals from one of scales, by the first few. Exponent bytes are never such.
pub(crate) fn refuse_reciprocals(scales: &Stored<'_>) -> Result<()> {
    // A scale of 32 stands for weights of 14,336, and its reciprocal for weights of 14.
    const LARGEST: f32 = 32.;
    if !scales.is_float() {
        return Ok(());
    }
    let count = scales.elem_count();
    let first = scales.read(Submatrix::new(0, (1, count), 0..1, 0..count.min(16)))?;
    let smallest = multipliers(scales, &first)?.into_iter().fold(f32::INFINITY, f32::min);
    if smallest > LARGEST && smallest.is_finite() {
        bail!(
            "{}: the scales are {smallest} and more, so they look like reciprocals; expected \
             numbers that multiply the codes. Invert them in the file or, if the weights are that \
             large, set `QuantConfig::with_large_scales(true)`",
            scales.name
        )
    }
    Ok(())
}
