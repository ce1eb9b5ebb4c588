"""What a case is, and how checkpoint folders are read and written."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

Json = dict[str, Any]
Tensors = dict[str, Tensor]
FakeQuant = Callable[[Tensor], Tensor]
Decoded = tuple[Tensor, FakeQuant | None]

E4M3, F32 = torch.float8_e4m3fn, torch.float32
VOCAB = 128
LINEAR = ["Linear"]
ROUTER = r".*\.(gate|router|router\.layer)$"


@dataclass(frozen=True)
class Dialect:
    name: str
    written_by: str
    write: Callable[[Path, Path], None]  # BF16 folder, output folder
    decode: Callable[[Json, str, Tensors], Decoded] | None  # quantization_config, module name, its tensors
    rearrange: Callable[[Path], None] | None = None  # moves tensors in the finished folder, and changes no value


@dataclass(frozen=True)
class Case:
    config: Json
    dialect: Dialect
    seed: int
    special: str

    @property
    def folder(self) -> str:
        return f"{self.config['model_type']}-{self.dialect.name}"


def read_json(path: Path) -> Json:
    return json.loads(path.read_text())


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def read_tensors(folder: Path) -> Tensors:
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def write_folder(folder: Path, config: Json, tensors: Tensors, shard_size: str = "1GB") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict({name: t.clone() for name, t in tensors.items()}, folder, max_shard_size=shard_size)
    write_json(folder / "config.json", config)


def load_model(folder: Path, dtype: torch.dtype) -> nn.Module:
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def relative_error(actual: Tensor, expected: Tensor, dim: int | None = None) -> Tensor:
    return (actual - expected).norm(dim=dim) / expected.norm(dim=dim)
