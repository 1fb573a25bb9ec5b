"""What a worker is told to open: plain data, made by a loader in the web process."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from loadstone.engine.tokenizers.huggingface import TokenizerFiles
from loadstone.extension.script import Script
from loadstone.formats.checkpoint import Checkpoint
from loadstone.runtimes.placement import Place, Placement, Policy

# The tokens whose logits llama.cpp sets GPU memory aside for. A whole step's would take 1 GiB with Gemma's vocabulary.
GGML_OUTPUTS = 256
HEAD_TOKENS, HEAD_STEP = 3, 64  # the most that a multi-token head drafts, and reads in one step

# The PyTorch runtime runs these over one shared cache. Their tokens meet only in plain attention, and learn their
# positions only from position_ids. Each is tested.
POOLED_TYPES = frozenset({
    "cohere", "gemma", "gemma3_text", "glm4", "glm4_moe", "gpt2", "gpt_neox", "granite", "llama", "ministral3",
    "mistral", "mixtral", "olmo", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3",
    "stablelm", "starcoder2",
})  # fmt: skip


@dataclass(frozen=True)
class RopeScaling:
    kind: str  # yarn or linear
    factor: float
    original: int  # the context that is stretched

    @property
    def context_length(self) -> int:
        return round(self.original * self.factor)


@dataclass(frozen=True)
class TokenizerSource:
    """A model's tokenizer, without the model: its own files, the one inside a GGUF, or else RWKV's World."""

    files: TokenizerFiles | None
    gguf: Path | None
    chat_template: str | None = None  # in the place of its own


@dataclass(frozen=True)
class Vision:
    """A picture encoder."""

    place: Place
    most_tokens: int  # for one picture, where the model takes any size
    projector: Path | None = None  # llama.cpp's mmproj file
    is_in_model: bool = False  # PyTorch builds it as a part of the model that writes the text


@dataclass(frozen=True)
class LlamaCppConfig:
    path: Path
    tokenizer: TokenizerFiles | None  # None: the one inside the file
    context_length: int
    threads: int
    gpu_layers: int  # -1: all
    device: str
    copy_weights: bool  # into the worker's own memory, rather than map the file
    gpu_split: tuple[int, ...] = ()  # how many of the layers each card takes
    from_disk: bool = False  # the file is larger than the memory for it
    flash_attention: str = "auto"
    cache_type: str = "f16"
    long_steps: bool = False  # there is room to read a prompt in steps of up to LONG_CPU_STEP
    head: bool = False  # its multi-token head is loaded, and drafts
    swa_full: bool = True  # sliding-window layers keep the whole context, so that a chat can be cut back anywhere
    windowed_layers: tuple[bool, ...] = ()  # which have a sliding window
    sequences: int = 8  # each costs a recurrent state, and a window's cells unless swa_full is on
    n_cpu_moe: int = 0  # the experts of so many layers, from the first, stay in RAM
    rope_scaling: RopeScaling | None = None
    vision: Vision | None = None


@dataclass(frozen=True)
class Zero:
    """One rank's part in DeepSpeed's ZeRO-3."""

    BUFFERS: ClassVar[int] = 4  # for reading from NVMe. Each holds this rank's part of the largest tensor

    offload: Literal["none", "cpu", "nvme"]
    ranks: int
    rank: int
    meeting: Path | tuple[str, int]  # where the ranks find each other: a file, or rank 0's address


@dataclass(frozen=True)
class TorchConfig:
    folder: Path  # holds the config, and any code of the model's own
    entry_file: Path  # the weights, or their index
    checkpoint: Checkpoint
    strict: bool  # tensors that the model has no place for are an error
    tokenizer: TokenizerFiles
    context_length: int
    threads: int
    dtype: str
    cpu_dtype: str  # for when the GPU that was planned on turns out to be unusable
    device: str  # auto, cpu or gpu
    expected_gpu: str | None
    trust_remote_code: bool
    bitsandbytes: Mapping[str, object] | None = None  # how to quantize float weights as they load
    kernels: bool = False  # keep packed layers packed
    rewritten: Path | None = None  # their codes in the kernels' layout
    unpack_on_use: bool = False  # keep them packed in a way that has a backward pass
    placement: Placement = Placement("cpu")  # noqa: RUF009 (it is frozen)
    beside: str = ""  # the places other than the main device, for people
    scratch: Path | None = None
    policy: Policy | None = None
    zero: Zero | None = None
    cache_ranges: Path | None = None  # a calibration, by which the cache is kept in 8 bits
    rope_scaling: RopeScaling | None = None
    vision: Vision | None = None
    measurements: Path | None = None  # the folder in which they are remembered
    custom: tuple[Script, str] | None = None  # an extension, and the name of its loader that builds the model


@dataclass(frozen=True)
class RwkvConfig:
    path: Path
    version: int
    strategy: str
    tokenizer: TokenizerFiles | None  # None: the World tokenizer
    context_length: int
    threads: int
    device: str


RuntimeConfig = LlamaCppConfig | TorchConfig | RwkvConfig
