"""The models that every contender runs. The peers need a vocabulary inside a GGUF, so the `gguf` package writes it."""

import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors import safe_open

from benchmarks.large_models import INNER, LAYERS, LINEARS, WIDTH, make_model
from loadstone.files import written_aside
from scripts.harness import STARTER, link_starter

Kind = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class Subject:
    title: str
    gguf: Path
    other_gguf: Path
    folder: Path  # the same shape, for PyTorch
    tokens: int  # in a reply
    rounds: int  # where they are slow
    writes_sense: bool


def subjects(home: Path) -> list[Subject]:
    """They are made once, and kept."""
    starter, random = home / "starter", home / "random"
    if not starter.exists():
        link_starter(home)
        (home / STARTER).rename(starter)
    if not (random / "tokenizer.json").exists():
        shutil.rmtree(random, ignore_errors=True)
        make_model(random, "fp16")
    small, large = files = home / "starter.gguf", home / "random.gguf"
    for path, write in zip(files, (write_starter, write_random), strict=True):
        if not path.exists():
            with written_aside(path) as aside:
                write(aside, starter)
    return [
        Subject("SmolLM2-135M, Q8_0", small, large, starter, 96, 11, writes_sense=True),
        Subject("Random 1.1B, Q4_0", large, small, random, 32, 5, writes_sense=False),
    ]


def write_starter(path: Path, starter: Path) -> None:
    """As Q8_0."""
    config = json.loads((starter / "config.json").read_text())

    def tensors() -> Iterator[tuple[str, Any]]:
        with safe_open(starter / "model.safetensors", "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                values = file.get_tensor(name).float().numpy()
                if "q_proj" in name or "k_proj" in name:  # llama.cpp pairs a head's rows differently
                    half = config["hidden_size"] // config["num_attention_heads"] // 2
                    values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
                yield name, _stored(values, Kind.Q8_0)

    _write(path, starter, config, tensors())


def write_random(path: Path, starter: Path) -> None:
    """TinyLlama's shape with the starter's vocabulary, as Q4_0."""
    random = np.random.default_rng(0)
    config = json.loads((starter / "config.json").read_text()) | {
        "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }  # fmt: skip

    def weights(*shape: int) -> Any:
        return _stored(random.standard_normal(shape, np.float32) * 0.02, Kind.Q4_0)

    ones = _stored(np.ones(WIDTH, np.float32), Kind.F32)
    block = {name: weights(*shape) for name, shape in LINEARS.items()}
    block |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), ones)
    tensors = {f"model.layers.{layer}.{name}": values for layer in range(LAYERS) for name, values in block.items()}
    tensors |= {name: weights(config["vocab_size"], WIDTH) for name in ("model.embed_tokens", "lm_head")}
    # It writes only words: a peer fails on half a character, and an end of turn would cut a reply short.
    tokens = gguf.BpeVocab(starter).vocab
    tensors["lm_head"][0][[number for token, number in tokens.items() if not re.fullmatch("Ġ?[A-Za-z]+", token)]] = 0
    _write(path, starter, config, ((f"{name}.weight", v) for name, v in (tensors | {"model.norm": ones}).items()))


def _stored(values: Any, kind: Kind) -> tuple[Any, Kind]:
    kind = kind if values.ndim == 2 else Kind.F32
    return gguf.quantize(values, kind), kind


def _write(path: Path, starter: Path, config: dict[str, Any], tensors: Iterator[tuple[str, Any]]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    vocabulary = gguf.BpeVocab(starter)
    special = {token["content"] for token in json.loads((starter / "tokenizer.json").read_text())["added_tokens"]}
    tokens = sorted(vocabulary.vocab, key=vocabulary.vocab.__getitem__)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(starter, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, (blocks, kind) in tensors:
        writer.add_tensor(str(names.get_name(name, (".weight",))), blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
