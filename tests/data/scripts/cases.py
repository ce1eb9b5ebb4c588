"""Every checkpoint that the script can write."""

from dataclasses import replace

import modelopt.torch.quantization as mtq
from assembled import autofp8, fbgemm, fp8_block, mistral, stacked_fp8_block, ue8m0, unchanged
from folders import LINEAR, VOCAB, Case, Json
from producers import BF16, model_free, modelopt, oneshot

# Configurations, in the transformers 4 spelling that the original releases use.

COMMON: Json = dict(
    vocab_size=VOCAB, hidden_size=256, num_hidden_layers=2, hidden_act="silu", rms_norm_eps=1e-6,
    max_position_embeddings=10240, rope_theta=10000.0, tie_word_embeddings=False,
    bos_token_id=1, eos_token_id=2, torch_dtype="bfloat16",
)
GQA = COMMON | dict(num_attention_heads=4, num_key_value_heads=2, head_dim=32)
YARN: Json = dict(type="yarn", factor=40.0, original_max_position_embeddings=256, beta_fast=32.0, beta_slow=1.0)
MLA = COMMON | dict(
    num_attention_heads=4, num_key_value_heads=4, kv_lora_rank=128, qk_nope_head_dim=64, qk_rope_head_dim=32,
    v_head_dim=32, attention_bias=False, first_k_dense_replace=1, moe_layer_freq=1, intermediate_size=256,
    moe_intermediate_size=128, n_routed_experts=8, n_group=4, topk_group=2, num_experts_per_tok=3,
)
MIXTRAL = GQA | dict(
    model_type="mixtral", intermediate_size=128, num_local_experts=4, num_experts_per_tok=2,
    sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5,
)
QWEN3_MOE = GQA | dict(
    model_type="qwen3_moe", intermediate_size=384, moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2,
    norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[], attention_bias=False, rope_theta=1e6,
)
DEEPSEEK_V3 = MLA | dict(
    model_type="deepseek_v3", q_lora_rank=128, n_shared_experts=1, scoring_func="sigmoid", topk_method="noaux_tc",
    norm_topk_prob=True, routed_scaling_factor=2.5, num_nextn_predict_layers=0,
    rope_scaling=YARN | dict(mscale=1.0, mscale_all_dim=1.0),
)
DEEPSEEK_V2 = MLA | dict(
    model_type="deepseek_v2", q_lora_rank=None, n_shared_experts=2, scoring_func="softmax", n_routed_experts=6,
    topk_method="group_limited_greedy", n_group=3, norm_topk_prob=False, routed_scaling_factor=2.0,
    rope_scaling=YARN | dict(mscale=0.707, mscale_all_dim=0.707),
)
LLAMA = GQA | dict(
    model_type="llama", intermediate_size=384, head_dim=64, tie_word_embeddings=True, attention_bias=False,
    mlp_bias=False, rope_theta=5e5, rms_norm_eps=1e-5,
)
GRANITE_MOE = COMMON | dict(
    model_type="granitemoe", num_attention_heads=8, num_key_value_heads=2, intermediate_size=64,
    num_local_experts=6, num_experts_per_tok=3, tie_word_embeddings=True, attention_bias=False,
    attention_multiplier=0.25, embedding_multiplier=1.5, residual_multiplier=0.7, logits_scaling=6.0,
)

# One case for each dialect and producer.
CASES = [
    Case(MIXTRAL, BF16, 1, "top-2 of 4"),
    Case(GRANITE_MOE, BF16, 2, "stacked experts, tied embeddings, four multipliers"),
    Case(DEEPSEEK_V3, fp8_block(shard_size="600KB"), 3, "sharded; ragged last block"),
    Case(QWEN3_MOE | dict(head_dim=64), fp8_block(list_skipped=True), 4, "modules_to_not_convert"),
    Case(MIXTRAL, autofp8(), 5, "ignored_layers"),
    Case(LLAMA, fbgemm(8.0, ["model.layers.1.self_attn.o_proj"]), 6, "tied; the bound clips; one BF16 o_proj"),
    Case(MIXTRAL, oneshot("fp8", {"FP8": LINEAR}), 7, "gate_proj for w1, and so on; BF16 scales"),
    Case(DEEPSEEK_V2, oneshot("fp8-dynamic", {"FP8_DYNAMIC": LINEAR}), 8, "no q_lora_rank; BF16 scales"),
    Case(DEEPSEEK_V3, oneshot("fp8-block", {"FP8_BLOCK": LINEAR}), 9, "ragged last block; BF16 scales"),
    Case(QWEN3_MOE, oneshot("mxfp8", {"MXFP8": LINEAR}), 10, "scales round up from 1.75"),
    Case(QWEN3_MOE | dict(num_experts=8), oneshot("nvfp4", {"NVFP4": LINEAR}, shard_size="500KB"), 11, "sharded"),
    Case(MIXTRAL | dict(num_local_experts=8), model_free("nvfp4a16", "NVFP4A16"), 12, "weights only; one-file index"),
    Case(DEEPSEEK_V2, oneshot("mxfp4", {"MXFP4": LINEAR}), 13, "scales round up from 1.75"),
    Case(
        DEEPSEEK_V3,
        oneshot("fp8-nvfp4", {"FP8_DYNAMIC": [r"re:.*self_attn\..*proj.*"], "NVFP4": [r"re:.*mlp\..*proj$"]}),
        14,
        "two groups: FP8_DYNAMIC attention, NVFP4 experts and dense MLP",
    ),
    Case(MIXTRAL, modelopt("fp8", mtq.FP8_DEFAULT_CFG), 15, "the experts of a layer share their input scales"),
    Case(DEEPSEEK_V3, modelopt("nvfp4", mtq.NVFP4_DEFAULT_CFG), 16, "the experts of a layer share their input scales"),
    Case(QWEN3_MOE, modelopt("mxfp8", mtq.MXFP8_DEFAULT_CFG), 17, "scales always round up; num_local_experts"),
]

# Smaller models for the config keys and the spellings that those leave out.
TINY: Json = dict(hidden_size=64, intermediate_size=64, max_position_embeddings=1024)
TINY_MLA = TINY | dict(kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=32, q_lora_rank=64)
TINY_MLA |= dict(moe_intermediate_size=32, attention_bias=True)
LLAMA3: Json = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
QWEN3_SLIDING = GQA | TINY | dict(
    model_type="qwen3", attention_bias=True, tie_word_embeddings=True, use_sliding_window=True, sliding_window=5,
    max_window_layers=1, rope_scaling=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256),
)
LLAMA3_BIASED = LLAMA | TINY | dict(
    head_dim=32, rope_scaling=LLAMA3, attention_bias=True, mlp_bias=True, hidden_act="gelu_pytorch_tanh"
)
MIXTRAL_SLIDING = MIXTRAL | TINY | dict(
    intermediate_size=32, head_dim=None, sliding_window=7, rope_scaling=dict(type="linear", factor=2.0),
    hidden_act="gelu",
)
QWEN3_MOE_MIXED = QWEN3_MOE | TINY | dict(
    num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3], norm_topk_prob=False, head_dim=16,
    use_sliding_window=True, sliding_window=9,
)
DEEPSEEK_V3_HALVES = DEEPSEEK_V3 | TINY_MLA | dict(
    hidden_size=192, rope_interleave=False, rms_norm_eps=1e-2, norm_topk_prob=False, n_routed_experts=4, n_group=2,
    topk_group=1, num_experts_per_tok=2,
    rope_scaling=YARN | dict(factor=4.0, mscale=1.0, mscale_all_dim=0.5, truncate=False),
)
DEEPSEEK_V2_GREEDY = DEEPSEEK_V2 | TINY_MLA | dict(
    topk_method="greedy", n_routed_experts=4, num_experts_per_tok=2, mlp_bias=True, rope_scaling=None
)
CASES += [
    Case(QWEN3_SLIDING, unchanged(), 18, "a window in one layer; attention bias; plain YaRN; tied"),
    Case(LLAMA3_BIASED, mistral(), 19, "Llama 3's RoPE; attention and MLP bias; tanh GELU"),
    Case(MIXTRAL_SLIDING, replace(unchanged(), name="sliding-bf16"), 20, "a window; linear RoPE; exact GELU"),
    Case(QWEN3_MOE_MIXED, stacked_fp8_block(), 21, "dense and sparse layers; a window; no renormalizing"),
    Case(DEEPSEEK_V3_HALVES, ue8m0(), 22, "E8M0 scales; attention bias; RoPE in halves; a large epsilon"),
    Case(DEEPSEEK_V2_GREEDY, unchanged(), 23, "greedy routing; attention and MLP bias; plain RoPE"),
]
