"""Writes MoE blocks and whole models of further families, with the outputs that transformers gives for them.

python families.py OUT        (torch and transformers 5.21; CPU only)
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Mistral4ForCausalLM

Keys = dict[str, Any]
Tensors = dict[str, torch.Tensor]
LAYER, TOKENS, VOCAB = 1, 24, 128
CHOICE_BIAS = "(correction|expert)_bias|ffn.gate.bias"  # publishers keep it in F32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def families(hidden: int, width: int, experts: int, top_k: int, factor: float, limit: float) -> dict[str, Keys]:
    """Config keys by folder name, which is the model type up to a hyphen."""
    base = dict(
        vocab_size=VOCAB,
        hidden_size=hidden,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    gqa = base | dict(head_dim=16, num_experts_per_tok=top_k)
    narrow = gqa | dict(intermediate_size=3 * width, moe_intermediate_size=width)
    wide = gqa | dict(intermediate_size=width, num_local_experts=experts)
    qwen = narrow | dict(num_experts=experts, shared_expert_intermediate_size=2 * width)
    linear = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
    routed = dict(n_routed_experts=experts, routed_scaling_factor=factor)
    groups = routed | dict(n_group=3, topk_group=2)
    mla = {k: v for k, v in narrow.items() if k != "head_dim"} | dict(
        kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8, first_k_dense_replace=1
    )
    index = dict(index_n_heads=2, index_head_dim=16)
    nemotron = (
        narrow
        | groups
        | dict(layers_block_type=["full_attention", "moe"], moe_shared_expert_intermediate_size=2 * width)
    )
    return {
        "qwen2_moe": qwen,
        "qwen3_next": qwen | linear,
        "qwen3_5_moe_text": qwen | linear,
        "glm4_moe": narrow | groups,
        "glm_moe_dsa": mla | routed | index,
        "deepseek_v32": mla | groups | index,
        "deepseek_v4": gqa
        | routed
        | index
        | dict(
            moe_intermediate_size=width,
            num_key_value_heads=1,
            q_lora_rank=16,
            o_groups=2,
            o_lora_rank=16,
            swiglu_limit=limit,
            mlp_layer_types=["hash_moe", "moe"],
        ),
        "mistral4": mla | groups,
        "minimax_m2": wide,
        "minimax_m3_vl_text": wide
        | index
        | dict(
            dense_intermediate_size=width,
            shared_intermediate_size=2 * width,
            rotary_dim=8,
            routed_scaling_factor=factor,
            swiglu_limit=limit,
        ),
        "gpt_oss": wide | dict(swiglu_limit=limit),
        "llama4_text": wide | dict(intermediate_size_mlp=2 * width),
        "nemotron_h": nemotron,
        "nemotron_h-latent": nemotron | dict(moe_latent_size=2 * hidden),
        "lfm2_moe": narrow
        | dict(
            num_experts=experts,
            num_dense_layers=1,
            routed_scaling_factor=factor,
            layer_types=["conv", "full_attention"],
        ),
        "ernie4_5_moe": {k: v for k, v in narrow.items() if k != "num_experts_per_tok"}
        | dict(moe_k=top_k, moe_num_experts=experts),
        "hy_v3": narrow | dict(num_experts=experts, router_scaling_factor=factor),
    }


def models() -> dict[str, Keys]:
    """Config keys of the whole models, by folder name."""
    base = dict(
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    moe = base | dict(moe_intermediate_size=32, num_experts_per_tok=2)
    window = dict(use_sliding_window=True, sliding_window=6, max_window_layers=1)
    return {
        "granitemoe-small-bf16": moe
        | dict(
            intermediate_size=32,
            num_local_experts=4,
            tie_word_embeddings=True,
            attention_multiplier=0.125,
            embedding_multiplier=3.0,
            residual_multiplier=0.7,
            logits_scaling=6.0,
        ),
        "mistral-bf16": base | dict(sliding_window=5),
        "qwen2-bf16": base | window,
        "qwen2_moe-bf16": moe | window | dict(num_experts=4, shared_expert_intermediate_size=64),
        "glm4_moe-bf16": moe
        | dict(n_routed_experts=4, routed_scaling_factor=1.5, use_qk_norm=True, attention_bias=True),
        "minimax_m2-bf16": moe | dict(intermediate_size=32, num_local_experts=4, rotary_dim=4),
        "gpt_oss-mxfp4": moe | dict(intermediate_size=128, num_local_experts=4, sliding_window=5, swiglu_limit=2.0),
    }


def mxfp4(*shape: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Random packed codes, their E8M0 scale bytes, and the values that they stand for."""
    codes, scales = torch.randint(16, shape), torch.randint(122, 125, (*shape[:-1], shape[-1] // 32))
    values = E2M1[codes] * torch.exp2(scales - 127.0).repeat_interleave(32, -1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), scales.to(torch.uint8), values


def pack_gpt_oss(model: Any, config: Keys, tensors: Tensors) -> None:
    config["quantization_config"] = dict(
        quant_method="mxfp4",
        modules_to_not_convert=[
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    )
    for name, weight in model.named_parameters():
        if re.search(r"experts\.(gate_up|down)_proj$", name):
            experts, k, n = weight.shape
            packed, tensors[f"{name}_scales"], values = mxfp4(experts, n, k)
            tensors[f"{name}_blocks"] = packed.view(experts, n, k // 32, 16)
            weight.copy_(values.transpose(1, 2))
            del tensors[name]


def pack_deepseek_v4(model: Any, config: Keys, tensors: Tensors) -> None:
    """Routed experts in MXFP4, stored as I8. The shared expert stays BF16."""
    config["expert_dtype"] = "fp4"
    config["quantization_config"] = dict(
        quant_method="fp8", fmt="e4m3", scale_fmt="ue8m0", activation_scheme="dynamic", weight_block_size=[128, 128]
    )
    for name in list(tensors):
        if found := re.search(r"layers\.(\d+)\.ffn\.experts\.(\d+)\.(w\d)\.weight$", name):
            stack, expert = model.model.layers[int(found[1])].mlp.experts, int(found[2])
            gate, up = stack.gate_up_proj[expert].chunk(2)
            packed, scales, values = mxfp4(*tensors[name].shape)
            dict(w1=gate, w3=up, w2=stack.down_proj[expert])[found[3]].copy_(values)
            tensors[name], tensors[name.replace(".weight", ".scale")] = (
                packed.view(torch.int8),
                scales.view(torch.float8_e8m0fnu),
            )


@torch.no_grad()
def checkpoint(name: str, keys: Keys) -> tuple[Any, Keys, Tensors]:
    """A random F32 model, and its config and tensors as its publisher stores them."""
    settings = AutoConfig.for_model(name.split("-")[0], **keys)
    build = Mistral4ForCausalLM._from_config if settings.model_type == "mistral4" else AutoModelForCausalLM.from_config
    model = build(settings, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32).eval()
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            spread = (
                0.1
                if re.search(CHOICE_BIAS, key)
                else 0.3
                if re.search("bias|norm|sinks", key)
                else 1.5 / value.shape[-1] ** 0.5
            )
            value.copy_((torch.randn(value.shape) * spread + ("norm" in key)).bfloat16())
        if key.endswith("A_log"):  # some heads remember hundreds of tokens, and others one
            value.copy_(torch.linspace(-5, 1, len(value)).bfloat16())
        elif key.endswith("k_norm.weight") and "gemma" in name:  # nothing else scales its scores
            value.copy_(value / 4)
        elif key.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            value.copy_((value.tanh() / 4 + (0.75 if "layer_scalar" in key else 1)).bfloat16())
    with tempfile.TemporaryDirectory() as tmp:
        model.save_pretrained(tmp)
        config = json.loads(Path(tmp, "config.json").read_text()) | dict(dtype="bfloat16")
        tensors = {
            key: t.bfloat16() if t.is_floating_point() and not re.search(CHOICE_BIAS, key) else t.clone()
            for key, t in load_file(Path(tmp, "model.safetensors")).items()
        }
    if pack := dict(gpt_oss=pack_gpt_oss, deepseek_v4=pack_deepseek_v4).get(name.split("-")[0]):
        pack(model, config, tensors)
    return model, config, tensors


def write(folder: Path, config: Keys, tensors: Tensors) -> None:
    (folder / "expected").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    save_file({key: t.contiguous() for key, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def write_block(folder: Path, name: str, keys: Keys) -> None:
    model, config, tensors = checkpoint(name, keys)
    block = next(
        module for path, module in model.named_modules() if f"layers.{LAYER}." in path and hasattr(module, "experts")
    )
    prefix = next(key.split(".experts.")[0] for key in tensors if f"layers.{LAYER}." in key and ".experts." in key)
    write(folder, config, {key: t for key, t in tensors.items() if key.startswith(f"{prefix}.")})

    def run(x: torch.Tensor) -> torch.Tensor:
        y = block(x[None])
        return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)

    # Only tokens far from a routing tie: small noise must not move their output by much.
    x = torch.randn(8 * TOKENS, keys["hidden_size"]).bfloat16().float()
    y = run(x)
    moved = torch.stack(
        [(run(x + 0.01 * torch.randn_like(x)) - y).norm(dim=1) / y.norm(dim=1) for _ in range(64)]
    ).amax(0)
    steady = (moved < 0.05).nonzero()[:TOKENS, 0]
    assert len(steady) == TOKENS
    save_file({"x": x[steady], "y": y[steady]}, folder / "expected/io.safetensors", {"prefix": prefix})


@torch.no_grad()
def write_model(folder: Path, keys: Keys) -> None:
    model, config, tensors = checkpoint(folder.name, keys)
    write(folder, config, tensors)
    blocks = [module for module in model.modules() if hasattr(module, "experts")]
    inputs: dict[Any, torch.Tensor] = {}
    choices: list[torch.Tensor] = []
    for block in blocks:
        block.register_forward_pre_hook(lambda block, args: inputs.update({block: args[0]}))
        block.experts.register_forward_pre_hook(lambda _, args: choices.append(args[1].sort().values))

    def is_steady(block: Any) -> bool:
        """Whether noise well above BF16's leaves the last token with the same experts."""
        last = inputs[block][:, -1:]
        block(last + 0.08 * last.std() * torch.randn(1, 64, last.shape[-1]))
        return bool((choices[-1] == choices[-1][0]).all())

    ids: list[int] = []
    while len(ids) < TOKENS:
        trial = [*ids, int(torch.randint(3, VOCAB, ()))]
        logits = model(torch.tensor([trial])).logits[0]
        if all(is_steady(block) for block in blocks):
            ids = trial
    save_file({"input_ids": torch.tensor(ids), "logits": logits}, folder / "expected/logits.safetensors")


def main(out: Path) -> None:
    torch.set_num_threads(1)
    # With H = I, the down projection is square, and its shape does not tell whether it is transposed.
    for name, keys in families(hidden=32, width=32, experts=6, top_k=3, factor=1.5, limit=1.5).items():
        torch.manual_seed(0)
        write_block(out / "blocks" / name, name, keys)
    for name, keys in models().items():
        torch.manual_seed(0)
        write_model(out / name, keys)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
