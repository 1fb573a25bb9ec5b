"""A mixture of experts and a hybrid, each of about 1B random parameters: the cost of converting it, and reply speed."""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.repack_cost import watched_load
from benchmarks.reply_speed import compare, over_http, prompt_tokens, with_generate
from benchmarks.report import print_machine
from loadstone.units import format_bytes, format_count
from scripts.harness import STARTER, Server, link_starter

TARGET, ROUNDS = 2.5, 3
_SHARED = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "num_key_value_heads": 2}
SHAPES: dict[str, dict[str, Any]] = {
    # As in Qwen3-30B-A3B, a token uses one expert in 16.
    "qwen3_moe": {
        "hidden_size": 1024, "num_hidden_layers": 16, "num_attention_heads": 16, "head_dim": 128, "num_experts": 64,
        "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True,
    },
    # The layers of Qwen3.5-0.8B, and more of them in the place of its large vocabulary.
    "qwen3_5_text": {
        "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 44, "num_attention_heads": 8,
        "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    },
}  # fmt: skip


def make_model(folder: Path, model_type: str, starter: Path) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_SHARED, **SHAPES[model_type])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(starter / name, folder)


def measure(server: Server, model_type: str) -> int:
    make_model(folder := server.models / model_type, model_type, server.models / STARTER)
    parameters = server.http.get(f"/v1/models/{model_type}").json()["parameters"]
    _, seconds, peak = watched_load(server, model_type)
    print(f"\n{model_type}, {format_count(parameters)}: checked and converted in {seconds:.0f} s, {format_bytes(peak)}")
    print(server.load(model_type)["route"])
    variants = {"Loadstone over HTTP": partial(over_http, server)}
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    for dtype in ("float32", "bfloat16", "float16"):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
        variants[f"generate, {dtype}"] = partial(with_generate, model, prompt_tokens(server.models / STARTER))
    status = compare(variants, TARGET, ROUNDS)
    server.unload()
    shutil.rmtree(folder)
    return status


def main(home: Path) -> int:
    print_machine()
    link_starter(home / "models")
    with Server(home, "--no-starter", "--no-ui") as server:
        return max([measure(server, model_type) for model_type in sys.argv[1:] or SHAPES])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
