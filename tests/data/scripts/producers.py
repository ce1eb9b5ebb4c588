"""Dialects written by their own producers."""

import copy
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import compressed_tensors.quantization as ct
import llmcompressor
import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.lifecycle.forward import dequantize, forward_quantize
from compressed_tensors.utils.match import match_name
from folders import (
    F32,
    ROUTER,
    Decoded,
    Dialect,
    FakeQuant,
    Json,
    Tensors,
    load_model,
)
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils import load_context
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from modelopt.torch.quantization.tensor_quant import fp8_eager
from source import calibration_ids
from torch import Tensor
from transformers import AutoModelForCausalLM, ByT5Tokenizer


def save_pretrained(source: Path, out: Path) -> None:
    load_model(source, torch.bfloat16).save_pretrained(out)


BF16 = Dialect("bf16", "transformers save_pretrained", save_pretrained, None)


def ct_fake_quant(args: ct.QuantizationArgs, tensors: Tensors) -> FakeQuant:
    scales = {key: t.float() for key, t in tensors.items() if key.startswith("input_")}
    module = SimpleNamespace(quantization_status=ct.QuantizationStatus.FROZEN, **scales)
    # The token strategy keeps the first two axes, so it needs a batch axis to mean one scale per token.
    return lambda x: forward_quantize(module, x[None], "input", args)[0]


def ct_decode(config: Json, module: str, tensors: Tensors) -> Decoded:
    groups = ct.QuantizationConfig.model_validate(config).config_groups.values()
    (scheme,) = (g for g in groups if any(t == "Linear" or match_name(module, t) for t in g.targets))
    # The steps of the compressors' decompress(), which would itself round to BF16.
    values, scale = tensors["weight_packed" if "weight_packed" in tensors else "weight"], tensors["weight_scale"]
    if values.dtype == torch.uint8:
        values = unpack_fp4_from_uint8(values, values.shape[0], 2 * values.shape[1], dtype=F32)
    if scale.dtype == torch.uint8:
        scale = decompress_mx_scale(scale)
    weight = dequantize(values, scale.float(), args=scheme.weights, global_scale=tensors.get("weight_global_scale"))
    return weight, scheme.input_activations and ct_fake_quant(scheme.input_activations, tensors)


def oneshot(name: str, schemes: dict[str, list[str]], ignore: Iterable[str] = (), shard_size: str = "1GB") -> Dialect:
    """`schemes` maps compressed-tensors presets to their targets."""

    def write(source: Path, out: Path) -> None:
        with load_context():
            model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        groups = {f"group_{i}": ct.preset_name_to_scheme(*item) for i, item in enumerate(schemes.items())}
        recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", f"re:{ROUTER}", *ignore])
        samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in calibration_ids()]
        data = torch.utils.data.DataLoader(samples) if schemes.keys() & {"FP8", "NVFP4"} else None
        unused_tokenizer = ByT5Tokenizer()  # oneshot insists on one, even for token ids
        llmcompressor.oneshot(model=model, recipe=recipe, dataset=data, processor=unused_tokenizer)
        model.save_pretrained(out, save_compressed=True, max_shard_size=shard_size)

    return Dialect(f"ct-{name}", "llm-compressor oneshot", write, ct_decode)


def model_free(name: str, scheme: str) -> Dialect:
    def write(source: Path, out: Path) -> None:
        ignore = ["lm_head", "model.embed_tokens", f"re:{ROUTER}"]
        llmcompressor.model_free_ptq(source, out, scheme=scheme, ignore=ignore, device="cpu")

    return Dialect(f"ct-{name}", "llm-compressor model_free_ptq", write, ct_decode)


def nvfp4_dequantize(packed: Tensor, scale: Tensor, global_scale: Tensor) -> Tensor:
    tensor = NVFP4QTensor(torch.Size([packed.shape[0], 2 * packed.shape[1]]), F32, packed)
    return tensor.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16})


def modelopt_decode(_config: Json, _module: str, tensors: Tensors) -> Decoded:
    # ModelOpt's NVFP4 and MXFP8 fake-quant kernels need CUDA, so inputs take a round trip through its QTensors.
    def nvfp4(x: Tensor) -> Tensor:
        q, *scales = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=tensors["input_scale"])
        return nvfp4_dequantize(q._quantized_data, *scales)

    def mxfp8(x: Tensor) -> Tensor:
        q, exponents = MXFP8QTensor.quantize(x)
        return q.dequantize(scale=exponents)

    values, scale = tensors["weight"], tensors["weight_scale"]
    if values.dtype == torch.uint8:
        return nvfp4_dequantize(values, scale, tensors["weight_scale_2"]), nvfp4
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(values.shape, F32, values).dequantize(scale=scale), mxfp8
    weight = FP8QTensor(values.shape, F32, values).dequantize(scale=scale)
    return weight, lambda x: fp8_eager(x, 448 * tensors["input_scale"])


def modelopt(name: str, preset: Json, ignore: Iterable[str] = ()) -> Dialect:
    def write(source: Path, out: Path) -> None:
        config = copy.deepcopy(preset)
        config["quant_cfg"] += [{"quantizer_name": pattern, "enable": False} for pattern in ignore]
        model = mtq.quantize(load_model(source, torch.bfloat16), config, lambda m: m(calibration_ids()))
        export_hf_checkpoint(model, export_dir=out)

    return Dialect(f"modelopt-{name}", "ModelOpt export_hf_checkpoint", write, modelopt_decode)
