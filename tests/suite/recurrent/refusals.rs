use crate::support::ensure_refused;
use candle_core::{DType, Device, Result, Tensor};
use candle_fp8::ops::{GatedNorm, Recurrent, Scan, ScanHeads, ScanInput, ShortConv};
use candle_fp8::{Input, KvCache, Model, State, Step};
use std::sync::Arc;

on_every_device!(bad_weights_are_refused, bad_inputs_are_refused);

const HEADS: ScanHeads = ScanHeads { key_heads: 1, value_heads: 2, key_width: 4, value_width: 3 };

fn bad_weights_are_refused(device: &Device) -> anyhow::Result<()> {
    let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, device);
    let (two, nan) = (ones(&[2])?, Tensor::new(&[0., f32::NAN], device)?);
    let delta = |heads| Scan::delta_rule(heads, &two, &two);
    for heads in [
        ScanHeads { key_heads: 0, ..HEADS },
        ScanHeads { key_heads: 3, ..HEADS },
        ScanHeads { key_width: 257, ..HEADS },
        ScanHeads { value_width: usize::MAX, ..HEADS },
    ] {
        ensure_refused(delta(heads), &["ScanHeads", "expected"])?;
    }
    ensure_refused(Scan::delta_rule(HEADS, &ones(&[3])?, &two), &["a_log has shape [3]", "[2]"])?;
    ensure_refused(Scan::delta_rule(HEADS, &(&two * 100.)?, &two), &["a_log holds 100"])?;
    ensure_refused(Scan::mamba2(HEADS, &two, &two, &nan), &["d holds NaN"])?;
    ensure_refused(delta(HEADS)?.with_step_limits(2., 1.), &["limits"])?;
    ensure_refused(delta(HEADS)?.with_step_limits(0., f64::NAN), &["limits"])?;
    ensure_refused(ShortConv::new(&ones(&[14, 9])?), &["[14, 9]", "8 taps"])?;
    ensure_refused(ShortConv::new(&ones(&[14, 4])?)?.with_bias(&two), &["bias", "[14]"])?;
    ensure_refused(delta(HEADS)?.with_conv(ShortConv::new(&ones(&[13, 4])?)?), &["13", "14"])?;
    ensure_refused(GatedNorm::after_gate(&ones(&[6])?, 0, 0.), &["0 groups"])?;
    ensure_refused(
        delta(HEADS)?.with_norm(GatedNorm::before_gate(&ones(&[4])?, 0.)?),
        &["6 channels", "4"],
    )?;
    ensure_refused(
        delta(HEADS)?.with_norm(GatedNorm::after_gate(&two, 1, 0.)?),
        &["6 channels", "2"],
    )
}

struct Calls<F>(State, F);

impl<F: Fn(&Tensor, Recurrent) -> Result<Tensor> + Send + Sync> Model for Calls<F> {
    fn states(&self) -> Vec<State> {
        vec![self.0.clone()]
    }

    fn vocab_size(&self) -> usize {
        1
    }

    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        Tensor::ones((ids.dim(0)?, 14), DType::F32, ids.device())
    }

    fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        self.1(x, step.recurrent(0)?)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Ok(hidden.clone())
    }
}

fn bad_inputs_are_refused(device: &Device) -> anyhow::Result<()> {
    type Call = fn(&Scan, &Tensor, &Tensor, Recurrent) -> Result<Tensor>;
    let two = Tensor::ones(2, DType::F32, device)?;
    let scan = Scan::delta_rule(HEADS, &two, &two)?;
    let run = |state: State, call: Call| {
        let scan = scan.clone();
        let model = Calls(state, move |x: &Tensor, state: Recurrent| {
            call(&scan, x, &x.narrow(1, 0, 2)?, state)
        });
        let mut cache = KvCache::for_model(Arc::new(model), 1, device)?;
        let sequence = cache.add();
        cache.hidden_states(&[Input::new(sequence, &[0; 3])])
    };
    let right: Call = |scan, x, a, state| scan.forward(ScanInput::delta_rule(x, a, a), state);
    let cases: [(Call, &[&str]); 6] = [
        (
            |scan, x, a, state| scan.forward(ScanInput::mamba2(x, a), state),
            &["ScanInput::delta_rule"],
        ),
        (
            |scan, x, a, state| scan.forward(ScanInput::delta_rule(x, a, a).with_gate(x), state),
            &["with_norm"],
        ),
        (
            |scan, x, a, state| scan.forward(ScanInput::delta_rule(x, a, x), state),
            &["b has shape [3, 14]", "[3, 2]"],
        ),
        (
            |scan, x, a, state| {
                scan.forward(ScanInput::delta_rule(&x.narrow(0, 0, 2)?, a, a), state)
            },
            &["qkv has shape [2, 14]"],
        ),
        (
            |scan, x, a, state| {
                scan.forward(ScanInput::delta_rule(x, &a.to_dtype(DType::F16)?, a), state)
            },
            &["a has dtype F16"],
        ),
        (
            |scan, x, a, state| {
                let input = ScanInput::delta_rule(x, a, a);
                scan.forward(input, state).and(scan.forward(input, state))
            },
            &["after it wrote"],
        ),
    ];
    run(State::recurrent(scan.state()), right)?;
    for (call, words) in cases {
        ensure_refused(run(State::recurrent(scan.state()), call), words)?;
    }
    ensure_refused(
        run(State::recurrent([((2, 3, 4), DType::F32)]), right),
        &["layer 0", "[2, 4, 3]"],
    )
}
