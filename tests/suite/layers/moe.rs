//! Sparse and dense MoE layers against F64, and so against each other.

use super::model::{
    BF16, BLOCK, CHANNEL, Expected, Expert, MAIN_SCHEMES, MXFP4, Matrix, NVFP4, POLICIES, Rounds,
    SCHEMES, STATIC, Scheme, random_router, tokens, weighted_sum, weights_of,
};
use crate::reference::route;
use crate::support::{Cases, DTYPES, ensure_close, for_each_kernel, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{ActivationPolicy, DenseMoe, GatedMlp, Routing, Scoring, SparseMoe};
use candle_nn::Activation;

on_every_device!(
    every_scheme_policy_and_dtype,
    token_counts_from_zero_to_a_thousand,
    few_and_many_experts,
    ragged_widths,
    skewed_routing,
    every_activation,
    an_fp4_layer_that_is_a_tenth_off_would_fail,
    unlike_experts_fall_back_to_the_dense_layer,
    the_layer_routes_by_its_own_gate_and_adds_shared_experts
);

const TOP_2: Routing = Routing::top_k(2).with_renormalize(true);

struct Layer {
    experts: Vec<Expert>,
    routing: Routing,
    bias: Option<Tensor>,
    activation: Activation,
    /// Added to the logits of the first and, negated, of the second expert.
    skew: f32,
}

impl Layer {
    fn random(scheme: Scheme, experts: usize, hidden: usize, width: usize) -> Result<Self> {
        let experts = Expert::many(scheme, experts, hidden, width)?;
        Ok(Self { experts, routing: TOP_2, bias: None, activation: Activation::Silu, skew: 0. })
    }

    fn hidden(&self) -> usize {
        self.experts[0].gate.cols()
    }

    fn logits(&self, count: usize) -> Result<Tensor> {
        let skew = (0..self.experts.len())
            .map(|expert| *[self.skew, -self.skew].get(expert).unwrap_or(&0.));
        let logits = randn((count, self.experts.len()), 5)?;
        Ok(if count == 0 {
            logits
        } else {
            logits.broadcast_add(&Tensor::from_iter(skew, &Device::Cpu)?)?
        })
    }

    fn reference(&self, x: &[f64], logits: &[f64], rounds: Rounds) -> Result<Vec<f64>> {
        let bias = self.bias.as_ref().map(values).transpose()?;
        let route = |logits| route(logits, &self.routing, bias.as_deref());
        let routes: Vec<_> = logits.chunks(self.experts.len()).map(route).collect();
        weighted_sum(&self.experts, x, &routes, self.activation, rounds)
    }

    /// The sparse layer under every kernel variant and the dense one under the default.
    fn check(&self, inputs: &[(usize, DType)], device: &Device) -> Result<()> {
        let mut table = Vec::new();
        for &(count, dtype) in inputs {
            let (x, logits) = (tokens(count, self.hidden(), dtype)?, self.logits(count)?);
            let expected =
                Expected::new(2, |rounds| self.reference(&values(&x)?, &values(&logits)?, rounds))?;
            table.push((
                x.to_device(device)?.unsqueeze(0)?,
                logits.to_device(device)?.unsqueeze(0)?,
                expected,
            ));
        }
        let run =
            |cases: &mut Cases,
             policy,
             layer: &dyn Fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>| {
                for (x, logits, expected) in &table {
                    cases.check(format!("{policy}, {:?} {:?}", x.dtype(), x.dims()), || {
                        let y = layer(x, logits)?;
                        ensure!(y.dims() == x.dims() && y.dtype() == x.dtype(), "got {y:?}");
                        expected.judge(&y, policy)?;
                        ensure!(values(&layer(x, logits)?)? == values(&y)?, "a second run differs");
                        Ok(())
                    });
                }
            };
        let weights = weights_of(&self.experts);
        let router = || {
            random_router(weights.len(), self.hidden(), self.routing, self.bias.as_ref(), device)
        };
        let mut layers = Cases::default();
        layers.check("sparse", || {
            for_each_kernel(device, || {
                let mut cases = Cases::default();
                for policy in POLICIES {
                    let moe = SparseMoe::new(router()?, &weights, self.activation, policy)?;
                    run(&mut cases, policy, &|x, logits| moe.forward_with_logits(x, logits));
                }
                cases.finish()
            })
        });
        if weights.len() <= 16 {
            layers.check("dense", || {
                let mut cases = Cases::default();
                for policy in [ActivationPolicy::Unquantized, ActivationPolicy::Checkpoint] {
                    let moe = DenseMoe::new(router()?, &weights, self.activation, policy)?;
                    run(&mut cases, policy, &|x, logits| moe.forward_with_logits(x, logits));
                }
                cases.finish()
            });
        }
        layers.finish()
    }
}

const SHORT_AND_LONG: [(usize, DType); 2] = [(3, DType::F32), (70, DType::BF16)];

fn every_scheme_policy_and_dtype(device: &Device) -> Result<()> {
    let inputs: Vec<_> = DTYPES.into_iter().flat_map(|dtype| [(2, dtype), (40, dtype)]).collect();
    let mut cases = Cases::default();
    for scheme in SCHEMES {
        cases.check(scheme.0, || Layer::random(scheme, 4, 256, 128)?.check(&inputs, device));
    }
    cases.finish()
}

fn an_fp4_layer_that_is_a_tenth_off_would_fail(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for (scheme, count) in [(NVFP4, 3), (NVFP4, 300), (MXFP4, 3), (MXFP4, 300)] {
        let layer = Layer::random(scheme, 4, 256, 128)?;
        let (x, logits) = (tokens(count, 256, DType::BF16)?, layer.logits(count)?);
        let expected =
            Expected::new(2, |rounds| layer.reference(&values(&x)?, &values(&logits)?, rounds))?;
        let (x, logits) = (x.to_device(device)?, logits.to_device(device)?);
        let (weights, policy) = (weights_of(&layer.experts), ActivationPolicy::Auto);
        cases.check(format!("{}, {count} tokens", scheme.0), || {
            for_each_kernel(device, || {
                let router = random_router(4, 256, TOP_2, None, device)?;
                let moe = SparseMoe::new(router, &weights, layer.activation, policy)?;
                let y = moe.forward_with_logits(&x, &logits)?;
                for factor in [0.9, 1.1] {
                    ensure!(expected.judge(&(&y * factor)?, policy).is_err(), "{factor} passes");
                }
                expected.judge(&y, policy)
            })
        });
    }
    cases.finish()
}

fn token_counts_from_zero_to_a_thousand(device: &Device) -> Result<()> {
    let inputs = [0, 1, 7, 17, 65, 300, 1030].map(|count| (count, DType::BF16));
    let mut cases = Cases::default();
    for scheme in MAIN_SCHEMES {
        cases.check(scheme.0, || Layer::random(scheme, 5, 128, 128)?.check(&inputs, device));
    }
    cases.finish()
}

fn few_and_many_experts(device: &Device) -> Result<()> {
    let deepseek = Routing::top_k(8).with_scoring(Scoring::Sigmoid).with_groups(8, 4);
    let deepseek = deepseek.with_renormalize(true).with_scaling_factor(2.5);
    let mut cases = Cases::default();
    for (experts, size, routing) in [
        (1, 128, Routing::top_k(1)),
        (3, 128, Routing::top_k(3)),
        (60, 128, Routing::top_k(6)),
        (256, 64, deepseek),
        (1024, 32, Routing::top_k(32)),
    ] {
        for scheme in [BLOCK, NVFP4] {
            cases.check(format!("{}, {experts} experts of {size}x{size}", scheme.0), || {
                let bias = (routing == deepseek)
                    .then(|| anyhow::Ok((randn(experts, 3)? * 0.1)?))
                    .transpose()?;
                let layer = Layer { routing, bias, ..Layer::random(scheme, experts, size, size)? };
                layer.check(&[(1, DType::BF16), (3, DType::F32), (90, DType::BF16)], device)
            });
        }
    }
    cases.finish()
}

fn ragged_widths(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for scheme in [&MAIN_SCHEMES[..], &[STATIC, MXFP4]].concat() {
        for (hidden, width) in [(256, 192), (208, 72), (50, 38), (128, 1408)] {
            let label = format!("{}, hidden {hidden}, width {width}", scheme.0);
            cases.check(label, || {
                Layer::random(scheme, 3, hidden, width)?.check(&SHORT_AND_LONG, device)
            });
        }
    }
    cases.finish()
}

/// Every token goes to the first expert, and none to the second.
fn skewed_routing(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for scheme in [BLOCK, CHANNEL, NVFP4] {
        for top_k in [1, 2] {
            cases.check(format!("{}, top {top_k}", scheme.0), || {
                let routing = Routing::top_k(top_k).with_scoring(Scoring::Sigmoid);
                let layer = Layer { routing, skew: 9., ..Layer::random(scheme, 12, 128, 128)? };
                layer.check(&[(16, DType::BF16), (390, DType::BF16)], device)
            });
        }
    }
    cases.finish()
}

fn every_activation(device: &Device) -> Result<()> {
    use Activation::*;
    let mut cases = Cases::default();
    let mut layer = Layer::random(BLOCK, 2, 128, 128)?;
    for activation in [
        Gelu,
        NewGelu,
        GeluPytorchTanh,
        Swish,
        Relu,
        Relu2,
        Relu6,
        Sigmoid,
        HardSigmoid,
        HardSwish,
        Mish,
        Elu(0.5),
        LeakyRelu(0.1),
    ] {
        layer.activation = activation;
        cases.check(format!("{activation:?}"), || {
            layer.check(&[(3, DType::F32), (40, DType::BF16)], device)
        });
    }
    cases.finish()
}

fn unlike_experts_fall_back_to_the_dense_layer(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    cases.check("formats and widths", || {
        let mut layer = Layer::random(BLOCK, 3, 128, 128)?;
        layer.experts[1] = Expert::random(NVFP4, 128, 64, 1)?;
        layer.experts[2] = Expert::random(BF16, 128, 96, 2)?;
        layer.check(&[&SHORT_AND_LONG[..], &[(0, DType::F16)]].concat(), device)
    });
    cases.check("the input scales of gate and up", || {
        let mut layer = Layer::random(STATIC, 3, 128, 128)?;
        layer.experts[1].up = Matrix::random(STATIC.recalibrated(1.37), 128, 128, 9)?;
        layer.check(&SHORT_AND_LONG, device)
    });
    cases.finish()
}

fn the_layer_routes_by_its_own_gate_and_adds_shared_experts(device: &Device) -> Result<()> {
    let (layer, policy) = (Layer::random(BLOCK, 6, 256, 128)?, ActivationPolicy::Unquantized);
    let (router, shared) =
        (random_router(6, 256, TOP_2, None, device)?, Expert::random(NVFP4, 256, 192, 7)?);
    let x = tokens(12, 256, DType::F32)?.to_device(device)?;
    let (rows, logits) = (values(&x)?, values(&x.apply(&router)?)?);
    let sum = layer.reference(&rows, &logits, Rounds::Nothing)?.into_iter().zip(shared.apply(
        &rows,
        Activation::Silu,
        [false; 2],
    )?);
    let expected = Tensor::from_iter(sum.map(|(routed, shared)| routed + shared), &Device::Cpu)?
        .reshape((3, 4, 256))?;

    let (x, weights) = (x.reshape((3, 4, 256))?, weights_of(&layer.experts));
    let shared = GatedMlp::new(&shared.weights(), Activation::Silu, policy, device)?;
    let sparse = SparseMoe::new(router.clone(), &weights, Activation::Silu, policy)?
        .with_shared_expert(shared.clone());
    let dense =
        DenseMoe::new(router, &weights, Activation::Silu, policy)?.with_shared_expert(shared);
    ensure_close(&x.apply(&sparse)?, &expected, 1e-4)?;
    ensure_close(&x.apply(&dense)?, &expected, 1e-4)?;
    ensure!(x.narrow(0, 0, 0)?.apply(&sparse)?.dims() == [0, 4, 256]);
    Ok(())
}
