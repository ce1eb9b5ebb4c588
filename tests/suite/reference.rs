//! The slow twin of every fast path, in F64, written from the definitions of the formats.

use crate::support::{bytes, values};
use anyhow::{Result, bail};
use candle_core::DType;
use candle_fp8::{Format, Operand, Routing, ScaledTensor, Scoring};

pub fn e4m3(code: u8) -> f64 {
    if code & 0x7f == 0x7f { f64::NAN } else { minifloat(code, 4, 3) }
}

pub fn e2m1(code: u8) -> f64 {
    minifloat(code & 0xf, 2, 1)
}

pub fn e8m0(code: u8) -> f64 {
    if code == 255 { f64::NAN } else { 2f64.powi(i32::from(code) - 127) }
}

fn minifloat(code: u8, exponent_bits: u32, mantissa_bits: u32) -> f64 {
    let fraction = f64::from(code % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
    let exponent = i32::from((code >> mantissa_bits) % (1 << exponent_bits));
    let bias = (1 << (exponent_bits - 1)) - 1;
    let magnitude = (f64::from(exponent.min(1)) + fraction) * 2f64.powi(exponent.max(1) - bias);
    if code >> (exponent_bits + mantissa_bits) == 1 { -magnitude } else { magnitude }
}

pub fn is_fp4(format: Format) -> bool {
    matches!(format, Format::Nvfp4 | Format::Mxfp4)
}

/// The rows and columns that share a scale; `usize::MAX` is the whole axis.
pub fn block(format: Format) -> (usize, usize) {
    match format {
        Format::Fp8Tensor => (usize::MAX, usize::MAX),
        Format::Fp8Channel => (1, usize::MAX),
        Format::Fp8Block { rows, cols } => (rows, cols),
        Format::Nvfp4 => (1, 16),
        _ => (1, 32),
    }
}

/// A quantized tensor on the host, read an element at a time.
pub struct Decoded {
    format: Format,
    rows: usize,
    cols: usize,
    codes: Vec<u8>,
    pub scales: Vec<f64>,
    pub global: Vec<f64>,
}

impl Decoded {
    pub fn new(x: &ScaledTensor) -> Result<Self> {
        let &[.., rows, cols] = x.dims() else { bail!("not a matrix") };
        let scales = match x.scales().dtype() {
            DType::U8 => bytes(x.scales())?.into_iter().map(e8m0).collect(),
            DType::F8E4M3 => bytes(x.scales())?.into_iter().map(e4m3).collect(),
            _ => values(x.scales())?,
        };
        let global = x.global_scale().map_or(Ok(vec![1.]), values)?;
        Ok(Self { format: x.format(), rows, cols, codes: bytes(x.codes())?, scales, global })
    }

    pub fn code(&self, index: usize) -> u8 {
        if is_fp4(self.format) {
            self.codes[index / 2] >> (index % 2 * 4) & 0xf
        } else {
            self.codes[index]
        }
    }

    pub fn element(&self, code: u8) -> f64 {
        if is_fp4(self.format) { e2m1(code) } else { e4m3(code) }
    }

    /// Where in `scales` the scale of element `index` is.
    pub fn block_of(&self, index: usize) -> usize {
        let (height, width) = block(self.format);
        let (row, col) = (index / self.cols, index % self.cols);
        let band = row / self.rows * self.rows.div_ceil(height) + row % self.rows / height;
        (band * self.cols.div_ceil(width) + col / width) % self.scales.len()
    }

    /// The block's scale times the global one.
    pub fn scale(&self, index: usize) -> f64 {
        let matrix = index / (self.rows * self.cols);
        self.scales[self.block_of(index)] * self.global[matrix % self.global.len()]
    }

    pub fn value(&self, index: usize) -> f64 {
        self.element(self.code(index)) * self.scale(index)
    }

    pub fn row(&self, row: usize) -> Vec<f64> {
        (row * self.cols..(row + 1) * self.cols).map(|index| self.value(index)).collect()
    }

    /// The code nearest to `quotient`, the even one of two, found by search.
    pub fn nearest(&self, quotient: f64) -> u8 {
        let (largest, sign) = if is_fp4(self.format) { (7, 8) } else { (126, 128) };
        let goes_up = |&code: &u8| {
            let midpoint = (self.element(code) + self.element(code + 1)) / 2.;
            quotient.abs() > midpoint || quotient.abs() == midpoint && code % 2 == 1
        };
        let magnitudes: [u8; 126] = std::array::from_fn(|code| code as u8);
        let code = magnitudes[..largest].partition_point(goes_up) as u8;
        if quotient.is_sign_negative() { code | sign } else { code }
    }
}

/// The values of a plain or quantized operand, in row-major order.
pub fn dequantize(x: impl Into<Operand>) -> Result<Vec<f64>> {
    match x.into() {
        Operand::Plain(x) => values(&x),
        Operand::Scaled(x) => {
            let decoded = Decoded::new(&x)?;
            Ok((0..x.dims().iter().product()).map(|index| decoded.value(index)).collect())
        }
        _ => bail!("an unknown kind of operand"),
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `x [M, cols]` times `weight [N, cols]` transposed.
pub fn matmul(x: &[f64], weight: &[f64], cols: usize) -> Vec<f64> {
    x.chunks(cols).flat_map(|x| weight.chunks(cols).map(move |row| dot(x, row))).collect()
}

pub fn silu(x: f64) -> f64 {
    x / (1. + (-x).exp())
}

/// One token's experts and their weights, best first.
pub fn route(logits: &[f64], routing: &Routing, bias: Option<&[f64]>) -> Vec<(usize, f64)> {
    let sum: f64 = logits.iter().map(|logit| logit.exp()).sum();
    let score = |expert: usize| match routing.scoring {
        Scoring::Sigmoid => 1. / (1. + (-logits[expert]).exp()),
        Scoring::SqrtSoftplus => logits[expert].exp().ln_1p().sqrt(),
        _ => logits[expert].exp() / sum,
    };
    let biased = |expert: usize| score(expert) + bias.map_or(0., |bias| bias[expert]);
    let best = |mut among: Vec<usize>, count: usize, key: &dyn Fn(usize) -> f64| {
        among.sort_by(|&a, &b| key(b).total_cmp(&key(a)).then(a.cmp(&b)));
        among.truncate(count);
        among
    };
    let size = logits.len() / routing.groups;
    let members = |group: usize| group * size..(group + 1) * size;
    let summed = if bias.is_some() { 2 } else { 1 };
    let group_score =
        |group| best(members(group).collect(), summed, &biased).into_iter().map(biased).sum();
    let kept = best((0..routing.groups).collect(), routing.kept_groups, &group_score);
    let chosen = best(kept.into_iter().flat_map(members).collect(), routing.top_k, &biased);
    let total = if routing.renormalize { chosen.iter().copied().map(score).sum() } else { 1. };
    let factor = f64::from(routing.scaling_factor) / total;
    chosen.into_iter().map(|expert| (expert, score(expert) * factor)).collect()
}
