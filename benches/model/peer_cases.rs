//! The cases on which vLLM was timed, and others by the same method: `benches/peers/README.md`.

use crate::common::ModelArgs;
use crate::floor::Floor;
use crate::own;
use crate::random_model::RandomModel;
use crate::steps::{Load, STEPS, Steps, WARM_STEPS};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::models::Decoder;
use candle_fp8::{Capacity, Format, KvCache, Routing, SequenceId, ops};
use fancy_regex::Regex;
use serde_json::{Map, Value, json};
use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Instant;

macro_rules! model {
    ($name:literal, $format:expr) => {
        ($name, $format, include_str!(concat!("../peers/models/", $name, ".json")))
    };
}

/// The name, the format and the config of each.
pub const MODELS: [(&str, Format, &str); 10] = [
    model!("qwen3-30b-a3b-fp8", Format::FP8_BLOCK),
    model!("qwen3-30b-a3b-nvfp4", Format::Nvfp4),
    model!("qwen3-8b-fp8", Format::FP8_BLOCK),
    model!("mixtral-8x7b-fp8", Format::FP8_BLOCK),
    model!("deepseek-v2-lite-fp8", Format::Fp8Channel),
    model!("gpt-oss-20b-mxfp4", Format::Mxfp4),
    model!("qwen3.5-35b-a3b-fp8", Format::FP8_BLOCK),
    model!("qwen3.5-27b-fp8", Format::FP8_BLOCK),
    model!("gemma-4-26b-a4b-nvfp4", Format::Nvfp4),
    model!("nemotron-3-nano-nvfp4", Format::Nvfp4),
];
const PROMPTS: [usize; 3] = [256, 2048, 16384];
const ONE: Load = Load::greedy(1, 1024);
const BATCH: Load = Load::greedy(32, 1024);
const LOADS: [(&str, Load); 10] = [
    ("decode/1x1024", ONE),
    ("decode/1x16384", Load::greedy(1, 16384)),
    ("decode/4x1024", Load::greedy(4, 1024)),
    ("decode/8x1024", Load::greedy(8, 1024)),
    ("decode/32x1024", BATCH),
    ("decode/128x256", Load::greedy(128, 256)),
    ("sampled/1x1024", Load { is_sampled: true, ..ONE }),
    ("sampled/32x1024", Load { is_sampled: true, ..BATCH }),
    ("verify/4", Load { tokens: 4, ..ONE }),
    ("mixed/32x1024+64", Load { prompt: 64, ..BATCH }),
];
/// Its cache takes 38 GB for Qwen3-8B, so it runs only if the filter names its size.
const LONG_BATCH: (&str, Load) = ("decode/32x8192", Load::greedy(32, 8192));
/// With the kernels and the limits of an RTX 4090.
const STAND_IN: &str = "as-sm89/1x1024";
/// The model of `examples/converted`, and whether it has candle's own norms.
const OWN: [(&str, bool); 2] = [("own/1x1024", false), ("own-candle-norms/1x1024", true)];

/// A config with only its first `layers` layers.
pub fn config(text: &str, layers: Option<usize>) -> Result<Value> {
    let mut config: Value = serde_json::from_str(text)?;
    if let Some(layers) = layers {
        config["num_hidden_layers"] = layers.into();
        config
            .get_mut("layer_types")
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|types| types.truncate(layers));
        if let Some(Value::String(letters)) = config.get_mut("hybrid_override_pattern") {
            letters.truncate(layers);
            config["num_hidden_layers"] = letters.len().into();
        }
    }
    Ok(config)
}

/// Runs the cases whose names match `filter`. Gives the results of the cases, and of loading.
pub fn run(
    filter: &Regex,
    layers: Option<usize>,
    options: &ModelArgs,
    device: &Device,
) -> Result<[Map<String, Value>; 2]> {
    let (mut cases, mut loads) = (Map::new(), Map::new());
    let all_loads =
        LOADS.into_iter().chain(filter.as_str().contains("32x8192").then_some(LONG_BATCH));
    for (name, format, text) in MODELS {
        let is_wanted = |case: &str| filter.is_match(&format!("{name}/{case}")).unwrap_or(false);
        let prompts = PROMPTS.map(|tokens| (format!("prompt/{tokens}"), tokens));
        let prompts: Vec<_> = prompts.into_iter().filter(|(case, _)| is_wanted(case)).collect();
        let steps: Vec<_> = all_loads.clone().filter(|(case, _)| is_wanted(case)).collect();
        let is_own = |&(case, _): &(&str, bool)| name.starts_with("qwen3-") && is_wanted(case);
        let own: Vec<_> = OWN.into_iter().filter(is_own).collect();
        if prompts.len() + steps.len() + own.len() == 0 && !is_wanted(STAND_IN) {
            continue;
        }
        let mut report = |case: &str, result: Value| {
            println!("{name}/{case} {result}");
            cases.insert(format!("{name}/{case}"), result);
        };
        let mut weights = RandomModel::new(config(text, layers)?, format, device)?;
        let (dir, start) = (weights.write()?, Instant::now());
        let model = weights.load(&dir, options)?;
        let (seconds, bytes) = (start.elapsed().as_secs_f64(), model.weight_bytes());
        let load = json!({"seconds": seconds, "weight_bytes": bytes, "bytes_per_s": bytes as f64 / seconds});
        println!("{name}/load {load}");
        loads.insert(name.into(), load);

        let room = all_loads.clone().map(|(_, load)| load.room()).max().unwrap_or(0);
        let states = steps.iter().map(|(_, load)| load.states()).fold(ONE.states(), usize::max);
        let cache = model.cache_with(Capacity::new(room).with_recurrent_states(states))?;
        let mut bench = Bench {
            weights: &weights,
            steps: Steps::new(cache),
            model,
            bytes_per_s: crate::bandwidth(device)?,
            fp8_cache: options.fp8_cache,
        };
        for (case, tokens) in prompts {
            report(&case, bench.prompt(tokens)?);
        }
        for (case, load) in steps {
            report(case, bench.decode(load)?);
        }
        if is_wanted(STAND_IN) {
            // The other cache has graphs of this GPU's own kernels.
            let capacity = Capacity::new(ONE.room()).with_recurrent_states(ONE.states());
            let mut steps = Steps::new(bench.model.cache_with(capacity)?);
            report(STAND_IN, rate(ONE, ops::with_kernel("chip=89", || steps.decode(ONE))?.0));
        }
        drop(bench);
        for (case, has_candle_norms) in own {
            let (quant, vb) = weights.open(&dir, options)?;
            let model = own::load(has_candle_norms, (dir.path(), &weights.layout.0), &quant, vb)?;
            let mut steps = Steps::new(KvCache::for_model(model, ONE.room(), device)?);
            report(case, rate(ONE, steps.decode(ONE)?.0));
        }
    }
    ensure!(!cases.is_empty(), "no case matches `{filter}`");
    Ok([cases, loads])
}

fn rate(load: Load, seconds: f64) -> Value {
    json!({"tokens_per_s": load.tokens_in_a_step() as f64 / seconds, "step_ms": 1e3 * seconds})
}

struct Bench<'a> {
    weights: &'a RandomModel,
    model: Decoder,
    steps: Steps,
    bytes_per_s: f64,
    fp8_cache: bool,
}

impl Bench<'_> {
    fn prompt(&mut self, tokens: usize) -> Result<Value> {
        let seconds = self.steps.prompt(tokens)?;
        let floor = Floor::new(self.weights, &self.model).prompt_seconds(tokens);
        Ok(json!({"tokens_per_s": tokens as f64 / seconds, "share_of_floor": floor / seconds}))
    }

    fn decode(&mut self, load: Load) -> Result<Value> {
        let (seconds, sequences, next) = self.steps.decode(load)?;
        let (mut result, Load { sequences: count, held, .. }) = (rate(load, seconds), load);
        // The floor counts 16 bits for each cached value.
        if load.tokens_in_a_step() == count && !self.fp8_cache {
            let experts = self.distinct_experts(&sequences, next)?;
            let floor = Floor::new(self.weights, &self.model);
            let bytes = floor.step_bytes(count, held + WARM_STEPS + STEPS / 2, experts);
            result["share_of_floor"] = (bytes / self.bytes_per_s / seconds).into();
            if let Some(experts) = experts {
                let uniform = floor.experts_under_uniform_routing(count);
                ensure!(
                    (experts / uniform - 1.).abs() < 0.1,
                    "a step touches {experts:.1} experts, not about {uniform:.1}"
                );
                result["distinct_experts"] = experts.into();
                result["uniform_distinct_experts"] = uniform.into();
            }
        }
        sequences.iter().try_for_each(|&sequence| self.steps.cache.free(sequence))?;
        Ok(result)
    }

    /// The mean over the layers of some further steps. The sum that ranks would share sees all that
    /// is added to the residual stream, and so gives each router's input up to a positive factor.
    fn distinct_experts(
        &mut self,
        sequences: &[SequenceId],
        mut next: Vec<u32>,
    ) -> Result<Option<f64>> {
        let RandomModel { layout, layers, routers, .. } = self.weights;
        if routers.iter().all(Option::is_none) {
            return Ok(None);
        }
        let on_host = |x: &Tensor| x.to_device(&Device::Cpu)?.to_dtype(DType::F32);
        let mut router_of_branch = Vec::new();
        for (layer, router) in layers.iter().zip(routers) {
            router_of_branch.extend(vec![None; layer.branches - 1]);
            router_of_branch.push(router.as_ref().map(|router| on_host(router)?.t()).transpose()?);
        }
        let routing = Routing::top_k(layout.top_k());
        let mut counts = Vec::new();
        for _ in 0..WARM_STEPS {
            let parts = RefCell::new(Vec::new());
            let watch = |part: &Tensor| {
                on_host(part).map(|copy| parts.borrow_mut().push(copy)).map(|()| part.clone())
            };
            let tokens: Vec<_> = sequences.iter().copied().zip(next.chunks(1)).collect();
            let logits = self.model.step_with_sum(&mut self.steps.cache, &tokens, watch)?;
            let mut residual = on_host(&self.model.embed(&next)?)?;
            for (part, router) in parts.into_inner().iter().zip(&router_of_branch) {
                if let Some(router) = router {
                    let (_, ids) = ops::route(&residual.matmul(router)?, &routing, None)?;
                    counts.push(HashSet::<u32>::from_iter(ids.flatten_all()?.to_vec1()?).len());
                }
                residual = (residual + part)?;
            }
            next = logits.argmax(1)?.to_vec1()?;
        }
        Ok(Some(counts.iter().sum::<usize>() as f64 / counts.len() as f64))
    }
}
