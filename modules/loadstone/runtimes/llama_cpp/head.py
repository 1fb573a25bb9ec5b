"""A model's own multi-token head: one more layer, which guesses the token after next from the model's last state.

It has a context of its own, which follows the model's. What it has missed, such as a picture or a text that came back
from RAM or disk, makes its drafts worse and nothing else.
"""

import ctypes
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import llama_cpp as llama
import numpy as np

from loadstone.engine.runtime import FloatArray
from loadstone.runtimes.configs import HEAD_STEP, LlamaCppConfig
from loadstone.runtimes.llama_cpp.loading import failure, said
from loadstone.runtimes.llama_cpp.params import context_params

_FLOATS = ctypes.POINTER(ctypes.c_float)


class _Row(NamedTuple):
    sequence: int
    position: int
    token: int
    state: FloatArray  # the model's, at the position before


class MultiTokenHead:
    def __init__(self, model: llama.llama_model_p, main: llama.llama_context_p, config: LlamaCppConfig) -> None:
        params = context_params(config)
        params.ctx_type, params.n_rs_seq = llama.LLAMA_CONTEXT_TYPE_MTP, 0
        params.n_batch = params.n_ubatch = HEAD_STEP
        params.n_outputs_max = params.n_seq_max
        if not (context := llama.llama_init_from_model(model, params)):
            raise failure(said())
        self.context, self._main, self._memory = context, main, llama.llama_get_memory(context)
        self._width = llama.llama_model_n_embd_out(model)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch, self._step = llama.llama_batch_ext_init(context), llama.llama_n_batch(context)
        llama.llama_set_embeddings_nextn(main, True, False)  # for every token
        llama.llama_set_embeddings_nextn(context, True, True)  # for those with logits
        self._unread = defaultdict[int, list[_Row]](list)  # until the next draft, as some may be taken back
        self._next: dict[int, tuple[int, FloatArray]] = {}  # each sequence's next position, and the state before it

    def follow(self, sequence: int, position: int, tokens: Sequence[int], first_in_batch: int) -> None:
        """Straight after the model has read them."""
        expected, state = self._next.get(sequence, (None, None))
        if expected != position or state is None:
            self.truncate(sequence, 0)
            state = np.zeros(self._width, np.float32)
        if len(self._unread[sequence]) >= self._step:
            self._catch_up(self._unread.pop(sequence))
        for offset, token in enumerate(tokens):
            self._unread[sequence].append(_Row(sequence, position + offset, token, state))
            state = self._state(self._main, first_in_batch + offset)
        self._next[sequence] = position + len(tokens), state

    def truncate(self, sequence: int, position: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, position, -1)
        rows, (end, _) = self._unread[sequence], self._next.get(sequence, (0, None))
        self._unread[sequence] = [row for row in rows if row.position < position]
        if position == 0 or position > end:
            self._next.pop(sequence, None)
        elif position < end:
            known = (row.state for row in rows if row.position == position)
            self._next[sequence] = position, next(known, np.zeros(self._width, np.float32))

    def copy(self, source: int, target: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._unread[target] = [row._replace(sequence=target) for row in self._unread[source]]
        if source in self._next:
            self._next[target] = self._next[source]

    def draft(self, wanted: Mapping[int, tuple[int, int]]) -> dict[int, list[int]]:
        drafts: dict[int, list[int]] = {sequence: [] for sequence in wanted if sequence in self._next}
        self._catch_up([row for sequence in drafts for row in self._unread.pop(sequence, ())])
        rows = [_Row(one, self._next[one][0], wanted[one][0], self._next[one][1]) for one in drafts]
        while rows:
            self._read(rows, with_logits=True)
            guessed = [
                _Row(row.sequence, row.position + 1, self._likeliest(index), self._state(self.context, index))
                for index, row in enumerate(rows)
            ]
            for row in guessed:
                drafts[row.sequence].append(row.token)
            rows = [row for row in guessed if len(drafts[row.sequence]) < wanted[row.sequence][1]]
        for sequence in drafts:
            llama.llama_memory_seq_rm(self._memory, sequence, self._next[sequence][0], -1)
        return drafts

    def _catch_up(self, rows: list[_Row]) -> None:
        for start in range(0, len(rows), self._step):
            self._read(rows[start : start + self._step], with_logits=False)

    def _read(self, rows: list[_Row], *, with_logits: bool) -> None:
        """In a step that mixed rows with logits and without, llama.cpp would give the wrong rows' states."""
        batch = self._batch
        llama.llama_batch_ext_clear(batch)
        for index, (sequence, position, token, state) in enumerate(rows):
            llama.llama_batch_ext_add_token(batch, sequence, token)
            llama.llama_batch_ext_set_pos(batch, index, (llama.llama_pos * 4)(position, position, position, 0))
            embd = llama.llama_embd(state.ctypes.data_as(_FLOATS), 1, self._width)
            llama.llama_batch_ext_set_embd_state(batch, index, embd)
            llama.llama_batch_ext_set_output_logits(batch, index, with_logits)
        if status := llama.llama_process(self.context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"The multi-token head's step returned {status}: {said()}")

    def _likeliest(self, index: int) -> int:
        return int(np.ctypeslib.as_array(llama.llama_get_logits_ith(self.context, index), (self._vocab_size,)).argmax())

    def _state(self, context: llama.llama_context_p, index: int) -> FloatArray:
        state = np.empty(self._width, np.float32)
        ctypes.memmove(state.ctypes.data, llama.llama_get_embeddings_nextn_ith(context, index), state.nbytes)
        return state
