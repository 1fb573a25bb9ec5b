"""llama.cpp, through llama-cpp-python's low-level API."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import llama_cpp as llama
import numpy as np

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.pictures import PictureEncoder
from loadstone.engine.runtime import BLIND, CPU_STEP, Adapter, FloatArray, RuntimeFacts, Span
from loadstone.errors import LoadError, OutOfMemoryError
from loadstone.runtimes.configs import GGML_OUTPUTS, HEAD_TOKENS, LlamaCppConfig
from loadstone.runtimes.llama_cpp.attention_trial import time_attention
from loadstone.runtimes.llama_cpp.embeds import EmbedsBatch
from loadstone.runtimes.llama_cpp.head import MultiTokenHead
from loadstone.runtimes.llama_cpp.kv_prefixes import KvStates, why_no_prefix
from loadstone.runtimes.llama_cpp.kv_state import UnknownStateError
from loadstone.runtimes.llama_cpp.layer_outputs import layer_outputs
from loadstone.runtimes.llama_cpp.libraries import commit
from loadstone.runtimes.llama_cpp.loading import failure, load_model, logged_errors, on_log, said
from loadstone.runtimes.llama_cpp.memory import SavedState, SequenceMemory
from loadstone.runtimes.llama_cpp.outputs import batches_within
from loadstone.runtimes.llama_cpp.params import context_params
from loadstone.tasks import Report

_ABORTED = 2  # llama_decode's status


class _AbortedError(Exception):
    pass


class LlamaCppRuntime(SequenceMemory):
    def __init__(self, config: LlamaCppConfig, report: Report) -> None:
        self._head: MultiTokenHead | None = None
        self.meanwhile: Callable[[], None] = lambda: None
        try:
            self.model, self._model_params = load_model(config, report)
            head_notes = tuple[str, ...]()
        except LoadError as why:
            if isinstance(why, OutOfMemoryError) or not config.head:
                raise
            config, head_notes = replace(config, head=False), _without_head(why)
            self.model, self._model_params = load_model(config, report)
        self._config = config

        settings = context_params(config)
        step, notes = settings.n_batch, tuple[str, ...]()
        if config.vision:
            report("Reading the picture encoder", None)
            try:
                settings.n_batch = settings.n_ubatch = max(step, self._open_encoder(config))
            except OutOfMemoryError:
                raise
            except LoadError as why:
                notes = (f"{BLIND}{why}",)
            logged_errors.clear()
        self._batch_size = settings.n_batch
        context = llama.llama_init_from_model(self.model, settings)
        if not context:
            raise failure(
                f"llama.cpp could not set up a context of {config.context_length:,} tokens: {said()} "
                + ("Lower context_length or gpu_layers." if config.cache_type == "f16" else "Unset cache_type.")
            )
        super().__init__(self.model, context, swa_full=config.swa_full)
        try:
            self._head = MultiTokenHead(self.model, context, config) if config.head else None
        except LoadError as why:
            head_notes = _without_head(why)
        step, is_plain = min(step, llama.llama_n_batch(context)), not (self._recurrent or self._window)
        self._token_batch, self._embeds_batch = (
            llama.llama_batch_init(step, 0, 1),
            EmbedsBatch(self.model, self._batch_size),
        )
        self.facts = RuntimeFacts(
            device=config.device,
            context_length=config.context_length,
            sequences=settings.n_seq_max,
            verifies_drafts=True,
            takes_back=self._takes_back if self._recurrent else None,
            head_tokens=HEAD_TOKENS if self._head else 0,
            long_step_tokens=step if config.long_steps and is_plain and step > CPU_STEP else 0,
            threads=0 if config.gpu_layers or config.from_disk else config.threads,  # there, they are not what counts
            overlaps=config.gpu_layers == -1 and not config.n_cpu_moe,
            attends_to_idle=config.flash_attention == "off",
            build=f"llama.cpp {commit()}",
            swaps=True,
            step_tokens=min(step, CPU_STEP) if config.long_steps else step,
            vocab_size=llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model)),
            hidden_size=self._embeds_batch.hidden_size,
            sees=bool(config.vision and not notes),
            notes=notes + head_notes,
            residual_shape=(llama.llama_model_n_layer(self.model), llama.llama_model_n_embd(self.model)),
        )
        if reason := why_no_prefix(self.model, config.context_length):
            self.facts = replace(self.facts, why_no_prefix=reason)
        else:
            self._states = KvStates(self.model, config.windowed_layers)
            self.facts = replace(self.facts, kv_shape=self._states.shape)
        self._adapter: llama.llama_adapter_lora_p | None = None
        # Pages the weights in now, and shows a model that cannot run before it is called loaded.
        self.run([Span(0, 0, [0], 1)])
        if self._recurrent or self._window:
            self.facts = replace(self.facts, checkpoint_bytes=self._largest_checkpoint())
        self.truncate(0, 0)

    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        self._unshare_window()
        for span in spans:
            self._note_times(span)
        if sum(span.logits for span in spans) <= GGML_OUTPUTS:
            return self._run(spans)
        parts: dict[int, list[FloatArray]] = {span.sequence: [] for span in spans}
        for batch in batches_within(spans, GGML_OUTPUTS):
            for span, logits in zip(batch, self._run(batch), strict=True):
                parts[span.sequence].append(logits)
        return [np.concatenate(own) for own in parts.values()]

    def run_unless(self, spans: Sequence[Span], is_wanted_back: Callable[[], bool]) -> list[FloatArray] | None:
        callback = llama.ggml_abort_callback(lambda _: is_wanted_back())
        llama.llama_set_abort_callback(self._context, callback, None)
        try:
            return self.run(spans)
        except _AbortedError:
            for span in spans:
                self.truncate(span.sequence, span.position)
            return None
        finally:
            llama.llama_set_abort_callback(self._context, llama.ggml_abort_callback(), None)

    def time_attention(self, is_wanted_back: Callable[[], bool]) -> dict[str, float] | None:
        return time_attention(self.model, self._config, is_wanted_back)

    def use_threads(self, count: int) -> None:
        for context in (self._context, self._head.context) if self._head else (self._context,):
            llama.llama_set_n_threads(context, count, count)

    def draft(self, wanted: Mapping[int, tuple[int, int]]) -> dict[int, list[int]]:
        return self._head.draft(wanted) if self._head else {}

    def truncate(self, sequence: int, length: int) -> int:
        left = super().truncate(sequence, length)
        if self._head:
            self._head.truncate(sequence, self._position_after(sequence, left))
        return left

    def copy(self, source: int, target: int) -> None:
        super().copy(source, target)
        if self._head:
            self._head.copy(source, target)

    def roll_back(self, sequence: int, length: int, checkpoint: SavedState) -> bool:
        if (is_back := super().roll_back(sequence, length, checkpoint)) and self._head:
            self._head.truncate(sequence, self._position_after(sequence, length))
        return is_back

    def _run(self, spans: Sequence[Span]) -> list[FloatArray]:
        if not any(isinstance(span.content, np.ndarray) for span in spans):
            return [*self._decode(self._token_batch, spans).values()]
        # A llama_batch holds ids or embeddings, never both.
        embeds = [span for span in spans if isinstance(span.content, np.ndarray) and not span.bidirectional]
        tokens = [span for span in spans if not isinstance(span.content, np.ndarray)]
        if embeds:
            self._embeds_batch.fill(embeds)
        logits = self._decode(self._embeds_batch.batch, embeds) | self._decode(self._token_batch, tokens)
        for span in spans:
            if span.bidirectional:
                logits |= self._decode_bidirectional(span)
        return [logits[span.sequence] for span in spans]

    def _decode_bidirectional(self, span: Span) -> dict[int, FloatArray]:
        if len(span.content) > self._batch_size:  # llama.cpp would abort
            raise RuntimeError(f"A picture of {len(span.content)} tokens is more than its encoder said it would make")
        self._embeds_batch.fill([span])
        llama.llama_set_causal_attn(self._context, False)
        try:
            return self._decode(self._embeds_batch.batch, [span])
        finally:
            llama.llama_set_causal_attn(self._context, True)

    def get_prefix(self, sequence: int, length: int) -> KvPrefix:
        return self._states.read(self.snapshot(sequence).state.tobytes(), length)

    def set_prefix(self, sequence: int, prefix: KvPrefix) -> None:
        if not self.restore(sequence, SavedState(np.frombuffer(self._states.write(prefix), np.uint8))):
            raise UnknownStateError

    def steer(self, directions: FloatArray | None) -> None:
        values = np.ascontiguousarray(() if directions is None else directions, np.float32)
        data = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) if values.size else None
        if llama.llama_set_adapter_cvec(self._context, data, values.size, values.shape[-1], 1, len(values)):
            raise failure(f"llama.cpp cannot take a control vector: {said()}")

    def layer_outputs(self, texts: Sequence[Sequence[int]]) -> list[FloatArray]:
        return layer_outputs(self.model, context_params(self._config), texts)

    def set_adapter(self, adapter: Adapter | None) -> None:
        logged_errors.clear()
        loaded = llama.llama_adapter_lora_init(self.model, os.fsencode(adapter.path)) if adapter else None
        if adapter and not loaded:
            raise LoadError(f"llama.cpp cannot apply the LoRA {adapter.name}: {said()}")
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
        index, starts = 0, []
        tokens, positions, counts, sequences, outputs = (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.seq_id,
            batch.logits,
        )
        for span in spans:
            count = len(span.content)
            first = span.position if span.positions is None else int(span.positions[0, 0])
            starts.append((first, index))
            for offset in range(count):
                if tokens:
                    tokens[index], positions[index] = span.content[offset], first + offset
                counts[index], sequences[index][0], outputs[index] = 1, span.sequence, offset >= count - span.logits
                index += 1
        batch.n_tokens = index
        if status := llama.llama_decode(self._context, batch):
            raise _AbortedError if status == _ABORTED else RuntimeError(f"llama_decode returned {status}: {said()}")
        self.meanwhile()
        for span, (first, index) in zip(spans, starts, strict=True) if self._head else ():
            if self._head and not isinstance(span.content, np.ndarray):
                self._head.follow(span.sequence, first, span.content, index)
        wanted = sum(span.logits for span in spans)
        logits = np.empty((wanted, self.facts.vocab_size), np.float32)
        if wanted:  # the rows come in the order of the batch
            ctypes.memmove(logits.ctypes.data, llama.llama_get_logits(self._context), logits.nbytes)
        results, start = {}, 0
        for span in spans:
            results[span.sequence] = logits[start : start + span.logits]
            start += span.logits
        return results

    def _open_encoder(self, config: LlamaCppConfig) -> int:
        """Returns the batch that it needs."""
        from loadstone.runtimes.llama_cpp.pictures import MtmdEncoder  # which loads another library

        try:
            encoder = MtmdEncoder(self.model, config, on_log, said)
        except LoadError as error:
            raise failure(str(error)) from None
        self.pictures: PictureEncoder = encoder
        return encoder.largest_bidirectional_tile()


def _without_head(why: LoadError) -> tuple[str, ...]:
    return (f"Its multi-token head does not load, so replies are written without it. {why}",)
