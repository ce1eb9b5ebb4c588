//! Seeded damage to configs and checkpoints gives an error or a layer: no panic and no hang.
//!
//! `CANDLE_FP8_MUTATIONS=100000` sets the number of cases.

use crate::checkpoint::fixture::{
    Fixture, LAYER, MOE, Names, Raw, WAYS, fp8_static_config, groups_config, modelopt_config,
};
use crate::layers::model::{
    BF16, BLOCK, CHANNEL, Expert, Input, MXFP4, MXFP8, Matrix, NVFP4, POLICIES, STATIC, Scheme,
    Stored,
};
use crate::support::{FORMATS, randn};
use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::{Format, MoeConfig, MoeSplit, QuantLinear, Routing, Shard, SparseMoe};
use rand::prelude::*;
use safetensors::Dtype;
use serde_json::{Value, json};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

const SIZE: usize = 64;
const ODD_SIZES: [usize; 10] = [0, 1, 2, 3, 16, 32, 65, 1 << 24, 1 << 40, usize::MAX];

pub fn count() -> Result<u64> {
    Ok(std::env::var("CANDLE_FP8_MUTATIONS").map_or(Ok(2000), |count| count.parse())?)
}

fn seeds() -> Result<Vec<Fixture>> {
    let args = |bits: u8, strategy: &str, group: Option<u8>, dynamic: Value| json!({"type": "float", "num_bits": bits, "strategy": strategy, "group_size": group, "dynamic": dynamic, "symmetric": true});
    let group = |weights: Value, inputs: Value| {
        let mut config = groups_config(
            json!({"a": {"targets": ["re:.*proj$"], "weights": weights, "input_activations": inputs}, "FP8": ["model.other"]}),
        );
        (config["format"], config["transform_config"]) = ("mixed-precision".into(), json!({}));
        config
    };
    let blocks =
        Scheme(BLOCK.0, Stored::Scaled(Format::Fp8Block { rows: 48, cols: 32 }), Input::Unrounded);
    let (nvfp4, mxfp4) = (
        args(4, "tensor_group", Some(16), json!("local")),
        args(4, "group", Some(32), json!(true)),
    );
    let mixed = json!({"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {MOE: {"quant_algo": "NVFP4"}}}});
    let table = [
        (
            blocks,
            json!({"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [48, 32]}),
            Names::DeepSeek,
        ),
        (STATIC, fp8_static_config(), Names::ModelOpt),
        (
            CHANNEL,
            json!({"quant_method": "fbgemm_fp8", "activation_scale_ub": 8.}),
            Names::ModelOpt,
        ),
        (
            CHANNEL,
            group(args(8, "channel", None, json!(false)), args(8, "group", Some(16), json!(true))),
            Names::CompressedTensors,
        ),
        (NVFP4, group(nvfp4.clone(), nvfp4), Names::CompressedTensors),
        (MXFP4, group(mxfp4.clone(), mxfp4), Names::CompressedTensors),
        (MXFP8, modelopt_config("MXFP8"), Names::ModelOpt),
        (NVFP4, mixed, Names::ModelOpt),
        (BF16, json!(null), Names::ModelOpt),
    ];
    let mut seeds = Vec::new();
    for (scheme, config, names) in table {
        let fixture = Fixture::of_layer(config, &Matrix::random(scheme, SIZE, SIZE, 0)?, names)?
            .with(format!("{LAYER}.bias"), &randn(SIZE, 0)?);
        let separate = fixture.with_moe(&Expert::many(scheme, 2, SIZE, SIZE)?, names)?;
        seeds.extend([as_stacks(separate.clone()), separate]);
    }
    Ok(seeds)
}

/// Two copies of the first expert, as stacks.
fn as_stacks(mut fixture: Fixture) -> Fixture {
    fixture.tensors.retain(|name, _| !name.contains("experts.1."));
    for (_, raw) in fixture.tensors.iter_mut().filter(|(name, _)| name.contains("experts.0.")) {
        raw.dims.insert(0, 2);
        raw.bytes = raw.bytes.repeat(2);
    }
    fixture.renamed("experts.0.", "experts.")
}

fn pick<T: Clone>(rng: &mut SmallRng, choices: &[T]) -> T {
    choices[rng.random_range(..choices.len())].clone()
}

fn mutate_json(rng: &mut SmallRng, value: &mut Value) {
    let words = [
        "",
        "fp8",
        "mxfp8",
        "modelopt",
        "NVFP4",
        "static",
        "dynamic",
        "local",
        "block",
        "group",
        "tensor",
        "token",
        "0x0",
        "16x16",
        "re:(a*)*b",
        "re:[",
    ];
    let children: Vec<&mut Value> = match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    if rng.random_bool(0.9)
        && let Some(child) = children.into_iter().choose(rng)
    {
        return mutate_json(rng, child);
    }
    *value = match rng.random_range(0..8) {
        0 => Value::Null,
        1 | 2 => pick(rng, &ODD_SIZES).into(),
        3 => pick(
            rng,
            &[json!(-1), json!(4), json!(8), json!(0.5), json!(1e300), json!(true), json!(false)],
        ),
        4 => json!([pick(rng, &ODD_SIZES), pick(rng, &ODD_SIZES)]),
        5 => {
            json!({pick(rng, &["weights", "block_structure", "quant_algo", "group_size", "quantization"]): value.take()})
        }
        _ => pick(rng, &words).into(),
    };
}

fn mutate_tensor(rng: &mut SmallRng, fixture: &mut Fixture) {
    use Dtype::{BF16, BOOL, F8_E4M3, F8_E5M2, F8_E8M0, F16, F32, F64, I8, I32, I64, U8, U16};
    let Some(name) = fixture.tensors.keys().choose(rng).cloned() else { return };
    let Some(mut raw) = fixture.tensors.remove(&name) else { return };
    let Raw { dtype, dims, bytes } = &mut raw;
    match rng.random_range(0..8) {
        0 => return,
        1 => {
            let suffixes = [
                "weight",
                "weight_packed",
                "weight_scale",
                "weight_scale_inv",
                "weight_scale_2",
                "weight_global_scale",
                "input_scale",
                "bias",
                "weight_zero_point",
                "e_score_correction_bias",
            ];
            let sibling = format!(
                "{}.{}",
                name.rsplit_once('.').map_or("", |(layer, _)| layer),
                pick(rng, &suffixes)
            );
            fixture
                .tensors
                .insert(sibling, Raw { dtype: *dtype, dims: dims.clone(), bytes: bytes.clone() });
        }
        2 => {
            *dtype = pick(
                rng,
                &[BF16, BOOL, F8_E4M3, F8_E5M2, F8_E8M0, F16, F32, F64, I8, I32, I64, U8, U16],
            )
        }
        3 => {
            *dims = (0..rng.random_range(0..4)).map(|_| pick(rng, &[0, 1, 2, 4, 32, 64])).collect()
        }
        4 => dims.insert(rng.random_range(..=dims.len()), rng.random_range(0..3)),
        5 => bytes.fill(pick(rng, &[0, 1, 0x7f, 0x80, 0xff])),
        _ => bytes
            .iter_mut()
            .choose_multiple(rng, 3)
            .into_iter()
            .for_each(|byte| *byte = rng.random()),
    }
    bytes.resize(dims.iter().product::<usize>() * dtype.bitsize() / 8, 0x3c);
    fixture.tensors.insert(name, raw);
}

/// Harms the start of a file, where its JSON is.
fn mutate_bytes(rng: &mut SmallRng, bytes: &mut Vec<u8>) {
    let at = rng.random_range(..bytes.len().min(2000));
    match rng.random_range(0..4) {
        0 => bytes.truncate(at),
        1 => bytes[at] = rng.random(),
        _ => {
            let digit = bytes[at..].iter_mut().find(|byte| byte.is_ascii_digit());
            digit.into_iter().for_each(|digit| *digit = rng.random_range(b'0'..=b'9'));
        }
    }
}

fn write_mutant(rng: &mut SmallRng, mut fixture: Fixture, dir: &Path) -> Result<()> {
    for _ in 0..rng.random_range(1..3) {
        if rng.random() {
            mutate_json(rng, &mut fixture.config)
        } else {
            mutate_tensor(rng, &mut fixture)
        }
    }
    let config = json!({"quantization_config": fixture.config}).to_string().into_bytes();
    let mut files = vec![("config.json", config), ("model.safetensors", fixture.safetensors()?)];
    if rng.random_bool(0.2) {
        let entries = fixture.tensors.keys().map(|name| (name.clone(), json!("model.safetensors")));
        let mut index = json!({"weight_map": serde_json::Map::from_iter(entries)});
        if rng.random() {
            mutate_json(rng, &mut index);
        }
        files.push(("model.safetensors.index.json", index.to_string().into_bytes()));
    }
    for (file, mut bytes) in files {
        if rng.random_bool(0.08) {
            mutate_bytes(rng, &mut bytes);
        }
        std::fs::write(dir.join(file), bytes)?;
    }
    Ok(())
}

/// How many of the three kinds of reader got through. Sizes are now and then absurd too.
fn load_and_run(rng: &mut SmallRng, dir: &Path) -> candle_core::Result<usize> {
    let (quant, vb) = pick(rng, &WAYS).open(dir, DType::BF16, &Device::Cpu)?;
    let quant = quant
        .with_policy(pick(rng, &POLICIES))
        .with_quantize_on_load(rng.random_bool(0.5).then(|| pick(rng, &FORMATS)));
    let mut size = |usual| if rng.random_bool(0.03) { pick(rng, &ODD_SIZES) } else { usual };
    let [hidden, width, experts, top_k, world, shared] = [SIZE, SIZE, 2, 1, 2, 0].map(&mut size);
    let shard =
        if rng.random() { Shard::WHOLE } else { Shard::new(world.saturating_sub(1), world)? };
    let split = pick(rng, &[MoeSplit::Width(shard), MoeSplit::Experts(shard)]);
    let config = MoeConfig::new(hidden, width, experts, Routing::top_k(top_k))
        .with_shared_width(shared)
        .with_split(split);
    let x = candle_core::Tensor::ones((2, SIZE), DType::BF16, &Device::Cpu)?;
    let linear = QuantLinear::load_row_shard(hidden, width, shard, &quant, vb.pp(LAYER));
    let outcomes = [
        linear.and_then(|layer| x.narrow(1, 0, SIZE / shard.world())?.apply(&layer)),
        SparseMoe::load(&config, &quant, vb.pp(MOE)).and_then(|layer| x.apply(&layer)),
        quant
            .get_plain((width, hidden), "weight", &vb.pp(LAYER))
            .and(vb.pp(LAYER).get_unchecked("weight")),
    ];
    Ok(outcomes.iter().flatten().count())
}

#[test]
fn damaged_checkpoints_are_refused_or_run() -> Result<()> {
    let (count, seeds) = (count()?, seeds()?);
    let (mut ran, mut slowest) = (0, Duration::ZERO);
    for case in 0..count {
        let mut rng = SmallRng::seed_from_u64(case);
        let seed = pick(&mut rng, &seeds);
        let dir = tempfile::tempdir()?;
        write_mutant(&mut rng, seed, dir.path())?;
        let start = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(|| load_and_run(&mut rng, dir.path())));
        let Ok(outcome) = outcome else { anyhow::bail!("case {case} panicked") };
        ran += u64::from(outcome.is_ok_and(|readers| readers == 3));
        slowest = slowest.max(start.elapsed());
    }
    println!("{count} cases, of which {ran} ran in full; the slowest took {slowest:?}");
    ensure!(
        ran > count / 20 && ran < count,
        "{ran} of {count} ran: the mutations reach too little"
    );
    Ok(())
}
