//! Bad configs and bad prompts.

use super::{Folder, SHIPPED};
use crate::mutation;
use crate::support::{Cases, ensure_close, ensure_refused};
use anyhow::{Context, Result, ensure};
use candle_core::{Device, Error};
use candle_fp8::models::DecoderConfig;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};

const DEEPSEEK: &str = "deepseek_v3-fp8-block";
const MIXTRAL: &str = "mixtral-fp8-static";
const QWEN3: &str = "qwen3-bf16";
const QWEN3_5: &str = "models/qwen3_5_text-biased";
const GEMMA: &str = "models/gemma4_text-sharing";
const GEMMA_MOE: &str = "models/gemma4_text-experts";
const NEMOTRON: &str = "models/nemotron_h-biased";
const MISTRAL4: &str = "models/mistral4-small";

fn keys(folder: &Folder) -> Result<Map<String, Value>> {
    Ok(serde_json::from_slice(&std::fs::read(folder.dir.join("config.json"))?)?)
}

fn edited(folder: &Folder, changes: Value) -> Result<DecoderConfig> {
    let mut config = keys(folder)?;
    config.extend(changes.as_object().context("not an object")?.clone());
    Ok(DecoderConfig::from_json(&Value::from(config).to_string())?)
}

#[test]
fn impossible_and_unknown_configs_are_refused_by_name() -> Result<()> {
    let mut cases = Cases::default();
    for (name, changes, word) in [
        (MIXTRAL, json!({"model_type": "jamba"}), "jamba"),
        (MIXTRAL, json!({"model_type": "hy_v3"}), "cannot run model_type `hy_v3`"),
        (
            "glm4_moe-bf16",
            json!({"rope_parameters": {"partial_rotary_factor": 2}}),
            "partial_rotary_factor",
        ),
        ("qwen2_moe-bf16", json!({"qkv_bias": false}), "q_proj.bias"),
        (MIXTRAL, json!({"model_type": null}), "model_type"),
        (MIXTRAL, json!({"rope_scaling": {"type": "longrope"}}), "longrope"),
        (MIXTRAL, json!({"rope_parameters": {"rope_type": "mrope"}}), "mrope"),
        (MIXTRAL, json!({"rope_scaling": {"type": "linear"}}), "factor"),
        (MIXTRAL, json!({"rope_scaling": {"__float__": "NaN"}}), "`rope_scaling` holds NaN"),
        (MIXTRAL, json!({"rope_theta": 0}), "rope_theta"),
        (MIXTRAL, json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (MIXTRAL, json!({"hidden_act": "quick_gelu"}), "quick_gelu"),
        (MIXTRAL, json!({"num_experts_per_tok": 5}), "num_experts_per_tok"),
        (MIXTRAL, json!({"num_local_experts": 1u64 << 40}), "num_local_experts"),
        (MIXTRAL, json!({"num_hidden_layers": 1u64 << 40}), "num_hidden_layers"),
        (MIXTRAL, json!({"num_hidden_layers": 3}), "model.layers.2"),
        (MIXTRAL, json!({"num_hidden_layers": 0}), "num_hidden_layers"),
        (MIXTRAL, json!({"hidden_size": -256}), "hidden_size"),
        (MIXTRAL, json!({"hidden_size": 1 << 24, "vocab_size": 1 << 24}), "lm_head"),
        (MIXTRAL, json!({"vocab_size": "128"}), "vocab_size"),
        (MIXTRAL, json!({"num_attention_heads": 0}), "num_attention_heads"),
        (MIXTRAL, json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (MIXTRAL, json!({"head_dim": 31}), "even"),
        (MIXTRAL, json!({"sliding_window": 0}), "sliding_window"),
        (MIXTRAL, json!({"rms_norm_eps": -1}), "rms_norm_eps"),
        ("deepseek_v2-bf16", json!({"norm_topk_prob": true}), "norm_topk_prob"),
        (DEEPSEEK, json!({"n_group": 3}), "3 groups"),
        (DEEPSEEK, json!({"topk_group": 5}), "topk_group"),
        (DEEPSEEK, json!({"topk_group": 1}), "top-k"),
        (DEEPSEEK, json!({"n_shared_experts": u64::MAX}), "n_shared_experts"),
        (DEEPSEEK, json!({"scoring_func": "softmax"}), "scoring_func"),
        (DEEPSEEK, json!({"attention_bias": true}), "q_a_proj.bias"),
        ("llama-fp8-mistral", json!({"mlp_bias": false}), "gate_proj.bias"),
        (QWEN3, json!({"model_type": "llama", "mlp_bias": true}), "`mlp_bias` asks"),
        (QWEN3, json!({"attention_bias": false}), "q_proj.bias"),
        (QWEN3, json!({"layer_types": ["full_attention"]}), "layer_types"),
        (QWEN3, json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_attention"),
        (QWEN3, json!({"tie_word_embeddings": false}), "lm_head"),
        (QWEN3_5, json!({"hidden_act": "gelu"}), "hidden_act"),
        (QWEN3_5, json!({"attn_output_gate": false}), "attn_output_gate"),
        (QWEN3_5, json!({"output_gate_type": "sigmoid"}), "output_gate_type"),
        (QWEN3_5, json!({"linear_num_key_heads": 4}), "linear_num_key_heads"),
        (QWEN3_5, json!({"linear_conv_kernel_dim": 100}), "linear_conv_kernel_dim"),
        (QWEN3_5, json!({"layer_types": ["mamba", "sliding_attention"]}), "sliding_attention"),
        (GEMMA, json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        (GEMMA, json!({"num_kv_shared_layers": 3}), "num_kv_shared_layers"),
        (GEMMA, json!({"vocab_size_per_layer_input": 5}), "vocab_size_per_layer_input"),
        (GEMMA, json!({"hidden_size_per_layer_input": 0}), "embed_tokens_per_layer"),
        (GEMMA, json!({"per_layer_config": {"1": {"sliding_window": 3}}}), "sliding_window"),
        (GEMMA, json!({"rope_parameters": {"rope_theta": 1e4}}), "sliding_attention"),
        (GEMMA_MOE, json!({"top_k_experts": 5}), "top_k_experts"),
        (GEMMA_MOE, json!({"enable_moe_block": false}), "layers.0.experts"),
        (GEMMA_MOE, json!({"attention_k_eq_v": false}), "v_proj"),
        (NEMOTRON, json!({"layers_block_type": null, "hybrid_override_pattern": "MX"}), "`x`"),
        (NEMOTRON, json!({"layers_block_type": ["mamba", "moe"]}), "backbone.layers.2"),
        (NEMOTRON, json!({"layers_block_type": []}), "layers_block_type"),
        (NEMOTRON, json!({"mamba_hidden_act": "relu"}), "mamba_hidden_act"),
        (NEMOTRON, json!({"n_groups": 4}), "n_groups"),
        (NEMOTRON, json!({"time_step_limit": [2, 1]}), "time_step_limit"),
        (NEMOTRON, json!({"use_bias": false}), "in_proj.bias"),
        (NEMOTRON, json!({"use_conv_bias": false}), "conv1d.bias"),
        (MISTRAL4, json!({"rope_parameters": {"partial_rotary_factor": 0.25}}), "partial_rotary"),
    ] {
        cases.check(changes.to_string(), || {
            let folder = Folder::shipped(name)?;
            let model = edited(&folder, changes).and_then(|c| folder.load_exact(&c, &Device::Cpu));
            ensure_refused(model.map_err(Error::msg), &[word])
        });
    }
    cases.finish()
}

#[test]
fn a_broken_config_file_is_named() -> Result<()> {
    let dir = tempfile::tempdir()?;
    ensure_refused(DecoderConfig::from_dir(&dir), &["config.json"])?;
    std::fs::write(dir.path().join("config.json"), r#"{"model_type": "#)?;
    ensure_refused(DecoderConfig::from_dir(&dir), &["config.json", "JSON"])?;
    std::fs::write(dir.path().join("config.json"), "version https://git-lfs.github.com/spec/v1")?;
    ensure_refused(DecoderConfig::from_dir(&dir), &["config.json", "Git LFS"])?;
    std::fs::write(dir.path().join("config.json"), "\u{feff}{\"model_type\": \"llama\"}")?;
    ensure!(DecoderConfig::from_dir(&dir)?.layers() == 32);
    Ok(())
}

#[test]
fn other_spellings_of_a_config_give_the_same_logits() -> Result<()> {
    let yarn =
        json!({"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 256});
    let mut cases = Cases::default();
    for (name, changes) in [
        (MIXTRAL, json!({"rope_theta": 5, "rope_parameters": {"rope_theta": 1e6}})),
        (MIXTRAL, json!({"rope_scaling": {"type": "dynamic", "factor": 2}})),
        (MIXTRAL, json!({"sliding_window": 24, "max_position_embeddings": u64::MAX})),
        (MIXTRAL, json!({"tie_word_embeddings": true, "logits_scaling": 8})),
        (MIXTRAL, json!({"model_type": "Mixtral", "hidden_act": " SiLU", "hidden_size": 256.0})),
        (DEEPSEEK, json!({"model_type": "kimi_k2"})),
        (
            "mistral-bf16",
            json!({"model_type": "ministral", "layer_types": vec!["sliding_attention"; 2]}),
        ),
        ("minimax_m2-bf16", json!({"rope_parameters": null, "partial_rotary_factor": 0.25})),
        ("gpt_oss-mxfp4", json!({"layer_types": null})),
        ("qwen2_moe-bf16", json!({"layer_types": null})),
        ("qwen2-bf16", json!({"layer_types": null})),
        (QWEN3_5, json!({"layer_types": null, "full_attention_interval": 2})),
        (QWEN3_5, json!({"rope_parameters": null, "output_gate_type": "swish"})),
        (GEMMA, json!({"rope_parameters": null, "use_bidirectional_attention": "vision"})),
        (GEMMA_MOE, json!({"layer_types": null})),
        (NEMOTRON, json!({"layers_block_type": null, "hybrid_override_pattern": "ME*-M"})),
        (NEMOTRON, json!({"layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"]})),
        (NEMOTRON, json!({"num_hidden_layers": 2, "n_groups": 1, "mamba_n_groups": 3})),
        (QWEN3, json!({"rope_scaling": null, "rope_parameters": yarn})),
        (
            QWEN3,
            json!({"max_window_layers": 0, "layer_types": ["full_attention", "sliding_attention"]}),
        ),
    ] {
        cases.check(changes.to_string(), || {
            let folder = Folder::shipped(name)?;
            let model = folder.load_exact(&edited(&folder, changes)?, &Device::Cpu)?;
            ensure_close(&folder.one_pass(&model)?, &folder.logits, 1e-4)
        });
    }
    cases.finish()
}

#[test]
fn gemmas_global_layers_may_have_keys_of_their_own() -> Result<()> {
    let folder = Folder::shipped(GEMMA_MOE)?;
    let mut config = keys(&folder)?;
    config.remove("per_layer_config").context("no per_layer_config")?;
    let mut config = Value::from(config);
    (config["global_head_dim"], config["num_global_key_value_heads"]) = (32.into(), 1.into());
    let model = folder.load_exact(&DecoderConfig::from_json(&config.to_string())?, &Device::Cpu)?;
    ensure_close(&folder.one_pass(&model)?, &folder.logits, 1e-4)
}

#[test]
fn an_unknown_family_is_told_only_those_that_the_decoder_runs() -> Result<()> {
    let read = |family: &str| DecoderConfig::from_json(&json!({"model_type": family}).to_string());
    let message = read("jamba").err().context("it is read")?.to_string();
    let (_, listed) = message.split_once("one of ").context("nothing is listed")?;
    ensure!(listed.contains("mixtral"), message);
    for family in listed.lines().take(1).flat_map(|line| line.split(", ")) {
        let error = read(family).err().map(|error| error.to_string()).unwrap_or_default();
        ensure!(!error.contains("model_type"), "{family} is listed, but: {error}");
    }
    Ok(())
}

/// JSON pointers to the numbers under `value`, with the key of each.
fn numbers(value: &Value, at: &str) -> Vec<(String, String)> {
    let under = |(key, child): (&String, &Value)| match child {
        Value::Number(_) => vec![(format!("{at}/{key}"), key.clone())],
        _ => numbers(child, &format!("{at}/{key}")),
    };
    value.as_object().into_iter().flatten().flat_map(under).collect()
}

#[test]
fn a_number_that_is_not_finite_is_named_unless_its_key_is_unused() -> Result<()> {
    let older_spellings = [
        (QWEN3, json!({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 9}})),
        ("minimax_m2-bf16", json!({"rope_parameters": null, "rotary_dim": 4})),
    ];
    let mut cases = Cases::default();
    let mut check = |clean: Value| {
        let read = |text: String| DecoderConfig::from_json(&text).map(|read| format!("{read:?}"));
        for (pointer, key) in numbers(&clean, "") {
            for number in ["NaN", "-Infinity"] {
                cases.check(format!("{}: {pointer} = {number}", clean["model_type"]), || {
                    let mut config = clean.clone();
                    *config.pointer_mut(&pointer).context("no key")? = "HERE".into();
                    match read(config.to_string().replace("\"HERE\"", number)) {
                        Ok(found) => ensure!(found == read(clean.to_string())?, "it is dropped"),
                        refused => ensure_refused(refused, &[&format!("`{key}` holds {number}")])?,
                    }
                    Ok(())
                });
            }
        }
    };
    for (name, changes) in older_spellings {
        let mut config = keys(&Folder::shipped(name)?)?;
        config.extend(changes.as_object().context("not an object")?.clone());
        check(config.into());
    }
    for entry in std::fs::read_dir(SHIPPED)?.chain(std::fs::read_dir("tests/data/models")?) {
        let dir = entry?.path();
        if dir.join("config.json").exists() {
            check(keys(&Folder::open(&dir)?)?.into());
        }
    }
    cases.finish()
}

#[test]
fn scaling_that_is_pasted_into_a_config_keeps_its_angles_and_lengthens_its_context() -> Result<()> {
    let folder = Folder::shipped("minimax_m2-bf16")?;
    let logits =
        |changes| folder.one_pass(&folder.load_exact(&edited(&folder, changes)?, &Device::Cpu)?);
    let angles = json!({"rope_type": "default", "rope_theta": 300, "partial_rotary_factor": 0.5});
    for kind in ["yarn", "linear", "llama3"] {
        let scaling = json!({
            "rope_type": kind, "factor": 4, "original_max_position_embeddings": 8,
            "low_freq_factor": 1, "high_freq_factor": 4,
        });
        let mut both = scaling.clone();
        (both["rope_theta"], both["partial_rotary_factor"]) = (300.into(), 0.5.into());
        let pasted = json!({"max_position_embeddings": 8, "rope_parameters": angles, "rope_scaling": scaling});
        ensure!(edited(&folder, pasted.clone())?.context() == 32, "the context of {kind}");
        let expected = logits(json!({"max_position_embeddings": 32, "rope_parameters": both}))?;
        ensure_close(&logits(pasted)?, &expected, 1e-6)?;
    }
    Ok(())
}

/// Within the context neither type moves an angle, and DeepSeek's scores grow by the same factor.
#[test]
fn dynamic_rope_scales_deepseeks_scores() -> Result<()> {
    let folder = Folder::shipped("deepseek_v2-bf16")?;
    let logits = |mut rope: Value| {
        (rope["factor"], rope["mscale_all_dim"]) = (8.into(), 1.into());
        let config = edited(&folder, json!({"rope_scaling": rope}))?;
        folder.one_pass(&folder.load_exact(&config, &Device::Cpu)?)
    };
    let all_kept = json!({"type": "llama3", "low_freq_factor": 1e-9, "high_freq_factor": 2e-9});
    ensure_close(&logits(json!({"type": "dynamic"}))?, &logits(all_kept)?, 1e-6)
}

#[test]
fn a_bad_prompt_is_refused_and_changes_nothing() -> Result<()> {
    let folder = Folder::shipped(MIXTRAL)?;
    let config = edited(&folder, json!({"max_position_embeddings": 24}))?;
    let model = folder.load_exact(&config, &Device::Cpu)?;
    let mut sequence = model.sequence()?;
    ensure_refused(sequence.forward(&[]), &["no tokens"])?;
    ensure_refused(sequence.forward(&[1, 128]), &["128", "vocabulary"])?;
    ensure_refused(sequence.forward(&[u32::MAX]), &["vocabulary"])?;
    ensure_refused(sequence.forward(&[1; 25]), &["25 tokens", "max_position_embeddings"])?;
    ensure_close(&sequence.forward(&folder.tokens)?, &folder.logits, 1e-4)?;
    ensure_refused(sequence.forward_last(&[1]), &["25 tokens"])
}

/// A config with odd values is refused or runs: it never panics, hangs or exhausts memory.
#[test]
fn mutated_configs_are_refused_or_run() -> Result<()> {
    let odd = json!([
        null,
        true,
        false,
        0,
        1,
        2,
        3,
        64,
        -1,
        0.5,
        1e-50,
        1e300,
        1 << 24,
        u64::MAX,
        "",
        [],
        [0],
        {}
    ]);
    let odd = odd.as_array().context("not a list")?;
    let (mut rng, mut ran, mut refused) = (SmallRng::seed_from_u64(0), 0, 0);
    let older = [QWEN3, "qwen3_moe-fp8-stacked", "deepseek_v2-bf16", "deepseek_v3-fp8-ue8m0"];
    for name in older.into_iter().chain([QWEN3_5, GEMMA, GEMMA_MOE, NEMOTRON]) {
        let folder = Folder::shipped(name)?;
        let clean = keys(&folder)?;
        let mut paths: Vec<String> = clean.keys().map(|key| format!("/{key}")).collect();
        let rope = clean.get("rope_scaling").and_then(Value::as_object);
        paths.extend(rope.into_iter().flatten().map(|(key, _)| format!("/rope_scaling/{key}")));
        for _ in 0..mutation::count()? / 4 {
            let mut config = Value::from(clean.clone());
            for _ in 0..rng.random_range(1..=2) {
                if let Some(value) = config.pointer_mut(paths.choose(&mut rng).context("no key")?) {
                    *value = odd.choose(&mut rng).context("no value")?.clone();
                }
            }
            let model = edited(&folder, config).and_then(|c| folder.load_exact(&c, &Device::Cpu));
            match model.and_then(|model| Ok(model.sequence()?.forward(&[0, 1, 2])?)) {
                Ok(_) => ran += 1,
                Err(_) => refused += 1,
            }
        }
    }
    ensure!(ran > 100 && refused > 100, "{ran} ran and {refused} were refused");
    Ok(())
}
