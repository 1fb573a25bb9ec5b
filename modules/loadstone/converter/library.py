"""Drives llama.cpp's converter as a library: our weights go in, and its tensors come out unevaluated."""

import copy
import importlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from loadstone.converter.sources import Source
from loadstone.formats.gguf_vocabulary import AddVocabulary
from loadstone.install.llama_source import source_dir

Weights = dict[str, Callable[[], Any]]  # each makes one of the converter's deferred tensors, anew


@cache
def import_converter() -> Any:
    """It needs the gguf package that comes with it, which takes the place of the installed one in this process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(source_dir()), str(source_dir() / "gguf-py")]
    return importlib.import_module("conversion")


def config_of(values: Mapping[str, Any]) -> Any:
    kind = CONFIG_MAPPING[values["model_type"]]
    # A config can name kernels for transformers to fetch and run.
    plain = {key: value for key, value in values.items() if "_implementation" not in key and key != "auto_map"}
    return kind.from_dict(kind._decode_special_floats(copy.deepcopy(plain)))


def run_converter(
    hparams: dict[str, Any], weights: Weights, add_vocabulary: AddVocabulary | None = None
) -> tuple[Any, dict[str, Any]]:
    """Its GGUFWriter, filled but not written, and the torch side of the writer's tensors, by name."""
    conversion = import_converter()
    base, gguf = conversion.ModelBase, conversion.base.gguf

    def index(model: Any, _: str) -> dict[str, Any]:
        return dict(filter(None, map(model.filter_tensors, weights.items())))

    # It has no other way in than a folder of its own liking. The tokenizer stays a file of its own.
    base.load_hparams = staticmethod(lambda *_, **__: copy.deepcopy(hparams))
    base.index_local_tensors = index
    base.no_mtp = not any(name.startswith("mtp.") for name in weights)
    conversion.TextModel.prepare_metadata = base.prepare_metadata
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(hparams))
        # Gemma cuts its embeddings down to the length of this list.
        placeholder = {"model": {"vocab": [0] * hparams["vocab_size"]}, "added_tokens": []}
        Path(folder, "tokenizer.json").write_text(json.dumps(placeholder))
        kind = conversion.get_model_class(hparams["architectures"][0])
        kind._original_block_count = hparams.get("num_hidden_layers")  # a head's layer comes behind those
        model = kind(Path(folder), gguf.LlamaFileType.MOSTLY_F16, Path(folder, "unused.gguf"), model_name="model")
        model = getattr(model, "impl", model)  # Mistral 3 hands its work on
        tensors = _record_tensors(model)
        model.prepare_tensors()
        model.prepare_metadata(vocab_only=False)
    if add_vocabulary:
        add_vocabulary(model.gguf_writer)
    else:
        model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(hparams["vocab_size"])
    return model.gguf_writer, tensors


def deferred(source: Source) -> Any:
    lazy = import_converter().LazyTorchTensor
    # In float16, the converter's own arithmetic would round.
    dtype = getattr(torch, source.dtype) if "int" in source.dtype else torch.float32
    meta = lazy.meta_with_dtype_and_shape(dtype, source.shape)
    return lazy(meta=meta, args=(source,), func=lambda whole: whole.values().to(dtype, copy=True))


def _record_tensors(model: Any) -> dict[str, Any]:
    tensors, modify = {}, model.modify_tensors

    def modify_and_record(*args: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        for name, tensor in modify(*args, **options):
            if not isinstance(tensor, torch.Tensor):  # those that it has made itself are small
                tensors[name] = tensor
            yield name, tensor

    model.modify_tensors = modify_and_record
    return tensors
