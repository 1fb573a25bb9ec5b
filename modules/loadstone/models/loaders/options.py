"""Loader options, declared once for the UI, the API and the command line. One left unset is chosen for you."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from loadstone.errors import LoadstoneError
from loadstone.models.memory.budget import parse_size, parse_sizes
from loadstone.models.memory.streaming import parse_percent
from loadstone.settings import OptionValue


@dataclass(frozen=True)
class Option:
    name: str
    label: str
    help: str
    bounds: tuple[int, int] | None = None  # for a number
    choices: tuple[str, ...] = ()
    fractional: bool = False
    check: Callable[[str], object] | None = None  # for a list of values, which is kept as text. It raises if it is bad

    @property
    def is_switch(self) -> bool:
        return {*self.choices} == {"off", "on"}

    def parse(self, value: object) -> OptionValue:
        if self.is_switch and isinstance(value, bool):
            return "on" if value else "off"
        if self.check:
            self.check(text := " ".join(map(str, value)) if isinstance(value, list) else str(value))
            return text
        if self.bounds is None:
            if not isinstance(value, str) or (self.choices and value not in self.choices):
                wanted = f"one of {', '.join(self.choices)}" if self.choices else "text"
                raise LoadstoneError(f"{self.name} must be {wanted}, not {value!r}.")
            return value
        lowest, highest = self.bounds
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        number = cast(float, value)
        if not (is_number and lowest <= number <= highest and (self.fractional or number % 1 == 0)):
            wanted = "number" if self.fractional else "whole number"
            raise LoadstoneError(f"{self.name} must be a {wanted} from {lowest} to {highest:,}, not {value!r}.")
        return float(number) if self.fractional else int(number)


CONTEXT_LENGTH = Option(
    "context_length",
    "Context length",
    "Default: the model's, up to 8,192.",
    (16, 2**24),
)
THREADS = Option("threads", "CPU threads", "Default: up to one for each physical core.", (1, 1024))
GPU_LAYERS = Option("gpu_layers", "GPU layers", "Default: as many as fit. -1 is all.", (-1, 10_000))
DEVICE = Option("device", "Device", "Default: the GPU, if there is one.", choices=("auto", "gpu", "cpu"))
TOKENIZER = Option("tokenizer", "Tokenizer", "A folder or repository to take it from.")
BASE_MODEL = Option("base_model", "Base model", "A folder or repository with the config.")
LORA = Option("lora", "LoRA", "An adapter in the LoRA folder.")
LORA_SCALE = Option("lora_scale", "LoRA scale", "Default: 1. It changes with no reload.", (-100, 100), fractional=True)
EMBEDDINGS = Option(
    "embeddings", "Embeddings and head", "At 4 bits or fewer, auto stores Q8_0.", choices=("auto", "keep")
)
QUANT_TYPE = Option("quant_type", "4-bit type", "NF4 suits most weights.", choices=("nf4", "fp4"))
DOUBLE_QUANT = Option("double_quant", "Double quantization", "Saves 0.4 bits a weight.", choices=("off", "on"))
RWKV_STRATEGY = Option("rwkv_strategy", "RWKV strategy", "Such as cpu fp32, or cuda fp16i8.")
PRECISION = Option(
    "precision", "Precision", "auto rounds the weights only to make them fit.", choices=("auto", "keep", "8bit", "4bit")
)
AUTO_DEVICES = Option("auto_devices", "Spread over devices", "What one GPU cannot hold goes on.", choices=("off", "on"))
GPU_MEMORY = Option(
    "gpu_memory",
    "GPU memory",
    "A cap for each card, such as 10 3500MiB. A bare number is GiB.",
    check=partial(parse_sizes, "gpu_memory"),
)
CPU_MEMORY = Option("cpu_memory", "RAM", "A cap, such as 16 (GiB) or 900MiB.", check=partial(parse_size, "cpu_memory"))
DISK = Option("disk", "Overflow to disk", "For what does not fit in memory.", choices=("off", "on"))
PLACEMENT = (GPU_LAYERS, AUTO_DEVICES, GPU_MEMORY, CPU_MEMORY, DISK)
DTYPE = Option("dtype", "Float type", "Default: as it is stored.", choices=("auto", "fp16", "bf16", "fp32"))
PERCENT = Option("percent", "Percent", "GPU and RAM shares of weights, cache and activations.", check=parse_percent)
COMPRESS_WEIGHT = Option("compress_weight", "Compress weights", "To 4 bits, in groups of 64.", choices=("off", "on"))
PIN_WEIGHT = Option("pin_weight", "Pin weights", "Locked in RAM, they reach a GPU faster.", choices=("on", "off"))
RANKS = Option("ranks", "Ranks", "Default: one for each GPU.", (1, 64))
OFFLOAD = Option("offload", "Offload", "Default: only as far as needed.", choices=("auto", "none", "cpu", "nvme"))
SPECULATION = Option("speculation", "Speculation", "Checks several likely tokens in a step.", choices=("on", "off"))
DRAFT_MODEL = Option("draft_model", "Draft model", "A small relative that guesses ahead.")
FLASH_ATTENTION = Option(
    "flash_attention", "Flash attention", "auto uses it wherever it runs.", choices=("auto", "on", "off")
)
CACHE_TYPE = Option("cache_type", "Cache type", "q8_0 halves the cache's memory.", choices=("f16", "q8_0", "q4_0"))
CACHE_8BIT = Option("cache_8bit", "8-bit cache", "For a model that the lab has calibrated.", choices=("off", "on"))
HINTS = (
    Option("wbits", "GPTQ bits", "Only a hint: the tensors decide.", (1, 16)),
    Option("groupsize", "GPTQ group size", "Only a hint: the tensors decide.", (-1, 2**20)),
)
ALL_OPTIONS = (
    CONTEXT_LENGTH, THREADS, DEVICE, PRECISION, *PLACEMENT, PERCENT, COMPRESS_WEIGHT, PIN_WEIGHT, RANKS, OFFLOAD, DTYPE,
    QUANT_TYPE, DOUBLE_QUANT, EMBEDDINGS, RWKV_STRATEGY, BASE_MODEL, TOKENIZER, LORA, LORA_SCALE, SPECULATION,
    DRAFT_MODEL, FLASH_ATTENTION, CACHE_TYPE, CACHE_8BIT, *HINTS,
)  # fmt: skip
_ONLY_AT_START = {"trust_remote_code", "disk_cache_dir", "nvme_offload_dir", "url", "remote"}


def resolve_options(
    loader: str, declared: Sequence[Option], inherited: Mapping[str, object], given: Mapping[str, object]
) -> dict[str, OptionValue]:
    """`given` over `inherited`. A given None goes back to the default; inherited ones of other loaders drop out."""
    known = {option.name: option for option in declared}
    if unknown := sorted(given.keys() - known.keys()):
        hint = " It can be given only on the command line." if _ONLY_AT_START & {*unknown} else ""
        raise LoadstoneError(
            f"The {loader} loader has no option {', '.join(unknown)}.{hint} Its options are {', '.join(known)}."
        )
    merged = {**inherited, **given}
    return {name: option.parse(merged[name]) for name, option in known.items() if merged.get(name) not in (None, "")}
