//! The ops against the F64 reference.

mod codes;
mod conformance;
mod convert;
mod masked;
mod matmul;
mod properties;
mod quantize;
mod refusals;
mod routing;
mod sample;
mod search;
mod shortcuts;

use crate::reference;
use crate::support::{bytes, randn, relative_error, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Format, Operand, ScaledTensor, ops};
use std::fmt::Debug;

const GROUP_128: Format = Format::Fp8Block { rows: 1, cols: 128 };

/// Random values on the CPU whose size changes from block to block, so that a scale taken from the
/// wrong block shows.
fn uneven(dims: &[usize], dtype: DType, seed: u64) -> Result<Tensor> {
    let cols = dims[dims.len() - 1];
    let mut values = randn(dims, seed)?.flatten_all()?.to_vec1::<f32>()?;
    for (row, values) in values.chunks_mut(cols.max(1)).enumerate() {
        for (block, values) in values.chunks_mut(16).enumerate() {
            let size = 1 + row % 3 + row / 64 % 5 + block % 2 + block / 8 % 3 * 2;
            values.iter_mut().for_each(|value| *value *= size as f32 / 8.);
        }
    }
    Ok(Tensor::from_vec(values, dims, &Device::Cpu)?.to_dtype(dtype)?)
}

/// [`uneven`] values, quantized on the CPU, so that a product's test depends on no other kernel.
fn quantized(dims: &[usize], format: Format, seed: u64, device: &Device) -> Result<ScaledTensor> {
    Ok(ops::quantize(&uneven(dims, DType::F32, seed)?, format)?.to_device(device)?)
}

/// The type of an activation.
#[derive(Clone, Copy, Debug)]
enum Input {
    Plain(DType),
    Scaled(Format),
}

impl Input {
    fn random(self, dims: &[usize], seed: u64, device: &Device) -> Result<Operand> {
        Ok(match self {
            Self::Plain(dtype) => uneven(dims, dtype, seed)?.to_device(device)?.into(),
            Self::Scaled(format) => quantized(dims, format, seed, device)?.into(),
        })
    }
}

/// `cols`, made even if a format packs two columns in a byte.
fn width_for(cols: usize, input: Input, weight: Format) -> usize {
    let packs =
        reference::is_fp4(weight) || matches!(input, Input::Scaled(x) if reference::is_fp4(x));
    cols.next_multiple_of(if packs { 2 } else { 1 })
}

/// The contract of `docs/numerics.md`: the relative L2 error of a product.
fn product_bound(device: &Device, x: &Operand, out: DType) -> f64 {
    let sums: f64 = match (device.is_cpu(), x) {
        (true, _) => 1e-5,
        (false, Operand::Plain(_)) => 5e-5,
        (false, _) => 2e-3,
    };
    sums.max(match out {
        DType::BF16 => 5e-3,
        DType::F16 => 1e-3,
        _ => 0.,
    })
}

/// Names the worst entry of a `[.., cols]` result that is too far off.
fn ensure_near(found: &[f64], expected: &[f64], cols: usize, bound: f64) -> Result<()> {
    ensure!(found.len() == expected.len(), "{} values, not {}", found.len(), expected.len());
    let error = relative_error(found, expected);
    let distance = |&index: &usize| (found[index] - expected[index]).abs();
    let worst = (0..found.len()).max_by(|a, b| distance(a).total_cmp(&distance(b)));
    let Some(worst) = worst else { return Ok(()) };
    ensure!(
        error < bound,
        "error {error:.2e} over {bound:.0e}; [{}, {}] is {:e}, not {:e}",
        worst / cols,
        worst % cols,
        found[worst],
        expected[worst]
    );
    Ok(())
}

/// Element by element, with NaN equal to NaN.
fn ensure_same<T: PartialOrd + Debug>(what: &str, found: &[T], expected: &[T]) -> Result<()> {
    ensure!(found.len() == expected.len(), "{} {what}, not {}", found.len(), expected.len());
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    let differs =
        |&i: &usize| found[i] != expected[i] && !(is_nan(&found[i]) && is_nan(&expected[i]));
    let wrong: Vec<_> = (0..found.len()).filter(differs).collect();
    let Some(&first) = wrong.first() else { return Ok(()) };
    let (count, found, expected) = (wrong.len(), &found[first], &expected[first]);
    anyhow::bail!("{count} {what} differ; the first, at {first}, is {found:?}, not {expected:?}")
}

/// Equal elements, whatever the shapes and devices.
fn ensure_same_elements(what: &str, found: &Tensor, expected: &Tensor) -> Result<()> {
    ensure!(found.dtype() == expected.dtype(), "{what} are {:?}", found.dtype());
    match found.dtype() {
        DType::U8 | DType::F8E4M3 => ensure_same(what, &bytes(found)?, &bytes(expected)?),
        _ => ensure_same(what, &values(found)?, &values(expected)?),
    }
}

fn ensure_same_parts(found: &ScaledTensor, expected: &ScaledTensor) -> Result<()> {
    ensure!(found.dims() == expected.dims(), "shape {:?}, not {:?}", found.dims(), expected.dims());
    if let Some((found, expected)) = found.global_scale().zip(expected.global_scale()) {
        ensure_same_elements("global scales", found, expected)?;
    }
    ensure_same_elements("scales", found.scales(), expected.scales())?;
    ensure_same_elements("codes", found.codes(), expected.codes())
}

/// `values` rounded to F32 and then to `dtype`, as a kernel's result is.
fn rounded(values: &[f64], dtype: DType) -> Result<Vec<f64>> {
    let single: Vec<_> = values.iter().map(|&value| value as f32).collect();
    crate::support::values(&Tensor::new(single, &Device::Cpu)?.to_dtype(dtype)?)
}
