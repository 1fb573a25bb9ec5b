"""Every loader, by name."""

from collections.abc import Mapping, Sequence

from loadstone.errors import LoadstoneError
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.loaders.auto import AUTO
from loadstone.models.loaders.base import Loader
from loadstone.models.loaders.deepspeed import DEEPSPEED
from loadstone.models.loaders.encoders import ENCODER_LOADERS, KIND_NAMES
from loadstone.models.loaders.flexgen import FLEXGEN
from loadstone.models.loaders.llama_cpp import LLAMA_CPP
from loadstone.models.loaders.pytorch import BF16, FP16, FP32
from loadstone.models.loaders.quantized import AWQ, EIGHT_BIT, FOUR_BIT, GPTQ
from loadstone.models.loaders.remote import REMOTE
from loadstone.models.loaders.rwkv import RWKV

LOADERS = (AUTO, LLAMA_CPP, FP16, BF16, FP32, EIGHT_BIT, FOUR_BIT, GPTQ, AWQ, RWKV, FLEXGEN, DEEPSPEED, REMOTE)
_KIND_NAMES = {"gguf": "GGUF files", "rwkv": "RWKV's own files", "float": "float weights", "remote": "remote models"}


def find_loader(name: str, loaders: Sequence[Loader] = LOADERS) -> Loader:
    for loader in loaders:
        if loader.name == name.strip().lower():
            return loader
    raise LoadstoneError(f"There is no loader named '{name}'. Choose from {', '.join(x.name for x in loaders)}.")


def opens(loader: Loader, entry: ModelEntry) -> bool:
    return loader.opens(entry) and (entry.task == "generate" or loader.name in ENCODER_LOADERS)


def why_not(loader: Loader, entry: ModelEntry | None, unavailable: Mapping[str, str]) -> str | None:
    """None if the loader can be used, and for that model."""
    if entry and not entry.problem and not opens(loader, entry):
        others = [other.name for other in LOADERS[1:] if opens(other, entry)]
        what = _KIND_NAMES.get(entry.kind, f"{entry.precision} weights")
        what = KIND_NAMES[entry.task] if loader.opens(entry) else what
        return f"This loader does not open {what}. Use {', '.join(others)} or auto."
    return next((unavailable[backend] for backend in loader.needs if backend in unavailable), None)
