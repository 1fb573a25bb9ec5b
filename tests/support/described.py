"""Models of real shapes and machines of real sizes. The files have true headers, and holes for weights."""

import json
import math
import struct

from loadstone.hardware import Gpu, Hardware
from loadstone.units import GIB
from tests.support.models import copy_tokenizer

# Llama 3's: layers, width, feed-forward width, heads, and whether the head is tied.
SHAPES = {
    "1B": (16, 2048, 8192, 32, True),
    "3B": (28, 3072, 8192, 24, True),
    "8B": (32, 4096, 14336, 32, False),
    "70B": (80, 8192, 28672, 64, False),
}
VOCABULARY, KEY_HEADS = 128256, 8


def machine(ram, *cards, disk=2000):
    gpus = tuple(Gpu("cuda", f"{size} GB card", size * GIB, size * GIB) for size in cards)
    return Hardware(8, ram * GIB, (ram - 2) * GIB, gpus, free_disk=disk * GIB)


MACHINES = {
    "no GPU": machine(16),
    "8 GB": machine(32, 8),
    "24 GB": machine(64, 24),
    "two cards": machine(64, 12, 24),
    "Apple": Hardware(8, 36 * GIB, 30 * GIB, (Gpu("metal", "Apple GPU", 24 * GIB, 24 * GIB),), free_disk=2000 * GIB),
}


def write_described(folder, size):
    layers, width, inner, heads, tied = SHAPES[size]
    keys = width // heads * KEY_HEADS
    block = {"self_attn.q_proj": (width, width), "self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width),
             "self_attn.o_proj": (width, width), "mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width),
             "mlp.down_proj": (width, inner), "input_layernorm": (width,),
             "post_attention_layernorm": (width,)}  # fmt: skip
    shapes = {f"model.layers.{at}.{name}": shape for at in range(layers) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY, width), "model.norm": (width,)}
    shapes |= {} if tied else {"lm_head": (VOCABULARY, width)}
    header, end = {}, 0
    for name, shape in shapes.items():
        header[f"{name}.weight"] = {
            "dtype": "F16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    copy_tokenizer(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(file.tell() + end)
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": width, "intermediate_size": inner,
              "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": KEY_HEADS,
              "max_position_embeddings": 131072, "tie_word_embeddings": tied}  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
