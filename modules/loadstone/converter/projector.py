"""Writes a folder's vision tower as an mmproj file, with llama.cpp's converter."""

import copy
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from loadstone.converter.converting import brief, is_passing
from loadstone.converter.library import config_of, deferred, import_converter
from loadstone.converter.sources import SourceReader
from loadstone.converter.writing import write_out
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.formats.text_part import is_picture_encoder, text_names
from loadstone.formats.vision import PROCESSOR_FILES

_READ_BY_THE_CONVERTER = (*PROCESSOR_FILES, "tokenizer.json", "tokenizer_config.json")


@torch.no_grad()
def write_projector(checkpoint: Checkpoint, folder: Path, file_type: str, target: Path) -> None:
    """`file_type` is one of llama.cpp's, such as MOSTLY_F16."""
    try:
        with tempfile.TemporaryDirectory() as home:  # in the model's own folder, it would also parse the README
            for name in _READ_BY_THE_CONVERTER:
                if (folder / name).is_file():
                    shutil.copyfile(folder / name, Path(home, name))
            _write(checkpoint, Path(home), file_type, target)
    except Exception as error:
        if is_passing(error):
            raise
        raise UnmappableError(f"llama.cpp's converter failed on its picture encoder ({brief(error)})") from None


def _write(checkpoint: Checkpoint, home: Path, file_type: str, target: Path) -> None:
    conversion, reader = import_converter(), SourceReader(checkpoint)
    base, stored = conversion.ModelBase, {k: v for k, v in checkpoint.config.items() if k != "quantization_config"}
    hparams = config_of(stored).to_dict()  # with the defaults that a saved config leaves out
    hparams |= {"architectures": stored["architectures"], "audio_config": None}
    hparams["vision_config"]["architectures"] = None
    weights = {name: partial(deferred, reader.floats(own)) for name, own in _names(checkpoint).items()}

    def index(model: Any, _: str) -> dict[str, Any]:
        return dict(filter(None, map(model.filter_tensors, weights.items())))

    base.load_hparams = staticmethod(lambda *_, **__: copy.deepcopy(hparams))
    base.index_local_tensors = index
    kind = conversion.get_model_class(hparams["architectures"][0], mmproj=True)
    kind.has_audio_encoder = False
    model = kind(home, conversion.base.gguf.LlamaFileType[file_type], home / "unused.gguf", model_name="model")
    model.prepare_tensors()
    model.prepare_metadata(vocab_only=False)
    write_out(model.gguf_writer, target)


def _names(checkpoint: Checkpoint) -> dict[str, str]:
    """Each tensor's as the converter expects it, and as it is."""
    kind, names = (
        checkpoint.config["model_type"],
        {name: name for name in checkpoint.shapes if is_picture_encoder(name)},
    )
    if kind == "gemma3":  # transformers now saves the tower a level higher than it was published
        return {re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): name for name in names}
    if kind == "mistral3":  # its file also holds the embedding of the token that ends a row
        table = "model.embed_tokens.weight"
        names[table] = text_names(checkpoint.shapes)[table]
    return names
