"""Writes whole models of the families with recurrent layers, Gemma 4 and their peers, with transformers' logits.

python models.py OUT [--more]       (torch and transformers 5.27; CPU only)

With --more it writes further sizes and settings in place of the shipped ones.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from families import Keys, checkpoint, write
from safetensors.torch import save_file

TOKENS, VOCAB = 72, 128
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
BASE: Keys = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
DELTA = BASE | dict(
    layer_types=[LINEAR, FULL],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=16,
    linear_value_head_dim=8,
)
MOE: Keys = dict(moe_intermediate_size=16, num_experts_per_tok=2)
QWEN_MOE = MOE | dict(num_experts=4, shared_expert_intermediate_size=32)
ROUTED = MOE | dict(n_routed_experts=4, routed_scaling_factor=1.5)
GEMMA = BASE | dict(layer_types=[SLIDING, FULL], sliding_window=9, global_head_dim=32, hidden_size_per_layer_input=0)
GEMMA_MOE: Keys = dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=16)
MAMBA = BASE | ROUTED | dict(mamba_num_heads=6, mamba_head_dim=8, n_groups=3, ssm_state_size=16)
MAMBA |= dict(moe_shared_expert_intermediate_size=32)
del MAMBA["num_hidden_layers"]
LATENT = {key: value for key, value in BASE.items() if key != "head_dim"} | ROUTED
LATENT |= dict(num_key_value_heads=4, kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8)
LATENT |= dict(v_head_dim=16)


def yarn(**keys: Any) -> Keys:
    rope = dict(rope_type="yarn", rope_theta=1e4, factor=64.0, original_max_position_embeddings=16)
    return dict(rope_parameters=rope | keys, max_position_embeddings=1024)


def shipped() -> dict[str, Keys]:
    """Config keys by folder name, which is the model type up to a hyphen."""
    growth = dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
    return {
        "qwen3_5_text-biased": DELTA | dict(attention_bias=True, tie_word_embeddings=True, linear_conv_kernel_dim=3),
        "qwen3_5_moe_text-yarn": DELTA | QWEN_MOE | yarn(partial_rotary_factor=0.5),
        "qwen3_next-mixed": DELTA | QWEN_MOE | dict(layer_types=[FULL, LINEAR], mlp_only_layers=[0]),
        "gemma4_text-experts": GEMMA
        | GEMMA_MOE
        | dict(attention_k_eq_v=True, num_global_key_value_heads=1, final_logit_softcapping=3.0),
        "gemma4_text-sharing": GEMMA
        | dict(layer_types=[SLIDING, FULL] * 2, num_hidden_layers=4, num_kv_shared_layers=2, intermediate_size=16)
        | dict(use_double_wide_mlp=True, hidden_size_per_layer_input=8, vocab_size_per_layer_input=VOCAB),
        "nemotron_h-biased": MAMBA
        | dict(hybrid_override_pattern="ME*-M", use_bias=True, mlp_bias=True, time_step_limit=[0.2, 1.5]),
        "glm4_moe_lite-small": LATENT,
        "mistral4-small": LATENT | yarn(**growth),
        "ministral3-sliding": BASE | yarn(**growth) | dict(sliding_window=20),
        "granite-biased": BASE
        | dict(attention_bias=True, mlp_bias=True, attention_multiplier=0.2, embedding_multiplier=3.0)
        | dict(residual_multiplier=0.5, logits_scaling=2.0),
    }


def more() -> dict[str, Keys]:
    odd = dict(hidden_size=42, intermediate_size=53, num_attention_heads=3, num_key_value_heads=1, head_dim=24)
    odd_delta = dict(linear_num_key_heads=3, linear_num_value_heads=3, linear_key_head_dim=10, linear_value_head_dim=7)
    real_delta = dict(head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128, linear_num_value_heads=4)
    layer_inputs = dict(hidden_size_per_layer_input=6, vocab_size_per_layer_input=VOCAB + 5)
    sharing = dict(layer_types=[FULL, SLIDING, SLIDING, SLIDING, FULL], num_hidden_layers=5, num_kv_shared_layers=2)
    ropes = {
        SLIDING: dict(rope_type="linear", rope_theta=500.0, factor=2.0),
        FULL: dict(rope_type="proportional", rope_theta=1e3, partial_rotary_factor=0.6, factor=3.0),
    }
    return {
        "qwen3_5_text-odd": DELTA | odd | odd_delta | dict(linear_conv_kernel_dim=2),
        "qwen3_5_text-real": DELTA | real_delta,
        "qwen3_5_text-interval": DELTA | dict(layer_types=None, full_attention_interval=2, num_hidden_layers=5),
        "qwen3_5_text-linear": DELTA | dict(layer_types=[LINEAR] * 2, linear_conv_kernel_dim=1),
        "qwen3_5_moe_text-odd": DELTA | QWEN_MOE | odd | dict(num_experts=7, moe_intermediate_size=19),
        "qwen3_next-odd": DELTA | QWEN_MOE | odd | odd_delta | dict(linear_num_value_heads=9, norm_topk_prob=False),
        "qwen3_next-real": DELTA | QWEN_MOE | real_delta | dict(decoder_sparse_step=2, attention_bias=True),
        "gemma4_text-odd": GEMMA | odd | dict(global_head_dim=20, attention_bias=True, rope_parameters=ropes),
        "gemma4_text-real": GEMMA | dict(head_dim=256, global_head_dim=512, attention_k_eq_v=True),
        "gemma4_text-alike": GEMMA | dict(global_head_dim=16, tie_word_embeddings=False, hidden_activation="silu"),
        "gemma4_text-pattern": GEMMA | dict(layer_types=None, num_hidden_layers=8, num_global_key_value_heads=1),
        "gemma4_text-all": GEMMA
        | GEMMA_MOE
        | layer_inputs
        | sharing
        | dict(attention_k_eq_v=True, num_global_key_value_heads=4, use_double_wide_mlp=True, rms_norm_eps=0.01),
        "gemma4_unified_text": {key: value for key, value in GEMMA.items() if "per_layer" not in key} | sharing,
        "nemotron_h-odd": MAMBA
        | odd
        | dict(hybrid_override_pattern="*M-E", mamba_num_heads=5, mamba_head_dim=7, n_groups=1, ssm_state_size=11)
        | dict(conv_kernel=5, use_conv_bias=False, layer_norm_epsilon=0.01, mlp_hidden_act="silu"),
        "nemotron_h-real": MAMBA
        | dict(hybrid_override_pattern="ME*E", mamba_head_dim=64, ssm_state_size=128, moe_latent_size=16)
        | dict(mlp_bias=True, n_routed_experts=8, n_group=2, topk_group=1),
        "nemotron_h-mamba": MAMBA | dict(hybrid_override_pattern="M-M", n_groups=6),
        "glm4_moe_lite-real": LATENT | dict(qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256),
        "glm4_moe_lite-yarn": LATENT
        | yarn(mscale=0.7, mscale_all_dim=1.2)
        | dict(q_lora_rank=None, rope_interleave=False, attention_bias=True, mlp_layer_types=["sparse", "dense"]),
        "mistral4-odd": LATENT
        | yarn(llama_4_scaling_beta=0.5)
        | dict(qk_nope_head_dim=14, v_head_dim=10, q_lora_rank=None, first_k_dense_replace=1, rope_interleave=False)
        | dict(n_routed_experts=8, n_group=2, topk_group=1, n_shared_experts=2, attention_bias=True),
        "mistral4-default": LATENT,
        "ministral3-odd": BASE | odd | yarn(llama_4_scaling_beta=0.5) | dict(tie_word_embeddings=True),
        "ministral3-default": BASE,
        "granite-odd": BASE | odd | dict(tie_word_embeddings=True, attention_multiplier=0.1),
    }


def steady_tokens(model: Any) -> torch.Tensor:
    """Tokens that keep their experts under noise well above BF16's."""
    experts = [module.experts for module in model.modules() if hasattr(module, "experts")]
    choices: list[torch.Tensor] = []
    hooks = [each.register_forward_pre_hook(lambda _, args: choices.append(args[1].sort().values)) for each in experts]

    def add_noise(_: Any, __: Any, x: torch.Tensor) -> torch.Tensor:
        x[1:, -1] += 0.1 * x.std() * torch.randn_like(x[1:, -1])
        return x

    hooks.append(model.get_input_embeddings().register_forward_hook(add_noise))
    ids = torch.randint(3, VOCAB, (TOKENS,))
    for length in range(1, TOKENS + 1) if experts else []:
        while True:
            choices.clear()
            model(ids[:length].repeat(6, 1), use_cache=False)
            last = torch.cat([each.view(6, length, -1)[:, -1] for each in choices], 1)
            if (last == last[0]).all():
                break
            ids[length - 1] = torch.randint(3, VOCAB, ())
    for hook in hooks:
        hook.remove()
    return ids


@torch.no_grad()
def main(out: Path, is_more: bool) -> None:
    torch.set_num_threads(1)
    for name, keys in (more() if is_more else shipped()).items():
        torch.manual_seed(0)
        model, config, tensors = checkpoint(name, keys)
        write(out / name, config, tensors)
        ids = steady_tokens(model)
        logits = model(ids[None], use_cache=False).logits[0]
        save_file({"input_ids": ids, "logits": logits}, out / name / "expected/logits.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] == ["--more"])
