"""Golden vectors for single operations."""


import compressed_tensors.quantization as ct
import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam
from folders import E4M3, F32, LINEAR, Tensors
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from producers import nvfp4_dequantize
from source import octaves
from torch import Tensor, nn
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
from torchao.prototype.mx_formats.utils import to_blocked


def ops_input() -> Tensor:
    x = torch.randn(24, 384) * octaves(4, 24, 1)
    grid = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    midpoints = (grid[:-1] + grid[1:]) / 2
    e4m3_ties = torch.cat([midpoints, -midpoints]).repeat(2)[: 12 * 31].view(12, 31)
    e4m3_ties = torch.cat([torch.full((12, 1), 448.0), e4m3_ties], dim=1).flatten()
    e2m1_ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    maxima = torch.tensor([1, 1.0078125, 1.4921875, 1.5, 1.5078125, 1.7421875, 1.75, 1.7578125, 1.875, 1.9921875, 2, 3])
    x[0] = 0
    x[1, 128:256] = 0
    x[2, [5, 200]] = torch.tensor([336.0, -200.0])
    x[3] = torch.randint(-127, 128, (384,)) * 2.0**-133
    x[4], x[5] = e4m3_ties * 0.25, e4m3_ties * 0.75
    x[6] = (torch.cat([e2m1_ties, -e2m1_ties]).repeat(2) * torch.arange(-7.0, 5).exp2()[:, None]).flatten()
    x[7] = (torch.linspace(-0.9, 1, 32) * maxima[:, None]).flatten()
    x[8] = torch.randn(384).sign() * octaves(12, 384) / 256
    x[9, ::7] = -0.0
    return x.bfloat16()


def golden_ops() -> Tensors:
    torch.manual_seed(0)
    x, wide = ops_input(), (torch.randn(130, 160) * octaves(6, 130, 5).repeat_interleave(32, 1)).bfloat16()
    out = {"input": x, "swizzle.input": wide}
    roundings = dict(floor=ScaleCalculationMode.FLOOR, round_up=ScaleCalculationMode.RCEIL)

    def add(name: str, values: Tensor, scale: Tensor, dequantized: Tensor, **more: Tensor) -> None:
        entries = dict(values=values, scale=scale, dequantized=dequantized, **more)
        out.update({f"{name}.{key}": t for key, t in entries.items()})

    presets = dict(
        e4m3_per_tensor="FP8", e4m3_per_token="FP8_DYNAMIC", e4m3_per_group128="FP8_BLOCK",
        mxfp8_ct="MXFP8", mxfp4_ct="MXFP4", nvfp4_ct="NVFP4",
    )
    for name, preset in presets.items():
        args, batch = ct.preset_name_to_scheme(preset, LINEAR).input_activations, x.float()[None]
        extra = {"global_scale": generate_gparam(*batch.aminmax())} if preset == "NVFP4" else {}
        scale, _ = compute_dynamic_scales_and_zp(batch, args, nn.Identity(), **extra)
        values = quantize(batch, scale, None, args, **extra)
        dequantized = dequantize(values, scale, args=args, **extra)[0]
        stored = {"MX": compress_mx_scale(scale, torch.uint8), "NV": scale.to(E4M3)}.get(preset[:2], scale)
        values = pack_fp4_to_uint8(values[0]) if args.num_bits == 4 else values[0].to(E4M3)
        add(name, values, stored.squeeze(0), dequantized, **extra)

    for name, dtype in dict(mxfp8=E4M3, mxfp4=torch.float4_e2m1fn_x2).items():
        for rounding, mode in roundings.items():
            scale, values = to_mx(x, dtype, 32, mode)
            add(f"{name}_{rounding}", values, scale.view(torch.uint8), to_dtype(values, scale, dtype, 32, F32))

    q, scale, global_scale = NVFP4QTensor.quantize(x, 16)
    packed = q._quantized_data
    add("nvfp4_modelopt", packed, scale, nvfp4_dequantize(packed, scale, global_scale), global_scale=global_scale)

    q, nv_scale, nv_global_scale = NVFP4QTensor.quantize(wide, 16)
    out["swizzle.nvfp4_modelopt.global_scale"] = nv_global_scale
    swizzled = {"nvfp4_modelopt": (q._quantized_data, nv_scale)}
    for rounding, mode in roundings.items():
        scale, values = to_mx(wide, E4M3, 32, mode)
        swizzled[f"mxfp8_{rounding}"] = values, scale.view(torch.uint8)
    for name, (values, scale) in swizzled.items():
        entries = dict(values=values, scale=scale, scale_128x4=to_blocked(scale))
        out |= {f"swizzle.{name}.{key}": t for key, t in entries.items()}
    return out
