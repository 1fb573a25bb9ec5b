"""Every loader, by name."""

from collections.abc import Sequence

from loadstone.errors import LoadstoneError
from loadstone.models.loaders.auto import AUTO
from loadstone.models.loaders.base import Loader
from loadstone.models.loaders.deepspeed import DEEPSPEED
from loadstone.models.loaders.flexgen import FLEXGEN
from loadstone.models.loaders.llama_cpp import LLAMA_CPP
from loadstone.models.loaders.pytorch import BF16, FP16, FP32
from loadstone.models.loaders.quantized import AWQ, EIGHT_BIT, FOUR_BIT, GPTQ
from loadstone.models.loaders.remote import REMOTE
from loadstone.models.loaders.rwkv import RWKV

LOADERS = (AUTO, LLAMA_CPP, FP16, BF16, FP32, EIGHT_BIT, FOUR_BIT, GPTQ, AWQ, RWKV, FLEXGEN, DEEPSPEED, REMOTE)


def find_loader(name: str, loaders: Sequence[Loader] = LOADERS) -> Loader:
    for loader in loaders:
        if loader.name == name.strip().lower():
            return loader
    raise LoadstoneError(f"There is no loader named '{name}'. Choose from {', '.join(x.name for x in loaders)}.")
