"""Random-weight models of about 1.1B parameters, and the peak memory of the workers that run them."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors.numpy import save_file

from loadstone.hardware import peak_memory
from scripts.harness import ROOT, Server, role_of

TINY = ROOT / "tests/data/checkpoints"
VOCABULARY, WIDTH, INNER, KV_WIDTH, GROUP, LAYERS = 32000, 2048, 5632, 256, 128, 22
LINEARS = {
    "self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (KV_WIDTH, WIDTH), "self_attn.v_proj": (KV_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH), "mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}  # fmt: skip


def make_model(folder: Path, kind: str, layers: int = LAYERS) -> None:
    random = np.random.default_rng(0)

    def floats(*shape: int) -> Any:
        return (random.standard_normal(shape, np.float32) * 0.02).astype(np.float16)

    def words(*shape: int) -> Any:
        return random.integers(-(2**31), 2**31, shape, np.int32)

    block = {f"{norm}_layernorm.weight": np.ones(WIDTH, np.float16) for norm in ("input", "post_attention")}
    for name, (outputs, inputs) in LINEARS.items():
        scales, zeros = np.abs(floats(inputs // GROUP, outputs)) / 8, words(inputs // GROUP, outputs // 8)
        parts = {
            "fp16": {"weight": floats(outputs, inputs)},
            "gptq": {"qweight": words(inputs // 8, outputs), "scales": scales, "qzeros": zeros * 0 + 0x77777777},
            "awq": {"qweight": words(inputs, outputs // 8), "scales": scales, "qzeros": zeros},
        }
        block |= {f"{name}.{suffix}": values for suffix, values in parts[kind].items()}
    tensors = {f"model.layers.{layer}.{name}": values for layer in range(layers) for name, values in block.items()}
    tensors |= {f"{name}.weight": floats(VOCABULARY, WIDTH) for name in ("model.embed_tokens", "lm_head")}
    folder.mkdir()
    save_file(tensors | {"model.norm.weight": np.ones(WIDTH, np.float16)}, folder / "model.safetensors")
    config: dict[str, Any] = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH,
                              "intermediate_size": INNER, "num_hidden_layers": layers, "num_attention_heads": 32,
                              "num_key_value_heads": 4}  # fmt: skip
    claims: dict[str, dict[str, Any]] = {"gptq": {"sym": True}, "awq": {"version": "gemm"}}
    if kind in claims:
        config["quantization_config"] = {"quant_method": kind, "bits": 4, "group_size": GROUP, **claims[kind]}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(ROOT / "tests/data/checkpoints/llama-fp16/tokenizer.json", folder)


def make_rwkv(path: Path, layers: int, width: int) -> None:
    """Of version 4, with the World vocabulary."""
    import torch

    shapes: dict[str, tuple[int, ...]] = {
        f"att.{name}.weight": (width, width) for name in ("key", "value", "receptance", "output")
    }
    shapes |= {
        "ffn.key.weight": (4 * width, width),
        "ffn.value.weight": (width, 4 * width),
        "ffn.receptance.weight": (width, width),
    }
    shapes |= {f"{part}.time_mix_{x}": (1, 1, width) for part, xs in (("att", "kvr"), ("ffn", "kr")) for x in xs}
    shapes |= dict.fromkeys(
        ("att.time_decay", "att.time_first", "ln1.weight", "ln1.bias", "ln2.weight", "ln2.bias"), (width,)
    )
    block = {name: (torch.randn(shape) * 0.02).bfloat16() for name, shape in shapes.items()}
    state = {f"blocks.{layer}.{name}": values.clone() for layer in range(layers) for name, values in block.items()}
    state |= {f"{name}.weight": (torch.randn(65536, width) * 0.02).bfloat16() for name in ("emb", "head")}
    state |= {
        f"{norm}.{part}": torch.ones(width).bfloat16()
        for norm in ("blocks.0.ln0", "ln_out")
        for part in ("weight", "bias")
    }
    torch.save(state, path)


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(server: Server, prompt_tokens: int, reply_tokens: int, prompts: int = 1) -> None:
    texts = [[3 + (number + at * 7) % 500 for at in range(prompt_tokens)] for number in range(prompts)]
    body = {"prompt": texts, "max_tokens": reply_tokens, "temperature": 0, "logit_bias": {0: -100, 2: -100}}
    body["speculation"] = False  # random weights loop, and a loop is easy to guess
    reply = server.http.post("/v1/completions", json=body, timeout=3600)
    if reply.is_error or reply.json()["usage"]["completion_tokens"] != prompts * reply_tokens:
        raise RuntimeError(reply.text[:500])


def workers_peak(server: Server) -> int:
    """Resident memory, mapped files and the load included. Linux keeps the peak, so none can be missed."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    return sum(peak_memory(child.pid) for child in children if role_of(child).startswith(("model", "rank")))
