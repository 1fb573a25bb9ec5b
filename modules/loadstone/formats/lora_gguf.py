"""Writes a PEFT LoRA as the GGUF adapter of a given GGUF model."""

import re
from pathlib import Path

import gguf

from loadstone.errors import LoadError
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.lora import misfit, read_lora
from loadstone.formats.mapping.rules import rotary_row_order
from loadstone.tasks import Report

# Those whose GGUF tensors are known to be transformers' own, but for Llama's order of rows.
_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2")
_HEAD_COUNTS = {"attn_q": "head_count", "attn_k": "head_count_kv"}


def write_lora_gguf(folder: Path, model_parts: list[Path], target: Path, _: Report) -> None:
    headers = [read_gguf_header(part) for part in model_parts]
    metadata, shapes = headers[0].metadata, {n: t.shape for header in headers for n, t in header.tensors.items()}
    architecture = metadata.get("general.architecture")
    if architecture not in _ARCHITECTURES:
        raise LoadError(f"A PEFT LoRA cannot be converted for the {architecture} architecture. Use a GGUF of the LoRA.")
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, len(shapes))
    writer = gguf.GGUFWriter(target, architecture)
    writer.add_type("adapter")
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # no scaling: each pair holds its own
    for module, pair in read_lora(folder).items():
        if "vision_tower." in module:  # text never passes through it
            continue
        name = names.get_name(re.sub(r".*\blayers\.", "model.layers.", module)) or ""
        if why := misfit(folder.name, module, pair, shapes.get(f"{name}.weight")):
            raise LoadError(why)
        up = pair.up
        if architecture == "llama" and (key := _HEAD_COUNTS.get(name.rpartition(".")[2])):
            heads = metadata.get(f"llama.attention.{key}", metadata["llama.attention.head_count"])
            up = up[rotary_row_order(len(up), heads)]
        writer.add_tensor(f"{name}.weight.lora_a", pair.down)
        writer.add_tensor(f"{name}.weight.lora_b", up)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
