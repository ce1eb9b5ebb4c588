//! The ranks' shares of a layer, put together in one process, give the whole layer.

use crate::checkpoint::fixture::{
    Fixture, LAYER, MOE, Names, WAYS, Way, ensure_warns, fp8_block_config, groups_config,
    modelopt_config,
};
use crate::layers::model::{
    BF16, BLOCK, CHANNEL, Expert, MXFP4, MXFP8, Matrix, NVFP4, STATIC, Scheme, Stored, tokens,
};
use crate::support::{Cases, ensure_close, ensure_refused, for_all, randn, values};
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fp8::{
    ActivationPolicy, DenseMoe, Format, GatedMlp, MoeConfig, MoeSplit, QuantConfig, QuantLinear,
    Routing, Shard, SparseMoe,
};
use candle_nn::{Activation, VarBuilder};
use proptest::prelude::{Strategy, prop_oneof};
use serde_json::json;

on_every_device!(
    column_shards_of_fused_and_packed_parts,
    row_shards_sum_to_the_layer_with_one_bias,
    moe_shards_by_width_and_by_expert,
    mlp_shards_inside_blocks_keep_their_biases
);

/// The whole layer has the same weights, so only the order of the sums differs.
const BOUND: f64 = 1e-4;

/// Runs `body` on a checkpoint of every format, stored or quantized on load, that `fill` makes.
fn for_each_format(
    device: &Device,
    fill: impl Fn(Fixture, Scheme) -> Result<Fixture>,
    body: impl Fn(&QuantConfig, VarBuilder) -> Result<()>,
) -> Result<()> {
    let mut cases = Cases::default();
    for (scheme, config, on_load) in [
        (BLOCK, fp8_block_config(), None),
        (CHANNEL, modelopt_config("FP8_PER_CHANNEL_PER_TOKEN"), None),
        (STATIC, modelopt_config("FP8"), None),
        (MXFP8, modelopt_config("MXFP8"), None),
        (NVFP4, modelopt_config("NVFP4"), None),
        (MXFP4, modelopt_config("MXFP4"), None),
        (BF16, json!(null), None),
        (BF16, json!(null), Some(Format::FP8_BLOCK)),
        (BF16, json!(null), Some(Format::Nvfp4)),
    ] {
        let dir = fill(Fixture::new(config), scheme)?.write()?;
        for way in &WAYS[..2] {
            cases.check(format!("{}, on load {on_load:?}, {way:?}", scheme.0), || {
                let (quant, vb) = way.open(dir.path(), DType::F32, device)?;
                body(
                    &quant
                        .with_policy(ActivationPolicy::Unquantized)
                        .with_quantize_on_load(on_load),
                    vb,
                )
            });
        }
    }
    cases.finish()
}

fn shards(world: usize) -> impl Iterator<Item = Shard> {
    (0..world).map(move |rank| Shard::new(rank, world).expect("the rank is below the world size"))
}

fn sum_over(world: usize, partial: impl Fn(Shard) -> Result<Tensor>) -> Result<Tensor> {
    Ok(Tensor::stack(&shards(world).map(partial).collect::<Result<Vec<_>>>()?, 0)?
        .to_device(&Device::Cpu)?
        .sum(0)?)
}

fn with_biased_layer(
    fixture: Fixture,
    name: &str,
    scheme: Scheme,
    (rows, cols): (usize, usize),
) -> Result<Fixture> {
    let matrix = Matrix::random(scheme, rows, cols, name.len() as u64)?;
    Ok(fixture
        .with_layer(name, &matrix, Names::ModelOpt)?
        .with(format!("{name}.bias"), &randn(rows, 1)?))
}

/// Four ranks cut the queries inside blocks, and pairs of them share a head of keys.
fn column_shards_of_fused_and_packed_parts(device: &Device) -> Result<()> {
    let (hidden, queries, keys) = (160, 768, 80);
    let fill = |fixture, scheme| {
        let fixture = with_biased_layer(fixture, "q", scheme, (queries, hidden))?;
        let fixture = with_biased_layer(fixture, "key", scheme, (keys, hidden))?;
        with_biased_layer(fixture, "packed", scheme, (keys + queries, hidden))
    };
    let x = tokens(5, hidden, DType::F32)?.to_device(device)?;
    for_each_format(device, fill, |quant, vb| {
        let load = |of_keys, of_queries| {
            let parts = [("key", keys, of_keys), ("q", queries, of_queries)];
            let fused = QuantLinear::load_column_shard(hidden, &parts, quant, vb.clone())?;
            let packed = QuantLinear::load_packed_shard(
                hidden,
                &[(keys, of_keys), (queries, of_queries)],
                quant,
                vb.pp("packed"),
            )?;
            Tensor::stack(&[x.apply(&fused)?, x.apply(&packed)?], 0)?.to_device(&Device::Cpu)
        };
        let whole = load(Shard::WHOLE, Shard::WHOLE)?;
        shards(4).try_for_each(|shard| {
            let (rank, pair) = (shard.rank(), shard.rank() / 2);
            let expected =
                [whole.narrow(2, pair * 40, 40)?, whole.narrow(2, keys + rank * 192, 192)?];
            ensure_close(&load(Shard::new(pair, 2)?, shard)?, &Tensor::cat(&expected, 2)?, BOUND)
        })
    })
}

fn row_shards_sum_to_the_layer_with_one_bias(device: &Device) -> Result<()> {
    let (rows, cols) = (200, 768);
    let x = tokens(5, cols, DType::F32)?.to_device(device)?;
    for_each_format(
        device,
        |fixture, scheme| with_biased_layer(fixture, LAYER, scheme, (rows, cols)),
        |quant, vb| {
            let whole = QuantLinear::load(cols, rows, quant, vb.pp(LAYER))?;
            [2, 4, 8].into_iter().try_for_each(|world| {
                let sum = sum_over(world, |shard| {
                    let layer =
                        QuantLinear::load_row_shard(cols, rows, shard, quant, vb.pp(LAYER))?;
                    ensure!(
                        layer.has_bias() && layer.weight_bytes() * world < 2 * whole.weight_bytes(),
                        "{layer:?}"
                    );
                    Ok(x.narrow(1, shard.rank() * cols / world, cols / world)?.apply(&layer)?)
                });
                ensure_close(&sum?, &x.apply(&whole)?, BOUND)
            })
        },
    )
}

/// Four ranks cut the width into 72 columns, which is inside a block of every format.
fn moe_shards_by_width_and_by_expert(device: &Device) -> Result<()> {
    let (hidden, width, shared_width) = (128, 288, 192);
    let fill = |fixture: Fixture, scheme| {
        let shared = Expert::random(scheme, hidden, shared_width, 9)?;
        fixture.with_moe(&Expert::many(scheme, 6, hidden, width)?, Names::ModelOpt)?.with_mlp(
            &format!("{MOE}.shared_experts"),
            &shared,
            Names::ModelOpt,
        )
    };
    let config = MoeConfig::new(hidden, width, 6, Routing::top_k(3).with_renormalize(true))
        .with_shared_width(shared_width);
    let x = tokens(11, hidden, DType::F32)?.to_device(device)?;
    for_each_format(device, fill, |quant, vb| {
        let whole = x.apply(&SparseMoe::load(&config, quant, vb.pp(MOE))?)?;
        for split in [MoeSplit::Width, MoeSplit::Experts] {
            let share = |shard| config.clone().with_split(split(shard));
            let sparse = |shard| {
                ensure_warns(&[], || {
                    Ok(x.apply(&SparseMoe::load(&share(shard), quant, vb.pp(MOE))?)?)
                })
            };
            ensure_close(&sum_over(4, sparse)?, &whole, BOUND)?;
            let dense = |shard| Ok(x.apply(&DenseMoe::load(&share(shard), quant, vb.pp(MOE))?)?);
            ensure_close(&sum_over(2, dense)?, &whole, BOUND)?;
        }
        Ok(())
    })
}

/// Shares of 192, 96 and 48 columns have a cut block first, last, at both ends, or nothing else.
fn mlp_shards_inside_blocks_keep_their_biases(device: &Device) -> Result<()> {
    let (hidden, width) = (160, 384);
    let fill = |fixture, scheme| {
        let fixture = with_biased_layer(fixture, "gate_proj", scheme, (width, hidden))?;
        let fixture = with_biased_layer(fixture, "up_proj", scheme, (width, hidden))?;
        with_biased_layer(fixture, "down_proj", scheme, (hidden, width))
    };
    let x = tokens(5, hidden, DType::F32)?.to_device(device)?;
    for_each_format(device, fill, |quant, vb| {
        let run = |shard| {
            let mlp =
                GatedMlp::load_shard(hidden, width, Activation::Silu, shard, quant, vb.clone())?;
            Ok(x.apply(&mlp)?)
        };
        let whole = run(Shard::WHOLE)?;
        [2, 4, 8]
            .into_iter()
            .try_for_each(|world| ensure_close(&sum_over(world, run)?, &whole, BOUND))
    })
}

#[test]
fn any_cut_of_any_blocks_gives_the_whole_layer() -> Result<()> {
    let blocks =
        prop_oneof![(1..140usize, 1..140usize), (1..40usize).prop_map(|size| (size, size))];
    let strategy = (blocks, 2..6usize, 1..70usize, 8..150usize);
    for_all(strategy, |((rows, cols), world, share, hidden)| {
        let scheme = Scheme("blocks", Stored::Scaled(Format::Fp8Block { rows, cols }), BLOCK.2);
        let (width, experts) = (world * share, Expert::many(scheme, 2, hidden, world * share)?);
        let config = json!({"quant_method": "fp8", "weight_block_size": [rows, cols]});
        let dir = Fixture::new(config).with_moe(&experts, Names::DeepSeek)?.write()?;
        let (quant, vb) = Way::OwnBackend.open(dir.path(), DType::F32, &Device::Cpu)?;
        let quant = quant.with_policy(ActivationPolicy::Unquantized);
        let x = tokens(5, hidden, DType::F32)?;
        let run = |shard| {
            let config = MoeConfig::new(hidden, width, 2, Routing::top_k(2));
            let config = config.with_split(MoeSplit::Width(shard));
            ensure_warns(&[], || Ok(x.apply(&SparseMoe::load(&config, &quant, vb.pp(MOE))?)?))
        };
        ensure_close(&sum_over(world, run)?, &run(Shard::WHOLE)?, BOUND)
    })
}

#[test]
fn an_impossible_cut_names_the_rank_counts_that_work() -> Result<()> {
    let config = groups_config(json!({"NVFP4": ["Linear"]}));
    let fixture =
        Fixture::of_layer(config, &Matrix::random(NVFP4, 10, 96, 0)?, Names::CompressedTensors)?;
    let fixture = fixture.with_moe(&Expert::many(NVFP4, 3, 32, 32)?, Names::CompressedTensors)?;
    ensure_refused(Shard::new(2, 2), &["rank 2 of 2"])?;
    fixture.for_each_way(ActivationPolicy::Auto, &Device::Cpu, |quant, vb| {
        shards(4).try_for_each(|shard| {
            let rows = QuantLinear::load_row_shard(96, 10, shard, quant, vb.pp(LAYER));
            ensure_refused(rows, &[LAYER, "blocks of 16", "[1, 2, 3, 6]"])?;
            let columns =
                QuantLinear::load_column_shard(96, &[(LAYER, 10, shard)], quant, vb.clone());
            ensure_refused(columns, &[LAYER, "[1, 2, 5, 10]"])?;
            let moe = |split| {
                SparseMoe::load(
                    &MoeConfig::new(32, 32, 3, Routing::top_k(1)).with_split(split),
                    quant,
                    vb.pp(MOE),
                )
            };
            ensure_refused(moe(MoeSplit::Experts(shard)), &["3 experts", "1 to 3"])?;
            ensure_refused(moe(MoeSplit::Width(shard)), &["down_proj", "1 to 2"])
        })
    })
}

/// Counts the bytes that a loader takes from the backend behind it.
struct Metered(VarBuilder<'static>, std::sync::Arc<std::sync::atomic::AtomicUsize>);

impl candle_nn::var_builder::SimpleBackend for Metered {
    fn get(
        &self,
        _: candle_core::Shape,
        name: &str,
        _: candle_nn::Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> candle_core::Result<Tensor> {
        let tensor = self.0.get_unchecked_dtype(name, dtype)?;
        // A broadcast tensor stands for a header, and has one element behind it.
        let elements = if tensor.is_contiguous() { tensor.elem_count() } else { 1 };
        self.1.fetch_add(
            elements * tensor.dtype().size_in_bytes(),
            std::sync::atomic::Ordering::Relaxed,
        );
        Ok(tensor)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

#[test]
fn the_own_backend_reads_only_a_ranks_share() -> Result<()> {
    let matrix = Matrix::random(BLOCK, 256, 1024, 0)?;
    let dir = Fixture::of_layer(fp8_block_config(), &matrix, Names::DeepSeek)?.write()?;
    let (quant, vb) = Way::OwnBackend.open(dir.path(), DType::F32, &Device::Cpu)?;
    let bytes = std::sync::Arc::default();
    let vb = VarBuilder::from_backend(
        Box::new(Metered(vb, std::sync::Arc::clone(&bytes))),
        DType::F32,
        Device::Cpu,
    );
    let layer = QuantLinear::load_row_shard(1024, 256, Shard::new(5, 8)?, &quant, vb.pp(LAYER))?;
    let read = bytes.load(std::sync::atomic::Ordering::Relaxed);
    ensure!((256 * 128..256 * 129).contains(&read), "{read} bytes were read");
    ensure!(values(&tokens(1, 128, DType::F32)?.apply(&layer)?)?.iter().any(|&value| value != 0.));
    Ok(())
}
