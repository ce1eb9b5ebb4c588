//! Linear layers and experts, over a portable product that decodes a row of weights at a time.

use super::matrices::{Matrices, Scaled, Values, dequantize};
use super::quantize::{Scaler, amax};
use super::{Routes, threads};
use crate::format::{Format, Gate, InputRounding};
use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::DType;

#[derive(Debug)]
struct Part {
    dims: [usize; 2],
    dtype: DType,
    bytes: usize,
    elements: Vec<u32>,
    scales: Option<(Format, Vec<u8>, Vec<f32>)>,
}

impl Part {
    fn new(weight: &Matrices) -> Self {
        let (dtype, bytes, scales): (_, &[u8], _) = match weight.values {
            Values::F32(values) => (DType::F32, cast_slice(values), None),
            Values::F16(values) => (DType::F16, cast_slice(values), None),
            Values::Bf16(values) => (DType::BF16, cast_slice(values), None),
            Values::Scaled(s) => {
                (DType::U8, s.codes, Some((s.format, s.scales.into(), s.global.into())))
            }
        };
        let (dims, mut elements) =
            ([weight.rows, weight.cols], vec![0u32; bytes.len().div_ceil(4)]);
        cast_slice_mut(&mut elements)[..bytes.len()].copy_from_slice(bytes);
        Self { dims, dtype, bytes: bytes.len(), elements, scales }
    }

    fn matrices(&self) -> Matrices<'_> {
        let values = match (&self.scales, self.dtype) {
            (Some((format, scales, global)), _) => Values::Scaled(Scaled {
                format: *format,
                codes: cast_slice(&self.elements),
                scales,
                global,
            }),
            (_, DType::F16) => Values::F16(cast_slice(&self.elements)),
            (_, DType::BF16) => Values::Bf16(cast_slice(&self.elements)),
            _ => Values::F32(cast_slice(&self.elements)),
        };
        Matrices::new(&self.dims, values)
    }

    fn bytes(&self) -> usize {
        self.bytes + self.scales.as_ref().map_or(0, |(_, scales, _)| scales.len())
    }
}

/// `x` times the given rows of weights, transposed.
fn product(x: &[f32], rows: &[(Matrices, usize)]) -> Vec<f32> {
    let cols = rows[0].0.cols;
    let tokens = x.len() / cols;
    let mut columns = vec![0.; rows.len() * tokens];
    let tasks = columns.chunks_mut(tokens.max(1)).zip(rows);
    threads::for_each(tasks, x.len() * rows.len() / 16, |(column, (weight, row))| {
        let mut weights = vec![0.; cols];
        weight.read_row(*row, &mut weights);
        for (out, x) in column.iter_mut().zip(x.chunks(cols)) {
            let mut sums = [0.; 32];
            for (x, weights) in x.chunks(32).zip(weights.chunks(32)) {
                sums.iter_mut().zip(x.iter().zip(weights)).for_each(|(sum, (x, w))| *sum += x * w);
            }
            *out = sums.iter().sum();
        }
    });
    (0..columns.len()).map(|i| columns[i % rows.len() * tokens + i / rows.len()]).collect()
}

fn project(x: &[f32], parts: &[Part]) -> Vec<f32> {
    let rows = parts.iter().flat_map(|part| (0..part.dims[0]).map(|row| (part.matrices(), row)));
    product(x, &rows.collect::<Vec<_>>())
}

fn round(x: &mut [f32], cols: usize, rounding: &InputRounding, group: usize) {
    let scaler = match rounding {
        InputRounding::Never | InputRounding::Within(_) => None,
        InputRounding::Dynamic(recipe) => Some(Scaler::dynamic(*recipe, || amax(x))),
        InputRounding::Calibrated(recipe, scales) => {
            scales[group].map(|s| Scaler::given(*recipe, s))
        }
    };
    scaler.inspect(|scaler| x.chunks_mut(cols).for_each(|row| scaler.round(row)));
}

fn gather(x: &Matrices, rows: impl ExactSizeIterator<Item = usize>) -> Vec<f32> {
    let mut values = vec![0.; rows.len() * x.cols];
    rows.zip(values.chunks_mut(x.cols)).for_each(|(row, out)| x.read_row(row, out));
    values
}

#[derive(Debug)]
pub(crate) struct Linear {
    parts: Vec<Part>,
    bias: Option<Vec<f32>>,
    input: InputRounding,
}

impl Linear {
    pub(crate) fn new(parts: &[Matrices], bias: Option<Vec<f32>>, input: InputRounding) -> Self {
        Self { parts: parts.iter().map(Part::new).collect(), bias, input }
    }

    pub(crate) fn forward(&self, x: &Matrices) -> Vec<f32> {
        let mut values = dequantize(x);
        round(&mut values, x.cols, &self.input, 0);
        let mut out = project(&values, &self.parts);
        out.iter_mut().zip(self.bias.iter().flatten().cycle()).for_each(|(out, bias)| *out += bias);
        out
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.parts.iter().map(Part::bytes).sum()
    }
}

pub(crate) fn masked_matmul(
    x: &Matrices,
    weights: &Matrices,
    counts: &[usize],
    alpha: Option<&[f32]>,
) -> Vec<f32> {
    let mut out = vec![0.; x.total_rows() * weights.rows];
    for (expert, out) in out.chunks_mut(x.rows * weights.rows).enumerate() {
        let rows: Vec<_> =
            (0..weights.rows).map(|row| (*weights, expert * weights.rows + row)).collect();
        let sums = product(&gather(x, expert * x.rows..expert * x.rows + counts[expert]), &rows);
        out.iter_mut()
            .zip(sums)
            .for_each(|(out, sum)| *out = sum * alpha.map_or(1., |a| a[expert]));
    }
    out
}

#[derive(Debug)]
pub(crate) struct Experts {
    gate_ups: Vec<Part>,
    downs: Vec<Part>,
    gate: Gate,
    gate_up_input: InputRounding,
    down_input: InputRounding,
}

impl Experts {
    /// `gate_ups` has the gate and the up weight of each expert in turn.
    pub(crate) fn new(
        gate_ups: &[Matrices],
        downs: &[Matrices],
        gate: Gate,
        gate_up_input: InputRounding,
        down_input: InputRounding,
    ) -> Self {
        let pack = |weights: &[Matrices]| weights.iter().map(Part::new).collect();
        Self { gate_ups: pack(gate_ups), downs: pack(downs), gate, gate_up_input, down_input }
    }

    fn run(
        &self,
        expert: usize,
        x: &Matrices,
        rows: impl ExactSizeIterator<Item = usize>,
    ) -> Vec<f32> {
        let mut values = gather(x, rows);
        if !matches!(x.values, Values::Scaled(_)) {
            round(&mut values, x.cols, &self.gate_up_input, expert);
        }
        let [gates, ups] = [0, 1].map(|i| project(&values, &self.gate_ups[2 * expert + i..][..1]));
        let mut hidden: Vec<_> =
            gates.iter().zip(ups).map(|(g, up)| self.gate.apply(*g) * up).collect();
        round(&mut hidden, self.downs[0].dims[1], &self.down_input, expert);
        project(&hidden, &self.downs[expert..][..1])
    }

    pub(crate) fn forward(&self, x: &Matrices, routes: &Routes, first: usize) -> Vec<f32> {
        let mut out = vec![0.; x.total_rows() * x.cols];
        for expert in 0..self.downs.len() {
            let slots: Vec<_> = (0..routes.ids.len())
                .filter(|&s| routes.ids[s] as usize == first + expert)
                .collect();
            let rows = self.run(expert, x, slots.iter().map(|slot| slot / routes.top_k));
            for (slot, row) in slots.into_iter().zip(rows.chunks(x.cols)) {
                let out = &mut out[slot / routes.top_k * x.cols..];
                out.iter_mut().zip(row).for_each(|(out, y)| *out += routes.weights[slot] * y);
            }
        }
        out
    }

    pub(crate) fn forward_masked(&self, x: &Matrices, counts: &[usize]) -> Vec<f32> {
        let mut out = vec![0.; x.total_rows() * x.cols];
        for (expert, out) in out.chunks_mut(x.rows * x.cols).enumerate() {
            let rows = self.run(expert, x, expert * x.rows..expert * x.rows + counts[expert]);
            out[..rows.len()].copy_from_slice(&rows);
        }
        out
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.gate_ups.iter().chain(&self.downs).map(Part::bytes).sum()
    }
}
