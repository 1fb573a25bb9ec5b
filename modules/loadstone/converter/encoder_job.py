"""The conversion of an embedding or rerank model, as the planner sees it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.files import read_object
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.gguf_types import Storage, size_of
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.formats.sentence_transformers import Recipe, Step, dense_step
from loadstone.imports import quick_imports
from loadstone.runtimes.configs import LlamaCppConfig, TorchConfig
from loadstone.tasks import Report

ENCODER_VERSION = 1  # raise it when the same checkpoint would be written differently
# The converter's name for each model_type.
ARCHITECTURES = {
    "bert": "BertModel", "camembert": "XLMRobertaModel", "distilbert": "DistilBertModel", "roberta": "RobertaModel",
    "xlm-roberta": "XLMRobertaModel", "modernbert": "ModernBertModel", "gemma3_text": "Gemma3TextModel",
    "llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM", "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}  # fmt: skip
# A classifier's layers, each with its activation, and the token that it reads.
_HEADS = {
    (("bert.pooler.dense", "Tanh"), ("classifier", "Identity")): "cls",
    (("classifier.dense", "Tanh"), ("classifier.out_proj", "Identity")): "cls",
    (("pre_classifier", "ReLU"), ("classifier", "Identity")): "cls",
    (("score", "Identity"),): "lasttoken",
}
_WRAPPERS = ("bert.", "roberta.", "distilbert.", "model.")
_OUTSIDE = ("pooler.", "classifier.", "pre_classifier.", "score.", "lm_head.", "cls.", "head.", "decoder.", "vocab_")


@dataclass(frozen=True)
class EncoderJob:
    """Only the transformer is converted. The pooling and any head stay in the recipe."""

    on_torch: TorchConfig  # the reference
    recipe: Recipe
    storage: Storage

    def __post_init__(self) -> None:
        config = self.checkpoint.config
        if (kind := str(config.get("model_type"))[:80]) not in ARCHITECTURES:
            raise UnmappableError(f"Loadstone converts no embedding model of the {kind} architecture")
        if self.on_torch.trust_remote_code and config.get("auto_map"):
            raise UnmappableError("it has code of its own, which --trust-remote-code lets run")

    @property
    def checkpoint(self) -> Checkpoint:
        return self.on_torch.checkpoint

    @property
    def names(self) -> dict[str, str]:
        """The transformer's tensors, as they are named when it is saved alone, and as they are."""
        stored = {
            next((name.removeprefix(start) for start in _WRAPPERS if name.startswith(start)), name): name
            for name in self.checkpoint.plain
        }
        return {name: own for name, own in stored.items() if not (name.startswith(_OUTSIDE) or name.endswith("_ids"))}

    @property
    def second_segment(self) -> int:
        """llama.cpp has no token types, so a reranker gets a second copy of its table, for a pair's second text."""
        table = self.names.get("embeddings.word_embeddings.weight")
        types = self.names.get("embeddings.token_type_embeddings.weight")
        shapes = self.checkpoint.shapes
        return shapes[table][0] if self.recipe.task == "rerank" and table and types and shapes[types][0] > 1 else 0

    @property
    def converted_recipe(self) -> Recipe:
        recipe = replace(self.recipe, second_segment=self.second_segment)
        if not recipe.has_own_head:
            return recipe
        tensors = self.checkpoint.tensors
        for layers, pooling in _HEADS.items():
            if all(f"{layer}.weight" in tensors for layer, _ in layers):
                steps: tuple[Step, ...] = tuple(dense_step(tensors, *layer) for layer in layers)
                return replace(recipe, has_own_head=False, pooling=(pooling,), steps=steps)
        raise UnmappableError("Loadstone does not know its classifier")

    @property
    def size(self) -> int:
        """A likely one."""
        tensors = [self.checkpoint.tensors[own] for own in self.names.values()]
        tensors += [max(tensors, key=lambda one: one.elements)] if self.second_segment else []
        return sum(size_of(one.shape, self.storage.float_kind("", one.shape, one.dtype)) for one in tensors)

    def write(self, on_ggml: LlamaCppConfig, target: Path, report: Report) -> None:
        """`on_ggml` is how it is to be run, once it is in its place."""
        report("Starting llama.cpp's converter", None)
        with quick_imports():
            from loadstone.converter.encoders import convert_encoder  # it imports PyTorch

        convert_encoder(self, on_ggml, target, report)


def timings_path(converted: Path) -> Path:
    return converted.with_suffix(".timings")


def measured_speedup(converted: Path, device: str) -> float | None:
    """How many times as fast as llama.cpp PyTorch was, if the conversion was tried on that device."""
    with suppress(BadFileError, KeyError, TypeError, ZeroDivisionError):
        timings = read_object(timings_path(converted))
        if (timings["version"], timings["device"]) == (ENCODER_VERSION, device):
            return float(timings["ggml_seconds"] / timings["torch_seconds"])
    return None
