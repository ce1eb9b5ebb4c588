#!/usr/bin/env python3
"""Times ik_llama.cpp and the crate in turn on this CPU, and prints the medians side by side.

Usage: compare_cpu.py [--prompt P] [--after-prompt] [--rounds R] GGUF_DIR -- BENCH_COMMAND...

GGUF_DIR holds Q8_0.gguf, Q4_0.gguf and IQ4_XS.gguf. BENCH_COMMAND runs the crate's model benchmark.
"""
import argparse
import json
import os
import random
import subprocess
import time
from pathlib import Path
from statistics import mean, median

from ik_llama_cpp import _ctypes_api as ik

PEERS = {"fp8-block": ["Q8_0"], "nvfp4": ["Q4_0", "IQ4_XS"]}  # a format, and those of as many bits
STEPS = ["prefill", "decode"]
DECODED_TOKENS = 32
THREADS = len(os.sched_getaffinity(0))


class Peer:
    """A model with `llama-bench`'s settings, and its weights repacked as by `-rtr 1`."""

    def __init__(self, path: Path, tokens: int) -> None:
        model_params = ik.llama_model_default_params()
        model_params.repack_tensors, model_params.use_mmap = True, False
        model = ik.llama_model_load_from_file(bytes(path), model_params)
        if not model:
            raise SystemExit(f"ik_llama.cpp cannot load {path}")
        params = ik.llama_context_default_params()
        params.n_ctx = params.n_batch = tokens + DECODED_TOKENS
        params.n_threads = params.n_threads_batch = THREADS
        self.context = ik.llama_init_from_model(model, params)
        self.vocabulary = ik.llama_vocab_n_tokens(ik.llama_model_get_vocab(model))
        self.batch = ik.llama_batch_init(params.n_batch, 0, 1)

    def seconds(self, past: int, tokens: int) -> float:
        """Appends random tokens to `past` others, and asks for the last logits."""
        if past == 0:
            ik.llama_kv_cache_clear(self.context)
        batch = self.batch
        batch.n_tokens = tokens
        for index in range(tokens):
            batch.token[index], batch.pos[index] = random.randrange(self.vocabulary), past + index
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, 0, index == tokens - 1
        start = time.perf_counter()
        if status := ik.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode failed with {status}")
        return time.perf_counter() - start

    def rates(self, prompt: int, after_prompt: bool) -> list[float]:
        prefill, past = self.seconds(0, prompt), prompt if after_prompt else 0
        decode = sum(self.seconds(past + index, 1) for index in range(DECODED_TOKENS))
        return [prompt / prefill, DECODED_TOKENS / decode]


def crate_rates(args: argparse.Namespace, format_name: str) -> list[float]:
    options = f"--quantize {format_name} --quantize-head -p {args.prompt} -n {DECODED_TOKENS} -r {args.repeats}"
    command = args.command + options.split() + ["--rates-only"] + ["--after-prompt"] * args.after_prompt
    results = json.loads(subprocess.check_output(command))
    return [results[f"{step}_tokens_per_s"] for step in STEPS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf_dir", type=Path)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--after-prompt", action="store_true", help="decode after the prompt, not from an empty cache")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each side in a round")
    args = parser.parse_args()

    ik.llama_backend_init()
    peers = {name: Peer(args.gguf_dir / f"{name}.gguf", args.prompt) for names in PEERS.values() for name in names}
    for peer in peers.values():
        peer.rates(min(args.prompt, 256), args.after_prompt)
    rounds: dict[str, list[list[float]]] = {name: [] for name in [*PEERS, *peers]}
    for _ in range(args.rounds):
        for format_name, names in PEERS.items():
            rounds[format_name].append(crate_rates(args, format_name))
            for name in names:
                runs = [peers[name].rates(args.prompt, args.after_prompt) for _ in range(args.repeats)]
                rounds[name].append([mean(step) for step in zip(*runs)])

    rates = {name: [median(step) for step in zip(*runs)] for name, runs in rounds.items()}
    print("| Format | Step | Tokens/s | ik_llama.cpp's best | Speed-up |\n|---|---|---|---|---|")
    for format_name, names in PEERS.items():
        for index, step in enumerate(STEPS):
            ours, (best, name) = rates[format_name][index], max((rates[name][index], name) for name in names)
            print(f"| `{format_name}` | {step} | {ours:.1f} | {best:.1f} ({name}) | {ours / best:.2f} |")


if __name__ == "__main__":
    main()
