"""Checks that comfy-kitchen reads the same weights as this crate from the single files that `quantize` writes.

    python3 examples/quantize/read_back_comfy.py [MODEL_DIR]      (from the repository root)

It quantizes the decoder's `model.safetensors` as a single file, and expands that with comfy-kitchen. This crate's
logits from the expanded weights must be those from the quantized file.

It needs torch and comfy-kitchen.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from comfy_kitchen.backends.eager import quantization as kitchen
from safetensors.torch import load_file, save_file
from torch import Tensor

WEIGHTS = "model.safetensors"
BOUND = 1e-5  # the rounding of F32 sums


def example(name: str, *arguments: str | Path) -> None:
    command = ["cargo", "run", "--quiet", "--release", "--example", name, "--", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def logits(folder: Path, config: Path) -> Tensor:
    shutil.copy(config, folder)
    out = folder.with_suffix(".logits")
    example("forward", "--model", folder, "--cpu", "--activations", "unquantized", "--out", out)
    return load_file(out)["logits"]


def expanded(tensors: dict[str, Tensor], original: dict[str, Tensor]) -> dict[str, Tensor]:
    for layer in [name.removesuffix(".comfy_quant") for name in tensors if name.endswith(".comfy_quant")]:
        kind = json.loads(bytes(tensors.pop(f"{layer}.comfy_quant").tolist()))["format"]
        codes, scales = tensors[f"{layer}.weight"], tensors.pop(f"{layer}.weight_scale")
        if kind == "nvfp4":
            values = kitchen.dequantize_nvfp4(codes, tensors.pop(f"{layer}.weight_scale_2"), scales, torch.float32)
        elif kind == "mxfp8":
            values = kitchen.dequantize_mxfp8(codes, scales.view(torch.float8_e8m0fnu), torch.float32)
        else:
            values = kitchen.dequantize_per_tensor_fp8(codes, scales, torch.float32)
        rows, cols = original[f"{layer}.weight"].shape
        tensors[f"{layer}.weight"] = values[:rows, :cols].contiguous()
    return tensors


def error_of(model: Path, name: str, scratch: Path) -> float:
    ours, theirs = scratch / "ours", scratch / "theirs"
    example("quantize", "--model", model / WEIGHTS, "--format", name, "--out", ours)
    theirs.mkdir()
    save_file(expanded(load_file(ours / WEIGHTS), load_file(model / WEIGHTS)), theirs / WEIGHTS)
    found, expected = (logits(folder, model / "config.json") for folder in (ours, theirs))
    return float((found - expected).norm() / expected.norm())


def main() -> None:
    model = Path(sys.argv[1] if len(sys.argv) > 1 else "tests/data/qwen3-bf16")
    for name in ("fp8-tensor", "mxfp8", "nvfp4"):
        with tempfile.TemporaryDirectory() as scratch:
            error = error_of(model, name, Path(scratch))
        print(f"{name}: {error:.1e}")
        if not error < BOUND:
            sys.exit(f"expected an error under {BOUND}")


if __name__ == "__main__":
    main()
