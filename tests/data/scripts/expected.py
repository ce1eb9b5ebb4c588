"""Builds a folder, and the logits that transformers computes from its saved files alone."""

import copy
import multiprocessing
import re
import shutil
import tempfile
from pathlib import Path

import torch
from folders import (
    F32,
    ROUTER,
    VOCAB,
    Case,
    Dialect,
    FakeQuant,
    Json,
    Tensors,
    load_model,
    read_json,
    read_tensors,
    relative_error,
    write_folder,
    write_json,
)
from safetensors.torch import save_file
from source import release_name, split_experts, write_source
from torch import Tensor, nn
from transformers import DynamicCache

PROMPT_LENGTH = 24
ROUTER_MARGIN = 0.25  # in router logits
ROUNDING_MARGIN = 2e-6  # relative to the standard deviation of a token's activations


def decode_folder(folder: Path, dialect: Dialect) -> tuple[Json, Tensors, dict[str, FakeQuant]]:
    """The plain config, the F32 tensors and the input quantizers, the last two under release names."""
    config = read_json(folder / "config.json")
    quantization = config.pop("quantization_config", None)
    modules: dict[str, Tensors] = {}
    for name, tensor in read_tensors(folder).items():
        module, _, key = name.rpartition(".")
        modules.setdefault(module, {})[key] = tensor
    plain: Tensors = {}
    fake_quants = {}
    for module, tensors in modules.items():
        name = release_name(config["model_type"], module)
        if tensors.keys() & {"weight_scale", "weight_scale_inv"}:
            assert dialect.decode
            weight, fake_quant = dialect.decode(quantization, module, tensors)
            assert weight.dtype == F32
            tensors = {"weight": weight} | {key: tensors[key] for key in tensors.keys() & {"bias"}}
            if fake_quant:
                fake_quants[name] = fake_quant
        plain |= {f"{name}.{key}": t.float() for key, t in tensors.items()}
    return config, plain, fake_quants


def quantize_inputs(model: nn.Module, fake_quants: dict[str, FakeQuant]) -> nn.Module:
    modules = split_experts(model)
    for name, fake_quant in fake_quants.items():
        modules[name].register_forward_pre_hook(
            lambda _, args, f=fake_quant: f(args[0].flatten(0, -2)).view_as(args[0]) if args[0].numel() else None
        )
    return model


class NearTie(Exception):
    """A token comes so close to a decision boundary that two correct implementations could disagree on it."""


def guard_rounding(fake_quant: FakeQuant) -> FakeQuant:
    def guarded(x: Tensor) -> Tensor:
        nudge = ROUNDING_MARGIN * x.std(dim=1, keepdim=True)
        if ((fake_quant(x + nudge) - fake_quant(x - nudge)).abs() > 10 * nudge).any():
            raise NearTie
        return fake_quant(x)

    return guarded


def guard_routing(model: nn.Module, chosen: list[frozenset[int]]) -> list[int]:
    """Logs the experts of each single-token step in `chosen`; returns the number of experts of each router."""

    def hook(gate: nn.Module, args: tuple[Tensor]) -> None:
        x = args[0].view(1, -1)
        nudges = ROUTER_MARGIN * torch.linalg.pinv(gate.weight).T  # each row moves exactly one logit
        (indices,) = (t for t in gate.forward(torch.cat([x, x + nudges, x - nudges])) if t.dtype == torch.int64)
        outcomes = {frozenset(row) for row in indices.tolist()}
        if len(outcomes) > 1:
            raise NearTie
        chosen.extend(outcomes)

    gates = [module for name, module in model.named_modules() if re.match(ROUTER, name)]
    for gate in gates:
        gate.register_forward_pre_hook(hook)
    return [len(gate.weight) for gate in gates]


def choose_prompt(plain: Path, fake_quants: dict[str, FakeQuant]) -> Tensor:
    """Draws tokens free of near ties and routed alike in both passes, until a prompt reaches every expert."""
    guarded = {name: guard_rounding(f) for name, f in fake_quants.items()}
    models = load_model(plain, F32), quantize_inputs(load_model(plain, F32), guarded)
    logs: tuple[list[frozenset[int]], ...] = [], []
    sizes, _ = map(guard_routing, models, logs)
    for _ in range(10):
        ids: list[int] = []
        caches, reached = [DynamicCache(), DynamicCache()], [frozenset[int]() for _ in sizes]
        for token in torch.randperm(VOCAB - 3).add(3).tolist() * 30:
            if token in ids[-4:]:
                continue
            trials = copy.deepcopy(caches)
            try:
                for model, cache, log in zip(models, trials, logs):
                    log.clear()
                    model(torch.tensor([[token]]), past_key_values=cache)
            except NearTie:
                continue
            if logs[0] == logs[1]:
                ids, caches, reached = [*ids, token], trials, [old | new for old, new in zip(reached, logs[0])]
            if len(ids) == PROMPT_LENGTH:
                break
        if len(ids) == PROMPT_LENGTH and [len(layer) for layer in reached] == sizes:
            return torch.tensor(ids)
    raise RuntimeError("no prompt reaches every expert: try another seed")


def build(case: Case, out: Path, scratch: Path) -> Json:
    """Writes one folder and returns its manifest entry."""
    source, plain = scratch / "source", scratch / "plain"
    write_source(case, source)
    shutil.rmtree(out, ignore_errors=True)
    # Producers patch transformers globally; a child process keeps that away from the reference model.
    producer = multiprocessing.get_context("fork").Process(target=case.dialect.write, args=(source, out))
    producer.start()
    producer.join()
    assert producer.exitcode == 0, case.folder
    for file in out.iterdir():
        if not re.fullmatch(r"(hf_quant_)?config\.json|model.*\.safetensors(\.index\.json)?", file.name):
            file.unlink()

    config, tensors, fake_quants = decode_folder(out, case.dialect)
    original = read_tensors(source)
    assert tensors.keys() == original.keys(), tensors.keys() ^ original.keys()
    errors = torch.stack([relative_error(tensors[name], t.float()) for name, t in original.items()])
    assert errors.max() < 0.15, case.folder
    write_folder(plain, config, tensors)
    models = {"logits": load_model(plain, F32)}
    if fake_quants:
        models["logits_quantized_activations"] = quantize_inputs(load_model(plain, F32), fake_quants)
    torch.manual_seed(case.seed)
    ids = choose_prompt(plain, fake_quants)
    expected = {name: model(ids[None]).logits[0] for name, model in models.items()}
    (out / "expected").mkdir()
    save_file(expected | {"input_ids": ids}, out / "expected" / "logits.safetensors")

    if case.dialect.rearrange:
        case.dialect.rearrange(out)

    figures = {"weight_error_max": errors.max()}
    if fake_quants:
        pair = expected["logits_quantized_activations"], expected["logits"]
        figures["logits_gap"] = relative_error(*pair)
        figures["logits_gap_token_median"] = relative_error(*pair, dim=1).quantile(0.5)
    entry = dict(family=config["model_type"], dialect=case.dialect.name, written_by=case.dialect.written_by)
    return entry | {"special": case.special} | {name: round(x.item(), 4) for name, x in figures.items()}


def build_all(cases: list[Case], root: Path, only: list[str]) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    root.mkdir(exist_ok=True)
    path = root / "manifest.json"
    manifest = read_json(path) if path.exists() else {}
    for case in cases:
        if case.folder in only:
            with tempfile.TemporaryDirectory() as scratch:
                manifest[case.folder] = build(case, root / case.folder, Path(scratch))
            write_json(path, manifest)
