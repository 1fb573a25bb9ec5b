"""An embedding or rerank model in llama.cpp, and the tokenizer inside its GGUF."""

import ctypes
from collections.abc import Sequence

import llama_cpp as llama
import numpy as np

from loadstone.engine.encoding.encoder import Frame, Tokens
from loadstone.engine.runtime import FloatArray, RuntimeFacts
from loadstone.formats.sentence_transformers import Recipe
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.runtimes.llama_cpp.loading import failure, load_model, metadata, said
from loadstone.tasks import Report

_MOST_INPUTS = 64
_POOLINGS = {
    "mean": llama.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama.LLAMA_POOLING_TYPE_CLS,
    "lasttoken": llama.LLAMA_POOLING_TYPE_LAST,
}


class LlamaCppEncoder:
    """A GGUF as it was published is pooled by llama.cpp, as its heads are inside. A converted folder is not."""

    pads = False

    def __init__(self, config: LlamaCppConfig, recipe: Recipe, step: int, report: Report) -> None:
        self.model, self._model_params = load_model(config, report)
        architecture = metadata(self.model, "general.architecture")
        self._pools, self._second_segment = config.tokenizer is None, recipe.second_segment
        self._gives_odds = recipe.has_own_head and architecture.startswith("qwen3")
        size = max(config.context_length, step)
        params = llama.llama_context_default_params()
        params.embeddings, params.pooling_type = True, llama.LLAMA_POOLING_TYPE_NONE
        if self._pools:
            params.pooling_type = llama.LLAMA_POOLING_TYPE_RANK if recipe.has_own_head else _POOLINGS[recipe.pooling[0]]
        # A decoder can read a text in several steps, unless llama.cpp is to pool more than its last token.
        is_causal = metadata(self.model, f"{architecture}.attention.causal") != "false"
        in_steps = is_causal and (not self._pools or self._gives_odds or recipe.pooling == ("lasttoken",))
        params.n_ctx = params.n_batch = size
        params.n_ubatch = step if in_steps else size
        # Each sequence of a recurrent model would take a state of its own.
        is_recurrent = llama.llama_model_is_recurrent(self.model) or llama.llama_model_is_hybrid(self.model)
        params.n_seq_max, params.kv_unified = 1 if is_recurrent else _MOST_INPUTS, True
        params.n_threads = params.n_threads_batch = config.threads
        params.offload_kqv = params.op_offload = config.gpu_layers != 0
        if not (context := llama.llama_init_from_model(self.model, params)):
            raise failure(f"llama.cpp could not set up a context of {size:,} tokens: {said()} Lower context_length.")
        self._context, self._memory = context, llama.llama_get_memory(context)
        width = llama.llama_model_n_cls_out if recipe.has_own_head else llama.llama_model_n_embd_out
        self._width = width(self.model)
        self._sequence_ids = np.arange(params.n_seq_max, dtype=np.int32)
        self.facts = RuntimeFacts(
            device=config.device,
            context_length=config.context_length,
            sequences=params.n_seq_max,
            step_tokens=step,
            vocab_size=llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model)),
            hidden_size=0,
        )

    def run(self, batch: Sequence[Tokens]) -> list[FloatArray]:
        lengths = [len(one.ids) for one in batch]
        self._decode(batch, lengths)
        if not self._pools:
            states = np.ctypeslib.as_array(llama.llama_get_embeddings(self._context), (sum(lengths), self._width))
            return np.split(states.copy(), np.cumsum(lengths[:-1], dtype=int))
        pooled = (llama.llama_get_embeddings_seq(self._context, number) for number in range(len(batch)))
        rows = [np.ctypeslib.as_array(row, (1, self._width)).copy() for row in pooled]
        if self._gives_odds:  # of yes and of no, where other rerankers give a logit
            return [-np.diff(np.log(row.clip(1e-30))) for row in rows]
        return rows

    def _decode(self, batch: Sequence[Tokens], lengths: list[int]) -> None:
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        ids = np.concatenate([one.ids for one in batch])
        ids[positions >= np.repeat([one.second for one in batch], lengths)] += self._second_segment
        # For each token, the address of its sequence's number.
        owners = self._sequence_ids.ctypes.data + 4 * np.repeat(np.arange(len(batch), dtype=np.uintp), lengths)
        counts, outputs = np.ones(len(ids), np.int32), np.ones(len(ids), np.int8)
        arrays = {"token": ids, "pos": positions, "n_seq_id": counts, "seq_id": owners, "logits": outputs}
        kinds = dict(llama.llama_batch._fields_)
        fields = {name: array.ctypes.data_as(kinds[name]) for name, array in arrays.items()}
        if self._memory:
            llama.llama_memory_clear(self._memory, False)
        run = llama.llama_decode if self._memory else llama.llama_encode
        if status := run(self._context, llama.llama_batch(n_tokens=len(ids), **fields)):
            raise RuntimeError(f"llama.cpp returned {status}: {said()}")


class GgufFraming:
    def __init__(self, model: llama.llama_model_p) -> None:
        self._vocabulary = vocabulary = llama.llama_model_get_vocab(model)
        bare, framed = (self._tokenize("a", framed=framed, plain=True) for framed in (False, True))
        start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
        before, after = tuple(framed[:start]), tuple(framed[start + len(bare) :])
        # WordPiece's one separator is the end of its frame. RoBERTa and its like have two between their texts.
        is_doubled = llama.llama_vocab_type(vocabulary) != llama.LLAMA_VOCAB_TYPE_WPM
        separator = (llama.llama_vocab_sep(vocabulary),) if llama.llama_vocab_get_add_sep(vocabulary) else ()
        self.single, self.pair = Frame(before, (), after), Frame(before, after + separator * is_doubled, after)

    def split(self, texts: Sequence[str], *, plain: bool = False) -> list[list[int]]:
        return [self._tokenize(text, framed=False, plain=plain) for text in texts]

    def _tokenize(self, text: str, *, framed: bool, plain: bool) -> list[int]:
        data, room = text.encode(), len(text) + 8
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = llama.llama_tokenize(self._vocabulary, data, len(data), tokens, room, framed, not plain)
            if count >= 0:
                return tokens[:count]
            room = -count
