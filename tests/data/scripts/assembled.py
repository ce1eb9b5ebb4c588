"""Dialects assembled here: transformers' quantizers need a GPU, and AutoFP8 predates fused experts."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import compressed_tensors.quantization as ct
import torch
from folders import (
    E4M3,
    LINEAR,
    ROUTER,
    Decoded,
    Dialect,
    Json,
    Tensors,
    load_model,
    read_json,
    read_tensors,
    write_folder,
)
from producers import ct_fake_quant
from source import calibration_ids, split_experts
from torch import Tensor, nn
from torchao.quantization import quant_primitives as ao
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.utils.quantization_config import FbgemmFp8Config, FineGrainedFP8Config


def rewrite(
    source: Path, out: Path, config: Json, encode: Callable[[str, Tensor], Tensors], keep: str = "$^", **save: str
) -> None:
    """Replaces the weight of every projection that `keep` does not match with what `encode` returns."""
    tensors = read_tensors(source)
    for name, weight in list(tensors.items()):
        module = name.removesuffix(".weight")
        if ".layers." in name and weight.ndim == 2 and not re.match(f"{ROUTER}|{keep}", module):
            tensors |= {f"{module}.{key}": t for key, t in encode(module, weight).items()}
    write_folder(out, read_json(source / "config.json") | {"quantization_config": config}, tensors, **save)


def routers(source: Path) -> list[str]:
    modules = (name.removesuffix(".weight") for name in read_tensors(source))
    return sorted(module for module in modules if re.match(ROUTER, module))


def pad_to_blocks(x: Tensor) -> Tensor:
    return nn.functional.pad(x.float(), (0, -x.shape[1] % 128, 0, -x.shape[0] % 128))


def fp8_block(list_skipped: bool = False, shard_size: str = "1GB") -> Dialect:
    # transformers' two ops only handle whole blocks, hence the zero padding and the cropping.
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    per_group = ct.preset_name_to_scheme("FP8_BLOCK", LINEAR).input_activations

    def encode(_module: str, weight: Tensor) -> Tensors:
        values, scale = Fp8Quantize(quantizer).convert({"x.weight": pad_to_blocks(weight)}).values()
        return {"weight": values[: weight.shape[0], : weight.shape[1]], "weight_scale_inv": scale}

    def write(source: Path, out: Path) -> None:
        config = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
        if list_skipped:
            config["modules_to_not_convert"] = ["lm_head", *routers(source)]
        rewrite(source, out, config, encode, shard_size=shard_size)

    def decode(_config: Json, _module: str, tensors: Tensors) -> Decoded:
        rows, cols = tensors["weight"].shape
        weight = Fp8Dequantize(quantizer).convert(tensors | {"weight": pad_to_blocks(tensors["weight"])})["weight"]
        return weight[:rows, :cols], lambda x: ct_fake_quant(per_group, {})(pad_to_blocks(x))[: len(x), :cols]

    return Dialect("fp8-block", "script, with transformers' Fp8Quantize", write, decode)


def e4m3_round_trip(x: Tensor, scale: Tensor) -> Tensor:
    return ao._dequantize_affine_float8(ao._quantize_affine_float8(x, scale), scale)


def autofp8() -> Dialect:
    def write(source: Path, out: Path) -> None:
        model = load_model(source, torch.bfloat16)
        inputs: Tensors = {}
        for name, module in split_experts(model).items():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0]}))
        model(calibration_ids())

        def encode(module: str, weight: Tensor) -> Tensors:
            # AutoFP8 finds the multipliers and applies them in the model's dtype, then stores F32 reciprocals.
            w, x = (448 / t.abs().max() for t in (weight, inputs[module]))
            values = (weight * w).clamp(-448, 448).to(E4M3)
            return {"weight": values, "weight_scale": 1 / w.float(), "input_scale": 1 / x.float()}

        config = dict(quant_method="fp8", activation_scheme="static", ignored_layers=["lm_head", *routers(source)])
        rewrite(source, out, config, encode)

    def decode(_config: Json, _module: str, tensors: Tensors) -> Decoded:
        weight = ao._dequantize_affine_float8(tensors["weight"], tensors["weight_scale"])
        return weight, lambda x: e4m3_round_trip(x, tensors["input_scale"])

    return Dialect("fp8-static", "script, following AutoFP8", write, decode)


def fbgemm(upper_bound: float, skipped: list[str]) -> Dialect:
    def row_scale(x: Tensor, bound: float | None = None) -> Tensor:
        return ao._choose_scale_float8(x.float(), [1, x.shape[1]], hp_value_ub=bound)

    def encode(_module: str, weight: Tensor) -> Tensors:
        return {"weight": ao._quantize_affine_float8(weight, row_scale(weight)), "weight_scale": row_scale(weight)}

    def write(source: Path, out: Path) -> None:
        config = FbgemmFp8Config(upper_bound, ["lm_head", *routers(source), *skipped])
        rewrite(source, out, config.to_dict(), encode, keep="|".join(skipped) or "$^")

    def decode(config: Json, _module: str, tensors: Tensors) -> Decoded:
        weight = ao._dequantize_affine_float8(tensors["weight"], tensors["weight_scale"])
        return weight, lambda x: e4m3_round_trip(x, row_scale(x, config["activation_scale_ub"]))

    return Dialect("fbgemm-fp8", "script, following transformers' FbgemmFp8Linear, with torchao's casts", write, decode)


def unchanged() -> Dialect:
    def write(source: Path, out: Path) -> None:
        write_folder(out, read_json(source / "config.json"), read_tensors(source))

    return Dialect("bf16", "script", write, None)


def mistral() -> Dialect:
    """AutoFP8's numbers under the names of Mistral's releases, with BF16 scales."""
    static = autofp8()
    names = {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}

    def write(source: Path, out: Path) -> None:
        static.write(source, out)
        tensors = read_tensors(out)
        for name in list(tensors):
            module, _, key = name.rpartition(".")
            if key in names:
                tensors[f"{module}.{names[key]}"] = tensors.pop(name).bfloat16()
        config = dict(
            quant_method="fp8", activation_scheme="static", weight_block_size=None, modules_to_not_convert=["lm_head"]
        )
        write_folder(out, read_json(out / "config.json") | {"quantization_config": config}, tensors)

    def decode(_config: Json, _module: str, tensors: Tensors) -> Decoded:
        weight = ao._dequantize_affine_float8(tensors["weight"], tensors["weight_scale_inv"].float())
        return weight, lambda x: e4m3_round_trip(x, tensors["activation_scale"].float())

    return Dialect("fp8-mistral", "script, following Mistral's releases", write, decode)


def ue8m0() -> Dialect:
    """Blocks whose weight and activation scales are rounded up to powers of two."""

    def block_scales(x: Tensor, rows: int) -> Tensor:
        amax = pad_to_blocks(x).unflatten(1, (-1, 128)).unflatten(0, (-1, rows)).abs().amax((1, 3))
        return (amax.clamp(min=1e-4) / 448).log2().ceil().exp2()

    def spread(scales: Tensor, rows: int, like: Tensor) -> Tensor:
        return scales.float().kron(torch.ones(rows, 128))[: like.shape[0], : like.shape[1]]

    def encode(_module: str, weight: Tensor) -> Tensors:
        scales = block_scales(weight, 128)
        values = (weight.float() / spread(scales, 128, weight)).to(E4M3)
        return {"weight": values, "weight_scale_inv": scales.to(torch.float8_e8m0fnu)}

    def write(source: Path, out: Path) -> None:
        config = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128], scale_fmt="ue8m0")
        rewrite(source, out, config, encode)

    def decode(_config: Json, _module: str, tensors: Tensors) -> Decoded:
        weight = tensors["weight"].float() * spread(tensors["weight_scale_inv"], 128, tensors["weight"])
        return weight, lambda x: e4m3_round_trip(x, spread(block_scales(x, 1), 1, x))

    return Dialect("fp8-ue8m0", "script, following DeepSeek-V3.1", write, decode)


def stacked_fp8_block() -> Dialect:
    """The experts of a layer as the 3-D tensors that transformers 5 holds."""

    def stack(folder: Path) -> None:
        config, tensors = read_json(folder / "config.json"), read_tensors(folder)
        layouts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
        for prefix in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
            for stacked, parts in layouts.items():
                for key in ("weight", "weight_scale_inv"):
                    experts = [
                        torch.cat([tensors.pop(f"{prefix}.{expert}.{part}.{key}") for part in parts])
                        for expert in range(config["num_experts"])
                    ]
                    tensors[f"{prefix}.{stacked}{key.removeprefix('weight')}"] = torch.stack(experts)
        write_folder(folder, config, tensors)

    return replace(fp8_block(), name="fp8-stacked", rearrange=stack)
