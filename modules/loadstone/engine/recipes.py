"""What a worker is told to open. Each recipe imports its backend only there."""

from dataclasses import dataclass
from pathlib import Path

from loadstone.engine.json_vocabulary import JsonVocabulary, TokenizerFiles
from loadstone.engine.runtime import Runtime
from loadstone.engine.vocabulary import Vocabulary
from loadstone.errors import LoadError
from loadstone.imports import quick_imports
from loadstone.tasks import Report


@dataclass(frozen=True)
class GgmlRecipe:
    path: Path
    tokenizer: TokenizerFiles | None  # None: the one inside the file
    context_length: int
    threads: int
    gpu_layers: int  # -1: all
    device: str
    copy_weights: bool  # into the worker's own memory, rather than map the file

    def open(self, report: Report) -> tuple[Runtime, Vocabulary]:
        from loadstone.engine.runtimes.ggml import GgmlRuntime
        from loadstone.engine.runtimes.ggml_vocabulary import GgmlVocabulary

        runtime = GgmlRuntime(self, report)
        return runtime, _fitting(self.tokenizer, runtime) if self.tokenizer else GgmlVocabulary(runtime.model)


@dataclass(frozen=True)
class TorchRecipe:
    folder: Path
    files: tuple[Path, ...]
    tokenizer: TokenizerFiles
    context_length: int
    threads: int
    dtype: str
    cpu_dtype: str  # for when the GPU that was planned on turns out to be unusable
    device: str  # auto, cpu or gpu
    expected_gpu: str | None
    trust_remote_code: bool

    def open(self, report: Report) -> tuple[Runtime, Vocabulary]:
        report("Starting PyTorch", None)
        with quick_imports():
            from loadstone.engine.runtimes.pytorch import TorchRuntime

        runtime = TorchRuntime(self, report)
        return runtime, _fitting(self.tokenizer, runtime)


def _fitting(files: TokenizerFiles, runtime: Runtime) -> Vocabulary:
    vocabulary = JsonVocabulary(files)
    if vocabulary.size > runtime.facts.vocabulary_size:
        raise LoadError(
            f"The tokenizer in {files.folder.name} has {vocabulary.size:,} tokens, but the model knows "
            f"{runtime.facts.vocabulary_size:,}. Use the tokenizer that the model was trained with."
        )
    return vocabulary
