#!/usr/bin/env python3
"""Writes random LoRA adapters for two of the checkpoints here, with the logits that PEFT gives.

Usage: adapters.py DIR   (needs torch, transformers 5.27 and peft 0.22; runs on a CPU)
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

DATA = Path(__file__).resolve().parent.parent
SETTINGS = {
    # Two patterns match the first layer's q_proj, and the one that counts sorts last.
    "qwen3-bf16": {
        "r": 4,
        "lora_alpha": 2,
        "use_rslora": True,
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 1, r"^model\.layers\.1\.mlp\..*": 3},
        "alpha_pattern": {"q_proj": 0.5, "layers.0.self_attn.q_proj": 5, "down_proj": 3},
    },
    "deepseek_v2-bf16": {
        "r": 2,
        "lora_alpha": 1,
        "target_modules": r"lm_head|.*self_attn\..*proj.*|.*(0\.mlp|shared_experts)\.[gud].*j",
    },
}


@torch.no_grad()
def write(folder: Path, name: str) -> None:
    def base() -> torch.nn.Module:
        model = AutoModelForCausalLM.from_pretrained(DATA / name, dtype=torch.float32)
        # In a MoE family that it knows, PEFT extends a dense MLP's targets to the routed experts.
        model.config.model_type = "unknown"
        return model

    model = get_peft_model(base(), LoraConfig(init_lora_weights=False, **SETTINGS[name]))
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text()) | {"base_model_name_or_path": name}
    config["alpha_pattern"] = SETTINGS[name].get("alpha_pattern", {})
    path.write_text(json.dumps(config, indent=1) + "\n")

    ids = load_file(DATA / name / "expected/logits.safetensors")["input_ids"]
    logits = PeftModel.from_pretrained(base(), folder).eval()(ids[None]).logits[0]
    (folder / "expected").mkdir(exist_ok=True)
    save_file({"input_ids": ids, "logits": logits}, folder / "expected/logits.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in SETTINGS:
        write(Path(sys.argv[1], name), name)
