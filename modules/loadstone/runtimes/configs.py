"""What a worker is told to open. Each recipe imports its backend only there."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from loadstone.engine.runtime import Runtime
from loadstone.engine.tokenizers.base import Vocabulary
from loadstone.engine.tokenizers.huggingface import JsonVocabulary, TokenizerFiles
from loadstone.engine.tokenizers.rwkv_world import WorldVocabulary
from loadstone.errors import LoadError
from loadstone.extension.script import Script
from loadstone.formats.checkpoint import Checkpoint
from loadstone.imports import quick_imports
from loadstone.process.child import Parent
from loadstone.process.heap import freeing_at_once
from loadstone.process.oom import explaining_exhaustion
from loadstone.runtimes.placement import Placement, Policy
from loadstone.tasks import Report


@dataclass(frozen=True)
class VocabularySource:
    """A model's tokenizer, without the model: its own files, the one inside a GGUF, or else RWKV's World."""

    files: TokenizerFiles | None
    gguf: Path | None

    def open(self) -> Vocabulary:
        if self.gguf is None:
            return JsonVocabulary(self.files) if self.files else WorldVocabulary()
        from loadstone.runtimes.llama_cpp.tokenizer import read_vocabulary

        return read_vocabulary(self.gguf)


@dataclass(frozen=True)
class GgmlRecipe:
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
    may_use_fewer_threads: bool = False

    def open(self, report: Report) -> tuple[Runtime, Vocabulary]:
        from loadstone.runtimes.llama_cpp.runtime import GgmlRuntime
        from loadstone.runtimes.llama_cpp.tokenizer import GgmlVocabulary

        runtime = GgmlRuntime(self, report)
        return runtime, _fitting(self.tokenizer, runtime) if self.tokenizer else GgmlVocabulary(runtime.model)


@dataclass(frozen=True)
class Zero:
    """One rank's part in DeepSpeed's ZeRO-3."""

    BUFFERS: ClassVar[int] = 4  # for reading from NVMe. Each holds this rank's part of the largest tensor

    offload: Literal["none", "cpu", "nvme"]
    ranks: int
    rank: int
    meeting: Path | tuple[str, int]  # where the ranks find each other: a file, or rank 0's address


@dataclass(frozen=True)
class TorchRecipe:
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
    custom: tuple[Script, str] | None = None  # an extension, and the name of its loader that builds the model

    def open(self, report: Report) -> tuple[Runtime, Vocabulary]:
        report("Starting PyTorch", None)
        with quick_imports():
            from loadstone.runtimes.torch.runtime import TorchRuntime

            kind = TorchRuntime
            if self.policy:
                from loadstone.runtimes.flexgen.runtime import FlexgenRuntime as kind
            elif self.zero:
                from loadstone.runtimes.deepspeed.runtime import ZeroRuntime as kind

        runtime = kind(self, report)
        return runtime, _fitting(self.tokenizer, runtime)

    def follow(self, parent: Parent) -> None:
        """The whole life of a rank other than the first."""
        with quick_imports():
            from loadstone.runtimes.deepspeed.runtime import ZeroRuntime

        parent.remove_when_orphaned(self.scratch)
        with explaining_exhaustion():
            with freeing_at_once(for_good=True):
                runtime = ZeroRuntime(self, parent.report)
            runtime.follow()


@dataclass(frozen=True)
class RwkvRecipe:
    path: Path
    version: int
    strategy: str
    tokenizer: TokenizerFiles | None  # None: the World tokenizer
    context_length: int
    threads: int
    device: str

    def open(self, report: Report) -> tuple[Runtime, Vocabulary]:
        report("Starting PyTorch", None)
        with quick_imports():
            from loadstone.runtimes.rwkv import RwkvRuntime

        report("Reading the weights", None)
        runtime = RwkvRuntime(self)
        return runtime, _fitting(self.tokenizer, runtime) if self.tokenizer else WorldVocabulary()


def _fitting(files: TokenizerFiles, runtime: Runtime) -> Vocabulary:
    vocabulary = JsonVocabulary(files)
    if vocabulary.size > runtime.facts.vocabulary_size:
        raise LoadError(
            f"The tokenizer in {files.folder.name} has {vocabulary.size:,} tokens, but the model knows "
            f"{runtime.facts.vocabulary_size:,}. Use the tokenizer that the model was trained with."
        )
    return vocabulary
