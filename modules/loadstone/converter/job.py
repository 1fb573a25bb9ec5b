"""A conversion as the planner sees it: whether it can be tried, its likely size, and how to run it."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loadstone.engine.runtime import FloatArray, Span
from loadstone.engine.tokenizers.huggingface import HuggingFaceTokenizer, TokenizerFiles
from loadstone.errors import LoadError
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.gguf_types import Storage, size_of
from loadstone.formats.gguf_vocabulary import AddVocabulary, from_definition
from loadstone.formats.mapping.rope import LONGROPE_LIMIT
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.formats.model_types import converter_architecture, stated_text_config, text_config
from loadstone.formats.text_part import text_names
from loadstone.imports import quick_imports
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.tasks import Report

# tests/converter/test_families.py has each of these.
TESTED_TYPES = {
    *("gemma4_text", "glm4_moe", "gpt_oss", "granitemoehybrid", "lfm2", "ministral3", "mixtral", "olmo3"),
    *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "smollm3"),
}
_TYPES_WITH_HEADS = ("qwen3_5_text", "qwen3_5_moe_text")
LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_TABLES = {
    r"embed_tokens_per_layer\.weight": "per_layer_token_embd.weight",
    r"(embed_tokens|wte|embed_in|embeddings)\.weight": "token_embd.weight",
    r"(lm_head|embed_out)\.weight": "output.weight",
}


@dataclass(frozen=True)
class ConverterJob:
    checkpoint: Checkpoint
    architecture: str  # the converter's name for it
    storage: Storage
    add_vocabulary: AddVocabulary | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, storage: Storage) -> "ConverterJob":
        kind = str(checkpoint.config.get("model_type"))[:80]
        if not (architecture := converter_architecture(checkpoint.config)):
            raise UnmappableError(f"llama.cpp's converter does not know the {kind} architecture")
        # gpt-oss interleaves its gate and up rows. GPTQModel just cuts them in two, and other tools may sort them.
        if (
            kind == "gpt_oss"
            and any(".gate_proj." in name for name in checkpoint.packed)
            and not checkpoint.by_gptqmodel
        ):
            raise UnmappableError("its config.json does not say how its experts were split")
        return cls(checkpoint, architecture, storage)

    @property
    def holds_up_to(self) -> tuple[int, str] | None:
        """A context length past which llama.cpp would differ, and why. No short trial would show that."""
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters")
        if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
            return None
        original = (rope | self.config).get("original_max_position_embeddings")
        return (original, LONGROPE_LIMIT) if isinstance(original, int) else None

    @cached_property
    def names(self) -> dict[str, str]:
        """As in `text_names`. Layers past the model's own are only for drafting tokens."""
        count = text_config(self.checkpoint.config).get("num_hidden_layers") or math.inf
        names = text_names(sorted(self.checkpoint.shapes)).items()
        return {name: own for name, own in names if not ((layer := LAYER.search(name)) and int(layer[1]) >= count)}

    @property
    def head_names(self) -> list[str]:
        """Of a multi-token head that llama.cpp can run."""
        has_head = self.config["model_type"] in _TYPES_WITH_HEADS and "mtp.fc.weight" in self.checkpoint.shapes
        return sorted(name for name in self.checkpoint.shapes if has_head and name.startswith("mtp."))

    @property
    def config(self) -> dict[str, Any]:
        """Of the language model."""
        whole = self.checkpoint.config
        config = {key: value for key, value in stated_text_config(whole).items() if key != "quantization_config"}
        if config["model_type"] != whole["model_type"]:
            config["tie_word_embeddings"] = "lm_head.weight" not in self.names
        return config

    @property
    def sizes(self) -> dict[str, int]:
        """Likely ones. A name is GGUF's own only as far as planning needs it: for tables, layers and experts."""
        sizes, shapes = Counter[str](), self.checkpoint.shapes
        for name, stored in self.names.items():
            target = next((table for pattern, table in _TABLES.items() if re.search(pattern, name)), name)
            if layer := LAYER.search(name):
                is_expert = re.search(r"\.experts\.|moe\.(in|out)put_linear", name)
                target = f"blk.{layer[1]}.{'ffn_up_exps.weight' if is_expert else name[layer.end() :]}"
            kind = self.storage.likely_kind(self.checkpoint, stored, target, shapes[stored])
            sizes[target] += size_of(shapes[stored], kind)
        head = sum(
            size_of(shapes[name], self.storage.likely_kind(self.checkpoint, name, name, shapes[name]))
            for name in self.head_names
        )
        behind = f"blk.{self.config.get('num_hidden_layers')}.nextn.eh_proj.weight"
        return dict(sizes) | ({behind: head} if head else {})

    def write(self, target: Path, report: Report) -> None:
        report("Starting llama.cpp's converter", None)
        with quick_imports():
            from loadstone.converter.converting import convert  # it imports PyTorch

        convert(self, target, report)


def convert_projector(checkpoint: Checkpoint, folder: Path, file_type: str, target: Path, report: Report) -> None:
    report("Converting its picture encoder", None)
    with quick_imports():
        from loadstone.converter.projector import write_projector  # it imports PyTorch

    write_projector(checkpoint, folder, file_type, target)


def add_vocabulary(files: TokenizerFiles, rows: int, writer: Any) -> None:
    """Good for looking tokens up. The model's text is still split by its own tokenizer."""
    tokenizer, values = HuggingFaceTokenizer(files), {"ggml.add_space_prefix": False}
    from_definition(tokenizer.definition(), rows, tokenizer.facts.named_tokens, values).add_to(writer)


def logits_of_gguf(path: Path, embeds: FloatArray, texts: list[list[int]], report: Report) -> FloatArray:
    """For each token of each text, behind the embeddings."""
    from loadstone.runtimes.llama_cpp.runtime import LlamaCppRuntime

    config = LlamaCppConfig(
        path,
        None,
        256,
        threads=1,
        gpu_layers=0,
        device="CPU",
        copy_weights=False,
        flash_attention="off",
        cache_type="f32",
    )
    runtime = LlamaCppRuntime(config, report)
    if not runtime.facts.hidden_size:
        raise LoadError("llama.cpp cannot give it a soft prompt")
    logits = []
    for tokens in texts:
        runtime.truncate(0, 0)
        runtime.run([Span(0, 0, embeds, 0)])
        logits += runtime.run([Span(0, len(embeds), tokens, len(tokens))])
    return np.stack(logits)
