"""llama.cpp, through llama-cpp-python's low-level API."""

import ctypes
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

import llama_cpp as llama
import numpy as np

from loadstone.engine.runtime import Adapter, FloatArray, RuntimeFacts, Span
from loadstone.errors import LoadError, OutOfMemoryError
from loadstone.runtimes.configs import GGML_OUTPUTS, LlamaCppConfig
from loadstone.runtimes.llama_cpp.embeds import EmbedsBatch
from loadstone.runtimes.llama_cpp.memory import SequenceMemory
from loadstone.runtimes.llama_cpp.outputs import batches_within
from loadstone.runtimes.llama_cpp.params import context_params, model_params
from loadstone.runtimes.llama_cpp.threads import choose_threads
from loadstone.tasks import Report

_NO_MEMORY = "(failed|unable) to allocate|out of memory|insufficient memory|Cannot allocate memory|bad_alloc"
_WARNING, _ERROR = 3, 4  # ggml.h's levels; the binding's own table is out of date
_errors: list[str] = []


@llama.llama_log_callback  # a process has one, and C holds only its address, so it must outlive every runtime
def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level in (_WARNING, _ERROR):
        print(line, file=sys.stderr)
    if level == _ERROR:
        _errors.append(line)


class LlamaCppRuntime(SequenceMemory):
    def __init__(self, config: LlamaCppConfig, report: Report) -> None:
        _errors.clear()
        llama.llama_log_set(_on_log, ctypes.c_void_p(0))
        llama.llama_backend_init()
        on_gpu = config.gpu_layers != 0
        self.model = self._load(config, report)

        settings = context_params(config)
        step = settings.n_batch
        context = llama.llama_init_from_model(self.model, settings)
        if not context:
            raise self._failure(
                f"llama.cpp could not set up a context of {config.context_length:,} tokens: {self._said()} "
                + ("Lower context_length or gpu_layers." if config.cache_type == "f16" else "Unset cache_type.")
            )
        super().__init__(self.model, context, swa_full=config.swa_full)
        self._threads = self._most_threads = config.threads
        # A GPU's steps are not over when llama_decode returns, and a disk's take what the disk takes.
        chooses = config.may_use_fewer_threads and config.threads > 1 and not (on_gpu or config.from_disk)
        self._chooser = choose_threads(config.threads) if chooses else None
        if self._chooser:
            next(self._chooser)
        self._token_batch, self._embeds_batch = llama.llama_batch_init(step, 0, 1), EmbedsBatch(self.model, step)
        self.facts = RuntimeFacts(
            device=config.device,
            context_length=config.context_length,
            sequences=settings.n_seq_max,
            verifies_drafts=not self._recurrent,
            swaps=True,
            step_tokens=min(step, llama.llama_n_batch(context)),
            vocab_size=llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model)),
            hidden_size=self._embeds_batch.hidden_size,
        )
        self._adapter: llama.llama_adapter_lora_p | None = None
        # Pages the weights in now, and shows a model that cannot run before it is called loaded.
        self.run([Span(0, 0, [0], 1)])
        if self._recurrent or self._window:
            self.facts = replace(self.facts, checkpoint_bytes=self._largest_checkpoint())
        self.truncate(0, 0)

    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        self._unshare_window()
        if sum(span.logits for span in spans) <= GGML_OUTPUTS:
            return self._run(spans)
        parts: dict[int, list[FloatArray]] = {span.sequence: [] for span in spans}
        for batch in batches_within(spans, GGML_OUTPUTS):
            for span, logits in zip(batch, self._run(batch), strict=True):
                parts[span.sequence].append(logits)
        return [np.concatenate(own) for own in parts.values()]

    def _run(self, spans: Sequence[Span]) -> list[FloatArray]:
        # A llama_batch holds ids or embeddings, never both.
        embeds = [span for span in spans if isinstance(span.content, np.ndarray)]
        tokens = [span for span in spans if not isinstance(span.content, np.ndarray)]
        if embeds:
            self._embeds_batch.fill(embeds)
        logits = self._decode(self._embeds_batch.batch, embeds) | self._decode(self._token_batch, tokens)
        return [logits[span.sequence] for span in spans]

    def set_adapter(self, adapter: Adapter | None) -> None:
        _errors.clear()
        loaded = llama.llama_adapter_lora_init(self.model, os.fsencode(adapter.path)) if adapter else None
        if adapter and not loaded:
            raise LoadError(f"llama.cpp cannot apply the LoRA {adapter.name}: {self._said()}")
        adapters, scales = (
            (llama.llama_adapter_lora_p_ctypes * 1)(loaded),
            (ctypes.c_float * 1)(adapter.scale if adapter else 0),
        )
        llama.llama_set_adapters_lora(self._context, adapters, int(adapter is not None), scales)
        if self._adapter:
            llama.llama_adapter_lora_free(self._adapter)
        self._adapter = loaded

    def _largest_checkpoint(self) -> int:
        """Sequence 0 holds one token. A second shows what each position of a window adds."""
        first = self._checkpoint_bytes(0)
        if (positions := min(self._window, self.facts.context_length)) < 2:
            return first
        self.run([Span(0, 1, [0], 0)])
        return first + (positions - 1) * (self._checkpoint_bytes(0) - first)

    def _decode(self, batch: llama.llama_batch, spans: Sequence[Span]) -> dict[int, FloatArray]:
        if not spans:
            return {}
        index = 0
        for span in spans:
            count = len(span.content)
            for offset in range(count):
                if batch.token:
                    batch.token[index] = span.content[offset]
                    batch.pos[index] = span.position + offset
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = span.sequence
                batch.logits[index] = offset >= count - span.logits
                index += 1
        batch.n_tokens = index
        started = time.perf_counter()
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}: {self._said()}")
        if self._chooser and index == 1:
            self._use_threads(self._chooser.send(time.perf_counter() - started))
        wanted = sum(span.logits for span in spans)
        logits = np.empty((wanted, self.facts.vocab_size), np.float32)
        if wanted:  # the rows come in the order of the batch
            ctypes.memmove(logits.ctypes.data, llama.llama_get_logits(self._context), logits.nbytes)
        results, start = {}, 0
        for span in spans:
            results[span.sequence] = logits[start : start + span.logits]
            start += span.logits
        return results

    def _use_threads(self, count: int) -> None:
        if count != self._threads:
            self._threads = count
            llama.llama_set_n_threads(self._context, count, self._most_threads)

    def _load(self, config: LlamaCppConfig, report: Report) -> llama.llama_model_p:
        def on_progress(fraction: float, _: object) -> bool:
            report("Reading the weights", fraction)
            return True

        self._model_params = settings = model_params(config)  # kept, because C holds only addresses in it
        settings.progress_callback = llama.llama_progress_callback(on_progress)
        model = llama.llama_model_load_from_file(os.fsencode(config.path), settings)
        if not model:
            raise self._failure(f"llama.cpp cannot load {config.path.name}: {self._said()}")
        return model

    def _failure(self, message: str) -> LoadError:
        if failed := next((line for line in _errors if re.search(_NO_MEMORY, line)), None):
            return OutOfMemoryError(message, on_gpu=bool(re.search("cuda|rocm|hip|metal|vulkan", failed.lower())))
        return LoadError(message)

    def _said(self) -> str:
        return (_errors[0].rstrip(".") if _errors else "it gave no reason") + "."
