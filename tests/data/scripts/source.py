"""The random BF16 model that the producers start from."""

import copy
import re
from pathlib import Path

import torch
from folders import (
    ROUTER,
    VOCAB,
    Case,
    read_tensors,
    write_folder,
)
from llmcompressor.modeling.moe.linearize import linearize_moe
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM


def octaves(width: float, *shape: int) -> Tensor:
    """Log-uniform factors between 2^-width and 2^width."""
    return torch.empty(shape).uniform_(-width, width).exp2()


def random_matrix(rows: int, cols: int) -> Tensor:
    blocks = octaves(1, -(-rows // 128), -(-cols // 128)).kron(torch.ones(128, 128))[:rows, :cols]
    matrix = torch.randn(rows, cols) * octaves(1, rows, 1) * blocks
    return matrix / matrix.std() * octaves(0.7, 1) * cols**-0.5


def random_tensor(name: str, shape: torch.Size) -> Tensor:
    if name.endswith("e_score_correction_bias"):
        return torch.linspace(0.05, 0.35, shape[0])[torch.randperm(shape[0])]  # F32, as released
    if name.endswith("norm.weight"):
        value = octaves(0.7, *shape)
    elif name.endswith(".bias") or "embed_tokens" in name:
        value = 0.5 * torch.randn(shape)
    elif re.match(ROUTER, name.removesuffix(".weight")):
        value = 1.2 * torch.randn(shape) * shape[1] ** -0.5
    elif len(shape) == 3:
        value = torch.stack([random_matrix(*shape[1:]) for _ in range(shape[0])])
    else:
        value = random_matrix(*shape)
    return value.bfloat16()


def write_source(case: Case, folder: Path) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(case.config)))
    model.save_pretrained(folder)  # only to learn the on-disk names and shapes
    torch.manual_seed(case.seed)
    tensors = {name: random_tensor(name, t.shape) for name, t in sorted(read_tensors(folder).items())}
    write_folder(folder, case.config | {"architectures": [type(model).__name__]}, tensors)


def calibration_ids() -> Tensor:
    return torch.randint(VOCAB, (16, 32), generator=torch.Generator().manual_seed(0))


def split_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Gives each expert projection its own nn.Linear and returns the modules under their release names."""
    return {release_name(model.config.model_type, name): m for name, m in linearize_moe(model).named_modules()}


def release_name(family: str, name: str) -> str:
    if family == "mixtral":
        for new, old in dict(mlp="block_sparse_moe", gate_proj="w1", down_proj="w2", up_proj="w3").items():
            name = name.replace(f".{new}", f".{old}")
    return name
