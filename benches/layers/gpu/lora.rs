//! What an adapter of rank 32 adds to the time of a linear layer.

use super::data::{Scheme, product, random_bf16, sample_rows};
use super::{Case, timer};
use crate::Args;
use crate::report::Report;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fp8::{Adapter, Adapters, CheckpointWriter, QuantConfig, QuantLinear, ScaledTensor};
use candle_nn::VarBuilder;
use std::collections::HashMap;

const RANK: usize = 32;
/// Enough that L2 never holds the next one.
const COPIES: usize = 6;
/// Of timings with and without the adapter. The one with the median ratio is reported.
const PAIRS: usize = 11;
const NAME: &str = "measured";

pub fn run(args: &Args, device: &Device, report: &mut Report) -> Result<()> {
    for (n, k) in [(3072, 12288), (12288, 3072)] {
        for scheme in [Scheme::Fp8Block, Scheme::Fp8Channel] {
            let name = |tokens: usize| format!("lora/{n}x{k}/{}/{tokens}", scheme.name());
            let mut counts = args.tokens_or(&[1, 16, 4096]);
            counts.retain(|&tokens| args.wants(&name(tokens)));
            if counts.is_empty() {
                continue;
            }
            let layers = Adapted::new(n, k, scheme, device)?;
            for tokens in counts {
                args.for_each_kernel(|kernel| {
                    report.record(&format!("{}{kernel}", name(tokens)), layers.measure(tokens));
                });
            }
        }
    }
    Ok(())
}

struct Adapted {
    scheme: Scheme,
    weight: ScaledTensor,
    /// F32 `[rank, k]` and `[n, rank]`.
    factors: [Tensor; 2],
    adapters: Adapters,
    /// Each packs the weight and the factors for itself.
    copies: Vec<QuantLinear>,
}

impl Adapted {
    fn new(n: usize, k: usize, scheme: Scheme, device: &Device) -> Result<Self> {
        let (weight, adapters) = (scheme.random_weight(n, k, device)?, Adapters::new());
        let config = CheckpointWriter::quantization_config(weight.format(), &[]);
        let quant = serde_json::from_value::<QuantConfig>(config)?.with_adapters(&adapters);
        let tensors = CheckpointWriter::layer_tensors("proj", &weight.to_device(&Device::Cpu)?)?;
        let vb = VarBuilder::from_tensors(HashMap::from_iter(tensors), DType::BF16, device);
        let copies = (0..COPIES).map(|_| QuantLinear::load(k, n, &quant, vb.pp("proj")));
        let copies = copies.collect::<Result<_, _>>()?;

        let factor = |rows, cols: usize| {
            Tensor::randn(0., (cols as f32).sqrt().recip(), (rows, cols), device)
        };
        let factors = [factor(RANK, k)?, factor(n, RANK)?];
        let names = ["proj.lora_A.weight", "proj.lora_B.weight"].map(String::from);
        let adapter = Adapter::from_tensors(names.into_iter().zip(factors.clone()).collect())?;
        adapters.add(NAME, &adapter, 1.)?;
        Ok(Self { scheme, weight, factors, adapters, copies })
    }

    fn measure(&self, tokens: usize) -> Result<Vec<(&'static str, f64)>> {
        let (device, [down, up]) = (self.weight.device(), &self.factors);
        let (x, rows) = (random_bf16(&[tokens, down.dim(1)?], device)?, sample_rows(tokens, 12));
        let sample = rows.iter().map(|&row| x.get(row)).collect::<Result<Vec<_>, _>>()?;
        let sample = Tensor::stack(&sample, 0)?.to_dtype(DType::F32)?;
        let expected =
            (product(&sample, &self.weight)? + sample.matmul(&down.t()?)?.matmul(&up.t()?)?)?;
        let case = Case {
            round: COPIES,
            call: Box::new(|copy| x.apply(&self.copies[copy])),
            expected: rows.into_iter().zip(expected.to_vec2()?).collect(),
            floor_us: 0.,
        };
        // A chip slows down as it nears its power limit. So the two take turns, in either order.
        let mut pairs = [[0.; 2]; PAIRS];
        for (index, pair) in pairs.iter_mut().enumerate() {
            for strength in [1 - index % 2, index % 2] {
                self.adapters.set_strength(NAME, strength as f64)?;
                pair[strength] = timer::device_micros(device, case.round, &case.call)?;
            }
        }
        pairs.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        self.adapters.set_strength(NAME, 1.)?;
        let ([base_us, us], error) = (pairs[PAIRS / 2], case.check(self.scheme.tolerance())?);
        Ok(vec![("us", us), ("base_us", base_us), ("ratio", us / base_us), ("error", error)])
    }
}
