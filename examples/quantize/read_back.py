"""Checks that Python's libraries read the same weights as this crate from what `quantize` writes.

    python3 examples/quantize/read_back.py [BF16_MODEL_DIR [FORMAT]...]      (from the repository root)

For each format it writes a checkpoint, expands it to F32 with compressed-tensors (transformers for fp8-block),
and compares the logits of the result with those of quantizing on load. Like vLLM and SGLang, it reads the NVFP4
projections that they merge with one global scale. It needs torch and those two libraries.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

FORMATS = ["fp8-tensor", "fp8-block", "fp8-channel", "mxfp8", "nvfp4", "mxfp4"]
MERGED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa")]
BOUND = 1e-5  # the rounding of F32 sums; one wrong scale costs a thousand times that


def example(name: str, *arguments: object) -> None:
    subprocess.run(["cargo", "run", "-q", "--release", "--example", name, "--", *map(str, arguments)], check=True,
                   stdout=subprocess.DEVNULL)


def logits(model: Path, scratch: Path, quantize: str = "none") -> Tensor:
    out, tokens = scratch / "logits.safetensors", ",".join(map(str, range(3, 27)))
    example("forward", "--model", model, "--quantize", quantize, "--activations", "unquantized", "--cpu",
            "--token-ids", tokens, "--out", out)
    return load_file(out)["logits"].clone()


def by_transformers(config: dict[str, Any], layer: dict[str, Tensor]) -> Tensor:
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**config))
    # transformers takes the block size from the shapes, so a short last block has to be padded.
    (rows, cols), (block_rows, block_cols) = layer["weight"].shape[-2:], config["weight_block_size"]
    padded = torch.nn.functional.pad(layer["weight"].float(), (0, -cols % block_cols, 0, -rows % block_rows))
    parts = {"weight": padded, "weight_scale_inv": layer["weight_scale_inv"]}
    return Fp8Dequantize(quantizer).convert(parts)["weight"][..., :rows, :cols]


def by_compressed_tensors(config: dict[str, Any], layer: dict[str, Tensor]) -> Tensor:
    """The steps of its compressors' `decompress`, without their last rounding to BF16."""
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    if scheme.weights.num_bits == 4:
        rows, pairs = layer["weight_packed"].shape
        codes = unpack_fp4_from_uint8(layer["weight_packed"], rows, 2 * pairs, dtype=torch.float32)
    else:
        codes = layer["weight"]
    scales = layer["weight_scale"]
    scales = decompress_mx_scale(scales) if scheme.weights.scale_dtype == torch.uint8 else scales
    return dequantize(codes, scales.float(), args=scheme.weights, global_scale=layer.get("weight_global_scale"))


def merge_global_scales(layers: dict[str, dict[str, Tensor]]) -> None:
    """The servers take the largest of a merged layer's global scales, or an expert's first, and rescale nothing."""
    for parent in {name.rpartition(".")[0] for name in layers}:
        for group in MERGED:
            members = [layers.get(f"{parent}.{name}", {}) for name in group]
            members = [layer for layer in members if "weight_global_scale" in layer]
            scales = [layer["weight_global_scale"] for layer in members]
            for layer in members:
                layer["weight_global_scale"] = scales[0] if ".experts." in parent else max(scales, key=float)


def expand(quantized: Path, out: Path) -> None:
    config = json.loads((quantized / "config.json").read_text())
    scheme = config.pop("quantization_config")
    decode = by_transformers if scheme["quant_method"] == "fp8" else by_compressed_tensors
    layers: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for file in quantized.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            layer_name, _, key = name.rpartition(".")
            layers[layer_name][key] = tensor
    merge_global_scales(layers)
    tensors: dict[str, Tensor] = {}
    for name, layer in layers.items():
        if any(key.startswith("weight_scale") for key in layer):
            others = {key: tensor for key, tensor in layer.items() if not key.startswith("weight")}
            layer = others | {"weight": decode(scheme, layer).contiguous()}
        tensors |= {f"{name}.{key}": tensor for key, tensor in layer.items()}
    out.mkdir()
    save_file(tensors, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps(config))


def check(model: Path, format_name: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        written, expanded = scratch / "written", scratch / "expanded"
        example("quantize", "--model", model, "--format", format_name, "--out", written)
        expand(written, expanded)
        expected = logits(model, scratch, format_name)
        errors = [float((logits(each, scratch) - expected).norm() / expected.norm()) for each in (written, expanded)]
    print(f"{format_name}: relative error {errors[0]:.1e} as written, {errors[1]:.1e} as read by Python")
    return all(error < BOUND for error in errors)


def main(model: str = "tests/data/mixtral-sliding-bf16", *formats: str) -> None:
    if failed := [name for name in formats or FORMATS if not check(Path(model), name)]:
        sys.exit(f"the weights differ in {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
