//! Recurrent layers of real size in a model's steps, with and without the scan between their matrices.

use crate::Args;
use crate::report::Report;
use anyhow::ensure;
use candle_core::{DType, Device, Result, Tensor};
use candle_fp8::ops::{GatedNorm, Scan, ScanHeads, ScanInput, ShortConv};
use candle_fp8::{
    ActivationPolicy, Capacity, Format, Input, KvCache, Model, QuantLinear, State, Step, Weight,
    ops,
};
use std::sync::Arc;
use std::time::Instant;

/// Enough that no cache holds a layer's weights until its next turn.
const LAYERS: usize = 8;

#[derive(Clone)]
struct Mixers {
    heads: ScanHeads,
    is_delta: bool,
    /// `None` for the matrices alone.
    scan: Option<Scan>,
    matrices: Vec<[QuantLinear; 2]>,
    table: Tensor,
    /// Stands for the scan's output where there is none.
    mixed: Tensor,
}

impl Mixers {
    fn new(
        hidden: usize,
        heads: ScanHeads,
        is_delta: bool,
        rows: usize,
        device: &Device,
    ) -> Result<Self> {
        let dtype = if device.is_cuda() { DType::BF16 } else { DType::F32 };
        let random = |dims: &[usize]| Tensor::rand(-1f32, 1., dims, device);
        let (channels, values) = (heads.channels(), heads.values());
        let packed = |rows, cols: usize| {
            let values = ops::quantize(
                &(random(&[rows, cols])? / (cols as f64).sqrt())?,
                Format::FP8_BLOCK,
            )?;
            let weight =
                Weight::new(&values).with_dynamic_input(Format::Fp8Block { rows: 1, cols: 128 });
            let copy = |_| QuantLinear::new(weight.clone(), None, ActivationPolicy::Auto, device);
            (0..LAYERS).map(copy).collect::<Result<Vec<_>>>()
        };
        let (inward, outward) = (packed(channels + values + 128, hidden)?, packed(hidden, values)?);
        let each = random(&[heads.value_heads])?;
        let scan = if is_delta {
            let norm = GatedNorm::before_gate(&random(&[heads.value_width])?, 1e-6)?;
            Scan::delta_rule(heads, &each, &each)?.with_norm(norm)?
        } else {
            let norm = GatedNorm::after_gate(&random(&[values])?, heads.key_heads, 1e-6)?;
            Scan::mamba2(heads, &each, &each, &each)?.with_norm(norm)?
        };
        Ok(Self {
            heads,
            is_delta,
            scan: Some(scan.with_conv(ShortConv::new(&random(&[channels, 4])?)?)?),
            matrices: inward.into_iter().zip(outward).map(Into::into).collect(),
            table: random(&[256, hidden])?.to_dtype(dtype)?,
            mixed: random(&[rows, values])?.to_dtype(dtype)?,
        })
    }

    /// The least microseconds a layer, over some steps of `tokens` tokens of each sequence.
    fn time(&self, sequences: usize, tokens: usize) -> anyhow::Result<f64> {
        let (device, capacity) =
            (self.table.device(), Capacity::new(1).with_recurrent_states(2 * sequences));
        let mut cache = KvCache::for_model(Arc::new(self.clone()), capacity, device)?;
        let ids: Vec<u32> = (0..tokens as u32).map(|at| at % 256).collect();
        let inputs: Vec<_> = (0..sequences).map(|_| Input::new(cache.add(), &ids)).collect();
        let mut best = f64::INFINITY;
        for _ in 0..if tokens == 1 { 16 } else { 5 } {
            let start = Instant::now();
            let hidden = cache.hidden_states(&inputs)?;
            device.synchronize()?;
            best = best.min(start.elapsed().as_secs_f64());
            let sum: f32 = hidden.to_dtype(DType::F32)?.sum_all()?.to_scalar()?;
            ensure!(sum.is_finite(), "the output is not finite");
        }
        Ok(best * 1e6 / LAYERS as f64)
    }
}

impl Model for Mixers {
    fn states(&self) -> Vec<State> {
        vec![
            self.scan.as_ref().map_or(State::none(), |scan| State::recurrent(scan.state()));
            LAYERS
        ]
    }

    fn vocab_size(&self) -> usize {
        self.table.dims()[0]
    }

    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        self.table.index_select(ids, 0)
    }

    fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let (channels, values) = (self.heads.channels(), self.heads.values());
        let (heads, mut out) = (self.heads.value_heads, x.clone());
        for (layer, [inward, outward]) in self.matrices.iter().enumerate() {
            let all = x.apply(inward)?;
            let (qkv, gate) = (all.narrow(1, 0, channels)?, all.narrow(1, channels, values)?);
            let (a, b) = (
                all.narrow(1, channels + values, heads)?,
                all.narrow(1, channels + values + heads, heads)?,
            );
            let input = if self.is_delta {
                ScanInput::delta_rule(&qkv, &a, &b)
            } else {
                ScanInput::mamba2(&qkv, &a)
            };
            let mixed = match &self.scan {
                Some(scan) => scan.forward(input.with_gate(&gate), step.recurrent(layer)?)?,
                None => self.mixed.narrow(0, 0, x.dim(0)?)?,
            };
            out = mixed.apply(outward)?;
        }
        Ok(out)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Ok(hidden.clone())
    }
}

pub fn run(args: &Args, device: &Device, report: &mut Report) -> anyhow::Result<()> {
    let steps: &[_] = if device.is_cuda() {
        &[(1, 1), (32, 1), (1, 256), (1, 8192)]
    } else {
        &[(1, 1), (1, 256)]
    };
    let rows = steps[steps.len() - 1].1;
    for (name, hidden, [key_heads, value_heads, value_width], is_delta) in
        [("qwen3.5-35b", 2048, [16, 32, 128], true), ("nemotron-3-nano", 2688, [8, 64, 64], false)]
    {
        let case = |&(sequences, tokens): &(usize, usize)| {
            format!("recurrent/{name}/{sequences}x{tokens}")
        };
        let wanted: Vec<_> = steps.iter().filter(|step| args.wants(&case(step))).collect();
        if wanted.is_empty() {
            continue;
        }
        let heads = ScanHeads { key_heads, value_heads, key_width: 128, value_width };
        let whole = Mixers::new(hidden, heads, is_delta, rows, device)?;
        let matrices = Mixers { scan: None, ..whole.clone() };
        for step @ &(sequences, tokens) in wanted {
            let figures = whole.time(sequences, tokens).and_then(|us| {
                let scan_us = us - matrices.time(sequences, tokens)?;
                Ok(vec![("us", us), ("scan_us", scan_us), ("scan_share", scan_us / us)])
            });
            report.record(&case(step), figures);
        }
    }
    Ok(())
}
