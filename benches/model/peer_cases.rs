//! The cases on which vLLM was timed, by the method of `benches/peers/README.md`.

use crate::common::ModelArgs;
use crate::floor::Floor;
use crate::random_model::RandomModel;
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::models::Decoder;
use candle_fp8::{Format, KvCache, Routing, SequenceId, ops};
use fancy_regex::Regex;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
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
pub const MODELS: [(&str, Format, &str); 6] = [
    model!("qwen3-30b-a3b-fp8", Format::FP8_BLOCK),
    model!("qwen3-30b-a3b-nvfp4", Format::Nvfp4),
    model!("qwen3-8b-fp8", Format::FP8_BLOCK),
    model!("mixtral-8x7b-fp8", Format::FP8_BLOCK),
    model!("deepseek-v2-lite-fp8", Format::Fp8Channel),
    model!("gpt-oss-20b-mxfp4", Format::Mxfp4),
];
const PROMPTS: [usize; 2] = [2048, 16384];
/// Sequences, and the tokens that each holds.
const DECODES: [(usize, usize); 4] = [(1, 1024), (1, 16384), (8, 1024), (32, 1024)];
const WARM_STEPS: usize = 8;
const STEPS: usize = 128;
const REPEATS: usize = 3;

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
    for (name, format, text) in MODELS {
        let is_wanted = |case: &String| filter.is_match(case).unwrap_or(false);
        let prompts = PROMPTS.map(|tokens| (format!("{name}/prompt/{tokens}"), tokens));
        let decodes =
            DECODES.map(|(count, held)| (format!("{name}/decode/{count}x{held}"), (count, held)));
        if !prompts
            .iter()
            .map(|case| &case.0)
            .chain(decodes.iter().map(|case| &case.0))
            .any(is_wanted)
        {
            continue;
        }
        let mut weights = RandomModel::new(config(text, layers)?, format, device)?;
        let (dir, start) = (weights.write()?, Instant::now());
        let model = weights.load(&dir, options)?;
        let (seconds, bytes) = (start.elapsed().as_secs_f64(), model.weight_bytes());
        let load = json!({"seconds": seconds, "weight_bytes": bytes, "bytes_per_s": bytes as f64 / seconds});
        println!("{name}/load {load}");
        loads.insert(name.into(), load);

        let cache = model
            .cache(DECODES.iter().map(|(count, held)| count * (held + 256)).max().unwrap_or(0))?;
        let mut bench =
            Bench { weights: &weights, model: &model, cache, rng: SmallRng::seed_from_u64(0) };
        let mut report = |case: String, result: Value| {
            println!("{case} {result}");
            cases.insert(case, result);
        };
        for (case, tokens) in prompts.into_iter().filter(|(case, _)| is_wanted(case)) {
            report(case, bench.prompt(tokens)?);
        }
        for (case, (count, held)) in decodes.into_iter().filter(|(case, _)| is_wanted(case)) {
            report(case, bench.decode(count, held)?);
        }
    }
    ensure!(!cases.is_empty(), "no case matches `{filter}`");
    Ok([cases, loads])
}

struct Bench<'a> {
    weights: &'a RandomModel,
    model: &'a Decoder,
    cache: KvCache,
    rng: SmallRng,
}

impl Bench<'_> {
    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.rng.random_range(100..30_000)).collect()
    }

    fn prompt(&mut self, tokens: usize) -> Result<Value> {
        let mut time = || {
            let (prompt, start) = (self.random_tokens(tokens), Instant::now());
            let sequence = self.cache.add();
            self.model.step_greedy(&mut self.cache, &[(sequence, &prompt)])?;
            self.cache.free(sequence)?;
            Ok(start.elapsed().as_secs_f64())
        };
        time()?;
        let seconds = median(time)?;
        let floor = Floor::new(self.weights, self.model).prompt_seconds(tokens);
        Ok(json!({"tokens_per_s": tokens as f64 / seconds, "share_of_floor": floor / seconds}))
    }

    fn decode(&mut self, count: usize, held: usize) -> Result<Value> {
        let sequences: Vec<_> = (0..count).map(|_| self.cache.add()).collect();
        let prompts = self.random_tokens(count * held);
        self.model.step_greedy(&mut self.cache, &paired(&sequences, &prompts))?;
        let mut next = Vec::new();
        let seconds = median(|| {
            sequences.iter().try_for_each(|&sequence| self.cache.truncate(sequence, held))?;
            next = self.random_tokens(count);
            let mut start = Instant::now();
            for step in 0..WARM_STEPS + STEPS {
                if step == WARM_STEPS {
                    start = Instant::now();
                }
                next = self.model.step_greedy(&mut self.cache, &paired(&sequences, &next))?;
            }
            Ok(start.elapsed().as_secs_f64() / STEPS as f64)
        })?;
        let experts = self.distinct_experts(&sequences, next)?;
        sequences.iter().try_for_each(|&sequence| self.cache.free(sequence))?;

        let floor = Floor::new(self.weights, self.model);
        let floor_seconds = floor.step_seconds(count, held + WARM_STEPS + STEPS / 2, experts);
        let mut result = json!({"tokens_per_s": count as f64 / seconds, "share_of_floor": floor_seconds / seconds});
        if let Some(experts) = experts {
            let uniform = floor.experts_under_uniform_routing(count);
            ensure!(
                (experts / uniform - 1.).abs() < 0.1,
                "a step touches {experts:.1} experts, not about {uniform:.1}"
            );
            result["distinct_experts"] = experts.into();
            result["uniform_distinct_experts"] = uniform.into();
        }
        Ok(result)
    }

    /// The mean over the layers of some further steps. The sum that ranks would share sees all that
    /// is added to the residual stream, and so gives each router's input up to a positive factor.
    fn distinct_experts(
        &mut self,
        sequences: &[SequenceId],
        mut next: Vec<u32>,
    ) -> Result<Option<f64>> {
        let Some(router) = &self.weights.router else { return Ok(None) };
        let on_host = |x: &Tensor| x.to_device(&Device::Cpu)?.to_dtype(DType::F32);
        let (router, routing) =
            (on_host(router)?.t()?, Routing::top_k(self.weights.size("num_experts_per_tok")));
        let mut counts = Vec::new();
        for _ in 0..WARM_STEPS {
            let parts = RefCell::new(Vec::new());
            let watch = |part: &Tensor| {
                on_host(part).map(|copy| parts.borrow_mut().push(copy)).map(|()| part.clone())
            };
            let logits =
                self.model.step_with_sum(&mut self.cache, &paired(sequences, &next), watch)?;
            let mut residual = on_host(
                &self.weights.embedding.index_select(&Tensor::new(next, &Device::Cpu)?, 0)?,
            )?;
            for (index, part) in parts.into_inner().iter().enumerate() {
                residual = (residual + part)?;
                if index % 2 == 0 && index / 2 >= self.weights.dense_layers() {
                    let (_, ids) = ops::route(&residual.matmul(&router)?, &routing, None)?;
                    counts.push(HashSet::<u32>::from_iter(ids.flatten_all()?.to_vec1()?).len());
                }
            }
            next = logits.argmax(1)?.to_vec1()?;
        }
        Ok(Some(counts.iter().sum::<usize>() as f64 / counts.len() as f64))
    }
}

/// Each sequence with its equal share of `tokens`.
fn paired<'a>(sequences: &[SequenceId], tokens: &'a [u32]) -> Vec<(SequenceId, &'a [u32])> {
    sequences.iter().copied().zip(tokens.chunks(tokens.len() / sequences.len())).collect()
}

fn median(mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut times = (0..REPEATS).map(|_| time()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[REPEATS / 2])
}
