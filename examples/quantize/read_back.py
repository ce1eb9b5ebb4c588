"""Checks that Python's libraries read the same weights as this crate from what `quantize` writes.

    python3 examples/quantize/read_back.py [BF16_MODEL_DIR [FORMAT]...]      (from the repository root)

For each format it writes a checkpoint, and compares three sets of logits with those of quantizing on load:

- this crate's, from the files;
- this crate's, from weights that compressed-tensors (transformers for fp8-block) has expanded to F32. Like vLLM and
  SGLang, this step reads the NVFP4 projections that they merge with one global scale;
- transformers', after `from_pretrained` on the CPU. These must be right unless `quantize` warns of transformers.

It needs torch, transformers, accelerate and compressed-tensors.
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
from compressed_tensors.quantization import QuantizationConfig, disable_quantization
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

FORMATS = ["fp8-tensor", "fp8-block", "fp8-channel", "mxfp8", "nvfp4", "mxfp4"]
MERGED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa")]
MODELS = ["qwen3-bf16", "mixtral-sliding-bf16", "qwen2_moe-bf16", "deepseek_v2-bf16", "granitemoe-small-bf16"]
TOKENS = list(range(3, 27))
BOUND = 1e-5  # the rounding of F32 sums; one wrong scale costs a thousand times that
NVFP4_BOUND = 0.01  # compressed-tensors expands weights to BF16, which is exact for MXFP8 and MXFP4


def example(name: str, *arguments: object) -> str:
    """Returns its warnings."""
    command = ["cargo", "run", "-q", "--release", "--example", name, "--", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stderr


def logits(model: Path, scratch: Path, quantize: str = "none") -> Tensor:
    out = scratch / "logits.safetensors"
    example("forward", "--model", model, "--quantize", quantize, "--activations", "unquantized", "--cpu",
            "--token-ids", ",".join(map(str, TOKENS)), "--out", out)
    return load_file(out)["logits"].clone()


def pretrained_logits(model: Path, format_name: str) -> Tensor:
    # compressed-tensors expands the other formats to BF16, whatever the model's dtype.
    dtype = torch.float32 if format_name.startswith("fp8") else torch.bfloat16
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with torch.no_grad():
        # compressed-tensors expands the weights in the first pass. The second leaves activations unrounded.
        loaded(torch.tensor([TOKENS[:1]]))
        torch.nn.Module.float(loaded.apply(disable_quantization))
        return loaded(torch.tensor([TOKENS])).logits[0]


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


def check(model: Path, format_name: str, *options: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        written, expanded = scratch / "written", scratch / "expanded"
        warnings = example("quantize", "--model", model, "--format", format_name, "--out", written, *options)
        is_warned = "transformers" in warnings
        expand(written, expanded)
        # Quantizing on load cannot skip layers.
        expected = logits(written, scratch) if options else logits(model, scratch, format_name)

        def error(found: Tensor) -> float:
            return float((found - expected).norm() / expected.norm())

        errors = [error(logits(each, scratch)) for each in (written, expanded)]
        try:
            loaded = error(pretrained_logits(written, format_name))
            is_read, outcome = loaded < (NVFP4_BOUND if format_name == "nvfp4" else BOUND), f"{loaded:.1e}"
        except Exception as refusal:
            is_read, outcome = False, f"{refusal!r:.80}"
    print(f"{model.name}, {' '.join([format_name, *options])}: relative error {errors[0]:.1e} as written, "
          f"{errors[1]:.1e} as expanded, {outcome} by from_pretrained{' (warned of)' if is_warned else ''}", flush=True)
    return all(each < BOUND for each in errors) and is_read != is_warned


def main(model: str | None = None, *formats: str) -> None:
    models = [Path(model)] if model else [Path("tests/data", name) for name in MODELS]
    cases = [(path, [name]) for path in models for name in formats or FORMATS]
    if not model:
        cases += [(models[-1], [name, "--skip", "experts"]) for name in FORMATS]
    if failed := [f"{path.name} in {' '.join(words)}" for path, words in cases if not check(path, *words)]:
        sys.exit(f"the weights differ, or a warning is untrue: {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
