//! The convolution, the recurrences and the gated norm as their papers write them.

use super::layer::{Rule, Spec, Weights};
use candle_fp8::ops::ScanHeads;

pub const EPS: f64 = 1e-5;

fn sigmoid(x: f64) -> f64 {
    1. / (1. + (-x).exp())
}

fn squares(x: &[f64]) -> f64 {
    x.iter().map(|value| value * value).sum()
}

/// `weight` repeats along the row.
pub fn gated_norm(
    x: &[f64],
    gate: &[f64],
    weight: &[f64],
    width: usize,
    gates_first: bool,
) -> Vec<f64> {
    let gated: Vec<_> = x.iter().zip(gate).map(|(x, &z)| x * z * sigmoid(z)).collect();
    let groups = if gates_first { &gated[..] } else { x }.chunks(width);
    let roots: Vec<_> = groups.map(|group| (squares(group) / width as f64 + EPS).sqrt()).collect();
    (0..x.len()).map(|at| gated[at] * weight[at % weight.len()] / roots[at / width]).collect()
}

/// One sequence.
#[derive(Clone)]
pub struct Twin<'a> {
    spec: Spec,
    weights: &'a Weights,
    ids: Vec<u32>,
    /// `[value_heads, key_width, value_width]`
    state: Vec<f64>,
}

impl<'a> Twin<'a> {
    pub fn new(spec: Spec, weights: &'a Weights) -> Self {
        Self {
            spec,
            weights,
            ids: Vec::new(),
            state: vec![0.; spec.values() * spec.heads.key_width],
        }
    }

    fn row(&self, id: u32) -> &'a [f64] {
        &self.weights.table[id as usize * self.spec.width()..][..self.spec.width()]
    }

    pub fn step(&mut self, id: u32) -> Vec<f64> {
        self.ids.push(id);
        let (spec, weights) = (self.spec, self.weights);
        let (x, rest) = self.row(id).split_at(spec.channels());
        let (gate, steps) = rest.split_at(spec.values());
        let x = if spec.taps == 0 { x.to_vec() } else { self.convolved() };
        if spec.rule == Rule::ConvAlone {
            return x;
        }
        let out: Vec<_> =
            (0..spec.heads.value_heads).flat_map(|head| self.head(head, &x, steps)).collect();
        match spec.norm_width() {
            Some(width) => gated_norm(&out, gate, &weights.norm, width, spec.rule == Rule::Mamba2),
            None => out,
        }
    }

    fn convolved(&self) -> Vec<f64> {
        let (taps, mut sums) = (self.spec.taps, self.weights.conv_bias.clone());
        for (&id, tap) in self.ids.iter().rev().zip((0..taps).rev()) {
            for ((sum, x), weights) in
                sums.iter_mut().zip(self.row(id)).zip(self.weights.conv.chunks(taps))
            {
                *sum += x * weights[tap];
            }
        }
        sums.into_iter().map(|sum| sum * sigmoid(sum)).collect()
    }

    fn head(&mut self, head: usize, x: &[f64], steps: &[f64]) -> Vec<f64> {
        let ScanHeads { key_heads, value_heads, key_width, value_width } = self.spec.heads;
        let (keys, values, weights) = (key_heads * key_width, self.spec.values(), self.weights);
        let key_part =
            |first: usize| &x[first + head / (value_heads / key_heads) * key_width..][..key_width];
        let value_part = |first: usize| &x[first + head * value_width..][..value_width];
        let [least, most] = self.spec.step_limits;
        let step = (steps[head] + weights.dt_bias[head]).exp().ln_1p().clamp(least, most);
        let state = &mut self.state[head * key_width * value_width..][..key_width * value_width];
        let decay = (-weights.a_log[head].exp() * step).exp();
        state.iter_mut().for_each(|value| *value *= decay);
        let times = |state: &[f64], x: &[f64]| {
            let mut sums = vec![0.; value_width];
            for (row, x) in state.chunks(value_width).zip(x) {
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += x * value);
            }
            sums
        };
        let scaled = |x: &[f64], factor: f64| x.iter().map(|x| x * factor).collect::<Vec<_>>();
        let (q, k, update, skipped) = if self.spec.rule == Rule::Delta {
            let unit = |x: &[f64]| scaled(x, (squares(x) + 1e-6).sqrt().recip());
            let (q, k) =
                (scaled(&unit(key_part(0)), (key_width as f64).powf(-0.5)), unit(key_part(keys)));
            let missing = value_part(2 * keys).iter().zip(times(state, &k)).map(|(v, old)| v - old);
            let update = scaled(&missing.collect::<Vec<_>>(), sigmoid(steps[value_heads + head]));
            (q, k, update, vec![0.; value_width])
        } else {
            let (c, b, x) = (key_part(values + keys), key_part(values), value_part(0));
            (c.to_vec(), b.to_vec(), scaled(x, step), scaled(x, weights.d[head]))
        };
        for (row, k) in state.chunks_mut(value_width).zip(k) {
            row.iter_mut().zip(&update).for_each(|(value, update)| *value += k * update);
        }
        times(state, &q).iter().zip(skipped).map(|(read, skipped)| read + skipped).collect()
    }
}
