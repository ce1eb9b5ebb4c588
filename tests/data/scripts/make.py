"""Writes small checkpoints with transformers' logits, manifest.json and ops.safetensors.

    python make.py OUT [FOLDER | ops]...        (no names: everything; CPU only, Linux)

torch==2.14.1 transformers==5.21.0 llmcompressor==0.15.0 compressed-tensors==0.20.1
nvidia-modelopt==0.49.0 torchao==0.18.0 safetensors==0.8.0
"""

import sys
from pathlib import Path

from cases import CASES
from expected import build_all
from golden_ops import golden_ops
from safetensors.torch import save_file


def main(out: str, *names: str) -> None:
    known = [*(case.folder for case in CASES), "ops"]
    if unknown := set(names) - set(known):
        sys.exit(f"unknown names {sorted(unknown)}; expected some of {known}")
    chosen = list(names) or known
    build_all(CASES, Path(out), chosen)
    if "ops" in chosen:
        save_file(golden_ops(), Path(out) / "ops.safetensors")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
