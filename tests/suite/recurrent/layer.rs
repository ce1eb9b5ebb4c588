//! A model of one recurrent op, whose inputs are the rows of a table.

use super::twin::EPS;
use crate::support::{randn, values};
use candle_core::{DType, Device, Result, Tensor};
use candle_fp8::ops::{GatedNorm, Scan, ScanHeads, ScanInput, ShortConv};
use candle_fp8::{Capacity, KvCache, Model, State, Step};
use std::sync::Arc;

const VOCABULARY: usize = 251;
/// Its row is NaN.
pub const POISON: u32 = VOCABULARY as u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Delta,
    Mamba2,
    ConvAlone,
}

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub rule: Rule,
    pub heads: ScanHeads,
    /// 0 for no convolution.
    pub taps: usize,
    pub has_norm: bool,
    pub step_limits: [f64; 2],
}

impl Spec {
    /// Key heads and value heads, and their widths.
    pub const fn new(rule: Rule, heads: [usize; 2], widths: [usize; 2]) -> Self {
        let ([key_heads, value_heads], [key_width, value_width]) = (heads, widths);
        let heads = ScanHeads { key_heads, value_heads, key_width, value_width };
        Self { rule, heads, taps: 4, has_norm: true, step_limits: [0., f64::INFINITY] }
    }

    pub fn values(self) -> usize {
        self.heads.value_heads * self.heads.value_width
    }

    pub fn channels(self) -> usize {
        2 * self.heads.key_heads * self.heads.key_width + self.values()
    }

    /// Of a row: the channels, the gate, the steps and the betas. It keeps whole vectors aligned.
    pub fn width(self) -> usize {
        self.channels() + self.values() + (2 * self.heads.value_heads).next_multiple_of(8)
    }

    pub fn norm_width(self) -> Option<usize> {
        let groups =
            if self.rule == Rule::Delta { self.heads.value_heads } else { self.heads.key_heads };
        self.has_norm.then_some(self.values() / groups)
    }
}

/// Every number is exact in BF16 and in F16, so one twin serves all dtypes.
pub struct Weights {
    pub table: Vec<f64>,
    pub conv: Vec<f64>,
    pub conv_bias: Vec<f64>,
    pub a_log: Vec<f64>,
    pub dt_bias: Vec<f64>,
    pub d: Vec<f64>,
    pub norm: Vec<f64>,
}

impl Weights {
    pub fn new(spec: Spec) -> anyhow::Result<Self> {
        let random = |len: usize, seed, scale: f64| -> anyhow::Result<Vec<f64>> {
            let rounded = |value: &f64| (value.clamp(-3.9, 3.9) * 32.).round() / 32. * scale;
            Ok(values(&randn(len, seed)?)?.iter().map(rounded).collect())
        };
        let (heads, mut table) =
            (spec.heads.value_heads, random(VOCABULARY * spec.width(), 1, 1.)?);
        table.resize(table.len() + spec.width(), f64::NAN);
        let norm_len =
            if spec.rule == Rule::Delta { spec.heads.value_width } else { spec.values() };
        Ok(Self {
            table,
            conv: random(spec.channels() * spec.taps, 2, 0.5)?,
            conv_bias: random(spec.channels(), 3, 0.25)?,
            // The heads forget in a million tokens, at once, in fifty and in one.
            a_log: [-14., 9., -4., 0.].into_iter().cycle().take(heads).collect(),
            dt_bias: random(heads, 4, 0.5)?,
            d: random(heads, 5, 1.)?,
            norm: random(norm_len, 6, 1.)?,
        })
    }

    /// A cache with room for `states` states.
    pub fn cache(
        &self,
        spec: Spec,
        states: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<KvCache> {
        let capacity = Capacity::new(1).with_recurrent_states(states);
        KvCache::for_model(Arc::new(Layer::new(spec, self, dtype, device)?), capacity, device)
    }
}

struct Layer {
    spec: Spec,
    table: Tensor,
    conv: Option<ShortConv>,
    scan: Option<Scan>,
}

impl Layer {
    fn new(spec: Spec, weights: &Weights, dtype: DType, device: &Device) -> Result<Self> {
        let tensor =
            |values: &[f64]| Tensor::new(values, &Device::Cpu)?.to_dtype(dtype)?.to_device(device);
        let conv = || {
            let weight = tensor(&weights.conv)?.reshape(((), spec.taps))?;
            ShortConv::new(&weight)?.with_bias(&tensor(&weights.conv_bias)?)
        };
        let conv = (spec.taps > 0).then(conv).transpose()?;
        let (a_log, dt_bias, norm) =
            (tensor(&weights.a_log)?, tensor(&weights.dt_bias)?, tensor(&weights.norm)?);
        let (mut scan, norm) = match spec.rule {
            Rule::Delta => (
                Scan::delta_rule(spec.heads, &a_log, &dt_bias)?,
                GatedNorm::before_gate(&norm, EPS)?,
            ),
            _ => (
                Scan::mamba2(spec.heads, &a_log, &dt_bias, &tensor(&weights.d)?)?,
                GatedNorm::after_gate(&norm, spec.heads.key_heads, EPS)?,
            ),
        };
        scan = scan.with_step_limits(spec.step_limits[0], spec.step_limits[1])?;
        scan = conv.clone().into_iter().try_fold(scan, Scan::with_conv)?;
        scan = if spec.has_norm { scan.with_norm(norm)? } else { scan };
        let table = tensor(&weights.table)?.reshape(((), spec.width()))?;
        Ok(Self { spec, table, conv, scan: (spec.rule != Rule::ConvAlone).then_some(scan) })
    }
}

impl Model for Layer {
    fn states(&self) -> Vec<State> {
        let tensors =
            self.scan.as_ref().map(Scan::state).or(self.conv.as_ref().map(ShortConv::state));
        tensors.into_iter().map(State::recurrent).collect()
    }

    fn vocab_size(&self) -> usize {
        VOCABULARY + 1
    }

    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        self.table.index_select(ids, 0)
    }

    fn forward(&self, step: &Step, row: &Tensor) -> Result<Tensor> {
        let (spec, state) = (self.spec, step.recurrent(0)?);
        let (channels, values, heads) = (spec.channels(), spec.values(), spec.heads.value_heads);
        let (x, gate) = (row.narrow(1, 0, channels)?, row.narrow(1, channels, values)?);
        let (steps, betas) = (
            row.narrow(1, channels + values, heads)?,
            row.narrow(1, channels + values + heads, heads)?,
        );
        let Some(scan) = &self.scan else {
            return self.conv.iter().try_fold(x, |x, conv| conv.forward(&x, state));
        };
        let input = match spec.rule {
            Rule::Delta => ScanInput::delta_rule(&x, &steps, &betas),
            _ => ScanInput::mamba2(&x, &steps),
        };
        scan.forward(if spec.has_norm { input.with_gate(&gate) } else { input }, state)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Ok(hidden.clone())
    }
}

/// Some token ids, none of them [`POISON`].
pub fn text(len: usize, seed: usize) -> Vec<u32> {
    let hash = |at: usize| {
        (at + 1)
            .wrapping_mul(2 * seed + 0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
            .wrapping_mul(0x2545_f491)
            >> 40
    };
    (0..len).map(|at| (hash(at) % VOCABULARY) as u32).collect()
}
