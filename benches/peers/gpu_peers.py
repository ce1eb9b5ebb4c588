#!/usr/bin/env python3
"""Times cuBLAS, CUTLASS, DeepGEMM, Humming, Marlin and vLLM's Triton MoE on the cases of README.md.

Usage: gpu_peers.py peers.tar.xz OUT.json [REGEX over case names]
Needs a Hopper GPU, torch 2.11, Triton and nvcc. Every case is a whole layer: BF16 in, BF16 out.
"""
import ast
import functools
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Calls = list[Callable[[], Any]]
Case = tuple[int, dict[str, Callable[[], Calls]], float, int]
Pair = tuple[Tensor, Tensor]
Json = dict[str, Any]

MOE = {  # experts, top-k, hidden, intermediate
    "mixtral-8x7b": (8, 2, 4096, 14336),
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "deepseek-v3-tp8": (256, 8, 7168, 256),
    "qwen3-next": (512, 10, 2048, 512),
    "glm-air": (128, 8, 4096, 1408),
}
SETS = [  # token counts, linear (N, K), their formats, MoE models
    ((1, 16, 128, 4096), ((4096, 7168), (7168, 2048), (28672, 4096)), ("fp8-block", "fp8-channel", "mxfp8", "nvfp4"),
     ("mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3-tp8")),
    ((4, 48, 256, 1024), ((5120, 2048), (5120, 13824)), ("fp8-block", "fp8-channel", "nvfp4"),
     ("qwen3-next", "glm-air")),
]
FP8, BF16, I32 = torch.float8_e4m3fn, torch.bfloat16, torch.int32
COLD_BYTES = 256 << 20  # weights rotate through this much memory, so that L2 never holds them
COMPILE_ONLY = "COMPILE_ONLY" in os.environ
ROOT = Path(tempfile.gettempdir()) / "peer-kernels"
HUMMING: dict[str, tuple[Json, Json]] = {  # format: weight and activation configuration
    "fp8-block": ({"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
                  {"dtype": "float8e4m3", "group_size": 128}),
    "fp8-block-w8a16": ({"dtype": "float8e4m3", "group_size": 128}, {}),
    "fp8-channel-w8a16": ({"dtype": "float8e4m3"}, {}),
    "mxfp8": ({"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"}, {}),
    "nvfp4": ({"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}, {}),
}
BYTES_PER_WEIGHT = {"fp8-block": 1, "fp8-channel": 1, "mxfp8": 33 / 32, "nvfp4": 9 / 16}
ops, moe_ops = torch.ops._C, torch.ops._moe_C
dg: Any  # these three are set by load_peers
triton_moe: Any
E2M1_ID: int


def load_peers() -> None:
    """Loads vLLM's kernels without importing vLLM, whose Python dependencies are many."""
    global dg, triton_moe, E2M1_ID
    torch.ops.load_library(ROOT / "vllm/_C_stable_libtorch.abi3.so")
    torch.ops.load_library(ROOT / "vllm/_moe_C.abi3.so")
    sys.path[:0] = [str(ROOT), str(ROOT / "vllm/third_party")]
    dg, triton_moe = importlib.import_module("deep_gemm"), importlib.import_module("triton_moe")
    E2M1_ID = importlib.import_module("vllm.scalar_type").scalar_types.float4_e2m1f.id


def unpack(archive: str) -> None:
    ROOT.mkdir(exist_ok=True)
    subprocess.run(["tar", "xf", archive, "-C", ROOT], check=True)
    keep = {"write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel", "get_default_config"}
    tree = ast.parse((ROOT / "vllm/model_executor/layers/fused_moe/fused_moe.py").read_text())
    (ROOT / "triton_moe.py").write_text(
        "import torch, triton, triton.language as tl\nfrom typing import Any\n"
        "class envs: VLLM_BATCH_INVARIANT = False\nclass current_platform: is_rocm = lambda: False\n"
        "enable_swap_ab = lambda m, n: m < 64 <= n\n"
        + "\n".join(ast.unparse(node) for node in tree.body if getattr(node, "name", None) in keep)
    )


def micros(calls: Calls) -> float:
    """Median time of one call: all of `calls` are captured in one CUDA graph and replayed."""
    calls[0]()
    if COMPILE_ONLY:
        return 1.0
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    began, times = time.perf_counter(), []
    for _ in range(12):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    time.sleep(2 * min(time.perf_counter() - began, 0.1))  # a chip at its power limit would slow the next peer
    return statistics.median(times[3:])


def empty(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def randn(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def fp8_weight(*shape: int) -> Tensor:
    return (randn(*shape) * 100).clamp_(-448, 448).to(FP8)


def weight_scale(k: int, *shape: int) -> Tensor:
    return (torch.rand(shape, device="cuda") + 0.5) / (100 * k**0.5)


def quant_group(x: Tensor, column_major: bool = False) -> Pair:
    m, k = x.shape
    q, s = empty(m, k, dtype=FP8), empty(m, k // 128, dtype=torch.float32)
    if column_major:
        s = torch.empty_strided((m, k // 128), (1, -(-m // 4) * 4), device="cuda")
    ops.per_token_group_fp8_quant(x, q, s, 128, 1e-10, -448.0, 448.0, False, column_major, column_major)
    return q, s


def quant_token(x: Tensor) -> Pair:
    q, s = empty(*x.shape, dtype=FP8), empty(len(x), 1, dtype=torch.float32)
    ops.dynamic_per_token_scaled_fp8_quant(q, x, s, None)
    return q, s


def silu_mul(x: Tensor) -> Tensor:
    out = empty(len(x), x.shape[1] // 2)
    ops.silu_and_mul(out, x)
    return out


def blockwise(w: Tensor, s: Tensor) -> Tensor:
    return w.float() * s.repeat_interleave(128, -2).repeat_interleave(128, -1)


def check(got: Tensor, want: Tensor, fmt: str) -> None:
    error = ((got.float() - want).norm() / want.norm()).item()
    assert error < (0.25 if fmt == "nvfp4" else 0.1), f"this peer computes something else: error {error:.3f}"


def humming_layer(weight: Tensor, fmt: str) -> Any:
    from humming.layer import HummingLayer

    *experts, n, k = weight.shape
    with torch.device("cuda"):
        layer = HummingLayer(n, k, *map(dict, HUMMING[fmt]), num_experts=(experts or [None])[0], torch_dtype=BF16)
    layer.load_from_unquantized(weight.to(BF16))
    layer.transform()
    return layer


def linear_cases(tokens: tuple[int, ...], n: int, k: int, fmt: str) -> Iterator[Case]:
    """Yields (tokens, {peer: function returning the calls to time}, bytes moved, FLOP)."""
    copies = max(8, int(COLD_BYTES / (n * k * BYTES_PER_WEIGHT[fmt])))
    ws, dense = [fp8_weight(n, k) for _ in range(copies)], [randn(n, k) for _ in range(copies)]
    block, channel = weight_scale(k, n // 128, k // 128), weight_scale(k, 1, n)
    exact = ws[0].float() * channel.t() if fmt == "fp8-channel" else blockwise(ws[0], block)
    layers = functools.cache(lambda scheme: [humming_layer(exact, scheme) for _ in ws])
    for m in tokens:
        x = randn(m, k)

        def deepgemm(j: int) -> Tensor:
            out = empty(m, n)
            dg.fp8_gemm_nt(quant_group(x, True), (ws[j], block), out, disable_ue8m0_cast=True)
            return out

        def cutlass(j: int) -> Tensor:
            (q, s), scale = (quant_token(x), channel) if fmt == "fp8-channel" else (quant_group(x, True), block.t())
            out = empty(m, n)
            ops.cutlass_scaled_mm(out, q, ws[j].t(), s, scale, None)
            return out

        def torch_scaled_mm(j: int) -> Tensor:
            q, s = quant_token(x)
            return torch._scaled_mm(q, ws[j].t(), s, channel, out_dtype=BF16, use_fast_accum=True)

        def humming(j: int) -> Tensor:
            return layers(fmt)[j](x)

        def humming_w8a16(j: int) -> Tensor:
            return layers(f"{fmt}-w8a16")[j](x)

        def cublas_bf16(j: int) -> Tensor:
            return x @ dense[j].t()

        def checked(peer: Callable[..., Tensor]) -> Calls:
            check(peer(0), x.float() @ exact.t(), fmt)
            return [functools.partial(peer, j) for j in range(copies)]

        peers = {"fp8-block": [deepgemm, humming, humming_w8a16] + [cutlass] * (m % 4 == 0),
                 "fp8-channel": [cutlass, torch_scaled_mm, humming_w8a16]}.get(fmt, [humming])
        calls: dict[str, Callable[[], Calls]]
        calls = {peer.__name__: functools.partial(checked, peer) for peer in peers}
        calls["cublas_bf16"] = lambda: [functools.partial(cublas_bf16, j) for j in range(copies)]
        yield m, calls, n * k * BYTES_PER_WEIGHT[fmt] + 2 * m * (n + k), 2 * m * n * k


def route(logits: Tensor, top_k: int) -> Pair:
    m = len(logits)
    weights, ids = empty(m, top_k, dtype=torch.float32), empty(m, top_k, dtype=I32)
    moe_ops.topk_softmax(weights, ids, empty(m, top_k, dtype=I32), logits, True, None)
    return weights, ids


def align(ids: Tensor, experts: int, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = min(ids.numel() + experts * (tile - 1), ids.numel() * tile)
    tiles = -(-rows // tile)
    out = empty(tiles * tile, dtype=I32), empty(tiles, dtype=I32), empty(1, dtype=I32)
    moe_ops.moe_align_block_size(ids, experts, tile, *out, None)
    return out


def combine(rows: Tensor) -> Tensor:
    out = empty(len(rows), rows.shape[2])
    moe_ops.moe_sum(rows, out)
    return out


def triton_configs(m: int, e: int, top_k: int, h: int, i: int) -> dict[str, Json]:
    """vLLM's default tile configuration and each tuned one that it ships for this shape on Hopper."""
    configs = {"vllm_triton": triton_moe.get_default_config(m, e, i, h, top_k, "fp8_w8a8", [128, 128])}
    for path in (ROOT / "vllm/model_executor/layers/fused_moe/configs").glob(f"E={e},N={i},*block_shape*"):
        table = {int(key): value for key, value in json.loads(path.read_text()).items() if key.isdigit()}
        configs["vllm_triton_tuned"] = table[min(table, key=lambda key: abs(key - m))]
    return configs


def moe_cases(tokens: tuple[int, ...], model: str, fmt: str) -> Iterator[Case]:
    """Yields as linear_cases does. A layer runs from router logits to the weighted sum of its experts."""
    e, top_k, h, i = MOE[model]
    w1, w2 = fp8_weight(e, 2 * i, h), fp8_weight(e, h, i)
    s1, s2 = weight_scale(h, e, 2 * i // 128, h // 128), weight_scale(i, e, h // 128, i // 128)

    def marlin_weight(n: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Random nibbles are a valid weight in any order, so this peer is timed and not checked."""
        packed = torch.randint(-2**31, 2**31 - 1, (e, k // 16, 2 * n), dtype=I32, device="cuda")
        scales = torch.randint(0xE0, 0xF0, (e, k // 16, n), dtype=torch.uint8, device="cuda").view(FP8)
        return packed, scales, torch.full((e,), 2.0**119 / (500 * k**0.5), device="cuda")

    fp4 = marlin_weight(2 * i, h), marlin_weight(h, i)
    layers = functools.cache(lambda scheme: [humming_layer(blockwise(w, s), scheme) for w, s in ((w1, s1), (w2, s2))])
    locks = torch.zeros(torch.cuda.get_device_properties(0).multi_processor_count * 4, dtype=I32, device="cuda")
    for m in tokens:
        x, logits = randn(m, h), [randn(m, e) for _ in range(32 if m <= 16 else 8)]
        no_sort = torch.zeros(1, dtype=I32, device="cuda")

        def triton(gate: Tensor, config: Json) -> Tensor:
            weights, ids = route(gate, top_k)
            if m * top_k * 4 <= e:
                plan = None, ids.view(-1), no_sort.fill_(ids.numel() * config["BLOCK_SIZE_M"])
            else:
                plan = align(ids, e, config["BLOCK_SIZE_M"])

            def gemm(a: Tensor, w: Tensor, scale: Tensor, last: bool) -> Tensor:
                (q, s), out = quant_group(a), empty(m, top_k, w.shape[1])
                triton_moe.invoke_fused_moe_triton_kernel(
                    q, w, out, s, scale, weights, *plan, last, 1 if last else top_k, config,
                    triton_moe.tl.bfloat16, True, False, False, False, False, [128, 128])
                return out

            return combine(gemm(silu_mul(gemm(x, w1, s1, False).view(-1, 2 * i)), w2, s2, True))

        def deepgemm(gate: Tensor) -> Tensor:
            weights, ids = route(gate, top_k)
            order, tile_expert, _ = align(ids, e, 128)
            rows, row_expert = len(order), tile_expert.repeat_interleave(128)
            token = (order // top_k).clamp_(max=m - 1)
            (q, s), gathered = quant_group(x), empty(rows, h, dtype=FP8)
            moe_ops.shuffle_rows(q, token, gathered)
            mid, down, out = empty(rows, 2 * i), empty(rows, h), empty(m, h)
            gemm = dg.m_grouped_fp8_gemm_nt_contiguous
            gemm((gathered, s[token]), (w1, s1), mid, row_expert, disable_ue8m0_cast=True)
            gemm(quant_group(silu_mul(mid), True), (w2, s2), down, row_expert, disable_ue8m0_cast=True)
            back = empty(ids.numel() + 1, dtype=I32)
            back.scatter_(0, order.long(), torch.arange(rows, dtype=I32, device="cuda"))
            moe_ops.moe_unpermute(down, weights, back[:-1].view(m, top_k), None, top_k, out)
            return out

        def marlin(gate: Tensor) -> Tensor:
            weights, ids = route(gate, top_k)
            tile = next((t for t in (8, 16, 32, 48) if m * top_k / e / t < 0.9), 64)
            plan = align(ids, e, tile)

            def gemm(a: Tensor, w: tuple[Tensor, ...], n: int, last: bool) -> Tensor:
                return moe_ops.moe_wna16_marlin_gemm(
                    a, empty(m * top_k, n), w[0], None, w[1], None, w[2], None, None, None, locks, *plan,
                    weights, tile, 1 if last else top_k, last, E2M1_ID, len(a), n, a.shape[1],
                    True, False, True, False, -1, -1, -1)

            return combine(gemm(silu_mul(gemm(x, fp4[0], 2 * i, False)), fp4[1], h, True).view(m, top_k, h))

        @functools.cache
        def humming_tuning(scheme: str) -> tuple[list[int], list[str]]:
            from humming.tune import get_heuristics_config

            tables = [get_heuristics_config(each.humming_config, gemm_type="indexed") for each in layers(scheme)]
            tiles = [next(c["block_shape"][0] for low, high, c in table if low < m * top_k <= high) for table in tables]
            return tiles, [json.dumps(table) for table in tables]

        identity = torch.arange(m * top_k, dtype=I32, device="cuda").view(m, top_k)

        def humming(gate: Tensor, scheme: str = fmt) -> Tensor:
            (weights, ids), (tiles, tunings) = route(gate, top_k), humming_tuning(scheme)
            plans = {tile: align(ids, e, tile) for tile in set(tiles)}  # the two products may tile differently

            def gemm(a: Tensor, j: int, n: int, fan_out: int) -> Tensor:
                plan = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), plans[tiles[j]]))
                return layers(scheme)[j](a, empty(m * top_k, n), **plan, top_k=fan_out, valid_shape_m=m * top_k,
                                         compute_config='{"gemm_type": "indexed"}', tuning_config=tunings[j])

            down, out = gemm(silu_mul(gemm(x, 0, 2 * i, top_k)), 1, h, 1), empty(m, h)
            moe_ops.moe_unpermute(down, weights, identity, None, top_k, out)
            return out

        weights, ids = route(logits[0], top_k)
        first_token = sum(
            weight * (silu_mul((x[:1].float() @ blockwise(w1[j], s1[j]).t()).to(BF16)).float()
                      @ blockwise(w2[j], s2[j]).t())
            for weight, j in zip(weights[0].tolist(), ids[0].tolist()))

        def checked(peer: Callable[..., Tensor]) -> Calls:
            if peer is not marlin:
                check(peer(logits[0])[:1], first_token, fmt)
            return [functools.partial(peer, gate) for gate in logits]

        peers: dict[str, Callable[..., Tensor]] = {"marlin": marlin}
        if fmt == "fp8-block":
            peers = {name: functools.partial(triton, config=c) for name, c in triton_configs(m, *MOE[model]).items()}
            peers |= {"deepgemm": deepgemm} if m >= 128 else {}
            peers["humming_w8a16"] = functools.partial(humming, scheme="fp8-block-w8a16")
        calls: dict[str, Callable[[], Calls]]
        calls = {name: functools.partial(checked, peer) for name, peer in (peers | {"humming": humming}).items()}
        touched = statistics.mean(route(gate, top_k)[1].unique().numel() for gate in logits)
        yield m, calls, touched * 3 * h * i * BYTES_PER_WEIGHT[fmt] + 4 * m * h, 6 * m * top_k * h * i


def ceilings() -> dict[str, float]:
    """Bytes/us of a large element-wise pass; FLOP/us of a large FP8 and a large BF16 product, on random data."""
    a, b = randn(1 << 30), empty(1 << 30)
    q, d, one = fp8_weight(8192, 8192), randn(8192, 8192), torch.ones((), device="cuda")
    fp8_product = functools.partial(torch._scaled_mm, q, q.t(), one, one, out_dtype=BF16, use_fast_accum=True)
    return {
        "bytes": 4 * len(a) / micros([lambda: torch.neg(a, out=b)]),
        "fp8": 2 * 8192**3 / micros([fp8_product] * 2),
        "bf16": 2 * 8192**3 / micros([lambda: d @ d.t()] * 2),
    }


def main(archive: str, out: str, pattern: str = "") -> None:
    groups: dict[str, tuple[Any, ...]] = {}
    for tokens, shapes, formats, models in SETS:
        groups |= {f"linear/{n}x{k}/{fmt}/": (linear_cases, tokens, n, k, fmt) for n, k in shapes for fmt in formats}
        for fmt in ("fp8-block", "nvfp4"):
            groups |= {f"moe/{model}/{fmt}/": (moe_cases, tokens, model, fmt) for model in models}
    chosen = [name for name, (_, tokens, *_) in groups.items() if any(re.search(pattern, f"{name}{m}") for m in tokens)]
    if not COMPILE_ONLY:  # the JIT compilers are serial, so fill their caches from several processes
        unpack(archive)
        with ThreadPoolExecutor(8) as pool:
            for group in reversed(chosen):
                command = [sys.executable, __file__, archive, os.devnull, f"(?={group})(?=.*(?:{pattern}))"]
                pool.submit(subprocess.run, command, env=os.environ | {"COMPILE_ONLY": "1"}, capture_output=True)
    load_peers()
    limit, failures = {} if COMPILE_ONLY else ceilings(), 0
    result: Json = {"gpu": torch.cuda.get_device_name(), "ceilings_per_us": limit, "cases": {}}
    for group in chosen:
        make, *shape, fmt = groups[group]
        for m, peers, moved, flop in make(*shape, fmt):
            if not re.search(pattern, case := f"{group}{m}"):
                continue
            times = {}
            for name, calls in peers.items():
                try:
                    times[name] = round(micros(calls()), 1)
                except Exception:
                    failures += 1
                    print(f"{case}: {name} FAILED: {traceback.format_exc(limit=-1)[-300:]}")
            if not COMPILE_ONLY:
                floor = max(moved / limit["bytes"], flop / limit["fp8" if fmt.startswith("fp8") else "bf16"])
                result["cases"][case] = {"floor_us": round(floor, 1), "us": times}
                print(f"{case} floor {floor:.1f}", *(f"{k} {v}" for k, v in times.items()), flush=True)
                Path(out).write_text(json.dumps(result, indent=1))
    print(result["gpu"], {name: f"{value / 1e6:.2f} T/s" for name, value in limit.items()})
    if failures:
        sys.exit(f"{failures} peers failed: the results are incomplete")


if __name__ == "__main__":
    main(*sys.argv[1:])
