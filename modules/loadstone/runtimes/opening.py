"""From a runtime config to a running backend. Each backend is imported only in the worker that needs it."""

from collections.abc import Mapping, Sequence
from functools import partial

from loadstone.engine.runtime import Runtime
from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.engine.tokenizers.huggingface import HuggingFaceTokenizer, TokenizerFiles
from loadstone.engine.tokenizers.rwkv_world import WorldTokenizer
from loadstone.errors import LoadError
from loadstone.imports import quick_imports
from loadstone.process.child import Parent
from loadstone.process.heap import freeing_at_once
from loadstone.process.oom import explaining_oom
from loadstone.process.ranks.group import OnFailure
from loadstone.process.ranks.local import LocalRanks
from loadstone.runtimes.configs import LlamaCppConfig, RuntimeConfig, RwkvConfig, TokenizerSource, TorchConfig
from loadstone.tasks import Report


def open_runtime(config: RuntimeConfig, report: Report) -> tuple[Runtime, Tokenizer]:
    if isinstance(config, LlamaCppConfig):
        return _open_llama_cpp(config, report)
    report("Starting PyTorch", None)
    runtime = _open_rwkv(config, report) if isinstance(config, RwkvConfig) else _open_torch(config, report)
    return runtime, _fitting(config.tokenizer, runtime) if config.tokenizer else WorldTokenizer()


def open_tokenizer(source: TokenizerSource) -> Tokenizer:
    tokenizer: Tokenizer
    if source.gguf is None:
        tokenizer = HuggingFaceTokenizer(source.files) if source.files else WorldTokenizer()
    else:
        from loadstone.runtimes.llama_cpp.tokenizer import read_tokenizer

        tokenizer = read_tokenizer(source.gguf)
    tokenizer.facts = tokenizer.facts.with_template(source.chat_template)
    return tokenizer


def start_ranks(configs: Sequence[TorchConfig], environment: Mapping[str, str], on_failure: OnFailure) -> LocalRanks:
    """DeepSpeed's ranks other than the first, each in a process of its own."""
    work = {config.zero.rank: partial(_follow_first_rank, config) for config in configs if config.zero}
    return LocalRanks(work, environment, on_failure)


def _open_llama_cpp(config: LlamaCppConfig, report: Report) -> tuple[Runtime, Tokenizer]:
    from loadstone.runtimes.llama_cpp.runtime import LlamaCppRuntime
    from loadstone.runtimes.llama_cpp.tokenizer import GgufTokenizer

    runtime = LlamaCppRuntime(config, report)
    return runtime, _fitting(config.tokenizer, runtime) if config.tokenizer else GgufTokenizer(runtime.model)


def _open_torch(config: TorchConfig, report: Report) -> Runtime:
    with quick_imports():
        from loadstone.runtimes.torch.runtime import TorchRuntime

        kind = TorchRuntime
        if config.policy:
            from loadstone.runtimes.flexgen.runtime import FlexgenRuntime as kind
        elif config.zero:
            from loadstone.runtimes.deepspeed.runtime import ZeroRuntime as kind
    return kind(config, report)


def _open_rwkv(config: RwkvConfig, report: Report) -> Runtime:
    with quick_imports():
        from loadstone.runtimes.rwkv import RwkvRuntime

    report("Reading the weights", None)
    return RwkvRuntime(config)


def _follow_first_rank(config: TorchConfig, parent: Parent) -> None:
    with quick_imports():
        from loadstone.runtimes.deepspeed.runtime import ZeroRuntime

    parent.remove_when_orphaned(config.scratch)
    with explaining_oom():
        with freeing_at_once(for_good=True):
            runtime = ZeroRuntime(config, parent.report)
        runtime.follow()


def _fitting(files: TokenizerFiles, runtime: Runtime) -> Tokenizer:
    tokenizer = HuggingFaceTokenizer(files)
    if tokenizer.size > runtime.facts.vocab_size:
        raise LoadError(
            f"The tokenizer in {files.folder.name} has {tokenizer.size:,} tokens, but the model knows "
            f"{runtime.facts.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    return tokenizer
