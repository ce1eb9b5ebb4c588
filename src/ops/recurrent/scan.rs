//! The recurrences of Gated DeltaNet and of Mamba-2, with the convolution before and the norm after.

use super::{Recurrent, ShortConv, Spans};
use crate::cpu::{self, Matrices, Values};
use crate::format::limits::{MAX_HEAD_WIDTH, MAX_HEADS, MAX_SCAN_KEY_WIDTH};
use crate::format::{ScanHeads, ScanRule};
use crate::ops::host::{self, Locked};
use crate::ops::{GatedNorm, check};
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Result, Shape, Tensor, bail};
#[cfg(feature = "cuda")]
use {crate::cuda, candle_core::CudaStorage};

/// The gated delta rule or Mamba-2's scan, over each sequence of a step.
///
/// Each head has an F32 state `S [key_width, value_width]`. For each token, with
/// `step = softplus(input + dt_bias)`:
///
/// ```text
/// S = S * exp(-exp(a_log) * step)
/// S = S + outer(k, sigmoid(b) * (v - k S))     out = q S           the delta rule
/// S = S + outer(B, step * x)                   out = C S + d * x   Mamba-2
/// ```
///
/// The delta rule first scales `k` to a length of 1, and `q` to one over the root of its width.
/// A GPU decodes with the convolution, the recurrence and a norm of single heads in one launch.
///
/// ```
/// use candle_core::{DType, Device, Result, Tensor};
/// use candle_fp8::ops::{GatedNorm, Scan, ScanHeads, ScanInput, ShortConv};
/// use candle_fp8::{Input, KvCache, Model, State, Step};
///
/// /// Each token's projections come from a table: 32 channels of q, k and v, then z, a and b.
/// struct DeltaNet {
///     table: Tensor,
///     scan: Scan,
/// }
///
/// impl Model for DeltaNet {
///     fn states(&self) -> Vec<State> {
///         vec![State::recurrent(self.scan.state())]
///     }
///
///     fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
///         let (qkv, z) = (x.narrow(1, 0, 32)?, x.narrow(1, 32, 16)?);
///         let (a, b) = (x.narrow(1, 48, 2)?, x.narrow(1, 50, 2)?);
///         self.scan.forward(ScanInput::delta_rule(&qkv, &a, &b).with_gate(&z), step.recurrent(0)?)
///     }
/// #   fn vocab_size(&self) -> usize { 10 }
/// #   fn embed(&self, ids: &Tensor) -> Result<Tensor> { self.table.index_select(ids, 0) }
/// #   fn logits(&self, hidden: &Tensor) -> Result<Tensor> { Ok(hidden.clone()) }
/// }
///
/// let random = |dims: &[usize]| Tensor::randn(0f32, 1., dims, &Device::Cpu);
/// let heads = ScanHeads { key_heads: 1, value_heads: 2, key_width: 8, value_width: 8 };
/// let scan = Scan::delta_rule(heads, &random(&[2])?, &random(&[2])?)?
///     .with_conv(ShortConv::new(&random(&[32, 4])?)?)?
///     .with_norm(GatedNorm::before_gate(&random(&[8])?, 1e-6)?)?;
/// let model = DeltaNet { table: random(&[10, 52])?, scan };
/// let mut cache = KvCache::for_model(std::sync::Arc::new(model), 64, &Device::Cpu)?;
/// let sequence = cache.add();
/// assert_eq!(cache.hidden_states(&[Input::new(sequence, &[1, 2, 3])])?.dims(), [1, 16]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scan {
    rule: ScanRule,
    heads: ScanHeads,
    /// F32. For each value head: `exp(a_log)`, `dt_bias` and `d`.
    constants: Tensor,
    step_limits: [f32; 2],
    conv: Option<ShortConv>,
    norm: Option<GatedNorm>,
}

/// The projections of a step's tokens, for a [`Scan`]. Each has a row for each token, and all have
/// one dtype. They may be columns of one matrix, which are read in place.
#[derive(Clone, Copy, Debug)]
pub struct ScanInput<'a> {
    x: &'a Tensor,
    steps: &'a Tensor,
    betas: Option<&'a Tensor>,
    gate: Option<&'a Tensor>,
}

impl<'a> ScanInput<'a> {
    /// A row of `qkv` has all queries, all keys and then all values. `a` and `b` have a column for
    /// each value head.
    pub fn delta_rule(qkv: &'a Tensor, a: &'a Tensor, b: &'a Tensor) -> Self {
        Self { x: qkv, steps: a, betas: Some(b), gate: None }
    }

    /// A row of `xbc` has all of x, of B and then of C. `dt` has a column for each value head.
    pub fn mamba2(xbc: &'a Tensor, dt: &'a Tensor) -> Self {
        Self { x: xbc, steps: dt, betas: None, gate: None }
    }

    /// The gate of [`Scan::with_norm`], as wide as the output.
    pub fn with_gate(self, gate: &'a Tensor) -> Self {
        Self { gate: Some(gate), ..self }
    }
}

impl Scan {
    /// The recurrence of Qwen3-Next and Qwen3.5. The tensors are `[value_heads]`.
    pub fn delta_rule(heads: ScanHeads, a_log: &Tensor, dt_bias: &Tensor) -> Result<Self> {
        Self::new(ScanRule::Delta, heads, [a_log, dt_bias, &dt_bias.zeros_like()?])
    }

    /// The recurrence of Mamba-2 and Nemotron-H. The tensors are `[value_heads]`.
    pub fn mamba2(heads: ScanHeads, a_log: &Tensor, dt_bias: &Tensor, d: &Tensor) -> Result<Self> {
        Self::new(ScanRule::Mamba2, heads, [a_log, dt_bias, d])
    }

    fn new(rule: ScanRule, heads: ScanHeads, [a_log, dt_bias, d]: [&Tensor; 3]) -> Result<Self> {
        let ScanHeads { key_heads, value_heads, key_width, value_width } = heads;
        if !((1..=MAX_HEADS).contains(&value_heads)
            && value_heads.is_multiple_of(key_heads)
            && (1..=MAX_SCAN_KEY_WIDTH).contains(&key_width)
            && (1..=MAX_HEAD_WIDTH).contains(&value_width))
        {
            bail!(
                "{heads:?}: expected 1 to {MAX_HEADS} value heads that the key heads divide, keys \
                 of 1 to {MAX_SCAN_KEY_WIDTH} channels and values of 1 to {MAX_HEAD_WIDTH}"
            )
        }
        let column = |name, tensor, map: fn(f32) -> f32| -> Result<Vec<f32>> {
            let stored = check::vector(name, tensor, value_heads, a_log.device())?.to_vec1()?;
            match stored.iter().find(|&&value| !map(value).is_finite()) {
                Some(value) => bail!("{name} holds {value}; expected a finite number within range"),
                None => Ok(stored.into_iter().map(map).collect()),
            }
        };
        let rates = column("a_log", a_log, f32::exp)?;
        let (biases, skips) = (column("dt_bias", dt_bias, |x| x)?, column("d", d, |x| x)?);
        let by_head = (0..value_heads).flat_map(|head| [rates[head], biases[head], skips[head]]);
        let constants = Tensor::from_iter(by_head, a_log.device())?;
        let constants = check::constant_vector("the scan's constants", &constants)?;
        Ok(Self {
            rule,
            heads,
            constants,
            step_limits: [0., f32::INFINITY],
            conv: None,
            norm: None,
        })
    }

    /// Clamps each step, as Mamba-2's `time_step_limit` does.
    pub fn with_step_limits(self, least: f64, most: f64) -> Result<Self> {
        if !((0. ..=most).contains(&least) && (least as f32).is_finite()) {
            bail!("the step's limits are {least} and {most}; expected 0 <= least <= most")
        }
        Ok(Self { step_limits: [least as f32, most as f32], ..self })
    }

    /// Convolves the queries, keys and values first.
    pub fn with_conv(self, conv: ShortConv) -> Result<Self> {
        check::on_device("the convolution", conv.weight(), self.constants.device())?;
        let (found, expected) = (conv.channels(), self.heads.channels());
        if found != expected {
            bail!("the convolution has {found} channels; expected the scan's {expected}")
        }
        Ok(Self { conv: Some(conv), ..self })
    }

    /// Normalizes and gates the output. The input then needs [`ScanInput::with_gate`].
    pub fn with_norm(self, norm: GatedNorm) -> Result<Self> {
        norm.check_input(self.heads.values(), self.constants.device())?;
        Ok(Self { norm: Some(norm), ..self })
    }

    /// The tensors for [`State::recurrent`](crate::State::recurrent): the heads' states, and then
    /// the convolution's.
    pub fn state(&self) -> Vec<(Shape, DType)> {
        let ScanHeads { value_heads, key_width, value_width, .. } = self.heads;
        let own = ((value_heads, key_width, value_width).into(), DType::F32);
        [own].into_iter().chain(self.conv.iter().flat_map(ShortConv::state)).collect()
    }

    /// Gives `[rows, value_heads * value_width]`, and writes the layer's `state`.
    pub fn forward(&self, input: ScanInput, state: Recurrent) -> Result<Tensor> {
        let [x_name, steps_name] = match (self.rule, input.betas) {
            (ScanRule::Delta, Some(_)) => ["qkv", "a"],
            (ScanRule::Mamba2, None) => ["xbc", "dt"],
            (ScanRule::Delta, None) => bail!("the scan got no b; expected `ScanInput::delta_rule`"),
            (ScanRule::Mamba2, Some(_)) => bail!("the scan got b; expected `ScanInput::mamba2`"),
        };
        if self.norm.is_some() != input.gate.is_some() {
            bail!("the scan has a norm or a gate; expected `with_norm` and `with_gate`, or neither")
        }
        let x = state.input(x_name, input.x, self.heads.channels())?;
        check::on_device("the scan", &self.constants, x.device())?;
        let beside_x = |name, tensor: &Tensor, cols| {
            check::dtype(name, tensor, x.dtype())?;
            check::detached(name, tensor)?;
            state.input(name, tensor, cols)
        };
        let steps = beside_x(steps_name, input.steps, self.heads.value_heads)?;
        let betas = input.betas.map(|b| beside_x("b", b, self.heads.value_heads)).transpose()?;
        let gate = input.gate.map(|z| beside_x("the gate", z, self.heads.values())).transpose()?;
        state.advance(&self.state(), |pools, spans| {
            x.apply_op1(Run { scan: self.clone(), x: x.clone(), steps, betas, gate, pools, spans })
        })
    }
}

struct Run {
    scan: Scan,
    x: Tensor,
    steps: Tensor,
    betas: Option<Tensor>,
    gate: Option<Tensor>,
    pools: Vec<Tensor>,
    spans: Spans,
}

impl Run {
    fn shape(&self) -> Shape {
        (self.x.dims()[0], self.scan.heads.values()).into()
    }
}

impl CustomOp1 for Run {
    fn name(&self) -> &'static str {
        "candle-fp8 scan"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let Scan { rule, heads, step_limits, constants, conv, norm } = &self.scan;
        let (x, spans) = (Locked::input(x, layout), self.spans.on_cpu()?);
        let (mut x, mut convolved) = (x.spaced_rows()?, None);
        if let Some(conv) = conv {
            let all = convolved.insert(cpu::Scratch::new(self.x.elem_count()));
            conv.on_cpu(&x, &spans, &self.pools[1], all)?;
            x = Matrices::new(self.x.dims(), Values::F32(all));
        }
        let (steps, betas) = (host::widened(&self.steps)?, self.betas.as_ref().map(host::widened));
        let (betas, constants) = (betas.transpose()?, Locked::new(constants));
        let scan = cpu::Scan {
            rule: *rule,
            heads: *heads,
            constants: constants.slice::<f32>()?.as_chunks().0,
            step_limits: *step_limits,
            x,
            steps: &steps,
            betas: betas.as_deref().unwrap_or_default(),
        };
        let mut out = vec![0.; self.shape().elem_count()];
        host::with_f32_mut(&self.pools[0], |pool| scan.run(&spans, pool, &mut out))?;
        if let Some((norm, gate)) = norm.as_ref().zip(self.gate.as_ref()) {
            norm.on_cpu(&mut out, &Locked::new(gate))?;
        }
        Ok((host::float_storage(out, self.x.dtype()), self.shape()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, x: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let Scan { rule, heads, step_limits, constants, conv, norm } = &self.scan;
        let scan = cuda::Scan {
            rule: *rule,
            heads: *heads,
            constants,
            step_limits: *step_limits,
            x: &self.x,
            steps: &self.steps,
            betas: self.betas.as_ref(),
            pool: &self.pools[0],
            conv: conv.as_ref().map(|conv| conv.on_gpu(&self.pools[1])),
            norm: norm.as_ref().zip(self.gate.as_ref()).map(|(norm, gate)| norm.on_gpu(gate)),
            spans: self.spans.on_gpu(),
        };
        Ok((scan.run(&x.device)?, self.shape()))
    }
}
